"""Rounds a matrix into each format, from the formats' definitions. Each encoder also gives the values that it meant.

These make checkpoints of any shape, and need no outside package. `writers.py` has the outside tools.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
E4M3 = torch.float8_e4m3fn


class Encoding(NamedTuple):
    encode: object
    """From a float32 matrix to its tensors by suffix, and its decoded values."""
    config: dict
    multiples: tuple = (1, 1)
    """Of which the matrix's sizes must be."""


def over_blocks(weight, block):
    """Each block's largest magnitude, and a function that spreads a value for each block over the matrix."""
    rows, columns = (min(side or size, size) for side, size in zip(block, weight.shape, strict=True))
    largest = F.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0].clamp(min=1e-4)
    return largest, lambda grid: grid.float().kron(torch.ones(rows, columns))[: len(weight), : weight.shape[1]]


def words(fields, bits):
    """Along the last dimension, from the low end of an int32."""
    fields = F.pad(fields.long(), (0, -fields.shape[-1] % (32 // bits))).unflatten(-1, (-1, 32 // bits))
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def fp8(weight, block, suffix="weight_scale", dtype=torch.float32, reshape=lambda scales: scales):
    largest, spread = over_blocks(weight, block)
    scales = torch.exp2((largest / 448).log2().ceil()) if dtype == torch.float8_e8m0fnu else largest / 448
    scales = scales.to(dtype)
    codes = (weight / spread(scales)).clamp(-448, 448).to(E4M3)
    return {"weight": codes, suffix: reshape(scales)}, codes.float() * spread(scales)


def mistral_fp8(weight):
    tensors, values = fp8(weight, (None, None), "weight_scale_inv", torch.bfloat16, torch.squeeze)
    return tensors | {"activation_scale": torch.tensor(0.5, dtype=torch.bfloat16)}, values


def fp4(weight, group, codes_name, scales_name="weight_scale"):
    largest, spread = over_blocks(weight, (1, group))
    if group == 32:
        exponents = (largest / 6).log2().ceil()
        tensors, factors = {scales_name: (exponents + 127).to(torch.uint8)}, spread(torch.exp2(exponents))
    else:
        whole = largest.max() / 2688
        scales = (largest / 6 / whole).clamp(2**-6, 448).to(E4M3)
        inverse = {"weight_global_scale": (1 / whole)[None], "input_global_scale": torch.ones(1)}
        tensors = {scales_name: scales} | (inverse if codes_name == "weight_packed" else {"weight_scale_2": whole})
        factors = spread(scales) * whole
    sizes = ((weight / factors).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (weight < 0)).to(torch.uint8)
    return tensors | {codes_name: codes[:, 0::2] | codes[:, 1::2] << 4}, E2M1[sizes] * weight.sign() * factors


def integers(weight, bits, group, symmetric, dtype=torch.float16):
    """Unsigned codes, zero points, scales and values. Some scales are negative, and some zero points are 0."""
    largest, spread = over_blocks(weight, (1, group))
    middle, chance = 2 ** (bits - 1), torch.rand(largest.shape, generator=torch.Generator().manual_seed(weight.numel()))
    zeros = torch.full_like(largest, middle) if symmetric else (middle - 2 + 5 * chance).floor() * (chance > 0.03)
    scales = (largest / (middle - 1) * torch.where(chance > 0.9, -1, 1)).to(dtype)
    codes = (weight / spread(scales) + spread(zeros)).round().clamp(0, 2**bits - 1)
    return codes, zeros, scales, (codes - spread(zeros)) * spread(scales)


def awq(weight, group):
    codes, zeros, scales, values = integers(weight, 4, group, symmetric=False)
    packed = [words(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4) for x in (codes, zeros)]
    return {"qweight": packed[0], "qzeros": packed[1], "scales": scales.T}, values


def gptq(weight, bits, group, symmetric, version):
    codes, zeros, scales, values = integers(weight, bits, group, symmetric)
    offset = {4: 0x11111111, 8: 0x01010101}[bits] if version == 1 else 0
    tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - offset, "scales": scales.T}
    return tensors | {"g_idx": torch.arange(weight.shape[1], dtype=torch.int32) // (group or 2**30)}, values


def pack_quantized(weight, bits, group, symmetric):
    codes, zeros, scales, values = integers(weight, bits, group, symmetric, torch.bfloat16)
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(weight.shape)}
    return tensors | ({} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}), values


def int8(weight, symmetric):
    codes, zeros, scales, values = integers(weight, 8, None, symmetric, torch.bfloat16)
    tensors = {"weight": (codes - 128).to(torch.int8), "weight_scale": scales}
    return tensors | ({} if symmetric else {"weight_zero_point": (zeros - 128).to(torch.int8)}), values


def compressed(activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]}


