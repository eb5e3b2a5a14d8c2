"""Every sampling option, against transformers, and with drafts against Plain."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from enfilade import LLM, Request, SamplingParams
from tests import oracle as hf
from tests.checkpoints import VOCAB_SIZE
from tests.probes import CYCLE, ORACLE, PROBE
from tests.runtime.helpers import Stream, assert_same_logprobs, greedy_params, ids_of, with_oracle

PROMPTS = [hf.random_ids(seed, length) for seed, length in enumerate((1, 16, 37))]
SETTINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1.3},
    "filters": {"top_k": 30, "top_p": 0.9, "min_p": 0.01},
    "penalties": {"temperature": 0, "repetition_penalty": 1.4, "frequency_penalty": 0.7, "presence_penalty": 0.3},
    "rewarded repeats": {"temperature": 0.8, "repetition_penalty": 0.7, "frequency_penalty": -0.5},
    "bias": {"logit_bias": {7: 6.0, 8: -3.0}},
    "min_tokens": {"logit_bias": {7: 9.0}, "stop_token_ids": [7], "min_tokens": 13, "frequency_penalty": 1.0},
}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
        ({"logit_bias": {7: 5.0}}, {"sequence_bias": [[[7], 5.0]]}),
        (
            {"logit_bias": {7: 30.0}, "stop_token_ids": [7], "min_tokens": 9},
            {"sequence_bias": [[[7], 30.0]], "eos_token_id": 7, "min_new_tokens": 9},
        ),
    ],
)
def test_greedy_ids_equal_transformers(plain, tiny_qwen3, ours, theirs):
    wanted = [hf.greedy(tiny_qwen3, prompt, 24, **{"eos_token_id": None} | theirs) for prompt in PROMPTS]
    assert ids_of(plain.generate(PROMPTS, greedy_params(24, **ours))) == wanted


def test_frequency_and_presence_penalties_count_the_answer_only(plain, tiny_qwen3):
    prompt = PROMPTS[2]
    (result,) = plain.generate([prompt], greedy_params(40, frequency_penalty=-0.4, presence_penalty=1.5))
    scores, counts = hf.logprobs(tiny_qwen3, prompt + result.token_ids)[len(prompt) - 1 :], torch.zeros(VOCAB_SIZE)
    for line, token in zip(scores, result.token_ids, strict=False):
        assert token == (line + 0.4 * counts - 1.5 * (counts > 0)).argmax()
        counts[token] += 1
    assert counts.max() > 1


def test_sampled_tokens_follow_the_targets_distribution_with_drafts(oracle, tiny_qwen3):
    """The second token is verified against a draft that is always the likeliest, which a biased verifier favours."""
    prompt, first = [3, 4], 5
    wanted = (hf.logprobs(tiny_qwen3, [*prompt, first])[-1] / 1.2).topk(6)
    oracle.engine.ranks.call("wrong_from", 7)
    params = [SamplingParams(temperature=1.2, top_k=6, max_tokens=3, seed=seed, ignore_eos=True) for seed in range(400)]
    firsts = Counter(result.token_ids[0] for result in oracle.generate([[*prompt, first]] * 400, params))
    observed = [firsts[token] for token in wanted.indices.tolist()]
    assert sum(observed) == 400
    assert chisquare(observed, 400 * wanted.values.double().softmax(0)).pvalue > 1e-3

    likeliest = int(wanted.indices[0])
    then = (hf.logprobs(tiny_qwen3, [*prompt, first, likeliest])[-1] / 1.2).topk(6)
    results = oracle.run([Request([*prompt, first], own, script=[likeliest, int(then.indices[0])]) for own in params])
    seconds = Counter(result.token_ids[1] for result in results if result.token_ids[0] == likeliest)
    observed = [seconds[token] for token in then.indices.tolist()]
    assert sum(result.accepted_tokens for result in results) > 20
    assert chisquare(observed, sum(observed) * then.values.double().softmax(0)).pvalue > 1e-3


@pytest.mark.parametrize("name", SETTINGS)
def test_drafts_change_no_token(plain, oracle, name):
    params = SamplingParams(max_tokens=30, seed=11, ignore_eos=True, **SETTINGS[name])
    wanted, requests = with_oracle(plain, PROMPTS, params)
    for wrong_from in (0, 3, 7, CYCLE):
        oracle.engine.ranks.call("wrong_from", wrong_from)
        results = oracle.run(requests)
        assert ids_of(results) == ids_of(wanted)
        assert [r.finish_reason for r in results] == [r.finish_reason for r in wanted]
        assert (sum(result.accepted_tokens for result in results) > 0) == (wrong_from != 0)


def test_forced_rejection_shares_a_batch_and_leaves_the_penalties_right(plain, oracle):
    params = SamplingParams(max_tokens=20, min_tokens=10, **SETTINGS["penalties"])
    wanted, (request,) = with_oracle(plain, PROMPTS[1:2], params)
    oracle.engine.ranks.call("wrong_from", 7)
    free, held = oracle.run([request, Request(request.prompt, params, script=request.script, single_token=True)])
    assert free.token_ids == held.token_ids == wanted[0].token_ids
    assert held.accepted_tokens == 0 < free.accepted_tokens < held.draft_tokens


def test_logprobs_with_drafts_are_the_targets(plain, oracle, tiny_qwen3):
    wanted, requests = with_oracle(plain, PROMPTS, [greedy_params(20, logprobs=top) for top in (5, 0, 5)])
    oracle.engine.ranks.call("wrong_from", 3)
    for prompt, result, alone in zip(PROMPTS, oracle.run(requests), wanted, strict=True):
        assert result.accepted_tokens > 0
        assert_same_logprobs(result.logprobs, alone.logprobs)
        scores = hf.logprobs(tiny_qwen3, prompt + result.token_ids)[len(prompt) - 1 : -1]
        for entry, line in zip(result.logprobs, scores, strict=True):
            best = line.topk(len(entry.top))
            assert entry.top == pytest.approx(
                dict(zip(best.indices.tolist(), best.values.tolist(), strict=True)), abs=1e-4
            )


def test_a_prefix_hit_drops_no_prompt_logprob(plain, oracle):
    prompt, params = hf.random_ids(5, 300), greedy_params(2, prompt_logprobs=3)
    oracle.generate([prompt], greedy_params(1))
    (result,), (wanted,) = oracle.generate([prompt], params), plain.generate([prompt], params)
    assert len(result.prompt_logprobs) == 300
    assert result.prompt_logprobs[0] == (prompt[0], None, {})
    assert_same_logprobs(result.prompt_logprobs[1:], wanted.prompt_logprobs[1:])


@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_inside_an_accepted_block_cuts_everything(plain, oracle, include):
    letters = dict.fromkeys(plain.engine.tokenizer.encode("abcdefghijklmnopqrstuvwxyz"), 50.0)
    settings = {"logit_bias": letters, "logprobs": 2, "frequency_penalty": 2.0}
    (free,) = plain.generate([PROMPTS[1]], greedy_params(30, **settings))
    stop = free.text[10:13]
    assert free.text.index(stop) == 10
    params = greedy_params(30, stop=["never", stop], include_stop_str_in_output=include, **settings)
    (wanted,) = plain.generate([PROMPTS[1]], params)
    assert (wanted.text, wanted.token_ids) == (free.text[: 13 if include else 10], free.token_ids[:13])

    oracle.engine.ranks.call("wrong_from", 7)
    request = Request(PROMPTS[1], params, script=free.token_ids)
    (whole,) = oracle.run([request])
    assert (whole.text, whole.token_ids, whole.stop_reason) == (wanted.text, wanted.token_ids, stop)
    assert_same_logprobs(whole.logprobs, wanted.logprobs)
    pieces = Stream(oracle, request).drain()
    assert [len(piece.token_ids) for piece in pieces] == [len(piece.logprobs) for piece in pieces] == [1, 8, 4]
    assert "".join(piece.text for piece in pieces) == wanted.text


def test_a_stop_id_inside_an_accepted_block_ends_the_answer(plain, oracle):
    (free,) = plain.generate([PROMPTS[1]], greedy_params(30, frequency_penalty=2.0))
    oracle.engine.ranks.call("wrong_from", 7)
    params = greedy_params(30, frequency_penalty=2.0, stop_token_ids=free.token_ids[4:5])
    (result,) = oracle.run([Request(PROMPTS[1], params, script=free.token_ids)])
    assert (result.token_ids, result.stop_reason) == (free.token_ids[:5], free.token_ids[4])
    assert result.text == plain.engine.tokenizer.decode(free.token_ids[:4], skip_special_tokens=True)


def test_drafting_shortens_at_the_end_of_the_context(plain, tiny_qwen3):
    prompt = hf.random_ids(3, 125)
    (wanted,) = plain.generate([prompt], greedy_params(10))
    with LLM(tiny_qwen3, max_model_len=128, num_gpu_blocks_override=8, **ORACLE, **PROBE) as llm:
        llm.engine.ranks.call("wrong_from", 7)
        (result,) = llm.run([Request(prompt, greedy_params(10), script=wanted.token_ids)])
    assert (result.token_ids, result.finish_reason) == (wanted.token_ids[:3], "length")
    assert result.draft_tokens == result.accepted_tokens == 1


def test_n_answers_are_those_of_consecutive_seeds(plain, oracle):
    (result,) = oracle.generate([PROMPTS[2]], SamplingParams(n=3, seed=2**63 - 2))
    wanted = plain.generate([PROMPTS[2]] * 3, [SamplingParams(seed=2**63 - 2 + i) for i in range(3)])
    assert ids_of(result.outputs) == ids_of(wanted)
    assert result.token_ids == wanted[0].token_ids != wanted[1].token_ids


def test_requests_with_no_seed_differ(plain):
    first, second = plain.generate([PROMPTS[0]] * 2, SamplingParams(temperature=5, ignore_eos=True))
    assert first.token_ids != second.token_ids
