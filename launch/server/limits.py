"""The limits that HTTP and gRPC share. The engine has its own limits on the queue and on each request."""

from dataclasses import dataclass

MAX_REQUEST_BYTES = 16 * 2**20
MAX_MESSAGES = 2**14
"""In one conversation, with their tool calls."""
MAX_NESTING = 128
"""Levels of objects and arrays in a JSON body."""
MAX_CONTAINERS = 2**18
"""Objects and arrays in a JSON body."""
MAX_STRINGS = 2**19
"""In a JSON body, keys included."""
MAX_HEADER_BYTES = 2**16
SILENCE = 60.0
"""Seconds that an HTTP client has for a request's headers, and for each further part of its body."""
KEEP_ALIVE = 10.0
"""Seconds that a stream to an agent may be silent, before it gets an event that only says that it is alive."""


@dataclass(frozen=True)
class Limits:
    unread_bytes: int = 256 * 2**20
    """Pieces that wait for their readers, over all streams. Above it, the streams that hold most are ended."""
    patience: float = 2.0
    """Seconds that a reader may be behind before it counts as slow or stalled."""
    stalled_bytes_per_peer: int = 128 * 2**20
    """What the stalled calls of one connection hold. Above it, that connection can start no more."""
    stalled_bytes: int = 2**30
    """The same over all connections."""
    spare_calls: int = 1024
    """Calls beyond what the engine holds: those that are being tokenised, or whose last pieces are being sent."""
