"""Dense matmuls. With many tokens cuBLAS takes a float16 weight, or a float16 copy of a packed one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.cuda.packed import arguments
from enfilade.kernels.formats import Layout, Matrix, Packed, as_packed, layout_of
from enfilade.kernels.layouts import Activation, Router, Routes
from enfilade.kernels.triton import dequantize, matmul
from enfilade.kernels.triton.launching import cdiv, gpu_info, power_of_two
from enfilade.kernels.triton.norms import add_norm
from enfilade.kernels.triton.routing import choose_experts, route_one

SLAB = 1024
"""Tokens whose float32 gate and up values are in memory at a time."""
_DEEPSEEKS = Layout.PLAIN, Layout.FP8
"""The layouts whose kernels can norm their input, or take a second weight. Only DeepSeek-V4 asks for those."""
_MANY_TOKENS, _MANY_CHANNELS = 64, 128


def _has_one(LAYOUT: Layout, NORM: int, PAIRED: int = 0) -> bool:
    return (LAYOUT in _DEEPSEEKS) >= NORM + PAIRED


def _has_few(LAYOUT: Layout, NORM: int, BATCH: int, HEIGHT: int) -> bool:
    if (BATCH, HEIGHT) in [(8, 32), (16, 32)]:
        return _has_one(LAYOUT, NORM)
    return LAYOUT is Layout.PLAIN and not NORM and (BATCH, HEIGHT) in [(8, 8), (32, 32)]


ONE = Kernel("sm70/project_one.cu", where=_has_one, LAYOUT=Layout, NORM=(0, 1), PAIRED=(0, 1))
FEW = Kernel("sm70/project_few.cu", where=_has_few, LAYOUT=Layout, NORM=(0, 1), BATCH=(8, 16, 32), HEIGHT=(8, 32))
MANY = Kernel("sm70/project_many.cu", LAYOUT=[layout for layout in Layout if layout is not Layout.PLAIN])


def aligned(x: Tensor, groups: int = 1) -> Tensor:
    """Rows whose groups all start on 16 bytes. Anything else is copied, and each group filled up with zeros."""
    size = x.element_size()
    columns = x.shape[1] // groups
    if x.stride(1) == 1 and not (x.data_ptr() % 16 or x.stride(0) * size % 16 or columns * size % 16):
        return x
    padded = F.pad(x.unflatten(1, (groups, columns)), (0, -columns % (16 // size)))
    return padded.flatten(1).clone(memory_format=torch.contiguous_format)


def _are_many(x: Tensor, weight: Matrix) -> bool:
    """Whether `MANY` suits. Its tiles must be neither mostly empty nor too few for the GPU."""
    tiles = cdiv(weight.shape[0], _MANY_CHANNELS) * cdiv(len(x), _MANY_TOKENS)
    return isinstance(weight, Packed) and len(x) > 32 and 2 * tiles >= gpu_info(x.device).num_sms


def _for_cublas(x: Tensor, weight: Matrix) -> bool:
    return len(x) > matmul.MAX_ROWS if isinstance(weight, Tensor) else dequantize.pays(x, weight)


def _in_float16(weight: Matrix, x: Tensor) -> Tensor:
    return weight if isinstance(weight, Tensor) else dequantize.dequantized(weight, x)


def _one_row_blocks(channels: int, columns: int, layout: Layout, num_sms: int) -> tuple[int, int]:
    """The channels that a block of `ONE` takes, and the power of two of its warps that share each of them."""
    warps = 8 if layout is Layout.PLAIN else 4
    for_each_team = 8 if layout is Layout.INT4 else 4
    power = (columns * layout.bits // 8 // 2048).bit_length()  # Each warp reads 1 KiB of a channel or more.
    if layout is not Layout.PLAIN:  # A warp's start and end take time from decoding, so few more start than fit.
        power = min(power, max((64 * num_sms // channels).bit_length(), layout.bits // 8))
    power = min(power, warps.bit_length() - 1)
    return for_each_team * warps >> power, power


def matmul_arguments(
    x: Tensor, weight: Matrix, out: Tensor, groups: int, bias: Tensor | None, activation: Activation,
    norm: Tensor | None, eps: float,
) -> tuple[Any, ...]:  # fmt: skip
    """What `MATMUL_PARAMETERS` in `projections.cuh` declares."""
    for tensor in x, norm, bias, weight if isinstance(weight, Tensor) else None:
        if tensor is not None and tensor.dtype != torch.float16:
            raise ValueError(f"the sm70 kernels multiply float16, not {tensor.dtype}")
    x = aligned(x, groups)
    if isinstance(weight, Tensor):
        weight = aligned(as_packed(weight).codes)
    bias = None if bias is None else bias.contiguous()
    wide = out.dtype == torch.float32
    sizes = x.stride(0), out.stride(0), len(x), weight.shape[0] // groups, weight.shape[1]
    return x, norm, *arguments(weight), bias, out, *sizes, int(activation), wide, eps


def _multiply(
    x: Tensor, weight: Matrix, out: Tensor, *, groups: int = 1, bias: Tensor | None = None,
    activation: Activation = Activation.NONE, norm: Tensor | None = None, eps: float = 0.0,
) -> Tensor:  # fmt: skip
    """Run the kernel that suits the number of tokens, in one launch."""
    args = matmul_arguments(x, weight, out, groups, bias, activation, norm, eps)
    tokens, layout = len(x), layout_of(weight)
    channels, columns = weight.shape[0] // groups, weight.shape[1]
    kind = {"LAYOUT": layout, "NORM": norm is not None}
    num_sms = gpu_info(x.device).num_sms
    if tokens == 1:
        height, power = _one_row_blocks(groups * channels, columns, layout, num_sms)
        ONE((cdiv(channels, height), 1, groups), *args, power, None, None, 0, **kind, PAIRED=False)
    elif _are_many(x, weight):
        MANY((cdiv(tokens, _MANY_TOKENS), cdiv(channels, _MANY_CHANNELS), groups), *args, LAYOUT=layout)
    else:
        plain = layout is Layout.PLAIN and norm is None
        if plain and groups * channels * cdiv(tokens, 16) < 16 * num_sms:  # Taller tiles would leave half the GPU idle.
            tile, height = 8, 8
        else:
            tile = min(max(power_of_two(tokens), 8), 32 if plain else 16)
            height = 32
        FEW((cdiv(tokens, tile), cdiv(channels, height), groups), *args, **kind, BATCH=tile, HEIGHT=height)
    return out


@contextmanager
def _float32_sums() -> Iterator[None]:
    """By default PyTorch lets cuBLAS reduce a split-K matmul in float16."""
    settings = torch.backends.cuda.matmul
    before = settings.allow_fp16_reduced_precision_reduction
    settings.allow_fp16_reduced_precision_reduction = False
    try:
        yield
    finally:
        settings.allow_fp16_reduced_precision_reduction = before


def _cublas(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, groups: int = 1) -> Tensor:
    with _float32_sums():
        return matmul.cublas(x, weight, bias, out, groups)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    return project(x, weight, bias, x.new_empty(len(x), len(weight)) if out is None else out, 1)


def project(x: Tensor, weight: Matrix, bias: Tensor | None, out: Tensor, groups: int) -> Tensor:
    if _for_cublas(x, weight) and not (isinstance(weight, Packed) and dequantize.is_head(out)):
        return _cublas(x, _in_float16(weight, x), bias, out, groups)
    return _multiply(x, weight, out, groups=groups, bias=bias)


def try_pair(x: Tensor, weight: Matrix, plain: Tensor, out: Tensor, wide: Tensor) -> bool:
    layout, (channels, columns) = layout_of(weight), weight.shape
    if len(x) != 1 or layout not in _DEEPSEEKS or columns % 8 or plain.dtype != torch.float16:
        return False
    args = matmul_arguments(x, weight, out, 1, None, Activation.NONE, None, 0.0)
    height, power = _one_row_blocks(channels, columns, layout, gpu_info(x.device).num_sms)
    second = aligned(as_packed(plain).codes), wide, len(plain)
    ONE((cdiv(channels, height) + cdiv(len(plain), 4),), *args, power, *second, LAYOUT=layout, NORM=False, PAIRED=True)
    return True


def add_linear(residual: Tensor, x: Tensor, weight: Matrix) -> None:
    if isinstance(weight, Tensor) or _for_cublas(x, weight):
        matmul.add_linear(residual, x, _in_float16(weight, x))
    else:
        residual += _multiply(x, weight, torch.empty_like(residual))


def gated_linear(x: Tensor, weight: Matrix, bias: Tensor | None, activation: Activation = Activation.SILU) -> Tensor:
    out = x.new_empty(len(x), weight.shape[0] // 2)
    if not _for_cublas(x, weight):
        return _multiply(x, weight, out, bias=bias, activation=activation)
    weight = _in_float16(weight, x)
    slabs = cdiv(len(x), SLAB)
    sums = x.new_empty(cdiv(len(x), slabs), len(weight), dtype=torch.float32)
    for rows, target in zip(x.tensor_split(slabs), out.tensor_split(slabs), strict=True):
        matmul.finish_into(target, _cublas(rows, weight, None, sums[: len(rows)])[None], bias, activation)
    return out


def norm_project(x: Tensor, norm: Tensor, eps: float, weight: Matrix) -> Tensor:
    out = x.new_empty(len(x), weight.shape[0])
    if x.shape[1] % 8 or layout_of(weight) not in _DEEPSEEKS or _for_cublas(x, weight) or _are_many(x, weight):
        return project(add_norm(x.float().contiguous(), None, norm, eps), weight, None, out, 1)
    return _multiply(x, weight, out, norm=aligned(norm[None]), eps=eps)


def route(x: Tensor, router: Router, ids: Tensor | None) -> Routes:
    if len(x) == 1:
        return route_one(x, router, ids)
    logits = x.new_empty(len(x), len(router.weight), dtype=torch.float32)
    return choose_experts(linear(x, router.weight, None, logits)[:, None], router, ids)
