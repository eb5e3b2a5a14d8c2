"""What the HTTP and gRPC servers share in front of the engines: their state, the open calls, and draining."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from enfilade.launch.server.limits import Limits
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.streams import Backlog, Stream, size_of, stream_request
from enfilade.runtime.errors import EnfiladeError, EngineClosed, QueueFull, RankFailure
from enfilade.runtime.replicas.client import EngineClient, max_running
from enfilade.runtime.results import Output

_LOADING = "the model is loading"
_DRAINING = "the server is shutting down, and takes no new calls"
_CALL_BYTES = 2**16
"""About what an open call holds, whatever its request."""
_REQUEST_GROWTH = 16
"""How much a request grows when it is parsed. A token id takes two or three bytes on the wire, and 40 in a list."""
_SMALL, _LARGE = 2**14, 2**18
_large_work = ThreadPoolExecutor(2, "enfilade-large")
"""Work on large requests and responses takes turns here, so that a small one always finds a free thread."""
_T = TypeVar("_T")
_log = logging.getLogger("enfilade")


class Frontend:
    """Admits calls to an engine, which it does not own. Any thread may use it, but a `Call` stays on its event loop."""

    def __init__(self, limits: Limits | None = None) -> None:
        self.limits = limits or Limits()
        self.engine: EngineClient | None = None
        self.model_name = ""
        self.aliases: Sequence[str] = ()
        """Other names that a request may give the model."""
        self.chat_settings = ChatSettings()
        self.backlog = Backlog(self.limits.unread_bytes, self.limits.patience)
        self.open_calls = 0
        self.sending: dict[Call, float] = {}
        """Calls that are handing a message to their reader, and since when."""
        self._started = time.monotonic()
        self._draining = False
        self._counting = threading.Lock()

    def attach(self, engine: EngineClient, served_model_name: str | None = None) -> None:
        self.model_name = served_model_name or engine.config.options.model
        self.engine = engine

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.model_name, *self.aliases]))

    def uptime(self) -> float:
        return time.monotonic() - self._started

    def condition(self) -> tuple[str, EnfiladeError | None]:
        """The server's state, and its error if unhealthy. While it is "recovering", calls are taken and wait."""
        if self._draining:
            return "draining", EngineClosed(_DRAINING)
        if self.engine is None:
            return "loading", EngineClosed(_LOADING)
        if failure := self.engine.failure:
            return "failed", failure
        trouble = self.engine.trouble
        return "recovering" if trouble else "serving", trouble

    def health(self, trusted: bool, replica: int | None = None) -> tuple[bool, str]:
        """Whether the server is healthy, and why. It is while any replica serves, unless one `replica` is asked about.

        A cause may name paths and hosts: only `trusted` clients get it.
        """
        state, trouble = self.condition()
        if trusted and trouble:
            return False, str(trouble)
        if isinstance(trouble, RankFailure):
            return False, f"rank {trouble.rank} failed"
        if trouble or not self.engine:
            return False, state
        down = {each.number: each for each in self.engine.replica_status() if each.state != "serving"}
        if replica is not None and replica in down:
            return False, (trusted and down[replica].trouble) or down[replica].state
        return True, ", ".join([state, *(f"replica {number}: {each.state}" for number, each in down.items())])

    def loaded(self) -> EngineClient:
        """The engine. It raises `EngineClosed` while the model loads, and once the server drains."""
        if self._draining or self.engine is None:
            raise EngineClosed(_DRAINING if self._draining else _LOADING)
        return self.engine

    @contextmanager
    def call(self, peer: str, request_bytes: int, caller: str = "") -> Iterator["Call"]:
        """Open a call that streams its response, or raise why not. `peer` is its connection, and `caller` its key."""
        with self._counting:  # Before the check, so that `drain` cannot miss a call that passes it.
            self.open_calls += 1
        try:
            engine = self.loaded()
            self._check_room(engine, peer)
            yield Call(self, engine, peer, request_bytes, caller)
        finally:
            with self._counting:
                self.open_calls -= 1

    def drain(self, timeout: float) -> bool:
        """Refuse new calls from now on, and wait for the open ones. Returns whether they all ended in time."""
        self._draining = True
        _log.info("Draining: open calls (%d) have %g s to finish", self.open_calls, timeout)
        if left := self.wait_for_calls(timeout):
            _log.warning("The time to drain is over, so the calls that are still open (%d) fail", left)
        return not left

    def wait_for_calls(self, timeout: float) -> int:
        """Wait until no call is open, or for `timeout` seconds. Returns how many are still open."""
        deadline = time.monotonic() + timeout
        while (left := self.open_calls) and time.monotonic() < deadline:
            time.sleep(0.05)
        return left

    def _check_room(self, engine: EngineClient, peer: str) -> None:
        """Refuse a new call if too many are open or stalled.

        A stalled call is one whose client has stopped reading. The transport keeps it until the client reads or leaves,
        so the only way to bound their memory is to take no more.
        """
        limits = self.limits
        cutoff = time.monotonic() - limits.patience
        stalled = {call: call.held for call, since in self.sending.copy().items() if since < cutoff}
        held_by_peer = sum(held for call, held in stalled.items() if call.peer == peer)
        if held_by_peer > limits.stalled_bytes_per_peer:
            raise QueueFull("this connection has too many streams that it does not read: read or cancel them")
        if sum(stalled.values()) > limits.stalled_bytes:
            raise QueueFull("the server holds too many streams that their clients do not read")
        running = max_running(engine)
        waiting = engine.config.options.max_queued_requests
        if self.open_calls - len(stalled) > running + waiting + limits.spare_calls:
            raise QueueFull(f"the queue is full: {running} requests may run, and {waiting} wait")


