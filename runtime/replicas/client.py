"""What a server needs of the engines behind it, however many there are and wherever they run."""

from collections.abc import Sequence
from typing import Protocol

from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.driver.answers import Sink
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.seqs import Capacity
from enfilade.runtime.driver.watching import ReplicaStatus, Stats, Watcher
from enfilade.runtime.errors import EnfiladeError


class EngineClient(Protocol):
    """`Replicas` is one, and so is an `Engine` in the caller's process. `Intake` documents the methods.

    Every method is safe on any thread.
    """

    config: EngineConfig
    capacity: Capacity
    """That of one replica."""
    tokenizer: Tokenizer | None
    watchers: list[Watcher]
    failure: EnfiladeError | None
    """Why no replica serves, once none can come back."""

    @property
    def trouble(self) -> EnfiladeError | None:
        """Why no replica can run a step now. Unless it is `failure`, requests wait."""

    def submit(self, requests: Sequence[Request], sink: Sink, *, bounded: bool = True) -> list[list[int]]: ...

    def abort(self, request_id: str, sink: Sink | None = None, *, caller: str = "") -> None: ...

    def reset_prefix_cache(self, caller: str = "") -> None: ...

    def stats(self) -> Stats:
        """Of all replicas together. It does not wait for any."""

    def replica_status(self) -> list[ReplicaStatus]:
        """It does not wait for any replica."""

    def close(self) -> None: ...

    def close_soon(self) -> None: ...


def max_running(engine: EngineClient) -> int:
    """The requests that may run at once, on all replicas."""
    return engine.config.options.data_parallel_size * engine.capacity.max_num_seqs
