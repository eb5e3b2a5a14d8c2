"""The sampler's picks, where each shard has only its own ids' logits.

The pick is the best noisy score above a cut. So whatever the cut, it is on the *front*: the best noisy score, then the
best among the higher scores, and so on to the top. The i-th highest score is on it with a probability of at most 1 / i,
independently of the others, so a front has about ln(vocabulary) members.

1. Shards exchange their fronts, and each merges them.
2. Under top-k they list their k best scores, which give every cut. Otherwise they give the mass above each member of
   the front, which says whether top-p keeps it.

The ratio test needs top-p's cut itself. The second exchange and a third hold histograms of the mass, which narrow it to
one of 4,096 bins, and a fourth lists that bin's scores. In a fifth, shards offer their best of what is left over.
"""

import math
from collections.abc import Generator

import torch
import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels.layouts import MAX_SHARDED_TOP_K, Batch, Distributions, Rows, Sampling, VocabShard
from enfilade.kernels.reference.sampling import (
    TOP_WEIGHT,
    UNSEEDED,
    accepts,
    gumbel_noise,
    highest_reaching,
    left_over_scores,
    log_probabilities,
    nucleus_mass,
    scores_of,
    weights_of,
)

FRONT = 48
"""Room for a front. Of up to 2**20 ids, a longer one has a probability under 1e-12."""
BINS = 64
FRONT_WORDS, SECOND_WORDS = 2 * FRONT + 2, MAX_SHARDED_TOP_K + 2

Exchanges = Generator[Tensor, Tensor, None]
"""Yields a shard's words, and is sent all the shards'."""


def room_in_bin(vocabulary: int) -> int:
    """For a shard's scores in the bin that holds top-p's cut. Flat logits put one id in 2,000 there at TP 2."""
    return 128 if vocabulary <= 160_000 else 256


def message_words(sampling: Sampling, width: int, first_draft: int | None) -> tuple[int, ...]:
    """For each exchange of a call, the 32-bit words that a shard sends for a position."""
    words = FRONT_WORDS, SECOND_WORDS, 2 * BINS, room_in_bin(sampling.marks.shape[1]) + 4, 4
    if sampling.drafted is None or (first_draft is None and width == 1):  # With no draft there is no ratio test.
        return words[:2]
    return words if first_draft is None else words[:4]


def _words(*parts: Tensor) -> Tensor:
    return torch.cat([part.reshape(-1).view(torch.int32) for part in parts])


def _padded(values: Tensor, size: int) -> Tensor:
    return F.pad(values, (0, size - len(values)), value=-torch.inf if values.is_floating_point() else 0)


def _highest(scores: Tensor) -> Tensor:
    return _padded(scores, len(scores) + 1).max()


def _first_reaching(histogram: Tensor, needed: int) -> tuple[int, int]:
    """The bin where the mass reaches `needed`, and the mass before it."""
    index = int((histogram.cumsum(0) < needed).sum())
    return index, int(histogram[:index].sum())


