"""Sums whose order does not depend on how the compiler spreads a tensor over threads, as that of `tl.sum` does."""

import triton
import triton.language as tl


@triton.constexpr_function
def _halvings(size: int) -> int:
    return size.bit_length() - 1


@triton.constexpr_function
def _in_pairs(shape: tuple[int, ...]) -> list[int]:
    *outer, size = shape
    return [*outer, size // 2, 2]


@triton.jit
def pairwise_sum(x: tl.tensor) -> tl.tensor:
    """Over the last axis, neighbours first. A sum of two has only one order."""
    for _ in tl.static_range(_halvings(x.shape[-1])):
        x = tl.sum(tl.reshape(x, _in_pairs(x.shape)), -1)
    return tl.sum(x, -1)


@triton.jit
def row_sum(x: tl.tensor, INVARIANT: tl.constexpr) -> tl.tensor:
    """The sum over the last axis."""
    if INVARIANT:
        return pairwise_sum(x)
    else:
        return tl.sum(x, -1)


@triton.constexpr_function
def _axis_as_twos(shape: tuple[int, ...], axis: int, count: int) -> list[int]:
    sizes = list(shape)
    return [*sizes[:axis], *[2] * count, *sizes[axis + 1 :]]


@triton.jit
def folded_sum(x: tl.tensor, AXIS: tl.constexpr, INVARIANT: tl.constexpr) -> tl.tensor:
    """The sum over an axis. If `INVARIANT`, its second half is added to its first until one value is left.

    That is the cheaper order where a thread holds values that lie far apart. Zeros at the axis' end change nothing.
    """
    if INVARIANT:
        folded = tl.reshape(x, _axis_as_twos(x.shape, AXIS, _halvings(x.shape[AXIS])))
        for level in tl.static_range(_halvings(x.shape[AXIS])):
            folded = tl.sum(folded, AXIS + level, keep_dims=True)
        # Dropped one by one, the axes would leave a layout that makes every thread hold all rows of a broadcast.
        return tl.reshape(folded, _axis_as_twos(x.shape, AXIS, 0))
    else:
        return tl.sum(x, AXIS)
