"""Ranks as Ray actors. Ray places them and reports their deaths; commands go over the step channel."""

import atexit
import logging
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable
from itertools import count
from typing import Any

from enfilade.parallel.errors import RankFailure
from enfilade.parallel.executor.channel import DriverEnd
from enfilade.parallel.executor.group import Member, RankGroup, Vitals, WorkerSpec
from enfilade.parallel.executor.handles import START_TIMEOUT, WorkerHandle, WorkerHandles
from enfilade.parallel.executor.rank_actor import ALL_HERE, BEAT, HALT, Invitation
from enfilade.parallel.executor.rank_logs import RankLog
from enfilade.parallel.ray.local_ray import connect_ray
from enfilade.parallel.ray.placement import shared_card_env

_GPU_TIMEOUT = 20
"""The slots of an engine that has just closed take a moment to come free."""
# Ray's processes may be older than the engine, so ranks are given these afresh.
_FORWARDED = ("NCCL_", "GLOO_", "HF_", "TRITON_", "TORCH_", "PYTORCH_")
_log = logging.getLogger("enfilade")


class RayRanks(RankGroup):
    """`size` actors in `stages`, with `ranks_per_gpu` on each card, or on the CPU if that is zero.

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
        self._ranks_per_gpu, self._stages, self._cluster = ranks_per_gpu, stages, cluster
        self._folder = tempfile.mkdtemp(prefix="enfilade-")
        self._logs = [RankLog(rank, self._folder) for rank in range(size)]
        self._silence, self._finished, self._vitals = [0.0] * size, [0] * size, [Vitals()] * size
        self._seating: WorkerHandles | None = None
        self._seats: list[WorkerHandle] = []
        self._ended = False
        self._channels: list[DriverEnd] = []
        self._threads: list[threading.Thread] = []
        self._halted, self._changing, self._sending = threading.Event(), threading.RLock(), threading.Lock()

    def start(self, spec: WorkerSpec) -> None:
        self._spec, self._ray = spec, connect_ray(self._cluster)
        atexit.register(self.close)  # After Ray's own hook, so that it runs before it.
        self._seating = WorkerHandles(
            self._ray, self._stages, self.size // self._stages, self._ranks_per_gpu, self._closed
        )
        self._seating.fill(_GPU_TIMEOUT, may_grow=False)
        self._open(self._seating)

    def begin_serving(self, max_silence: float) -> None:
        self._serving, self.max_silence = True, max_silence

    def restart(self, patience: float) -> None:
        assert self.failure and self._seating
        self._halt()
        self._seating.check_own_node()
        # A rank that fails again before it serves may have a broken card, or a node that only seems alive.
        self._seating.clear(self.failure.rank, shun=not self._serving)
        _log.info("%d of the %d ranks keep their weights", len(self._seating.seats), self.size)
        self._serving, self.max_silence = False, START_TIMEOUT
        try:
            self._seating.fill(patience, may_grow=True)
        except RankFailure as failure:
            self.failure = failure
            raise
        self._open(self._seating)

    def members(self) -> list[Member]:
        lost = self.failure and self.failure.rank
        return [
            Member(seat.node.address, seat.card, seat.pid, rank != lost and quiet <= self.max_silence / 2, vitals)
            for rank, (seat, quiet, vitals) in enumerate(zip(self._seats, self._silence, self._vitals, strict=False))
        ]

    def slowest(self) -> int:
        return self._finished.index(min(self._finished))

    def close(self) -> None:
        self._closed.set()  # Before the lock, which a start holds on and off until it sees this.
        with self._changing:
            if self._ended:
                return
            self._ended = True
            atexit.unregister(self.close)
            self._halt(tell=False)
            if self._seating:
                self._seating.close()
            for channel in self._channels:
                channel.close()
            for log in self._logs:
                log.relay()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _broadcast(self, command: tuple[str, Any, bool]) -> None:
        with self._sending:
            self._channels[0].send((next(self._numbers), command))

    def _open(self, seating: WorkerHandles) -> None:
        with self._changing:
            if self._closed.is_set():
                raise RankFailure(0, "was shut down")
            for channel in self._channels:
                channel.close()
            self._channels = [DriverEnd(seating.here.address if seating.spread else "127.0.0.1") for _ in range(2)]
            self._seats, self._numbers = [seating.seats[rank] for rank in range(self.size)], count()
            self._silence, self._finished = [0.0] * self.size, [0] * self.size
            self._begin_again()
            self._halted.clear()
            runs = [seat.actor.serve.remote(self._invite(rank, seating)) for rank, seat in enumerate(self._seats)]
            self._spawn(self._watch, runs)
        for channel in self._channels:
            joined = 0
            while joined < self.size:
                with self._changing:
                    if self.failure or self._closed.is_set():
                        raise self.failure or RankFailure(0, "was shut down")
                    joined += channel.accept(0.1)
        with self._changing:
            for channel in self._channels if not self._closed.is_set() else ():
                self._spawn(self._listen, channel)
            self._channels[1].send((ALL_HERE, b""))

    def _spawn(self, target: Callable[[Any], None], argument: Any) -> None:
        self._threads.append(threading.Thread(target=target, args=(argument,), name="enfilade-ranks", daemon=True))
        self._threads[-1].start()

    def _halt(self, tell: bool = True) -> None:
        with self._changing:
            for channel in self._channels if tell else ():
                channel.send(HALT)
            self._halted.set()
            while self._threads:
                self._threads.pop().join()

    def _invite(self, rank: int, seating: WorkerHandles) -> Invitation:
        node = self._seats[rank].node
        env = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        if beside := node.id == seating.here.id:
            env |= {"HOME": os.environ["HOME"]} if "HOME" in os.environ else {}  # Ray's processes have a private one.
        else:
            env = {name: value for name, value in env.items() if not name.endswith("_SOCKET_IFNAME")}
        if self._ranks_per_gpu > 1:
            env |= shared_card_env(rank)
        steps, control = (channel.ticket for channel in self._channels)
        address, log = node.address if seating.spread else "127.0.0.1", self._logs[rank].path if beside else None
        return Invitation(self._spec, rank, steps, control, address, log, env, sys.path)

    def _listen(self, channel: DriverEnd) -> None:
        while not self._halted.is_set():
            if message := channel.receive(BEAT):
                rank, kind, data = message
                self._silence[rank] = 0
                if kind == "beat":
                    self._finished[rank], self._vitals[rank] = data[0], Vitals(*data[1])
                elif kind == "store":
                    channel.send(data)
                elif kind == "printed":
                    self._logs[rank].show(data)
                else:
                    self._deliver(rank, kind, data)

    def _watch(self, runs: list[Any]) -> None:
        while not self.failure and not self._halted.wait(BEAT):
            for log in self._logs:
                log.relay()
            if not self._ray.is_initialized():
                self.fail(RankFailure(0, "died: Ray was shut down"))
            elif self._ray.wait(runs, timeout=0)[0] and not self._halted.is_set():
                self._blame(runs)
            # Silence is counted in ticks, not by the clock, so that a driver that was suspended blames nobody.
            for rank in range(self.size):
                self._silence[rank] += BEAT
            if (longest := max(self._silence)) > self.max_silence:
                self._fail(self._silence.index(longest), f"is not responding: no heartbeat for {self.max_silence:g} s")
        for log in self._logs:
            log.relay()

    def _blame(self, runs: list[Any]) -> None:
        """A death makes the dead rank's peers raise, and they may be heard first. So wait a moment for a death."""
        raised: dict[int, Any] = {}
        pending = list(runs)
        while pending and (ended := self._ray.wait(pending, timeout=1)[0]):
            pending.remove(ended[0])
            try:
                raised[runs.index(ended[0])] = self._ray.get(ended[0])
            except self._ray.exceptions.RayError as error:
                return self._fail(runs.index(ended[0]), "died: its process ended", error)
        for rank, report in raised.items():
            if report:
                self._fail(rank, report[0], RuntimeError(report[1]))

    def _fail(self, rank: int, cause: str, error: Exception | None = None) -> None:
        seat = self._seats[rank]
        if self._seating and seat.node.id != self._seating.here.id:
            cause += f" (on {seat.node.address}, where it prints to {seat.log})"
        failure = RankFailure(rank, cause)
        failure.__cause__ = error
        self.fail(failure)
