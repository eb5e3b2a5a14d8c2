"""Measures how often drafts are accepted.

A draft is accepted exactly when it equals the token that would have come anyway. So a proposal can be scored in full
against the tokens that follow it, even if a round verified only part of it, or none. The ratio test would
have accepted a few more of those that were not verified.
"""

import logging
import time
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from enfilade.runtime.driver.seqs import Progress, Seq
from enfilade.runtime.results import PositionCounts

_log = logging.getLogger("enfilade")
_DECAY = 0.99
"""The share of each count that is kept after a step."""
_PRIOR_RATE = 0.6
"""The acceptance rate that is assumed before any draft is scored."""
_PRIOR_WEIGHT = 0.5
_LOG_SECONDS = 10
_WARNING_WINDOW = 100
"""The number of first drafts over which the drafter is judged."""
_NEAR_ZERO = 0.03


class Acceptance:
    def __init__(self, max_drafts: int, name: str = "") -> None:
        self.totals = PositionCounts()
        self._name = name
        self._unlogged = PositionCounts()
        self._logged_at = time.monotonic()
        # Decaying counts of the drafts that were scored, and of those that were right, by position.
        self._tried = [0.0] * max_drafts
        self._right = [0.0] * max_drafts
        self._scoring: dict[Seq, tuple[Sequence[int], int, int]] = {}
        """The proposal that each sequence's next tokens are compared with, the drafts asked for, and those matched."""
        self._first_drafts = 0
        self._first_drafts_right = 0

    def expected_tokens(self) -> list[float]:
        """For each draft length from zero, the tokens that a round gives. A position's prior is the one before it."""
        rates = []
        rate = _PRIOR_RATE
        for tried, right in zip(self._tried, self._right, strict=True):
            rate = (right + _PRIOR_WEIGHT * rate) / (tried + _PRIOR_WEIGHT)
            rates.append(rate)
        chances_of_acceptance = accumulate(rates, mul)
        return list(accumulate(chances_of_acceptance, initial=1.0))

    def record(self, progress: Sequence[Progress], proposed: int) -> None:
        """Take in one step. It asked for `proposed` drafts, and its sequences hold those that they got."""
        if not self._tried:
            return
        self._tried = [count * _DECAY for count in self._tried]
        self._right = [count * _DECAY for count in self._right]
        scoring = self._scoring
        for seq, tokens, finish, _, drafts, accepted in progress:
            if drafts:
                self.totals.add(len(drafts), accepted)
                self._unlogged.add(len(drafts), accepted)
            if seq in scoring:
                self._score(seq, tokens)
            if finish:
                self.forget(seq)
            elif proposed and seq.params.speculate and not seq.params.single and seq not in scoring:
                scoring[seq] = seq.proposal, proposed, 0
        if time.monotonic() > self._logged_at + _LOG_SECONDS:
            self.log()

    def forget(self, seq: Seq) -> None:
        self._scoring.pop(seq, None)

    def log(self) -> None:
        """Log the share of drafts accepted at each position, since the last such line."""
        if shares := self._unlogged.shares():
            _log.info("Drafts accepted, by position: %s", " ".join(f"{share:.2f}" for share in shares))
        self._logged_at = time.monotonic()
        self._unlogged = PositionCounts()

    def _score(self, seq: Seq, tokens: list[int]) -> None:
        """Compare new tokens with the proposal. It is done with at its first wrong draft, or at the last position."""
        proposal, asked, position = self._scoring.pop(seq)
        for token in tokens:
            right = position < len(proposal) and proposal[position] == token
            if proposal and position == 0:
                self._count_first_draft(right)
            self._tried[position] += 1
            self._right[position] += right
            position += 1
            if not right or position == asked:
                return
        self._scoring[seq] = proposal, asked, position

    def _count_first_draft(self, right: bool) -> None:
        """Warns after the first window in which nearly all are wrong. The count then runs on, so it warns only once."""
        self._first_drafts += 1
        self._first_drafts_right += right
        if self._first_drafts != _WARNING_WINDOW:
            return
        if self._first_drafts_right >= _NEAR_ZERO * _WARNING_WINDOW:
            self._first_drafts = 0
            self._first_drafts_right = 0
        else:
            _log.warning(
                "The acceptance of the drafter %s is near zero: %d of its last %d first drafts were right. "
                "Check that it was made for this model and its chat template",
                self._name,
                self._first_drafts_right,
                self._first_drafts,
            )
