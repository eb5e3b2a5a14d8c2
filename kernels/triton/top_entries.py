"""The indexer's exact top-k, with a program for each token.

A token's row of the workspace is a tree. Its leaves, from `base` on, are the scores as integers of the same order, and
node p holds the maximum of the `FAN` nodes from `FAN * p`. The best k nodes of a level all lie under the best k of
the level above, so a program searches a level that fits its registers and then walks down.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two
from enfilade.kernels.triton.scores import INF, flip

FAN = tl.constexpr(8)
FAN_BITS = tl.constexpr(3)
UNSEEN = tl.constexpr(-(2**31))
WIDEST = tl.constexpr(16)
"""The first level that is searched has at most this many nodes for each that is chosen."""
GUESSES = tl.constexpr(14)
"""Interpolations before a search turns to bisection."""


class Tree(NamedTuple):
    """The shape of a row, for tokens that see at most `bound` entries."""

    bound: int
    base: int
    length: int


def plan_tree(bound: int, count: int, tile: int) -> Tree:
    """Every level starts on a multiple of FAN, and leaves are written `tile` at a time."""
    fan = FAN.value
    leaves = cdiv(max(bound, 1), tile) * tile
    span = fan
    while leaves > span * WIDEST.value * power_of_two(count):
        span *= fan
    base = cdiv(leaves, (fan - 1) * span * fan) * span * fan
    return Tree(bound, base, base + leaves)


@triton.jit
def store_scores(tree_ptr: tl.tensor, base: tl.tensor, first: tl.tensor, scores: tl.tensor, seen: tl.tensor) -> None:
    """Write the leaves of the entries from `first`, and the level above them. NaN counts as -inf."""
    TILE: tl.constexpr = scores.shape[0]
    start, i = base + first, tl.arange(0, TILE)
    scores = tl.where(scores == 0, 0.0, tl.where(scores > -INF, scores, -INF))
    leaves = tl.where(first + i < seen, flip(scores.to(tl.int32, bitcast=True)), UNSEEN)
    tl.store(tree_ptr + start + i, leaves)
    tl.store(tree_ptr + (start >> FAN_BITS) + tl.arange(0, TILE // FAN), tl.max(leaves.reshape(TILE // FAN, FAN), 1))


@triton.jit
def _load_nodes(tree_ptr: tl.tensor, base: tl.tensor, shift: tl.tensor, fours: tl.tensor, seen: tl.tensor) -> tl.tuple:
    """The values and the numbers of nodes, taken in fours, in the level where each covers `1 << shift` leaves."""
    level, last = tree_ptr + (base >> shift + FAN_BITS) * FAN, seen - 1 >> shift
    node_ids = fours[:, None] * 4 + tl.arange(0, 4)[None, :]
    values = tl.where(node_ids <= last, tl.load(level + node_ids, fours[:, None] * 4 <= last, UNSEEN), UNSEEN)
    return values.reshape(values.numel), node_ids.reshape(values.numel)


@triton.jit
def _scatter_order(x: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """Reorder x so that a scatter moves nothing between threads. A load gives each thread four neighbours."""
    if x.numel >= 4 * THREADS:
        x = x.reshape(x.numel // (4 * THREADS), THREADS, 4).permute(0, 2, 1).reshape(x.numel)
    return x


@triton.jit
def _reaching(values: tl.tensor, cut: tl.tensor) -> tl.tensor:
    return tl.sum((values >= cut).to(tl.int32), 0)


@triton.jit
def _rough_log(count: tl.tensor) -> tl.tensor:
    """A cheap logarithm to interpolate on. In a distribution's tail, log(count) is almost linear in the cut."""
    return (count + 64.0).to(tl.int32, bitcast=True)


