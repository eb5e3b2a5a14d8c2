"""The key-value store through which ranks find each other, carried by the driver's authenticated channel.

PyTorch's own would need a folder that all nodes share, or would open a port to anyone.
"""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist


class RelayedStore(dist.Store):
    """`publish` asks the driver to `put` an entry in every rank's copy."""

    def __init__(self, publish: Callable[[str, bytes], None]) -> None:
        super().__init__()
        self._publish = publish
        self._entries: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._closed = False

    def put(self, key: str, value: bytes) -> None:
        with self._changed:
            self._entries[key] = value
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def set(self, key: str, value: str | bytes) -> None:
        self._publish(key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._entries for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """Wait with no timeout, since the driver notices a rank that never arrives."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self.check(keys))
        if self._closed:
            raise InterruptedError("the group was halted")

    def clone(self) -> "RelayedStore":
        return self
