"""Batching, the prefix cache, preemption, aborts and the Python API, on one rank."""

import asyncio
import gc
import random
import threading

import numpy as np
import pytest

from enfilade import LLM, EngineClosed, InvalidRequest, QueueFull, Request, SamplingParams
from enfilade.runtime.driver.streams import stream_request
from tests.oracle import random_ids
from tests.probes import CYCLE, ORACLE, PROBE
from tests.runtime.helpers import Stream, assert_same_logprobs, greedy_params, ids_of, with_oracle
from tests.waiting import eventually

NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}}


@pytest.fixture(scope="module")
def cramped(tiny_qwen3):
    """A pool that holds one full context and no more."""
    options = {"max_model_len": 129, "num_gpu_blocks_override": 32, "block_size": 4, "max_num_batched_tokens": 32}
    with LLM(tiny_qwen3, max_num_seqs=8, max_queued_requests=200, **options, **ORACLE, **PROBE) as llm:
        yield llm


def test_preemption_changes_nothing(plain, cramped):
    prompts = [random_ids(seed, 5 + seed) for seed in range(6)]
    settings = {"seed": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "logprobs": 1, "prompt_logprobs": 1}
    wanted, requests = with_oracle(plain, prompts, SamplingParams(max_tokens=50, ignore_eos=True, **settings))
    cramped.engine.ranks.call("wrong_from", CYCLE)
    before = cramped.engine.stats().preemptions
    for result, alone in zip(cramped.run(requests), wanted, strict=True):
        assert (result.token_ids, result.text) == (alone.token_ids, alone.text)
        assert_same_logprobs(result.prompt_logprobs[1:] + result.logprobs, alone.prompt_logprobs[1:] + alone.logprobs)
    assert cramped.engine.stats().preemptions > before


def test_aborts_leak_nothing(plain, cramped):
    """Some are cancelled while queued, some while they prefill, and some while they verify."""
    rng, engine, ends = random.Random(0), cramped.engine, []
    requests = [
        Request(random_ids(i, rng.choice((3, 70))), greedy_params(50), f"r{i}", script=random_ids(i, 50))
        for i in range(200)
    ]

    def sink(piece):
        if piece.finish_reason:
            ends.append(piece.finish_reason)
        else:
            for request_id in (piece.request_id, f"r{int(piece.request_id[1:]) + 1}", f"r{rng.randrange(200)}"):
                engine.abort(request_id)

    engine.submit(requests, sink)
    eventually(lambda: len(ends) == 200, 30)
    assert set(ends) == {"abort"}
    assert engine.stats()[:3] == (0, 0, 0)
    whole_pool = random_ids(1, 120), greedy_params(9)
    assert cramped.generate(*whole_pool)[0].token_ids == plain.generate(*whole_pool)[0].token_ids


def test_a_full_queue_and_a_used_id_are_refused(cramped):
    engine, release = cramped.engine, threading.Event()
    requests = [Request([1], greedy_params(99), f"q{i}") for i in range(208)]
    engine.submit(requests, lambda piece: release.wait())
    with pytest.raises(QueueFull, match="8 requests may run, and 200 wait"):
        engine.submit([Request([1])], print)
    with pytest.raises(InvalidRequest, match="never holds more than 208"):
        engine.submit([Request([1], SamplingParams(n=209))], print)
    with pytest.raises(InvalidRequest, match="'q0' is in use"):
        engine.submit(requests[:1], print)
    for request in requests:
        engine.abort(request.request_id)
    release.set()
    eventually(lambda: engine.stats()[:3] == (0, 0, 0), 30)
    assert len(cramped.generate([[1]] * 300, greedy_params(1))) == 300


def test_a_sink_that_raises_harms_no_other_request(plain):
    plain.engine.submit([Request([1], greedy_params(400))], lambda piece: 1 / 0)
    assert len(plain.generate([[2]], greedy_params(8))[0].token_ids) == 8
    assert plain.engine.stats()[:3] == (0, 0, 0)


def rounds_of(llm, prompt, count):
    llm.engine.ranks.call("watch")
    (result,) = llm.generate([prompt], greedy_params(count))
    return result, llm.engine.ranks.call("watch")[0]


def test_a_prefix_hit_keeps_the_ids_and_the_proposals(plain, tiny_qwen3):
    prompt = random_ids(0, 300)
    with LLM(tiny_qwen3, **NGRAM, **PROBE) as llm:
        cold, cold_rounds = rounds_of(llm, prompt, 40)
        llm.generate([random_ids(1, 100)], greedy_params(5))
        warm, warm_rounds = rounds_of(llm, prompt, 40)
        assert (cold.cached_tokens, warm.cached_tokens) == (0, 288)
        assert warm.token_ids == cold.token_ids == plain.generate([prompt], greedy_params(40))[0].token_ids
        assert warm_rounds == cold_rounds
        assert any(drafts for _, drafts in warm_rounds)

        next_turn = prompt + cold.token_ids + [1, 2]
        (result,) = llm.generate([next_turn], greedy_params(5))
        assert result.cached_tokens == 336
        assert result.token_ids == plain.generate([next_turn], greedy_params(5))[0].token_ids
        llm.engine.reset_prefix_cache()
        assert llm.generate([prompt], greedy_params(1))[0].cached_tokens == 0


