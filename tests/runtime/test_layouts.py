"""The round across Ray ranks. Each layout starts once, and the last test of each ends it in another way."""

import os
import signal
import time

import psutil
import pytest

from enfilade import LLM, RankFailure, Request, SamplingParams
from enfilade.parallel.executor import actors
from tests.checkpoints import write_tiny
from tests.oracle import greedy, random_ids
from tests.probes import CYCLE, ORACLE, PROBE
from tests.runtime.helpers import Stream, assert_same_logprobs, greedy_params, ids_of, with_oracle
from tests.waiting import eventually

LAYOUTS = [
    (3, 1),
    pytest.param((2, 1), marks=pytest.mark.full),
    pytest.param((2, 2), marks=pytest.mark.full),
    pytest.param((1, 4), marks=pytest.mark.full),
    pytest.param((4, 2), marks=pytest.mark.full),
]


@pytest.fixture(scope="module", params=LAYOUTS, ids=lambda layout: "pp{}-tp{}".format(*layout))
def ranks(request, tiny_qwen3):
    pp, tp = request.param
    options = {"max_num_batched_tokens": 32, "num_gpu_blocks_override": 24, "max_model_len": 300, "max_restarts": 0}
    with LLM(tiny_qwen3, pp=pp, tp=tp, **options, **ORACLE, **PROBE) as llm:
        yield llm


def test_every_stage_hears_of_every_rejection(plain, ranks):
    wanted, requests = with_oracle(plain, [random_ids(seed, 9 + seed) for seed in range(3)], greedy_params(40))
    ranks.engine.ranks.call("wrong_from", CYCLE)
    ranks.engine.ranks.call("watch")
    results = ranks.run(requests)
    first, *others = ranks.engine.ranks.call("watch")
    assert ids_of(results) == ids_of(wanted)
    assert 0 < sum(r.accepted_tokens for r in results) < sum(r.draft_tokens for r in results)
    assert len(first) > 10
    assert all(rounds == first for rounds in others)


def test_prefills_arrive_while_a_row_is_drafting(plain, ranks):
    prompts, params = [[7, 8], random_ids(1, 200), [9]], [greedy_params(60), greedy_params(9), greedy_params(1)]
    wanted, requests = with_oracle(plain, prompts, params)
    drafting = Stream(ranks, requests[0])
    drafting.next()
    late = ranks.run(requests[1:])
    assert [drafting.token_ids(), *ids_of(late)] == ids_of(wanted)


def test_every_feature_at_once(plain, ranks):
    """Drafts, sampling options, logprobs, shared prefixes, chunks and preemption."""
    stem = random_ids(2, 40)
    settings = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "logprobs": 3}
    params = [
        SamplingParams(seed=i, max_tokens=70, min_tokens=70, prompt_logprobs=None if i % 3 else 2, **settings)
        for i in range(6)
    ]
    wanted, requests = with_oracle(plain, [stem + random_ids(i, 3 * i + 1) for i in range(6)], params)
    before, results = ranks.engine.stats().preemptions, ranks.run(requests)
    for result, alone in zip(results, wanted, strict=True):
        assert (result.token_ids, result.text) == (alone.token_ids, alone.text)
        assert_same_logprobs(result.logprobs, alone.logprobs)
        assert_same_logprobs((result.prompt_logprobs or [])[1:], (alone.prompt_logprobs or [])[1:])
    assert ranks.engine.stats().preemptions > before
    assert any(result.cached_tokens for result in results)


def test_no_rank_imports_transformers(ranks):
    assert not any(ranks.engine.ranks.call("imported", "transformers"))


