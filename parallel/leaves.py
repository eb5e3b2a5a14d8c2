"""Cuts for sums that have the same bits on 1, 2, 4 or 8 shards.

A dimension is halved three times, whatever the number of shards. Each of the eight *leaves* is summed by itself, and
they are added pairwise. A shard owns a half, a quarter or one of them, so the all-reduce adds the top of the same tree.
A cut is given by its bounds: where each leaf starts, and then the end. A leaf may be empty.
"""

from collections.abc import Callable
from itertools import pairwise

Leaves = tuple[int, ...]
"""As in `kernels.layouts`, which would bring PyTorch into `launch --help`."""
LEAVES = 8
_COLUMN_UNIT = 64
"""Matmul kernels take this many inputs at a time."""


def halve(count: int, size: int = 1) -> Leaves:
    """The leaves of `count` items of `size` columns each."""
    return tuple(size * bound for bound in _bisect(count, _middle))


def halve_heads(query_heads: int, kv_heads: int, head_size: int = 1) -> Leaves:
    """The leaves of the query heads' columns. KV heads are halved first, and then the query heads of one."""
    group = query_heads // kv_heads

    def middle(start: int, stop: int) -> int:
        return group * _middle(start // group, stop // group) if stop - start > group else _middle(start, stop)

    return tuple(head_size * bound for bound in _bisect(query_heads, middle))


def halve_columns(count: int, alignment: int = 1, group: int = 1) -> Leaves:
    """The leaves of a dimension that may be cut at any multiple of `alignment`.

    If it is wide enough, the cuts suit the kernels, and fall between the groups of `group` columns that share a scale.
    """
    unit = max(_COLUMN_UNIT, group & -group)
    while unit > alignment and count < LEAVES * unit:
        unit //= 2
    return tuple(min(bound, count) for bound in halve(-(-count // unit), unit))


def _middle(start: int, stop: int) -> int:
    """The first half is the larger, so the first shard is the largest."""
    return (start + stop + 1) // 2


def _bisect(count: int, middle: Callable[[int, int], int]) -> list[int]:
    bounds = [0, count]
    while len(bounds) <= LEAVES:
        bounds = [0, *(bound for start, stop in pairwise(bounds) for bound in (middle(start, stop), stop))]
    return bounds
