"""The trunk on one rank."""

import pytest
import torch

from enfilade import LLM, Request
from enfilade.launch.cli import run
from enfilade.launch.tools.gate import reference
from enfilade.launch.tools.gate.golden import Case
from enfilade.launch.tools.gate.replay import gate_config
from enfilade.runtime.config.options import EngineOptions
from tests.deepseek.checks import EXACT, assert_agrees_with_transformers, assert_greedy, scores_of
from tests.deepseek.equations import network
from tests.deepseek.tiny import write_deepseek
from tests.oracle import logprobs, random_ids
from tests.probes import CYCLE, ORACLE
from tests.runtime.helpers import greedy_params, ids_of, with_oracle


@pytest.fixture(scope="module")
def plain(first_release):
    with LLM(first_release, enable_prefix_caching=False, enforce_eager=True, **EXACT) as llm:
        yield llm


@pytest.fixture(scope="module")
def drafted(first_release):
    with LLM(first_release, max_num_batched_tokens=61, num_gpu_blocks_override=5, **ORACLE, **EXACT) as llm:
        yield llm


def test_an_unquantised_checkpoint_agrees_with_transformers(drafted, first_release):
    assert_agrees_with_transformers(drafted, first_release)


def test_a_quantised_checkpoint_stays_packed_and_agrees_with_transformers(tmp_path):
    """transformers decodes the same FP8 and MXFP4 files for itself."""
    folder = write_deepseek(tmp_path, packed=True)
    with LLM(folder, block_size=256, max_num_batched_tokens=113, **EXACT) as llm:
        assert_agrees_with_transformers(llm, folder)
        stored = sum(path.stat().st_size for path in folder.glob("model-layers-*"))
        assert llm.engine.ranks.call("layer_bytes")[0] < 1.5 * stored  # What was 16 bits wide is float32 here.


def test_the_equations_agree_with_transformers(first_release):
    model, ids = network(first_release), random_ids(0, 266)
    ours = model.logits(model.trunk(ids)[-1]).log_softmax(1)
    torch.testing.assert_close(ours.float(), logprobs(first_release, ids), atol=1e-4, rtol=0)


def test_the_packed_cache_rounds_as_the_equations_do(tmp_path):
    """A value that rounds the other way changes all that follows it, so the model is shallow and the median judged."""
    folder = write_deepseek(tmp_path, num_hidden_layers=2, compress_ratios=[4, 128])
    prompt = random_ids(0, 250)
    with LLM(folder, max_num_batched_tokens=99, **ORACLE, **EXACT | {"kv_cache_dtype": "auto"}) as llm:
        params = greedy_params(16, logprobs=0, prompt_logprobs=0)
        result = llm.run([Request(prompt, params, script=random_ids(1, 16), forced=True)])[0]
    ids = prompt + result.token_ids

    def errors(model):
        wanted = model.logits(model.trunk(ids)[-1]).log_softmax(1)[torch.arange(265), ids[1:]]
        return (scores_of(result) - wanted).abs()

    rounded, unrounded = errors(network(folder, rounds=True)), errors(network(folder))
    assert 0 < result.accepted_tokens < result.draft_tokens
    assert max(rounded.median(), rounded[-16:].median()) < 1e-3 < 1e-2 < unrounded.median()


@pytest.mark.parametrize("place", [0, 2, CYCLE, *(pytest.param(j, marks=pytest.mark.full) for j in (1, 3, 4, 5, 6, 7))])
def test_rejected_drafts_leave_no_trace_across_both_boundaries(plain, drafted, place):
    wanted, requests = with_oracle(plain, [random_ids(place + 9, 120)], greedy_params(18))
    drafted.engine.ranks.call("wrong_from", place)
    results = drafted.run(requests)
    assert ids_of(results) == ids_of(wanted)
    assert results[0].draft_tokens > 0 and (results[0].accepted_tokens > 0) == (place != 0)


def test_a_prefix_hit_resumes_at_a_page_or_inside_one(drafted, first_release):
    drafted.engine.ranks.call("wrong_from", CYCLE)
    stem = random_ids(4, 245)
    first = drafted.run([Request(stem, greedy_params(6), script=random_ids(5, 6))])[0]
    for prompt, cached in ((stem[:130] + random_ids(6, 3), 128), (stem + first.token_ids + [7], 250)):
        result = drafted.run([Request(prompt, greedy_params(10), script=random_ids(7, 10))])[0]
        assert result.cached_tokens == cached
        assert_greedy(first_release, prompt, result)


def test_preempted_requests_are_recomputed(drafted, first_release):
    prompts, before = [random_ids(20 + i, 112 + i) for i in range(3)], drafted.engine.stats().preemptions
    results = drafted.run([Request(prompt, greedy_params(30), script=random_ids(0, 30)) for prompt in prompts])
    assert drafted.engine.stats().preemptions > before
    for prompt, result in zip(prompts, results, strict=True):
        assert_greedy(first_release, prompt, result)


@pytest.mark.parametrize("cache", ["auto", pytest.param("unquantized", marks=pytest.mark.full)])
def test_other_batches_and_junk_in_between_change_no_logit(first_release, cache):
    with LLM(first_release, enable_prefix_caching=False, **EXACT | {"kv_cache_dtype": cache}) as llm:
        runs = []
        for batch in (1, 8, 3, 1):
            llm.engine.ranks.call("poison")
            runs.append(llm.generate([random_ids(i, 40 - 4 * i) for i in range(batch)], greedy_params(4, logprobs=5)))
    assert runs[0][0].logprobs == runs[3][0].logprobs
    assert all(len(result.token_ids) == 4 for results in runs for result in results)


@pytest.mark.full
def test_the_gate_passes(tmp_path, capsys):
    folder = write_deepseek(tmp_path, packed=True, num_hidden_layers=3, num_hash_layers=1)
    assert run(["gate", str(folder), "--dtype", "float32"]) == 0, capsys.readouterr().out


def test_a_golden_is_recorded_without_the_type_that_transformers_cannot_run(first_release, monkeypatch):
    monkeypatch.setattr(reference, "seeded_cases", lambda _: [Case([1, 2, 3, 4, 5], [6, 7], [])])
    golden = reference.record_golden(gate_config(EngineOptions(first_release, device="cpu")), reference.HALF_TYPES)
    assert list(golden.own_errors) == ["bfloat16"]
