"""The indexer's exact top-k, with a program for each token.

A token's line of the workspace is a tree. Its leaves, from `base` on, are the scores as integers of the same order, and
place p holds the maximum of the `FAN` places from `FAN * p`. The best k nodes of a level all lie under the best k of
the level above, so a program searches a level that fits its registers and then walks down.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two
from enfilade.kernels.triton.scores import INF, flip

FAN = tl.constexpr(8)
UNSEEN = tl.constexpr(-(2**31))
WIDEST = tl.constexpr(16)
"""The first level that is searched has at most this many nodes for each that is chosen."""
GUESSES = tl.constexpr(12)
WARPS = 8


class Tree(NamedTuple):
    """The shape of a line, for tokens that see at most `bound` entries."""

    bound: int
    base: int
    length: int


def plan_tree(bound: int, count: int, tile: int) -> Tree:
    """Every level starts on a multiple of FAN, and leaves are written `tile` at a time."""
    fan, leaves = FAN.value, cdiv(max(bound, 1), tile) * tile
    span = fan
    while leaves > span * WIDEST.value * power_of_two(count):
        span *= fan
    base = cdiv(leaves, (fan - 1) * span * fan) * span * fan
    return Tree(bound, base, base + leaves)


@triton.jit
def store_scores(line: tl.tensor, base: tl.tensor, first: tl.tensor, scores: tl.tensor, seen: tl.tensor) -> None:
    """Write the leaves of the entries from `first`, and the level above them. NaN counts as -inf."""
    TILE: tl.constexpr = scores.shape[0]
    start, i = tl.multiple_of(base + first, FAN), tl.arange(0, TILE)
    scores = tl.where(scores == 0, 0.0, tl.where(scores > -INF, scores, -INF))
    leaves = tl.where(first + i < seen, flip(scores.to(tl.int32, bitcast=True)), UNSEEN)
    tl.store(line + start + i, leaves)
    tl.store(line + start // FAN + tl.arange(0, TILE // FAN), tl.max(leaves.reshape(TILE // FAN, FAN), 1))


@triton.jit
def _children(level: tl.tensor, parents: tl.tensor, nodes: tl.tensor) -> tl.tuple:
    """The values and the numbers of the parents' children, in a level of `nodes`."""
    numbers = parents[:, None] * FAN + tl.arange(0, FAN)[None, :]
    values = tl.load(level + numbers, parents[:, None] * FAN < nodes, UNSEEN)
    return tl.where(numbers < nodes, values, UNSEEN), numbers


