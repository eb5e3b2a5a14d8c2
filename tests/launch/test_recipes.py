"""Commands from vLLM's recipes and its V100 forks, with only the command's name changed."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from enfilade import ConfigError
from enfilade.launch import cli
from enfilade.launch.tools.shapes import SHAPES
from tests.launch.parsing import commands, parse

PAGES = yaml.safe_load((Path(__file__).parent / "recipes.yaml").read_text())
RECIPES = [
    pytest.param(page, command, id=f"{page['source'].rpartition('/')[2]}-{number}")
    for page in PAGES
    for number, command in enumerate(page["commands"], 1)
]


def shape(name, **changes):
    return json.loads((SHAPES / name / "config.json").read_text()) | changes


def dense(family, layers, hidden, mlp, heads, vocabulary, positions):
    return {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
        "tie_word_embeddings": False,
    }


def multimodal(family, model_type, text, **more):
    architectures = [f"{family}ForConditionalGeneration"]
    text = {key: value for key, value in text.items() if key != "architectures"}
    return {"architectures": architectures, "model_type": model_type, "text_config": text, **more}


def modelopt(algorithm, **more):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"], **more}


def mixed_qwen():
    """ModelOpt's mix of an MLP in NVFP4 and attention in FP8."""
    layers = {}
    for layer in range(64):
        attention = [f"self_attn.{name}_proj" for name in "qkvo"]
        if layer % 4 != 3:
            attention = [f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj")]
        prefix = f"model.language_model.layers.{layer}"
        layers |= {f"{prefix}.{name}": {"quant_algo": "FP8"} for name in attention}
        for name in "gate", "up", "down":
            layers[f"{prefix}.mlp.{name}_proj"] = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    return shape("qwen3.8-27b", quantization_config=modelopt("MIXED_PRECISION", quantized_layers=layers))


def deepseek_with_nvfp4_experts():
    config = shape("deepseek-v4-flash-0731")
    layers = {f"layers.{layer}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for layer in range(43)}
    config["quantization_config"] |= {
        "quant_algo": "MIXED_PRECISION",
        "moe_quant_algo": "NVFP4",
        "group_size": 16,
        "ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"],
        "quantized_layers": layers,
    }
    return config


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
NVFP4 = modelopt("NVFP4", group_size=16)
LLAMA_70B = dense("Llama", 80, 8192, 28672, 64, 128256, 131072)
GLM = dense("Glm4Moe", 92, 5120, 12288, 96, 151552, 131072) | {"model_type": "glm4_moe", "first_k_dense_replace": 3}
GLM |= {"n_routed_experts": 160, "moe_intermediate_size": 1536, "attention_bias": True, "use_qk_norm": True}
MINIMAX = dense("MiniMaxM2", 62, 3072, 1536, 48, 200064, 196608) | {"model_type": "minimax_m2", "rotary_dim": 64}
CONFIGS = {
    "deepseek-ai/DeepSeek-V4-Flash": shape("deepseek-v4-flash"),
    "DeepSeek-V4-Flash-nvfp4-DSpark": deepseek_with_nvfp4_experts(),
    "Qwen/Qwen3.6-27B": shape("qwen3.8-27b"),
    "Qwen/Qwen3.6-27B-FP8": shape("qwen3.8-27b", quantization_config=FP8),
    "Qwen/Qwen3.8-27B-FP8": shape("qwen3.8-27b", quantization_config=FP8),
    "Qwen3.5-27B-AWQ": shape("qwen3.8-27b", quantization_config=AWQ),
    "Inferact/Qwen3.8-27B-NVFP4": shape("qwen3.8-27b", quantization_config=NVFP4),
    "nvidia/Qwen3.6-27B-NVFP4": mixed_qwen(),
    "RadixArk/Qwen3.8-27B-NVFP4": mixed_qwen(),
    "unsloth/Qwen3.8-27B-NVFP4": shape("qwen3.8-27b-nvfp4"),
    "Qwen3.8-27B-QUASAR-NVFP4": shape("qwen3.8-27b-nvfp4"),
    "Qwen3.8-27B-DFlash2": shape("qwen3.8-27b-dflash2"),
    "maurienne-ai/Qwen3.8-27B-DFlash2-NVFP4-RTNcal": shape("qwen3.8-27b-dflash2", quantization_config=NVFP4),
    "Qwen/Qwen3-30B-A3B": shape("qwen3-30b-a3b"),
    "Qwen/Qwen3-32B": dense("Qwen3", 64, 5120, 25600, 64, 151936, 40960),
    "Qwen/Qwen2.5-32B": dense("Qwen2", 64, 5120, 27648, 40, 152064, 131072),
    "meta-llama/Llama-3.1-8B-Instruct": dense("Llama", 32, 4096, 14336, 32, 128256, 131072),
    "RedHatAI/Llama-3.1-8B-Instruct-speculator.eagle3": {
        "speculators_model_type": "eagle3",
        "draft_vocab_size": 32000,
        "transformer_layer_config": dense("Llama", 1, 4096, 14336, 32, 128256, 131072),
    },
    "nvidia/Llama-3.3-70B-Instruct-FP8": LLAMA_70B | {"quantization_config": modelopt("FP8")},
    "nvidia/Llama-3.3-70B-Instruct-FP4": LLAMA_70B | {"quantization_config": NVFP4},
    "google/gemma-4-31B-it": shape("gemma-4-31b"),
    "google/gemma-4-26B-A4B-it": shape("gemma-4-26b-a4b"),
    "Qwen/Qwen3.5-35B-A3B": shape("qwen3.5-35b-a3b"),
    "Qwen/Qwen3.5-35B-A3B-FP8": shape("qwen3.5-35b-a3b", quantization_config=FP8),
    "Qwen/Qwen3-VL-30B-A3B-Instruct": multimodal(
        "Qwen3VLMoe",
        "qwen3_vl_moe",
        shape("qwen3-30b-a3b", model_type="qwen3_vl_moe_text", max_position_embeddings=262144),
    ),
    "openai/gpt-oss-20b": shape("gpt-oss-20b"),
    "mistralai/Ministral-3-14B-Instruct-2512": multimodal(
        "Mistral3",
        "mistral3",
        dense("Ministral3", 40, 5120, 16384, 32, 131072, 262144),
        quantization_config={"quant_method": "fp8", "activation_scheme": "static"},
    ),
    "zai-org/GLM-4.5-FP8": GLM | {"quantization_config": FP8},
    "MiniMaxAI/MiniMax-M2": MINIMAX | {"num_local_experts": 256, "quantization_config": FP8},
}
"""Each has the model's sizes and its kind of quantisation, but is not the published file."""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder in which each model's name is the path of its config, and the recipes' own files are."""
    root = tmp_path_factory.mktemp("recipes")
    for name, config in CONFIGS.items():
        (root / name).mkdir(parents=True)
        (root / name / "config.json").write_text(json.dumps(config))
    for page in PAGES:
        for name, text in page.get("files", {}).items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text(text)
    return root


@pytest.fixture(autouse=True)
def among_models(models, monkeypatch):
    monkeypatch.chdir(models)
    monkeypatch.setattr(cli, "_commands", commands)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(("page", "recipe"), RECIPES)
def test_serve_takes_a_recipes_flags_or_names_all_that_it_refuses(page, recipe):
    if "--" in recipe.get("refused", ""):
        with pytest.raises(ConfigError, match=recipe["refused"]):
            parse(f"serve {recipe['run']}")
    else:
        found = parse(f"serve {recipe['run']}")
        assert (found["model"] or found["model_flag"]) in CONFIGS


@pytest.mark.full
@pytest.mark.parametrize(("page", "recipe"), RECIPES)
def test_a_recipe_is_planned(launch, page, recipe):
    code, out, err = launch("plan", *shlex.split(recipe["run"]), *page["gpu"].split())
    if "refused" in recipe:
        message = err.splitlines()[-1].removeprefix("error: ")
        assert code == 2 and re.search(recipe["refused"], message), out + err
        return
    assert code == 0, out + err
    given = parse(f"serve {recipe['run']}")
    printed = parse(re.search(r"^launch (.*)", out, re.MULTILINE)[1])
    for name in "tensor_parallel_size", "pipeline_parallel_size", "max_num_seqs", "host", "tool_call_parser":
        assert printed[name] == given[name]
