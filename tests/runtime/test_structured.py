"""Constrained answers through the engine: valid, the same with drafts, and no burden on other rows."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch

from enfilade import LLM, EngineClosed, GenerationError, InvalidRequest, Request, SamplingParams
from enfilade.runtime.driver import mask_client
from tests.checkpoints import EOS, SMOL, edit_json, write_tiny
from tests.deepseek.tiny import write_deepseek
from tests.oracle import random_ids
from tests.probes import ORACLE, PROBE
from tests.runtime.drafters.tiny import DRAFTS, save_random, tiny_config
from tests.runtime.helpers import Stream, assert_same_logprobs, greedy_params, ids_of
from tests.runtime.schemas import SCHEMAS, assert_valid
from tests.waiting import eventually

SMALL = {"dtype": "float32", "max_num_seqs": 12, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 20}
LETTERS = {"regex": "[a-z]{40}"}
# With no spaces, which a random model would pick as often as anything else.
COMPACT = [{"json": schema | {"x-guidance": {"whitespace_pattern": ""}}} for schema in SCHEMAS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has two EOS ids, and more ids than its tokenizer."""
    return write_tiny(tmp_path_factory.mktemp("model"), num_hidden_layers=2, head_dim=64, eos_token_id=[EOS, EOS - 1])


@pytest.fixture(scope="module")
def alone(model):
    with LLM(model, device="cpu", enable_prefix_caching=False, enforce_eager=True, **PROBE) as llm:
        yield llm


@pytest.fixture(scope="module", params=[(2, 1), pytest.param((2, 2), marks=pytest.mark.full)], ids=["pp2", "pp2-tp2"])
def ranks(request, model):
    with LLM(model, pp=request.param[0], tp=request.param[1], device="cpu", **SMALL, **ORACLE, **PROBE) as llm:
        yield llm


def ask(structure, prompt=(1, 2), **settings):
    return Request(prompt, SamplingParams(structured_outputs=structure, **{"max_tokens": 90, "seed": 1} | settings))


def scripted(alone, requests):
    """The results with no drafts, and the same requests with those as their scripts."""
    wanted = alone.run(requests)
    return wanted, [replace(request, script=own.token_ids) for request, own in zip(requests, wanted, strict=True)]


def count_valid(results, schemas):
    finished = [pair for pair in zip(results, schemas, strict=True) if pair[0].finish_reason == "stop"]
    for result, schema in finished:
        assert_valid(result.text, schema)
    return len(finished)


def mixture():
    """Free and constrained rows with a common prefix, and every sampling feature."""
    stem = random_ids(2, 33)
    sampled = {"top_p": 0.95, "top_k": 40, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "logprobs": 2}
    settings = [
        (LETTERS, sampled | {"n": 2}),
        (None, sampled | {"max_tokens": 40, "ignore_eos": True}),
        (COMPACT[1], {"temperature": 0, "logprobs": 0, "prompt_logprobs": 1}),
        ({"regex": "[ab]*"}, {"min_tokens": 30, "stop_token_ids": [7]}),
        (None, {"temperature": 0, "max_tokens": 30}),
        ({"choice": ["yes", "no"]}, {"ignore_eos": True, "max_tokens": 30}),
        ({"grammar": 'root ::= "(" root ")" | [0-9]{30}', "after": "!"}, {"logit_bias": {0: 5}}),
        (LETTERS, {"temperature": 0}),
    ]
    return [ask(structure, [*stem, i], **own) for i, (structure, own) in enumerate(settings)]


def assert_same(results, wanted, tolerance=1e-4):
    for result, own in zip(results, wanted, strict=True):
        assert ids_of(result.outputs) == ids_of(own.outputs) and result.finish_reason == own.finish_reason
        assert_same_logprobs(result.logprobs or [], own.logprobs or [], tolerance)
    assert 0 < sum(r.accepted_tokens for r in results) < sum(r.draft_tokens for r in results)


