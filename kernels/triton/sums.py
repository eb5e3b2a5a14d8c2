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
def _with_axis_as(shape: tuple[int, ...], axis: int, *parts: int) -> list[int]:
    sizes = list(shape)
    return [*sizes[:axis], *parts, *sizes[axis + 1 :]]


@triton.jit
def folded_sum(x: tl.tensor, AXIS: tl.constexpr, INVARIANT: tl.constexpr) -> tl.tensor:
    """The sum over an axis. If `INVARIANT`, its second half is added to its first until one value is left.

    That is the cheaper order where a thread holds values that lie far apart. Zeros at the axis' end change nothing.
    """
    if INVARIANT:
        for _ in tl.static_range(_halvings(x.shape[AXIS])):
            x = tl.sum(tl.reshape(x, _with_axis_as(x.shape, AXIS, 2, x.shape[AXIS] // 2)), AXIS)
        # After a last `tl.sum`, whatever the result is broadcast into would get its layout: all of it in every thread.
        return tl.reshape(x, _with_axis_as(x.shape, AXIS))
    else:
        return tl.sum(x, AXIS)
