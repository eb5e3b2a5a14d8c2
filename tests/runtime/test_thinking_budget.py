"""Reasoning ends exactly at its budget, whatever the drafts, the grammar and the layout."""

import json
import os
import re
import signal
from dataclasses import replace

import pytest

from enfilade import LLM, InvalidRequest, Request, SamplingParams
from enfilade.runtime.chat.reasoning import THINK_TAGS
from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.sampling.thinking_budget import ThinkingBudget
from enfilade.runtime.sampling.token_masks import full_mask
from enfilade.runtime.steps import Outcome, RowParams, StepResult
from tests import oracle as hf
from tests.checkpoints import BOS, EOS, VOCAB_SIZE, write_tiny
from tests.probes import CYCLE, ORACLE, PROBE
from tests.runtime.chat_models import function, write_family
from tests.runtime.helpers import Stream, greedy_params, ids_of
from tests.runtime.test_scheduler import make_scheduler

OPEN, CLOSE = EOS + 1, EOS + 2
HI = [{"role": "user", "content": "hi"}]
NEVER_CLOSES = {CLOSE: -100}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_family(write_tiny(tmp_path_factory.mktemp("thinker"), num_hidden_layers=2), "qwen3.5")


@pytest.fixture(scope="module")
def thinker(model):
    with LLM(model, device="cpu", **ORACLE, **PROBE) as llm:
        assert llm.engine.tokenizer.encode("<think></think>") == [OPEN, CLOSE]
        yield llm


def budgeted(budget, max_tokens=24, **settings):
    return greedy_params(max_tokens, thinking_token_budget=budget, **{"logit_bias": NEVER_CLOSES} | settings)


def by_transformers(model, prompt, free, closing, total):
    settings = {"eos_token_id": None, "sequence_bias": [[[CLOSE], -100.0]]}
    start = (hf.greedy(model, prompt, free, **settings) if free else []) + closing
    return start + hf.greedy(model, prompt + start, total - len(start), **settings)


def test_drafts_change_no_token_at_any_offset_of_the_budget_in_a_round(thinker, model):
    prompt, budgets = [5, 6, OPEN], range(11)
    wanted = [by_transformers(model, prompt, budget, [CLOSE], 16) for budget in budgets]
    unbounded = by_transformers(model, prompt, 15, [], 16)
    try:
        for wrong_from, scripts in ((7, wanted), (7, [unbounded] * 11), (CYCLE, wanted), (0, wanted)):
            thinker.engine.ranks.call("wrong_from", wrong_from)
            results = thinker.run([Request(prompt, budgeted(n, 16), script=scripts[n]) for n in budgets])
            assert ids_of(results) == wanted
            assert (sum(result.accepted_tokens for result in results) > 20) == (wrong_from != 0)
    finally:
        thinker.engine.ranks.call("wrong_from", CYCLE)


def test_a_marker_of_several_tokens_is_forced_whole_and_the_prompts_reasoning_counts(oracle, tiny_qwen3):
    encode = oracle.engine.tokenizer.encode
    prompt, budgets = encode("<think>a</think>b<think>abc"), range(0, 12, 2)
    wanted = [by_transformers(tiny_qwen3, prompt, max(n - 3, 0), encode("</think>"), 20) for n in budgets]
    requests = [Request(prompt, budgeted(n, 20), script=own) for n, own in zip(budgets, wanted, strict=True)]
    assert ids_of(oracle.run(requests)) == wanted


def test_only_open_reasoning_is_closed(thinker):
    def answer(prompt, start, **settings):
        """Its first tokens are `start`, and the rest the model's."""
        request = Request(prompt, budgeted(3, 12, **settings), script=start, forced=True)
        return thinker.run([request])[0].token_ids

    newline, letter = thinker.engine.tokenizer.encode("\na")
    assert answer([1], [newline, OPEN]).index(CLOSE) == 5
    assert answer([1], [letter], starts_in_reasoning=True).index(CLOSE) == 3
    assert answer([OPEN], [letter, CLOSE]).count(CLOSE) == 1
    assert answer([OPEN], [letter, CLOSE, OPEN])[:6].count(CLOSE) == 2
    assert CLOSE not in answer([1], [letter, OPEN])
    assert CLOSE not in answer([OPEN, 1, CLOSE], [letter])
    turn = thinker.engine.tokenizer.open_chat([{"role": "user", "content": "<think>"}], thinking=False)
    assert turn.params(budgeted(3)).thinking_token_budget is None


