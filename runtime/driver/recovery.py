"""Rebuilds failed ranks, on a thread of its own, as often as the options allow."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from enfilade.parallel.group import RankGroup, describe
from enfilade.runtime.config import EngineConfig
from enfilade.runtime.driver.seqs import STRIKES, Capacity
from enfilade.runtime.driver.startup import start_ranks
from enfilade.runtime.errors import EnfiladeError, RankFailure

WINDOW = 600
"""The seconds for which a restart counts toward `max_restarts`."""
_log = logging.getLogger("enfilade")


class Recovery:
    """`on_end` gets None once the ranks serve again, or else the reason that they never will."""

    def __init__(
        self, config: EngineConfig, ranks: RankGroup, capacity: Capacity, on_end: Callable[[RankFailure | None], None]
    ) -> None:
        self._config, self._ranks, self._capacity, self._on_end = config, ranks, capacity, on_end
        self._recent: deque[float] = deque()
        self._excused = 0
        self.restarts = 0

    def begin(self, failure: RankFailure) -> None:
        """Raises `failure` if no restart is left."""
        self._count(failure)
        threading.Thread(target=self._rebuild, args=(failure,), name="enfilade-recovery", daemon=True).start()

    def excuse(self) -> None:
        """A request was found to be the cause. Its restarts are given back when some other request makes progress."""
        self._excused = STRIKES

    def progressed(self) -> None:
        while self._excused and self._recent:
            self._recent.pop()
            self._excused -= 1
        self._excused = 0

    def _may_restart(self) -> bool:
        while self._recent and self._recent[0] < time.monotonic() - WINDOW:
            self._recent.popleft()
        return len(self._recent) < self._config.options.max_restarts

    def _count(self, failure: RankFailure) -> None:
        if not self._may_restart():
            if not self._recent:
                raise failure
            raise _extended(failure, f"there have been {len(self._recent)} restarts in ten minutes (max_restarts)")
        self._recent.append(time.monotonic())
        self.restarts += 1
        _log.error("Rebuilding the ranks, because %s", failure)
        _log.debug("The rank's error", exc_info=failure.__cause__)

    def _rebuild(self, failure: RankFailure) -> None:
        began = time.monotonic()
        try:
            while again := self._attempt():
                self._count(failure := again)
        except RankFailure as final:
            self._on_end(final)
        except Exception as error:
            cause = str(error) if isinstance(error, EnfiladeError) else f"the driver {describe(error)}"
            self._on_end(_extended(failure, f"the ranks cannot be rebuilt: {cause}"))
        else:
            _log.warning("The ranks serve again, after %.1f s", time.monotonic() - began)
            self._on_end(None)

    def _attempt(self) -> RankFailure | None:
        try:
            self._ranks.restart(self._config.options.restart_timeout)
            start_ranks(self._config, self._ranks, self._capacity)
        except RankFailure as failure:
            if self._ranks.closed:
                raise
            return failure
        return None


def _extended(failure: RankFailure, more: str) -> RankFailure:
    extended = RankFailure(failure.rank, f"{failure.cause}; {more}")
    extended.__cause__ = failure.__cause__
    return extended
