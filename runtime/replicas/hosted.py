"""An engine whose requests come from a server in another process, and whose pieces go back there."""

import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.driver.answers import Answer
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.guides import rules_of
from enfilade.runtime.driver.loading_bar import Bar
from enfilade.runtime.driver.requests import make_seqs
from enfilade.runtime.driver.same_sums import SameSums
from enfilade.runtime.driver.same_weights import SameWeights
from enfilade.runtime.driver.seqs import Capacity
from enfilade.runtime.driver.startup import bring_up, bring_up_again, worker_spec
from enfilade.runtime.driver.watching import Stats
from enfilade.runtime.errors import GenerationError, RankFailure
from enfilade.runtime.replicas import wire
from enfilade.runtime.replicas.identity import Identity
from enfilade.runtime.replicas.link import BarRelay, Link
from enfilade.runtime.replicas.wire_requests import unpack_request
from enfilade.runtime.results import Output
from enfilade.runtime.steps import Step


class Brief(NamedTuple):
    """All that an engine's process is told before it starts."""

    identity: Identity
    capacity: Capacity | None
    """That of the engine that it replaces."""
    environment: Mapping[str, str]
    """All its variables. Some give it its GPU or its Ray."""
    log_level: int
    replica: int


class Job(NamedTuple):
    """A request, as far as it has come."""

    request: bytes
    salt: bytes
    unseeded: bool
    max_model_len: int
    """The least of all replicas, so that an answer's limit is the same on each."""
    answers: Sequence[tuple[int, int, int, list[int], int | None]]
    """(key, index, seed, delivered tokens, cached tokens) of those that are unfinished."""


