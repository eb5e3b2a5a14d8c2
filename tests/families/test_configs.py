"""Configs: their defaults, what is refused, the published ones, and the page that lists the families."""

import json
import re
from pathlib import Path

import pytest
import torch

from enfilade import LLM, ConfigError
from enfilade.launch.tools.plan.gpus import GPU_SPECS
from enfilade.launch.tools.plan.layouts import make_plan
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config import resolve as resolving
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.drafters import DRAFTERS
from enfilade.runtime.loader.formats.declared import _METHODS, VLLM_NAMES
from enfilade.runtime.loader.model_info import read_model_info
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.models import MODELS, model_class
from enfilade.runtime.rank.stage import Stage
from tests.checkpoints import TINY
from tests.families.checks import SMALL
from tests.families.tiny import FAMILIES, SLIDING
from tests.quantized.helpers import configure
from tests.runtime.helpers import greedy_params

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT.parent / "shared" / "configs"
PUBLISHED = {
    # The billions of weights in the text model, and the layers of a short copy.
    "gemma-3-27b-int4": (27.0, 2),
    "gemma-4-26b-a4b": (25.2, 2),
    "gemma-4-31b-nvfp4": (30.7, 2),
    "gpt-oss-20b": (20.9, 2),
    "qwen3.5-35b-a3b": (34.7, 4),
    "qwen3.6-35b-a3b-awq": (34.7, 4),
    "qwen3.6-35b-a3b-nvfp4": (34.7, 4),
}


def write_config(folder, raw):
    (folder / "config.json").write_text(json.dumps(raw))
    return folder


def read_config(folder, raw):
    model = read_model_info(str(write_config(folder, raw)))
    return model_class(model.architecture).config_class.read(model.raw)


def published(name):
    if not (path := CONFIGS / f"{name}.json").exists():
        pytest.skip("the published configs are not beside this checkout")
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", FAMILIES)
def test_keys_that_are_left_out_get_transformers_defaults(tmp_path, name):
    from transformers import AutoConfig

    family = FAMILIES[name]
    sizes = {"vocab_size": 99, "hidden_size": 3072, "intermediate_size": 9, "num_attention_heads": 32}
    sizes |= {"num_hidden_layers": 13}
    needed = ("hidden_size_per_layer_input", "num_experts", "num_local_experts", "n_routed_experts")
    sizes |= {key: 16 * bool(family.settings[key]) for key in needed if key in family.settings}
    sizes |= {"moe_intermediate_size": 9} if name in ("qwen3_moe", "qwen3_vl_moe") else {}
    ours = read_config(tmp_path, sizes | {"model_type": family.model_type})
    theirs = AutoConfig.for_model(family.model_type, **sizes).to_dict()

    derived = {"head_dim": ours.head_size, "num_key_value_heads": ours.num_kv_heads}
    compared_below = ("layer_types", "rope_parameters", "per_layer_config", "mlp_only_layers")
    only_for_images = ("use_bidirectional_attention",)
    set_by_wrapper = ("tie_word_embeddings",) if name == "qwen3_vl_moe" else ()
    for key in (type(ours).model_fields.keys() & theirs.keys()) - {*compared_below, *only_for_images, *set_by_wrapper}:
        assert derived.get(key, getattr(ours, key)) == (theirs[key] or derived.get(key, theirs[key])), key

    kinds = theirs.get("layer_types") or [SLIDING] * 13
    for layer, kind in enumerate(kinds):
        assert ours.window(layer) == ((kind == SLIDING and theirs.get("sliding_window")) or 0)
        rope = ours.rope_of(layer) if name.startswith("gemma") else ours.rope
        wanted = theirs["rope_parameters"].get(kind, theirs["rope_parameters"])
        for key in wanted.keys() - {"type"}:
            assert getattr(rope, key) == wanted[key], key
        if name.startswith("gemma4"):
            own = theirs["per_layer_config"].get(f"{layer:02}", {})
            assert ours.heads_of(layer) == tuple((theirs | own)[key] for key in ("num_key_value_heads", "head_dim"))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping asks for a cap"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention asks for"),
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation must be 'gelu_pytorch_tanh'"),
        ("gemma3", {"rope_parameters": {"rope_type": "yarn", "factor": 2}}, "rope_parameters"),
        ("gemma3", {"rope_scaling": {"full_attention": {"factor": 2}}}, "rope_scaling is for the full layers"),
        ("gemma3", {"rope_scaling": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor is not supported"),
        ("gemma3", {"layer_types": [SLIDING]}, "layer_types must name each of its 5 layers"),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input asks for .* E2B and E4B"),
        ("gemma4", {"num_kv_shared_layers": 2}, "num_kv_shared_layers asks for"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention must be"),
        ("gemma4", {"global_head_dim": 1024}, "global_head_dim must be at most 512"),
        ("gemma4", {"num_global_key_value_heads": 4}, "do not divide among 4 KV heads"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 4}}}, "sliding_window is not a known field"),
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block needs num_experts"),
        ("gemma4_moe", {"top_k_experts": 8}, "top_k_experts is more than its 7 experts"),
        ("glm4_moe", {"kv_lora_rank": 512}, "kv_lora_rank asks for latent attention"),
        ("glm4_moe", {"n_group": 5}, "n_group must cut"),
        ("glm4_moe", {"topk_group": 1, "num_experts_per_tok": 4}, "topk_group must"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha must be 1.702"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 5}, r"layer_types\[0\] must be"),
        ("minimax_m2", {"attn_type_list": [1, 0, 1, 1, 1]}, r"attn_type_list\[1\] must be 1"),
        ("minimax_m2", {"qk_norm_type": "per_head"}, "qk_norm_type must be"),
        ("minimax_m2", {"shared_intermediate_size": 64}, "shared_intermediate_size asks for a shared expert"),
        ("ministral3", {"rope_parameters": {"rope_theta": 1e6}}, "llama_4_scaling_beta is required"),
        ("mistral", {"is_causal": False}, "is_causal asks for bidirectional attention"),
        ("mistral", {"per_layer_config": {"1": {"head_dim": 8}}}, "per_layer_config asks for"),
        ("mistral", {"model_type": "mistral3", "text_config": {"model_type": "llama4_text"}}, "model_type must be"),
        (
            "mistral",
            {"model_type": "mistral3", "text_config": {"model_type": "mistral4", "kv_lora_rank": 256}},
            "mistral4",
        ),
        ("qwen3_5_moe", {"output_gate_type": "sigmoid"}, "output_gate_type must be"),
        ("qwen3_vl_moe", {"norm_topk_prob": False}, "norm_topk_prob must be"),
    ],
)
def test_a_key_that_would_change_the_maths_is_refused_by_name(tmp_path, name, changes, cause):
    family = FAMILIES[name]
    write_config(tmp_path, TINY | family.settings | {"model_type": family.model_type} | changes)
    with pytest.raises(ConfigError, match=cause):
        configure(tmp_path, load_format="dummy")


