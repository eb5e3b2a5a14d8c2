"""Wakes an event loop's readers from the engine's thread, and keeps them from starving that thread.

Both need the one interpreter, and ranks idle while the engine waits for it. So after a turn of the readers the loop
rests, and each reader then finds several pieces, which it can send in one write. Under a light load it never rests.
"""

import asyncio
import threading
import time
from weakref import WeakKeyDictionary

_REST = 2.0
"""As a multiple of the processor time that the turn took."""
_REST_PER_READER = 100e-6
"""At most, since a reader may do work of its own."""
_SHORTEST_REST = 1e-3


class Waker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiters: list[asyncio.Future[None]] = []
        self._due = False

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "Waker":
        return _wakers.setdefault(loop, Waker())

    def wake(self, waiter: asyncio.Future[None]) -> None:
        """On any thread."""
        with self._lock:
            self._waiters.append(waiter)
            due, self._due = self._due, True
        if not due:
            waiter.get_loop().call_soon_threadsafe(self._turn)

    def _turn(self) -> None:
        with self._lock:
            waiters, self._waiters, self._due = self._waiters, [], bool(self._waiters)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        if waiters:  # It runs after the readers.
            asyncio.get_running_loop().call_soon(self._rest, time.thread_time(), len(waiters))

    def _rest(self, began: float, readers: int) -> None:
        seconds = min(_REST * (time.thread_time() - began), _REST_PER_READER * readers)
        if seconds < _SHORTEST_REST:
            self._turn()
        else:
            asyncio.get_running_loop().call_later(seconds, self._turn)


_wakers: WeakKeyDictionary[asyncio.AbstractEventLoop, Waker] = WeakKeyDictionary()
