"""The published checkpoints' tensors, and what is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from enfilade import LLM, SamplingParams
from enfilade.launch.tools.shapes import SHAPES
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.rank.stage import Stage
from tests.deepseek.tiny import QUANTISED, tiny_config, write_config, write_deepseek

PUBLISHED = Path(__file__).resolve().parents[3] / "shared" / "configs"


def configure(folder, **options):
    return resolve(EngineOptions.from_keywords(folder, device="cpu", **options))


def survey(config, rank=0):
    Stage.build(config, Mesh(config.parallel_state(rank)), found := Survey(getattr(torch, config.dtype)))
    return found


@pytest.mark.parametrize("published", [False, True])
@pytest.mark.parametrize(
    ("name", "method", "tensors", "payload"),
    [
        ("deepseek-v4-flash", "mtp", 69_187, 159_609_485_896),
        ("deepseek-v4-flash-0731", "dspark", 72_317, 166_878_536_440),
    ],
)
def test_the_loader_expects_exactly_the_published_tensors(tmp_path, published, name, method, tensors, payload):
    if published and not (PUBLISHED / f"{name}.json").exists():
        pytest.skip("the published configs are not beside this checkout")
    shutil.copy(PUBLISHED / f"{name}.json" if published else SHAPES / name / "config.json", tmp_path / "config.json")
    found = survey(configure(tmp_path, dtype="bfloat16", load_format="dummy", speculative_config={"method": method}))
    # The byte that scales each block of 128 x 128 FP8 weights is held as two.
    is_fp8 = {
        name: "ffn.experts" not in name and name.replace(".weight", ".scale") in found.used for name in found.sizes
    }
    stored = {
        name: size - (size // (128 * 128 + 2) if name.endswith(".weight") and is_fp8[name] else 0)
        for name, size in found.sizes.items()
    }
    assert (len(found.used), sum(stored.values())) == (tensors, payload)
    assert sum(size for name, size in stored.items() if not name.startswith("mtp.")) == 156_015_698_140


@pytest.mark.parametrize("ep", [1, 2, 4])
def test_the_shards_read_each_expert_once_between_them(tmp_path, ep):
    folder = write_config(tmp_path, tiny_config(packed=True, moe_intermediate_size=512))
    whole = survey(configure(folder, load_format="dummy")).sizes
    config = configure(folder, load_format="dummy", pp=2, tp=4, ep=ep)
    shards = [survey(config, rank).sizes for rank in range(8)]
    for name in (name for name in whole if "experts." in name):
        readers = [sizes[name] for sizes in shards if name in sizes]
        assert readers == [whole[name] // len(readers)] * (4 if "shared" in name else 4 // ep)


def test_vllms_recipe_is_understood(second_release):
    speculative = {"method": "dspark", "num_speculative_tokens": 7, "draft_sample_method": "greedy"}
    recipe = {"kv_cache_dtype": "fp8", "block_size": 256, "tokenizer_mode": "deepseek_v4", "trust_remote_code": True}
    config = configure(second_release, tp=4, enable_expert_parallel=True, speculative_config=speculative, **recipe)
    assert (config.parallel_state(3).ep, config.options.block_size, config.max_drafts) == (4, 256, 7)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"tp": 4, "ep": 3}, r"expert_parallel_size \(3\) must divide tensor_parallel_size \(4\)"),
        ({}, {"tp": 8}, "8 tensor-parallel shards cannot divide the model's 4 output groups"),
        (QUANTISED | {"expert_dtype": "int4"}, {}, "expert_dtype must be 'fp4' or 'fp8'"),
        ({"compress_ratios": [0, 4, 8, 4, 128]}, {}, "compress_ratios must be 0, 4 or 128"),
        ({"scoring_func": "softmax"}, {}, "scoring_func must be 'sqrtsoftplus'"),
        ({"head_dim": None}, {}, "head_dim must be an integer"),
        ({}, {"kv_cache_dtype": "int8"}, "kv_cache_dtype must be 'auto', 'unquantized'"),
        ({}, {"speculative_config": {"method": "dspark"}}, 'no dspark head; its draft head is {"method": "mtp"}'),
        ({"dspark_block_size": 5}, {"speculative_config": {"method": "mtp"}}, "no mtp head"),
        ({"dspark_block_size": 5}, {"speculative_config": {"method": "dspark"}}, "dspark_target_layer_ids is required"),
    ],
)
def test_a_bad_config_or_layout_names_its_cause(tmp_path, changes, options, cause):
    with pytest.raises(ConfigError, match=cause):
        configure(write_config(tmp_path, tiny_config(**changes)), load_format="dummy", **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"tp": 2, "ep": 2}, "needs a model with experts"), ({"speculative_config": {"method": "mtp"}}, "no draft head")],
)
def test_a_dense_model_refuses_what_it_lacks(tiny_qwen3, options, cause):
    with pytest.raises(ConfigError, match=cause):
        configure(tiny_qwen3, **options)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("ffn.experts.15.w2.scale", None, "layers.0.ffn.experts.15.w2.weight is stored as I8"),
        ("attn.wo_b.scale", None, "wo_b.weight is stored as F8_E4M3"),
        ("attn.wkv.scale", lambda x: x.view(torch.int8), "wkv.scale is stored as I8"),
        ("ffn.gate.tid2eid", lambda x: x + 1, "tid2eid holds a number that is not from 0 to 15"),
    ],
)
def test_a_damaged_checkpoint_is_refused_before_any_rank_starts(tmp_path, name, change, cause):
    folder = write_deepseek(tmp_path, packed=True, num_hidden_layers=1, moe_intermediate_size=256)
    tensors = load_file(path := folder / "model-layers-0.safetensors")
    tensors = {key: value.clone() for key, value in tensors.items()}
    if change:
        tensors[f"layers.0.{name}"] = change(tensors[f"layers.0.{name}"])
    else:
        del tensors[f"layers.0.{name}"]
    save_file(tensors, path)
    with pytest.raises(ConfigError, match=cause):
        configure(folder, tp=2, ep=2)


def test_unquantised_tensors_load_under_a_quantised_config(tmp_path):
    folder, answers = write_deepseek(tmp_path, num_hidden_layers=1), []
    for extra in ({}, QUANTISED):
        write_config(folder, json.loads((folder / "config.json").read_text()) | extra)
        with LLM(folder, device="cpu", max_num_seqs=1, show_progress=False) as llm:
            answers.append(
                llm.generate([[1, 2, 3]], SamplingParams(temperature=0, max_tokens=2, logprobs=2))[0].logprobs
            )
    assert answers[0] == answers[1]
