"""Waits for messages from several engines' processes at once, and for other threads' work."""

import select
import socket
from collections.abc import Iterable
from contextlib import suppress

from enfilade.runtime.replicas.process import EngineProcess


class Connections:
    def __init__(self) -> None:
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)

    def wake(self) -> None:
        """End the present or the next `wait`. It is safe on any thread, and in a signal handler."""
        with suppress(OSError):  # It has been rung enough, or is closed.
            self._rope.send(b"!")

    def wait(self, processes: Iterable[EngineProcess], timeout: float) -> list[EngineProcess]:
        """Write what is unsent, and return the processes from which something has come."""
        poll = select.poll()
        poll.register(self._bell, select.POLLIN)
        by_descriptor = {process.socket.fileno(): process for process in processes}
        for descriptor, process in by_descriptor.items():
            if process.unsent:
                process.flush()
            poll.register(descriptor, select.POLLIN | (select.POLLOUT if process.unsent else 0))
        ready = [descriptor for descriptor, events in poll.poll(timeout * 1000) if events != select.POLLOUT]
        if self._bell.fileno() in ready:
            self._bell.recv(2**16)
        return [by_descriptor[descriptor] for descriptor in ready if descriptor in by_descriptor]

    def close(self) -> None:
        self._rope.close()
        self._bell.close()
