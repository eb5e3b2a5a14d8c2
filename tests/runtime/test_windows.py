"""Models with sliding windows through the engine, in pools too small to keep a whole context for every layer."""

import os
import random
import signal

import pytest
import torch

from enfilade import LLM, ConfigError, GenerationError, Request, SamplingParams
from tests import oracle as hf
from tests.families.tiny import WINDOW, build_model, save_model, write_family
from tests.oracle import random_ids
from tests.probes import CYCLE, ORACLE, PROBE
from tests.runtime.drafters.tiny import DRAFTS, save_random, tiny_config
from tests.runtime.helpers import Stream, assert_same_logprobs, greedy_params, ids_of, with_oracle
from tests.runtime.outages import eight_requests, through_fault
from tests.runtime.test_engine import NGRAM, rounds_of
from tests.runtime.test_fp8_cache import their_answer
from tests.waiting import eventually

PAGE, LONGEST = 4, 200
SMALL = {"dtype": "float32", "block_size": PAGE, "max_num_batched_tokens": 32, "max_model_len": LONGEST, **PROBE}
SMALL |= {"max_num_seqs": 8}
POOL = 110
"""In pages. It holds one request of `LONGEST` tokens, but not if the sliding layers kept them all."""


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its sliding and full layers have different heads, so their caches fill a page differently."""
    return write_family(tmp_path_factory.mktemp("gemma"), "gemma4", tokenizer=True)


@pytest.fixture(scope="module")
def alone(gemma):
    """No drafts, no prefix cache, and room for everything."""
    with LLM(gemma, dtype="float32", enable_prefix_caching=False, enforce_eager=True, **PROBE) as llm:
        yield llm


@pytest.fixture(scope="module")
def cramped(gemma):
    with LLM(gemma, num_gpu_blocks_override=POOL, max_queued_requests=200, **SMALL, **ORACLE) as llm:
        assert llm.engine.capacity.groups.total * LONGEST > POOL * PAGE
        yield llm


def forced(prompt, answer, **settings):
    """Tiny tied models repeat one token, which hides a misplaced key. So the answer is given, and logprobs checked."""
    return Request(prompt, greedy_params(len(answer), logprobs=0, **settings), script=answer, forced=True)


def assert_as_transformers(folder, results, tolerance=1e-4):
    for result in results:
        start, ids = len(result.prompt_token_ids) - 1, [*result.prompt_token_ids, *result.token_ids]
        wanted = hf.logprobs(folder, ids)[torch.arange(start, len(ids) - 1), result.token_ids]
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(wanted.tolist(), abs=tolerance)


def assert_drafts_hits_and_preemption_are_right(llm, folder, tolerance=1e-4):
    """Each cached token that a result counts is one that full attention would find too."""
    engine, page = llm.engine, llm.engine.capacity.page_size
    assert engine.capacity.groups.sliding
    engine.reset_prefix_cache()
    engine.ranks.call("poison")
    engine.ranks.call("wrong_from", CYCLE)
    prompt, answer = random_ids(0, 70), random_ids(1, 43)
    turns = [prompt, prompt, [*prompt, *answer, 5], prompt[:67] + random_ids(2, 9)]
    results = [llm.run([forced(turn, answer if turn is prompt else answer[:9])])[0] for turn in turns]
    assert [result.cached_tokens for result in results] == [length // page * page for length in (0, 69, 112, 67)]
    assert 0 < results[1].accepted_tokens < results[1].draft_tokens

    before = engine.stats().preemptions
    results += llm.run([forced(random_ids(seed, 3 + seed), random_ids(9 + seed, 60)) for seed in range(6)])
    assert engine.stats().preemptions > before
    results += llm.run([forced(random_ids(3, LONGEST - 3), answer[:3])])
    assert_as_transformers(folder, results, tolerance)
    assert engine.stats()[:3] == (0, 0, 0)


def test_mixed_heads_equal_transformers_through_drafts_hits_and_preemption(gemma, cramped):
    assert_drafts_hits_and_preemption_are_right(cramped, gemma)


@pytest.mark.parametrize(("family", "pool"), [("gpt_oss", 80), ("mistral", 24)])
def test_so_do_sinks_and_a_model_whose_layers_all_slide(tmp_path, family, pool):
    folder = write_family(tmp_path, family)
    with LLM(folder, num_gpu_blocks_override=pool, **SMALL, **ORACLE) as llm:
        assert_drafts_hits_and_preemption_are_right(llm, folder)


@pytest.mark.gpu
@pytest.mark.parametrize(("kernels", "dtype", "tolerance"), [("triton", "float32", 2e-3), ("sm70", "float16", 0.05)])
@pytest.mark.parametrize(
    ("family", "pool", "settings"),
    [
        ("gemma4", 40, {"global_head_dim": 128}),
        # No rounding can swap an expert. transformers 5.17 knows only the published limit.
        ("gpt_oss", 30, {"num_local_experts": 4, "num_experts_per_tok": 4, "swiglu_limit": 7.0}),
        ("mistral", 10, {}),
    ],
)
def test_so_do_cuda_graphs(tmp_path, kernels, dtype, tolerance, family, pool, settings):
    folder = write_family(tmp_path, family, hidden_size=128, intermediate_size=128, head_dim=64, **settings)
    options = {"dtype": dtype, "block_size": 16, "max_num_batched_tokens": 64, "num_gpu_blocks_override": pool}
    with LLM(folder, kernels=kernels, **SMALL | options, **ORACLE) as llm:
        assert llm.engine.ranks.call("graph_count")[0] > 0
        assert_drafts_hits_and_preemption_are_right(llm, folder, tolerance)


def test_sampling_penalties_and_stops_are_as_without_drafts(alone, cramped):
    settings = {"seed": 3, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "logprobs": 5, "prompt_logprobs": 1}
    settings |= {"max_tokens": 2 * WINDOW, "min_tokens": 30}
    prompts = [random_ids(seed, WINDOW - 2 + seed) for seed in range(4)]
    wanted, requests = with_oracle(alone, prompts, SamplingParams(**settings))
    stop = SamplingParams(stop=[wanted[0].text[-6:-4]], **settings)
    wanted += alone.generate(prompts[:1], stop)
    requests.append(Request(prompts[0], stop, script=wanted[0].token_ids))
    assert wanted[-1].finish_reason == "stop"
    for wrong_from in (CYCLE, 0, 7):
        cramped.engine.ranks.call("wrong_from", wrong_from)
        for ours, theirs in zip(cramped.run(requests), wanted, strict=True):
            assert (ours.token_ids, ours.text) == (theirs.token_ids, theirs.text)
            assert_same_logprobs(ours.prompt_logprobs[1:] + ours.logprobs, theirs.prompt_logprobs[1:] + theirs.logprobs)


def test_several_answers_share_a_prompt_in_a_pool_that_cannot_hold_them_all(alone, cramped):
    prompt, params = random_ids(4, 90), SamplingParams(n=6, seed=1, max_tokens=2 * WINDOW, logprobs=0, ignore_eos=True)
    before = cramped.engine.stats().preemptions
    (ours,), (theirs,) = (llm.generate([prompt], params) for llm in (cramped, alone))
    assert cramped.engine.stats().preemptions > before
    assert len({tuple(answer.token_ids) for answer in ours.outputs}) == 6
    for found, wanted in zip(ours.outputs, theirs.outputs, strict=True):
        assert found.token_ids == wanted.token_ids
        assert_same_logprobs(found.logprobs, wanted.logprobs)


def test_an_overflow_ends_its_own_request_and_the_pages_that_it_leaves_harm_no_other(tmp_path):
    """Its NaNs fill pages that the other groups then take."""
    model, poison = build_model("gpt_oss", num_experts_per_tok=7), 299
    model.model.embed_tokens.weight.data[poison] = 1e6
    options = SMALL | {"dtype": "float16", "num_gpu_blocks_override": 80}
    good = [forced(random_ids(seed, 70), random_ids(9, 30)) for seed in range(3)]
    bad = forced([*good[0].prompt[:30], poison, *random_ids(5, 150)], [1, 2])
    with LLM(save_model(model, tmp_path), **options, **ORACLE) as llm:
        assert llm.engine.capacity.groups.sliding
        with pytest.raises(GenerationError, match="finite"):
            llm.run([bad])
        assert_as_transformers(tmp_path, llm.run(good), tolerance=0.1)


def test_aborts_leak_nothing(gemma, cramped):
    """Some are cancelled while queued, some while they prefill, and some while they verify."""
    rng, engine, ends = random.Random(0), cramped.engine, []

    def abort_some(piece):
        if piece.finish_reason:
            ends.append(piece.finish_reason)
        else:
            for request_id in (piece.request_id, str(int(piece.request_id) + 1), *map(str, rng.sample(range(200), 4))):
                engine.abort(request_id)

    prompts = [random_ids(i, rng.choice((3, 70))) for i in range(200)]
    engine.submit([Request(p, greedy_params(50), str(i), script=p) for i, p in enumerate(prompts)], abort_some)
    eventually(lambda: len(ends) == 200, 60)
    assert set(ends) == {"abort"} and engine.stats()[:3] == (0, 0, 0)
    assert_as_transformers(gemma, cramped.run([forced(random_ids(1, LONGEST - 9), random_ids(2, 9))]))


def test_junk_left_by_other_batch_sizes_changes_no_bit(cramped):
    def run(batch):
        cramped.engine.reset_prefix_cache()
        cramped.engine.ranks.call("poison")
        return cramped.run([forced(random_ids(i, 20), random_ids(9, 9)) for i in range(batch)])[0].logprobs

    first, eight, three, last = (run(batch) for batch in (1, 8, 3, 1))
    assert first == last
    assert_same_logprobs(eight, first)
    assert_same_logprobs(three, first)


def test_ngram_proposals_after_a_hit_or_a_long_request_are_those_of_a_cold_run(gemma):
    prompt = random_ids(0, 300)
    with LLM(gemma, **SMALL | {"max_model_len": 400, "max_num_seqs": 1}, **NGRAM) as llm:
        runs = [rounds_of(llm, each, 30) for each in ([5, 6], prompt, random_ids(1, 100), prompt, [5, 6])]
    assert [result.cached_tokens for result, _ in runs] == [0, 0, 0, 296, 0]
    fresh, cold, _, warm, short = [(result.token_ids, rounds) for result, rounds in runs]
    assert (warm, short) == (cold, fresh) and runs[3][0].accepted_tokens
    assert cold[0] == hf.greedy(gemma, prompt, 30, eos_token_id=None)


@pytest.mark.parametrize("kind", ["dflash", "dspark", pytest.param("dflash2", marks=pytest.mark.full)])
def test_a_block_drafter_proposes_after_a_hit_what_it_does_with_no_groups(gemma, tmp_path, monkeypatch, kind):
    """Its full layers share the full group's pages. Its sliding ones need snapshots, which may end inside a page."""
    drafter = save_random(tmp_path, tiny_config(kind), gemma)
    speculative = {"method": "dflash", "model": drafter, "num_speculative_tokens": DRAFTS[kind]}
    prompt, answer = random_ids(0, 75), random_ids(1, 12)
    requests = [forced(each, answer) for each in (prompt, random_ids(2, 30), prompt, [*prompt, *answer, 4])]

    def play(**options):
        with LLM(gemma, speculative_config=speculative, **SMALL, **options) as llm:
            llm.engine.ranks.call("shadow")
            results = [llm.run([request])[0] for request in requests]
            return llm.engine.capacity.groups.sliding, results, llm.engine.ranks.call("shadow")[0]

    groups, results, proposals = play()
    monkeypatch.setattr("enfilade.runtime.driver.grouping._MAX_SLIDING_GROUPS", 0)
    no_groups, ungrouped, _ = play()
    *_, cold_proposals = play(enable_prefix_caching=False)
    assert groups and not no_groups
    assert [result.cached_tokens for result in results] == [result.cached_tokens for result in ungrouped]
    assert results[2].cached_tokens >= 64 and results[3].cached_tokens == (84 if kind == "dspark" else 86)
    assert proposals == cold_proposals and len(proposals) > 8
    assert_as_transformers(gemma, results)


