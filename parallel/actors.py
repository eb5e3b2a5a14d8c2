"""Ranks as Ray actors. Ray places them and reports their deaths; commands go over the step channel."""

import atexit
import math
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from enfilade.parallel.channel import DriverEnd, RankEnd, Ticket
from enfilade.parallel.errors import ConfigError, RankFailure
from enfilade.parallel.group import RankGroup, WorkerSpec, describe, run_command
from enfilade.parallel.local_ray import connect_ray
from enfilade.parallel.rank_logs import RankLog, print_to

_BEAT = 0.25
_START_TIMEOUT = 300
_GPU_TIMEOUT = 20
# Ray's processes have a private HOME, and may be older than the engine, so ranks are given these afresh.
_FORWARDED = ("HOME", "NCCL_", "GLOO_", "HF_", "TRITON_", "TORCH_", "PYTORCH_")


class RankActor:
    """The process of one rank."""

    def serve(
        self,
        spec: WorkerSpec,
        rank: int,
        ticket: Ticket,
        rendezvous: str,
        log: Path,
        env: dict[str, str],
        path: list[str],
    ) -> None:
        print_to(log)
        os.environ.update(env)
        sys.path += [entry for entry in path if entry not in sys.path]
        channel, finished = RankEnd(ticket), 0

        def emit(kind: str, data: Any) -> None:
            channel.send((rank, kind, data))

        def beat() -> None:
            while True:
                emit("beat", finished)
                time.sleep(_BEAT)

        threading.Thread(target=beat, daemon=True).start()
        worker = spec.build(rank, rendezvous, emit)
        while True:
            run_command(worker, channel.receive(), emit)
            finished += 1


class RayRanks(RankGroup):
    """`size` actors on this machine, with `ranks_per_gpu` on each card, or on the CPU if that is zero."""

    def __init__(
        self,
        size: int,
        ranks_per_gpu: int,
        on_event: Callable[[int, str, Any], None],
        on_failure: Callable[[RankFailure], None],
    ) -> None:
        super().__init__(size, on_event, on_failure)
        self.max_silence: float = _START_TIMEOUT
        """The seconds after which a rank with no heartbeat counts as stalled. Imports can starve it at first."""
        self._ranks_per_gpu = ranks_per_gpu
        self._channel = DriverEnd()
        self._folder = tempfile.mkdtemp(prefix="enfilade-")
        self._silence, self._finished = [0.0] * size, [0] * size
        self._logs = [RankLog(rank, self._folder) for rank in range(size)]
        self._ray: Any = None
        self._actors: list[Any] = []
        self._threads: list[threading.Thread] = []
        self._closing = threading.Lock()

    def start(self, spec: WorkerSpec) -> None:
        self._ray = ray = connect_ray()
        atexit.register(self.close)  # After Ray's own hook, so that it runs before it.
        here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        )
        gpus = math.floor(1000 / self._ranks_per_gpu) / 1000 if self._ranks_per_gpu else 0
        self._await_gpus(gpus * self.size)
        actor_class = ray.remote(num_cpus=0, num_gpus=gpus, scheduling_strategy=here)(RankActor)
        rendezvous = os.path.join(self._folder, "rendezvous")
        self._actors = [actor_class.remote() for _ in range(self.size)]
        runs = [
            actor.serve.remote(
                spec, rank, self._channel.ticket, rendezvous, self._logs[rank].path, self._environment(rank), sys.path
            )
            for rank, actor in enumerate(self._actors)
        ]
        for target, arguments in ((self._listen, ()), (self._watch, (runs,))):
            thread = threading.Thread(target=target, args=arguments, name="enfilade-ranks", daemon=True)
            thread.start()
            self._threads.append(thread)
        joined = 0
        while joined < self.size:
            if self.failure:
                raise self.failure
            joined += self._channel.accept(0.1)

    def slowest(self) -> int:
        return self._finished.index(min(self._finished))

    def close(self) -> None:
        with self._closing:
            if self._closed.is_set():
                return
            self._closed.set()
            atexit.unregister(self.close)
            for thread in self._threads:
                thread.join()
            if self._actors and self._ray.is_initialized():
                for actor in self._actors:
                    self._ray.kill(actor)
            self._channel.close()
            for log in self._logs:
                log.relay()
            shutil.rmtree(self._folder, ignore_errors=True)

    def _broadcast(self, command: tuple[str, Any, bool]) -> None:
        self._channel.send(command)

    def _await_gpus(self, wanted: float) -> None:
        """The cards of an engine that has just closed take a moment to come free."""
        deadline = time.monotonic() + _GPU_TIMEOUT
        while wanted and (free := self._ray.available_resources().get("GPU", 0)) < wanted - 1e-6:
            if time.monotonic() > deadline:
                raise ConfigError(f"the ranks need {wanted:g} GPUs, and Ray has {free:g} free")
            time.sleep(0.1)

    def _environment(self, rank: int) -> dict[str, str]:
        env = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        env |= {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        if self._ranks_per_gpu > 1:
            # NCCL refuses two ranks on one card unless it takes them for two machines.
            env |= {"NCCL_HOSTID": f"enfilade-{rank}", "NCCL_IB_DISABLE": "1"}
        return env

    def _listen(self) -> None:
        while not self._closed.is_set():
            if message := self._channel.receive(_BEAT):
                rank, kind, data = message
                self._silence[rank] = 0
                if kind == "beat":
                    self._finished[rank] = data
                else:
                    self._deliver(rank, kind, data)

    def _watch(self, runs: list[Any]) -> None:
        while not self.failure and not self._closed.wait(_BEAT):
            for log in self._logs:
                log.relay()
            if not self._ray.is_initialized():
                self.fail(RankFailure(0, "died: Ray was shut down"))
            elif self._ray.wait(runs, timeout=0)[0]:
                self.fail(self._blame(runs))
            # Silence is counted in ticks, not by the clock, so that a driver that was suspended blames nobody.
            for rank in range(self.size):
                self._silence[rank] += _BEAT
                if self._silence[rank] > self.max_silence:
                    self.fail(RankFailure(rank, f"is not responding: no heartbeat for {self.max_silence:g} s"))

    def _blame(self, runs: list[Any]) -> RankFailure:
        """A death makes the dead rank's peers raise, and they may be heard first. So wait a moment for a death."""
        raised = []
        for run in self._ray.wait(runs, num_returns=len(runs), timeout=1)[0]:
            try:
                self._ray.get(run)
            except self._ray.exceptions.RayTaskError as error:
                raised.append(RankFailure(runs.index(run), describe(error.cause)))
                raised[-1].__cause__ = error
            except self._ray.exceptions.RayError as error:
                death = RankFailure(runs.index(run), "died: its process ended")
                death.__cause__ = error
                return death
        return raised[0]