class HostedEngine(Engine):
    """The server has checked each request, and chosen its seeds and its salt. A key names an answer to both."""

    def __init__(self, link: Link, brief: Brief, first_limits: Future[Sequence[Sequence[int]]]) -> None:
        """`first_limits` gets the all-reduce's limits, once replica 0 has chosen them."""
        self._first_limits = first_limits
        self._link = link
        self._brief = brief
        self.turned = threading.Event()
        """Set each time the engine's thread has done its work, which is several times a second unless it is stuck."""

        # Only for the engine's thread.
        self._by_key: dict[int, Answer] = {}
        self._keys: dict[Answer, int] = {}
        self._pieces: list[Sequence[Any]] = []
        self._admitted: list[int] = []
        self._reported: RankFailure | None = None
        self._steps: list[int] = []
        """The sizes of those that the server has not heard of."""
        self._stats_sent: Stats | None = None
        super().__init__(brief.identity.config)

    def try_ranks(self) -> None:
        """Run a request of the engine's own, so that no client is blamed for a fault that hits every step."""
        queued = threading.Event()
        self._post(self._blame.add_canary)
        self._post(queued.set)
        while not (trouble := self.trouble):
            if queued.is_set() and not self._scheduler.isolated:
                return
            time.sleep(0.01)
        raise trouble

    def run(self, jobs: Iterable[Job]) -> None:
        """They reach the scheduler together."""
        answers: dict[int, Answer] = {}
        for job in jobs:
            try:
                answers |= self._answers_of(job)
            except Exception as cause:
                error = GenerationError(f"the engine could not take the request: {cause}")
                ends = [
                    wire.write_piece(key, Output("", 0, 0, finish_reason="error", error=error))
                    for key, *_ in job.answers
                ]
                self._post(partial(self._report_ends, ends))
        self._post(partial(self._take, answers))

    def end(self, keys: Sequence[int], excused: bool) -> None:
        """Abort answers. With `excused`, the rebuilds that they may have caused do not count."""
        self._post(partial(self._end_keys, keys, excused))

    def excuse(self, restart: int) -> None:
        self._recovery.excuse([restart])

    def wait(self) -> None:
        """Until it has failed or is closed, and its ranks have ended."""
        self._thread.join()

    def _make_bar(self) -> Bar:
        return BarRelay(self._link)

    def _load_tokenizer(self) -> Tokenizer | None:
        return self._brief.identity.load_tokenizer()

    def _start_ranks(self) -> None:
        room_timeout = self.config.options.restart_timeout if self._brief.capacity else None
        self.ranks.start(worker_spec(self.config), room_timeout)

    def _bring_up(self) -> tuple[Capacity, SameWeights, SameSums]:
        reads, capacity = self._brief.identity.reads, self._brief.capacity
        if capacity is None:
            return bring_up(self.config, self.ranks, self._bar, self._settle_sums, reads)
        return bring_up_again(self.config, self.ranks, capacity, self._settle_sums, reads)

    def _settle_sums(self) -> SameSums:
        options, limits = self.config.options, self._brief.identity.all_reduce_limits
        if limits is None and self._brief.replica and options.tensor_parallel_size > 1:
            limits = self._first_limits.result()
        sums = SameSums(self.ranks, options.tensor_parallel_size, options.start_timeout, limits)
        if limits is None and sums.limits:
            self._link.send("limits", sums.limits)
        return sums

    def _answers_of(self, job: Job) -> dict[int, Answer]:
        request = unpack_request(job.request)
        seqs = make_seqs(request, self.config, job.max_model_len, self.tokenizer)
        rules = rules_of(request.params, seqs[0].params.stop_ids) if request.params.structured_outputs else None
        answers = {}
        for key, index, seed, tokens, cached_tokens in job.answers:
            seq = seqs[index]
            seq.params = seq.params._replace(seed=seed, unseeded=job.unseeded)
            seq.salt, seq.cached_tokens = job.salt, cached_tokens
            guide = self.guides.guide(rules) if rules else None
            answers[key] = Answer(request, index, seq, self.tokenizer, partial(self._keep, key), guide=guide)
            if tokens:
                answers[key].resume(tokens)
        return answers

    def _take(self, answers: dict[int, Answer]) -> None:
        with self._lock:
            for answer in answers.values():
                self._open.setdefault((answer.caller, answer.request_id), []).append(answer)
            self._open_count += len(answers)
        self._by_key |= answers
        self._keys |= {answer: key for key, answer in answers.items()}
        self._add(list(answers.values()))

    def _end_keys(self, keys: Sequence[int], excused: bool) -> None:
        answers = [self._by_key[key] for key in keys if key in self._by_key]
        if not excused:
            for answer in answers:
                self._blame.forget(answer.seq)
        self._end(answers, None)

    def _report_ends(self, pieces: list[Sequence[Any]]) -> None:
        self._pieces += pieces

    def _keep(self, key: int, piece: Output) -> None:
        """The sink of every answer. When the engine fails, its answers do not: they go on elsewhere."""
        if not (self.failure and piece.error is self.failure):
            self._pieces.append(wire.write_piece(key, piece))

    def _forget(self, answer: Answer) -> None:
        super()._forget(answer)
        del self._by_key[self._keys.pop(answer)]

    def _send(self, step: Step) -> None:
        self._steps.append(step.size)
        if step.admissions:
            rows = {admission.row for admission in step.admissions}
            admitted = [self._answers.get(seq) for seq in self._scheduler.running if seq.row in rows]
            self._admitted += [self._keys[answer] for answer in admitted if answer]
            # If this process ends, the server suspects the answers that it knows to have begun, or else all of them.
            if self._pieces or len(self._admitted) < len(self._answers):
                self._report()
        super()._send(step)

    def _before_waiting(self) -> None:
        if self._pieces or self._steps or self.stats() != self._stats_sent:
            self._report()
        if self._rebuilding is not self._reported:
            self._reported = self._rebuilding
            self._link.send("trouble", wire.write_error(self._rebuilding), self.restarts)
        self.turned.set()

    def _before_closing(self) -> None:
        self._report()
        self._link.send("failed", wire.write_error(self.failure))

    def _report(self) -> None:
        """One message has all the pieces of a step."""
        pieces, admitted, steps = self._pieces, self._admitted, self._steps
        self._pieces, self._admitted, self._steps = [], [], []
        self._stats_sent = self.stats()
        self._link.send("turn", time.monotonic(), self._stats_sent, pieces, admitted, steps)
