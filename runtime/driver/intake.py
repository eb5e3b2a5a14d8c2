"""The callers' side of an engine, or of several: checks, the queue's bound, request ids, seeds and salts."""

import hashlib
import logging
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.driver.answers import Answer, Sink
from enfilade.runtime.driver.requests import Request, check_types, make_seqs
from enfilade.runtime.driver.seeds import Seeds
from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.driver.watching import Watcher
from enfilade.runtime.errors import EnfiladeError, EngineClosed, InvalidRequest, QueueFull
from enfilade.runtime.results import Output

_A = TypeVar("_A", bound=Answer)
_log = logging.getLogger("enfilade")


class Intake(ABC, Generic[_A]):
    """Takes requests on any thread, and hands their answers to the one thread that serves them."""

    config: EngineConfig
    capacity: Capacity
    tokenizer: Tokenizer | None
    _thread: threading.Thread

    def __init__(self, options: EngineOptions, replicas: int = 1) -> None:
        self.failure: EnfiladeError | None = None
        """Why it serves no more, once it does not."""
        self.watchers: list[Watcher] = []
        self._replica_count = replicas
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        """Work for the serving thread. Other threads reach its state only through this."""

        # Shared with the callers' threads, under the lock.
        self._lock = threading.Lock()
        self._open: dict[tuple[str, str], list[_A]] = {}
        """The unfinished answers, by caller and request id."""
        self._open_count = 0
        self._seeds = Seeds(options.seed)
        self._cache_resets: Counter[str] = Counter()

    def submit(self, requests: Sequence[Request], sink: Sink, *, bounded: bool = True) -> list[list[int]]:
        """Queue all the requests, or raise and queue none. Returns their prompts' ids.

        `sink` gets each answer's pieces in order, and the last has a `finish_reason`, whatever happens to the engine.
        With `bounded`, a queue that would pass `max_queued_requests` raises `QueueFull`. A new grammar is
        compiled before this returns, which may take seconds.
        """
        for request in requests:
            check_types(request)
        self._check_room(requests, bounded)  # Before any work on them, and again when they are ready.
        groups: dict[tuple[str, str], list[_A]] = {}
        for number, request in enumerate(requests):
            try:
                seqs = make_seqs(request, self.config, self.capacity.max_model_len, self.tokenizer)
                group = self._make_answers(request, seqs, sink)
            except InvalidRequest as error:
                if self.failure:  # The compile was cut short.
                    raise self.failure.with_traceback(None) from None
                raise InvalidRequest(f"prompt {number}: {error}" if len(requests) > 1 else str(error)) from None
            if (request.caller, request.request_id) in groups:
                raise InvalidRequest(f"the request id {request.request_id!r} is used twice")
            groups[request.caller, request.request_id] = group
        answers = [answer for group in groups.values() for answer in group]
        prompts = [list(group[0].seq.tokens) for group in groups.values()]
        with self._lock:
            self._check_room(requests, bounded)
            for request, group in zip(requests, groups.values(), strict=True):
                self._accept(request, [answer.seq for answer in group])
            self._open |= groups
            self._open_count += len(answers)
            self._post(partial(self._add, answers))
        return prompts

    def abort(self, request_id: str, sink: Sink | None = None, *, caller: str = "") -> None:
        """End the answers of a caller's request with the reason "abort". An unknown id is ignored.

        With `sink`, only if the request was submitted with it: the id may have ended and been used again.
        """
        with self._lock:
            answers = self._open.get((caller, request_id))
            if answers and sink in (None, answers[0].sink):
                self._post(partial(self._end, list(answers), None))

    def reset_prefix_cache(self, caller: str = "") -> None:
        """Requests submitted after this find nothing that was cached before it. With `caller`, only its requests."""
        if caller:
            with self._lock:
                self._cache_resets[caller] += 1  # Its salts change, and what was cached under the old ones ages out.
        else:
            self._post(self._clear_cache)

    def close(self) -> None:
        """Fail what is still running, and end the ranks."""
        self._stop(EngineClosed("the engine is shut down"))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def close_soon(self) -> None:
        """Like `close`, but it takes no lock and does not wait, so a finalizer or a signal handler may call it."""
        self._post(self.close)

    @abstractmethod
    def _make_answers(self, request: Request, seqs: list[Seq], sink: Sink) -> list[_A]:
        """On the caller's thread. It may refuse the request."""

    @abstractmethod
    def _add(self, answers: list[_A]) -> None:
        """This and the next two run on the serving thread."""

    @abstractmethod
    def _end(self, answers: list[_A], error: EnfiladeError | None) -> None:
        """End those of the answers that are still open. With no error, they are aborted."""

    @abstractmethod
    def _clear_cache(self) -> None: ...

    def _post(self, work: Callable[[], object]) -> None:
        self._inbox.put(work)

    def _wake(self) -> None:
        self._post(lambda: None)

    def _stop(self, cause: EnfiladeError) -> None:
        with self._lock:
            self.failure = self.failure or cause
        self._wake()

    def _check_room(self, requests: Sequence[Request], bounded: bool) -> None:
        if self.failure:
            raise self.failure.with_traceback(None)
        if taken := [each.request_id for each in requests if (each.caller, each.request_id) in self._open]:
            raise InvalidRequest(f"the request id {taken[0]!r} is in use")
        if not bounded:
            return
        answers = sum(request.params.n for request in requests)
        running = self._replica_count * self.capacity.max_num_seqs
        waiting = self.config.options.max_queued_requests
        most = running + waiting
        if answers > most:
            raise InvalidRequest(f"{answers} answers are asked for, and the engine never holds more than {most}")
        if self._open_count + answers > most:
            raise QueueFull(f"the queue is full: {running} requests may run, and {waiting} wait")

    def _accept(self, request: Request, seqs: list[Seq]) -> None:
        """Give the sequences their seeds, and the salt that keeps callers from sharing cached prefixes."""
        self._seeds.assign(seqs, request.params.seed, request.caller)
        owner = request.caller, self._cache_resets[request.caller], request.params.cache_salt
        salt = hashlib.sha256(ascii(owner).encode()).digest()
        for seq in seqs:
            seq.salt = salt

    def _open_answers(self) -> list[_A]:
        with self._lock:
            return [answer for group in self._open.values() for answer in group]

    def _deliver(self, answer: _A, piece: Output, now: float | None = None) -> None:
        if piece.finish_reason:
            self._forget(answer)
        times = answer.times(piece, now or time.monotonic())
        for watcher in self.watchers:
            watcher.on_piece(piece, times)
        try:
            answer.sink(piece)
        except Exception:
            _log.debug("A sink raised, so its request is aborted", exc_info=True)
            self.abort(answer.request_id, answer.sink, caller=answer.caller)

    def _forget(self, answer: _A) -> None:
        with self._lock:
            self._open_count -= 1
            key = answer.caller, answer.request_id
            self._open[key].remove(answer)
            if not self._open[key]:
                del self._open[key]
