"""Folders as transformers, safetensors and trainers write and rewrite them. Each gives the logits of its original."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from transformers import AutoModelForCausalLM

from enfilade import LLM, ConfigError
from tests import oracle
from tests.checkpoints import edit_json, edit_weights, write_tiny
from tests.deepseek.tiny import write_deepseek
from tests.hybrid.tiny import write_hybrid
from tests.runtime.helpers import greedy_params

PROMPT = oracle.random_ids(1, 60)
INDEX = "model.safetensors.index.json"
MOE = {"num_experts": 10, "num_experts_per_tok": 8, "moe_intermediate_size": 28}
WRITERS = {
    "llama": lambda folder: write_tiny(folder, "llama", hidden_size=48, tokenizer=False),
    "tied": lambda folder: write_tiny(folder, tie_word_embeddings=True, tokenizer=False),
    "moe": lambda folder: write_tiny(folder, "qwen3_moe", tokenizer=False, **MOE),
    "hybrid": lambda folder: write_hybrid(folder, tokenizer=False, tie_word_embeddings=True),
    "deepseek": lambda folder: write_deepseek(folder, num_hidden_layers=4, num_hash_layers=3, n_routed_experts=8),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {family: write(tmp_path_factory.mktemp(family)) for family, write in WRITERS.items()}


def scores_by_transformers(folder):
    return oracle.logprobs(folder, PROMPT)[torch.arange(len(PROMPT) - 1), PROMPT[1:]].tolist()


def assert_serves(folder, original, **options):
    exact = {"device": "cpu", "kv_cache_dtype": "unquantized", "max_num_seqs": 1, "max_model_len": 128}
    with LLM(folder, show_progress=False, **exact, **options) as llm:
        (result,) = llm.generate([PROMPT], greedy_params(1, prompt_logprobs=0))
    found = [entry.logprob for entry in result.prompt_logprobs[1:]]
    tolerance = 1e-3 if "deepseek" in original.name else 1e-4  # As in each family's own tests.
    assert found == pytest.approx(scores_by_transformers(original), abs=tolerance)


def other_weights(model):
    other = AutoModelForCausalLM.from_config(model.config)
    assert not torch.equal(other.lm_head.weight, model.lm_head.weight)
    return other


def with_tensors(extra):
    def save(model, folder):
        model.save_pretrained(folder)
        edit_weights(folder, lambda tensors: tensors.update(extra))

    return save


def with_config(drop=(), **changes):
    def save(model, folder):
        model.save_pretrained(folder)
        edit_json(folder / "config.json", drop, **changes)

    return save


def by_safetensors(model, folder):
    model.config.save_pretrained(folder)
    save_model(model, folder / "model.safetensors")


def as_a_state_dict(model, folder, prefix=""):
    model.config.save_pretrained(folder)
    tensors = {prefix + name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors")


def over_old_shards(model, folder):
    other_weights(model).save_pretrained(folder, max_shard_size="200KB")
    as_a_state_dict(model, folder)


def over_an_old_index(model, folder):
    over_old_shards(model, folder)
    for shard in folder.glob("model-*.safetensors"):
        shard.unlink()


def split_later(model, folder):
    model.save_pretrained(folder)
    os.utime(folder / "model.safetensors", (1, 1))
    model.save_pretrained(folder, max_shard_size="200KB")


def split_in_another_type(model, folder):
    split_later(model, folder)
    for shard in folder.glob("model-*.safetensors"):
        save_file({name: tensor.bfloat16() for name, tensor in load_file(shard).items()}, shard)


def beside_a_torn_index(model, folder):
    model.save_pretrained(folder)
    (folder / INDEX).write_text('{"weight_')


def with_an_incomplete_index(model, folder):
    model.save_pretrained(folder, max_shard_size="200KB")
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    files["model.layers.0.gone.weight"] = files.pop("model.norm.weight")
    edit_json(folder / INDEX, weight_map=files)


def under_another_name(model, folder):
    with_config(transformers_weights="final.safetensors")(model, folder)
    (folder / "model.safetensors").rename(folder / "final.safetensors")
    save_file({"model.norm.weight": torch.ones(1)}, folder / "model.safetensors")


ROPE_TABLES = {
    f"model.{owner}rotary_emb.{table}": torch.ones(512, 16)
    for owner in ("", "layers.0.self_attn.")
    for table in ("inv_freq", "cos_cached", "sin_cached")
}
LEFTOVERS = {
    "v_head.summary.weight": torch.ones(1, 48),
    "model.layers.1.mlp._extra_state": torch.ones(4, dtype=torch.uint8),
    "model.layers.1.self_attn.o_proj.bias": torch.zeros(48),
}
DEFAULTS = ["max_position_embeddings", "num_experts_per_tok", "rms_norm_eps", "hidden_act"]
DEEPSEEK_DEFAULTS = ["hc_eps", "hc_sinkhorn_iters", "swiglu_limit", "routed_scaling_factor", "mlp_layer_types"]
WAYS = {
    "again": (["moe", "hybrid", "deepseek"], lambda model, folder: model.save_pretrained(folder)),
    "as in memory": (
        ["moe", "hybrid", "deepseek"],
        lambda model, folder: model.save_pretrained(folder, save_original_format=False, max_shard_size="300KB"),
    ),
    "without its head": (["tied", "hybrid"], lambda model, folder: model.model.save_pretrained(folder)),
    "by safetensors": (["tied", "hybrid"], by_safetensors),
    "as a state dict": (["tied", "moe"], as_a_state_dict),
    "over old shards": (["llama"], over_old_shards),
    "over an old index": (["llama"], over_an_old_index),
    "split later": (["llama"], split_later),
    "split in another type": (["llama"], split_in_another_type),
    "beside a torn index": (["llama"], beside_a_torn_index),
    "by TRL": (["llama"], with_config(architectures=["AutoModelForCausalLMWithValueHead"])),
    "under another family's class": (["moe"], with_config(architectures=["LlamaForCausalLM"])),
    "with an incomplete index": (["llama"], with_an_incomplete_index),
    "under another name": (["llama"], under_another_name),
    "with RoPE's tables": (["llama"], with_tensors(ROPE_TABLES)),
    "with a trainer's leftovers": (["llama"], with_tensors(LEFTOVERS)),
    "by FSDP": (["llama"], with_config(architectures=["FSDPLlamaForCausalLM"])),
    "with no architecture": (["moe", "deepseek"], with_config(["architectures"])),
    "without defaults": (["moe", "deepseek"], with_config(DEFAULTS + DEEPSEEK_DEFAULTS)),
    "with a window for no layer": (["tied"], with_config(["layer_types"], use_sliding_window=True, sliding_window=4)),
}


@pytest.mark.parametrize(("way", "family"), [(way, family) for way in WAYS for family in WAYS[way][0]])
def test_what_transformers_reads_is_served(originals, tmp_path, way, family):
    original = originals[family]
    WAYS[way][1](AutoModelForCausalLM.from_pretrained(original), tmp_path)
    assert scores_by_transformers(tmp_path) == pytest.approx(scores_by_transformers(original), abs=1e-5)
    assert_serves(tmp_path, original)


@pytest.mark.parametrize(("family", "layout"), [("moe", {"tp": 2}), ("tied", {"pp": 2})])
@pytest.mark.full
def test_stacked_experts_and_a_lone_head_are_sharded(originals, tmp_path, family, layout):
    by_safetensors(AutoModelForCausalLM.from_pretrained(originals[family]), tmp_path)
    assert_serves(tmp_path, originals[family], **layout)


@pytest.mark.parametrize("layout", [{}, pytest.param({"pp": 2, "tp": 2, "ep": 2}, marks=pytest.mark.full)], ids=str)
def test_stacks_may_have_a_suffix_and_be_transposed(originals, tmp_path, layout):
    """The hidden size is twice the experts' width, so `gate_up_proj` is square."""

    def restack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            stack = tensors.pop(name)
            tensors[f"{name}.weight"] = stack.mT.contiguous() if "layers.1." in name else stack

    as_a_state_dict(oracle.reference_model(originals["moe"]), tmp_path)
    edit_weights(tmp_path, restack)
    assert_serves(tmp_path, originals["moe"], **layout)