def test_a_lost_rank_is_named_and_nothing_hangs(ranks):
    """PP 2 loses a rank while idle, PP 3 has one stall, and the others lose one in the middle of a stream."""
    engine, size = ranks.engine, ranks.engine.config.num_ranks
    processes = [psutil.Process(pid) for pid in engine.ranks.call("pid")]
    if size > 2:
        stream = Stream(ranks, Request([1], greedy_params(290), speculate=False))
        stream.next()
    os.kill(processes[1].pid, signal.SIGSTOP if size == 3 else signal.SIGKILL)
    eventually(lambda: engine.failure, 30)
    assert str(engine.failure).startswith("rank 1 is not responding" if size == 3 else "rank 1 died")
    if size > 2:
        assert stream.drain()[-1].error is engine.failure
    with pytest.raises(RankFailure, match="rank 1"):
        ranks.generate([[1]])
    eventually(lambda: not any(process.is_running() for process in processes), 30)


@pytest.mark.full
def test_a_rank_that_dies_while_loading_is_named_with_its_last_words(tiny_qwen3, caplog):
    with pytest.raises(RankFailure, match="rank 1 died"):
        LLM(tiny_qwen3, pp=2, worker_cls="tests.probes:DiesLoading", show_progress=False)
    assert "Rank 1 printed: last words" in caplog.text


@pytest.mark.full
def test_a_checkpoint_is_cut_at_one_position_on_every_stage(tiny_qwen3):
    speculative, stem = {"method": "tests.probes:LedgerDrafter", "num_speculative_tokens": 1}, random_ids(0, 60)
    with LLM(tiny_qwen3, pp=2, max_num_seqs=1, speculative_config=speculative, **PROBE) as llm:
        for prompt, cached in ((stem, 0), (random_ids(1, 30), 0), ([*stem[:55], 1, 2], 48)):
            assert llm.generate([prompt], greedy_params(1))[0].cached_tokens == cached
            total = sum(prompt)
            assert llm.engine.ranks.call("ledger") == [[total] * 3 + [0], [0, 0, 0, total]]


@pytest.mark.full
def test_shards_share_one_kv_head_and_a_hung_one_is_named(tmp_path):
    """With biases, which only one shard may add."""
    config = {"hidden_size": 48, "num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": True}
    folder = write_tiny(tmp_path, "llama", attention_bias=True, mlp_bias=True, tokenizer=False, **config)
    prompt = random_ids(0, 30)
    with LLM(folder, tp=2, step_timeout=5, max_restarts=0, **PROBE) as llm:
        assert llm.generate([prompt], greedy_params(12))[0].token_ids == greedy(folder, prompt, 12, eos_token_id=None)
        llm.engine.ranks.cast("hang", 1)
        with pytest.raises(RankFailure, match="rank 1 is stuck"):
            llm.generate([prompt])


@pytest.mark.parametrize("pp", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_rank_that_raises_is_named_with_its_error(tiny_qwen3, pp, monkeypatch):
    """Its peers' heartbeats show that none is dead, so no notice of a death is waited for."""
    monkeypatch.setattr(actors, "_DEATH_NOTICE", 600)
    with LLM(tiny_qwen3, pp=pp, **PROBE) as llm, pytest.raises(RankFailure) as raised:
        llm.engine.ranks.call("throw", pp - 1, timeout=60)
    assert str(raised.value) == f"rank {pp - 1} raised ZeroDivisionError: planted"


@pytest.mark.full
@pytest.mark.parametrize(
    ("notice", "rank_timeout", "cause"),
    [(600, 600, "rank 0 died"), (600, 8, "rank 0 is not responding"), (1, 600, "rank 1 raised")],
)
def test_an_error_is_held_back_while_a_silent_rank_may_be_dead(tiny_qwen3, notice, rank_timeout, cause, monkeypatch):
    """A process that ends slowly closes its sockets, and so makes its peers raise, well before Ray reports it."""
    monkeypatch.setattr(actors, "_DEATH_NOTICE", notice)
    with LLM(tiny_qwen3, pp=2, rank_timeout=rank_timeout, max_restarts=0, **PROBE) as llm:
        silent = psutil.Process(llm.engine.ranks.call("pid")[0])
        silent.suspend()
        llm.engine.ranks.cast("throw", 1)
        if cause == "rank 0 died":
            time.sleep(3)
            silent.kill()
        assert str(eventually(lambda: llm.engine.failure, 60)).startswith(cause)
