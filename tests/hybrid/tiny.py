"""A tiny Qwen3.5 in the published layout, with every parameter randomised."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.checkpoints import TINY, randomise, write_byte_tokenizer

LINEAR, FULL = "linear_attention", "full_attention"
# Its vocabulary, width and depth are the tiny Qwen3's, so the same drafters fit. Key and value sizes differ.
HYBRID = TINY | {
    "layer_types": [LINEAR, FULL, LINEAR, LINEAR, FULL],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.375,
        "mrope_interleaved": True,
        "mrope_section": [1, 1, 1],
    },
}


def write_hybrid(folder: Path, *, seed: int = 0, multimodal: bool = True, tokenizer: bool = True, **overrides) -> Path:
    """`overrides` change the text config. Without `multimodal` the layout is that of the text-only class."""
    from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

    model = Qwen3_5ForCausalLM(Qwen3_5TextConfig(**HYBRID | overrides))
    randomise(model, seed)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # From heads that hardly forget to those that forget in a few tokens.
            parameter.data += torch.linspace(-7, -1.5, len(parameter))
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            parameter.data -= 1
    raw, tensors = model.config.to_dict(), model.state_dict()
    raw["architectures"], tied = ["Qwen3_5ForCausalLM"], raw["tie_word_embeddings"]
    if tied:
        del tensors["lm_head.weight"]
    if multimodal:
        del raw["architectures"]
        raw = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5", "text_config": raw}
        raw |= {"tie_word_embeddings": tied, "vision_config": {"model_type": "qwen3_5", "depth": 1}}
        tensors = {name.replace("model.", "model.language_model."): tensor for name, tensor in tensors.items()}
        tensors |= {name: torch.ones(4, 4) for name in ("model.visual.pos_embed.weight", "mtp.fc.weight")}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(raw))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if tokenizer:
        write_byte_tokenizer(folder)
    return folder
