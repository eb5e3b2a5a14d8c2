"""Tells a slow command from a stalled one, by the progress that ranks report while they run it."""

import time
from collections.abc import Sequence

from enfilade.parallel.errors import RankFailure

PROGRESS = "progress"
"""The kind of event by which a worker says that it advances. Its data is the phase, as in "loading weights"."""
STALLED = "stalled while"
"""How the cause of such a failure begins."""
TICK = 0.1


class StallClock:
    """The time for which no rank has advanced, and the phase that each is in.

    Any rank's progress counts for all, since the others may be waiting for it. Time is counted in ticks, so
    that a driver that was suspended blames nobody.
    """

    def __init__(self) -> None:
        self.idle_seconds = 0.0
        self._phases: dict[int, tuple[float, str]] = {}
        """When each rank last advanced, and in what phase."""

    def tick(self) -> None:
        self.idle_seconds += TICK

    def note_progress(self, rank: int, phase: str) -> None:
        self._phases[rank] = time.monotonic(), phase
        self.idle_seconds = 0.0

    def note_reply(self, rank: int) -> None:
        self._phases.pop(rank, None)
        self.idle_seconds = 0.0

    def failure(self, method: str, unfinished: Sequence[int], timeout: float) -> RankFailure:
        """Blame the rank that stopped first. Its peers go on until they need it."""
        last = {rank: self._phases.get(rank, (0.0, f"running `{method}`")) for rank in unfinished}
        first, *others = sorted(unfinished, key=last.__getitem__)
        cause = f"{STALLED} {last[first][1]}: nothing advanced for {timeout:g} s"
        if others:
            cause += f" (also unfinished: {', '.join(f'rank {rank}' for rank in sorted(others))})"
        return RankFailure(first, cause)
