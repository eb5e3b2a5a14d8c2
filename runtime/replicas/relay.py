"""Shows the engines' logs and loading bars as the server's own."""

import logging
from contextlib import ExitStack
from typing import Any

from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.driver.loading_bar import LoadingBar

_log = logging.getLogger("enfilade")


class Relay:
    """With several replicas, each line and each bar names its own."""

    def __init__(self, options: EngineOptions) -> None:
        self._count = options.data_parallel_size
        self._bar = LoadingBar(options.show_progress)
        self._shown = ExitStack()
        self._is_shown = False
        self._loaded: set[int] = set()
        self._held: list[logging.LogRecord] = []
        """The lines of replicas that have loaded, which would break up the bars of those that have not."""

    def log(self, replica: int, level: int, text: str, traceback: str | None = None) -> None:
        if not _log.isEnabledFor(level):
            return
        record = _log.makeRecord(
            _log.name, level, __file__, 0, f"Replica {replica}: {text}" if self._count > 1 else text, (), None
        )
        record.exc_text = traceback
        if self._is_shown and replica in self._loaded:
            self._held.append(record)
        else:
            _log.handle(record)

    def loading(self, replica: int, begins: bool) -> None:
        if not begins:
            self._loaded.add(replica)
        elif not self._is_shown:
            self._is_shown = True
            self._shown.enter_context(self._bar)
        if len(self._loaded) == self._count:
            self.close()

    def progress(self, replica: int, rank: int, kind: str, data: Any) -> None:
        self._bar.on_event(f"{rank} of replica {replica}" if self._count > 1 else rank, kind, data)

    def close(self) -> None:
        self._shown.close()
        self._is_shown = False
        for record in self._held:
            _log.handle(record)
        self._held.clear()
