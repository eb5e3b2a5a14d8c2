"""Quantises a checkpoint, and writes a twin of it whose weights are decoded in float32, for transformers to run."""

import json
import re
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.checkpoints import edit_json, write_tiny
from tests.quantized.encoders import BLOCKS, ENCODINGS, FP8

_MISSING = "needs `pip install --no-deps compressed-tensors loguru`, which `make test` runs"
_TABLES = re.compile(r"embed|codebook|markov_w1|visual|^mtp")
LAYERS = r".*layers\.\d+\.(?!mlp\.gate$)"
"""Every matrix of the layers but the routers."""
WEIGHTS = {
    "int4": {"num_bits": 4, "strategy": "group", "group_size": 32},
    "int4 zeros": {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False},
    "int8": {"num_bits": 8, "strategy": "channel"},
    "fp8 tensor": FP8 | {"strategy": "tensor"},
    "fp8 channel": FP8 | {"strategy": "channel"},
    "fp8 block": FP8 | {"strategy": "block", "block_structure": [128, 128]},
    "nvfp4": {
        "type": "float",
        "num_bits": 4,
        "strategy": "tensor_group",
        "group_size": 16,
        "scale_dtype": "float8_e4m3fn",
    },
    "mxfp4": {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "uint8"},
}
"""In the words of compressed-tensors."""
ACTIVATIONS = {
    "fp8 channel": FP8 | {"strategy": "token", "dynamic": True},
    "int8": {"num_bits": 8, "strategy": "token", "dynamic": True},
}
# Two shards cut through the blocks of 128 and the groups of 64. Layer 0 has a dense MLP.
MOE = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
MOE |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "mlp_only_layers": [0]}


class Written(NamedTuple):
    folder: Path
    twin: Path


def write_moe(folder, layers=2, **changes):
    return write_tiny(folder, "qwen3_moe", tokenizer=False, num_hidden_layers=layers, **MOE | changes)


def _matrices(source, patterns):
    """All the tensors, and the modules that match a pattern, each with the first that does."""
    tensors, chosen = load_file(source / "model.safetensors"), {}
    for name, tensor in tensors.items():
        if name.endswith(".weight") and tensor.ndim == 2 and not _TABLES.search(name):
            module = name.removesuffix(".weight")
            if pattern := next((pattern for pattern in patterns if re.match(pattern, module)), None):
                chosen[module] = pattern
    return tensors, chosen


def _save(source, folder, tensors, encoded, config):
    """`encoded` has each quantised module's tensors by suffix, and its values."""
    written = Written(folder / "quantized", folder / "twin")
    stored, decoded = dict(tensors), dict(tensors)
    for module, (parts, values) in encoded.items():
        del stored[f"{module}.weight"]
        stored |= {f"{module}.{suffix}": part for suffix, part in parts.items()}
        decoded[f"{module}.weight"] = values
    for target, content in zip(written, (stored, decoded), strict=True):
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
        content = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in content.items()}
        save_file(content, target / "model.safetensors", {"format": "pt"})
    edit_json(written.folder / "config.json", quantization_config=config)
    return written


def by_encoder(source, folder, kinds):
    """`kinds` maps patterns of modules to keys of `ENCODINGS`. The config is that of the first."""
    tensors, chosen = _matrices(source, kinds)
    encoded = {module: ENCODINGS[kinds[key]].encode(tensors[f"{module}.weight"]) for module, key in chosen.items()}
    return _save(source, folder, tensors, encoded, ENCODINGS[next(iter(kinds.values()))].config)


