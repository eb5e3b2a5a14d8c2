"""The logits that the sampler picked from, worked out again for the `processed` modes of `logprobs_mode`.

The sampler's kernels never write them out. This follows the order of `ops.sample`, and never waits for the device.
"""

import torch
from torch import Tensor

from enfilade.kernels.invariant.logprobs import whole_odds
from enfilade.kernels.layouts import COUNT, GENERATED, HEADER, IN_PROMPT, IS_STOP, LENGTH, ROW, Sampling
from enfilade.kernels.reference.sampling import UNMASKED


def processed_logits(logits: Tensor, commits: Tensor, offsets: Tensor, masks: Tensor, sampling: Sampling) -> Tensor:
    """Each argument but `sampling` has an entry for each position. `offsets` are their places in their rounds.

    Call it after `ops.verify` has counted the commits' tokens. A token that could not be picked gets -inf.
    """
    rows = commits[:, ROW].long()
    scores = _penalised(logits + sampling.bias[rows], commits, offsets, sampling)

    positions = commits[:, LENGTH] - commits[:, COUNT] + offsets
    too_early = (positions < sampling.min_length[rows])[:, None]
    scores.masked_fill_(too_early & (sampling.marks[rows] & IS_STOP > 0), -torch.inf)
    reads_mask = (sampling.adjusted[rows] & UNMASKED == 0)[:, None]
    scores.masked_fill_(reads_mask & ~_unpacked(masks)[:, : scores.shape[1]], -torch.inf)

    temperature = sampling.temperature[rows, None]
    is_greedy = temperature == 0  # As in vLLM, it has neither a temperature nor filters.
    scores /= temperature.masked_fill(is_greedy, 1)
    cut = _lowest_kept(scores, sampling.min_p[rows, None], sampling.top_k[rows, None], sampling.top_p[rows, None])
    # The sampler adds in another order, so it may keep a token that falls just short here.
    picked = scores.gather(1, commits.gather(1, HEADER + offsets[:, None]).long())
    cut = torch.where(sampling.forced[rows, None] != 0, cut, cut.minimum(picked))
    return scores.masked_fill_((scores < cut) & ~is_greedy, -torch.inf)


def _penalised(scores: Tensor, commits: Tensor, offsets: Tensor, sampling: Sampling) -> Tensor:
    rows = commits[:, ROW].long()
    marks = sampling.marks[rows]
    # The marks count the whole round, so take out its tokens from each position on.
    places = torch.arange(commits.shape[1] - HEADER, device=commits.device)
    is_later = (places >= offsets[:, None]) & (places < commits[:, COUNT, None])
    later_tokens = commits[:, HEADER:].long() * is_later
    generated = (marks // GENERATED).scatter_add_(1, later_tokens, -is_later.int())

    repetition = sampling.repetition_penalty[rows, None]
    seen = (generated > 0) | (marks & IN_PROMPT > 0)
    scores = torch.where(seen, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
    scores -= sampling.frequency_penalty[rows, None] * generated
    scores -= sampling.presence_penalty[rows, None] * (generated > 0)
    return scores


def _unpacked(masks: Tensor) -> Tensor:
    bits = torch.arange(32, dtype=masks.dtype, device=masks.device)
    return ((masks[:, :, None] >> bits) & 1).bool().flatten(1)


def _lowest_kept(scores: Tensor, min_p: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """The lowest score that min-p, top-k and top-p keep at each position."""
    vocab_size = scores.shape[1]
    falling = scores.sort(descending=True).values
    last_of_top_k = torch.where(top_k > 0, top_k.clamp(max=vocab_size), vocab_size).long() - 1
    cut = torch.maximum(falling[:, :1] + min_p.log(), falling.gather(1, last_of_top_k))

    odds, _ = whole_odds(falling.masked_fill(falling < cut, -torch.inf).double().sub_(falling[:, :1]))
    mass = odds.cumsum_(1)
    last_of_top_p = (
        (mass < (mass[:, -1:] * top_p.double()).ceil().long()).sum(1, keepdim=True).clamp(max=vocab_size - 1)
    )
    return torch.where(top_p < 1, cut.maximum(falling.gather(1, last_of_top_p)), cut)