@triton.jit
def _dealt(x: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """Loads give each thread four neighbours, and a scatter takes one from each. In this order nothing need move."""
    if x.numel >= 4 * THREADS:
        x = x.reshape(x.numel // (4 * THREADS), THREADS, 4).permute(0, 2, 1).reshape(x.numel)
    return x


@triton.jit
def _reaching(values: tl.tensor, cut: tl.tensor) -> tl.tensor:
    return tl.sum((values >= cut).to(tl.int32), 0)


@triton.jit
def _rough_log(count: tl.tensor) -> tl.tensor:
    """The logarithm of a count falls almost in a straight line as a cut moves up a distribution's tail."""
    return (count + 30.0).to(tl.int32, bitcast=True)


@triton.jit
def _keep_best(
    values: tl.tensor, numbers: tl.tensor, bounds: tl.tuple, count: tl.tensor, out: tl.tensor, THREADS: tl.constexpr
) -> tl.tensor:
    """Write the numbers of the `count` highest values, in order, and return a value that they all reach.

    At least `count` values reach `low`, and fewer reach `high`. The bounds close in by interpolation, or by bisection
    if that is slow, until just `count` values reach `low` or all between the bounds are equal.
    """
    low, over_low, high = bounds
    over_high, steps, aim = tl.zeros_like(count), 0, _rough_log(count - 0.25)
    while (over_low != count) & (low + 1 < high):
        share = (_rough_log(over_low) - aim) / (_rough_log(over_low) - _rough_log(over_high - 0.5))
        share = tl.minimum(tl.maximum(share, 0.03), 0.9)
        lowest, highest = flip(low).to(tl.float32, bitcast=True), flip(high).to(tl.float32, bitcast=True)
        guess = flip((lowest + share * (highest - lowest)).to(tl.int32, bitcast=True))
        cut = tl.minimum(tl.maximum(tl.where(steps < GUESSES, guess, (low >> 1) + (high >> 1)), low + 1), high - 1)
        over = _reaching(values, cut)
        low, over_low = tl.where(over >= count, cut, low), tl.where(over >= count, over, over_low)
        high, over_high = tl.where(over >= count, high, cut), tl.where(over >= count, over_high, over)
        steps += 1
    # One scan counts the values above the bounds in its upper half, and those between them in its lower half.
    ranks = tl.cumsum(tl.where(values >= high, 1 << 16, (values >= low).to(tl.int32)), 0)
    between, room = ranks & 0xFFFF, count - over_high
    wanted = (values >= high) | ((values >= low) & (between <= room))
    places = _dealt(tl.where(wanted, (ranks >> 16) + tl.minimum(between, room), 0), THREADS)
    tl.store(out - 1 + places, _dealt(numbers, THREADS), places > 0)
    return low


@triton.jit
def _search_level(
    level: tl.tensor, nodes: tl.tensor, count: tl.tensor, out: tl.tensor, NODES: tl.constexpr, THREADS: tl.constexpr
) -> tl.tuple:
    """Returns bounds on the best values of this level, which hold for the levels below it too."""
    values, numbers = _children(level, tl.arange(0, NODES // FAN), nodes)
    values, numbers = values.reshape(NODES), numbers.reshape(NODES)
    low, high = tl.min(tl.where(numbers < nodes, values, 2**31 - 1), 0), tl.max(values, 0) + 1
    return _keep_best(values, numbers, (low, nodes, high), count, out, THREADS), high


@kernel("trees", "chosen")
def _top_entries(
    trees: tl.tensor, chosen: tl.tensor, positions: tl.tensor, first: tl.tensor, bound: tl.tensor, base: tl.tensor,
    length: tl.tensor, count: tl.tensor, RATIO: tl.constexpr, COUNT: tl.constexpr, THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    slot, i = tl.program_id(0).to(tl.int64), tl.arange(0, COUNT)
    line, out = trees + slot * (length // FAN) * FAN, chosen + (first + slot) * count
    await_inputs(PDL)
    seen = tl.minimum((tl.load(positions + first + slot) + 1) // RATIO, bound)
    if seen <= count:
        tl.store(out + i, tl.where(i < seen, i, -1), i < count)
    else:
        span, nodes = 1, seen
        while nodes > WIDEST * COUNT:
            if span > 1:
                below = line + base // (span * FAN) * FAN
                for start in range(0, tl.cdiv(nodes, FAN), 2 * COUNT):
                    parents = start + tl.arange(0, 2 * COUNT)
                    maxima = tl.max(_children(below, parents, nodes)[0], 1)
                    tl.store(line + base // (span * FAN) + parents, maxima, parents * FAN < nodes)
                tl.debug_barrier()
            span, nodes = span * FAN, tl.cdiv(nodes, FAN)
        level = line + base // (span * FAN) * FAN
        if nodes <= WIDEST * COUNT // 4:
            low, high = _search_level(level, nodes, count, out, max(WIDEST * COUNT // 4, FAN), THREADS)
        else:
            low, high = _search_level(level, nodes, count, out, WIDEST * COUNT, THREADS)
        while span > 1:
            # The result's line holds the chosen nodes of each level in turn.
            span //= FAN
            tl.debug_barrier()
            best = tl.load(out + i, i < count, seen)
            values, numbers = _children(line + base // (span * FAN) * FAN, best, tl.cdiv(seen, span))
            values, numbers = values.reshape(COUNT * FAN), numbers.reshape(COUNT * FAN)
            tl.debug_barrier()
            low = _keep_best(values, numbers, (low, _reaching(values, low), high), count, out, THREADS)


def top_entries(trees: Tensor, tree: Tree, chosen: Tensor, positions: Tensor, slab: range, ratio: int) -> None:
    """Fill the slab's lines of `chosen`. Only tokens that see more entries than it holds need a tree."""
    count = chosen.shape[1]
    warps = WARPS if count > 64 else 1
    args = (trees, chosen, positions, slab.start, *tree, count, ratio, power_of_two(count), 32 * warps)
    launch(_top_entries, (len(slab),), *args, num_warps=warps, num_stages=1)
