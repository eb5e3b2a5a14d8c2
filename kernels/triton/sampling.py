"""From logits to the target's pick at each position, with no sort and no copy of the logits.

The first pass spreads the vocabulary over many programs, and finds the pick as if there were no filter. The second
keeps that pick if the filters do; if not, it draws again among the higher scores. The noise is the same each time, so
this ends at the argmax of what the filters keep. It reads only those groups of tokens whose maxima can matter.

The ratio test runs in the same two passes. It needs whole distributions, so for its rows the second pass finds where
top-p cuts, and the first keeps a drafter's scores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels import backends
from enfilade.kernels.layouts import Batch, Rows, Sampling
from enfilade.kernels.reference import sampling as reference
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, on_volta, power_of_two
from enfilade.kernels.triton.scores import INF, flip, gumbel_noise, load_scores, nucleus_mass, scores_of, weights_of

BLOCK = tl.constexpr(2048)
"""Tokens for each program of the first pass."""
GROUP = tl.constexpr(128)
SWEEP = tl.constexpr(32)
"""Groups that the second pass reads at a time."""
CLOSE_CALL = tl.constexpr(2e-5)
"""A share of the mass that is above the rounding of its sums in float32."""
ADJUSTED = tl.constexpr(reference.ADJUSTED)
UNMASKED = tl.constexpr(reference.UNMASKED)
UNSEEDED = tl.constexpr(reference.UNSEEDED)
# A launch's part in the ratio test.
NO_TEST = tl.constexpr(0)
DRAFTER = tl.constexpr(1)
TARGET = tl.constexpr(2)


@triton.jit
def argmax(values: tl.tensor, ids: tl.tensor) -> tl.tuple:
    best = tl.max(values)
    return best, tl.min(tl.where(values == best, ids, 2**31 - 1))


@triton.jit
def list_groups(maxima: tl.tensor, cut: tl.tensor, above: tl.tensor, shortlist: tl.tensor) -> tl.tensor:
    """List the groups with a score that reaches `cut` and exceeds `above`, and count them."""
    wanted = ((maxima >= cut) & (maxima > above)).to(tl.int32)
    # The list passes between threads: none may still be reading the last one, or start on this one early.
    tl.debug_barrier()
    tl.store(shortlist + tl.cumsum(wanted) - 1, tl.arange(0, maxima.shape[0]), wanted != 0)
    tl.debug_barrier()
    return tl.sum(wanted)


@triton.jit
def listed_scores(
    start: tl.tensor, listed: tl.tensor, context: tl.tuple, VOCABULARY: tl.constexpr, COUNT: tl.constexpr = SWEEP
) -> tl.tuple:
    """The ids and scores of `COUNT` of the listed groups.

    `context` is the list, and then either `load_scores`'s source and penalties, or scores that were stored.
    """
    lanes = tl.arange(0, COUNT * GROUP)
    i = start + lanes // GROUP
    ids = tl.load(context[0] + i, i < listed, 0) * GROUP + lanes % GROUP
    inside = (i < listed) & (ids < VOCABULARY)
    if len(context) == 2:
        scores = tl.load(context[1] + ids, inside, -INF)
    else:
        scores = load_scores(ids, inside, context[1], context[2])
    return ids, scores


@triton.jit
def top_k_cut(
    maxima: tl.tensor, cut: tl.tensor, top: tl.tensor, k: tl.tensor, context: tl.tuple, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """Raise `cut` as far as leaves k tokens, by bisection: first on the groups' maxima, which is cheap, then on all."""
    for exact in tl.static_range(2):
        if exact:
            listed = list_groups(maxima, cut, -INF, context[0])
        low = flip(cut.to(tl.int32, bitcast=True)).to(tl.int64)
        high = flip(top.to(tl.int32, bitcast=True)).to(tl.int64) + 1
        while high - low > 1:
            middle = (low + high) >> 1
            probe = flip(middle.to(tl.int32)).to(tl.float32, bitcast=True)
            if exact:
                tally = tl.zeros((SWEEP * GROUP,), tl.int32)
                for start in range(0, listed, SWEEP):
                    tally += (listed_scores(start, listed, context, VOCABULARY)[1] >= probe).to(tl.int32)
                count = tl.sum(tally)
            else:
                count = tl.sum((maxima >= probe).to(tl.int32))
            low = tl.where(count >= k, middle, low)
            high = tl.where(count <= k, middle, high)
        cut = flip(low.to(tl.int32)).to(tl.float32, bitcast=True)
    return cut


