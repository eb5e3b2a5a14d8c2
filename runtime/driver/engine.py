"""The engine: one thread that owns the scheduler, between callers on any thread and the ranks."""

import atexit
import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from enfilade.runtime.chat.tokenizer import Tokenizer, load_tokenizer, with_tokenizer_eos
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.driver.answers import Answer, Sink
from enfilade.runtime.driver.blame import STRIKES, CrashBlame
from enfilade.runtime.driver.garbage import collect_less_often
from enfilade.runtime.driver.guides import GATHERING, Guides
from enfilade.runtime.driver.intake import Intake
from enfilade.runtime.driver.loading_bar import Bar, LoadingBar
from enfilade.runtime.driver.receipts import Receipts
from enfilade.runtime.driver.recovery import Recovery
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.same_sums import SameSums
from enfilade.runtime.driver.same_weights import SameWeights
from enfilade.runtime.driver.scheduler import Scheduler
from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.driver.startup import bring_back, bring_up, draft_length_for, make_ranks, rank_status, worker_spec
from enfilade.runtime.driver.trace import RoundTrace
from enfilade.runtime.driver.watchdog import Watchdog
from enfilade.runtime.driver.watching import RankStatus, ReplicaStatus, Stats, read_stats
from enfilade.runtime.errors import EnfiladeError, EngineClosed, GenerationError, RankFailure
from enfilade.runtime.steps import Step, StepResult

_log = logging.getLogger("enfilade")
_TICK = 0.25
"""The most seconds for which the engine's thread sleeps."""


class Engine(Intake[Answer]):
    """Starts its ranks when it is made, and holds them until `close`. Every method is safe on any thread."""

    def __init__(self, settings: EngineOptions | EngineConfig) -> None:
        self.config = config = settings if isinstance(settings, EngineConfig) else resolve(settings)
        options = config.options
        super().__init__(options)
        self._rebuilding: RankFailure | None = None

        # Only for the engine's thread.
        self._answers: dict[Seq, Answer] = {}
        self._generated = 0
        self._receipts = Receipts(config.num_ranks)
        self._watchdog = Watchdog(options.step_timeout, on_cpu=config.device == "cpu")
        self._trace = RoundTrace(options.trace_rounds)

        self._bar = self._make_bar()
        self.ranks = make_ranks(config, self._on_event, lambda _: self._wake())
        try:
            with ThreadPoolExecutor(1) as pool:
                tokenizer = pool.submit(self._load_tokenizer)  # Its imports take as long as Ray's start.
                self._start_ranks()
            self.tokenizer = tokenizer.result()
            self.config = config = with_tokenizer_eos(config, self.tokenizer)
            draft_length = draft_length_for(config)
            self.capacity, self.weights, sums = self._bring_up()
        except BaseException:
            self.ranks.close()
            self._trace.close()
            raise
        collect_less_often(self.capacity.max_num_seqs)
        self._scheduler = Scheduler(self.capacity, options.pipeline_parallel_size, draft_length)
        self._blame = CrashBlame(self._scheduler)
        self.guides = Guides(config.model, self.tokenizer, self._scheduler.masks, self._inbox.put)
        ready_again = partial(bring_back, config, self.ranks, self.capacity, self.weights, sums)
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

    def stats(self) -> Stats:
        return read_stats(self._scheduler, self._open_count, self._generated)

    def _make_bar(self) -> Bar:
        return LoadingBar(self.config.options.show_progress)

    def _load_tokenizer(self) -> Tokenizer | None:
        return load_tokenizer(self.config)

    def _start_ranks(self) -> None:
        self.ranks.start(worker_spec(self.config))

    def _bring_up(self) -> tuple[Capacity, SameWeights, SameSums]:
        return bring_up(self.config, self.ranks, self._bar, self._settle_sums)

    def _settle_sums(self) -> SameSums:
        return SameSums(self.ranks, self.config.options.tensor_parallel_size, self.config.options.start_timeout)

    def _make_answers(self, request: Request, seqs: list[Seq], sink: Sink) -> list[Answer]:
        guides = self.guides.prepare(request.params, seqs)
        return [Answer(request, i, seq, self.tokenizer, sink, guide=guides[i]) for i, seq in enumerate(seqs)]

    def _clear_cache(self) -> None:
        self._scheduler.cache.clear()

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
        self._watchdog.on_failure()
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

    def _serve(self) -> None:
        try:
            self._loop()
        except Exception as error:
            _log.exception("The engine's thread failed")
            self._stop(EngineClosed(f"the engine failed: {type(error).__name__}: {error}"))
        if isinstance(self.failure, RankFailure):
            _log.error("The engine has stopped: %s", self.failure)
            _log.debug("The rank's error", exc_info=self.failure.__cause__)
        self._before_closing()
        answers = self._open_answers()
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
        gathering_masks = False
        while not self.failure:
            self._before_waiting()
            oldest = self._oldest_step()
            began = time.monotonic()
            self._run_inbox(GATHERING if gathering_masks else _TICK)
            if oldest == self._oldest_step():
                # A long gap counts as one tick, so that a driver that was suspended blames no rank.
                waited = min(time.monotonic() - began, _TICK)
                if verdict := self._watchdog.verdict_after(waited, self.ranks.hosts_working()):
                    self.ranks.fail(RankFailure(self.ranks.slowest(), f"is stuck: {verdict}"))
            if not self._rebuilding and (failure := self.ranks.failure):
                self._recover(failure)

            gathering_masks = self.guides.gathering() and scheduler.only_constrained_rounds()
            if self._rebuilding or gathering_masks:
                continue
            while step := scheduler.schedule():
                self._send(step)
            # Earlier stages apply a commit at their next step. When there is none, tell them to do it now.
            if not scheduler.in_flight and settled_step < scheduler.last_step:
                settled_step = scheduler.last_step
                self.ranks.cast("settle", settled_step)

    def _before_waiting(self) -> None:
        """The thread has done all that there was to do."""

    def _before_closing(self) -> None:
        """The engine has failed, and has yet to end its answers and its ranks."""

    def _send(self, step: Step) -> None:
        self._receipts.expect(step)
        self._watchdog.on_sent(step, time.monotonic())
        self.ranks.cast("step", step)
        for watcher in self.watchers:
            watcher.on_step(step.size)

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
            if answer.guide and answer.guide.first_masks:
                self._scheduler.masks.put(answer.seq, answer.guide.first_masks)
            elif answer.guide:
                self.guides.ask([(answer.guide, answer.seq, partial(self._end, [answer]))])

    def _on_report(self, take: Callable[..., None], *message: Any) -> None:
        """Hand a result or a receipt to `take`, and confirm the steps that are then complete."""
        take(*message)
        for result in self._receipts.complete():
            self._confirm(result)

    def _confirm(self, result: StepResult) -> None:
        oldest = self._oldest_step()
        if oldest is None or result.id < oldest:
            return  # The result is from before a failure.
        self._watchdog.on_result(time.monotonic())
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

    def _forget(self, answer: Answer) -> None:
        self._scheduler.remove(answer.seq)
        self._blame.forget(answer.seq)
        del self._answers[answer.seq]
        if answer.guide:
            self.guides.forget(answer.guide)
        super()._forget(answer)