def _gptq(bits, group, symmetric, version):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": symmetric}
    config["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    return Encoding(partial(gptq, bits=bits, group=group, symmetric=symmetric, version=version), config, (8, 8))


def _pack_quantized(bits, group, symmetric):
    config = compressed(num_bits=bits, group_size=group, symmetric=symmetric)
    return Encoding(partial(pack_quantized, bits=bits, group=group, symmetric=symmetric), config)


FP8 = {"type": "float", "num_bits": 8}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32}
ENCODINGS = {
    "fp8 block": Encoding(partial(fp8, block=(128, 128), suffix="weight_scale_inv"), BLOCKS),
    "fp8 deepseek": Encoding(partial(fp8, block=(128, 128), suffix="scale", dtype=torch.float8_e8m0fnu), BLOCKS),
    "fp8 modelopt block": Encoding(
        partial(fp8, block=(128, 128), reshape=lambda scales: scales[:, None, :, None]), {"quant_algo": "FP8_PB_WO"}
    ),
    "fp8 channel": Encoding(partial(fp8, block=(1, None), dtype=torch.bfloat16), compressed(FP8, **FP8)),
    "fp8 modelopt channel": Encoding(
        partial(fp8, block=(1, None), reshape=torch.flatten), {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    ),
    "fp8 tensor": Encoding(partial(fp8, block=(None, None), reshape=torch.squeeze), {"quant_algo": "FP8"}),
    "fp8 mistral": Encoding(mistral_fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "int8": Encoding(partial(int8, symmetric=True), compressed(num_bits=8)),
    "int8 zeros": Encoding(partial(int8, symmetric=False), compressed(num_bits=8, symmetric=False)),
    "nvfp4": Encoding(
        partial(fp4, group=16, codes_name="weight_packed"), compressed(type="float", num_bits=4, group_size=16), (1, 16)
    ),
    "nvfp4 modelopt": Encoding(partial(fp4, group=16, codes_name="weight"), {"quant_algo": "NVFP4"}, (1, 16)),
    "mxfp4": Encoding(
        partial(fp4, group=32, codes_name="weight_packed"), compressed(type="float", num_bits=4, group_size=32), (1, 32)
    ),
    "awq": Encoding(partial(awq, group=64), {"quant_method": "awq", "w_bit": 4, "q_group_size": 64}, (8, 1)),
    "gptq": _gptq(4, 128, True, 1),
    "gptq zeros": _gptq(4, 32, False, 1),
    "gptq v2 row": _gptq(4, None, False, 2),
    "gptq 8": _gptq(8, 64, False, 1),
    "gptq 8 v2 row": _gptq(8, None, True, 2),
    "auto-round": _gptq(4, 32, True, 1)._replace(config=AUTO_ROUND),
    "auto-round awq": Encoding(
        partial(awq, group=32), AUTO_ROUND | {"sym": False, "packing_format": "auto_round:auto_awq"}, (8, 1)
    ),
    "int4": _pack_quantized(4, 128, True),
    "int4 zeros": _pack_quantized(4, 64, False),
    "int4 zeros 96": _pack_quantized(4, 96, False),
    "int4 row": _pack_quantized(4, None, True),
    "int8 packed": _pack_quantized(8, 32, False),
}
