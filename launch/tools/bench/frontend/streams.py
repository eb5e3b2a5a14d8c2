"""A client that costs less than any server: it counts events in the raw bytes, and parses none."""

import json
import selectors
import socket
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from enfilade.runtime.errors import EnfiladeError

_END, _SILENCE = b"\n\n", 120


@dataclass
class Reading:
    """One response."""

    first: bytes = b""
    last: bytes = b""
    events: int = 0
    """How many events held a token. The closing `[DONE]` is not counted."""
    times: list[float] = field(default_factory=list)
    """When each read returned."""


def completion(prompt: str, tokens: int) -> dict[str, Any]:
    return {"prompt": prompt, "max_tokens": tokens, "stream": True, "ignore_eos": True}


def read_all(port: int, bodies: list[dict[str, Any]]) -> list[Reading]:
    """Post all the bodies at once, each on its own connection, and read the responses to their ends."""
    readings = [Reading() for _ in bodies]
    with ExitStack() as opened:
        selector = opened.enter_context(selectors.DefaultSelector())
        for reading, body in zip(readings, bodies, strict=True):
            connection, data = opened.enter_context(socket.create_connection(("127.0.0.1", port))), json.dumps(body)
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}"
            connection.sendall(f"{head}\r\nConnection: close\r\n\r\n{data}".encode())
            selector.register(connection, selectors.EVENT_READ, (connection, reading))
        while selector.get_map():
            if not (ready := selector.select(_SILENCE)):
                raise EnfiladeError(f"the server sent nothing for {_SILENCE} s")
            for key, _ in ready:
                connection, reading = key.data
                if chunk := connection.recv(2**18):
                    _count(reading, chunk)
                else:
                    selector.unregister(connection)
                    reading.events -= 1
    return readings


def _count(reading: Reading, chunk: bytes) -> None:
    reading.events += chunk.count(_END)
    if reading.last[-1:] + chunk[:1] == _END:  # An event's end was split between two reads.
        reading.events += 1
    reading.first, reading.last = reading.first or chunk, chunk
    reading.times.append(time.perf_counter())
