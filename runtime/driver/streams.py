"""A request's pieces as an async iterator, and a bound on those that readers leave unread."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable

from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.errors import QueueFull
from enfilade.runtime.results import Output

_TRIM_EVERY = 0.05


class ReaderTooSlow(QueueFull):
    """A stream was ended, and its unread pieces were dropped, to bound the memory that they take."""


def size_of(piece: Output) -> int:
    """About how many bytes of memory it takes."""
    size = 400 + 40 * len(piece.token_ids) + len(piece.text)
    for entries in (piece.logprobs, piece.prompt_logprobs):
        if entries:
            size += len(entries) * (300 + 100 * len(entries[-1].top))
    return size


class Backlog:
    """The unread pieces of many streams on one event loop, finished in the engine or not.

    Above `limit` bytes, it ends the streams that hold most. It spares those that are less than `patience` seconds
    behind, since a quick reader can be handed several large pieces at once.
    """

    def __init__(self, limit: float, patience: float = 2.0) -> None:
        self.limit, self.patience = limit, patience
        self.size = self.dropped = 0
        self.streams: set[_Unread] = set()
        self._trimmed = 0.0

    def trim(self, now: float) -> None:
        if self.size <= self.limit or now < self._trimmed + _TRIM_EVERY:
            return
        self._trimmed = now
        late = [stream for stream in self.streams if stream.behind(now) > self.patience]
        for stream in sorted(late, key=lambda stream: -stream.size):
            if self.size > self.limit:
                self.dropped += 1
                stream.drop()


class _Unread:
    """One stream's pieces, on their way from the engine to the reader."""

    def __init__(self, backlog: Backlog, abort: Callable[[], None]) -> None:
        self.size = 0
        self._backlog, self._abort = backlog, abort
        self._pieces: deque[tuple[Output, int, float]] = deque()
        self._arrived = asyncio.Event()
        backlog.streams.add(self)

    def put(self, piece: Output) -> None:
        if self in self._backlog.streams:
            size, now = size_of(piece), time.monotonic()
            self._pieces.append((piece, size, now))
            self._count(size)
            self._arrived.set()
            self._backlog.trim(now)

    async def get(self) -> Output:
        while not self._pieces:
            if self not in self._backlog.streams:
                limit = f"{self._backlog.limit / 2**20:g} MiB"
                raise ReaderTooSlow(f"the stream was read too slowly: unread answers may take {limit} in all")
            self._arrived.clear()
            await self._arrived.wait()
        piece, size, _ = self._pieces.popleft()
        self._count(-size)
        return piece

    def behind(self, now: float) -> float:
        return now - self._pieces[0][2] if self._pieces else 0.0

    def drop(self) -> None:
        self._abort()
        self.close()

    def close(self) -> None:
        self._backlog.streams.discard(self)
        self._pieces.clear()
        self._count(-self.size)
        self._abort = lambda: None  # It closes a cycle, which would keep the prompt until the next collection.

    def _count(self, size: int) -> None:
        self.size += size
        self._backlog.size += size


async def stream_request(
    engine: Engine, request: Request, backlog: Backlog | None = None
) -> AsyncGenerator[Output, None]:
    """Yield the pieces of all `n` answers as they come, and raise the first error. Leaving early aborts the request.

    The engine never waits for a reader. With no `backlog`, unread pieces are kept without limit.
    """
    loop = asyncio.get_running_loop()

    def abort() -> None:
        engine.abort(request.request_id, sink)

    def abort_if_queued(submitted: asyncio.Future[list[list[int]]]) -> None:
        if not submitted.cancelled() and submitted.exception() is None:
            abort()

    def sink(piece: Output) -> None:
        loop.call_soon_threadsafe(pieces.put, piece)

    pieces = _Unread(backlog or Backlog(float("inf")), abort)
    # On another thread, since tokenising a long prompt would hold up other streams.
    submitted = loop.run_in_executor(None, engine.submit, [request], sink)
    unfinished = -1
    try:
        await asyncio.shield(submitted)
        unfinished = request.params.n
        while unfinished:
            piece = await pieces.get()
            unfinished -= piece.finish_reason is not None
            if piece.error:
                raise piece.error.with_traceback(None)
            yield piece
    finally:
        pieces.close()
        if unfinished and submitted.done():
            abort_if_queued(submitted)
        elif unfinished:
            submitted.add_done_callback(abort_if_queued)
