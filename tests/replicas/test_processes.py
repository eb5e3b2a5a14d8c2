"""Two replicas in processes of their own behave as one engine, also when one is killed."""

import os
import signal
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from enfilade import LLM, InvalidRequest, QueueFull, Request, SamplingParams
from enfilade.runtime.driver.engine import Engine
from tests.launch.children import alive
from tests.probes import ORACLE
from tests.replicas.streams import Answers, Seen, assert_same, once, options_for, varied_requests, with_scripts
from tests.runtime.helpers import greedy_params
from tests.waiting import eventually

SIZES = {"max_num_seqs": 16, "max_queued_requests": 2, "seed": 3}


@pytest.fixture(scope="module")
def pair(thinker):
    with LLM(thinker, data_parallel_size=2, device="cpu", show_progress=False, **ORACLE, **SIZES) as llm:
        yield llm.engine
        processes = [psutil.Process(replica.pid) for replica in llm.engine.replica_status()]
    assert not any(map(alive, processes))


def test_the_engines_seed_gives_one_engines_answers_wherever_they_run(pair, thinker):
    params = SamplingParams(n=2, ignore_eos=True)
    requests = [Request([1, 2], params, str(number), data_parallel_rank=number % 2) for number in range(4)]
    with closing(Engine(options_for(thinker, **SIZES))) as one:
        wanted = Answers(one, [replace(each, data_parallel_rank=None) for each in requests]).wait()
    pair.watchers = [seen := Seen()]
    assert_same(Answers(pair, requests).wait(), wanted)
    assert len({tuple(answer.token_ids) for answer in wanted.values()}) == 8
    assert {(piece.request_id, times.replica) for piece, times in seen} == {("0", 0), ("1", 1), ("2", 0), ("3", 1)}
    assert [replica.stats.generated_tokens for replica in pair.replica_status()] == [64, 64]


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (Request([1], data_parallel_rank=2), InvalidRequest, "data_parallel_rank"),
        (Request([1], SamplingParams(structured_outputs={"regex": "("})), InvalidRequest, "prompt 1: the regex cannot"),
        (Request([1], SamplingParams(stop="a", reply_parser=dict)), InvalidRequest, "reply_parser"),
        (Request([1], request_id="open"), InvalidRequest, "in use"),
        (Request([1], SamplingParams(n=33)), QueueFull, "32 requests may run, and 2 wait"),
    ],
)
def test_a_refusal_queues_nothing(pair, bad, error, words):
    held = Answers(pair, [Request([1], greedy_params(500, logprobs=20), "open", speculate=False)])
    with pytest.raises(error, match=words):
        Answers(pair, [Request([2], request_id="good"), bad])
    stats = pair.stats()
    assert stats.running + stats.waiting <= 1
    pair.abort("open")
    assert held.wait()["open", 0].finish_reason in ("abort", "length")


def test_a_prefix_is_found_again_until_the_cache_is_reset_and_never_by_another_caller(pair):
    def cached(caller):
        request = Request(list(range(100)), greedy_params(1), "id", caller=caller)
        return Answers(pair, [request]).wait()["id", 0].cached_tokens

    assert [cached(caller) for caller in "aabab"] == [0, 96, 0, 96, 96]
    pair.reset_prefix_cache("a")
    assert [cached(caller) for caller in "aab"] == [0, 96, 96]
    pair.reset_prefix_cache()
    assert [cached(caller) for caller in "ab"] == [0, 0]


def test_streams_go_on_elsewhere_when_their_engine_is_killed(pair, alone, caplog):
    requests = varied_requests(alone.tokenizer, 200)
    wanted = Answers(alone, requests).wait()
    requests = [replace(each, data_parallel_rank=1) for each in with_scripts(requests, wanted)]
    before = pair.stats()
    victim = pair.replica_status()[1].pid
    pair.watchers = [seen := Seen()]
    kill = once(lambda found: len(found) == len(wanted), lambda: os.kill(victim, signal.SIGKILL))
    found = Answers(pair, requests, kill).wait()

    assert_same(found, wanted)
    assert sum(piece.prompt_logprobs is not None for piece in found.pieces) == 1
    for name in ("greedy", "logprobs", "grammar", "chat"):
        own = [(piece, times) for piece, times in seen if piece.request_id == name]
        (first, began), (last, ended) = own[0], own[-1]
        assert (began.replica, ended.replica, ended.tokens) == (1, 0, len(wanted[name, 0].token_ids))
        assert began[:3] == ended[:3] and began.arrived < began.scheduled <= began.first_token < ended.now
        assert first.cached_tokens == last.cached_tokens
    stats = pair.stats()
    assert stats.generated_tokens - before.generated_tokens == sum(len(each.token_ids) for each in wanted.values())
    assert stats[:3] == (0, 0, 0) and stats.accepted_tokens > before.accepted_tokens and stats.steps > before.steps
    assert pair.trouble is None and "Replica 1: Starting the engine again, because the engine died" in caplog.text

    eventually(lambda: pair.replica_status()[1].state == "serving", 300)
    assert_same(Answers(pair, requests[:1]).wait(), {("greedy", 0): wanted["greedy", 0]})
    again = pair.replica_status()[1]
    assert (seen[-1][1].replica, again.engine_restarts, again.trouble) == (1, 1, "")
    assert again.pid == again.ranks[0].pid != victim
