"""The front of some tokens: those that a cut could leave as the best after noise. Shards exchange it.

It is stored in 32-bit words: the top score, the lowest above -inf, the members' rising scores, and their ids.
"""

import triton
import triton.language as tl

from enfilade.kernels.reference import sharded_sampling as reference
from enfilade.kernels.triton.launching import power_of_two
from enfilade.kernels.triton.sampling import argmax
from enfilade.kernels.triton.scores import INF, gumbel_noise

FRONT = tl.constexpr(reference.FRONT)
FRONT_LANES = tl.constexpr(power_of_two(reference.FRONT))
FRONT_WORDS = tl.constexpr(reference.FRONT_WORDS)


@triton.jit
def as_bits(reals: tl.tensor) -> tl.tensor:
    return reals.to(tl.int32, bitcast=True)


@triton.jit
def as_real(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def store_front(
    front: tl.tensor, scores: tl.tensor, ids: tl.tensor, bounds: tl.tuple, noise_key: tl.tuple, filtered: tl.tensor
) -> None:
    """With no filter only the first member matters. A front that is too long gets an infinite top, as NaN does."""
    top, lowest = bounds
    is_noisy, seed, position = noise_key
    noisy = scores
    if is_noisy:
        noisy += gumbel_noise(seed, position, ids)
    lanes = tl.arange(0, FRONT_LANES)
    member_scores, member_ids = tl.full((FRONT_LANES,), -INF, tl.float32), tl.zeros((FRONT_LANES,), tl.int32)
    count, score, room = 0, tl.full((), -INF, tl.float32), tl.where(filtered, FRONT, 1)
    while (score < top) & (count < room):
        token = argmax(tl.where(scores > score, noisy, -INF), ids)[1]
        score = tl.max(tl.where(ids == token, scores, -INF))
        member_scores = tl.where(lanes == count, score, member_scores)
        member_ids = tl.where(lanes == count, token, member_ids)
        count += 1
    tl.store(front, as_bits(tl.where(filtered & (score < top), INF, top)))
    tl.store(front + 1, as_bits(lowest))
    tl.store(front + 2 + lanes, as_bits(member_scores), lanes < FRONT)
    tl.store(front + 2 + FRONT + lanes, member_ids, lanes < FRONT)


@triton.jit
def _load_members(words: tl.tensor, real: tl.tensor) -> tl.tuple:
    return tl.where(real, as_real(tl.load(words + 2, real, 0)), -INF), tl.load(words + 2 + FRONT, real, 0)


@triton.jit
def load_front(front: tl.tensor) -> tl.tuple:
    """The members' scores and ids. Spare lanes have -inf."""
    lanes = tl.arange(0, FRONT_LANES)
    return _load_members(front + lanes, lanes < FRONT)


@triton.jit
def load_fronts(fronts: tl.tensor, count: tl.tensor, stride: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The scores and ids of the members of `count` fronts, and the bounds of all their tokens."""
    each, lanes = tl.arange(0, COUNT), tl.arange(0, COUNT * FRONT_LANES)
    top = tl.max(tl.where(each < count, as_real(tl.load(fronts + each * stride, each < count, 0)), -INF))
    lowest = tl.min(tl.where(each < count, as_real(tl.load(fronts + each * stride + 1, each < count, 0)), INF))
    which, member = lanes // FRONT_LANES, lanes % FRONT_LANES
    scores, ids = _load_members(fronts + which * stride + member, (which < count) & (member < FRONT))
    return scores, ids, (top, lowest)
