"""Tiny checkpoints of each family, built and saved by transformers, with every parameter and stored buffer random."""

from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import TINY, edit_json, randomise, write_byte_tokenizer
from tests.hybrid.tiny import HYBRID

SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = 21
"""More than a page, and no multiple of one."""


class Family(NamedTuple):
    model_type: str
    """Of the text model."""
    settings: dict
    """They override `TINY`. Each of the family's own keys has another value than its default."""
    wrapper: str | None = None
    """The `model_type` of the multimodal model, if it is published as one."""
    vision: dict = {}  # noqa: RUF012
    has_experts: bool = False


_SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SMALL_IMAGES = _SMALL_TOWER | {"image_size": 8, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "patch_size": 2}
_QWEN_TOWER |= {"num_position_embeddings": 4, "out_hidden_size": TINY["hidden_size"]}
_QWEN_VL_TOWER = _QWEN_TOWER | {"deepstack_visual_indexes": [0]}
_QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
_MROPE = {"rope_type": "default", "rope_theta": 700.0, "mrope_interleaved": True, "mrope_section": [4, 2, 2]}
_YARN = {"rope_type": "yarn", "rope_theta": 900.0, "factor": 16.0, "original_max_position_embeddings": 32}

_GEMMA = {
    "sliding_window": WINDOW,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "final_logit_softcapping": 2.5,
}
_GEMMA3 = _GEMMA | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "query_pre_attn_scalar": 11,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 90.0},
        FULL: {"rope_type": "linear", "rope_theta": 4000.0, "factor": 8.0},
    },
}
_GEMMA4 = _GEMMA | {
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 90.0},
        FULL: {"rope_type": "proportional", "rope_theta": 4000.0, "partial_rotary_factor": 0.375},
    },
}
_GEMMA4_DENSE = _GEMMA4 | {"hidden_size_per_layer_input": 0}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 20}
_GEMMA4_TOWER = _SMALL_TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "patch_size": 2}

FAMILIES = {
    "gemma3": Family("gemma3_text", _GEMMA3, "gemma3", _SMALL_IMAGES),
    "gemma4": Family("gemma4_text", _GEMMA4_DENSE, "gemma4", _GEMMA4_TOWER),
    "gemma4_moe": Family("gemma4_text", _GEMMA4_DENSE | _GEMMA4_EXPERTS, "gemma4", _GEMMA4_TOWER, has_experts=True),
    "gemma4_unified": Family(
        "gemma4_unified_text",
        _GEMMA4 | {"attention_k_eq_v": False, "attention_bias": True},
        "gemma4_unified",
        {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
    ),
    "glm4_moe": Family(
        "glm4_moe",
        {"attention_bias": True, "use_qk_norm": True, "first_k_dense_replace": 2, "moe_intermediate_size": 20}
        | {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
        | {"routed_scaling_factor": 2.5},
        has_experts=True,
    ),
    "gpt_oss": Family(
        "gpt_oss",
        {"intermediate_size": 20, "num_local_experts": 7, "num_experts_per_tok": 3, "swiglu_limit": 1.0}
        | {"sliding_window": WINDOW, "rope_parameters": _YARN | {"truncate": False}},
        has_experts=True,
    ),
    "minimax_m2": Family(
        "minimax_m2",
        {"intermediate_size": 20, "num_local_experts": 7, "num_experts_per_tok": 3, "rotary_dim": 6},
        has_experts=True,
    ),
    "ministral": Family("ministral", {"sliding_window": WINDOW, "layer_types": _GEMMA["layer_types"]}),
    "ministral3": Family(
        "ministral3", {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.4}}, "mistral3", _SMALL_IMAGES
    ),
    "mistral": Family("mistral", {"sliding_window": WINDOW}, "mistral3", _SMALL_IMAGES),
    "qwen3_5_moe": Family(
        "qwen3_5_moe_text",
        HYBRID | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 26},
        "qwen3_5_moe",
        _QWEN_TOWER,
        has_experts=True,
    ),
    "qwen3_moe": Family(
        "qwen3_moe", _QWEN_EXPERTS | {"use_sliding_window": True, "sliding_window": WINDOW}, has_experts=True
    ),
    "qwen3_vl": Family("qwen3_vl_text", {"rope_parameters": _MROPE}, "qwen3_vl", _QWEN_VL_TOWER),
    "qwen3_vl_moe": Family(
        "qwen3_vl_moe_text",
        _QWEN_EXPERTS | {"rope_parameters": _MROPE, "mlp_only_layers": [1], "tie_word_embeddings": False},
        "qwen3_vl_moe",
        _QWEN_VL_TOWER,
        has_experts=True,
    ),
}
ONLY_MULTIMODAL = ("qwen3_vl", "qwen3_vl_moe")
"""transformers has no class for their text model with a head."""


