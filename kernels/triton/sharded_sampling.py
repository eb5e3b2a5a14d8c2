"""The sampler's picks, where each shard has only its own ids' logits. The reference explains the exchanges.

A kernel has a program for each position, or for each block of a position's ids. The first writes down each position's
scores and its `job`, which is all that the others know of the rows. Masses are integers, so atomics may add them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels import layouts
from enfilade.kernels.layouts import Batch, Rows, Sampling, VocabShard
from enfilade.kernels.reference import sharded_sampling as reference
from enfilade.kernels.triton.fronts import (
    FRONT,
    FRONT_LANES,
    FRONT_WORDS,
    as_bits,
    as_real,
    load_front,
    load_fronts,
    store_front,
)
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two
from enfilade.kernels.triton.sampling import (
    ADJUSTED,
    BLOCK,
    DRAFTER,
    GROUP,
    NO_TEST,
    SWEEP,
    TARGET,
    UNMASKED,
    UNSEEDED,
    argmax,
    list_groups,
    listed_scores,
    log_probabilities,
    log_uniform,
    top_k_cut,
)
from enfilade.kernels.triton.scores import INF, TOP_WEIGHT, flip, gumbel_noise, load_scores, nucleus_mass, weights_of

MAX_TOP_K = tl.constexpr(layouts.MAX_SHARDED_TOP_K)
BINS = tl.constexpr(reference.BINS)
# The second message is a count of ties, their score, and the higher scores. Or it is 64-bit masses: the total, those
# above the front's members, and a histogram.
SECOND_WORDS = tl.constexpr(reference.SECOND_WORDS)
# The fourth is a count, the `_key` of the highest score and of the lowest's negative, a spare word, and the scores.
LAST_ID = tl.constexpr(2**31 - 1)

# A job's 64-bit fields. The last four are what is known of the cut: while top-p's is sought, BIN is the bin that holds
# it, and MASS is what lies above that bin. Once it is FOUND, MASS is what it keeps.
KIND, SEED, POSITION, TOP_K, TOP_P, MIN_P, DRAFT_SLOT, DRAFT, CUT, MASS, NEEDED, BIN, JOB = map(tl.constexpr, range(13))
FOUND = tl.constexpr(-1)
UNKNOWN = tl.constexpr(-2)
# The flags of its KIND.
SAMPLED, NOISY, FILTERED, HAS_TOP_K, HAS_TOP_P, TESTED = (tl.constexpr(1 << bit) for bit in range(6))


@triton.jit
def _is(job: tl.tensor, flags: tl.constexpr) -> tl.tensor:
    """Whether it has any of the flags."""
    return (tl.load(job + KIND) & flags) != 0


@triton.jit
def _real(job: tl.tensor, field: tl.constexpr) -> tl.tensor:
    return as_real(tl.load(job + field).to(tl.int32))


@triton.jit
def _noise_key(job: tl.tensor) -> tl.tuple:
    return _is(job, NOISY), tl.load(job + SEED), tl.load(job + POSITION).to(tl.int32)


@triton.jit
def _key(score: tl.tensor) -> tl.tensor:
    """An unsigned integer that sorts as the score does. It is above zero, so messages may start as zeros."""
    return (flip(as_bits(score)).to(tl.int64) + 2**31).to(tl.uint32)


@triton.jit
def _score_of(key: tl.tensor) -> tl.tensor:
    return as_real(flip((key.to(tl.uint32).to(tl.int64) - 2**31).to(tl.int32)))


@triton.jit
def _min_p_cut(job: tl.tensor, top: tl.tensor) -> tl.tensor:
    return tl.minimum(top + tl.log(_real(job, MIN_P)), top)


@triton.jit
def _load_block(own_scores: tl.tensor) -> tl.tensor:
    slot, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    return tl.load(own_scores + (slot * tl.num_programs(1) + block) * BLOCK + tl.arange(0, BLOCK))


@triton.jit
def _bins(scores: tl.tensor, job: tl.tensor, front: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """Each score's, of BINS * BINS equal ones from the top down. One that cannot be top-p's cut gets -1."""
    top, lowest = as_real(tl.load(front)), as_real(tl.load(front + 1))
    # All the scores below this together weigh less than top-p drops.
    floor = top + (tl.log((1 - _real(job, TOP_P)) / VOCABULARY) - 1)
    floor = tl.maximum(floor, tl.maximum(_min_p_cut(job, top), lowest))
    scale = BINS * BINS / tl.maximum(top - floor, 1e-30)
    return tl.where(scores >= floor, tl.minimum((top - scores) * scale, BINS * BINS - 1).to(tl.int32), -1)


@triton.jit
def _highest_reaching(entries: tl.tuple, amounts: tl.tuple, needed: tl.tensor) -> tl.tensor:
    """The highest score down to which the amounts add up to `needed`, or else the lowest that has an amount.

    Both tuples have the listed scores [shards, room], and then each shard's tied score [shards].
    """
    keys, tied_keys = flip(as_bits(entries[0] + 0.0)), flip(as_bits(entries[1] + 0.0))  # The sum turns -0.0 into 0.0.
    low = tl.minimum(
        tl.min(tl.where(amounts[0] > 0, keys, LAST_ID)), tl.min(tl.where(amounts[1] > 0, tied_keys, LAST_ID))
    ).to(tl.int64)
    high = tl.maximum(tl.max(keys), tl.max(tied_keys)).to(tl.int64)
    while low < high:
        middle = ((low + high + 1) >> 1).to(tl.int32)
        by_shard = tl.sum(tl.where(keys >= middle, amounts[0], 0), 1) + tl.where(tied_keys >= middle, amounts[1], 0)
        # A bound moves on to the nearest score, so there are few steps.
        if tl.sum(by_shard) >= needed:
            least = tl.min(tl.where(keys >= middle, keys, LAST_ID), 1)
            low = tl.min(tl.minimum(least, tl.where(tied_keys >= middle, tied_keys, LAST_ID))).to(tl.int64)
        else:
            most = tl.max(tl.where(keys < middle, keys, -LAST_ID), 1)
            high = tl.max(tl.maximum(most, tl.where(tied_keys < middle, tied_keys, -LAST_ID))).to(tl.int64)
    return as_real(flip(low.to(tl.int32)))


@triton.jit
def _weights_from(entries: tl.tuple, ties: tl.tensor, cut: tl.tensor, top: tl.tensor) -> tl.tuple:
    listed, tied = entries
    return tl.where(listed >= cut, weights_of(listed, top), 0), tl.where(tied >= cut, weights_of(tied, top) * ties, 0)


@triton.jit
def _total(amounts: tl.tuple) -> tl.tensor:
    return tl.sum(tl.sum(amounts[0], 1) + amounts[1])


@triton.jit
def _messages(received: tl.tensor, shards: tl.tensor, SIZE: tl.constexpr, SHARDS: tl.constexpr) -> tl.tuple:
    """Where each shard's message for this position starts, and which of the SHARDS lanes have one."""
    shard = tl.arange(0, SHARDS)
    return received + (shard.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * SIZE, shard < shards


@triton.jit
def _checked(token: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    """An exchange that was aborted leaves any bits at all, and later kernels use a token as an index."""
    return tl.where((token >= 0) & (token < VOCABULARY), token, -1)


@triton.jit
def _add_up(messages: tl.tensor, real: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.load(messages[:, None] + tl.arange(0, COUNT)[None, :], real[:, None], 0), 0)


@triton.jit
def _first_reaching(histogram: tl.tensor, needed: tl.tensor) -> tl.tuple:
    """The bin where the mass reaches `needed`, and the mass before it."""
    is_before = tl.cumsum(histogram) < needed
    return tl.sum(is_before.to(tl.int32)), tl.sum(tl.where(is_before, histogram, 0))


@kernel("logits", "own_scores", "marks", "bias", "draft_scores", "first_id", "share")
def _score_blocks(
    logits: tl.tensor, allowed: tl.tensor, jobs: tl.tensor, own_scores: tl.tensor, maxima: tl.tensor,
    block_fronts: tl.tensor, rows: tl.tensor, depths: tl.tensor, lengths: tl.tensor, drafts: tl.tensor,
    marks: tl.tensor, bias: tl.tensor, seeds: tl.tensor, temperatures: tl.tensor, top_ps: tl.tensor, min_ps: tl.tensor,
    repetition: tl.tensor, frequency: tl.tensor, presence: tl.tensor, top_ks: tl.tensor, min_lengths: tl.tensor,
    adjusted: tl.tensor, draft_scores: tl.tensor, draft_log_masses: tl.tensor, role: tl.tensor, first_draft: tl.tensor,
    masked: tl.tensor, width: tl.tensor, max_drafts: tl.tensor, first_id: tl.tensor, share: tl.tensor,
    VOCABULARY: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    slot, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    i, j, at = tl.program_id(0) // width, tl.program_id(0) % width, slot * tl.num_programs(1) + block
    await_inputs(PDL)
    row, depth = tl.load(rows + i).to(tl.int64), tl.load(depths + i)
    position, seed, temperature = tl.load(lengths + row) + j, tl.load(seeds + row), tl.load(temperatures + row)
    top_k, top_p, min_p = tl.load(top_ks + row), tl.load(top_ps + row), tl.load(min_ps + row)
    flags, draft_slot = tl.load(adjusted + row), row * max_drafts + first_draft + j
    noisy = (j < depth) & (temperature > 0)
    tested = noisy & (role != NO_TEST) & ((flags & UNSEEDED) != 0)
    verifies = tested & (role == TARGET) & (j < depth - 1)
    verifies &= tl.load(draft_log_masses + draft_slot, verifies, INF) < INF
    tested &= verifies | (role == DRAFTER)
    seed = tl.where(verifies, ~seed, seed)
    has_top_k, has_top_p = noisy & (top_k > 0) & (top_k < VOCABULARY), noisy & (top_p < 1)
    filtered = has_top_k | has_top_p | tested | (noisy & (min_p > 0))

    if block == 0:
        job = jobs + slot * JOB
        kind = tl.where(j < depth, SAMPLED, 0) | tl.where(noisy, NOISY, 0) | tl.where(filtered, FILTERED, 0)
        kind |= tl.where(has_top_k, HAS_TOP_K, 0) | tl.where(has_top_p, HAS_TOP_P, 0) | tl.where(tested, TESTED, 0)
        tl.store(job + KIND, kind)
        tl.store(job + SEED, seed)
        tl.store(job + POSITION, position)
        tl.store(job + TOP_K, top_k)
        tl.store(job + TOP_P, as_bits(top_p))
        tl.store(job + MIN_P, as_bits(min_p))
        tl.store(job + DRAFT_SLOT, draft_slot)
        tl.store(job + DRAFT, tl.load(drafts + draft_slot, verifies, -1))
        tl.store(job + BIN, UNKNOWN)
    if j < depth:
        is_masked, mask = (masked != 0) & ((flags & UNMASKED) == 0), allowed + slot * ((VOCABULARY + 31) // 32)
        source = (logits + slot * share - first_id, mask, is_masked, (flags & ADJUSTED) != 0, temperature)
        penalties = (
            marks + row * VOCABULARY, bias + row * VOCABULARY, drafts + row * max_drafts, j, tl.load(repetition + row),
            tl.load(frequency + row), tl.load(presence + row), position < tl.load(min_lengths + row),
        )  # fmt: skip
        offs = block * BLOCK + tl.arange(0, BLOCK)
        ids = first_id + offs
        inside = (offs < share) & (ids < VOCABULARY)
        scores = load_scores(ids, inside, source, penalties)
        if filtered:
            tl.store(draft_scores + draft_slot * VOCABULARY + ids, scores, inside & tested & (role == DRAFTER))
            tl.store(own_scores + at * BLOCK + tl.arange(0, BLOCK), scores)
        if has_top_k:
            groups = at * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
            tl.store(maxima + groups, tl.max(scores.reshape(BLOCK // GROUP, GROUP), 1))
        bounds = tl.max(scores), tl.min(tl.where(scores > -INF, scores, INF))
        store_front(block_fronts + at * FRONT_WORDS, scores, ids, bounds, (noisy, seed, position), filtered)


@kernel()
def _merge_fronts(
    jobs: tl.tensor, fronts: tl.tensor, merged: tl.tensor, count: tl.tensor, slot_stride: tl.tensor,
    stride: tl.tensor, COUNT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Make one front of `count`: a shard's of its blocks', or the whole vocabulary's of the shards'."""
    slot = tl.program_id(0).to(tl.int64)
    job = jobs + slot * JOB
    await_inputs(PDL)
    if _is(job, SAMPLED):
        scores, ids, bounds = load_fronts(fronts + slot * slot_stride, count, stride, COUNT)
        store_front(merged + slot * FRONT_WORDS, scores, ids, bounds, _noise_key(job), _is(job, FILTERED))


@triton.jit
def _list_top_k(message: tl.tensor, maxima: tl.tensor, k: tl.tensor, context: tl.tuple, SIZE: tl.constexpr) -> None:
    last = top_k_cut(maxima, tl.full((), -INF, tl.float32), tl.max(maxima), k, context, SIZE)
    listed = list_groups(maxima, last, -INF, context[0])
    count, ties = 0, 0
    for start in range(0, listed, SWEEP // 2):
        scores = listed_scores(start, listed, context, SIZE, SWEEP // 2)[1]
        is_higher = (scores > last).to(tl.int32)
        places = count + tl.cumsum(is_higher) - 1
        tl.store(message + 2 + places, as_bits(scores), (scores > last) & (places < MAX_TOP_K))
        count += tl.sum(is_higher)
        ties += tl.sum(((scores == last) & (scores > -INF)).to(tl.int32))
    rest = tl.arange(0, MAX_TOP_K)
    tl.store(message + 2 + rest, as_bits(tl.full((MAX_TOP_K,), -INF, tl.float32)), rest >= count)
    tl.store(message, ties)
    tl.store(message + 1, as_bits(last))


@kernel("own_scores")
def _weigh(
    jobs: tl.tensor, own_scores: tl.tensor, maxima: tl.tensor, shortlists: tl.tensor, fronts: tl.tensor,
    lists: tl.tensor, masses: tl.tensor, VOCABULARY: tl.constexpr, BLOCKS: tl.constexpr, GROUPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the second message, of which `lists` and `masses` are two views."""
    slot = tl.program_id(0).to(tl.int64)
    job, front = jobs + slot * JOB, fronts + slot * FRONT_WORDS
    await_inputs(PDL)
    top = as_real(tl.load(front, _is(job, FILTERED), 0))
    if _is(job, HAS_TOP_K):
        if (tl.program_id(1) == 0) & (tl.abs(top) < INF):
            groups, count = tl.arange(0, GROUPS), BLOCKS * BLOCK // GROUP
            own_maxima = tl.load(maxima + slot * count + groups, groups < count, -INF)
            context = (shortlists + slot * GROUPS, own_scores + slot * BLOCKS * BLOCK)
            _list_top_k(lists + slot * SECOND_WORDS, own_maxima, tl.load(job + TOP_K), context, BLOCKS * BLOCK)
    elif _is(job, HAS_TOP_P | TESTED) & (tl.abs(top) < INF):
        sums, scores = masses + slot * (SECOND_WORDS // 2), _load_block(own_scores)
        weights = tl.where(scores >= _min_p_cut(job, top), weights_of(scores, top), 0)
        tl.atomic_add(sums, tl.sum(weights), sem="relaxed")
        if _is(job, HAS_TOP_P):
            # The front rises, and ends at the top.
            member, score, highest = 0, as_real(tl.load(front + 2)), tl.max(scores)
            while (score < highest) & (member < FRONT):
                tl.atomic_add(sums + 1 + member, tl.sum(tl.where(scores > score, weights, 0)), sem="relaxed")
                member += 1
                score = as_real(tl.load(front + 2 + member))
            if _is(job, TESTED):
                bins = _bins(scores, job, front, VOCABULARY)
                tl.atomic_add(sums + 1 + BINS + bins // BINS, weights, bins >= 0, sem="relaxed")


@kernel()
def _pick_from_front(
    jobs: tl.tensor, fronts: tl.tensor, lists: tl.tensor, masses: tl.tensor, picks: tl.tensor, shards: tl.tensor,
    VOCABULARY: tl.constexpr, SHARDS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The first member of the front that the filters keep."""
    slot = tl.program_id(0).to(tl.int64)
    job, front = jobs + slot * JOB, fronts + slot * FRONT_WORDS
    await_inputs(PDL)
    token, top = -1, as_real(tl.load(front, _is(job, SAMPLED), 0))
    if _is(job, SAMPLED) & (tl.abs(top) < INF):
        scores, ids = load_front(front)
        kept = scores > -INF
        if _is(job, FILTERED):
            cut, top_p = _min_p_cut(job, top), _real(job, TOP_P)
            mass, found = tl.zeros((), tl.int64), FOUND
            if _is(job, HAS_TOP_K):
                messages, real = _messages(lists, shards, SECOND_WORDS, SHARDS)
                listed = as_real(tl.load(messages[:, None] + 2 + tl.arange(0, MAX_TOP_K)[None, :], real[:, None], 0))
                entries = (
                    tl.where(real[:, None], listed, -INF),
                    tl.where(real, as_real(tl.load(messages + 1, real, 0)), -INF),
                )
                ties = tl.load(messages, real, 0)
                counts = (entries[0] > -INF).to(tl.int32), ties
                cut = tl.maximum(cut, _highest_reaching(entries, counts, tl.load(job + TOP_K)))
                if top_p < 1:
                    weights = _weights_from(entries, ties, cut, top)
                    cut = _highest_reaching(entries, weights, nucleus_mass(top_p, _total(weights)))
                mass = _total(_weights_from(entries, ties, cut, top))
            else:
                sums, present = _messages(masses, shards, SECOND_WORDS // 2, SHARDS)
                mass = tl.sum(tl.load(sums, present, 0))
                if top_p < 1:
                    needed = nucleus_mass(top_p, mass)
                    kept &= _add_up(sums + 1, present, FRONT_LANES) < needed
                    found, mass = _first_reaching(_add_up(sums + 1 + BINS, present, BINS), needed)
                    tl.store(job + NEEDED, needed)
            kept &= scores >= cut
            tl.store(job + CUT, as_bits(cut))
            tl.store(job + MASS, mass)
            tl.store(job + BIN, tl.where(_is(job, TESTED), found, UNKNOWN))
        token = _checked(argmax(tl.where(kept, -scores, -INF), ids)[1], VOCABULARY)
    tl.store(picks + slot, token)


@kernel("own_scores")
def _weigh_bin(
    jobs: tl.tensor, own_scores: tl.tensor, fronts: tl.tensor, histograms: tl.tensor, VOCABULARY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the third message: a finer histogram of the bin that holds top-p's cut."""
    slot = tl.program_id(0).to(tl.int64)
    job, front = jobs + slot * JOB, fronts + slot * FRONT_WORDS
    await_inputs(PDL)
    coarse = tl.load(job + BIN).to(tl.int32)
    if coarse >= 0:
        scores = _load_block(own_scores)
        bins, weights = _bins(scores, job, front, VOCABULARY), weights_of(scores, as_real(tl.load(front)))
        inside = (bins >= 0) & (bins // BINS == coarse)
        tl.atomic_add(histograms + slot * BINS + bins % BINS, weights, inside, sem="relaxed")


@triton.jit
def _fine_bin(job: tl.tensor, histograms: tl.tensor, shards: tl.tensor, SHARDS: tl.constexpr) -> tl.tuple:
    """After the third exchange: the bin that holds top-p's cut, and the mass above it."""
    messages, real = _messages(histograms, shards, BINS, SHARDS)
    mass = tl.load(job + MASS)
    fine, more = _first_reaching(_add_up(messages, real, BINS), tl.load(job + NEEDED) - mass)
    return tl.load(job + BIN).to(tl.int32) * BINS + fine, mass + more


@kernel("own_scores")
def _list_bin(
    jobs: tl.tensor, own_scores: tl.tensor, fronts: tl.tensor, histograms: tl.tensor, lists: tl.tensor,
    shards: tl.tensor, VOCABULARY: tl.constexpr, SHARDS: tl.constexpr, LISTED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the fourth message. The order of its scores may vary, and nothing depends on it."""
    slot = tl.program_id(0).to(tl.int64)
    job, message = jobs + slot * JOB, lists + slot * (LISTED + 4)
    await_inputs(PDL)
    if tl.load(job + BIN) >= 0:
        scores = _load_block(own_scores)
        wanted = _fine_bin(job, histograms, shards, SHARDS)[0]
        inside = _bins(scores, job, fronts + slot * FRONT_WORDS, VOCABULARY) == wanted
        count = tl.sum(inside.to(tl.int32))
        if count > 0:
            places = tl.atomic_add(message, count, sem="relaxed") + tl.cumsum(inside.to(tl.int32)) - 1
            tl.store(message + 4 + places, as_bits(scores), inside & (places < LISTED))
            keys = message.to(tl.pointer_type(tl.uint32))
            tl.atomic_max(keys + 1, _key(tl.max(tl.where(inside, scores, -INF))), sem="relaxed")
            tl.atomic_max(keys + 2, _key(tl.max(tl.where(inside, -scores, -INF))), sem="relaxed")


@kernel()
def _settle(
    jobs: tl.tensor, fronts: tl.tensor, histograms: tl.tensor, lists: tl.tensor, cuts: tl.tensor,
    log_masses: tl.tensor, role: tl.tensor, shards: tl.tensor, SHARDS: tl.constexpr, LISTED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Store the cut and the log mass: a drafter's by draft, and the target's by position. Infinity means no test."""
    slot = tl.program_id(0).to(tl.int64)
    job = jobs + slot * JOB
    await_inputs(PDL)
    cut, log_mass = tl.zeros((), tl.float32), tl.full((), INF, tl.float32)
    if tl.load(job + BIN) != UNKNOWN:
        top, mass = as_real(tl.load(fronts + slot * FRONT_WORDS)), tl.load(job + MASS)
        cut, is_known = _real(job, CUT), tl.load(job + BIN) == FOUND
        if not is_known:
            mass = _fine_bin(job, histograms, shards, SHARDS)[1]
            messages, real = _messages(lists, shards, LISTED + 4, SHARDS)
            counts, highest = tl.load(messages, real, 0), _score_of(tl.load(messages + 1, real, 0))
            all_tied = (counts > 0) & (highest == -_score_of(tl.load(messages + 2, real, 0)))
            is_known = tl.max(tl.where(all_tied, 0, counts)) <= LISTED
            places = tl.arange(0, LISTED)[None, :]
            is_listed = places < tl.where(all_tied, 0, counts)[:, None]
            listed = tl.where(is_listed, as_real(tl.load(messages[:, None] + 4 + places, is_listed, 0)), -INF)
            entries = listed, tl.where(all_tied, highest, -INF)
            cut = _highest_reaching(entries, _weights_from(entries, counts, cut, top), tl.load(job + NEEDED) - mass)
            mass += _total(_weights_from(entries, counts, cut, top))
        log_mass = tl.where(is_known, top + tl.log(mass.to(tl.float32) * (1 / TOP_WEIGHT)), INF)
    at, is_kept = tl.where(role == DRAFTER, tl.load(job + DRAFT_SLOT), slot), _is(job, TESTED) | (role == TARGET)
    tl.store(cuts + at, cut, is_kept)
    tl.store(log_masses + at, log_mass, is_kept)


@kernel("own_scores", "draft_scores", "first_id")
def _offer_left_over(
    jobs: tl.tensor, own_scores: tl.tensor, cuts: tl.tensor, log_masses: tl.tensor, draft_scores: tl.tensor,
    draft_cuts: tl.tensor, draft_log_masses: tl.tensor, offers: tl.tensor, first_id: tl.tensor,
    VOCABULARY: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Write the fifth message: the shard's best of max(p - q, 0) with its id, and whether it accepts the draft."""
    slot = tl.program_id(0).to(tl.int64)
    job = jobs + slot * JOB
    await_inputs(PDL)
    if tl.load(log_masses + slot) < INF:
        scores, ids = _load_block(own_scores), first_id + tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        log_p = log_probabilities(scores, tl.load(cuts + slot), tl.load(log_masses + slot))
        if tl.max(log_p) > -INF:
            _, seed, position = _noise_key(job)
            at = tl.load(job + DRAFT_SLOT)
            drafted = tl.load(draft_scores + at * VOCABULARY + ids, log_p > -INF, -INF)
            log_q = log_probabilities(drafted, tl.load(draft_cuts + at), tl.load(draft_log_masses + at))
            accepted = (ids == tl.load(job + DRAFT)) & (log_uniform(seed, position, VOCABULARY) + log_q < log_p)
            tl.store(offers + 2 * slot + 1, 1, tl.max(accepted.to(tl.int32)) != 0)
            noisy = scores + gumbel_noise(seed, position, ids) + tl.log(1 - tl.exp(log_q - log_p))
            best, token = argmax(tl.where(log_p > log_q, noisy, -INF), ids)
            offer = _key(best).to(tl.int64) << 31 | (token ^ LAST_ID).to(tl.int64)
            tl.atomic_max(offers + 2 * slot, offer, best > -INF, sem="relaxed")


@kernel()
def _judge(
    jobs: tl.tensor, offers: tl.tensor, picks: tl.tensor, shards: tl.tensor, VOCABULARY: tl.constexpr,
    SHARDS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """With no offer, there is no test, or p and q differ only by rounding. The plain pick then stays."""
    slot = tl.program_id(0).to(tl.int64)
    messages, real = _messages(offers, shards, 2, SHARDS)
    await_inputs(PDL)
    best, accepted = tl.max(tl.load(messages, real, 0)), tl.max(tl.load(messages + 1, real, 0)) != 0
    token = tl.where(accepted, tl.load(jobs + slot * JOB + DRAFT), best & LAST_ID ^ LAST_ID)
    tl.store(picks + slot, _checked(token.to(tl.int32), VOCABULARY), accepted | (best > 0))


def sample_sharded(
    logits: Tensor,
    shard: VocabShard,
    rows: Rows,
    sampling: Sampling,
    batch: Batch,
    allowed: Tensor | None,
    first_draft: int | None = None,
) -> Tensor:
    sampled, width, share = logits.shape
    slots, blocks, vocabulary = sampled * width, cdiv(share, BLOCK.value), sampling.marks.shape[1]
    groups, front_words = blocks * BLOCK.value // GROUP.value, FRONT_WORDS.value
    sizes = reference.message_words(sampling, width, first_draft)
    role = (NO_TEST if len(sizes) == 2 else TARGET if first_draft is None else DRAFTER).value
    picks = logits.new_empty(sampled, width, dtype=torch.int32)
    jobs = picks.new_empty(slots, JOB.value, dtype=torch.int64)
    scores, maxima = logits.new_empty(slots, blocks * BLOCK.value), logits.new_empty(slots, groups)
    shortlists = picks.new_empty(slots, power_of_two(groups))
    block_fronts, fronts = picks.new_empty(slots, blocks, front_words), picks.new_empty(slots, front_words)
    messages = picks.new_zeros(slots * sum(sizes)).split([slots * size for size in sizes])
    drafted = sampling.drafted or (scores,) * 3

    def run(function: object, grid: tuple[int, ...], *args: object) -> None:
        # With no fused multiply-adds, a score has the same bits wherever it is computed.
        launch(function, grid, *args, num_warps=8, enable_fp_fusion=False)

    def exchange(index: int) -> Tensor:
        return shard.exchange(messages[index].view(slots, -1)).contiguous()

    run(
        _score_blocks, (slots, blocks), logits.contiguous(), picks if allowed is None else allowed.contiguous(), jobs,
        scores, maxima, block_fronts, batch.plan.rows, batch.depth, rows.length, rows.drafts, sampling.marks,
        sampling.bias, sampling.seed, sampling.temperature, sampling.top_p, sampling.min_p, sampling.repetition_penalty,
        sampling.frequency_penalty, sampling.presence_penalty, sampling.top_k, sampling.min_length, sampling.adjusted,
        drafted[0], drafted[2], role, first_draft or 0, int(allowed is not None), width, rows.drafts.shape[1],
        shard.first_id, share, vocabulary,
    )  # fmt: skip
    run(
        _merge_fronts,
        (slots,),
        jobs,
        block_fronts,
        messages[0],
        blocks,
        blocks * front_words,
        front_words,
        power_of_two(blocks),
    )
    shard_fronts = exchange(0)
    shards, lanes = len(shard_fronts), power_of_two(len(shard_fronts))
    run(_merge_fronts, (slots,), jobs, shard_fronts, fronts, shards, front_words, slots * front_words, lanes)
    views = messages[1], messages[1].view(torch.int64)
    run(
        _weigh,
        (slots, blocks),
        jobs,
        scores,
        maxima,
        shortlists,
        fronts,
        *views,
        vocabulary,
        blocks,
        shortlists.shape[1],
    )
    second = exchange(1)
    run(_pick_from_front, (slots,), jobs, fronts, second, second.view(torch.int64), picks, shards, vocabulary, lanes)
    if role == NO_TEST.value:
        return picks

    run(_weigh_bin, (slots, blocks), jobs, scores, fronts, messages[2].view(torch.int64), vocabulary)
    histograms = exchange(2).view(torch.int64)
    room = reference.room_in_bin(vocabulary)
    run(_list_bin, (slots, blocks), jobs, scores, fronts, histograms, messages[3], shards, vocabulary, lanes, room)
    cuts, log_masses = drafted[1:] if role == DRAFTER.value else logits.new_empty(2, slots)
    run(_settle, (slots,), jobs, fronts, histograms, exchange(3), cuts, log_masses, role, shards, lanes, room)
    if role == TARGET.value:
        offers = messages[4].view(torch.int64)
        run(
            _offer_left_over,
            (slots, blocks),
            jobs,
            scores,
            cuts,
            log_masses,
            *drafted,
            offers,
            shard.first_id,
            vocabulary,
        )
        run(_judge, (slots,), jobs, exchange(4).view(torch.int64), picks, shards, vocabulary, lanes)
    return picks
