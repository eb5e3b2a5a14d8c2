"""From logits to the target's pick at each position."""

import torch
from torch import Tensor

from enfilade.kernels.layouts import GENERATED, IN_PROMPT, IS_STOP, Batch, Rows, Sampling

UNMASKED = 2
"""A second flag in `Sampling.adjusted`: the row ignores `allowed`. So one graph serves rows with and without masks."""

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


def sample(logits: Tensor, rows: Rows, sampling: Sampling, batch: Batch, allowed: Tensor | None) -> Tensor:
    picks = torch.full(logits.shape[:2], -1, dtype=torch.int32, device=logits.device)
    ids = torch.arange(logits.shape[2], device=logits.device)
    for i, row in enumerate(batch.plan.rows[: len(logits)].tolist()):
        for j in range(int(batch.depth[i])):
            scores = logits[i, j]
            position = int(rows.length[row]) + j
            if not scores.max() < torch.inf:
                continue
            if sampling.adjusted[row] & ~UNMASKED:
                scores = _adjust(scores, sampling, row, position, rows.drafts[row, :j])
            if allowed is not None and not sampling.adjusted[row] & UNMASKED:
                scores = scores.masked_fill((allowed[i, j, ids // 32] >> (ids % 32)) & 1 == 0, -torch.inf)
            if sampling.temperature[row] > 0:
                scores = scores / sampling.temperature[row]
            if not scores.max().isfinite():
                continue
            if sampling.temperature[row] > 0:
                cut = _cut(scores, sampling.min_p[row], int(sampling.top_k[row]), float(sampling.top_p[row]))
                kept = ids[scores >= cut]
                picks[i, j] = kept[(scores[kept] + gumbel_noise(sampling.seed[row], position, kept)).argmax()]
            else:
                picks[i, j] = scores.argmax()
    return picks
