"""Rebuilds failed ranks, on a thread of its own, as often as the options allow."""

import logging
import threading
import time
from collections.abc import Callable, Iterable

from enfilade.parallel.executor.group import RankGroup, describe
from enfilade.parallel.executor.timeline import DRIVER
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import EnfiladeError, RankFailure

WINDOW = 600
"""The seconds for which a restart counts toward `max_restarts`."""
_log = logging.getLogger("enfilade")


class Recovery:
    """`bring_back` readies restarted ranks. `on_end` gets None once they serve, or else why they never will."""

    def __init__(
        self,
        config: EngineConfig,
        ranks: RankGroup,
        bring_back: Callable[[], None],
        on_end: Callable[[RankFailure | None], None],
    ) -> None:
        self._config = config
        self._ranks = ranks
        self._bring_back = bring_back
        self._on_end = on_end
        self._counted: dict[int, float] = {}
        """When each restart that counts began, by its number."""
        self._lock = threading.Lock()
        self.restarts = 0

    def begin(self, failure: RankFailure) -> None:
        """Start to rebuild the ranks. Raises `failure` if no restart is left."""
        self._count(failure)
        threading.Thread(target=self._rebuild, args=(failure,), name="enfilade-recovery", daemon=True).start()

    def excuse(self, numbers: Iterable[int]) -> None:
        """Restarts that one request may have caused do not count, so that no request can end the service."""
        with self._lock:
            for number in numbers:
                self._counted.pop(number, None)

    def _count(self, failure: RankFailure) -> None:
        with self._lock:
            now = time.monotonic()
            self._counted = {number: began for number, began in self._counted.items() if began > now - WINDOW}
            recent = len(self._counted)
            if recent >= self._config.options.max_restarts:
                more = f"there have been {recent} restarts in ten minutes (max_restarts)"
                raise _extended(failure, more) if recent else failure
            self.restarts += 1
            self._counted[self.restarts] = now
        _log.error("Rebuilding the ranks, because %s", failure)
        _log.debug("The rank's error", exc_info=failure.__cause__)

    def _rebuild(self, failure: RankFailure) -> None:
        timeline = self._ranks.timeline
        timeline.begin_again()
        try:
            while again := self._attempt():
                failure = again
                self._count(failure)
        except RankFailure as final:
            self._on_end(final)
        except Exception as error:
            cause = str(error) if isinstance(error, EnfiladeError) else f"the driver {describe(error)}"
            self._on_end(_extended(failure, f"the ranks cannot be rebuilt: {cause}"))
        else:
            timeline.enter(DRIVER, None)
            phases = "; ".join(f"{phase} {seconds:.1f}" for phase, seconds in timeline.seconds(DRIVER).items())
            _log.warning("The ranks serve again, after %.1f s (%s)", time.monotonic() - timeline.began, phases)
            self._on_end(None)

    def _attempt(self) -> RankFailure | None:
        try:
            self._ranks.restart(self._config.options.restart_timeout)
            self._bring_back()
        except RankFailure as failure:
            if self._ranks.closed:
                raise
            return failure
        return None


def _extended(failure: RankFailure, more: str) -> RankFailure:
    extended = RankFailure(failure.rank, f"{failure.cause}; {more}")
    extended.__cause__ = failure.__cause__
    return extended