def by_transformers(source, folder, stacked=None):
    """FP8 in blocks. The experts of the layer `stacked` are saved as transformers holds them in memory."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config())
    tensors, chosen = _matrices(source, [LAYERS])
    encoded = {}
    for module in chosen:
        codes, *scales = Fp8Quantize(quantizer).convert({"any.weight": tensors[f"{module}.weight"]}).values()
        if scales:  # It leaves a matrix that its blocks do not divide.
            values = Fp8Dequantize(quantizer)._dequantize_one(codes, scales[0], torch.float32)
            encoded[module] = {"weight": codes, "weight_scale_inv": scales[0]}, values
    written = _save(source, folder, tensors, encoded, BLOCKS)
    if stacked is not None:
        stack_experts(written.folder, stacked, ("weight", "weight_scale_inv"))
    return written


def stack_experts(folder, layer, suffixes=("weight",)):
    tensors, prefix = load_file(folder / "model.safetensors"), f"model.layers.{layer}.mlp.experts"
    for suffix in suffixes:
        for stack, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
            experts = [
                [tensors.pop(f"{prefix}.{e}.{part}_proj.{suffix}") for part in parts] for e in range(MOE["num_experts"])
            ]
            tensors[f"{prefix}.{stack}{suffix.removeprefix('weight')}"] = torch.stack(list(map(torch.cat, experts)))
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


@torch.no_grad()
def by_compressed_tensors(source, folder, kinds):
    """`kinds` maps patterns of modules to keys of `WEIGHTS`. The scales are bfloat16, as in published files."""
    with warnings.catch_warnings(action="ignore"):
        package = pytest.importorskip("compressed_tensors", reason=_MISSING)
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tensors, chosen = _matrices(source, kinds)
    model = torch.nn.Module()
    for name in chosen:
        parent, weight = model, tensors[f"{name}.weight"]
        *path, last = name.split(".")
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        parent.add_module(last, torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=torch.bfloat16))
        getattr(parent, last).weight.copy_(weight)
    groups = {
        f"group_{i}": {
            "targets": [name for name in chosen if chosen[name] == pattern] if len(kinds) > 1 else ["Linear"],
            "weights": WEIGHTS[kind],
            "input_activations": ACTIVATIONS.get(kind),
        }
        for i, (pattern, kind) in enumerate(kinds.items())
    }
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=[]))
    for name in chosen:
        _calibrate(model.get_submodule(name))
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder.mkdir(parents=True, exist_ok=True)
    compressor.update_config(folder)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config["ignore"] = [] if "lm_head" in chosen else ["lm_head"]
    modules = {name: model.get_submodule(name) for name in chosen}
    encoded = {name: (module.state_dict(), _decompress(module)) for name, module in modules.items()}
    return _save(source, folder, tensors, encoded, config)


def _calibrate(module):
    """From the extremes of each block, as llm-compressor does with no data."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, weight, global_scale = module.quantization_scheme.weights, module.weight, None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    outputs, inputs = weight.shape
    block = arguments.block_structure or (
        outputs if arguments.strategy == "tensor" else 1,
        arguments.group_size or inputs,
    )
    high, low = (sign * torch.max_pool2d(sign * weight.float()[None], block, ceil_mode=True)[0] for sign in (1, -1))
    scales, zeros = calculate_qparams(low.to(weight.dtype), high.to(weight.dtype), arguments, global_scale)
    module.weight_scale.copy_(scales.view_as(module.weight_scale))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.copy_(zeros.view_as(module.weight_zero_point))


def _decompress(module):
    """By the package's own decoders, but in float32. They would round to the scales' type."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    scheme, state = module.quantization_scheme, module.state_dict()
    compressor = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
    if (scheme.weights.type, scheme.weights.num_bits) != ("float", 4):
        return compressor.decompress(state | {"weight_scale": state["weight_scale"].float()}, scheme)["weight"]
    outputs, pairs = state["weight_packed"].shape
    codes = unpack_fp4_from_uint8(state["weight_packed"], outputs, 2 * pairs).float()
    scales = compressor._decompress_scale(state["weight_scale"], torch.float32).float()
    return dequantize(codes, scales, args=scheme.weights, global_scale=state.get("weight_global_scale"))
