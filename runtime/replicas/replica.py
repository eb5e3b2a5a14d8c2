"""One replica as its server sees it: its engine's process, its state, and its counts across restarts."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, Literal

from enfilade.runtime.config.options import DEFAULT_STEP_TIMEOUT, EngineOptions
from enfilade.runtime.driver.recovery import WINDOW
from enfilade.runtime.driver.seqs import Capacity
from enfilade.runtime.driver.watching import RankStatus, ReplicaStatus, Stats
from enfilade.runtime.errors import CheckpointChanged, EnfiladeError, EngineClosed, RankFailure
from enfilade.runtime.replicas.process import EngineProcess

_GAUGES = ("running", "waiting", "used_pages", "draft_length", "checkpoints", "checkpoint_bytes")
_NOTHING = Stats(0, 0, 0, 0, 0, 0, 0, 0, 0, 0, (), (), 0)
_START_SILENCE = 300.0
"""Imports can keep a process that starts from sending heartbeats."""
_BUSY_SHARE = 0.02
"""A silent process that uses this share of a core is busy, and not frozen."""


Strike = Callable[[], None]
"""A failure that a request may have caused. Calling it takes that failure out of its replica's count."""


@dataclass(slots=True)
class _Rebuild:
    process: EngineProcess
    number: int
    is_excused: bool = False
    restart: int | None = None
    """Set if the engine gave up in it, as one does whose single rank hangs."""


class Replica:
    """Only the dispatcher's thread changes it. Any thread may read its `status`."""

    def __init__(self, number: int, options: EngineOptions, process: EngineProcess) -> None:
        self.number = number
        self.process = process
        self.state: Literal["starting", "serving", "recovering", "failed"] = "starting"
        self.trouble: EnfiladeError | None = None
        self.capacity: Capacity | None = None
        self.load = 0
        """The unfinished answers that it has been sent."""
        self.generated_tokens = 0
        """Those that were delivered."""
        self.engine_restarts = 0
        self._options = options
        self._ranks: list[RankStatus] = []
        self._stats: tuple[Stats, Sequence[Any]] = (_NOTHING, _NOTHING)
        """The counts of its earlier engines, and what this one last sent."""
        self._rebuilds = (0, 0)
        """The same for rebuilds of the ranks."""
        self._counted: dict[int, float] = {}
        """When each restart that counts began, by its number."""
        self._rebuild: _Rebuild | None = None
        self._failed_starts = 0
        self._silence = 0.0
        self._watched: tuple[float, float] | None = None
        """A time in the silence, and the processor time that the process had used by then."""

    def status(self) -> ReplicaStatus:
        pid = 0 if self.state == "failed" else self.process.pid
        trouble, rebuilds = str(self.trouble or ""), sum(self._rebuilds)
        return ReplicaStatus(
            self.number, pid, self.state, trouble, self.engine_restarts, rebuilds, self.stats(), self._ranks
        )

    def stats(self) -> Stats:
        earlier, sent = self._stats
        stats = add_stats([earlier, Stats(*sent)])
        return stats._replace(waiting=max(0, self.load - stats.running), generated_tokens=self.generated_tokens)

    def note_stats(self, sent: Sequence[Any]) -> None:
        self._stats = self._stats[0], sent

    def note_beat(self, rebuilds: int, ranks: Sequence[Sequence[Any]]) -> None:
        self._rebuilds = self._rebuilds[0], rebuilds
        self._ranks = [RankStatus(*rank) for rank in ranks]

    def note_ready(self, capacity: Capacity) -> None:
        self.capacity, self._failed_starts = capacity, 0
        self.state, self.trouble = "serving", None

    def note_rebuilding(self, cause: EnfiladeError, number: int) -> Strike:
        self.state, self.trouble = "recovering", cause
        self._rebuild = _Rebuild(self.process, number)
        self._rebuilds = self._rebuilds[0], number
        return partial(self._excuse_rebuild, self._rebuild)

    def note_rebuilt(self) -> None:
        self.state, self.trouble = "serving", None
        self._rebuild = None

    def note_heard(self) -> None:
        self._silence, self._watched = 0.0, None

    def frozen_after(self, seconds: float) -> EngineClosed | None:
        """Add to its silence. Returns why it is to be killed, if it is."""
        self._silence += seconds
        limit = _START_SILENCE if self.state == "starting" else self._options.rank_timeout
        if self._silence < limit / 2:
            return None
        if self._watched is None:
            self._watched = self._silence, self.process.cpu_seconds()
        since, used_by_then = self._watched
        if self._silence < since + limit / 2:
            return None
        used = self.process.cpu_seconds()
        is_busy = used - used_by_then > _BUSY_SHARE * (self._silence - since)
        longest = self._options.step_timeout or DEFAULT_STEP_TIMEOUT
        if is_busy and self._silence < longest:  # Native code may be holding its GIL.
            self._watched = self._silence, used
            return None
        return EngineClosed(f"the engine is not responding: no heartbeat for {self._silence:.0f} s")

    def note_lost(self, cause: EnfiladeError) -> Strike:
        """Its engine has ended, which counts as a restart."""
        self._failed_starts += self.state == "starting"
        self.state, self.trouble = "starting", cause
        zeros: dict[str, Any] = dict.fromkeys(_GAUGES, 0)
        self._stats = self.stats()._replace(**zeros), _NOTHING
        self._rebuilds = sum(self._rebuilds), 0
        self._ranks = [rank._replace(healthy=False, memory_bytes=0) for rank in self._ranks]
        now = time.monotonic()
        self._counted = {number: began for number, began in self._counted.items() if began > now - WINDOW}
        restart = self.engine_restarts + 1
        self._counted[restart] = now
        if rebuild := self._rebuild:
            self._rebuild, rebuild.restart = None, restart
            if rebuild.is_excused:
                self._excuse(restart)
        return partial(self._excuse, restart)

    def why_not_again(self, cause: EnfiladeError) -> EnfiladeError | None:
        """After `note_lost`: the error with which it fails for good, or None if it may start again."""
        most = self._options.max_restarts
        if isinstance(cause, CheckpointChanged):
            return EngineClosed(f"the engine cannot be started again: {cause}")
        if not most:
            return cause
        if len(self._counted) > most:
            more = f"there have been {len(self._counted) - 1} restarts in ten minutes (max_restarts)"
        elif self._failed_starts >= most:  # Slow starts might never fill ten minutes.
            more = f"the engine has failed to start {self._failed_starts} times in a row (max_restarts)"
        else:
            return None
        if isinstance(cause, RankFailure):
            return RankFailure(cause.rank, f"{cause.cause}; {more}")
        return EngineClosed(f"{cause}; {more}")

    def restart(self) -> None:
        self.process = EngineProcess(self._options)
        self.engine_restarts += 1
        self.note_heard()

    def _excuse(self, restart: int) -> None:
        """Restarts that one request may have caused do not count, so that no request can end the service."""
        self._counted.pop(restart, None)

    def _excuse_rebuild(self, rebuild: _Rebuild) -> None:
        rebuild.is_excused = True
        if rebuild.restart is None:
            rebuild.process.send("excuse", rebuild.number)
        else:
            self._excuse(rebuild.restart)


def add_stats(parts: Sequence[Stats]) -> Stats:
    """Everything adds up, except the draft length: that is the longest."""
    sums: list[Any] = [
        sum(values) if isinstance(values[0], int | float) else tuple(map(sum, zip_longest(*values, fillvalue=0)))
        for values in zip(*parts, strict=True)
    ]
    return Stats(*sums)._replace(draft_length=max(part.draft_length for part in parts))
