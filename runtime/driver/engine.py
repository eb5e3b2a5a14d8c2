"""The engine: one thread that owns the scheduler, between callers on any thread and the ranks."""

import atexit
import hashlib
import logging
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from enfilade.parallel.executor.group import WorkerSpec
from enfilade.runtime.chat.tokenizer import load_tokenizer, with_tokenizer_eos
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.driver.answers import Answer, Sink
from enfilade.runtime.driver.blame import STRIKES, CrashBlame
from enfilade.runtime.driver.guides import GATHERING, Guides
from enfilade.runtime.driver.loading_bar import LoadingBar
from enfilade.runtime.driver.receipts import Receipts
from enfilade.runtime.driver.recovery import Recovery
from enfilade.runtime.driver.requests import Request, check_types, make_seqs
from enfilade.runtime.driver.scheduler import Scheduler
from enfilade.runtime.driver.seeds import Seeds
from enfilade.runtime.driver.seqs import Seq
from enfilade.runtime.driver.startup import bring_back, bring_up, draft_length_for, make_ranks, rank_status
from enfilade.runtime.driver.trace import RoundTrace
from enfilade.runtime.driver.watching import RankStatus, ReplicaStatus, Stats, Watcher, read_stats
from enfilade.runtime.errors import EnfiladeError, EngineClosed, GenerationError, InvalidRequest, QueueFull, RankFailure
from enfilade.runtime.results import Output
from enfilade.runtime.steps import StepResult

_log = logging.getLogger("enfilade")
_TICK = 0.25
"""The most seconds for which the engine's thread sleeps."""


