"""Starts the engines that the options ask for. Its imports wait, so that they overlap those of the engines."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.replicas.process import EngineProcess

if TYPE_CHECKING:
    from enfilade.runtime.config.engine import EngineConfig
    from enfilade.runtime.replicas.client import EngineClient
    from enfilade.runtime.replicas.identity import Identity
    from enfilade.runtime.replicas.replicas import Replicas


class EarlyStart(AbstractContextManager["EarlyStart"]):
    """The engines' processes, for a caller that has slow work of its own to do before it can `start` them."""

    def __init__(self, options: EngineOptions) -> None:
        self._processes: list[EngineProcess] = []
        try:
            for _ in range(options.data_parallel_size):
                self._processes.append(EngineProcess(options))
        except BaseException:
            self.__exit__()
            raise

    def start(self, settings: "EngineOptions | EngineConfig | Identity") -> "Replicas":
        """Returns once they serve. From then on the processes end with the client's `close`."""
        from enfilade.runtime.replicas.identity import Identity
        from enfilade.runtime.replicas.replicas import Replicas

        replicas = Replicas(settings if isinstance(settings, Identity) else Identity.of(settings), self._processes)
        self._processes = []
        return replicas

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill(wait=1.0)


def start_engines(options: EngineOptions) -> "Replicas":
    """Returns once they serve."""
    with EarlyStart(options) as early:
        return early.start(options)


def start_engines_here(options: EngineOptions) -> "EngineClient":
    """For a caller that serves no connections: with one replica, its engine is a thread of this process."""
    if options.data_parallel_size > 1:
        return start_engines(options)

    from enfilade.runtime.driver.engine import Engine

    return Engine(options)
