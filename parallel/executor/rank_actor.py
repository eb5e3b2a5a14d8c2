"""The process of one rank. It may outlive a group that fails, and join the next one with its weights."""

import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from enfilade.parallel.executor.channel import RankEnd, Ticket
from enfilade.parallel.executor.group import WorkerSpec, describe, run_command, vitals
from enfilade.parallel.executor.rank_logs import LogFile, print_to
from enfilade.parallel.ray.cluster import is_loopback, restore_home

BEAT = 0.25
HALT = "halt"
"""On either channel: the group is over."""
ALL_HERE = "all here"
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
"""Of every process that joins other ranks. PyTorch reads some of them when it is imported."""


class Invitation(NamedTuple):
    """What a rank needs to join one group."""

    spec: WorkerSpec
    rank: int
    steps: Ticket
    control: Ticket
    """For heartbeats, the store and `HALT`, which must get through while the rank is stuck in a step."""
    address: str
    """The one of its machine on which to meet the other ranks."""
    log: Path | None
    """A file that the driver follows. On another machine there is none, and the rank sends what it prints."""
    env: dict[str, str]
    path: list[str]


class RankActor:
    def __init__(self) -> None:
        self._worker: Any = None
        self._log: LogFile | None = None
        self._ends: list[RankEnd] = []
        self._control: threading.Thread | None = None

    def introduce(self) -> tuple[int, int | str | None, Path]:
        """Its process id, its card, and where it prints if it is not told."""
        import ray

        return os.getpid(), next(iter(ray.get_gpu_ids()), None), _own_log()

    def serve(self, invitation: Invitation) -> tuple[str, str] | None:
        """Run the group's commands until it is halted. An error comes back as one line and its traceback."""
        if self._worker is None:
            return self._attempt(invitation)
        # NCCL keeps state for each thread, which a call that was cut short may have left half changed.
        errors: list[tuple[str, str] | None] = []
        (thread := threading.Thread(target=lambda: errors.append(self._attempt(invitation)), daemon=True)).start()
        thread.join()
        return errors[0]

    def _attempt(self, invitation: Invitation) -> tuple[str, str] | None:
        try:
            self._serve(invitation)
        except Exception as error:  # Ray would print it if nobody asked, and most are echoes of a peer's death.
            return describe(error), traceback.format_exc()
        return None

    def _serve(self, invitation: Invitation) -> None:
        spec, rank = invitation.spec, invitation.rank
        if self._worker is None:
            self._settle_in(invitation)
        steps, control = self._ends = [RankEnd(invitation.steps), RankEnd(invitation.control)]
        from enfilade.parallel.executor.store import (
            RelayedStore,  # PyTorch must see the environment when it is imported.
        )

        def emit(kind: str, data: Any) -> None:
            steps.send((rank, kind, data))

        self._finished, halted = 0, threading.Event()
        # It stays referred to: PyTorch keeps only the C++ half of it.
        self._store = RelayedStore(lambda *entry: control.send((rank, "store", entry)))
        self._control = threading.Thread(target=self._keep_in_touch, args=(rank, control, halted), daemon=True)
        self._control.start()
        self._store.wait([ALL_HERE])
        if self._worker is None:
            self._worker = spec.build(rank, self._store, emit)
        else:
            self._worker.rejoin(self._store, emit)
        while (message := steps.receive()) != HALT and not halted.is_set():
            number, command = message
            if number != self._finished:  # ZeroMQ drops what is sent while it reconnects.
                raise ConnectionError(f"command {self._finished} was lost on its way from the driver")
            run_command(self._worker, command, emit)
            self._finished += 1

    def release(self) -> bool:
        """Leave a halted group, and say whether this rank is fit to join another."""
        if self._control:
            self._control.join()
        for end in self._ends:
            end.close()
        return self._worker is not None and self._worker.release()

    def _settle_in(self, invitation: Invitation) -> None:
        print_to(invitation.log or _own_log())
        self._log = None if invitation.log else LogFile(_own_log())
        restore_home()
        # On another machine than the driver's, the node's own variables win.
        os.environ.update(invitation.env if invitation.log else invitation.env | dict(os.environ))
        if interface := _interface(invitation.address):
            for name, value in (("GLOO_SOCKET_IFNAME", interface), ("NCCL_SOCKET_IFNAME", f"={interface}")):
                os.environ.setdefault(name, value)
        for name, value in TORCH_DEFAULTS.items():
            os.environ.setdefault(name, value)
        sys.path += [entry for entry in invitation.path if entry not in sys.path]

    def _keep_in_touch(self, rank: int, control: RankEnd, halted: threading.Event) -> None:
        while (message := control.receive(BEAT)) != HALT:
            if message:
                self._store.put(*message)
            else:
                control.send((rank, "beat", (self._finished, vitals(self._worker))))
            if self._log and (lines := self._log.new_lines()):
                control.send((rank, "printed", lines))
        halted.set()
        self._store.close()
        if self._worker is not None:
            self._worker.interrupt()


def _own_log() -> Path:
    import ray

    return Path(ray._private.worker._global_node.get_logs_dir_path(), f"enfilade-rank-{os.getpid()}.log")


def _interface(address: str) -> str | None:
    """The network interface that has an address."""
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    return "lo" if is_loopback(address) else None
