"""The pairwise sum of a matmul's or a mixture's leaves, for both GPU backends."""

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Leaves
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch

_BLOCK = 512
_ROUTER_UNIT = 64


def router_leaves(columns: int) -> Leaves:
    """A router has too few outputs to fill a GPU, so its columns are always cut too."""
    units = cdiv(columns, _ROUTER_UNIT)
    return tuple(min(units * leaf // 8 * _ROUTER_UNIT, columns) for leaf in range(9))


@triton.jit
def bound_of(BOUNDS: tl.constexpr, LEAVES: tl.constexpr, leaf: tl.tensor) -> tl.tensor:
    """`BOUNDS[leaf]`, for a leaf that is known only as the kernel runs."""
    bound = tl.full((), BOUNDS[0], tl.int32)
    for i in tl.static_range(1, LEAVES + 1):
        bound = tl.where(leaf == i, BOUNDS[i], bound)
    return bound


@triton.jit
def tree_sum(leaves: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    if COUNT == 1:
        return leaves[FIRST]
    else:
        return tree_sum(leaves, FIRST, COUNT // 2) + tree_sum(leaves, FIRST + COUNT // 2, COUNT // 2)


@kernel("partials", "out", "size")
def _add_leaves(
    partials: tl.tensor, out: tl.tensor, size: tl.tensor, LEAVES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    leaves: tl.tuple = ()
    for leaf in tl.static_range(LEAVES):
        leaves += (tl.load(partials + leaf * size.to(tl.int64) + i, i < size),)
    tl.store(out + i, tree_sum(leaves, 0, LEAVES), i < size)


def add_leaves(partials: Tensor) -> Tensor:
    """The pairwise sum over the first axis of contiguous float32 [leaves, rows, outputs]."""
    if len(partials) == 1:
        return partials[0]
    out = partials.new_empty(partials.shape[1:])
    launch(_add_leaves, (cdiv(out.numel(), _BLOCK),), partials, out, out.numel(), len(partials), _BLOCK)
    return out
