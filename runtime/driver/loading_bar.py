"""Shows how far each rank has come in downloading and loading its weights."""

import logging
import threading
import time
from typing import Any, Protocol

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

_LOG_SECONDS = 30
_log = logging.getLogger("enfilade")


class Bar(Protocol):
    """It is entered while the ranks load, and hears their events on any thread."""

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...

    def on_event(self, rank: int, kind: str, data: Any) -> None: ...


class LoadingBar:
    """Bars on standard error. With no terminal they are printed only when full, so a long wait is logged meanwhile."""

    def __init__(self, shown: bool) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TimeElapsedColumn()
        self.progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, disable=not shown)
        self._logs = shown and not self.progress.console.is_terminal
        self._logged = time.monotonic()
        self._tasks: dict[str, TaskID] = {}
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        if not self.progress.disable:
            self.progress.start()

    def __exit__(self, *_: object) -> None:
        if not self.progress.disable:
            self.progress.stop()

    def on_event(self, rank: int | str, kind: str, data: Any) -> None:
        with self._lock:
            if kind == "downloaded":
                done, total = data
                self.progress.update(self._task(f"Downloading for rank {rank}"), completed=done, total=total)
            elif kind == "to load":
                self.progress.reset(self._task(f"Loading rank {rank}"), total=data)
                self._logged = time.monotonic()
            else:
                self.progress.advance(self._task(f"Loading rank {rank}"), data)
            if self._logs and time.monotonic() - self._logged >= _LOG_SECONDS:
                self._log_unfinished()

    def _task(self, description: str) -> TaskID:
        if description not in self._tasks:
            self._tasks[description] = self.progress.add_task(description)
        return self._tasks[description]

    def _log_unfinished(self) -> None:
        self._logged = time.monotonic()
        for task in self.progress.tasks:
            if task.total and task.completed < task.total:
                _log.info("%s: %.1f of %.1f GB", task.description, task.completed / 1e9, task.total / 1e9)
