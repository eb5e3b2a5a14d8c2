"""The router, in front of real schedulers and prefix caches whose ranks only count."""

import random
from collections import Counter
from itertools import cycle, product

import pytest

from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.replicas.routing import Router
from enfilade.runtime.steps import Outcome, RowParams, StepResult
from tests.runtime.conversations import Conversations
from tests.runtime.test_scheduler import make_scheduler

SALT = b"salt"
IDLE = dict.fromkeys(range(4), 0)


def capacity_of(pages, snapshots=0, rows=32, caching=True):
    return Capacity(2048, rows, 2048, pages, 16, caching, snapshots)


def text(seed, length):
    return random.Random(seed).choices(range(1000), k=length)


def run_step(scheduler):
    """Returns the sequences that finish. Each round gives up to one token."""
    if not (step := scheduler.schedule()):
        return []
    _, seqs = scheduler.in_flight[0]
    outcomes = []
    for seq, _ in seqs[: step.num_sampled]:
        outcomes.append(Outcome([7], "length" if len(seq.tokens) + 1 == seq.params.limit else None, 0))
    ended = [each.seq for each in scheduler.confirm(StepResult(step.id, outcomes, [], [])) if each.finish]
    for seq in ended:
        scheduler.remove(seq)
    return ended


def hit_rate(capacity, replicas, clients, seed, round_robin=False):
    schedulers = [make_scheduler(capacity, 1) for _ in range(replicas)]
    router, turn, rng = Router(capacity), cycle(range(replicas)), random.Random(seed)
    workload = Conversations(seed, count=400, open_at_once=192)
    loads = dict.fromkeys(range(replicas), 0)
    while True:
        while sum(loads.values()) < clients and (prompt := workload.next_prompt()):
            replica = next(turn) if round_robin else router.choose(prompt, SALT, loads)
            loads[replica] += 1
            params = RowParams(len(prompt), len(prompt) + rng.randint(2, 6))
            schedulers[replica].add(Seq(list(prompt), params, salt=SALT))
        if not any(loads.values()):
            counts = sum((scheduler.cache.counts for scheduler in schedulers), Counter())
            return counts["prefix_cache_hits"] / counts["prefix_cache_queries"]
        for replica, scheduler in enumerate(schedulers):
            for seq in run_step(scheduler):
                loads[replica] -= 1
                router.note(replica, seq.tokens, SALT)
                workload.answered(seq.tokens[: seq.params.prompt_length], seq.tokens[seq.params.prompt_length :])


@pytest.mark.parametrize(
    ("snapshots", "clients", "seed"),
    [(0, 24, 0), *(pytest.param(*case, marks=pytest.mark.full) for case in product((0, 128), (1, 24, 96), (1,)))],
)
def test_four_replicas_hit_about_as_often_as_one_engine_with_all_their_cache(snapshots, clients, seed):
    pages = 512
    one = hit_rate(capacity_of(4 * pages, 4 * snapshots, rows=128), 1, clients, seed)
    ample = hit_rate(capacity_of(64 * pages, 64 * snapshots, rows=128), 1, clients, seed)
    routed = hit_rate(capacity_of(pages, snapshots), 4, clients, seed)
    round_robin = hit_rate(capacity_of(pages, snapshots), 4, clients, seed, round_robin=True)
    print(f"ample cache {ample:.1%}, one engine {one:.1%}, routed {routed:.1%}, round-robin {round_robin:.1%}")
    assert one < 0.95 * ample, "the cache is under no pressure"
    assert round_robin < 0.95 * one <= routed


@pytest.mark.parametrize("length", [40, 1000])
def test_a_burst_on_one_hot_prefix_spreads_evenly(length):
    router, loads = Router(capacity_of(2**16)), dict(IDLE)
    for number in range(64):
        loads[router.choose(text(0, length) + text(number + 1, 40), SALT, loads)] += 1
    assert min(loads.values()) >= 15


def test_a_hot_prefix_spreads_with_no_load_too_so_that_every_cache_is_used():
    router = Router(capacity_of(256))
    chosen = Counter(router.choose(text(0, 200) + text(number + 1, 100), SALT, IDLE) for number in range(100))
    assert min(chosen[replica] for replica in IDLE) >= 20


def test_a_long_conversation_stays_put_until_its_replica_is_overloaded_or_forgotten():
    router, tokens = Router(capacity_of(256)), text(0, 300)
    home = router.choose(tokens, SALT, IDLE)
    for turn in range(1, 20):
        tokens += text(turn, 100)
        assert router.choose(tokens, SALT, IDLE | {home: 8}) == home
    second = router.choose(tokens, SALT, IDLE | {home: 9})
    assert second != home
    router.forget(second)
    assert router.choose(tokens, SALT, IDLE | {home: 1}) == home
    assert router.choose(tokens, SALT, {second: 100}) == second


def test_an_answer_counts_as_cached_and_another_salt_does_not():
    router, prompt, answer = Router(capacity_of(256)), text(0, 10), text(1, 200)
    router.note(2, prompt + answer, SALT)
    busy = IDLE | {2: 1}
    assert router.choose(prompt + answer + [1], b"another", busy) != 2
    assert router.choose(prompt + answer + [1], SALT, busy) == 2


@pytest.mark.parametrize("caching", [True, False])
def test_requests_with_nothing_cached_take_turns(caching):
    router = Router(capacity_of(256, caching=caching))
    prompt = text(0, 5 if caching else 500)
    assert [router.choose(prompt, SALT, IDLE) for _ in range(8)] == [0, 1, 2, 3] * 2


def test_the_router_evicts_as_the_cache_does_and_its_memory_is_bounded():
    router = Router(capacity_of(64))
    for number in range(50):
        router.note(0, text(number, 320), SALT)
    assert len(router._caches[0].branches) == 64 * 16 // 32
    assert router.choose(text(49, 320), SALT, {0: 1, 1: 0}) == 0
    assert router.choose(text(40, 320), SALT, {0: 1, 1: 0}) == 1
    assert Router(capacity_of(2**24))._size <= 2**16
