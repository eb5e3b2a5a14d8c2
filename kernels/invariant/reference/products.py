"""Matmuls that BLAS cannot round, and whose order of addition therefore does not matter.

Each row of an operand is rounded to whole multiples of a power of two, which that row alone decides. The multiples are
so small that every partial sum is a whole number of at most 2 ** 53, and float64 holds those exactly. The error is
about that of a float32 matmul. Columns of zeros change nothing, wherever they are.
"""

import torch
from torch import Tensor

_BITS = 26
"""A rounded weight is at most 2 ** 26 steps. A rounded row of activations adds up to at most 2 ** 27."""
_EXPONENT = 0x7FF << 52
_BLOCK = 2**18
"""So many weights are widened to float64 at a time, and stay in the cache."""


def running_sum(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    """From first to last, in float64, which is how the CPU's `cumsum` adds. Zeros change nothing."""
    if x.shape[dim] == 0:
        return x.sum(dim, keepdim)
    last = x.cumsum(dim).narrow(dim, -1, 1)
    return last if keepdim else last.squeeze(dim)


def _power_of_two(bounds: Tensor) -> Tensor:
    """The greatest that is at most each bound, in float64. Zero stays zero, and NaN becomes infinite."""
    return (bounds.double().view(torch.int64) & _EXPONENT).view(torch.float64)


def _rounded(x: Tensor, bounds: Tensor) -> Tensor:
    """In float64, and in steps of which less than 2 ** `_BITS` make up a row's bound."""
    shift = _power_of_two(bounds) * (1.5 * 2.0 ** (53 - _BITS))  # Its last bit is one step.
    return x.to(torch.float64, copy=True).add_(shift).sub_(shift)


def _largest(x: Tensor) -> Tensor:
    sizes = x.abs()
    if x.itemsize == 2:  # Their bits are in the same order, and the CPU compares integers faster.
        return sizes.view(torch.int16).amax(-1, keepdim=True).view(x.dtype)
    return sizes.amax(-1, keepdim=True)


def _split(x: Tensor) -> Tensor:
    """x's rounded rows, followed by what that rounding left of them, which is rounded in its turn."""
    x = x.double()
    high = _rounded(x, running_sum(x.abs(), -1, keepdim=True))
    rest = x - high
    return torch.cat([high, _rounded(rest, running_sum(rest.abs(), -1, keepdim=True))], dim=-2)


def _joined(products: Tensor) -> Tensor:
    high, low = products.tensor_split(2, dim=-2)
    return (high + low).float()


def product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.mT` in float32. Each result depends on its row of x and its row of the weight alone."""
    if not weight.numel():
        return x.float() @ weight.float().mT
    rows = _split(x)
    blocks = weight.split(max(_BLOCK * weight.shape[-2] // weight.numel(), 64), dim=-2)
    return torch.cat([_joined(rows @ _rounded(block, _largest(block)).mT) for block in blocks], dim=-1)


def weighted_sum(shares: Tensor, values: Tensor) -> Tensor:
    """`shares @ values` in float32. A finite row of `values` with a share of zero might as well not be there."""
    sizes = _power_of_two(_largest(values))
    normalised = values / sizes.masked_fill(sizes == 0, 1)
    return _joined(_split(shares * sizes.mT) @ _rounded(normalised, torch.ones_like(sizes)))
