"""The steps of `cuda/relay.py` in Triton."""

import triton
import triton.language as tl


@triton.jit
def hand_over(counter: tl.tensor) -> tl.tensor:
    """Publish this program's stores. Returns how many programs did so before it, and may then read theirs."""
    tl.debug_barrier()
    return tl.atomic_add(counter, 1, sem="acq_rel")


@triton.jit
def await_hand_overs(counter: tl.tensor, count: tl.tensor) -> None:
    while tl.atomic_add(counter, 0, sem="acquire") < count:
        pass


@triton.jit
def leave(counter: tl.tensor) -> None:
    """End a program that has waited."""
    if tl.atomic_add(counter, 1, sem="relaxed") == tl.num_programs(0) - 1:
        tl.store(counter, 0)