class _Position:
    """One shard's part in one pick."""

    def __init__(self, scores: Tensor, ids: Tensor, sampling: Sampling, row: int, position: int) -> None:
        self.scores, self.ids, self.position, self.seed = scores, ids, position, sampling.seed[row]
        self.vocabulary, self.is_greedy = sampling.marks.shape[1], not sampling.temperature[row] > 0
        self.top_k, self.top_p, self.min_p = int(sampling.top_k[row]), float(sampling.top_p[row]), sampling.min_p[row]
        self.pick = -1
        self.log_mass: Tensor | None = None
        """Once it is known, `cut` is that of all the filters."""

    def draw(self, needs_cut: bool = False) -> Exchanges:
        """Two exchanges, or four if it `needs_cut`."""
        front, ids = yield from self._merge_fronts()
        if not self.top.isfinite():
            return
        if self.is_greedy:
            self.pick = int(ids[0])
            return
        self.cut = self.top + self.min_p.log()
        if 0 < self.top_k < self.vocabulary:
            yield from self._cut_by_lists()
            self.pick = int(ids[front >= self.cut][0])
        else:
            weights, bins = weights_of(self.scores, self.top) * (self.scores >= self.cut), self._bins()
            above = _padded((weights * (self.scores > front[:, None])).sum(1), BINS)
            histogram = weights.new_zeros(BINS).index_add_(0, bins // BINS, weights)
            sums = (yield _words(weights.sum(), above, histogram)).view(torch.int64).sum(0)
            needed = nucleus_mass(self.top_p, sums[0])
            in_nucleus = (sums[1 : 1 + len(front)] < needed) | (self.top_p >= 1)
            self.pick = int(ids[(front >= self.cut) & in_nucleus][0])
            if self.top_p >= 1:
                self._settle(sums[0])
            elif needs_cut:
                yield from self._cut_by_histograms(weights, bins, sums[1 + BINS :], needed)
                return
        for _ in range(2 * needs_cut):  # It has its cut, and waits for the other positions.
            yield _words(self.top)

    def draw_draft(self, drafted: Distributions, row: int, index: int) -> Exchanges:
        drafted.scores[row, index, self.ids], drafted.log_mass[row, index] = self.scores, torch.inf
        yield from self.draw(needs_cut=True)
        if self.log_mass is not None:
            drafted.cut[row, index], drafted.log_mass[row, index] = self.cut, self.log_mass

    def test_draft(self, drafted: Distributions, draft: int) -> Exchanges:
        """`drafted` is that of this one draft."""
        self.seed = ~self.seed
        yield from self.draw(needs_cut=True)
        if self.log_mass is None:
            return
        log_p = log_probabilities(Distributions(self.scores, self.cut, self.log_mass))
        log_q = log_probabilities(drafted._replace(scores=drafted.scores[self.ids]))
        own = self.ids == draft
        accepted = bool(own.any()) and accepts(log_p[own], log_q[own], self.seed, self.position, self.vocabulary)
        noisy = _padded(self._noisy(left_over_scores(self.scores, log_p, log_q), self.ids), len(self.ids) + 1)
        winner = _padded(self.ids, len(noisy))[noisy.argmax()]
        offers = yield _words(noisy.max(), winner.int(), winner.new_tensor(accepted))
        best = offers[:, 0].view(torch.float32)
        if offers[:, 2].any():
            self.pick = draft
        elif best.max() > -torch.inf:  # Otherwise p and q differ only by rounding, and the plain pick stays.
            self.pick = int(offers[best.argmax(), 1])

    def _noisy(self, scores: Tensor, ids: Tensor) -> Tensor:
        return scores if self.is_greedy else scores + gumbel_noise(self.seed, self.position, ids)

    def _front(self, scores: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Its scores, its ids, and the top score, which is infinite if the front is too long."""
        scores, ids = scores[ids.argsort()], ids.sort().values
        noisy, members, higher = self._noisy(scores, ids), list[int](), scores > -torch.inf
        while higher.any() and len(members) < FRONT:
            members.append(int(noisy.masked_fill(~higher, -torch.inf).argmax()))
            higher = scores > scores[members[-1]]
        return scores[members], ids[members], scores.new_tensor(torch.inf) if higher.any() else _highest(scores)

    def _merge_fronts(self) -> Generator[Tensor, Tensor, tuple[Tensor, Tensor]]:
        front, ids, top = self._front(self.scores, self.ids)
        lowest = -_highest(-self.scores[self.scores > -torch.inf])
        words = yield _words(top, lowest, _padded(front, FRONT), _padded(ids.int(), FRONT))
        reals = words.view(torch.float32)
        front, ids, top = self._front(reals[:, 2 : 2 + FRONT].flatten(), words[:, 2 + FRONT :].flatten().long())
        self.top, self.lowest = top.maximum(reals[:, 0].max()), reals[:, 1].min()
        return front, ids

    def _cut_by_lists(self) -> Exchanges:
        """A shard's k-th score goes with the number of its ties, since they all stay."""
        last = highest_reaching(self.scores, torch.ones_like(self.ids), self.top_k)
        higher = _padded(self.scores[self.scores > last], MAX_SHARDED_TOP_K)
        words = yield _words((self.scores == last).sum().int(), last, higher)
        scores, counts = words[:, 1:].view(torch.float32), torch.ones_like(words[:, 1:])
        counts[:, 0] = words[:, 0]
        scores, counts = scores.flatten(), counts.flatten()
        self.cut = self.cut.maximum(highest_reaching(scores, counts, self.top_k))
        weights = weights_of(scores, self.top) * counts * (scores >= self.cut)
        if self.top_p < 1:
            self.cut = highest_reaching(scores, weights, nucleus_mass(self.top_p, weights.sum()))
        self._settle(weights[scores >= self.cut].sum())

    def _bins(self) -> Tensor:
        """Each score's, of BINS * BINS equal ones from the top down to the lowest score that may be top-p's cut."""
        floor = self.cut.maximum(self.lowest)
        if self.top_p < 1:  # All the scores below this together weigh less than top-p drops.
            floor = floor.maximum(self.top + math.log((1 - self.top_p) / self.vocabulary) - 1)
        scale = BINS**2 / (self.top - floor).clamp(min=1e-30)
        return ((self.top - self.scores) * scale).clamp(max=BINS**2 - 1).long()

    def _cut_by_histograms(self, weights: Tensor, bins: Tensor, histogram: Tensor, needed: int) -> Exchanges:
        coarse, mass = _first_reaching(histogram, needed)
        own = weights.new_zeros(BINS).index_add_(0, bins % BINS, weights * (bins // BINS == coarse))
        fine, more = _first_reaching((yield _words(own)).view(torch.int64).sum(0), needed - mass)
        mass += more

        inside = self.scores[(bins == coarse * BINS + fine) & (weights > 0)]
        room = room_in_bin(self.vocabulary)
        count = torch.tensor(len(inside), dtype=torch.int32, device=inside.device)
        words = yield _words(count, _highest(inside), -_highest(-inside), _padded(inside[:room], room + 1))
        reals = words.view(torch.float32)
        all_tied = reals[:, 1] == reals[:, 2]
        if ((words[:, 0] > room) & ~all_tied).any():
            return
        scores, counts = reals[:, 3:], torch.ones_like(words[:, 3:]) * ~all_tied[:, None]
        counts[:, 0] += words[:, 0] * all_tied
        weights = weights_of(scores, self.top) * counts
        self.cut = highest_reaching(scores.flatten(), weights.flatten(), needed - mass)
        self._settle(mass + weights[scores >= self.cut].sum())

    def _settle(self, mass: Tensor) -> None:
        self.log_mass = self.top + (mass / TOP_WEIGHT).log()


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
    ids = torch.arange(sampling.marks.shape[1], device=logits.device)[shard.first_id :][:share]
    positions: dict[tuple[int, int], _Position] = {}
    running: dict[tuple[int, int], Exchanges] = {}
    for i, row in enumerate(batch.plan.rows[:sampled].tolist()):
        depth = int(batch.depth[i])
        drafted = sampling.drafted if sampling.adjusted[row] & UNSEEDED and sampling.temperature[row] > 0 else None
        for j in range(depth):
            mask = None if allowed is None else allowed[i, j]
            scores = scores_of(logits[i, j, : len(ids)], ids, rows, sampling, row, j, mask)
            positions[i, j] = position = _Position(scores, ids, sampling, row, int(rows.length[row]) + j)
            if drafted and first_draft is not None:
                running[i, j] = position.draw_draft(drafted, row, first_draft + j)
            elif drafted and j < depth - 1 and drafted.log_mass[row, j] < torch.inf:
                of_draft = Distributions(*(field[row, j] for field in drafted))
                running[i, j] = position.test_draft(of_draft, int(rows.drafts[row, j]))
            else:
                running[i, j] = position.draw()

    # The positions advance together. One that has finished sends zeros.
    offers = {slot: next(exchanges) for slot, exchanges in running.items()}
    for size in message_words(sampling, width, first_draft):
        message = logits.new_zeros(sampled, width, size, dtype=torch.int32)
        for slot, words in offers.items():
            message[slot][: len(words)] = words
        received = shard.exchange(message)
        for i, j in list(offers):
            try:
                offers[i, j] = running[i, j].send(received[:, i, j])
            except StopIteration:
                del offers[i, j]

    picks = torch.full((sampled, width), -1, dtype=torch.int32, device=logits.device)
    for slot, position in positions.items():
        picks[slot] = position.pick
    return picks