class Call:
    """One client's request, from its admission until its response has been sent."""

    def __init__(self, frontend: Frontend, engine: EngineClient, peer: str, request_bytes: int, caller: str) -> None:
        self.engine = engine
        self.peer = peer
        self.caller = caller
        self._frontend = frontend
        self._executor = _large_work if request_bytes > _LARGE else None
        self._request_bytes = request_bytes
        self._base = _CALL_BYTES + _REQUEST_GROWTH * request_bytes
        self._kept: Iterable[Output] = ()

    @property
    def held(self) -> int:
        """About how many bytes it keeps while its reader stalls, apart from the backlog."""
        return self._base + sum(map(size_of, tuple(self._kept)))  # A copy: its own loop may be changing it.

    def pieces(self, request: Request) -> AsyncGenerator[Output, None]:
        own = replace(request, caller=self.caller)
        return stream_request(self.engine, own, self._frontend.backlog, executor=self._executor)

    def stream(self, requests: Sequence[Request]) -> Stream:
        own = [replace(request, caller=self.caller) for request in requests]
        return Stream(self.engine, own, self._frontend.backlog, self._executor)

    async def run(self, work: Callable[[], _T], outputs: Iterable[Output] = ()) -> _T:
        """Run `work` on another thread, so that other streams go on. The size of `outputs` picks the pool.

        A small call that is alone holds up nobody, and saves two wake-ups of a thread by doing it here.
        """
        output_bytes = sum(map(size_of, outputs))
        if self._frontend.open_calls == 1 and max(self._request_bytes, output_bytes) <= _SMALL:
            return work()
        executor = _large_work if output_bytes > _LARGE else self._executor
        return await asyncio.get_running_loop().run_in_executor(executor, work)

    async def send(self, writing: Awaitable[object], kept: Iterable[Output] = ()) -> None:
        """Wait for a write to the client. `kept` is what stays in memory until it ends."""
        self._kept = kept
        self._frontend.sending[self] = time.monotonic()
        try:
            await writing
        finally:
            del self._frontend.sending[self]
