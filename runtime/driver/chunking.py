"""Chunked prefill: how many prompt tokens a step takes, and which prompts get them."""

import math
from collections.abc import Mapping
from itertools import accumulate

from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.steps import CHUNKS_IN_GRAPH, PREFILL_SIZES

_SMALL_STEP = 512
"""Prompts are not spread over steps of fewer tokens, since each step pays for launches and for reading the weights."""
_SMALL_GRAPH_STEP = 256
"""The same for a step that runs as a CUDA graph, which pays for no launches."""
_LONG_PREFILL = 2
"""A prefill that would fill more steps than this lets shorter prompts start beside it."""


def prefill_budget(capacity: Capacity, stages: int, backlog: int, round_tokens: int, rows_are_scarce: bool) -> int:
    """The prompt tokens that a step may take beside its rounds, out of the `backlog` that could be prefilled now.

    A step that is longer than its neighbours idles the other stages, so a pipeline spreads the backlog over steps.
    """
    room = capacity.max_num_batched_tokens - round_tokens
    fits_a_graph = 0 < round_tokens <= capacity.graph_tokens - _SMALL_GRAPH_STEP
    if fits_a_graph and stages > 1 and rows_are_scarce:
        # Requests queue for rows anyway, so an even pace counts for more than an early first token.
        wanted = max(backlog // (2 * stages) + CHUNKS_IN_GRAPH, _SMALL_GRAPH_STEP)
        graph_size = next((size for size in PREFILL_SIZES if size >= wanted), wanted)
        return min(room, graph_size - CHUNKS_IN_GRAPH)  # Each padding chunk takes a token.
    steps = min(backlog // _SMALL_STEP, stages)
    if steps > 1:
        return min(room, -(-backlog // steps))
    return room


def longest_admissible(remaining: list[int], budget: int) -> float:
    """The most uncached tokens that a new prompt may have, beside prefills with `remaining` tokens left.

    With zero, no prompt may start. Beside a long prefill, a prompt may start if it is under half as long.
    """
    if sum(remaining) < budget:
        return math.inf
    if max(remaining) <= _LONG_PREFILL * budget:
        return 0
    # Half of the step goes to the shortest prefills. A new one must be well below the one at which that half runs out.
    shortest_first = sorted(remaining)
    totals = accumulate(shortest_first)
    last_served = next(size for size, total in zip(shortest_first, totals, strict=True) if total >= budget // 2)
    return last_served // 2


def chunk_sizes(prefills: list[Seq], budget: int, limits: Mapping[Seq, int]) -> dict[Seq, int]:
    """The prefills that get tokens, and how many. The oldest come first, but beside a long one the shortest get half.

    No chunk goes past its sequence's position in `limits`, if it has one.
    """
    sizes = dict.fromkeys(prefills, 0)
    if any(_remaining(seq) > _LONG_PREFILL * budget for seq in prefills):
        half = budget // 2
        unused = _hand_out(half, sorted(prefills, key=_remaining), sizes, limits)
        budget += unused - half
    _hand_out(budget, prefills, sizes, limits)
    return {seq: size for seq, size in sizes.items() if size}


def _hand_out(tokens: int, prefills: list[Seq], sizes: dict[Seq, int], limits: Mapping[Seq, int]) -> int:
    """Add `tokens` to the prefills' sizes, in order, and return how many are left. A chunk stops at a snapshot."""
    for seq in prefills:
        end = seq.snapshot_positions[0] if seq.snapshot_positions else seq.prefill_end
        end = min(end, limits.get(seq, end))
        more = max(0, min(tokens, end - seq.prefilled - sizes[seq]))
        sizes[seq] += more
        tokens -= more
    return tokens


def _remaining(seq: Seq) -> int:
    return seq.prefill_end - seq.prefilled
