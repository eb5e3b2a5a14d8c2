"""From logits to the target's pick at each position."""

import math

import torch
from torch import Tensor

from enfilade.kernels.layouts import GENERATED, IN_PROMPT, IS_STOP, Batch, Distributions, Rows, Sampling

ADJUSTED, UNMASKED, UNSEEDED = 1, 2, 4
"""The flags in `Sampling.adjusted`. An unmasked row ignores `allowed`, so one graph serves rows with and without."""

TOP_WEIGHT = 2.0**40
"""Top-p weighs tokens in integers, whose sum has no order. This is the weight of the highest score."""

# SplitMix64's constants, as signed integers.
GAMMA = 0x9E3779B97F4A7C15 - 2**64
MIX_A = 0xBF58476D1CE4E5B9 - 2**64
MIX_B = 0x94D049BB133111EB - 2**64


def _shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & (2 ** (64 - bits) - 1)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shift(x, 30)) * MIX_A
    x = (x ^ _shift(x, 27)) * MIX_B
    return x ^ _shift(x, 31)


def gumbel_noise(seed: Tensor, position: int, ids: Tensor) -> Tensor:
    """Noise that depends on nothing but its arguments."""
    key = _mix(_mix(seed) + torch.full_like(seed, position + 1) * GAMMA)
    bits = _shift(_mix(key + (ids + 1) * GAMMA), 16)
    # Large noise comes from uniforms near zero, where float32 is fine-grained, so rare tokens keep their odds.
    uniform = ((bits.float() + 0.5) * 2.0**-48).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _adjust(scores: Tensor, ids: Tensor, sampling: Sampling, row: int, position: int, drafts: Tensor) -> Tensor:
    marks = sampling.marks[row, ids]
    generated = marks // GENERATED + (ids == drafts[:, None]).sum(0)
    scores = scores + sampling.bias[row, ids]
    repetition = sampling.repetition_penalty[row]
    seen = (generated > 0) | (marks & IN_PROMPT > 0)
    scores = torch.where(seen, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
    scores = scores - sampling.frequency_penalty[row] * generated - sampling.presence_penalty[row] * (generated > 0)
    if position < sampling.min_length[row]:
        scores = scores.masked_fill(marks & IS_STOP > 0, -torch.inf)
    return scores


def scores_of(
    logits: Tensor, ids: Tensor, rows: Rows, sampling: Sampling, row: int, j: int, allowed: Tensor | None
) -> Tensor:
    """The logits of `ids` at a round's position j, after bias, penalties, masks and temperature. NaN becomes +inf."""
    scores = logits
    if sampling.adjusted[row] & ADJUSTED:
        scores = _adjust(scores, ids, sampling, row, int(rows.length[row]) + j, rows.drafts[row, :j])
    if allowed is not None and not sampling.adjusted[row] & UNMASKED:
        scores = scores.masked_fill((allowed[ids // 32] >> (ids % 32)) & 1 == 0, -torch.inf)
    if sampling.temperature[row] > 0:
        scores = scores / sampling.temperature[row]
    return torch.where((logits < torch.inf) & (scores < torch.inf), scores, torch.inf)


def weights_of(scores: Tensor, top: Tensor) -> Tensor:
    return ((scores.double() - top).exp() * TOP_WEIGHT).long()


def nucleus_mass(top_p: float, mass: Tensor) -> int:
    """Top-p keeps a token if the higher scores weigh less than this."""
    return max(math.ceil(top_p * int(mass)), 1)


def highest_reaching(scores: Tensor, amounts: Tensor, needed: int) -> Tensor:
    """The highest score down to which the amounts add up to `needed`, or -inf if none does."""
    falling, order = scores.sort(descending=True)
    reached = falling[amounts[order].cumsum(0) >= needed]
    return reached[0] if len(reached) else scores.new_tensor(-torch.inf)


def _cut(scores: Tensor, min_p: Tensor, top_k: int, top_p: float) -> Tensor:
    """The lowest score that the filters keep."""
    cut = scores.max() + min_p.log()
    if 0 < top_k < len(scores):
        cut = torch.maximum(cut, scores.topk(top_k).values[-1])
    if top_p < 1:
        kept = scores[scores >= cut]
        weights = weights_of(kept, kept.max())
        cut = highest_reaching(kept, weights, nucleus_mass(top_p, weights.sum()))
    return cut


def _draw(scores: Tensor, cut: Tensor | float, seed: Tensor, position: int) -> Tensor:
    kept = (scores >= cut).nonzero()[:, 0]
    return kept[(scores[kept] + gumbel_noise(seed, position, kept)).argmax()]


def _log_mass(scores: Tensor, cut: Tensor) -> Tensor:
    return scores[scores >= cut].logsumexp(0)


def log_probabilities(distribution: Distributions) -> Tensor:
    """Of one position."""
    scores, cut, log_mass = distribution
    return torch.where(scores >= cut, scores - log_mass, -torch.inf)


def accepts(log_p: Tensor, log_q: Tensor, seed: Tensor, position: int, vocabulary: int) -> bool:
    """True with probability min(1, p / q). The noise is that of the first id past the vocabulary."""
    log_uniform = -torch.exp(-gumbel_noise(seed, position, torch.full_like(seed, vocabulary)))
    return bool(log_uniform + log_q < log_p)


def left_over_scores(scores: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    """The scores of max(p - q, 0)."""
    return torch.where(log_p > log_q, scores + torch.log(1 - torch.exp(log_q - log_p)), -torch.inf)


def _ratio_test(
    scores: Tensor, cut: Tensor, drafted: Distributions, draft: Tensor, seed: Tensor, position: int
) -> Tensor:
    """The draft, or a token from what the target has left over. `drafted` is that of this one draft."""
    log_p, log_q = log_probabilities(Distributions(scores, cut, _log_mass(scores, cut))), log_probabilities(drafted)
    if accepts(log_p[draft], log_q[draft], seed, position, len(scores)):
        return draft
    left_over = left_over_scores(scores, log_p, log_q)
    if left_over.max() == -torch.inf:  # The two differ only by rounding.
        return _draw(scores, cut, seed, position)
    return _draw(left_over, -torch.inf, seed, position)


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
    """It is always exact."""
    picks = torch.full(logits.shape[:2], -1, dtype=torch.int32, device=logits.device)
    ids = torch.arange(logits.shape[2], device=logits.device)
    for i, row in enumerate(batch.plan.rows[: len(logits)].tolist()):
        depth, seed, temperature = int(batch.depth[i]), sampling.seed[row], sampling.temperature[row]
        drafted = sampling.drafted if sampling.adjusted[row] & UNSEEDED and temperature > 0 else None
        for j in range(depth):
            scores = scores_of(logits[i, j], ids, rows, sampling, row, j, None if allowed is None else allowed[i, j])
            position = int(rows.length[row]) + j
            if drafted and first_draft is not None:
                drafted.log_mass[row, first_draft + j] = torch.inf
            if not scores.max().isfinite():
                continue
            if not temperature > 0:
                picks[i, j] = scores.argmax()
                continue

            cut = _cut(scores, sampling.min_p[row], int(sampling.top_k[row]), float(sampling.top_p[row]))
            if drafted and first_draft is not None:
                for field, value in zip(drafted, (scores, cut, _log_mass(scores, cut)), strict=True):
                    field[row, first_draft + j] = value
            if drafted and first_draft is None and j < depth - 1 and drafted.log_mass[row, j] < torch.inf:
                of_draft = Distributions(*(field[row, j] for field in drafted))
                picks[i, j] = _ratio_test(scores, cut, of_draft, rows.drafts[row, j], ~seed, position)
            else:
                picks[i, j] = _draw(scores, cut, seed, position)
    return picks
