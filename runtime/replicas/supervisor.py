"""Starts the replicas' engines, notices when one ends or freezes, and starts it again."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from enfilade.runtime.cache_groups import CacheGroups
from enfilade.runtime.driver.seqs import Capacity
from enfilade.runtime.errors import EnfiladeError, EngineClosed, RankFailure
from enfilade.runtime.loader.catalog import Stamp
from enfilade.runtime.loader.tensor_files import FileRead
from enfilade.runtime.replicas import wire
from enfilade.runtime.replicas.connections import Connections
from enfilade.runtime.replicas.hosted import Brief
from enfilade.runtime.replicas.identity import Identity
from enfilade.runtime.replicas.link import HEARTBEAT_SECONDS
from enfilade.runtime.replicas.process import EngineProcess
from enfilade.runtime.replicas.relay import Relay
from enfilade.runtime.replicas.replica import Replica, Strike
from enfilade.runtime.replicas.sites import Sites

_LEAVE_TIMEOUT = 10.0
"""The seconds in which an engine that has failed or is closed may end its ranks and exit."""
_log = logging.getLogger("enfilade")


class Listener(Protocol):
    def on_ready(self, replica: Replica) -> None: ...

    def on_lost(self, replica: Replica, cause: EnfiladeError, strike: Strike) -> None:
        """Its engine has ended. Whether it is started again is decided after this."""

    def on_given_up(self, replica: Replica, failure: EnfiladeError) -> None: ...

    def on_message(self, replica: Replica, kind: str, arguments: Sequence[Any]) -> None:
        """One that is about requests."""


class Supervisor:
    """Only `wake` is for any thread. A replica that fails before all have served is not started again."""

    _sites: Sites

    def __init__(self, identity: Identity, processes: Sequence[EngineProcess], listener: Listener) -> None:
        options = identity.config.options
        self.identity = identity
        self.replicas = [Replica(number, options, process) for number, process in enumerate(processes)]
        self._listener = listener
        self._relay = Relay(options)
        self._connections = Connections()
        self.wake: Callable[[], None] = self._connections.wake
        self._owners = {replica.process: replica for replica in self.replicas}
        """The processes that are listened to."""
        self._leaving: dict[Replica, tuple[EngineProcess, float]] = {}
        """Each replica's last process, until it has freed its GPUs, and when it is killed if it has not."""
        self._briefed: set[Replica] = set()
        self._lost_at: dict[Replica, float] = {}

    def begin(self, sites: Sites) -> None:
        self._sites = sites
        for replica in self.replicas:
            self._brief(replica)

    def turn(self) -> None:
        """Wait a moment for messages, and act on them."""
        began = time.monotonic()
        ready = self._connections.wait(self._owners, HEARTBEAT_SECONDS)
        for process in ready:
            self._read(process)
        # A long turn counts as a short one, so that a server that was suspended or busy blames no engine.
        seconds = min(time.monotonic() - began, 2 * HEARTBEAT_SECONDS)
        for replica in self.replicas:
            if replica.state != "failed" and (cause := replica.frozen_after(seconds)):
                self._drop(replica.process)
                self._lose(replica, cause)
        for replica, (process, deadline) in list(self._leaving.items()):
            if process.ended or time.monotonic() > deadline:
                self._drop(process)
                del self._leaving[replica]
                if replica.state != "failed":
                    self._brief(replica)

    def close(self) -> None:
        """Let the engines end their ranks and say their last words, and then kill those that are left."""
        processes = list(self._owners)
        try:
            for process in processes:
                process.send("close")
            for replica in set(self.replicas) - self._briefed:
                self._drop(replica.process)
            deadline = time.monotonic() + _LEAVE_TIMEOUT
            while self._owners and time.monotonic() < deadline:
                for process in self._connections.wait(self._owners, HEARTBEAT_SECONDS):
                    self._read(process, closing=True)
        finally:
            for process in processes:
                process.kill()
            self._relay.close()
            self._connections.close()
        for process in processes:
            process.kill(_LEAVE_TIMEOUT)

    def _brief(self, replica: Replica) -> None:
        environment = self._sites.environment(replica.number)
        brief = Brief(self.identity, replica.capacity, environment, _log.getEffectiveLevel(), replica.number)
        replica.process.brief(brief)
        self._briefed.add(replica)

    def _read(self, process: EngineProcess, closing: bool = False) -> None:
        if not (replica := self._owners.get(process)):
            return

        def is_heeded() -> bool:
            return not closing and process is replica.process and replica.state != "failed"

        messages = process.receive()
        if messages is None:
            cause = EngineClosed(f"the engine died: {process.cause_of_death()}") if is_heeded() else None
            self._drop(process)
            if cause:
                self._lose(replica, cause)
            return
        if is_heeded():
            replica.note_heard()
        for kind, *arguments in messages:
            if kind in ("log", "loading", "progress"):
                getattr(self._relay, kind)(replica.number, *arguments)
            elif is_heeded():
                self._act_on(replica, kind, arguments)

    def _act_on(self, replica: Replica, kind: str, arguments: Sequence[Any]) -> None:
        if kind == "beat":
            replica.note_beat(*arguments)
        elif kind == "ready":
            self._on_ready(replica, *arguments)
        elif kind == "limits":
            self._share_limits(*arguments)
        elif kind == "failed":
            self._lose(replica, wire.read_error(*arguments))
        elif kind != "alive":
            self._listener.on_message(replica, kind, arguments)

    def _share_limits(self, limits: Sequence[Sequence[int]]) -> None:
        self.identity = replace(self.identity, all_reduce_limits=limits)
        for replica in self.replicas[1:]:
            replica.process.send("limits", limits)

    def _on_ready(self, replica: Replica, sizes: Sequence[Any], reads: Sequence[Sequence[Any]]) -> None:
        capacity = Capacity(*sizes)
        replica.note_ready(capacity._replace(groups=CacheGroups(*capacity.groups)))
        files = [
            [FileRead(prefix, file, Stamp(*stamp), digest) for prefix, file, stamp, digest in own] for own in reads
        ]
        self.identity = replace(self.identity, reads=files)
        if (lost_at := self._lost_at.pop(replica, None)) is not None:
            self._relay.log(
                replica.number, logging.WARNING, f"The engine serves again, after {time.monotonic() - lost_at:.1f} s"
            )
        self._listener.on_ready(replica)

    def _lose(self, replica: Replica, cause: EnfiladeError) -> None:
        if earlier := self._leaving.get(replica):
            self._drop(earlier[0])
        self._leaving[replica] = replica.process, time.monotonic() + _LEAVE_TIMEOUT
        self._briefed.discard(replica)
        strike = replica.note_lost(cause)
        failure: EnfiladeError | None = cause
        if all(each.capacity for each in self.replicas):
            self._listener.on_lost(replica, cause, strike)
            failure = replica.why_not_again(cause) or self._restart(replica, cause)
        if failure:
            replica.state, replica.trouble = "failed", failure
            self._briefed.add(replica)
            self._listener.on_given_up(replica, failure)

    def _restart(self, replica: Replica, cause: EnfiladeError) -> EnfiladeError | None:
        """The new process imports while the old one leaves. Returns why there is none, if so."""
        if self._sites.has_lost_ray():
            return cause if isinstance(cause, RankFailure) else EngineClosed(f"{cause}; Ray has ended on this node")
        self._relay.log(replica.number, logging.ERROR, f"Starting the engine again, because {cause}")
        self._lost_at.setdefault(replica, time.monotonic())
        try:
            replica.restart()
        except OSError as error:
            return EngineClosed(f"{cause}; no process can be started: {error}")
        self._owners[replica.process] = replica
        return None

    def _drop(self, process: EngineProcess) -> None:
        self._owners.pop(process, None)
        process.kill()
