"""The process of one rank. It may outlive a group that fails, and join the next one with its weights."""

import contextlib
import faulthandler
import gc
import os
import pkgutil
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from enfilade.parallel.executor.activity import Activity
from enfilade.parallel.executor.channel import RankEnd, Ticket
from enfilade.parallel.executor.group import WorkerSpec, describe, run_command, vitals
from enfilade.parallel.executor.rank_logs import LogFile, print_to
from enfilade.parallel.executor.stalls import PROGRESS
from enfilade.parallel.ray.cluster import is_loopback, restore_home
from enfilade.parallel.ray.compat import logs_folder
from enfilade.parallel.ray.gpus import Gpu, show_node_gpus, use_gpu

HEARTBEAT_SECONDS = 0.25
HALT = "halt"
"""On either channel: the group is over."""
ALL_CONNECTED = "all here"
"""In the store, once every rank is on both channels."""
TORCH_DEFAULTS = {
    # With these on, a rank whose peer has died spends a minute on a dump and then ends itself, with its weights.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    "TORCH_FR_BUFFER_SIZE": "0",
    # From PyTorch 2.15, "nccl" is a rewritten backend, on which neither the collectives nor recovery have run.
    "TORCH_DIST_USE_NCCL2": "0",
}
"""Default variables of every process that joins other ranks. PyTorch reads some of them when it is imported."""
RELEASE_TIMEOUT = 10
"""The seconds in which a survivor must leave its group."""
_EXIT_TIMEOUT = 30
_STDERR = 2


class Process(NamedTuple):
    pid: int = 0
    created: float = 0.0
    """With the id, it tells this process from any later one."""
    log: Path | None = None
    """The file that it prints to on its own node, unless the driver names one."""


class Setup(NamedTuple):
    """What a process needs before it imports PyTorch."""

    spec: WorkerSpec
    address: str
    """The address of the rank's machine on which the other ranks reach it."""
    on_driver_node: bool
    env: dict[str, str]
    path: list[str]


class JoinInfo(NamedTuple):
    """What a rank needs to join one group."""

    setup: Setup
    rank: int
    gpu: Gpu | None
    steps: Ticket
    control: Ticket
    """For heartbeats, the store and `HALT`, which must get through while the rank is stuck in a step."""
    log: Path | None
    """A file that the driver follows. On another machine there is none, and the rank sends what it prints."""
    predecessors: list[Process]
    """Ranks on this machine that were given up, and whose memory this one may need."""