@triton.jit
def _keep_best(
    values: tl.tensor, node_ids: tl.tensor, bounds: tl.tuple, count: tl.tensor, out: tl.tensor, THREADS: tl.constexpr
) -> tl.tensor:
    """Write the numbers of the `count` highest values, in order, and return a value that they all reach.

    At least `count` values reach `low`, and fewer reach `high`. The bounds close in by interpolation, or by bisection
    if that is slow, until just `count` values reach `low` or all between the bounds are equal.
    """
    low, over_low, high = bounds
    over_high, steps, aim = tl.zeros_like(count), 0, _rough_log(count - 0.25)
    while (over_low != count) & (low + 1 < high):
        fraction = (_rough_log(over_low) - aim) / (_rough_log(over_low) - _rough_log(over_high - 0.5))
        fraction = tl.minimum(tl.maximum(fraction, 0.03), 0.9)
        lowest, highest = flip(low).to(tl.float32, bitcast=True), flip(high).to(tl.float32, bitcast=True)
        guess = flip((lowest + fraction * (highest - lowest)).to(tl.int32, bitcast=True))
        cut = tl.minimum(tl.maximum(tl.where(steps < GUESSES, guess, (low >> 1) + (high >> 1)), low + 1), high - 1)
        over = _reaching(values, cut)
        low, over_low = tl.where(over >= count, cut, low), tl.where(over >= count, over, over_low)
        high, over_high = tl.where(over >= count, high, cut), tl.where(over >= count, over_high, over)
        steps += 1
    if over_low != count:
        late = (values == low) & (tl.cumsum((values == low).to(tl.int32), 0) > count - over_high)
        values = tl.where(late, UNSEEN, values)
    ranks = _scatter_order(tl.cumsum((values >= low).to(tl.uint32), 0), THREADS)
    tl.store(out - 1 + ranks.to(tl.int64), _scatter_order(node_ids, THREADS), _scatter_order(values, THREADS) >= low)
    return low


@kernel("trees", "chosen")
def _top_entries(
    trees: tl.tensor, chosen: tl.tensor, positions: tl.tensor, first: tl.tensor, bound: tl.tensor, base: tl.tensor,
    length: tl.tensor, count: tl.tensor, RATIO: tl.constexpr, COUNT: tl.constexpr, THREADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    slot, i = tl.program_id(0).to(tl.int64), tl.arange(0, COUNT)
    tree_ptr, out = trees + slot * (length // FAN) * FAN, chosen + (first + slot) * count
    await_inputs(PDL)
    seen = tl.minimum((tl.load(positions + first + slot) + 1) // RATIO, bound)
    if seen <= count:
        tl.store(out + i, tl.where(i < seen, i, -1), i < count)
    else:
        shift, nodes = 0, seen
        while nodes > WIDEST * COUNT:
            if shift > 0:
                for start in range(0, nodes, FAN * COUNT):
                    below, _ = _load_nodes(tree_ptr, base, shift, start // 4 + tl.arange(0, FAN * COUNT // 4), seen)
                    parent = tree_ptr + (base >> shift + FAN_BITS) + start // FAN + i
                    tl.store(parent, tl.max(below.reshape(COUNT, FAN), 1), start + i * FAN < nodes)
                tl.debug_barrier()
            shift, nodes = shift + FAN_BITS, tl.cdiv(nodes, FAN)

        low, high = 0, 0
        for halvings in tl.static_range(3):
            if (nodes <= WIDEST * COUNT >> halvings) & ((nodes > WIDEST * COUNT >> halvings + 1) | (halvings == 2)):
                values, node_ids = _load_nodes(
                    tree_ptr, base, shift, tl.arange(0, WIDEST * COUNT // 4 >> halvings), seen
                )
                low, high = tl.min(tl.where(node_ids < nodes, values, 2**31 - 1), 0), tl.max(values, 0) + 1
                low = _keep_best(values, node_ids, (low, nodes, high), count, out, THREADS)

        # The result's row holds the chosen nodes of each level in turn. A level's bounds hold below it too.
        while shift > 0:
            shift -= FAN_BITS
            tl.debug_barrier()
            j = tl.arange(0, COUNT * FAN // 4)
            parents = tl.load(out + j // (FAN // 4), j // (FAN // 4) < count, seen)
            children, child_ids = _load_nodes(tree_ptr, base, shift, parents * (FAN // 4) + j % (FAN // 4), seen)
            tl.debug_barrier()
            low = _keep_best(children, child_ids, (low, _reaching(children, low), high), count, out, THREADS)


def top_entries(trees: Tensor, tree: Tree, chosen: Tensor, positions: Tensor, slab: range, ratio: int) -> None:
    """Fill the slab's rows of `chosen`. Only tokens that see more entries than it holds need a tree."""
    count = chosen.shape[1]
    warps = 8 if count > 64 else 1
    args = (trees, chosen, positions, slab.start, *tree, count, ratio, power_of_two(count), 32 * warps)
    launch(_top_entries, (len(slab),), *args, num_warps=warps, num_stages=1)