def chats(tokenizer):
    """Sampled answers under a regex and under a forced call. Their reasoning is ASCII, so no character is open."""
    others = set(range(VOCAB_SIZE)) - set(tokenizer.encode("".join(map(chr, range(32, 127)))))
    base = SamplingParams(seed=3, max_tokens=120, logit_bias=dict.fromkeys(others, -100))
    plain = tokenizer.open_chat(HI)
    tool = function("f", {"x": {"enum": [7]}}, ["x"])
    call = tokenizer.open_chat(HI, tools=[tool], tool_choice="required", parallel_tool_calls=False)
    for budget in range(1, 10):
        params = replace(base, thinking_token_budget=budget)
        if budget % 3:
            yield plain, plain.params(replace(params, structured_outputs={"regex": "[0-9]{6}"})), budget
        else:
            yield call, call.params(params), budget


def test_a_grammar_sees_the_forced_marker(thinker):
    cases = list(chats(thinker.engine.tokenizer))
    wanted = thinker.run([Request(turn.ids, params, speculate=False) for turn, params, _ in cases])
    for (turn, _, budget), result in zip(cases, wanted, strict=True):
        assert result.token_ids.index(CLOSE) == budget - 1  # The prompt has a line break of the reasoning.
        reply = turn.parser().feed(result.text, last=True)
        if budget % 3:
            assert re.fullmatch("[0-9]{6}", reply.content)
        else:
            assert [json.loads(call.arguments) for call in reply.tool_calls] == [{"x": 7}]
    drafted = [
        Request(turn.ids, params, script=w.token_ids) for (turn, params, _), w in zip(cases, wanted, strict=True)
    ]
    results = thinker.run(drafted)
    assert ids_of(results) == ids_of(wanted) and all(result.accepted_tokens for result in results)


def test_under_a_grammar_a_character_is_finished_first(thinker):
    lead, rest = thinker.engine.tokenizer.encode("é")
    grammar = {"grammar": f'start: /é*/ <[{CLOSE}]> "ok"'}
    params = budgeted(3, structured_outputs=grammar, ignore_eos=False)
    (result,) = thinker.generate([[OPEN]], params)
    assert result.token_ids[:5] == [lead, rest, lead, rest, CLOSE] and result.text.endswith("ok")


@pytest.mark.parametrize("stages", [1, 3])
def test_a_request_far_from_its_budget_keeps_the_pipeline_full(stages):
    scheduler = make_scheduler(Capacity(500, 4, 32, 100, 16, False), stages)
    budget = ThinkingBudget(30, THINK_TAGS, [2], {1: b"a", 2: b"</think>"}, 8)
    budget.read_prompt([1], starts_in_reasoning=True)
    scheduler.add(seq := Seq([1], RowParams(1, 400, restricted=True), allowed=full_mask(8), budget=budget))
    depths = []
    for _ in range(40):
        while scheduler.schedule():
            pass
        depths.append(len(scheduler.in_flight))
        step, _ = scheduler.in_flight[0]
        token = 1 if step.masks[0][0] == full_mask(8) else 2
        scheduler.confirm(StepResult(step.id, [Outcome([token], None, 0)], [], []))
    assert seq.tokens[1:] == [1] * 30 + [2] + [1] * 9
    # The token after the marker could open the reasoning again, so it is awaited too.
    assert set(depths[: 30 - stages] + depths[32:]) == {stages + 1}


def test_a_budget_that_min_tokens_would_forbid_is_refused(thinker):
    with pytest.raises(InvalidRequest, match="min_tokens forbids"):
        thinker.generate([[OPEN]], budgeted(1, min_tokens=5, stop_token_ids=[CLOSE]))


@pytest.mark.full
def test_budgets_hold_at_pp2_through_preemption_and_recovery(thinker, model):
    requests = [Request(turn.ids, params) for turn, params, _ in chats(thinker.engine.tokenizer)]
    requests += [Request([BOS, n, OPEN], budgeted(n, 70, temperature=1, seed=n)) for n in range(0, 60, 5)]
    wanted = thinker.run(requests)
    requests = [replace(request, script=own.token_ids) for request, own in zip(requests, wanted, strict=True)]
    with LLM(model, pp=2, device="cpu", num_gpu_blocks_override=20, **ORACLE, **PROBE) as llm:
        assert ids_of(llm.run(requests)) == ids_of(wanted)
        assert llm.engine.stats().preemptions
        pid = llm.engine.ranks.call("pid")[1]
        stream = Stream(llm, *requests[::-1])
        for _ in range(15):
            stream.next()
        os.kill(pid, signal.SIGKILL)
        for own in wanted:
            pieces = [piece for piece in stream.drain() if piece.request_id == own.request_id]
            assert [token for piece in pieces for token in piece.token_ids] == own.token_ids
        assert llm.engine.restarts == 1
