"""What stands between an engine and the protocols that serve it: its state, the open calls, and draining."""

import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Iterable, Iterator
from contextlib import contextmanager

from enfilade.launch.limits import Limits
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.streams import Backlog, size_of, stream_request
from enfilade.runtime.errors import EnfiladeError, EngineClosed, QueueFull
from enfilade.runtime.results import Output

_LOADING = "the model is loading"
_DRAINING = "the server is shutting down, and takes no new calls"
_CALL_BYTES = 2**16
_REQUEST_GROWTH = 16
"""A token id takes two or three bytes in a message, and about 40 in a list."""
_log = logging.getLogger("enfilade")


class Frontend:
    """Calls are opened and used on one event loop. All else is safe on any thread. It does not own its engine."""

    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits or Limits()
        self.engine: Engine | None = None
        self.model_name = ""
        self.backlog = Backlog(self.limits.unread_bytes, self.limits.patience)
        self.open_calls = 0
        self.sending: dict[Call, float] = {}
        """Calls that are handing a message to their reader, and since when."""
        self._started, self._draining = time.monotonic(), False

    def attach(self, engine: Engine, served_model_name: str | None = None) -> None:
        self.model_name = served_model_name or engine.config.options.model
        self.engine = engine

    def uptime(self) -> float:
        return time.monotonic() - self._started

    def condition(self) -> tuple[str, EnfiladeError | None]:
        """The state's name, and why health is red if it is. While it is "recovering", calls are taken and wait."""
        if self._draining:
            return "draining", EngineClosed(_DRAINING)
        if self.engine is None:
            return "loading", EngineClosed(_LOADING)
        if failure := self.engine.failure:
            return "failed", failure
        trouble = self.engine.trouble
        return "recovering" if trouble else "serving", trouble

    def loaded(self) -> Engine:
        """The engine, unless it is too early or too late for a new call."""
        if self._draining or self.engine is None:
            raise EngineClosed(_DRAINING if self._draining else _LOADING)
        return self.engine

    @contextmanager
    def call(self, peer: str, request_bytes: int) -> Iterator["Call"]:
        """Open a call that streams its response, or raise why not. `peer` names its connection."""
        self.open_calls += 1  # Before the check, so that `drain` cannot miss a call that passes it.
        try:
            engine = self.loaded()
            self._check_room(engine, peer)
            yield Call(self, engine, peer, request_bytes)
        finally:
            self.open_calls -= 1

    def drain(self, timeout: float) -> bool:
        """Refuse new calls from now on, and wait for the open ones. Returns whether they all ended in time."""
        self._draining, deadline = True, time.monotonic() + timeout
        _log.info("Draining: open calls (%d) have %g s to finish", self.open_calls, timeout)
        while (left := self.open_calls) and time.monotonic() < deadline:
            time.sleep(0.05)
        if left:
            _log.warning("The time to drain is over, so the calls that are still open (%d) fail", left)
        return not left

    def _check_room(self, engine: Engine, peer: str) -> None:
        """A transport keeps a stalled call until its reader reads or leaves, so the only bound is to take no more."""
        limits, before = self.limits, time.monotonic() - self.limits.patience
        stalled = {call: call.held for call, since in self.sending.items() if since < before}
        if sum(held for call, held in stalled.items() if call.peer == peer) > limits.stalled_bytes_per_peer:
            raise QueueFull("this connection has too many streams that it does not read: read or cancel them")
        if sum(stalled.values()) > limits.stalled_bytes:
            raise QueueFull("the server holds too many streams that their clients do not read")
        running, waiting = engine.capacity.max_num_seqs, engine.config.options.max_queued_requests
        if self.open_calls - len(stalled) > running + waiting + limits.spare_calls:
            raise QueueFull(f"the queue is full: {running} requests may run, and {waiting} wait")


class Call:
    """One client's request, from its admission until its response has been sent."""

    def __init__(self, frontend: Frontend, engine: Engine, peer: str, request_bytes: int) -> None:
        self.engine, self.peer, self._frontend = engine, peer, frontend
        self._base = _CALL_BYTES + _REQUEST_GROWTH * request_bytes
        self._kept: Iterable[Output] = ()

    @property
    def held(self) -> int:
        """About how many bytes it keeps while its reader stalls, apart from the backlog."""
        return self._base + sum(map(size_of, self._kept))

    def pieces(self, request: Request) -> AsyncGenerator[Output, None]:
        return stream_request(self.engine, request, self._frontend.backlog)

    async def send(self, writing: Awaitable[object], kept: Iterable[Output] = ()) -> None:
        """Wait for a write to the client. `kept` is what stays in memory until it ends."""
        self._kept, self._frontend.sending[self] = kept, time.monotonic()
        try:
            await writing
        finally:
            del self._frontend.sending[self]
