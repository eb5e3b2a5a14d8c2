"""Leaves as the arguments that `LEAF_PARAMETERS` in `leaves.cuh` declares."""

from enfilade.kernels.layouts import Leaves

MAX_LEAVES = 8


def leaf_arguments(leaves: Leaves, size: int) -> tuple[int, ...]:
    """`size` is that of the range which they cut."""
    count = len(leaves) - 1
    if count not in (1, 2, 4, MAX_LEAVES) or sorted((0, *leaves, size)) != [0, *leaves, size]:
        raise ValueError(f"{leaves} are not the bounds of 1, 2, 4 or 8 leaves from 0 to {size}")
    return count, *leaves, *[leaves[-1]] * (MAX_LEAVES - count)
