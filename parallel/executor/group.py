"""A group of ranks as the driver sees it, and the group of one that lives in the driver's own process.

Each rank holds one worker, and runs the driver's commands on it in order. Arguments, replies and events are plain data.
"""

import os
import pkgutil
import queue
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from enfilade.parallel.errors import EnfiladeError, RankFailure, first_line
from enfilade.parallel.executor.stalls import PROGRESS, TICK, StallClock
from enfilade.parallel.executor.timeline import Timeline

Emit = Callable[[str, Any], None]
"""How a worker tells the driver of an event: its kind, and its data."""
RANK_THREAD = "enfilade-rank"
_END_TIMEOUT = 10


class WorkerSpec(NamedTuple):
    """Each rank builds `import_path(config, rank, rendezvous, emit)`, with its GPU as the thread's current device.

    When its group fails, a worker gets `interrupt()` on another thread, then `release()`. If that returns True, it gets
    `rejoin(rendezvous, emit)` in place of being built again, on a new thread that then runs its commands.
    """

    import_path: str
    config: Any
    warm_up: str | None = None
    """The function that a spare process calls with `config`, as module:name. Without one there are no spares."""

    def build(self, rank: int, rendezvous: Any, emit: Emit) -> Any:
        return pkgutil.resolve_name(self.import_path)(self.config, rank, rendezvous, emit)


class Vitals(NamedTuple):
    memory_bytes: int = 0
    timed_steps: int = 0
    step_seconds: float = 0.0
    sent_bytes: int = 0


class Member(NamedTuple):
    node: str
    gpu: int | str | None
    pid: int
    healthy: bool
    vitals: Vitals


def vitals(worker: Any) -> Vitals:
    """A worker's vitals, from any thread. They are zeros if the worker is not built yet, or is closed."""
    try:
        return Vitals(*worker.vitals())
    except AttributeError:
        return Vitals()


def run_command(worker: Any, command: tuple[str, Any, bool], emit: Emit) -> None:
    method, arguments, wants_reply = command
    reply = getattr(worker, method)(*arguments)
    if wants_reply:
        emit("reply", reply)


def describe(error: BaseException) -> str:
    """An exception in one line."""
    return f"raised {type(error).__name__}: {first_line(error)}"


class RankGroup(ABC):
    """`on_event(rank, kind, data)` and `on_failure` are called from the group's own threads."""

    def __init__(
        self, size: int, on_event: Callable[[int, str, Any], None], on_failure: Callable[[RankFailure], None]
    ) -> None:
        self.size = size
        self.failure: RankFailure | None = None
        self.timeline = Timeline()
        """Of the latest rebuild."""
        self._on_event, self._on_failure = on_event, on_failure
        self._replies: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._stall_clock = StallClock()
        self._calling = threading.Lock()
        self._failing = threading.Lock()
        self._closed = threading.Event()

    @abstractmethod
    def start(self, spec: WorkerSpec, room_timeout: float | None = None) -> None:
        """Start the ranks. They build their workers before they run the first command.

        Ranks that replace lost ones get `room_timeout`, and wait that long for free GPUs or nodes.
        """

    @abstractmethod
    def restart(self, timeout: float) -> None:
        """After a failure, start again. It waits up to `timeout` seconds for free GPUs or nodes."""

    @abstractmethod
    def members(self) -> list[Member]: ...

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    @abstractmethod
    def close(self) -> None:
        """End the ranks, whatever state they are in."""

    @abstractmethod
    def _broadcast(self, command: tuple[str, Any, bool]) -> None: ...

    def cast(self, method: str, *arguments: Any) -> None:
        """Run a worker method on every rank, without waiting."""
        self._broadcast((method, arguments, False))

    def call(self, method: str, *arguments: Any, timeout: float = float("inf")) -> list[Any]:
        """Run a worker method on every rank, and return the replies in rank order.

        The group fails once no rank has replied or reported `PROGRESS` for `timeout` seconds.
        """
        with self._calling:
            clock = self._stall_clock
            clock.idle_seconds = 0.0
            self._broadcast((method, arguments, True))
            replies: dict[int, Any] = {}
            while missing := [rank for rank in range(self.size) if rank not in replies]:
                if clock.idle_seconds > timeout:
                    self.fail(clock.failure(method, missing, timeout))
                if self.failure or self._closed.is_set():
                    raise self.failure or RankFailure(missing[0], "was shut down")
                try:
                    rank, reply = self._replies.get(timeout=TICK)
                except queue.Empty:
                    clock.tick()
                    continue
                replies[rank] = reply
                clock.note_reply(rank)
            return [replies[rank] for rank in range(self.size)]

    def slowest(self) -> int:
        """The rank that has finished the fewest commands."""
        return 0

    def hosts_working(self) -> bool:
        """False only if every rank's process is known to be waiting."""
        return True

    def fail(self, failure: RankFailure) -> None:
        """Mark the group as broken. The first cause is the one reported."""
        with self._failing:
            if self.failure or self._closed.is_set():
                return
            self.failure = failure
        self._on_failure(failure)

    def _begin_again(self) -> None:
        self.failure = None
        self._replies = queue.SimpleQueue()
        self._stall_clock = StallClock()

    def _deliver(self, rank: int, kind: str, data: Any) -> None:
        if self.failure:  # Ranks whose collectives were aborted compute garbage.
            return
        if kind == "reply":
            self.timeline.enter(rank, None)
            self._replies.put((rank, data))
        elif kind == PROGRESS:
            self.timeline.enter(rank, data)
            self._stall_clock.note_progress(rank, data)
        else:
            self._on_event(rank, kind, data)