class Engine:
    """Starts its ranks when it is made, and holds them until `close`. Every method is safe on any thread."""

    def __init__(self, settings: EngineOptions | EngineConfig) -> None:
        self.config = config = settings if isinstance(settings, EngineConfig) else resolve(settings)
        options = config.options
        self.failure: EnfiladeError | None = None
        """Why the engine serves no more, once it does not."""
        self.watchers: list[Watcher] = []
        self._rebuilding: RankFailure | None = None
        self._inbox: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        """Work for the engine's thread. Other threads reach the scheduler only through this."""

        # Shared with the callers' threads, under the lock.
        self._lock = threading.Lock()
        self._open: dict[tuple[str, str], list[Answer]] = {}
        """The unfinished answers, by caller and request id."""
        self._open_count = 0
        self._seeds = Seeds(options.seed)
        self._cache_resets: Counter[str] = Counter()

        # Only for the engine's thread.
        self._answers: dict[Seq, Answer] = {}
        self._generated = 0
        self._receipts = Receipts(config.num_ranks)
        self._trace = RoundTrace(options.trace_rounds)

        self._bar = LoadingBar(options.show_progress)
        self.ranks = make_ranks(config, self._on_event, lambda _: self._wake())
        try:
            with ThreadPoolExecutor(1) as pool:
                tokenizer = pool.submit(load_tokenizer, config)  # Its imports take as long as Ray's start.
                self.ranks.start(WorkerSpec(options.worker_cls, config))
            self.tokenizer = tokenizer.result()
            self.config = config = with_tokenizer_eos(config, self.tokenizer)
            draft_length = draft_length_for(config)
            self.capacity, weights, sums = bring_up(config, self.ranks, self._bar)
        except BaseException:
            self.ranks.close()
            self._trace.close()
            raise
        self._scheduler = Scheduler(self.capacity, options.pipeline_parallel_size, draft_length)
        self._blame = CrashBlame(self._scheduler)
        self.guides = Guides(config.model, self.tokenizer, self._scheduler.masks, self._inbox.put)
        ready_again = partial(bring_back, config, self.ranks, self.capacity, weights, sums)
        self._recovery = Recovery(config, self.ranks, ready_again, self._on_rebuilt)
        self._thread = threading.Thread(target=self._serve, name="enfilade-engine", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # After Ray's hooks, so that it runs before them.

    @property
    def trouble(self) -> EnfiladeError | None:
        """Why no step can run now. Unless it is `failure`, the ranks are being rebuilt, and requests wait."""
        return self.failure or self.ranks.failure or self._rebuilding

    @property
    def restarts(self) -> int:
        return self._recovery.restarts

    def rank_status(self) -> list[RankStatus]:
        return rank_status(self.config, self.ranks)

    def replica_status(self) -> list[ReplicaStatus]:
        trouble = self.trouble
        status = ReplicaStatus(0, os.getpid(), "serving", "", 0, self.restarts, self.stats(), self.rank_status())
        if trouble:
            status = status._replace(state="failed" if self.failure else "recovering", trouble=str(trouble))
        return [status]

    def submit(self, requests: Sequence[Request], sink: Sink, *, bounded: bool = True) -> list[list[int]]:
        """Queue all the requests, or raise and queue none. Returns their prompts' ids.

        `sink` gets each answer's pieces in order, and the last has a `finish_reason`, whatever happens to the engine.
        With `bounded`, a queue that would pass `max_queued_requests` raises `QueueFull`. A new grammar is
        compiled before this returns, which may take seconds.
        """
        for request in requests:
            check_types(request)
        self._check_room(requests, bounded)  # Before any work on them, and again when they are ready.
        groups: dict[tuple[str, str], list[Answer]] = {}
        for number, request in enumerate(requests):
            try:
                seqs = make_seqs(request, self.config, self.capacity.max_model_len, self.tokenizer)
                guides = self.guides.prepare(request.params, seqs)
            except InvalidRequest as error:
                if self.failure:  # The compile was cut short.
                    raise self.failure.with_traceback(None) from None
                raise InvalidRequest(f"prompt {number}: {error}" if len(requests) > 1 else str(error)) from None
            if (request.caller, request.request_id) in groups:
                raise InvalidRequest(f"the request id {request.request_id!r} is used twice")
            groups[request.caller, request.request_id] = [
                Answer(request, i, seq, self.tokenizer, sink, guide=guides[i]) for i, seq in enumerate(seqs)
            ]
        answers = [answer for group in groups.values() for answer in group]
        prompts = [list(group[0].seq.tokens) for group in groups.values()]
        with self._lock:
            self._check_room(requests, bounded)
            for request, group in zip(requests, groups.values(), strict=True):
                self._accept(request, [answer.seq for answer in group])
            self._open |= groups
            self._open_count += len(answers)
            self._inbox.put(partial(self._add, answers))
        return prompts

    def abort(self, request_id: str, sink: Sink | None = None, *, caller: str = "") -> None:
        """End the answers of a caller's request with the reason "abort". An unknown id is ignored.

        With `sink`, only if the request was submitted with it: the id may have ended and been used again.
        """
        with self._lock:
            answers = self._open.get((caller, request_id))
            if answers and sink in (None, answers[0].sink):
                self._inbox.put(partial(self._end, list(answers), None))

    def reset_prefix_cache(self, caller: str = "") -> None:
        """Requests submitted after this find nothing that was cached before it. With `caller`, only its requests."""
        if caller:
            with self._lock:
                self._cache_resets[caller] += 1  # Its salts change, and what was cached under the old ones ages out.
        else:
            self._inbox.put(self._scheduler.cache.clear)

    def stats(self) -> Stats:
        return read_stats(self._scheduler, self._open_count, self._generated)

    def close(self) -> None:
        """Fail what is still running, and end the ranks."""
        self._stop(EngineClosed("the engine is shut down"))
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def close_soon(self) -> None:
        """Like `close`, but it takes no lock and does not wait, so a finalizer or a signal handler may call it."""
        self._inbox.put(self.close)

    def _check_room(self, requests: Sequence[Request], bounded: bool) -> None:
        if self.failure:
            raise self.failure.with_traceback(None)
        if taken := [each.request_id for each in requests if (each.caller, each.request_id) in self._open]:
            raise InvalidRequest(f"the request id {taken[0]!r} is in use")
        if not bounded:
            return
        answers = sum(request.params.n for request in requests)
        running = self.capacity.max_num_seqs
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

    def _on_event(self, rank: int, kind: str, data: Any) -> None:
        if kind == "result":
            self._inbox.put(partial(self._on_report, self._receipts.on_result, StepResult(*data)))
        elif kind == "receipt":
            self._inbox.put(partial(self._on_report, self._receipts.on_receipt, rank, *data))
        elif kind == "error":
            self.ranks.fail(RankFailure(rank, data))
        else:
            self._bar.on_event(rank, kind, data)

    def _recover(self, failure: RankFailure) -> None:
        self._rebuilding = failure
        self._receipts.clear()
        restart = self.restarts + 1
        culprit = self._blame.on_failure(restart)
        if culprit:
            error = GenerationError(f"the ranks failed {STRIKES} times while they ran this request; at last {failure}")
            blamed = self._answers[culprit]
            _log.error("Request %r is given up: %s", blamed.request_id, error)
            self._end(list(self._open[blamed.caller, blamed.request_id]), error)
        try:
            self._recovery.begin(failure)
        except RankFailure as final:
            self._stop(final)
        if culprit:
            self._recovery.excuse([restart])

    def _on_rebuilt(self, failure: RankFailure | None) -> None:
        if failure:
            self._stop(failure)
        else:
            self._inbox.put(self._resume)

    def _resume(self) -> None:
        self._blame.add_canary()
        self._rebuilding = None

    def _stop(self, cause: EnfiladeError) -> None:
        with self._lock:
            self.failure = self.failure or cause
        self._wake()

    def _wake(self) -> None:
        self._inbox.put(lambda: None)

    def _serve(self) -> None:
        try:
            self._loop()
        except Exception as error:
            _log.exception("The engine's thread failed")
            self._stop(EngineClosed(f"the engine failed: {type(error).__name__}: {error}"))
        if isinstance(self.failure, RankFailure):
            _log.error("The engine has stopped: %s", self.failure)
            _log.debug("The rank's error", exc_info=self.failure.__cause__)
        with self._lock:
            answers = [answer for group in self._open.values() for answer in group]
        self._answers = {answer.seq: answer for answer in answers}
        self._end(answers, self.failure)
        self.guides.client.close()
        self.ranks.close()
        self._trace.close()
        self._scheduler.draft_length.acceptance.log()
        atexit.unregister(self.close)

    def _loop(self) -> None:
        scheduler = self._scheduler
        settled_step = 0
        waited = 0.0  # For the result of the oldest step in flight.
        gathering_masks = False
        while not self.failure:
            oldest = self._oldest_step()
            began = time.monotonic()
            self._run_inbox(GATHERING if gathering_masks else _TICK)
            if oldest is None or oldest != self._oldest_step():
                waited = 0.0
            else:
                # A long gap counts as one tick, so that a driver that was suspended blames no rank.
                waited += min(time.monotonic() - began, _TICK)
            if waited > self.config.options.step_timeout:
                self.ranks.fail(RankFailure(self.ranks.slowest(), f"is stuck: a step has taken {waited:.0f} s"))
            if not self._rebuilding and (failure := self.ranks.failure):
                self._recover(failure)

            gathering_masks = self.guides.gathering() and scheduler.only_constrained_rounds()
            if self._rebuilding or gathering_masks:
                continue
            while step := scheduler.schedule():
                self._receipts.expect(step)
                self.ranks.cast("step", step)
                for watcher in self.watchers:
                    watcher.on_step(len(step.rounds) * step.width + sum(chunk.size for chunk in step.chunks))
            # Earlier stages apply a commit at their next step. When there is none, tell them to do it now.
            if not scheduler.in_flight and settled_step < scheduler.last_step:
                settled_step = scheduler.last_step
                self.ranks.cast("settle", settled_step)

    def _run_inbox(self, timeout: float) -> None:
        """Wait for work, and do all that has come."""
        try:
            self._inbox.get(timeout=timeout)()
            for _ in range(self._inbox.qsize()):
                self._inbox.get_nowait()()
        except queue.Empty:
            pass

    def _oldest_step(self) -> int | None:
        """The id of the step whose result comes next."""
        in_flight = self._scheduler.in_flight
        return in_flight[0][0].id if in_flight else None

    def _add(self, answers: list[Answer]) -> None:
        for answer in answers:
            self._answers[answer.seq] = answer
            self._scheduler.add(answer.seq)
            if answer.guide:
                self._scheduler.masks.put(answer.seq, answer.guide.first_masks)

    def _on_report(self, take: Callable[..., None], *message: Any) -> None:
        """Hand a result or a receipt to `take`, and confirm the steps that are then complete."""
        take(*message)
        for result in self._receipts.complete():
            self._confirm(result)

    def _confirm(self, result: StepResult) -> None:
        oldest = self._oldest_step()
        if oldest is None or result.id < oldest:
            return  # The result is from before a failure.
        guided = []
        traced = self.config.options.trace_rounds
        for progress in self._blame.on_progress(self._scheduler.confirm(result)):
            answer = self._answers[progress.seq]
            if traced:
                answer.trace(progress, self._trace)
            try:
                piece = answer.advance(progress)
            except Exception as error:
                piece = answer.end(GenerationError(f"the answer could not be decoded: {error}"))
            self._generated += len(piece.token_ids)
            self._deliver(answer, piece)
            if answer.guide and not piece.finish_reason:
                guided.append((answer.guide, answer.seq, partial(self._end, [answer])))
        if guided:
            self.guides.ask(guided)

    def _end(self, answers: list[Answer], error: EnfiladeError | None) -> None:
        for answer in answers:
            if answer.seq in self._answers:
                self._recovery.excuse(self._blame.strikes(answer.seq))
                self._deliver(answer, answer.end(error))

    def _deliver(self, answer: Answer, piece: Output) -> None:
        if piece.finish_reason:
            self._forget(answer)
        times = answer.times(piece)
        for watcher in self.watchers:
            watcher.on_piece(piece, times)
        try:
            answer.sink(piece)
        except Exception:
            _log.debug("A sink raised, so its request is aborted", exc_info=True)
            self.abort(answer.request_id, answer.sink, caller=answer.caller)

    def _forget(self, answer: Answer) -> None:
        self._scheduler.remove(answer.seq)
        self._blame.forget(answer.seq)
        del self._answers[answer.seq]
        if answer.guide:
            self.guides.forget(answer.guide)
        with self._lock:
            self._open_count -= 1
            key = answer.caller, answer.request_id
            self._open[key].remove(answer)
            if not self._open[key]:
                del self._open[key]
