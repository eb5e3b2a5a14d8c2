"""Priorities order one caller's requests, and give it nothing over another caller."""

import random

import pytest

from enfilade import LLM, Client, InvalidRequest, Request
from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.steps import Outcome, RowParams, StepResult
from tests.launch.clients import attached
from tests.oracle import random_ids
from tests.probes import PROBE
from tests.runtime.helpers import Stream, greedy_params, ids_of
from tests.runtime.test_scheduler import make_scheduler


def seq_of(priority, caller="", limit=4):
    return Seq([1], RowParams(1, limit), caller=caller, priority=priority)


def advance(scheduler):
    """Confirm one step, and return the sequences that it finished."""
    while scheduler.schedule():
        pass
    step, seqs = scheduler.in_flight[0]
    ends = [len(seq.tokens) + 1 >= seq.params.limit for seq, _ in seqs[: step.num_sampled]]
    outcomes = [Outcome([1], "length" if end else None, 0) for end in ends]
    return [each.seq for each in scheduler.confirm(StepResult(step.id, outcomes, [], [])) if each.finish]


def finishing_order(seqs):
    scheduler = make_scheduler(Capacity(100, 1, 32, 100, 4, False), 1)
    for seq in seqs:
        scheduler.add(seq)
    order = []
    while len(order) < len(seqs):
        order += advance(scheduler)
    return order


@pytest.mark.parametrize("seed", range(5))
def test_each_caller_keeps_its_places_and_fills_them_by_priority_then_arrival(seed):
    rng = random.Random(seed)
    offsets = {"greedy": -(2**40), "modest": 0, "other": 0}
    seqs = [seq_of(offsets[caller] + rng.randrange(3), caller) for caller in rng.choices(list(offsets), k=30)]
    order = finishing_order(seqs)
    assert [seq.caller for seq in order] == [seq.caller for seq in seqs]
    for caller in offsets:
        keys = [(seq.priority, seqs.index(seq)) for seq in order if seq.caller == caller]
        assert keys == sorted(keys)


@pytest.mark.parametrize(
    ("arrivals", "victim"),
    [
        ([(5, "a"), (0, "a"), (0, "a")], 0),
        ([(0, "a"), (1, "a"), (1, "a")], 2),
        ([(9, "a"), (-1, "b"), (-2, "b")], 1),
        ([(-9, "a"), (9, "b"), (-9, "a")], 2),
    ],
)
def test_the_youngest_rows_caller_gives_up_its_least_urgent(arrivals, victim):
    scheduler = make_scheduler(Capacity(100, 4, 32, 12, 4, False), 1)
    seqs = [seq_of(priority, caller, 40) for priority, caller in arrivals]
    for seq in seqs:
        scheduler.add(seq)
        advance(scheduler)
    while not scheduler.preemptions:
        advance(scheduler)
    assert list(scheduler.waiting) == [seqs[victim]]


def test_priorities_reach_the_scheduler_and_change_no_token(tiny_qwen3, plain):
    prompts, priorities = [random_ids(seed, 9) for seed in range(5)], [3, -1, 2, 0, -1]
    params = greedy_params(30)
    wanted = ids_of(plain.generate(prompts, params, priority=priorities))  # Under fcfs they have no effect.
    with pytest.raises(InvalidRequest, match="--scheduling-policy priority"):
        plain.run([Request([1], priority=1)])
    options = {"max_num_seqs": 2, "num_gpu_blocks_override": 4, "scheduling_policy": "priority"}
    with LLM(tiny_qwen3, device="cpu", **options, **PROBE) as llm:
        assert ids_of(llm.generate(prompts, params, priority=priorities)) == wanted
        assert llm.engine.stats().preemptions
        requests = [Request([1], greedy_params(1), str(i), priority=own) for i, own in enumerate(priorities)]
        assert [piece.request_id for piece in Stream(llm, *requests).drain()] == list("14320")
        with pytest.raises(InvalidRequest, match="priority must be an integer"):
            llm.generate([[1]], priority="high")


def test_grpc_passes_a_priority_on(plain):
    with attached(plain.engine) as server, Client(server.address) as client:
        with pytest.raises(InvalidRequest, match="priority must be 0"):
            client.generate("a", priority=1)
        with pytest.raises(InvalidRequest, match="priority must be 0"):
            client.chat([{"role": "user", "content": "a"}], priority=1)
        assert client.generate("<think>", thinking_token_budget=0, max_tokens=8).text == "</think>"
