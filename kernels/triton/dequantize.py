"""A temporary 16-bit copy of a packed weight, for cuBLAS. In a prefill, making it costs less than decoding in tiles."""

import torch
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import Packed
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch
from enfilade.kernels.triton.unpacking import Weight, load_tile, operand, row_factors

MIN_ROWS = 384
"""It is over `matmul.MAX_ROWS`, whose kernels read their weight before the kernel that writes it has finished."""
MAX_VALUES = 2**28
"""A larger weight's copy would take too much memory from the KV cache."""


@kernel("out", "w")
def _dequantize(
    out: tl.tensor, w: Weight, outputs: tl.tensor, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr
) -> None:
    dtype: tl.constexpr = out.dtype.element_ty
    step, channels = tl.program_id(1), tl.minimum(tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), outputs - 1)
    values = load_tile(w, channels, step, BLOCK_K, dtype) * row_factors(w, channels[:, None], dtype)
    k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    await_inputs(PDL)
    tl.store(out + channels.to(tl.int64)[:, None] * w.COLUMNS + k, values, k < w.COLUMNS)


def pays(x: Tensor, weight: Packed) -> bool:
    channels, columns = weight.shape
    return len(x) >= MIN_ROWS and channels * columns <= MAX_VALUES and x.element_size() == 2


def is_head(out: Tensor) -> bool:
    """An LM head is never copied. It seldom gets so many rows, so the memory budget has no room for that."""
    return out.dtype == torch.float32


def dequantized(weight: Packed, like: Tensor) -> Tensor:
    channels, columns = weight.shape
    out = like.new_empty(channels, columns)
    launch(_dequantize, (cdiv(channels, 16), cdiv(columns, 512)), out, operand(weight), channels, 16, 512)
    return out
