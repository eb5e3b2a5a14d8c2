"""A quantised checkpoint's weights in plain numbers, for transformers.

The gate judges the engine's loader against this, so the two share no code. It decodes whole matrices in float32, one
formula for each format, and trusts that the engine has checked the tensors.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from enfilade.runtime.config.engine import EngineConfig

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
"""The field of a word that holds each of its eight outputs."""
_CODES = "weight", "blocks", "packed", "weight_packed"
_STACKS = "gate_up_proj", "down_proj"
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)(?:[._](.+))?")
_SEPARATE = re.compile(r"(.*\.experts)\.0\.gate_proj\.weight")
_NEVER_ROUNDED = re.compile(r"embed|head\.|(\.gate|shared_expert_gate)\.weight|\.router\.|compressor|weights_proj")
"""What `--quantization fp8` leaves: embeddings, the head, routers, and DeepSeek-V4's compressors."""
_Modules = dict[str, dict[str, Tensor]]


def decoded_weights(config: EngineConfig, dtype: torch.dtype, to_fp8: bool) -> dict[str, Tensor]:
    """By their stored names, with experts in stacks.

    With `to_fp8` they are first rounded as `--quantization fp8` is documented to do.
    """
    modules, experts = _read_modules(config)
    settings = config.model.raw.get("quantization_config") or {}

    def finish(name: str, matrix: Tensor) -> Tensor:
        if to_fp8 and not _NEVER_ROUNDED.search(name):
            scales = matrix.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
            matrix = (matrix.float() / scales).to(torch.float8_e4m3fn).float() * scales
        return matrix.to(dtype)

    weights = {}
    while modules:
        module, tensors = modules.popitem()
        for suffix, tensor in _decode(tensors, settings).items():
            name = f"{module}.{suffix}".lstrip(".")
            weights[name] = finish(name, tensor) if suffix == "weight" and tensor.ndim == 2 else tensor
    _stack_separate_experts(weights)
    while experts:
        layer, stacks = experts.popitem()
        weights |= _decode_stacks(layer, stacks, settings, finish)
    return weights


def _read_modules(config: EngineConfig) -> tuple[_Modules, dict[str, _Modules]]:
    """Each module's tensors by suffix, and likewise each layer's stacks of experts."""
    files = {file: safe_open(config.model.folder / file, "pt") for file in config.catalogs[""].stamps}
    modules: _Modules = {}
    experts: dict[str, _Modules] = {}
    for file, name in {location[:2] for location in config.catalogs[""].tensors.values()}:
        tensor = files[file].get_tensor(name)
        if stacked := _STACKED.fullmatch(name):
            layer, stack, suffix = stacked.groups("weight")
            experts.setdefault(layer, {}).setdefault(stack, {})[suffix] = tensor
        else:
            module, _, suffix = name.rpartition(".")
            modules.setdefault(module, {})[suffix] = tensor
    return modules, experts


def _stack_separate_experts(weights: dict[str, Tensor]) -> None:
    """transformers does this itself for only some families."""
    for layer in [match[1] for match in map(_SEPARATE.fullmatch, weights) if match]:
        gate_ups: list[Tensor] = []
        downs: list[Tensor] = []
        while f"{layer}.{len(downs)}.gate_proj.weight" in weights:
            gate, up, down = (
                weights.pop(f"{layer}.{len(downs)}.{part}_proj.weight") for part in ("gate", "up", "down")
            )
            gate_ups.append(torch.cat([gate, up]))
            downs.append(down)
        weights[f"{layer}.gate_up_proj"], weights[f"{layer}.down_proj"] = torch.stack(gate_ups), torch.stack(downs)