class LocalRank(RankGroup):
    """One rank on a thread of this process: no Ray and no sockets."""

    def __init__(self, on_event: Callable[[int, str, Any], None], on_failure: Callable[[RankFailure], None]) -> None:
        super().__init__(1, on_event, on_failure)
        self._commands: queue.SimpleQueue[tuple[str, Any, bool] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._worker: Any = None

    def start(self, spec: WorkerSpec, room_timeout: float | None = None) -> None:
        self._spec = spec
        thread = threading.Thread(target=self._serve, args=(spec,), name=RANK_THREAD, daemon=True)
        thread.start()
        self._thread = thread  # Only now, since `close` may join it at any time.

    def restart(self, timeout: float) -> None:
        assert self._thread is not None
        self._commands.put(None)
        self._thread.join(_END_TIMEOUT)
        if self._thread.is_alive():
            raise EnfiladeError("a rank in the driver's own process cannot be ended")
        self._commands = queue.SimpleQueue()
        self._begin_again()
        self.start(self._spec)

    def members(self) -> list[Member]:
        on_gpu = getattr(getattr(self._worker, "device", None), "type", None) == "cuda"
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0] if on_gpu else None
        return [Member("127.0.0.1", gpu, os.getpid(), not self.failure, vitals(self._worker))]

    def close(self) -> None:
        self._closed.set()
        self._commands.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(1 if self.failure else 60)

    def _broadcast(self, command: tuple[str, Any, bool]) -> None:
        self._commands.put(command)

    def _emit(self, kind: str, data: Any) -> None:
        if self._closed.is_set() and threading.current_thread() is self._thread:
            raise InterruptedError("the group is closed")  # Cuts a long load short.
        self._deliver(0, kind, data)

    def _serve(self, spec: WorkerSpec) -> None:
        worker = None
        try:
            self._worker = worker = spec.build(0, "", self._emit)
            while not self._closed.is_set() and (command := self._commands.get()) and not self._closed.is_set():
                run_command(worker, command, self._emit)
        except Exception as error:
            failure = RankFailure(0, describe(error))
            failure.__cause__ = error
            traceback.clear_frames(error.__traceback__)  # They would keep the worker's memory.
            self.fail(failure)
        finally:
            if worker is not None:
                worker.close()