@triton.jit
def _mass(
    maxima: tl.tensor, cut: tl.tensor, above: tl.tensor, top: tl.tensor, context: tl.tuple, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """The softmax weight, relative to that of `top`, of the scores that reach `cut` and exceed `above`."""
    listed = list_groups(maxima, cut, above, context[0])
    weights = tl.zeros((SWEEP * GROUP,), tl.float32)
    for start in range(0, listed, SWEEP):
        scores = listed_scores(start, listed, context, VOCABULARY)[1]
        weights += tl.where((scores >= cut) & (scores > above), tl.exp(scores - top), 0.0)
    return tl.sum(weights)


@triton.jit
def _in_nucleus(
    score: tl.tensor, cut: tl.tensor, top: tl.tensor, top_p: tl.tensor, context: tl.tuple, VOCABULARY: tl.constexpr
) -> tl.tensor:
    """Whether top-p keeps `score`, by the integer weights that shards add up. It is slow, and only for close calls."""
    LANES: tl.constexpr = BLOCK // 4  # More would spill registers.
    mass, mass_above = tl.zeros((LANES,), tl.int64), tl.zeros((LANES,), tl.int64)
    for start in range(0, VOCABULARY, LANES):
        ids = start + tl.arange(0, LANES)
        scores = load_scores(ids, ids < VOCABULARY, context[1], context[2])
        weights = tl.where(scores >= cut, weights_of(scores, top), 0)
        mass += weights
        mass_above += tl.where(scores > score, weights, 0)
    return tl.sum(mass_above) < nucleus_mass(top_p, tl.sum(mass))


@triton.jit
def _draw(
    groups: tl.tuple, cut: tl.tensor, above: tl.tensor, seed: tl.tensor, position: tl.tensor, context: tl.tuple,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The pick among the scores that reach `cut` and exceed `above`."""
    maxima, winners, noisy_winners = groups
    # A group's winner that qualifies rules out every group whose winner it beats.
    to_beat = tl.max(tl.where((winners >= cut) & (winners > above), noisy_winners, -INF))
    listed = list_groups(tl.where(noisy_winners >= to_beat, maxima, -INF), cut, above, context[0])
    best, best_ids = tl.full((SWEEP * GROUP,), -INF, tl.float32), tl.zeros((SWEEP * GROUP,), tl.int32)
    for start in range(0, listed, SWEEP):
        ids, scores = listed_scores(start, listed, context, VOCABULARY)
        noisy = tl.where((scores >= cut) & (scores > above), scores + gumbel_noise(seed, position, ids), -INF)
        best, best_ids = tl.maximum(best, noisy), tl.where(noisy > best, ids, best_ids)
    return argmax(best, best_ids)[1]


@triton.jit
def _score(token: tl.tensor, context: tl.tuple) -> tl.tensor:
    ids = token + tl.arange(0, 1)
    return tl.max(load_scores(ids, ids >= 0, context[1], context[2]))


@triton.jit
def _load_groups(by_group: tl.tensor, GROUPS: tl.constexpr, VOCABULARY: tl.constexpr) -> tl.tuple:
    """What the first pass found in each group. Each step loads it afresh, since Volta has no registers to keep it."""
    at, real = by_group + tl.arange(0, GROUPS), tl.arange(0, GROUPS) * GROUP < VOCABULARY
    return tl.load(at, real, -INF), tl.load(at + GROUPS, real, -INF), tl.load(at + 2 * GROUPS, real, -INF)


@triton.jit
def _filtered_pick(
    token: tl.tensor, groups: tl.tuple, cut: tl.tensor, top: tl.tensor, top_p: tl.tensor, mass: tl.tensor,
    seed: tl.tensor, position: tl.tensor, context: tl.tuple, VOCABULARY: tl.constexpr, EXACT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Keep `token` if the filters do, and otherwise draw again among the higher scores."""
    score = _score(token, context)
    while score < top:
        kept = score >= cut
        if kept & (top_p < 1):
            mass_above = _mass(groups[0], cut, score, top, context, VOCABULARY)
            kept = mass_above < top_p * mass
            if EXACT:  # noqa: SIM102
                if tl.abs(mass_above - top_p * mass) < CLOSE_CALL * mass:
                    kept = _in_nucleus(score, cut, top, top_p, context, VOCABULARY)
        if kept:
            score = top
        else:
            token = _draw(groups, cut, score, seed, position, context, VOCABULARY)
            # Each draw is higher than the last. Should that ever fail, stop rather than spin.
            higher = _score(token, context)
            score = tl.where(higher > score, higher, top)
    return token


@triton.jit
def _top_p_cut(
    maxima: tl.tensor, cut: tl.tensor, top: tl.tensor, top_p: tl.tensor, mass: tl.tensor, scratch: tl.tensor,
    context: tl.tuple, VOCABULARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Raise `cut`, which leaves `mass`, as far as leaves the share `top_p` of that, by bisection.

    Scores above `high` are counted once and then left out of `maxima`, so each probe reads fewer groups.
    """
    # All the scores below this together weigh less than top-p drops.
    low = tl.maximum(cut, top + tl.log((1 - top_p) * mass / VOCABULARY) - 1)
    high, mass_above = top, tl.zeros((), tl.float32)
    while low < high:
        probe = low + (high - low) / 2
        probe = tl.where(probe > low, probe, high)
        listed = list_groups(maxima, probe, -INF, context[0])
        weights, least = tl.zeros((SWEEP * GROUP,), tl.float32), tl.full((SWEEP * GROUP,), INF, tl.float32)
        for start in range(0, listed, SWEEP):
            scores = listed_scores(start, listed, context, VOCABULARY)[1]
            between = (scores >= probe) & (scores <= high)
            weights += tl.where(between, tl.exp(scores - top), 0.0)
            least = tl.minimum(least, tl.where(between, scores, INF))
            i = start + tl.arange(0, SWEEP)
            maxima_below = tl.max(tl.where(scores < probe, scores, -INF).reshape(SWEEP, GROUP), 1)
            tl.store(scratch + tl.load(context[0] + i, i < listed, 0), maxima_below, i < listed)
        reached = mass_above + tl.sum(weights)
        tl.debug_barrier()
        if reached >= top_p * mass:
            low = tl.min(least)
        else:
            maxima = tl.where(maxima >= probe, tl.load(scratch + tl.arange(0, maxima.shape[0])), maxima)
            high, mass_above = tl.max(maxima), reached
    return low


@triton.jit
def log_probabilities(scores: tl.tensor, cut: tl.tensor, log_mass: tl.tensor) -> tl.tensor:
    return tl.where(scores >= cut, scores - log_mass, -INF)


@triton.jit
def _draw_left_over(
    groups: tl.tuple, target: tl.tuple, drafted: tl.tuple, seed: tl.tensor, position: tl.tensor,
    context: tl.tuple, VOCABULARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The pick from max(p - q, 0), or -1 if the two differ only by rounding.

    That is at most p, so no token can beat its group's noisy winner. A few of the best groups set a bar for the rest.
    """
    maxima, _, noisy_winners = groups
    cut, log_mass = target
    draft_scores, draft_cut, draft_log_mass = drafted
    bounds = tl.where(maxima >= cut, noisy_winners, -INF)
    bar = tl.min(tl.max(bounds.reshape(bounds.shape[0] // 8, 8), 0))
    best, token = tl.full((), -INF, tl.float32), -1
    for _attempt in range(2):
        listed = list_groups(tl.where(bounds >= bar, bounds, -INF), -INF, -INF, context[0])
        for start in range(0, listed, SWEEP // 2):  # A whole sweep would spill registers on Volta.
            ids, scores = listed_scores(start, listed, context, VOCABULARY, SWEEP // 2)
            log_p = log_probabilities(scores, cut, log_mass)
            log_q = log_probabilities(tl.load(draft_scores + ids, log_p > -INF, -INF), draft_cut, draft_log_mass)
            noisy = scores + gumbel_noise(seed, position, ids) + tl.log(1 - tl.exp(log_q - log_p))
            highest, winner = argmax(tl.where(log_p > log_q, noisy, -INF), ids)
            best, token = tl.maximum(best, highest), tl.where(highest > best, winner, token)
        bounds, bar = tl.where(bounds >= bar, -INF, bounds), best
    return token


@triton.jit
def log_uniform(seed: tl.tensor, position: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """For the ratio test, from the noise of the first id past the vocabulary."""
    return -tl.exp(-gumbel_noise(seed, position, tl.full((), VOCABULARY, tl.int32)))


@triton.jit
def _accepts(
    draft: tl.tensor, target: tl.tuple, drafted: tl.tuple, seed: tl.tensor, position: tl.tensor, context: tl.tuple,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """True with probability min(1, p / q)."""
    log_p = log_probabilities(_score(draft, context), target[0], target[1])
    log_q = log_probabilities(tl.load(drafted[0] + draft), drafted[1], drafted[2])
    return log_uniform(seed, position, VOCABULARY) + log_q < log_p


@kernel("logits", "by_block", "by_group", "marks", "bias", "draft_scores")
def _sample(
    logits: tl.tensor, allowed: tl.tensor, picks: tl.tensor, by_block: tl.tensor, by_group: tl.tensor,
    shortlists: tl.tensor, rows: tl.tensor, depths: tl.tensor, lengths: tl.tensor, drafts: tl.tensor, marks: tl.tensor,
    bias: tl.tensor, seeds: tl.tensor, temperatures: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor,
    repetition: tl.tensor, frequency: tl.tensor, presence: tl.tensor, top_ks: tl.tensor, min_lengths: tl.tensor,
    adjusted: tl.tensor, draft_scores: tl.tensor, draft_cuts: tl.tensor, draft_log_masses: tl.tensor,
    first_draft: tl.tensor, masked: tl.tensor, width: tl.tensor, max_drafts: tl.tensor, VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr, ROLE: tl.constexpr, EXACT: tl.constexpr, FIRST_PASS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Both passes, in one kernel since they read the same settings.

    BLOCKS is the number of programs in the first pass, rounded up to a power of two.
    """
    GROUPS: tl.constexpr = BLOCKS * BLOCK // GROUP
    WORDS: tl.constexpr = (VOCABULARY + 31) // 32
    slot = tl.program_id(0).to(tl.int64)
    i, j = tl.program_id(0) // width, tl.program_id(0) % width
    by_block += slot * 4 * BLOCKS
    by_group += slot * 4 * GROUPS
    await_inputs(PDL)
    if FIRST_PASS:  # The logits are on their way while the settings are looked up.
        block = tl.program_id(1)
        ids = block * BLOCK + tl.arange(0, BLOCK)
        raw = tl.load(logits + slot * VOCABULARY + ids, ids < VOCABULARY, -INF)
    row, depth = tl.load(rows + i).to(tl.int64), tl.load(depths + i)
    sampled = j < depth
    position, seed, temperature = tl.load(lengths + row) + j, tl.load(seeds + row), tl.load(temperatures + row)
    min_p, top_k, top_p = tl.load(min_ps + row), tl.load(top_ks + row), tl.load(top_ps + row)
    has_top_k = (top_k > 0) & (top_k < VOCABULARY)
    filtered = (temperature > 0) & ((min_p > 0) | has_top_k | (top_p < 1))
    flags = tl.load(adjusted + row)
    is_adjusted, is_masked = (flags & ADJUSTED) != 0, (masked != 0) & ((flags & UNMASKED) == 0)
    source = (logits + slot * VOCABULARY, allowed + slot * WORDS, is_masked, is_adjusted, temperature)
    penalties = (
        marks + row * VOCABULARY, bias + row * VOCABULARY, drafts + row * max_drafts, j, tl.load(repetition + row),
        tl.load(frequency + row), tl.load(presence + row), position < tl.load(min_lengths + row),
    )  # fmt: skip
    if ROLE != NO_TEST:
        draft = row * max_drafts + first_draft + j
        tested = sampled & (temperature > 0) & ((flags & UNSEEDED) != 0)
        if ROLE == TARGET:
            tested &= tl.load(draft_log_masses + draft, tested & (j < depth - 1), INF) < INF
            seed = tl.where(tested, ~seed, seed)
        filtered |= tested

    if FIRST_PASS:
        if sampled:
            scores = scores_of(raw, ids, ids < VOCABULARY, source, penalties)
            if ROLE == DRAFTER:
                tl.store(draft_scores + draft * VOCABULARY + ids, scores, tested & (ids < VOCABULARY))
            noisy = scores
            if temperature > 0:
                noisy += gumbel_noise(seed, position, ids)
            if filtered:
                grouped, noisy_grouped = scores.reshape(BLOCK // GROUP, GROUP), noisy.reshape(BLOCK // GROUP, GROUP)
                maxima, noisy_winners = tl.max(grouped, 1), tl.max(noisy_grouped, 1)
                winners = tl.max(tl.where(noisy_grouped == noisy_winners[:, None], grouped, -INF), 1)
                top, at = tl.max(maxima), by_group + block * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
                tl.store(at, maxima)
                tl.store(at + GROUPS, winners)
                tl.store(at + 2 * GROUPS, noisy_winners)
                tl.store(by_block + 2 * BLOCKS + block, top)
                tl.store(by_block + 3 * BLOCKS + block, tl.sum(tl.where(scores > -INF, tl.exp(scores - top), 0.0)))
            best, token = argmax(noisy, ids)
            tl.store(by_block + block, best)
            tl.store(by_block + BLOCKS + block, token.to(tl.float32))
    else:
        blocks = tl.arange(0, BLOCKS)
        used = sampled & (blocks * BLOCK < VOCABULARY)
        best, token = argmax(
            tl.load(by_block + blocks, used, -INF), tl.load(by_block + BLOCKS + blocks, used, 0.0).to(tl.int32)
        )
        if tl.abs(best) == INF:
            token = -1
            if ROLE == DRAFTER:
                tl.store(draft_log_masses + draft, INF, tested)
        elif filtered:
            context = (shortlists + slot * GROUPS, source, penalties)
            maxima = _load_groups(by_group, GROUPS, VOCABULARY)[0]
            tops = tl.load(by_block + 2 * BLOCKS + blocks, used, -INF)
            top = tl.max(tops)
            mass = tl.sum(tl.load(by_block + 3 * BLOCKS + blocks, used, 0.0) * tl.exp(tops - top))
            cut = tl.minimum(top + tl.log(min_p), top)
            if has_top_k:
                cut = top_k_cut(maxima, cut, top, top_k, context, VOCABULARY)
            if (top_p < 1) & (cut > -INF):
                mass = _mass(maxima, cut, -INF, top, context, VOCABULARY)
            if ROLE != NO_TEST:  # noqa: SIM102
                if tested:
                    if top_p < 1:
                        cut = _top_p_cut(maxima, cut, top, top_p, mass, by_group + 3 * GROUPS, context, VOCABULARY)
                        top_p = tl.full((), 1, tl.float32)
                    if cut > -INF:
                        mass = _mass(maxima, cut, -INF, top, context, VOCABULARY)
            if ROLE == DRAFTER:
                tl.store(draft_cuts + draft, cut, tested)
                tl.store(draft_log_masses + draft, top + tl.log(mass), tested)
            verdict = -1
            if ROLE == TARGET:  # noqa: SIM102
                if tested:
                    target, verdict = (cut, top + tl.log(mass)), tl.load(drafts + draft)
                    own_scores = draft_scores + draft * VOCABULARY
                    drafted = (own_scores, tl.load(draft_cuts + draft), tl.load(draft_log_masses + draft))
                    if not _accepts(verdict, target, drafted, seed, position, context, VOCABULARY):
                        groups = _load_groups(by_group, GROUPS, VOCABULARY)
                        verdict = _draw_left_over(groups, target, drafted, seed, position, context, VOCABULARY)
            if verdict < 0:
                groups = _load_groups(by_group, GROUPS, VOCABULARY)
                token = _filtered_pick(token, groups, cut, top, top_p, mass, seed, position, context, VOCABULARY, EXACT)
            else:
                token = verdict
        tl.store(picks + slot, token)


def sample(
    logits: Tensor,
    rows: Rows,
    sampling: Sampling,
    batch: Batch,
    allowed: Tensor | None,
    first_draft: int | None = None,
    *,
    exact: bool = False,
) -> Tensor:
    sampled, width, vocabulary = logits.shape
    slots = sampled * width
    blocks = cdiv(vocabulary, BLOCK.value)
    padded = power_of_two(blocks)
    picks = logits.new_empty(sampled, width, dtype=torch.int32)
    # For each block: its best noisy score and that token, then its highest score and its mass relative to that.
    by_block = logits.new_empty(slots, 4, padded)
    # For each group: its highest score, then the score of its winner after noise, without and with that noise.
    # The fourth is `_top_p_cut`'s scratch.
    by_group = logits.new_empty(slots, 4, padded * BLOCK.value // GROUP.value)
    shortlists = picks.new_empty(slots, by_group.shape[2])
    role = NO_TEST if sampling.drafted is None else TARGET if first_draft is None else DRAFTER
    drafted = sampling.drafted or (by_block,) * 3
    args = (
        logits.contiguous(), picks if allowed is None else allowed.contiguous(), picks, by_block, by_group, shortlists,
        batch.plan.rows, batch.depth, rows.length, rows.drafts, sampling.marks, sampling.bias, sampling.seed,
        sampling.temperature, sampling.top_p, sampling.min_p, sampling.repetition_penalty, sampling.frequency_penalty,
        sampling.presence_penalty, sampling.top_k, sampling.min_length, sampling.adjusted, *drafted, first_draft or 0,
        int(allowed is not None), width, rows.drafts.shape[1], vocabulary, padded, role.value,
    )  # fmt: skip
    exact = exact or backends.chosen.invariant
    warps = 8 if on_volta(logits.device) else 16  # More would have too few registers each.
    # Small programs keep more loads on their way. An exact pick has one variant, whatever the batch.
    first_warps = 8 if slots <= 16 or exact or on_volta(logits.device) else 2
    # With no fused multiply-adds, a score has the same bits wherever it is computed.
    launch(_sample, (slots, blocks), *args, EXACT=False, FIRST_PASS=True, num_warps=first_warps, enable_fp_fusion=False)
    launch(_sample, (slots,), *args, EXACT=exact, FIRST_PASS=False, num_warps=warps, enable_fp_fusion=False)
    return picks