def _decode_stacks(
    layer: str, stacks: _Modules, settings: Mapping[str, Any], finish: Callable[[str, Tensor], Tensor]
) -> dict[str, Tensor]:
    """A layer's stacks, in the order of axes that transformers expects. They are decoded one expert at a time."""
    gate_up, down = (next(stacks[stack][key] for key in _CODES if key in stacks[stack]) for stack in _STACKS)
    is_transposed = gate_up.ndim == 3 and gate_up.shape[1:] == (down.shape[2], 2 * down.shape[1])
    is_gpt_oss = "bias" in stacks["down_proj"]
    hidden, width = (down.shape[2], down.shape[1]) if is_transposed else (down.shape[1], gate_up.shape[1] // 2)
    weights = {}
    for stack, shape in zip(_STACKS, [(2 * width, hidden), (hidden, width)], strict=True):
        name, tensors = f"{layer}.{stack}", stacks[stack]
        if is_gpt_oss:
            weights[f"{name}_bias"] = tensors.pop("bias")
        matrices = []
        for expert in range(len(down)):
            own = {suffix: tensor[expert] for suffix, tensor in tensors.items()}
            own = {suffix: each.T if is_transposed and each.ndim == 2 else each for suffix, each in own.items()}
            matrix = finish(name, _decode_expert(own, shape, settings))
            matrices.append(matrix.T if is_gpt_oss else matrix)
        weights[name] = torch.stack(matrices)
    return weights


def _decode_expert(tensors: dict[str, Tensor], shape: tuple[int, int], settings: Mapping[str, Any]) -> Tensor:
    if "blocks" in tensors:
        return _fp4(tensors["blocks"].flatten(1), tensors["scales"])
    named = {suffix if suffix.startswith("weight") else f"weight_{suffix}": each for suffix, each in tensors.items()}
    for suffix in {"weight_global_scale", "weight_scale_2"} & named.keys():  # One, or one each for gate and up.
        named[suffix] = named[suffix].flatten().repeat_interleave(shape[0] // named[suffix].numel())[:, None]
    return _decode(named | {"weight_shape": torch.tensor(shape)}, settings)["weight"]


def _decode(tensors: dict[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors of one module, with its quantised ones replaced by their values."""
    blocks = list(_blocks(settings))
    if "qweight" in tensors:
        weight = _qweight(tensors, settings, blocks)
    elif "weight_packed" in tensors and tensors["weight_packed"].dtype == torch.int32:
        weight = _pack_quantized(tensors, blocks)
    elif "weight_packed" in tensors:
        weight = _fp4(tensors["weight_packed"], tensors["weight_scale"]) / tensors.get("weight_global_scale", 1)
    elif "weight" in tensors and tensors["weight"].element_size() == 1:
        weight = _bytes(tensors, blocks)
    else:
        return tensors
    return {"weight": weight} | ({"bias": tensors["bias"]} if "bias" in tensors else {})


def _bytes(tensors: dict[str, Tensor], blocks: list[tuple[int, int]]) -> Tensor:
    """FP8, int8, and the FP4 of ModelOpt and DeepSeek."""
    codes = tensors["weight"]
    scales = next(tensors[name] for name in ("weight_scale", "weight_scale_inv", "scale") if name in tensors)
    if codes.dtype == torch.uint8 or (codes.dtype == torch.int8 and scales.element_size() == 1):
        return _fp4(codes, scales) * tensors.get("weight_scale_2", 1)
    zeros = _spread(tensors["weight_zero_point"], codes, blocks) if "weight_zero_point" in tensors else 0
    return (codes.float() - zeros) * _spread(_scale_values(scales), codes, blocks)


def _fp4(codes: Tensor, scales: Tensor) -> Tensor:
    values = _E2M1[_fields(codes.view(torch.uint8), 4, word_bits=8).int()]
    group = 16 if scales.dtype == torch.float8_e4m3fn else 32
    return values * _spread(_scale_values(scales), values, [(1, group)])


def _pack_quantized(tensors: dict[str, Tensor], blocks: list[tuple[int, int]]) -> Tensor:
    words, (outputs, inputs) = tensors["weight_packed"], tensors["weight_shape"].tolist()
    bits = 4 if words.shape[1] == -(-inputs // 8) else 8
    codes = _fields(words, bits)[:, :inputs]
    zeros: Tensor | int = 2 ** (bits - 1)
    if "weight_zero_point" in tensors:
        zeros = _spread(_fields(tensors["weight_zero_point"].T, bits).T[:outputs], codes, blocks)
    return (codes - zeros) * _spread(tensors["weight_scale"], codes, blocks)


def _qweight(tensors: dict[str, Tensor], settings: Mapping[str, Any], blocks: list[tuple[int, int]]) -> Tensor:
    """AWQ and GPTQ."""
    words, zero_words, scales = tensors["qweight"], tensors["qzeros"], tensors["scales"].T
    if words.shape[1] != len(scales):
        codes, zeros = (_fields(x, 4).unflatten(1, (-1, 8))[..., _AWQ_FIELDS].flatten(1).T for x in (words, zero_words))
    else:
        bits = 4 if zero_words.shape[1] == -(-len(scales) // 8) else 8
        is_version_1 = settings.get("checkpoint_format", settings.get("format")) != "gptq_v2"
        stored = _fields(zero_words, bits).unique().tolist()
        if settings.get("sym", True) and stored in ([2 ** (bits - 1) - 1], [2 ** (bits - 1)]):
            is_version_1 = stored[0] < 2 ** (bits - 1)  # Symmetric zero points tell it better than the config does.
        if is_version_1:
            zero_words = zero_words.long() + sum(1 << shift for shift in range(0, 32, bits))
        codes, zeros = _fields(words.T, bits), _fields(zero_words, bits).T
    codes, zeros = codes[: len(scales)], zeros[: len(scales)]
    return (codes - _spread(zeros, codes, blocks)) * _spread(scales, codes, blocks)


def _fields(words: Tensor, bits: int, word_bits: int = 32) -> Tensor:
    """The unsigned fields of each row's words, from the low end."""
    shifts = torch.arange(0, word_bits, bits, dtype=words.dtype)
    return (words[..., None] >> shifts & 2**bits - 1).flatten(-2)


def _scale_values(scales: Tensor) -> Tensor:
    if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
        return torch.exp2(scales.view(torch.uint8).float() - 127)
    return scales.float()


def _spread(grid: Tensor, codes: Tensor, blocks: list[tuple[int, int]]) -> Tensor:
    """A grid's value for each of the codes, in float32."""
    grid, (outputs, inputs) = grid.float(), codes.shape[-2:]
    if grid.ndim < 2:
        return grid.flatten().repeat_interleave(outputs // grid.numel())[:, None]
    if grid.ndim == 4:
        grid = grid[:, 0, :, 0]
    counts = tuple(grid.shape[-2:])
    fitting = (block for block in blocks if (-(-outputs // block[0]), -(-inputs // block[1])) == counts)
    rows, columns = next(fitting, (outputs // counts[0], inputs // counts[1]))
    return grid[..., torch.arange(outputs)[:, None] // rows, torch.arange(inputs) // columns]


def _blocks(settings: Mapping[str, Any]) -> Iterator[tuple[int, int]]:
    """Each size of a block or a group that the config names, at any depth."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _blocks(value)
        elif key in ("weight_block_size", "block_structure") and value:
            rows, columns = map(int, value.split("x") if isinstance(value, str) else value)
            yield rows, columns
        elif key in ("group_size", "q_group_size") and isinstance(value, int) and value > 0:
            yield 1, value
        elif key == "quant_algo" and value == "FP8_PB_WO":
            yield 128, 128
