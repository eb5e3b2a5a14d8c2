"""Wakes an event loop's readers from the engine's thread, and keeps them from starving that thread.

Both need the GIL, and ranks idle while the engine waits for it. So after a long turn of the readers the
loop rests while pieces keep coming. Each reader then finds several, which it can send in one write.
"""

import asyncio
import threading
import time
from weakref import WeakKeyDictionary

_REST = 4.0
"""The longest rest, as a multiple of the processor time that the readers' turn took."""
_REST_PER_READER = 200e-6
"""The longest rest for each reader, in seconds, since much of a turn may be the readers' own work."""
_LULL = 2e-3
"""With no piece for this long, the engine is waiting for its ranks."""


class Waker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiters: list[asyncio.Future[None]] = []
        self._turn_is_due = False
        self._new_pieces = False

    @staticmethod
    def of(loop: asyncio.AbstractEventLoop) -> "Waker":
        return _wakers.setdefault(loop, Waker())

    def on_piece(self, waiter: asyncio.Future[None] | None) -> None:
        """Safe on any thread. `waiter` is the future that the piece's reader waits on, if it is waiting."""
        self._new_pieces = True
        if waiter:
            with self._lock:
                self._waiters.append(waiter)
                was_due = self._turn_is_due
                self._turn_is_due = True
            if not was_due:
                waiter.get_loop().call_soon_threadsafe(self._turn)

    def _turn(self) -> None:
        with self._lock:
            waiters = self._waiters
            self._waiters = []
            self._turn_is_due = bool(waiters)
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        if waiters:  # The callback runs after the readers that were just woken.
            asyncio.get_running_loop().call_soon(self._after_turn, time.thread_time(), len(waiters))

    def _after_turn(self, began: float, readers: int) -> None:
        self._new_pieces = True
        turn_seconds = time.thread_time() - began
        rest = min(_REST * turn_seconds, _REST_PER_READER * readers)
        self._rest(time.monotonic() + rest)

    def _rest(self, until: float) -> None:
        if self._new_pieces and time.monotonic() + _LULL < until:
            self._new_pieces = False
            asyncio.get_running_loop().call_later(_LULL, self._rest, until)
        else:
            self._turn()


_wakers: WeakKeyDictionary[asyncio.AbstractEventLoop, Waker] = WeakKeyDictionary()
