"""Ranks as Ray actors. Ray places them and reports their deaths; commands go over the step channel."""

import atexit
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from enfilade.parallel.errors import RankFailure
from enfilade.parallel.executor.channel import DriverEnd
from enfilade.parallel.executor.group import Member, RankGroup, Vitals, WorkerSpec
from enfilade.parallel.executor.handles import WorkerHandle, WorkerHandles
from enfilade.parallel.executor.rank_actor import ALL_CONNECTED, HALT, HEARTBEAT_SECONDS, JoinInfo, Setup
from enfilade.parallel.executor.rank_logs import RankLog
from enfilade.parallel.executor.timeline import DRIVER
from enfilade.parallel.ray.local_ray import connect_ray
from enfilade.parallel.ray.placement import Node, shared_gpu_env
from enfilade.parallel.ray.pools import START_TIMEOUT

_GPU_TIMEOUT = 20
"""Seconds to wait for GPUs, since those of an engine that has just closed take a moment to come free."""
_STALE_HEARTBEAT = 4 * HEARTBEAT_SECONDS
_POLL = 0.05
_DEATH_NOTICE = 5
"""The seconds in which Ray reports a death on a busy machine, after a peer of the dead rank has raised."""
_LAST_WORDS = 0.5
"""The seconds after a peer's error in which a dead rank may still be heard. A later message shows that it lives."""
# Ray's processes may be older than the engine, so ranks are given these afresh.
_FORWARDED = ("NCCL_", "GLOO_", "HF_", "TRITON_", "TORCH_", "PYTORCH_")


class _Raised(NamedTuple):
    rank: int
    cause: str
    traceback: str