@pytest.mark.full
def test_a_hundred_sampled_answers_are_valid_and_drafts_change_no_id(alone, ranks):
    """The first ten requests are greedy."""
    requests = [ask(COMPACT[i % 10], random_ids(i, 3), seed=i, temperature=min(i // 10, 1)) for i in range(110)]
    wanted, requests = scripted(alone, requests)
    results = ranks.run(requests)
    assert count_valid(results[10:], SCHEMAS * 10) >= 90
    assert len({result.text for result in results}) > 70
    assert_same(results, wanted)
    assert sum(r.accepted_tokens for r in results) > sum(len(r.token_ids) for r in results) / 2


def test_every_feature_at_once(alone, ranks):
    wanted, requests = scripted(alone, mixture())
    before, results = ranks.engine.stats().preemptions, ranks.run(requests)
    assert_same(results, wanted)
    assert ranks.engine.stats().preemptions > before and any(result.cached_tokens for result in results)
    first, second = results[0].outputs
    assert first.text != second.text and re.fullmatch("[a-z]{80}", first.text + second.text)
    assert re.fullmatch("[ab]{30,}", results[3].text)
    assert results[5].text in ("yes", "no") and len(results[5].token_ids) == 30
    assert re.fullmatch(r"[^!]+!(\(*)[0-9]{30}\)*", results[6].text)


def through_fault(llm, alone, fault):
    wanted, requests = scripted(alone, [ask({"regex": "[a-z]{100}"}, [i], max_tokens=200) for i in range(2)])
    stream, masks = Stream(llm, *requests), psutil.Process(llm.engine.guides.client.process.pid)
    while len(stream.seen) < 6:
        stream.next()
    masks.suspend()  # So that the answers cannot end first.
    fault(masks)
    for result in wanted:
        pieces = [piece for piece in stream.drain() if piece.request_id == result.request_id]
        assert [token for piece in pieces for token in piece.token_ids] == result.token_ids


@pytest.mark.full
def test_answers_outlive_a_rank(alone, ranks):
    def fault(masks):
        os.kill(ranks.engine.rank_status()[-1].pid, signal.SIGKILL)
        eventually(lambda: ranks.engine.restarts, 30)
        masks.resume()

    through_fault(ranks, alone, fault)


def test_answers_outlive_a_rank_in_the_drivers_process(model, alone):
    def fault(masks):
        llm.engine.ranks.cast("throw", 0)
        eventually(lambda: llm.engine.restarts, 30)
        masks.resume()

    with LLM(model, device="cpu", **ORACLE, **PROBE) as llm:
        through_fault(llm, alone, fault)


def test_free_rows_wait_for_neither_masks_nor_a_compile_and_answers_outlive_the_mask_process(alone):
    def fault(masks):
        with ThreadPoolExecutor(1) as pool:
            compiling = pool.submit(alone.run, [ask({"choice": ["new"]})])
            try:
                assert len(Stream(alone, Request([1], greedy_params(20))).token_ids()) == 20
                assert not compiling.done() and alone.engine.stats().running == 2
            finally:
                masks.kill()
            assert compiling.result()[0].text == "new"

    through_fault(alone, alone, fault)


@pytest.mark.parametrize(
    ("structure", "named"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "schema cannot be used: .*uniqueItems"),
        ({"json": {"$ref": "other.json"}}, "does not fetch"),
        ({"json": {"$ref": "#"}}, "no text can satisfy"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"grammar": "root ::= missing"}, "'missing' not found"),
        ({"grammar": "start: <|unknown|>"}, "unknown"),
        ({"grammar": "start: " + "(" * 9999}, "too deeply nested"),
        ({"grammar": "root ::= " + "(" * 9999}, "recursion"),
    ],
)
def test_a_bad_grammar_is_refused_in_one_line(alone, structure, named):
    with pytest.raises(InvalidRequest, match=named) as refusal:
        alone.run([ask(structure)])
    assert len(str(refusal.value)) < 500 and "\n" not in str(refusal.value)


def test_a_grammar_that_fails_in_mid_answer_fails_alone_at_the_same_token_with_drafts(alone, ranks):
    letters = alone.engine.tokenizer.encode("abcdef")
    doomed = replace(ask({"grammar": 'start: "abcdef" loop\nloop: loop "c"'}), script=[*letters, 1])
    for llm in (alone, ranks):
        with pytest.raises(GenerationError, match="grammar failed: no text") as failure:
            llm.run([doomed, ask(LETTERS)])
        assert [result.finish_reason for result in failure.value.results] == ["error", "stop"]
        assert failure.value.results[0].token_ids == letters
        assert llm.engine.stats()[:3] == (0, 0, 0)


def chain(links):
    return {"grammar": "start: a0\n" + "".join(f'a{i}: "a" a{i + 1}?\n' for i in range(links)) + f'a{links}: "b"'}


def test_a_grammar_that_crashes_llguidance_or_takes_too_long_is_refused_and_others_go_on(model, monkeypatch):
    """The stack is made small, and the time short, so that an ordinary grammar is too much for them."""
    program = "from enfilade.runtime.sampling import mask_process as p; p._STACK = 2**20; p.main()"
    monkeypatch.setattr(mask_client, "_COMMAND", (*mask_client._COMMAND[:2], "-c", program))
    monkeypatch.setattr(mask_client, "PATIENCE", 2.0)
    slow = {"grammar": "root ::= a0\n" + "".join(f'a{i} ::= "a" a{i + 1}\n' for i in range(9000)) + 'a9000 ::= "b"'}
    with LLM(model, device="cpu", **PROBE) as llm:
        for structure, named in ((chain(9000), "crashes llguidance"), (slow, "more than 2 s")):
            stream = Stream(llm, ask({"regex": "[a-z]{99}"}, max_tokens=100))
            with pytest.raises(InvalidRequest, match=named):
                llm.run([ask(structure)])
            assert re.fullmatch("[a-z]{99}", "".join(piece.text for piece in stream.drain()))
        masks = psutil.Process(llm.engine.guides.client.process.pid)
    eventually(lambda: not masks.is_running(), 30)
    with pytest.raises(EngineClosed):
        llm.run([ask(LETTERS)])


def test_a_long_chain_of_rules_and_many_choices_are_served(alone):
    choices = [f"choice {i}" for i in range(10_000)]
    first, second = alone.run([ask(chain(3000), max_tokens=3), ask({"choice": choices})])
    assert first.text[0] == "a" and second.text in choices


def test_what_cannot_be_constrained_is_refused(alone, tmp_path):
    with pytest.raises(InvalidRequest, match="forced script"):
        alone.run([replace(ask(LETTERS), forced=True, script=[1])])
    for named, config in (("tokenizer", {"tokenizer": False}), ("eos_token_id", {"eos_token_id": None})):
        folder = write_tiny(tmp_path / named, num_hidden_layers=1, **config)
        if named == "eos_token_id":
            edit_json(folder / "tokenizer_config.json", drop=["eos_token"])
        with LLM(folder, device="cpu", **PROBE) as llm, pytest.raises(InvalidRequest, match=f"needs an? {named}"):
            llm.run([ask(LETTERS)])


@pytest.mark.parametrize(
    "kind", ["dflash2", *(pytest.param(k, marks=pytest.mark.full) for k in ("dflash", "dspark", "mtp"))]
)
def test_trained_kinds_of_drafter_change_no_id(tiny_qwen3, tmp_path, kind):
    """Sampled at a high temperature, so that the noise that they share with the target gets drafts accepted."""
    if kind == "mtp":
        target, drafter = write_deepseek(tmp_path, tokenizer=True), {"method": kind, "num_speculative_tokens": 3}
    else:
        target = tiny_qwen3
        drafter = {"model": save_random(tmp_path, tiny_config(kind), target), "num_speculative_tokens": DRAFTS[kind]}
    requests = [ask({"regex": "[ -~]{40}"}, temperature=30), ask(COMPACT[4], temperature=0)]
    with LLM(target, device="cpu", speculative_config=drafter, **PROBE) as llm:
        assert_same(llm.run(requests), llm.run([replace(request, speculate=False) for request in requests]))


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_smol_at_pp2_with_drafts_writes_a_hundred_valid_answers():
    drafter = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with LLM(SMOL, pp=2, dtype="float32", speculative_config=drafter, max_model_len=512, **PROBE) as llm:
        turns = (
            [{"role": "user", "content": f"Write JSON for the schema {schema}".replace("'", '"')}] for schema in SCHEMAS
        )
        prompts = list(zip(SCHEMAS, map(llm.engine.tokenizer.encode_chat, turns), strict=True))
        results = llm.run(
            [ask({"json": schema}, prompt, n=10, seed=10 * i) for i, (schema, prompt) in enumerate(prompts)]
        )
        answers = [output for result in results for output in result.outputs]
        finished = count_valid(answers, [schema for schema in SCHEMAS for _ in range(10)])
        accepted, drafted = (
            sum(getattr(each, name) for each in answers) for name in ("accepted_tokens", "draft_tokens")
        )
        print(f"{finished} of {len(answers)} finished, all valid; {accepted} of {drafted} drafts were accepted")
        assert finished >= 80 and accepted >= 100

        greedy = [ask({"json": schema}, prompt, temperature=0) for schema, prompt in prompts]
        assert_same(llm.run(greedy), llm.run([replace(request, speculate=False) for request in greedy]))


@pytest.mark.gpu
def test_graphs_apply_masks_as_the_cpu_does_and_no_step_waits_for_the_device(model, alone):
    wanted, requests = scripted(alone, [*mixture(), *(ask(structure) for structure in COMPACT)])
    with LLM(model, **SMALL, **ORACLE, **PROBE) as llm:
        assert len(llm.engine.ranks._worker.graphs) > 0
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = llm.run(requests)
            one_by_one = [llm.run([request])[0] for request in requests[:3]]  # A free row meets stale masks.
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_same(results, wanted, tolerance=1e-3)
    assert_same(one_by_one, wanted[:3], tolerance=1e-3)
    assert count_valid(results[-10:], SCHEMAS) >= 8
