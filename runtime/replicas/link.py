"""The engine's end of its connection to the server, with its log, its loading bar and its heartbeat."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from enfilade.runtime.replicas import wire

HEARTBEAT_SECONDS = 0.25
_READ_BYTES = 2**18


class Link:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._sending = threading.RLock()

    def send(self, *message: Any) -> None:
        """Safe on any thread. It waits while the server reads nothing, so no output piles up in this process."""
        data = wire.pack(message)
        with self._sending, suppress(OSError):  # The server has gone, which ends `messages`.
            self._socket.sendall(data)

    def messages(self) -> Iterator[list[Any]]:
        unpacker = wire.unpacker()
        with suppress(ConnectionError):
            while data := self._socket.recv(_READ_BYTES):
                unpacker.feed(data)
                yield from unpacker


class LogRelay(logging.Handler):
    """The server logs each record as its own, so its handlers and filters apply."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def emit(self, record: logging.LogRecord) -> None:
        traceback = record.exc_info and logging.Formatter().formatException(record.exc_info)
        self._link.send("log", record.levelno, record.getMessage(), traceback)


class BarRelay:
    """The server draws the bars of all replicas, since they share its terminal."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def __enter__(self) -> None:
        self._link.send("loading", True)

    def __exit__(self, *_: object) -> None:
        self._link.send("loading", False)

    def on_event(self, rank: int, kind: str, data: Any) -> None:
        self._link.send("progress", rank, kind, data)