class RayRanks(RankGroup):
    """`size` actors in `stages`, with `ranks_per_gpu` on each GPU, or on the CPU if that is zero.

    With no `cluster` they are on the program's own Ray, or on a private one. Each start has new channels and keys, so
    a rank that was given up for lost can never be heard again.
    """

    def __init__(
        self,
        size: int,
        ranks_per_gpu: int,
        on_event: Callable[[int, str, Any], None],
        on_failure: Callable[[RankFailure], None],
        stages: int = 1,
        cluster: str | None = None,
    ) -> None:
        super().__init__(size, on_event, on_failure)
        self.max_silence: float = START_TIMEOUT
        """The seconds after which a rank with no heartbeat counts as stalled. Imports can starve it at first."""
        self._serving = False
        self._rebuilding = False
        self._ranks_per_gpu = ranks_per_gpu
        self._stages = stages
        self._cluster = cluster
        self._folder = tempfile.mkdtemp(prefix="enfilade-")
        self._logs = [RankLog(rank, self._folder) for rank in range(size)]
        self._silence = [0.0] * size
        self._finished = [0] * size
        self._vitals = [Vitals()] * size
        self._working = [True] * size
        self._workers: WorkerHandles | None = None
        self._handles: list[WorkerHandle] = []
        self._ended = False
        self._channels: list[DriverEnd] = []
        self._threads: list[threading.Thread] = []
        self._halted = threading.Event()
        self._changing = threading.RLock()
        self._sending = threading.Lock()

    def start(self, spec: WorkerSpec, room_timeout: float | None = None) -> None:
        self._spec = spec
        self._ray = connect_ray(self._cluster)
        atexit.register(self.close)  # After Ray's own hook, so that it runs before it.
        self._workers = WorkerHandles(
            self._ray, self._stages, self.size // self._stages, self._ranks_per_gpu, self._closed, self.timeline
        )
        self._workers.fill(max(room_timeout or 0, _GPU_TIMEOUT), recovering=room_timeout is not None)
        self._open(self._workers)

    def begin_serving(self, max_silence: float) -> None:
        self._serving, self._rebuilding, self.max_silence = True, False, max_silence

    def spare_pids(self) -> list[int]:
        return self._workers.spares.pids() if self._workers else []

    def restart(self, timeout: float) -> None:
        assert self.failure and self._workers
        self.timeline.enter(DRIVER, "halting the ranks")
        self._halt()
        self._workers.check_own_node()
        # A rank that fails again before it serves may have a broken GPU, or a node that only seems alive.
        avoid_node = not self._serving
        self._serving, self._rebuilding = False, True
        try:
            self._workers.refill(self.failure.rank, avoid_node, timeout)
        except RankFailure as failure:
            self.failure = failure
            raise
        self.max_silence = START_TIMEOUT
        self.timeline.enter(DRIVER, "opening channels")
        self._open(self._workers)

    def members(self) -> list[Member]:
        lost = self.failure.rank if self.failure else None
        members = []
        for rank, (handle, silence, vitals) in enumerate(zip(self._handles, self._silence, self._vitals, strict=False)):
            healthy = rank != lost and silence <= self.max_silence / 2
            gpu = handle.gpu.name if handle.gpu else None
            members.append(Member(handle.node.address, gpu, handle.process.pid, healthy, vitals))
        return members

    def slowest(self) -> int:
        return self._finished.index(min(self._finished))

    def hosts_working(self) -> bool:
        return any(self._working) or max(self._silence) > _STALE_HEARTBEAT

    def close(self) -> None:
        self._closed.set()  # Set before taking the lock: a start in progress keeps taking it until it sees this.
        with self._changing:
            if self._ended:
                return
            self._ended = True
            atexit.unregister(self.close)
            self._halt(tell=False)
            if self._workers:
                self._workers.close()
            for channel in self._channels:
                channel.close()
            for log in self._logs:
                log.relay()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _broadcast(self, command: tuple[str, Any, bool]) -> None:
        with self._sending:
            self._channels[0].send((next(self._numbers), command))

    def _open(self, workers: WorkerHandles) -> None:
        with self._changing:
            if self._closed.is_set():
                raise RankFailure(0, "was shut down")
            for channel in self._channels:
                channel.close()
            self._channels = [DriverEnd(workers.here.address if workers.multi_node else "127.0.0.1") for _ in range(2)]
            self._handles = [workers.handles[rank] for rank in range(self.size)]
            self._numbers = count()
            self._silence = [0.0] * self.size
            self._finished = [0] * self.size
            self._begin_again()
            self._halted.clear()
            runs = [
                handle.actor.serve.remote(self._join_info(rank, workers)) for rank, handle in enumerate(self._handles)
            ]
            self._spawn(self._watch, runs)
        for channel in self._channels:
            joined = 0
            while joined < self.size:
                with self._changing:
                    if self.failure or self._closed.is_set():
                        raise self.failure or RankFailure(0, "was shut down")
                    joined += channel.accept(0.1)
        with self._changing:
            if not self._closed.is_set():
                for channel in self._channels:
                    self._spawn(self._listen, channel)
            self._channels[1].send((ALL_CONNECTED, b""))

    def _spawn(self, target: Callable[[Any], None], argument: Any) -> None:
        self._threads.append(threading.Thread(target=target, args=(argument,), name="enfilade-ranks", daemon=True))
        self._threads[-1].start()

    def _halt(self, tell: bool = True) -> None:
        with self._changing:
            if tell:
                for channel in self._channels:
                    channel.send(HALT)
            self._halted.set()
            while self._threads:
                self._threads.pop().join()

    def _setup(self, node: Node) -> Setup:
        assert self._workers
        env = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        on_driver_node = node.id == self._workers.here.id
        if on_driver_node:
            if "HOME" in os.environ:  # Ray's processes have a private one.
                env["HOME"] = os.environ["HOME"]
        else:
            env = {name: value for name, value in env.items() if not name.endswith("_SOCKET_IFNAME")}
        address = node.address if self._workers.multi_node else "127.0.0.1"
        return Setup(self._spec, address, on_driver_node, env, sys.path)

    def _join_info(self, rank: int, workers: WorkerHandles) -> JoinInfo:
        handle = self._handles[rank]
        setup = self._setup(handle.node)
        if self._ranks_per_gpu > 1:
            setup.env.update(shared_gpu_env(rank))
        steps, control = (channel.ticket for channel in self._channels)
        log = self._logs[rank].path if setup.on_driver_node else None
        predecessors = [ended.process for ended in workers.ended if ended.node.id == handle.node.id]
        return JoinInfo(setup, rank, handle.gpu, steps, control, log, predecessors)

    def _listen(self, channel: DriverEnd) -> None:
        while not self._halted.is_set():
            if message := channel.receive(_POLL):
                rank, kind, data = message
                self._silence[rank] = 0
                if kind == "beat":
                    self._finished[rank], self._working[rank], measured = data
                    self._vitals[rank] = Vitals(*measured)
                elif kind == "store":
                    channel.send(data)
                elif kind == "printed":
                    self._logs[rank].show(data)
                else:
                    self._deliver(rank, kind, data)

    def _watch(self, runs: list[Any]) -> None:
        """Fail the group when a rank dies, falls silent or raises.

        A dead rank's peers raise too, and may be heard first. So an error is held back until it is clearly the cause.
        """
        running = {run: rank for rank, run in enumerate(runs)}
        errors: list[_Raised] = []
        held_for = 0.0
        while not self.failure and not self._halted.wait(HEARTBEAT_SECONDS):
            for log in self._logs:
                log.relay()
            if not self._ray.is_initialized():
                self.fail(RankFailure(0, "died: Ray was shut down"))
                break
            errors += self._collect_ended(running)
            self._count_silence()
            if errors:
                held_for += HEARTBEAT_SECONDS
                all_live = all(self._silence[rank] < held_for - _LAST_WORDS for rank in running.values())
                if all_live or held_for > _DEATH_NOTICE:
                    self._fail(errors[0].rank, errors[0].cause, RuntimeError(errors[0].traceback))
            elif self._workers and self._spec.warm_up and not (self._rebuilding or self.failure):
                # Not during a rebuild, which spares would slow down.
                self._workers.spares.keep((handle.node for handle in self._handles), self._setup)
        for log in self._logs:
            log.relay()

    def _collect_ended(self, running: dict[Any, int]) -> list[_Raised]:
        """Take the ranks that have ended out of `running`, and return their errors. A dead one fails the group."""
        ended, _ = self._ray.wait(list(running), num_returns=len(running), timeout=0)
        if self._halted.is_set():
            return []
        errors = []
        for run in ended:
            rank = running.pop(run)
            try:
                if report := self._ray.get(run):
                    errors.append(_Raised(rank, *report))
            except self._ray.exceptions.RayError as error:
                self._fail(rank, "died: its process ended", error)
        return errors

    def _count_silence(self) -> None:
        """It is counted in ticks, not by the clock, so that a driver that was suspended blames nobody."""
        for rank in range(self.size):
            self._silence[rank] += HEARTBEAT_SECONDS
        if (longest := max(self._silence)) > self.max_silence:
            self._fail(self._silence.index(longest), f"is not responding: no heartbeat for {self.max_silence:g} s")

    def _fail(self, rank: int, cause: str, error: Exception | None = None) -> None:
        handle = self._handles[rank]
        if self._workers and handle.node.id != self._workers.here.id:
            cause += f" (on {handle.node.address}, where it prints to {handle.process.log})"
        failure = RankFailure(rank, cause)
        failure.__cause__ = error
        self.fail(failure)