def test_the_prefixes_of_wrappers_are_dropped(originals, tmp_path):
    as_a_state_dict(oracle.reference_model(originals["llama"]), tmp_path, "module._orig_mod.")
    assert_serves(tmp_path, originals["llama"])


def test_an_original_length_beside_the_scaling_wins(originals, tmp_path):
    folder = shutil.copytree(originals["llama"], tmp_path / "yarn")
    scaling = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
    edit_json(folder / "config.json", rope_parameters=scaling, original_max_position_embeddings=16)
    assert_serves(folder, folder)


def test_the_index_wins_over_a_stale_copy_in_a_later_file(originals, tmp_path):
    oracle.reference_model(originals["llama"]).save_pretrained(tmp_path, max_shard_size="200KB")
    first, *_, last = sorted(tmp_path.glob("*.safetensors"))
    stale = {name: tensor + 1 for name, tensor in load_file(first).items()}
    edit_weights(tmp_path, lambda tensors: tensors.update(stale), last.name)
    assert_serves(tmp_path, originals["llama"])


def test_new_shards_beside_other_weights_in_one_file_are_refused(originals, tmp_path):
    model = oracle.reference_model(originals["llama"])
    other_weights(model).save_pretrained(tmp_path)
    os.utime(tmp_path / "model.safetensors", (1, 1))
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    with pytest.raises(ConfigError, match=r"two different checkpoints: model\.safetensors, and the files"):
        LLM(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert_serves(tmp_path, originals["llama"])


def test_an_adapter_beside_the_weights_is_not_dropped(copy):
    (copy / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    LLM(copy).close()  # It is left over from a merge.
    (copy / "adapter_model.safetensors").touch()
    with pytest.raises(ConfigError, match="holds an adapter"):
        LLM(copy)