def build_model(name, *, multimodal=False, seed=0, **overrides):
    """transformers' model, in float32. `overrides` change the text config."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    family = FAMILIES[name]
    settings = deepcopy(TINY | {"pad_token_id": 0} | family.settings | overrides)
    if multimodal and name == "gemma3":  # No published one has a cap, and transformers' wrapper would not apply it.
        settings["final_logit_softcapping"] = None
    config, auto_class = AutoConfig.for_model(family.model_type, **settings), AutoModelForCausalLM
    if multimodal or name in ONLY_MULTIMODAL:
        tied = getattr(config, "tie_word_embeddings", False)
        parts = {"text_config": config, "vision_config": dict(family.vision), "tie_word_embeddings": tied}
        config, auto_class = AutoConfig.for_model(family.wrapper, **parts), AutoModelForImageTextToText
    model = auto_class.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    _randomise(model, name, seed)
    return model


def save_model(model, folder: Path, *, as_in_memory=False, tokenizer=False) -> Path:
    """transformers saves a family's first published names, unless `as_in_memory`. There, experts are always stacked."""
    model.save_pretrained(folder, save_original_format=not as_in_memory)
    if tokenizer:
        write_byte_tokenizer(folder)
    return folder


def write_family(folder: Path, name, *, tokenizer=False, **settings) -> Path:
    """`settings` are those of `build_model`."""
    return save_model(build_model(name, **settings), folder, tokenizer=tokenizer)


@torch.no_grad()
def _randomise(model, name, seed):
    randomise(model, seed)
    generator = torch.Generator().manual_seed(seed + 1)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key, tensor in model.state_dict().items():
        is_vector_of_logits = key.endswith(("sinks", "router.bias"))
        if key not in parameters or key.endswith("_proj_bias") or is_vector_of_logits:
            noise = torch.randn(tensor.shape, generator=generator) * (1 if is_vector_of_logits else 0.2)
            tensor.copy_(noise + key.endswith("layer_scalar"))
        elif key.endswith("A_log"):  # From heads that hardly forget to those that forget in a few tokens.
            tensor += torch.linspace(-7, -1.5, len(tensor))
        elif key.endswith("norm.weight") and name in ("gemma3", "qwen3_5_moe") and "linear_attn" not in key:
            tensor -= 1  # These multiply by 1 + weight.
        elif key.endswith("q_norm.weight") and name.startswith("gemma4"):
            tensor /= len(tensor) ** 0.5  # Its gains do the work of attention's scale.


def unstack_experts(tensors, copy=True):
    """As quantisers save them: a matrix for each expert's projection."""
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        prefix, _, stack = name.rpartition(".")
        parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else ("down_proj",)
        for expert, matrices in enumerate(tensors.pop(name)):
            for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                tensors[f"{prefix}.{expert}.{part}.weight"] = matrix.clone() if copy else matrix


def write_mxfp4(model, folder: Path) -> Path:
    """gpt-oss as it is published. `model` is left with the rounded weights."""
    from tests.quantized.encoders import ENCODINGS

    tensors = load_file(save_model(model, folder) / "model.safetensors")
    for name, stack in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            parts, values = zip(*(ENCODINGS["mxfp4"].encode(matrix.T.contiguous()) for matrix in stack), strict=True)
            stack.copy_(torch.stack(values).mT)
            del tensors[name]
            tensors[f"{name}_blocks"] = torch.stack([part["weight_packed"] for part in parts]).unflatten(2, (-1, 16))
            tensors[f"{name}_scales"] = torch.stack([part["weight_scale"] for part in parts])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})
    return folder