def test_ngram_proposals_are_right_and_outlive_no_request(tiny_qwen3):
    def lookup(tokens):
        for n in (4, 3, 2, 1):
            for start in reversed(range(len(tokens) - n)):
                if tokens[start : start + n] == tokens[-n:]:
                    return (tokens[start + n :] * 4)[:4]
        return []

    with LLM(tiny_qwen3, max_num_seqs=1, **NGRAM, **PROBE) as llm:
        fresh = rounds_of(llm, [5, 6], 60)
        rounds_of(llm, random_ids(0, 200), 10)
        result, rounds = rounds_of(llm, [5, 6], 60)
    assert (result.token_ids, rounds) == (fresh[0].token_ids, fresh[1])
    assert all(drafts == lookup(tokens) for tokens, drafts in rounds)
    assert result.accepted_tokens > 0


def test_junk_left_by_other_batch_sizes_changes_no_bit(oracle):
    def run(batch):
        oracle.engine.reset_prefix_cache()
        oracle.engine.ranks.call("poison")
        return oracle.generate([random_ids(i, 20) for i in range(batch)], greedy_params(6, logprobs=5))[0].logprobs

    first, eight, three, last = (run(batch) for batch in (1, 8, 3, 1))
    assert first == last
    assert_same_logprobs(eight, first)
    assert_same_logprobs(three, first)


def test_prompts_come_in_many_forms(plain):
    ids = plain.engine.tokenizer.encode("A room")
    wanted = plain.generate([ids], greedy_params(5))[0]
    for prompts in ("A room", ["A room"], ids, (tuple(ids),), np.array([ids]), iter([ids]), [np.array(ids)]):
        (result,) = plain.generate(prompts, greedy_params(5))
        assert (result.token_ids, result.text, result.prompt_token_ids) == (wanted.token_ids, wanted.text, ids)
    wrapped = plain.generate([{"prompt": "A room"}, {"prompt_token_ids": ids}], greedy_params(5), use_tqdm=False)
    assert [(r.prompt, r.token_ids) for r in wrapped] == [("A room", wanted.token_ids), (None, wanted.token_ids)]
    assert plain.generate([]) == []
    (cut,) = plain.generate([[9] * 600 + ids], greedy_params(5, truncate_prompt_tokens=len(ids)))
    assert cut.token_ids == wanted.token_ids


def test_async_streams_join_to_the_whole_and_cancel_cleanly(plain):
    params = SamplingParams(seed=1, max_tokens=20, ignore_eos=True)

    async def collect(prompt):
        pieces = [piece async for piece in plain.stream(prompt, params)]
        return "".join(piece.text for piece in pieces), [token for piece in pieces for token in piece.token_ids]

    async def leave_early():
        async for _ in plain.stream([1], greedy_params(500)):
            asyncio.current_task().cancel()

    async def main():
        return await asyncio.gather(collect("one"), collect("two"), leave_early(), return_exceptions=True)

    before = plain.engine.stats().generated_tokens
    *streams, cancelled = asyncio.run(main())
    eventually(lambda: plain.engine.stats()[:3] == (0, 0, 0), 30)
    assert isinstance(cancelled, asyncio.CancelledError)
    assert plain.engine.stats().generated_tokens - before < 400
    assert streams == [(result.text, result.token_ids) for result in plain.generate(["one", "two"], params)]


def test_leaving_a_stream_late_does_not_abort_the_next_user_of_its_id(plain):
    async def main():
        first = stream_request(plain.engine, Request([1], greedy_params(3), "reused"))
        await anext(first)
        eventually(lambda: plain.engine.stats()[:2] == (0, 0), 30)
        second = Stream(plain, Request([1], greedy_params(40), "reused"))
        await first.aclose()
        return second.drain()[-1].finish_reason

    assert asyncio.run(main()) == "length"


def test_closing_ends_open_requests_and_refuses_new_ones(tiny_qwen3):
    llm = LLM(tiny_qwen3, show_progress=False)
    stream = Stream(llm, Request([1], greedy_params(500)))
    stream.next()
    llm.close()
    assert isinstance(stream.drain()[-1].error, EngineClosed)
    with pytest.raises(EngineClosed):
        llm.generate([[1]])


def test_an_engine_that_nothing_refers_to_stops(tiny_qwen3):
    engine = LLM(tiny_qwen3, show_progress=False).engine
    gc.collect()
    eventually(lambda: engine.failure, 30)
    assert isinstance(engine.failure, EngineClosed)


def test_chunked_prefill_mixes_with_rounds(plain, cramped):
    prompts = [random_ids(seed, length) for seed, length in enumerate((2, 50, 1, 33))]
    wanted, requests = with_oracle(plain, prompts, greedy_params(8))
    assert ids_of(cramped.run(requests)) == ids_of(wanted)
