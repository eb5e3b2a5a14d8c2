"""Where the time of a rebuild goes, on the driver and on each rank."""

import threading
import time

DRIVER = -1


class Timeline:
    """The seconds that each rank, and the `DRIVER`, has spent in each phase. Any thread may use it."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self._seconds: dict[int, dict[str, float]] = {}
        self._current: dict[int, tuple[str, float]] = {}
        self._lock = threading.Lock()

    def enter(self, who: int, phase: str | None) -> None:
        """End the current phase, and begin the next if there is one."""
        now = time.monotonic()
        if ended := self._current.pop(who, None):
            self.add(who, ended[0], now - ended[1])
        if phase:
            self._current[who] = phase, now

    def add(self, who: int, phase: str, seconds: float) -> None:
        with self._lock:
            phases = self._seconds.setdefault(who, {})
            phases[phase] = phases.get(phase, 0.0) + seconds

    def seconds(self, who: int) -> dict[str, float]:
        """Of the phases that have ended, in the order in which they first came."""
        with self._lock:
            return dict(self._seconds.get(who, {}))

    def begin_again(self) -> None:
        with self._lock:
            self.began = time.monotonic()
            self._seconds.clear()
            self._current.clear()
