"""Wakes an event loop's readers from another thread, with one call to the loop for all that are due."""

import asyncio
import threading
from weakref import WeakKeyDictionary


class Waker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiters: list[asyncio.Future[None]] = []

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "Waker":
        return _wakers.setdefault(loop, Waker())

    def wake(self, waiter: asyncio.Future[None]) -> None:
        """Safe on any thread. `waiter` is the future that a reader waits on."""
        with self._lock:
            self._waiters.append(waiter)
            is_first = len(self._waiters) == 1
        if is_first:
            waiter.get_loop().call_soon_threadsafe(self._turn)

    def _turn(self) -> None:
        with self._lock:
            waiters = self._waiters
            self._waiters = []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)


_wakers: WeakKeyDictionary[asyncio.AbstractEventLoop, Waker] = WeakKeyDictionary()