def test_an_fp8_cache_equals_transformers_with_a_cache_that_rounds(gemma):
    prompt = random_ids(0, 90)
    ids, logprobs = their_answer(gemma, {}, prompt, 6)
    with LLM(gemma, kv_cache_dtype="fp8", num_gpu_blocks_override=POOL, **SMALL, **ORACLE) as llm:
        assert llm.engine.capacity.groups.sliding
        for cached in (0, 88):
            (result,) = llm.run([Request(prompt, greedy_params(6, logprobs=0), script=ids)])
            assert (result.token_ids, result.cached_tokens) == (ids, cached)
            assert [entry.logprob for entry in result.logprobs] == pytest.approx(logprobs, abs=1e-3)


def test_a_pool_that_is_too_small_is_refused_with_the_cause(gemma):
    with pytest.raises(ConfigError, match="a request needs a block in each of 4 KV cache groups"):
        LLM(gemma, num_gpu_blocks_override=3, **SMALL)
    with pytest.raises(ConfigError, match="max_model_len is 200, but the KV cache holds 152 tokens"):
        LLM(gemma, num_gpu_blocks_override=80, **SMALL)


@pytest.mark.full
@pytest.mark.parametrize(("pp", "tp"), [(2, 2), (3, 1)])
def test_stages_agree_on_the_groups_and_outlive_a_dead_rank(gemma, alone, pp, tp):
    """At PP 3 one stage has no sliding layer, and one has nothing else."""
    options = SMALL | {"pp_layer_partition": [2, 2, 1] if pp == 3 else [2, 3], "num_gpu_blocks_override": POOL}
    with LLM(gemma, pp=pp, tp=tp, device="cpu", **options, **ORACLE) as llm:
        llm.engine.ranks.call("watch")
        assert_drafts_hits_and_preemption_are_right(llm, gemma)
        first, *others = llm.engine.ranks.call("watch")
        assert all(rounds == first for rounds in others)

        requests = [forced([7, 8], random_ids(0, 60)), forced(random_ids(1, 190), [1, 2]), forced([9], [3])]
        drafting = Stream(llm, requests[0])
        drafting.next()
        assert_as_transformers(gemma, llm.run(requests[1:]))
        assert [drafting.token_ids()] == ids_of(alone.run(requests[:1]))

    with LLM(gemma, pp=pp, tp=tp, device="cpu", **options | {"num_gpu_blocks_override": 600}, **ORACLE) as llm:
        victim = llm.engine.ranks.call("pid")[1]
        through_fault(llm, alone.run(eight_requests(120)), lambda: os.kill(victim, signal.SIGKILL))