class RankActor:
    def __init__(self) -> None:
        self._worker: Any = None
        self._log: LogFile | None = None
        self._ends: list[RankEnd] = []
        self._control: threading.Thread | None = None
        self._is_warm = False
        self._halted_at = 0.0

    def identify(self) -> Process:
        return Process(os.getpid(), psutil.Process().create_time(), _own_log())

    def warm_up(self, setup: Setup) -> Process:
        """As a spare: do the slow part of a start that is the same for every rank."""
        assert setup.spec.warm_up
        print_to(_own_log())
        _set_up_process(setup)
        pkgutil.resolve_name(setup.spec.import_path)
        pkgutil.resolve_name(setup.spec.warm_up)(setup.spec.config)
        gc.collect()
        gc.freeze()
        self._is_warm = True
        return self.identify()

    def take_over(self, predecessor: Process, gpu: Gpu | None) -> None:
        """Ahead of `serve`: end the rank that this one replaces and, as a spare, make a context on its GPU."""
        _end_process(predecessor)
        if gpu and self._is_warm:
            use_gpu(gpu)

    def serve(self, info: JoinInfo) -> tuple[str, str] | None:
        """Run the group's commands until it is halted. An error comes back as one line and its traceback."""
        if self._worker is None:
            return self._attempt(info)
        # Rejoin on a new thread: an aborted call may have left NCCL's thread-local state half changed.
        errors: list[tuple[str, str] | None] = []
        thread = threading.Thread(target=lambda: errors.append(self._attempt(info)), daemon=True)
        thread.start()
        thread.join()
        return errors[0]

    def _attempt(self, info: JoinInfo) -> tuple[str, str] | None:
        try:
            self._serve(info)
        except Exception as error:  # Returned, or Ray would print it. Most only follow from a peer's death.
            return describe(error), traceback.format_exc()
        return None

    def _serve(self, info: JoinInfo) -> None:
        spec = info.setup.spec
        rank = info.rank
        if self._worker is None:
            print_to(info.log or _own_log())
            self._log = None if info.log else LogFile(_own_log())
            _set_up_process(info.setup)
        steps, control = self._ends = [RankEnd(info.steps), RankEnd(info.control)]
        # Imported late, because PyTorch reads the environment when it is imported.
        from enfilade.parallel.executor.store import RelayedStore

        def emit(kind: str, data: Any) -> None:
            steps.send((rank, kind, data))

        self._finished = 0
        halted = threading.Event()
        # Keep a reference: PyTorch holds only the store's C++ object, not its Python subclass.
        self._store = RelayedStore(lambda *entry: control.send((rank, "store", entry)))
        self._control = threading.Thread(target=self._control_loop, args=(rank, control, halted), daemon=True)
        self._control.start()
        self._store.wait([ALL_CONNECTED])
        if self._worker is None:
            emit(PROGRESS, "setting up its process")
            for process in info.predecessors:
                _end_process(process)
            if info.gpu:
                use_gpu(info.gpu)
            pkgutil.resolve_name(spec.import_path)
            gc.freeze()  # Or every full collection would walk through all that PyTorch has imported.
            self._worker = spec.build(rank, self._store, emit)
        else:
            self._worker.rejoin(self._store, emit)
        while (message := steps.receive()) != HALT and not halted.is_set():
            number, command = message
            if number != self._finished:  # ZeroMQ drops what is sent while it reconnects.
                raise ConnectionError(f"command {self._finished} was lost on its way from the driver")
            run_command(self._worker, command, emit)
            self._finished += 1

    def release(self) -> tuple[str, dict[str, float]]:
        """Leave a halted group. Returns why this rank is unfit to join another, if so, and its phases' seconds."""
        if self._control:
            self._control.join()
        for end in self._ends:
            end.close()
        if self._worker is None:
            return "it had not connected to the others yet", {}
        left = time.monotonic()
        is_intact = self._worker.release()
        faulthandler.cancel_dump_traceback_later()
        phases = {"leaving its collectives": left - self._halted_at, "freeing its state": time.monotonic() - left}
        return "" if is_intact else "its weights are not loaded yet, or fail their checksum", phases

    def _control_loop(self, rank: int, control: RankEnd, halted: threading.Event) -> None:
        """Send heartbeats and output, and receive the store's entries. At `HALT`, interrupt the worker."""
        activity = Activity()
        while (message := control.receive(HEARTBEAT_SECONDS)) != HALT:
            if message:
                self._store.put(*message)
            else:
                control.send((rank, "beat", (self._finished, activity.is_working(), vitals(self._worker))))
            if self._log and (lines := self._log.new_lines()):
                control.send((rank, "printed", lines))
        self._halted_at = time.monotonic()
        # If it is about to be replaced for taking too long, its log shows where each thread is.
        faulthandler.dump_traceback_later(RELEASE_TIMEOUT - 1, file=_STDERR)
        halted.set()
        self._store.close()
        if self._worker is not None:
            self._worker.interrupt()


def _set_up_process(setup: Setup) -> None:
    restore_home()
    show_node_gpus()
    if setup.on_driver_node:
        os.environ.update(setup.env)
    else:  # On another machine than the driver's, the node's own variables win.
        os.environ.update(setup.env | dict(os.environ))
    if interface := _interface(setup.address):
        for name, value in (("GLOO_SOCKET_IFNAME", interface), ("NCCL_SOCKET_IFNAME", f"={interface}")):
            os.environ.setdefault(name, value)
    for name, value in TORCH_DEFAULTS.items():
        os.environ.setdefault(name, value)
    sys.path += [entry for entry in setup.path if entry not in sys.path]


def _end_process(process: Process) -> None:
    """Kill it, and wait until its last thread has let go of the GPU. Ray gives a frozen one seconds of grace."""
    deadline = time.monotonic() + _EXIT_TIMEOUT
    with contextlib.suppress(psutil.Error):
        if (found := psutil.Process(process.pid)).create_time() == process.created:
            found.kill()
            while (found.status() != psutil.STATUS_ZOMBIE or found.num_threads() > 1) and time.monotonic() < deadline:
                time.sleep(0.01)


def _own_log() -> Path:
    return logs_folder() / f"enfilade-rank-{os.getpid()}.log"


def _interface(address: str) -> str | None:
    """The network interface that has an address."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return "lo" if is_loopback(address) else None
