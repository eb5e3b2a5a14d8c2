"""Dense matmuls with float16 or FP8 weights. cuBLAS takes a float16 weight with many tokens, and the rest run here."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.cuda.kernel import Kernel
from enfilade.kernels.formats import FP8_BLOCK, Fp8, Matrix
from enfilade.kernels.layouts import Router, Routes
from enfilade.kernels.triton.launching import cdiv, gpu_info, power_of_two
from enfilade.kernels.triton.matmul import MAX_ROWS, finish_into
from enfilade.kernels.triton.routing import choose_experts
from enfilade.kernels.triton.tokenwise import add_norm
from enfilade.kernels.triton.unpacking import PLAIN, operands

SLAB = 1024
"""Tokens whose float32 gate and up values are in memory at a time."""


def _has_few(BITS: int, NORM: int, BATCH: int, HEIGHT: int) -> bool:
    return (BATCH, HEIGHT) in [(8, 32), (16, 32)] or (BITS, NORM, BATCH, HEIGHT) in [(16, 0, 8, 8), (16, 0, 32, 32)]


ONE = Kernel("sm70/project_one.cu", BITS=(8, 16), NORM=(0, 1))
FEW = Kernel("sm70/project_few.cu", where=_has_few, BITS=(8, 16), NORM=(0, 1), BATCH=(8, 16, 32), HEIGHT=(8, 32))
MANY = Kernel("sm70/project_many.cu", BATCH=(64, 128))


def _aligned(x: Tensor, groups: int = 1) -> Tensor:
    """Rows whose groups all start on 16 bytes. Anything else is copied, and each group filled up with zeros."""
    size = x.element_size()
    columns = x.shape[1] // groups
    if x.stride(1) == 1 and not (x.data_ptr() % 16 or x.stride(0) * size % 16 or columns * size % 16):
        return x
    padded = F.pad(x.unflatten(1, (groups, columns)), (0, -columns % (16 // size)))
    return padded.flatten(1).clone(memory_format=torch.contiguous_format)


def _many_tokens(x: Tensor, weight: Matrix) -> int:
    """The tokens in a tile of `MANY`, or zero where its tiles would be mostly empty or too few for the GPU."""
    if not isinstance(weight, Fp8) or len(x) <= 32:
        return 0
    tiles = len(weight.scales) * cdiv(len(x), 64)
    num_sms = gpu_info(x.device).num_sms
    if 2 * tiles < num_sms:
        return 0
    return 64 if len(x) <= 64 or tiles < 2 * num_sms else 128


def _for_cublas(x: Tensor, weight: Matrix) -> bool:
    return isinstance(weight, Tensor) and len(x) > MAX_ROWS


def _multiply(
    x: Tensor, weight: Matrix, out: Tensor, *, groups: int = 1, bias: Tensor | None = None, gated: bool = False,
    norm: Tensor | None = None, eps: float = 0.0,
) -> Tensor:  # fmt: skip
    """Run the kernel that suits the number of tokens, in one launch."""
    codes, scales, weight_format = operands(weight)
    for tensor in x, norm, bias, codes if weight_format == PLAIN else None:
        if tensor is not None and tensor.dtype != torch.float16:
            raise ValueError(f"the sm70 kernels multiply float16, not {tensor.dtype}")
    x = _aligned(x, groups)
    codes = _aligned(codes)
    bias = None if bias is None else bias.contiguous()
    tokens = len(x)
    channels = len(codes) // groups
    columns = codes.shape[1]
    wide = out.dtype == torch.float32
    args = x, norm, codes, scales, bias, out, x.stride(0), tokens, channels, columns, gated, wide, eps
    kind = {"BITS": weight_format, "NORM": norm is not None}
    num_sms = gpu_info(x.device).num_sms
    if tokens == 1:
        # A team of 2 ** power warps shares a channel, and each warp reads 1 KiB of it or more.
        channel_bytes = columns * codes.element_size()
        power = min((channel_bytes // 2048).bit_length(), 3)
        ONE((cdiv(channels, 32 >> power), 1, groups), *args, power, **kind)
    elif tile := _many_tokens(x, weight):
        MANY((cdiv(tokens, tile), channels // FP8_BLOCK, groups), *args, BATCH=tile)
    else:
        plain = weight_format == PLAIN and norm is None
        if plain and len(codes) * cdiv(tokens, 16) < 16 * num_sms:  # Taller tiles would leave half the GPU idle.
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


def _cublas(x: Tensor, weight: Tensor, out: Tensor, groups: int = 1, bias: Tensor | None = None) -> Tensor:
    left, target = (tensor.unflatten(1, (groups, -1)).transpose(0, 1) for tensor in (x, out))
    right = weight.unflatten(0, (groups, -1)).mT
    if out.dtype == x.dtype:
        with _float32_sums():
            if bias is None:
                torch.bmm(left, right, out=target)
            else:
                torch.addmm(bias, x, weight.T, out=out)
        return out
    if x.is_cuda:
        torch.bmm(left, right, out_dtype=out.dtype, out=target)
    else:  # The emulator
        target.copy_(left.float() @ right.float())
    return out if bias is None else out.add_(bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None) -> Tensor:
    if out is None:
        out = x.new_empty(len(x), len(weight))
    if _for_cublas(x, weight):
        return _cublas(x, weight, out, bias=bias)
    return _multiply(x, weight, out, bias=bias)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = x.new_empty(len(x), len(weight) // 2)
    if not _for_cublas(x, weight):
        return _multiply(x, weight, out, bias=bias, gated=True)
    slabs = cdiv(len(x), SLAB)
    sums = x.new_empty(cdiv(len(x), slabs), len(weight), dtype=torch.float32)
    for rows, target in zip(x.tensor_split(slabs), out.tensor_split(slabs), strict=True):
        finish_into(target, _cublas(rows, weight, sums[: len(rows)])[None], bias, gated=True)
    return out


def project(x: Tensor, weight: Matrix, groups: int, float32: bool) -> Tensor:
    channels = len(operands(weight)[0])
    if isinstance(weight, Fp8) and channels // groups % FP8_BLOCK:  # A tile would straddle two rows of scales.
        results = [project(inputs, weight, 1, float32).chunk(groups, 1) for inputs in x.chunk(groups, 1)]
        return torch.cat([result[group] for group, result in enumerate(results)], 1)
    out = x.new_empty(len(x), channels, dtype=torch.float32 if float32 else x.dtype)
    if isinstance(weight, Tensor) and _for_cublas(x, weight):
        return _cublas(x, weight, out, groups)
    return _multiply(x, weight, out, groups=groups)


def norm_project(x: Tensor, norm: Tensor, eps: float, weight: Matrix) -> Tensor:
    if x.shape[1] % 8 or _for_cublas(x, weight) or _many_tokens(x, weight):
        return project(add_norm(x.float().contiguous(), None, norm, eps), weight, 1, False)
    return _multiply(x, weight, x.new_empty(len(x), len(operands(weight)[0])), norm=_aligned(norm[None]), eps=eps)


def route(x: Tensor, router: Router, ids: Tensor | None) -> Routes:
    return choose_experts(project(x, router.weight, 1, True)[:, None], router, ids)
