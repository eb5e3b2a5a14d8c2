"""Runs one engine in its process: starts it, takes the server's messages, and shows that it is alive."""

import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from enfilade.runtime.driver.mask_client import Rules
from enfilade.runtime.errors import EnfiladeError, EngineClosed, InvalidRequest
from enfilade.runtime.replicas import wire
from enfilade.runtime.replicas.hosted import Brief, HostedEngine, Job
from enfilade.runtime.replicas.link import HEARTBEAT_SECONDS, Link

_INTERRUPT = signal.SIGUSR1
_CLOSE_TIMEOUT = 10.0
_LARGE_BYTES = 2**18
"""Requests of this size together may take seconds to unpack, so other messages do not wait for them."""
_log = logging.getLogger("enfilade")


class Host:
    _engine: HostedEngine

    def __init__(self, link: Link, brief: Brief) -> None:
        self._link = link
        self._brief = brief
        self._is_closing = False
        self._first_limits: Future[Sequence[Sequence[int]]] = Future()
        self._compiling = ThreadPoolExecutor(32, "enfilade-grammars")
        self._unpacking = ThreadPoolExecutor(1, "enfilade-large-requests")

    def run(self, serving: threading.Event) -> None:
        """On the main thread. It returns when the engine has ended."""
        signal.signal(_INTERRUPT, self._interrupt)
        with suppress(KeyboardInterrupt):
            threading.Thread(target=self._listen, name="enfilade-link", daemon=True).start()
            if self._start():
                serving.set()
                self._engine.wait()
            self._is_closing = True
        if hasattr(self, "_engine"):
            self._engine.close()

    def on_limits(self, limits: Sequence[Sequence[int]]) -> None:
        self._first_limits.set_result(limits)

    def on_run(self, written: Sequence[Sequence[Any]]) -> None:
        jobs = [Job(*job) for job in written]
        if sum(len(job.request) for job in jobs) < _LARGE_BYTES:
            self._engine.run(jobs)
        else:
            self._unpacking.submit(self._engine.run, jobs)

    def on_end(self, keys: Sequence[int], excused: bool) -> None:
        self._engine.end(keys, excused)
        self._unpacking.submit(self._engine.end, keys, excused)  # For those that are still being unpacked.

    def on_excuse(self, restart: int) -> None:
        self._engine.excuse(restart)

    def on_reset_prefix_cache(self) -> None:
        self._engine.reset_prefix_cache()

    def on_compile(self, key: int, rules: Sequence[Any]) -> None:
        self._compiling.submit(self._compile, key, Rules(*rules))

    def on_close(self) -> None:
        signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)

    def _interrupt(self, *_: object) -> None:
        """On the main thread. An engine that is still starting is unwound, and so ends its ranks."""
        was_closing, self._is_closing = self._is_closing, True
        if hasattr(self, "_engine"):
            self._engine.close_soon()
        elif not was_closing:
            raise KeyboardInterrupt

    def _start(self) -> bool:
        os.environ.clear()
        os.environ.update(self._brief.environment)
        try:
            self._engine = engine = HostedEngine(self._link, self._brief, self._first_limits)
            if self._brief.capacity:
                engine.try_ranks()
        except Exception as error:
            if not (self._is_closing or isinstance(error, EnfiladeError | OSError)):
                _log.exception("The engine could not start")
            self._link.send("failed", wire.write_error(_as_ours(error)))
            return False
        gc.freeze()  # Otherwise each full collection would pause every stream while it walks the imported modules.
        self._beat()
        self._link.send("ready", engine.capacity, engine.weights.reads)
        threading.Thread(target=self._keep_beating, name="enfilade-heartbeat", daemon=True).start()
        return True

    def _listen(self) -> None:
        try:
            for kind, *arguments in self._link.messages():
                getattr(self, f"on_{kind}")(*arguments)
        except Exception:
            _log.exception("The engine could not read a message")
        self.on_close()
        time.sleep(_CLOSE_TIMEOUT)
        os._exit(1)

    def _compile(self, key: int, rules: Rules) -> None:
        refusal = None
        try:
            self._engine.guides.compile(rules)
        except InvalidRequest as error:
            refusal = error
        if not self._engine.failure:  # Or else the compile was cut short, and the server asks another engine.
            self._link.send("compiled", key, wire.write_error(refusal))

    def _keep_beating(self) -> None:
        """A beat vouches for the engine's thread, so an engine that is deadlocked falls silent too."""
        while self._engine.turned.wait():
            self._engine.turned.clear()
            self._beat()
            time.sleep(HEARTBEAT_SECONDS)

    def _beat(self) -> None:
        self._link.send("beat", self._engine.restarts, self._engine.rank_status())


def _as_ours(error: Exception) -> EnfiladeError:
    if isinstance(error, EnfiladeError):
        return error
    if isinstance(error, OSError):
        return EnfiladeError(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    return EngineClosed(f"the engine failed: {type(error).__name__}: {error}")
