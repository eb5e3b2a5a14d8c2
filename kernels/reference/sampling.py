"""From logits to the target's pick at each position."""

import torch
from torch import Tensor

from enfilade.kernels.layouts import GENERATED, IN_PROMPT, IS_STOP, Batch, Distributions, Rows, Sampling

ADJUSTED, UNMASKED, UNSEEDED = 1, 2, 4
"""The flags in `Sampling.adjusted`. An unmasked row ignores `allowed`, so one graph serves rows with and without."""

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


def _adjust(scores: Tensor, sampling: Sampling, row: int, position: int, drafts: Tensor) -> Tensor:
    marks = sampling.marks[row]
    generated = marks // GENERATED + torch.bincount(drafts, minlength=len(marks))
    scores = scores + sampling.bias[row]
    repetition = sampling.repetition_penalty[row]
    seen = (generated > 0) | (marks & IN_PROMPT > 0)
    scores = torch.where(seen, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
    scores = scores - sampling.frequency_penalty[row] * generated - sampling.presence_penalty[row] * (generated > 0)
    if position < sampling.min_length[row]:
        scores = scores.masked_fill(marks & IS_STOP > 0, -torch.inf)
    return scores


def _cut(scores: Tensor, min_p: Tensor, top_k: int, top_p: float) -> Tensor:
    """The lowest score that the filters keep."""
    cut = scores.max() + min_p.log()
    if 0 < top_k < len(scores):
        cut = torch.maximum(cut, scores.topk(top_k).values[-1])
    if top_p < 1:
        kept = scores[scores >= cut].sort(descending=True).values
        mass = kept.double().softmax(0).cumsum(0)
        cut = kept[min(int((mass < top_p).sum()), len(kept) - 1)]
    return cut


def _draw(scores: Tensor, cut: Tensor | float, seed: Tensor, position: int) -> Tensor:
    kept = (scores >= cut).nonzero()[:, 0]
    return kept[(scores[kept] + gumbel_noise(seed, position, kept)).argmax()]


def _log_mass(scores: Tensor, cut: Tensor) -> Tensor:
    return scores[scores >= cut].logsumexp(0)


def _ratio_test(
    scores: Tensor, cut: Tensor, drafted: Distributions, draft: Tensor, seed: Tensor, position: int
) -> Tensor:
    """The draft, or a token from what the target has left over. `drafted` is that of this one draft."""
    log_p = torch.where(scores >= cut, scores - _log_mass(scores, cut), -torch.inf)
    log_q = torch.where(drafted.scores >= drafted.cut, drafted.scores - drafted.log_mass, -torch.inf)
    log_uniform = -torch.exp(-gumbel_noise(seed, position, torch.full_like(seed, len(scores))))
    if log_uniform + log_q[draft] < log_p[draft]:
        return draft
    left_over = torch.where(log_p > log_q, scores + torch.log(1 - torch.exp(log_q - log_p)), -torch.inf)
    if left_over.max() == -torch.inf:  # The two differ only by rounding.
        return _draw(scores, cut, seed, position)
    return _draw(left_over, -torch.inf, seed, position)


def sample(
    logits: Tensor, rows: Rows, sampling: Sampling, batch: Batch, allowed: Tensor | None, first_draft: int | None = None
) -> Tensor:
    picks = torch.full(logits.shape[:2], -1, dtype=torch.int32, device=logits.device)
    ids = torch.arange(logits.shape[2], device=logits.device)
    for i, row in enumerate(batch.plan.rows[: len(logits)].tolist()):
        depth, seed, temperature = int(batch.depth[i]), sampling.seed[row], sampling.temperature[row]
        drafted = sampling.drafted if sampling.adjusted[row] & UNSEEDED and temperature > 0 else None
        for j in range(depth):
            scores = logits[i, j]
            position = int(rows.length[row]) + j
            if drafted and first_draft is not None:
                drafted.log_mass[row, first_draft + j] = torch.inf
            if not scores.max() < torch.inf:
                continue
            if sampling.adjusted[row] & ADJUSTED:
                scores = _adjust(scores, sampling, row, position, rows.drafts[row, :j])
            if allowed is not None and not sampling.adjusted[row] & UNMASKED:
                scores = scores.masked_fill((allowed[i, j, ids // 32] >> (ids % 32)) & 1 == 0, -torch.inf)
            if temperature > 0:
                scores = scores / temperature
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