def test_a_dense_gemma_4_has_no_expert_parallelism(tmp_path):
    write_config(tmp_path, TINY | FAMILIES["gemma4"].settings | {"model_type": "gemma4_text"})
    with pytest.raises(ConfigError, match="needs a model with experts"):
        configure(tmp_path, load_format="dummy", tp=2, ep=2)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("glm-4.7-flash-gptq", ", since it has latent attention"),
        ("glm-5.3-flash", ", since it has latent attention"),
        ("muse-glimmer-30b", ""),
        ("qwen3.8-flash-next", ""),
        ("deepseek-v4.1-flash", ""),
    ],
)
def test_other_architectures_are_pointed_to_the_list(tmp_path, name, reason):
    with pytest.raises(ConfigError, match=rf"^the architecture '\w+' is not supported{reason}; docs/models\.md lists"):
        configure(write_config(tmp_path, published(name)), load_format="dummy")


def test_the_page_lists_what_loads():
    sections = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", (ROOT / "docs" / "models.md").read_text(), re.M))

    def listed(section, column):
        rows = [line.split("|") for line in sections[section].splitlines() if line.startswith("|")]
        return {name for row in rows[2:] for name in re.findall(r"`(\S+?)`", row[column])}

    assert listed("Families", 2) == set(MODELS)
    assert listed("Weight formats", 2) <= set(VLLM_NAMES)
    assert listed("Weight formats", 2) >= set(_METHODS)
    assert listed("Drafters", 1) == set(DRAFTERS) - {"script"}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_builds_with_its_published_size(tmp_path, name):
    raw = published(name)
    raw.pop("quantization_config", None)
    survey, model = Survey(torch.bfloat16), read_model_info(str(write_config(tmp_path, raw)))
    config = resolving.configure(EngineOptions(tmp_path, max_model_len=4096), model, "cuda", 1, "bfloat16")
    Stage.build(config, Mesh(config.parallel_state(0)), survey)
    assert survey.bytes / 2e9 == pytest.approx(PUBLISHED[name][0], abs=0.06)


@pytest.mark.parametrize("gpu", ["h200-141gb", pytest.param("v100-32gb", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_plans(tmp_path, name, gpu):
    options = EngineOptions(write_config(tmp_path, published(name)))
    gpus, layout = (1, (1, 1, 1)) if gpu == "h200-141gb" else (4, (2, 2, 1))
    (planned,) = make_plan(options, gpus, gpu, GPU_SPECS[gpu], layout)["layouts"]
    assert "short_by_bytes" not in planned and planned["longest_context"] >= 4096


@pytest.mark.full
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_few_layers_of_a_published_config_run_with_dummy_weights(tmp_path, name):
    """The vocabulary and the number of experts are cut too, to fit a small machine."""
    raw, depth = published(name), PUBLISHED[name][1]
    text = raw.get("text_config", raw)
    text |= {"num_hidden_layers": depth, "vocab_size": 512}
    text |= {"layer_types": text["layer_types"][:depth]} if "layer_types" in text else {"sliding_window_pattern": 2}
    text |= {key: 8 for key in ("num_experts", "num_local_experts") if text.get(key)}
    options = SMALL | {"load_format": "dummy", "num_gpu_blocks_override": 32, "enable_prefix_caching": False}
    with LLM(write_config(tmp_path, raw), **options | {"max_num_seqs": 1}) as llm:
        (result,) = llm.generate([[5, 6, 7]], greedy_params(2, logprobs=0))
    assert [-7 < entry.logprob <= 0 for entry in result.logprobs] == [True, True]
