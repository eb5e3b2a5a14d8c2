"""Wakes an event loop's readers from the engine's thread, and keeps them from starving that thread.

Both need the one interpreter, and ranks idle while the engine waits for it. So after a long turn of the readers the
loop rests while pieces keep coming. Each reader then finds several, which it can send in one write.
"""

import asyncio
import threading
import time
from weakref import WeakKeyDictionary

_REST = 4.0
"""At most, as a multiple of the processor time that the turn took."""
_REST_PER_READER = 200e-6
"""At most, since a reader may do work of its own."""
_LULL = 2e-3
"""With no piece for this long, the engine is waiting for its ranks."""


class Waker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiters: list[asyncio.Future[None]] = []
        self._due = self._heard = False

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "Waker":
        return _wakers.setdefault(loop, Waker())

    def on_piece(self, waiter: asyncio.Future[None] | None) -> None:
        """On any thread. `waiter` is that of the piece's reader, if it has to be woken."""
        self._heard = True
        if waiter:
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
            asyncio.get_running_loop().call_soon(self._after_turn, time.thread_time(), len(waiters))

    def _after_turn(self, began: float, readers: int) -> None:
        self._heard = True
        self._rest(time.monotonic() + min(_REST * (time.thread_time() - began), _REST_PER_READER * readers))

    def _rest(self, until: float) -> None:
        if self._heard and time.monotonic() + _LULL < until:
            self._heard = False
            asyncio.get_running_loop().call_later(_LULL, self._rest, until)
        else:
            self._turn()


_wakers: WeakKeyDictionary[asyncio.AbstractEventLoop, Waker] = WeakKeyDictionary()
