"""An engine's process, as its server holds it. This imports little, so that the process can be started early."""

import os
import pickle
import queue
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import psutil

from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.replicas import wire

_COMMAND = (sys.executable, "-P", "-m", "enfilade.runtime.replicas.child")
_READ_BYTES = 2**18
_STATUS_WAIT = 0.2
"""The seconds from the end of its connection for which its exit status is awaited."""


class EngineProcess:
    """It imports what an engine needs, and waits for `brief`. No method waits for it, except `kill`."""

    def __init__(self, options: EngineOptions) -> None:
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(False)
        self.unsent = bytearray()
        self._unpacker = wire.unpacker()
        self._brief: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._ended = threading.Event()
        started: Future[subprocess.Popen[bytes]] = Future()
        threading.Thread(target=self._keep, args=(options, theirs, started), name="enfilade-child", daemon=True).start()
        self._child = started.result()
        self.pid = self._child.pid

    def brief(self, brief: object) -> None:
        """Say what to serve. A config has classes of many kinds, so this one value is pickled, onto its input."""
        self._brief.put(pickle.dumps(brief))

    def send(self, *message: Any) -> None:
        """It goes out with the next `flush`."""
        self.unsent += wire.pack(message)

    def flush(self) -> None:
        """Write as much as the socket takes now."""
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # It has ended, which `receive` reports.
            self.unsent.clear()

    def receive(self) -> list[Any] | None:
        """The messages that have come, or None once the process has closed its end."""
        try:
            data = self.socket.recv(_READ_BYTES)
        except BlockingIOError:
            return []
        except OSError:
            return None
        self._unpacker.feed(data)
        return list(self._unpacker) if data else None

    def cpu_seconds(self) -> float:
        with suppress(psutil.Error):
            times = psutil.Process(self.pid).cpu_times()
            return times.user + times.system
        return 0.0

    def cause_of_death(self) -> str:
        self._ended.wait(_STATUS_WAIT)
        status = self._child.poll()
        if status is None:
            return "its process ended"
        if status < 0:
            return f"its process was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"its process ended with status {status}"

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    def kill(self, wait: float = 0.0) -> None:
        """End it, whatever state it is in, and wait up to `wait` seconds until it is gone."""
        self._child.kill()
        self._brief.put(b"")
        self.socket.close()
        self._ended.wait(wait)

    def _keep(self, options: EngineOptions, theirs: socket.socket, started: "Future[subprocess.Popen[bytes]]") -> None:
        """Linux kills the child when the thread that started it ends, so this one lives for as long as the child."""
        command = [*_COMMAND, str(theirs.fileno()), str(os.getpid()), *_early_imports(options)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        try:
            with theirs:
                # In a session of its own, so that only the server hears Ctrl-C, and decides what becomes of it.
                child = subprocess.Popen(
                    command, stdin=subprocess.PIPE, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
                )
        except OSError as error:
            started.set_exception(error)
            return
        started.set_result(child)
        assert child.stdin
        with suppress(OSError), child.stdin:
            child.stdin.write(self._brief.get())
        child.wait()
        self._ended.set()


def _early_imports(options: EngineOptions) -> list[str]:
    """The slow ones that a process can do while its server resolves the config, or starts Ray."""
    tokenizers = "transformers.models.auto.tokenization_auto"
    if options.pipeline_parallel_size * options.tensor_parallel_size > 1:
        return ["ray", tokenizers]
    # transformers may touch CUDA, after which the brief could not give each of several engines a GPU of its own.
    return [tokenizers] if options.data_parallel_size == 1 else []
