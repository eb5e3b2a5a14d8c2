"""The step channel: msgpack over ZeroMQ. The driver broadcasts commands, and ranks send messages back.

Both sockets use CURVE with a key made at launch. The "public" half is the shared secret: it never crosses these
sockets, and a peer without it cannot finish the handshake, so it can neither read a prompt nor forge a result.
"""

import threading
from typing import Any, NamedTuple

import msgpack
import zmq


class Ticket(NamedTuple):
    """What a rank needs to join a channel."""

    commands: str
    messages: str
    secret: bytes


class _End:
    """One socket that any thread may send on, and one that a single thread reads."""

    def __init__(self, sends: int, receives: int) -> None:
        self._context = zmq.Context()
        self._out = self._context.socket(sends)
        self._in = self._context.socket(receives)
        self._lock = threading.Lock()
        for socket in (self._out, self._in):
            socket.hwm = 0  # Never drop or block: the steps in flight bound the queues.

    def send(self, message: Any) -> None:
        data = msgpack.packb(message)
        with self._lock:
            if not self._out.closed:
                self._out.send(data)

    def receive(self, timeout: float | None = None) -> Any:
        """The next message, or None after `timeout` seconds."""
        if timeout is not None and not self._in.poll(int(timeout * 1000)):
            return None
        return msgpack.unpackb(self._in.recv())

    def close(self) -> None:
        with self._lock:
            self._context.destroy(linger=0)


class DriverEnd(_End):
    def __init__(self, host: str = "127.0.0.1") -> None:
        super().__init__(zmq.XPUB, zmq.PULL)
        self._out.setsockopt(zmq.XPUB_VERBOSE, 1)
        shared, private = zmq.curve_keypair()
        for socket in (self._out, self._in):
            socket.curve_secretkey, socket.curve_server = private, True
            socket.bind(f"tcp://{host}:*")
        commands, messages = (socket.getsockopt_string(zmq.LAST_ENDPOINT) for socket in (self._out, self._in))
        self.ticket = Ticket(commands, messages, shared)

    def accept(self, timeout: float) -> bool:
        """Wait for one more rank to subscribe. A rank misses whatever is sent before it has."""
        with self._lock:
            return bool(self._out.poll(int(timeout * 1000))) and self._out.recv() == b"\x01"


class RankEnd(_End):
    def __init__(self, ticket: Ticket) -> None:
        super().__init__(zmq.PUSH, zmq.SUB)
        self._in.subscribe(b"")
        for socket, address in ((self._out, ticket.messages), (self._in, ticket.commands)):
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = ticket.secret
            socket.connect(address)
