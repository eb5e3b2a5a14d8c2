"""The `EngineClient` of engines in child processes. One thread, the dispatcher, sends to them and hears them all."""

import atexit
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

from enfilade.runtime.chat.tokenizer import with_tokenizer_eos
from enfilade.runtime.driver.answers import Sink
from enfilade.runtime.driver.guides import rules_of
from enfilade.runtime.driver.intake import Intake
from enfilade.runtime.driver.mask_client import Rules
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.seqs import Seq
from enfilade.runtime.driver.watching import ReplicaStatus, Stats
from enfilade.runtime.errors import EnfiladeError, EngineClosed
from enfilade.runtime.replicas import wire
from enfilade.runtime.replicas.compiles import Compiles
from enfilade.runtime.replicas.flights import Flight, RemoteAnswer
from enfilade.runtime.replicas.identity import Identity
from enfilade.runtime.replicas.placing import Placer
from enfilade.runtime.replicas.process import EngineProcess
from enfilade.runtime.replicas.replica import Replica, Strike, add_stats
from enfilade.runtime.replicas.sites import Sites
from enfilade.runtime.replicas.supervisor import Supervisor

_log = logging.getLogger("enfilade")


class Replicas(Intake[RemoteAnswer]):
    """It is made once every replica serves, and owns the processes. Every method is safe on any thread."""

    def __init__(self, identity: Identity, processes: Sequence[EngineProcess]) -> None:
        super().__init__(identity.config.options, len(processes))
        self.config = identity.config
        self._supervisor = Supervisor(identity, processes, self)
        self._replicas = self._supervisor.replicas
        self._compiles = Compiles(self._replicas)
        self._placer: Placer | None = None
        """There is one once all replicas have served."""
        self._rebuilds: dict[Replica, Strike] = {}
        """The replicas whose ranks are being rebuilt."""
        self._started = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="enfilade-dispatcher", daemon=True)
        self._thread.start()
        try:
            with ThreadPoolExecutor(1) as pool:
                tokenizer = pool.submit(identity.load_tokenizer)
                self._post(partial(self._supervisor.begin, Sites(identity.config)))
            self.tokenizer = tokenizer.result()
            self.config = with_tokenizer_eos(identity.config, self.tokenizer)
            while not self._started.wait(0.05):  # A signal to another thread would not end a longer wait.
                pass
            if self.failure:
                raise self.failure
        except BaseException:
            self.close()
            raise
        atexit.register(self.close)  # After Ray's hooks, so that it runs before them.

    @property
    def trouble(self) -> EnfiladeError | None:
        troubles = [replica.trouble for replica in self._replicas]
        return self.failure or (troubles[0] if all(troubles) else None)

    def stats(self) -> Stats:
        stats = add_stats([replica.stats() for replica in self._replicas])
        return stats._replace(waiting=max(0, self._open_count - stats.running))

    def replica_status(self) -> list[ReplicaStatus]:
        return [replica.status() for replica in self._replicas]

    # On the callers' threads.

    def _post(self, work: Callable[[], object]) -> None:
        super()._post(work)
        self._supervisor.wake()

    def _make_answers(self, request: Request, seqs: list[Seq], sink: Sink) -> list[RemoteAnswer]:
        if request.params.structured_outputs:
            self._compile(rules_of(request.params, seqs[0].params.stop_ids))
        return list(Flight(request, seqs, sink).answers)

    def _compile(self, rules: Rules) -> None:
        """Have an engine say whether a grammar can be used. If none is up, this waits for one."""
        verdict: Future[None] = Future()
        self._post(partial(self._compiles.add, rules, verdict))
        while not wait([verdict], 0.25).done:
            if self.failure:
                raise self.failure.with_traceback(None)
        verdict.result()

    # On the dispatcher's thread.

    def on_ready(self, replica: Replica) -> None:
        capacities = [each.capacity for each in self._replicas if each.capacity]
        if self._placer is None and len(capacities) == len(self._replicas):
            shortest = min(capacity.max_model_len for capacity in capacities)
            self.capacity = min(capacities, key=lambda capacity: capacity.num_pages)._replace(max_model_len=shortest)
            self._placer = Placer(self.config, self.capacity, self._replicas, self._end_flight)
            self._started.set()

    def on_lost(self, replica: Replica, cause: EnfiladeError, strike: Strike) -> None:
        assert self._placer
        self._rebuilds.pop(replica, None)
        self._compiles.take_back(replica)
        self._placer.forget_cache(replica)
        self._placer.evacuate(replica, cause, strike)

    def on_given_up(self, replica: Replica, failure: EnfiladeError) -> None:
        if self._placer is None or all(each.state == "failed" for each in self._replicas):
            self._stop(failure)
        else:
            _log.error("Replica %d is given up, and the others go on: %s", replica.number, failure)

    def on_message(self, replica: Replica, kind: str, arguments: Sequence[Any]) -> None:
        getattr(self, f"_on_{kind}")(replica, *arguments)

    def _on_turn(
        self, replica: Replica, now: float, stats: list[Any], pieces: list[Any], admitted: list[int], steps: list[int]
    ) -> None:
        replica.note_stats(stats)
        if not (placer := self._placer):
            return
        for written in pieces:
            if answer := placer.answers.get(written[0]):
                piece = answer.receive(written)
                replica.generated_tokens += len(piece.token_ids)
                if answer.flight.strikes:
                    placer.on_tokens(answer)
                self._deliver(answer, piece, now)
        for key in admitted:
            if answer := placer.answers.get(key):
                answer.flight.started = True
                answer.seq.scheduled_at = answer.seq.scheduled_at or now
        for size in steps if replica.state != "starting" else ():
            for watcher in self.watchers:
                watcher.on_step(size, replica.number)

    def _on_trouble(self, replica: Replica, error: Sequence[Any] | None, rebuild: int) -> None:
        if replica.state == "starting":  # Its first request has failed, so it is about to give up.
            return
        self._rebuilds.pop(replica, None)
        if error is None:
            replica.note_rebuilt()
            return
        self._rebuilds[replica] = replica.note_rebuilding(wire.read_error(error), rebuild)
        if self._placer:
            self._placer.forget_cache(replica)

    def _on_compiled(self, replica: Replica, key: int, refusal: Sequence[Any] | None) -> None:
        self._compiles.settle(key, wire.read_error(refusal) if refusal else None)

    def _add(self, answers: list[RemoteAnswer]) -> None:
        assert self._placer
        self._placer.add({answer.flight: None for answer in answers})

    def _end(self, answers: list[RemoteAnswer], error: EnfiladeError | None) -> None:
        assert self._placer
        for flight in {answer.flight: None for answer in answers}:
            if error:
                self._end_flight(flight, error)
            elif flight.answers and not flight.aborted:
                self._placer.abort(flight)

    def _end_flight(self, flight: Flight, error: EnfiladeError | None) -> None:
        for answer in list(flight.answers):
            self._deliver(answer, answer.last_piece(error, self.tokenizer))

    def _forget(self, answer: RemoteAnswer) -> None:
        assert self._placer
        self._placer.forget(answer)
        super()._forget(answer)

    def _clear_cache(self) -> None:
        assert self._placer
        self._placer.place()  # Requests that came before the reset go before it.
        for replica in self._replicas:
            self._placer.forget_cache(replica)
            if replica.state in ("serving", "recovering"):
                replica.process.send("reset_prefix_cache")

    def _serve(self) -> None:
        try:
            while not self.failure:
                self._supervisor.turn()
                for _ in range(self._inbox.qsize()):
                    self._inbox.get_nowait()()
                self._dispatch()
        except Exception as error:
            _log.exception("The dispatcher's thread failed")
            self._stop(EngineClosed(f"the engine failed: {type(error).__name__}: {error}"))
        self._started.set()
        try:
            if answers := self._open_answers():
                self._end(answers, self.failure)
        finally:
            self._supervisor.close()
            atexit.unregister(self.close)

    def _dispatch(self) -> None:
        if self._placer is None or self.failure:
            return
        for replica, strike in self._rebuilds.items():
            if replica.trouble and self._placer.must_evacuate(replica):
                self._placer.evacuate(replica, replica.trouble, strike)
        self._placer.place()
        self._compiles.ask()
