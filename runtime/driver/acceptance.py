"""How good the drafts are.

A draft is accepted exactly when it equals the token that would have come anyway. So a proposal can be scored in full
against the tokens that follow it, even if a round verified only part of it, or none.
"""

import logging
import time
from itertools import accumulate
from operator import mul

from enfilade.runtime.driver.seqs import Progress, Seq
from enfilade.runtime.results import PositionCounts

_log = logging.getLogger("enfilade")
_MEMORY = 0.99
"""What is left of a count after each step."""
_LOG_SECONDS = 10
_JUDGED_AFTER, _NEAR_ZERO = 100, 0.03


class Acceptance:
    def __init__(self, max_drafts: int, name: str = "") -> None:
        self.totals, self._unlogged = PositionCounts(), PositionCounts()
        self._tried, self._hit = [0.0] * max_drafts, [0.0] * max_drafts
        self._name, self._judged, self._judged_hits = name, 0, 0
        self._logged_at = time.monotonic()

    def expected_tokens(self) -> list[float]:
        """For each draft length from zero, the tokens that a round gives. An unseen position is like the one before."""
        rates, rate = [], 0.6
        for tried, hit in zip(self._tried, self._hit, strict=True):
            rates.append(rate := (hit + 0.5 * rate) / (tried + 0.5))
        return list(accumulate(accumulate(rates, mul), initial=1.0))

    def record(self, progress: list[Progress]) -> None:
        """Take in one step, whose sequences hold their new proposals."""
        if not self._tried:
            return
        self._tried, self._hit = ([count * _MEMORY for count in counts] for counts in (self._tried, self._hit))
        for seq, tokens, _, _, drafts, accepted in progress:
            if drafts:
                self.totals.add(len(drafts), accepted)
                self._unlogged.add(len(drafts), accepted)
            self._score(seq, tokens)
        if time.monotonic() > self._logged_at + _LOG_SECONDS:
            self.log()

    def watch(self, seq: Seq) -> None:
        """Score the sequence's new proposal, unless an earlier one is still undecided."""
        if seq.watched is None and not seq.params.single:
            seq.watched, seq.matched = seq.proposal, 0

    def log(self) -> None:
        """The share of drafts accepted at each position, since the last such line."""
        if shares := self._unlogged.shares():
            _log.info("Drafts accepted, by position: %s", " ".join(f"{share:.2f}" for share in shares))
        self._logged_at, self._unlogged = time.monotonic(), PositionCounts()

    def _score(self, seq: Seq, tokens: list[int]) -> None:
        for token in tokens:
            if seq.watched is None:
                return
            hit = seq.matched < len(seq.watched) and seq.watched[seq.matched] == token
            if seq.watched and seq.matched == 0:
                self._judge(hit)
            self._tried[seq.matched] += 1
            self._hit[seq.matched] += hit
            seq.matched += 1
            if not hit or seq.matched == len(self._tried):
                seq.watched = None

    def _judge(self, hit: bool) -> None:
        """Warns once at most: after the first run of proposals that are nearly all wrong."""
        self._judged, self._judged_hits = self._judged + 1, self._judged_hits + hit
        if self._judged == _JUDGED_AFTER:
            if self._judged_hits >= _NEAR_ZERO * _JUDGED_AFTER:
                self._judged = self._judged_hits = 0
            else:
                _log.warning(
                    "The acceptance of the drafter %s is near zero: %d of its last %d first drafts were right. "
                    "Check that it was made for this model and its chat template",
                    *(self._name, self._judged_hits, self._judged),
                )
