"""A request's pieces as an async iterator, and a bound on those that readers leave unread."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Self

from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.waking import Waker
from enfilade.runtime.errors import QueueFull
from enfilade.runtime.replicas.client import EngineClient
from enfilade.runtime.results import Output
from enfilade.runtime.sampling.params import SamplingParams

_TRIM_EVERY = 0.05
_QUICK_IDS = 4096
_compiling = ThreadPoolExecutor(32, "enfilade-grammars")
"""Constrained requests wait here for their grammars, so that they take no thread from any other."""


class ReaderTooSlow(QueueFull):
    """A stream was ended, and its unread pieces were dropped, to bound the memory that they take."""


def size_of(piece: Output) -> int:
    """About how many bytes of memory it takes."""
    size = 400 + 40 * len(piece.token_ids) + len(piece.text)
    for entries in (piece.logprobs, piece.prompt_logprobs):
        if entries:
            size += len(entries) * (300 + 100 * len(entries[-1].top))
    return size


def _is_quick(request: Request) -> bool:
    """Whether submitting it takes about as long as waking another thread would."""
    params = request.params
    if not (type(request.prompt) is list and isinstance(params, SamplingParams)):
        return False
    is_constrained = params.structured_outputs or params.logit_bias or params.allowed_token_ids
    is_plain = params.n == 1 and not is_constrained and params.thinking_token_budget is None
    return is_plain and len(request.prompt) <= _QUICK_IDS


class Backlog:
    """The unread pieces of many streams, on any event loops, finished in the engine or not.

    Above `limit` bytes, it ends the streams that hold most. It spares those that are less than `patience` seconds
    behind, since a quick reader can be handed several large pieces at once.
    """

    def __init__(self, limit: float, patience: float = 2.0) -> None:
        self.limit = limit
        self.patience = patience
        self.size = self.dropped = 0
        self.streams: set[Stream] = set()
        self.lock = threading.RLock()
        """Guards the counts, and the pieces of every stream."""
        self._trimmed = 0.0

    def trim(self, now: float) -> None:
        if self.size <= self.limit or now < self._trimmed + _TRIM_EVERY:
            return
        with self.lock:
            self._trimmed = now
            late = [stream for stream in self.streams if stream.behind(now) > self.patience]
            for stream in sorted(late, key=lambda stream: -stream.size):
                if self.size > self.limit:
                    self.dropped += 1
                    stream.close()


class Stream:
    """The pieces of some requests, on their way from the engine's thread to a reader on an event loop.

    Entering it submits them all, or raises. Unless that is quick it runs on `executor`, so that other streams go on.
    Leaving it early aborts them. The engine never waits for a reader, and only a `backlog` bounds what is unread.
    """

    def __init__(
        self,
        engine: EngineClient,
        requests: Sequence[Request],
        backlog: Backlog | None = None,
        executor: Executor | None = None,
    ) -> None:
        self.size = 0
        self.unfinished = 0
        """The answers whose last piece has not been taken."""
        # The engine is the one to refuse params of another type.
        constrained = any(getattr(request.params, "structured_outputs", None) for request in requests)
        self._engine = engine
        self._requests = requests
        self._executor = _compiling if constrained else executor
        self._backlog = backlog or Backlog(float("inf"))
        self._loop = asyncio.get_running_loop()
        self._pieces: deque[tuple[Output, int, float]] = deque()
        """(piece, its size, when it arrived)"""
        self._waker = Waker.of(self._loop)
        self._waiter: asyncio.Future[None] | None = None
        self._queued = self._closed = False

    async def __aenter__(self) -> Self:
        with self._backlog.lock:
            self._backlog.streams.add(self)
        try:
            if self._executor is None and len(self._requests) == 1 and _is_quick(self._requests[0]):
                self._submit()
            else:
                await self._loop.run_in_executor(self._executor, self._submit)
        except BaseException:
            self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    async def take(self, enough: int = 0) -> list[Output]:
        """Wait for a piece, and take those that have come too, up to about `enough` bytes.

        A piece that has an error raises it, once those before it have been taken.
        """
        while True:
            with self._backlog.lock:
                if self._pieces:
                    return self._pop(enough)
                if self._closed:
                    limit = f"{self._backlog.limit / 2**20:g} MiB"
                    raise ReaderTooSlow(f"the stream was read too slowly: unread answers may take {limit} in all")
                waiter = self._waiter = self._loop.create_future()
            await waiter

    def behind(self, now: float) -> float:
        """The age of the oldest unread piece, in seconds."""
        if not self._pieces:
            return 0.0
        _, _, arrived = self._pieces[0]
        return now - arrived

    def close(self) -> None:
        """Drop the unread pieces, and abort the unfinished requests. Safe on any thread."""
        with self._backlog.lock:
            self._closed = True
            self._backlog.streams.discard(self)
            self._pieces.clear()
            self._count(-self.size)
            if self._queued and self.unfinished:
                self._queued = False
                for request in self._requests:
                    self._engine.abort(request.request_id, self._put, caller=request.caller)

    def _submit(self) -> None:
        self._engine.submit(self._requests, self._put)
        with self._backlog.lock:
            self._queued = True
            self.unfinished = sum(request.params.n for request in self._requests)
            if self._closed:  # The reader left meanwhile.
                self.close()

    def _put(self, piece: Output) -> None:
        if self._loop.is_closed():
            self.close()
        size, now = size_of(piece), time.monotonic()
        with self._backlog.lock:
            if self._closed:
                return
            self._pieces.append((piece, size, now))
            self._count(size)
            waiter = self._waiter
            self._waiter = None
        if waiter:
            self._waker.wake(waiter)
        self._backlog.trim(now)

    def _pop(self, enough: int) -> list[Output]:
        pieces, taken = [], 0
        while self._pieces and taken <= enough and not self._pieces[0][0].error:
            piece, size, _ = self._pieces.popleft()
            pieces.append(piece)
            taken += size
            self.unfinished -= piece.finish_reason is not None
        if not pieces and (error := self._pieces[0][0].error):
            raise error.with_traceback(None)
        self._count(-taken)
        return pieces

    def _count(self, size: int) -> None:
        self.size += size
        self._backlog.size += size


async def stream_request(
    engine: EngineClient, request: Request, backlog: Backlog | None = None, *, executor: Executor | None = None
) -> AsyncGenerator[Output, None]:
    """Yield the pieces of all `n` answers as they come, and raise the first error. Leaving early aborts the request."""
    async with Stream(engine, [request], backlog, executor) as stream:
        while stream.unfinished:
            (piece,) = await stream.take()
            yield piece
