"""The server's choices when engines fail, with engines that the test plays."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from enfilade import EngineClosed, GenerationError, RankFailure, Request, SamplingParams
from enfilade.runtime.driver.requests import make_seqs
from enfilade.runtime.errors import CheckpointChanged
from enfilade.runtime.replicas import replica as replica_module
from enfilade.runtime.replicas.flights import Flight
from enfilade.runtime.replicas.placing import Placer
from enfilade.runtime.replicas.replica import Replica
from enfilade.runtime.replicas.routing import Router

ROWS, LENGTH, DEATH = 4, 60, EngineClosed("the engine died")


class Process:
    pid, used = 1, 0.0

    def __init__(self, _=None):
        self.queue = []

    def send(self, kind, *arguments):
        if kind == "run":
            self.queue += [answer[0] for job in arguments[0] for answer in job.answers]
        elif kind == "end":
            self.queue = [key for key in self.queue if key not in arguments[0]]

    def cpu_seconds(self):
        return self.used


@pytest.fixture
def replica_with(alone, monkeypatch):
    monkeypatch.setattr(replica_module, "EngineProcess", Process)

    def make(number=0, **options):
        replica = Replica(number, replace(alone.config.options, **options), Process())
        replica.note_ready(alone.capacity)
        return replica

    return make


@pytest.mark.parametrize("seed", range(40))
def test_requests_that_end_engines_are_given_up_alone_and_use_up_no_restart(alone, replica_with, seed):
    rng, ended = random.Random(seed), {}
    replicas = [replica_with(number, max_restarts=6) for number in range(rng.randint(1, 3))]

    def end(flight, error):
        assert flight not in ended
        ended[flight] = error
        placer.forget(flight.answers[0])

    def step(replica):
        running = [placer.answers[key] for key in replica.process.queue[:ROWS]]
        for answer in running:
            answer.flight.started = True
        if any(deadly_at.get(answer.flight) == len(answer.tokens) for answer in running):
            placer.evacuate(replica, DEATH, replica.note_lost(DEATH))
            assert replica.why_not_again(DEATH) is None
            return replica.restart()
        for answer in running:
            answer.tokens.append(0)
            if answer.flight.strikes:
                placer.on_tokens(answer)
            if len(answer.tokens) == LENGTH:
                replica.process.queue.remove(answer.key)
                end(answer.flight, None)

    placer = Placer(alone.config, alone.capacity, replicas, end)
    requests = [Request([number]) for number in range(16)]
    flights = [Flight(request, make_seqs(request, alone.config, 99, None), print) for request in requests]
    deadly_at = {flight: rng.randrange(LENGTH) for flight in rng.sample(flights, rng.randint(1, 2))}
    arriving = list(flights)
    for _ in range(5000):
        if arriving and rng.random() < 0.3:
            placer.add([arriving.pop()])
        placer.place()
        replica = rng.choice(replicas)
        if replica.state == "serving":
            step(replica)
        elif rng.random() < 0.1:
            replica.note_ready(alone.capacity)

    assert [ended[flight] is not None for flight in flights] == [flight in deadly_at for flight in flights]
    assert all(isinstance(ended[flight], GenerationError) for flight in deadly_at)
    assert sum(replica.engine_restarts for replica in replicas) < 4 * len(deadly_at)
    assert not placer.answers and not any(replica.load or replica._counted for replica in replicas)


def placed(placer, alone, request):
    flight = Flight(request, make_seqs(request, alone.config, 99, None), print)
    placer.add([flight])
    placer.place()
    return flight


def test_a_request_that_freezes_engines_uses_up_no_restart_though_its_client_leaves_first(alone, replica_with):
    replica = replica_with(max_restarts=1)
    placer = Placer(alone.config, alone.capacity, [replica], lambda flight, _: placer.forget(flight.answers[0]))
    for _ in range(3):
        flight = placed(placer, alone, Request([1]))
        placer.abort(flight)
        placer.evacuate(replica, DEATH, replica.note_lost(DEATH))
        assert replica.why_not_again(DEATH) is None and not flight.answers
        replica.restart()
        replica.note_ready(alone.capacity)


def test_the_prompt_of_many_answers_is_hashed_once_when_they_end(alone, replica_with, monkeypatch):
    noted = []
    monkeypatch.setattr(Router, "note", lambda _, replica, tokens, salt: noted.append(tokens))
    placer = Placer(alone.config, alone.capacity, [replica_with(0), replica_with(1)], print)
    for answer in list(placed(placer, alone, Request([1], SamplingParams(n=8))).answers):
        answer.tokens.append(answer.index)
        placer.forget(answer)
    assert noted == [[1, 7]]


def losses_survived(replica, cause, comes_up=True):
    for survived in range(50):
        replica.note_lost(cause)
        if failure := replica.why_not_again(cause):
            return survived, failure
        replica.restart()
        if comes_up:
            replica.note_ready(replica.capacity)
    return None, None


def test_restarts_are_bounded(replica_with, monkeypatch):
    assert losses_survived(replica_with(max_restarts=0), DEATH) == (0, DEATH)
    assert losses_survived(replica_with(), CheckpointChanged("a file has changed"))[0] == 0
    survived, failure = losses_survived(replica_with(max_restarts=2), RankFailure(1, "died"))
    assert (survived, type(failure), failure.rank) == (2, RankFailure, 1) and "2 restarts in ten minutes" in str(
        failure
    )

    clock = iter(range(0, 10**6, 400))
    monkeypatch.setattr(replica_module, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    assert losses_survived(replica_with(max_restarts=2), DEATH) == (None, None)
    survived, failure = losses_survived(replica_with(max_restarts=2), DEATH, comes_up=False)
    assert survived == 2 and "failed to start 2 times" in str(failure)


@pytest.mark.parametrize("excused_first", [False, True])
def test_excusing_a_rebuild_excuses_the_restart_that_it_ended_in(replica_with, excused_first):
    replica = replica_with(max_restarts=1)
    for _ in range(3):
        excuse = replica.note_rebuilding(RankFailure(0, "is stuck"), 1)
        if excused_first:
            excuse()
        replica.note_lost(DEATH)
        assert replica.why_not_again(DEATH) is None
        excuse()
        replica.restart()
        replica.note_ready(replica.capacity)


@pytest.mark.parametrize(("cpu_share", "seconds"), [(0, 8), (1, 300)])
def test_silence_is_a_fault_soon_only_if_the_process_does_no_work(replica_with, cpu_share, seconds):
    replica, waited = replica_with(), 0.25
    while not replica.frozen_after(0.25):
        waited += 0.25
        replica.process.used += 0.25 * cpu_share
    assert waited == seconds
