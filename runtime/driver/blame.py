"""Finds the request that crashes the ranks, so that it fails alone and the others go on.

A sequence that is in flight at a failure gets a strike, and loses its strikes once it has got past the tokens that were
in flight. With one strike left it is isolated: no other sequence starts while it runs. If the ranks fail then, it is
the culprit.

A fault that hits every step would get each request blamed in turn. So after a restart the engine's own request, the
canary, runs first and alone. A failure during the canary is no request's fault.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from enfilade.runtime.driver.scheduler import Scheduler
from enfilade.runtime.driver.seqs import Progress, Seq
from enfilade.runtime.steps import RowParams

STRIKES = 3
"""A sequence that is in flight at this many failures, and gets no further in between, is their cause."""
_CANARY_PROMPT = 32
_CANARY_ANSWER = 3
"""In tokens: enough for the kernels of a prefill, and for rounds that verify drafts."""


@dataclass(slots=True)
class _Suspect:
    strikes: list[int] = field(default_factory=list)
    """The numbers of the restarts at which the sequence was in flight."""
    cleared_beyond: int = 0
    """The length that those steps could have given it. Once it is longer, it did not cause the failures."""


class CrashBlame:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._suspects: dict[Seq, _Suspect] = {}
        self._canary: Seq | None = None

    def on_failure(self, restart: int) -> Seq | None:
        """Strike the sequences in flight, and restart the scheduler. Returns the culprit, which is not run again."""
        scheduler = self._scheduler
        self._dismiss_canary()
        culprit = None
        for seq in scheduler.seqs_in_flight():
            if seq in scheduler.isolated:
                culprit = seq
            self._strike(seq, restart)
        scheduler.restart()
        if culprit:
            scheduler.remove(culprit)
        return culprit

    def on_progress(self, progress: list[Progress]) -> list[Progress]:
        """Clear the suspects that have got past their failures. Returns `progress` without the canary's."""
        if not self._suspects and not self._canary:
            return progress
        of_requests = [each for each in progress if each.seq is not self._canary]
        for each in progress:
            suspect = self._suspects.get(each.seq)
            if suspect and len(each.seq.tokens) > suspect.cleared_beyond:
                self.forget(each.seq)
            elif each.seq is self._canary and each.finish:
                self._dismiss_canary()
        return of_requests

    def add_canary(self) -> None:
        """Call it once the ranks are rebuilt."""
        limit = min(_CANARY_PROMPT + _CANARY_ANSWER, self._scheduler.capacity.max_model_len)
        prompt = [0] * max(limit - _CANARY_ANSWER, 1)
        params = RowParams(prompt_length=len(prompt), limit=limit)
        self._canary = Seq(prompt, params, cached_tokens=0)  # So that it counts as no query of the prefix cache.
        self._scheduler.isolated.add(self._canary)
        self._scheduler.add_first(self._canary)

    def strikes(self, seq: Seq) -> Sequence[int]:
        """The numbers of the restarts that `seq` may have caused."""
        suspect = self._suspects.get(seq)
        return suspect.strikes if suspect else ()

    def forget(self, seq: Seq) -> None:
        """The sequence has ended, or is cleared."""
        self._suspects.pop(seq, None)
        self._scheduler.isolated.discard(seq)

    def _strike(self, seq: Seq, restart: int) -> None:
        suspect = self._suspects.setdefault(seq, _Suspect())
        suspect.strikes.append(restart)
        suspect.cleared_beyond = max(suspect.cleared_beyond, len(seq.tokens) + seq.max_tokens_in_flight)
        if len(suspect.strikes) >= STRIKES - 1:
            self._scheduler.isolated.add(seq)

    def _dismiss_canary(self) -> None:
        if self._canary:
            self._scheduler.remove(self._canary)
            self.forget(self._canary)
            self._canary = None
