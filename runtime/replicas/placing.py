"""Keeps every open request on a replica that serves, and finds a request that keeps ending engines.

A request that is running when its replica fails gets a strike, and loses its strikes once it has got past the tokens
that were in flight. With one strike left it is a suspect, and is tried on a replica that holds nothing else meanwhile.
If that fails too, the request is given up. An engine does the same for its ranks, in `driver/blame.py`.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count

from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.driver.blame import STRIKES
from enfilade.runtime.driver.seqs import Capacity
from enfilade.runtime.errors import EnfiladeError, GenerationError
from enfilade.runtime.replicas.flights import Flight, RemoteAnswer
from enfilade.runtime.replicas.hosted import Job
from enfilade.runtime.replicas.replica import Replica, Strike
from enfilade.runtime.replicas.routing import Router

_JOBS_IN_MESSAGE = 1024
_log = logging.getLogger("enfilade")


class Placer:
    """For the dispatcher's thread. `end` delivers the last pieces of a request that no engine holds."""

    def __init__(
        self,
        config: EngineConfig,
        capacity: Capacity,
        replicas: Sequence[Replica],
        end: Callable[[Flight, EnfiladeError | None], None],
    ) -> None:
        self.answers: dict[int, RemoteAnswer] = {}
        """Those that are on a replica, by their keys."""
        self._replicas = replicas
        self._end = end
        self._max_model_len = capacity.max_model_len
        self._tokens_in_flight = (config.options.pipeline_parallel_size + 2) * (config.max_drafts + 1)
        self._router = Router(capacity) if len(replicas) > 1 else None
        self._keys = count(1)
        self._arrivals = count()
        self._waiting: dict[Flight, None] = {}
        self._suspects: dict[Flight, None] = {}
        """Those that wait for their trial."""
        self._on_trial: Flight | None = None
        self._court: Replica | None = None
        """The replica on which suspects are tried."""

    def add(self, flights: Iterable[Flight]) -> None:
        for flight in flights:
            flight.order = next(self._arrivals)
            self._waiting[flight] = None

    def abort(self, flight: Flight) -> None:
        """Its client may not have waited for the last strike, so the restarts that it may have caused do not count."""
        flight.aborted = True
        for excuse in flight.strikes:
            excuse()
        if flight.replica:
            flight.replica.process.send("end", [answer.key for answer in flight.answers], True)
        else:
            self._end(flight, None)

    def on_tokens(self, answer: RemoteAnswer) -> None:
        """Call it when an answer whose request has strikes has grown."""
        if len(answer.tokens) > answer.cleared_beyond:
            answer.flight.strikes = []
            if answer.flight is self._on_trial:
                self._on_trial = None

    def forget(self, answer: RemoteAnswer) -> None:
        """The answer has ended."""
        flight = answer.flight
        if replica := flight.replica:
            del self.answers[answer.key]
            replica.load -= 1
            # Only a request's last answer is noted, since hashing a long prompt for each would hold up every stream.
            if self._router and answer.tokens and len(flight.answers) == 1:
                self._router.note(replica.number, flight.prompt + answer.tokens, flight.salt)
        flight.answers.remove(answer)
        if not flight.answers:
            self._waiting.pop(flight, None)
            self._suspects.pop(flight, None)
            if flight is self._on_trial:
                self._on_trial = None

    def forget_cache(self, replica: Replica) -> None:
        if self._router:
            self._router.forget(replica.number)

    def evacuate(self, replica: Replica, cause: EnfiladeError, strike: Strike) -> None:
        """Take all requests from a replica that has failed."""
        flights = self._flights_on(replica)
        struck = [flight for flight in flights if flight.started] or flights
        culprit = self._on_trial if self._on_trial in struck else None
        for flight in struck:
            flight.strikes.append(strike)
            if flight.aborted:  # Its client left before the failure was noticed. See `abort`.
                strike()
            for answer in flight.answers:
                answer.cleared_beyond = max(answer.cleared_beyond, len(answer.tokens) + self._tokens_in_flight)
        if replica is self._court:
            self._court = self._on_trial = None
        self._recall(replica, flights)
        if culprit and culprit.answers:
            self._give_up(culprit, cause)

    def must_evacuate(self, replica: Replica) -> bool:
        """Whether a replica's requests are to leave while its ranks are rebuilt. If none serves, they wait there."""
        return replica is self._court or bool(replica.load and self._open_replicas())

    def place(self) -> None:
        """Send out what waits, as far as replicas can take it."""
        jobs: defaultdict[Replica, list[Job]] = defaultdict(list)
        if not self._on_trial:
            self._court = (self._court or self._open_court()) if self._suspects else None
            if self._court:
                self._recall(self._court, self._flights_on(self._court))
                self._on_trial = next(iter(self._suspects))
                del self._suspects[self._on_trial]
                jobs[self._court].append(self._assign(self._on_trial, self._court))
        if self._waiting and (replicas := self._open_replicas()):
            for flight in sorted(self._waiting, key=lambda flight: flight.order):
                replica = self._choose(flight, replicas)
                jobs[replica].append(self._assign(flight, replica))
            self._waiting.clear()
        for replica, own in jobs.items():
            for start in range(0, len(own), _JOBS_IN_MESSAGE):
                replica.process.send("run", own[start : start + _JOBS_IN_MESSAGE])

    def _open_replicas(self) -> dict[int, Replica]:
        return {each.number: each for each in self._replicas if each.state == "serving" and each is not self._court}

    def _choose(self, flight: Flight, replicas: dict[int, Replica]) -> Replica:
        if self._router is None:
            return self._replicas[0]
        pinned = flight.request.data_parallel_rank
        if pinned is not None and pinned in replicas:
            self._router.note(pinned, flight.prompt, flight.salt)
            return replicas[pinned]
        loads = {number: replica.load for number, replica in replicas.items()}
        return replicas[self._router.choose(flight.prompt, flight.salt, loads)]

    def _assign(self, flight: Flight, replica: Replica) -> Job:
        flight.replica = replica
        replica.load += len(flight.answers)
        for answer in flight.answers:
            answer.key, answer.replica = next(self._keys), replica.number
            self.answers[answer.key] = answer
        return flight.job(self._max_model_len)

    def _flights_on(self, replica: Replica) -> list[Flight]:
        return list({answer.flight: None for answer in self.answers.values() if answer.flight.replica is replica})

    def _recall(self, replica: Replica, flights: Sequence[Flight]) -> None:
        """They wait again. What the replica still sends of them is ignored."""
        keys = [answer.key for flight in flights for answer in flight.answers]
        if replica.state in ("serving", "recovering"):
            replica.process.send("end", keys, False)
        for key in keys:
            del self.answers[key]
        replica.load -= len(keys)
        for flight in flights:
            flight.replica, flight.started = None, False
            if flight.aborted:
                self._end(flight, None)
            elif len(flight.strikes) >= STRIKES - 1:
                self._suspects[flight] = None
            else:
                self._waiting[flight] = None

    def _open_court(self) -> Replica | None:
        """The least loaded replica. The last one that serves is spared if another is on its way."""
        serving = self._open_replicas().values()
        is_one_coming = any(replica.state in ("starting", "recovering") for replica in self._replicas)
        if len(serving) < 1 + is_one_coming:
            return None
        return min(serving, key=lambda replica: replica.load)

    def _give_up(self, culprit: Flight, cause: EnfiladeError) -> None:
        error = GenerationError(f"engines failed {STRIKES} times while they ran this request; at last {cause}")
        _log.error("Request %r is given up: %s", culprit.request.request_id, error)
        for excuse in culprit.strikes:
            excuse()
        self._end(culprit, error)
        for flight in list(self._suspects):  # Those that were only beside it need no trial, unless it happens again.
            flight.strikes = [each for each in flight.strikes if each not in culprit.strikes] or flight.strikes[:1]
            if len(flight.strikes) < STRIKES - 1:
                self._waiting[flight] = self._suspects.pop(flight)
