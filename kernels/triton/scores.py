"""What the sampler's kernels know of a token: its processed logit, and its noise."""

import triton
import triton.language as tl

from enfilade.kernels import layouts
from enfilade.kernels.reference import sampling as reference

GAMMA = tl.constexpr(reference.GAMMA % 2**64)
MIX_A = tl.constexpr(reference.MIX_A % 2**64)
MIX_B = tl.constexpr(reference.MIX_B % 2**64)
IN_PROMPT = tl.constexpr(layouts.IN_PROMPT)
IS_STOP = tl.constexpr(layouts.IS_STOP)
GENERATED = tl.constexpr(layouts.GENERATED)
TOP_WEIGHT = tl.constexpr(reference.TOP_WEIGHT)
INF = tl.constexpr(float("inf"))


@triton.jit
def flip(bits: tl.tensor) -> tl.tensor:
    """Map a float's bits to an integer that sorts in the same order, or back."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * MIX_A
    x = (x ^ (x >> 27)) * MIX_B
    return x ^ (x >> 31)


@triton.jit
def noise_bits(seed: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    key = _mix(_mix(seed.to(tl.uint64, bitcast=True)) + (position + 1).to(tl.uint64) * GAMMA)
    return _mix(key + (ids + 1).to(tl.uint64) * GAMMA) >> 16


@triton.jit
def gumbel_noise(seed: tl.tensor, position: tl.tensor, ids: tl.tensor) -> tl.tensor:
    uniform = tl.minimum((noise_bits(seed, position, ids).to(tl.float32) + 0.5) * 2.0**-48, 1 - 2.0**-24)
    # -log1p(-uniform): the quotient takes back the rounding of the subtraction.
    rest = 1 - uniform
    exponential = tl.where(rest == 1, uniform, -tl.log(rest) * (uniform / tl.maximum(1 - rest, 2.0**-24)))
    return -tl.log(exponential)


@triton.jit
def _adjust(scores: tl.tensor, ids: tl.tensor, inside: tl.tensor, penalties: tl.tuple) -> tl.tensor:
    marks, bias, drafts, accepted, repetition, frequency, presence, too_short = penalties
    mark = tl.load(marks + ids, inside, 0)
    generated = mark // GENERATED
    for j in range(accepted):
        generated += (ids == tl.load(drafts + j)).to(tl.int32)
    scores += tl.load(bias + ids, inside, 0.0)
    seen = (generated > 0) | (mark & IN_PROMPT != 0)
    scores = tl.where(seen, tl.where(scores > 0, tl.div_rn(scores, repetition), scores * repetition), scores)
    scores = scores - frequency * generated.to(tl.float32) - tl.where(generated > 0, presence, 0.0)
    return tl.where(too_short & (mark & IS_STOP != 0), -INF, scores)


@triton.jit
def load_scores(ids: tl.tensor, inside: tl.tensor, source: tl.tuple, penalties: tl.tuple) -> tl.tensor:
    """Logits after bias, penalties, masks and temperature: -inf outside, and +inf where one is not a number."""
    return scores_of(tl.load(source[0] + ids, inside, -INF), ids, inside, source, penalties)


@triton.jit
def scores_of(raw: tl.tensor, ids: tl.tensor, inside: tl.tensor, source: tl.tuple, penalties: tl.tuple) -> tl.tensor:
    """The same, from logits that have been loaded."""
    _, allowed, masked, adjusted, temperature = source
    scores = raw
    if adjusted:
        scores = _adjust(scores, ids, inside, penalties)
    if masked:
        scores = tl.where(tl.load(allowed + ids // 32, inside, 0) >> (ids % 32) & 1 != 0, scores, -INF)
    if temperature > 0:
        scores = tl.div_rn(scores, temperature)
    return tl.where((raw < INF) & (scores < INF), scores, INF)


@triton.jit
def weights_of(scores: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Softmax weights as integers, whose sum has no order."""
    return (tl.exp(scores - top) * TOP_WEIGHT).to(tl.int64)


@triton.jit
def nucleus_mass(top_p: tl.tensor, mass: tl.tensor) -> tl.tensor:
    """Top-p keeps a token if the higher scores weigh less than this."""
    return tl.maximum(tl.ceil(top_p.to(tl.float64) * mass.to(tl.float64)).to(tl.int64), 1)
