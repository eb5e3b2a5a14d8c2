"""One request cannot starve the rest. These count work and memory; `launch bench limits` takes the times."""

import json
import random
import sys
import tracemalloc
from contextlib import closing
from types import SimpleNamespace

import jsonschema
import pytest

from enfilade import InvalidRequest, QueueFull, Request, SamplingParams
from enfilade.launch.server.openai.routes import open_exchange
from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.driver.answers import Answer
from enfilade.runtime.driver.seqs import Capacity, Progress, Seq
from enfilade.runtime.steps import RowParams
from tests.launch.clients import make_engine
from tests.launch.web import CHAT, COMPLETIONS, ask, attached
from tests.runtime.chat_models import arguments_of, function, write_family
from tests.runtime.test_chat_turns import parse, wander
from tests.runtime.test_scheduler import make_scheduler

HI = [{"role": "user", "content": "hi"}]


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def peak_bytes_of_refusal(error, action):
    def refused():
        with pytest.raises(error):
            action()

    return peak_bytes(refused)


def calls_made(action):
    """Of functions in Python and in C, on this thread."""
    events = []
    sys.setprofile(lambda frame, event, _: events.append(event in ("call", "c_call")))
    try:
        action()
    finally:
        sys.setprofile(None)
    return sum(events)


def test_waiting_answers_share_their_prompt_and_a_full_queue_refuses_before_any_copy(roomy_qwen3):
    prompt, one_copy = [7] * 60_000, 8 * 60_000
    with closing(make_engine(roomy_qwen3, max_num_seqs=1, max_queued_requests=256)) as engine:

        def submit():
            engine.submit([Request(prompt, SamplingParams(n=256))], lambda _: None)

        engine.submit([Request([1], SamplingParams(max_tokens=None, ignore_eos=True))], lambda _: None)
        assert peak_bytes(submit) < 8 * one_copy
        assert peak_bytes_of_refusal(QueueFull, submit) < one_copy


def test_stop_strings_that_keep_matching_in_part_cost_what_the_new_text_does(tiny_qwen3):
    tokenizer = Tokenizer(tiny_qwen3)
    (a,) = tokenizer.encode("a")
    stops = ["a" * 1000 + "."] + [f"a{number}".ljust(1000, "-") for number in range(63)]
    answer = Answer(Request("", SamplingParams(stop=stops)), 0, Seq([a], RowParams(1, 9999)), tokenizer, print)

    def one_token():
        answer.advance(Progress(answer.seq, [a], None))

    answer.advance(Progress(answer.seq, [a] * 5, None))
    early = calls_made(one_token)
    answer.advance(Progress(answer.seq, [a] * 2000, None))
    assert calls_made(one_token) < 2 * early


def linked_tool(arguments, definitions):
    """Every argument leads to every definition."""

    def to(number):
        return {"$ref": f"#/$defs/d{number % definitions}"}

    def definition(number):
        link = [
            to(number + 1),
            {"anyOf": [to(number + 1), {"type": "null"}]},
            {"type": "array", "items": to(number + 1)},
        ]
        properties = {"flag": {"type": "boolean"}, f"mark{number}": {"const": number}, "next": link[number % 3]}
        required = [f"mark{number}"] * (number % 2)
        return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}

    defined = {"$defs": {f"d{number}": definition(number) for number in range(definitions)}}
    return function("f", {f"a{n}": to(2 * n) | {"description": "?"} for n in range(arguments)}, ["a0"], **defined)


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek"])
def test_a_forced_tools_definitions_are_compiled_once(tmp_path, family):
    architecture = "DeepseekV4ForCausalLM" if family == "deepseek" else "Qwen3ForCausalLM"
    model = SimpleNamespace(folder=write_family(tmp_path, family), architecture=architecture, eos_token_ids=(257,))
    tokenizer, rng, tool = Tokenizer(tmp_path, model), random.Random(0), linked_tool(30, 60)

    def turn_for(tool):
        return tokenizer.open_chat(HI, tools=[tool], tool_choice=tool, thinking=False)

    grammar = turn_for(tool).constraint(None).grammar
    assert all(grammar.count(f'"const":{number}}}') == 1 for number in range(60))
    for _ in range(10):
        ((_, arguments),) = arguments_of(parse(turn_for(tool), wander(tokenizer, grammar, rng)))
        jsonschema.validate(arguments, tool["function"]["parameters"])
    huge = turn_for(linked_tool(800, 1600))
    assert peak_bytes_of_refusal(InvalidRequest, lambda: huge.constraint(None)) < 2**24


def test_the_cap_on_logprobs_is_the_whole_requests(roomy_qwen3):
    body = {"prompt": [[1]] * 200, "n": 12, "logprobs": 20, "max_tokens": 60_000}
    with closing(make_engine(roomy_qwen3)) as engine:
        assert open_exchange(COMPLETIONS, body | {"prompt": [[1]] * 2}, engine).requests
        with pytest.raises(InvalidRequest, match="more than 33554432 logprobs"):
            open_exchange(COMPLETIONS, body, engine)


def test_five_million_ids_are_refused_before_they_are_parsed(engine):
    data, answers = b'{"prompt": [' + b"1," * 5_000_000 + b"1]}", []
    with attached(engine) as server:
        assert peak_bytes(lambda: answers.append(ask(server.address, COMPLETIONS, data))) < 4.5 * len(data)
    assert answers[0][0] == 400 and "a list of 5000001 values" in answers[0][1]["error"]["message"]


def test_a_text_far_past_the_context_is_tokenised_only_that_far(engine, monkeypatch):
    context, read, encode = engine.capacity.max_model_len, [], engine.tokenizer.hf.encode
    monkeypatch.setattr(
        engine.tokenizer.hf, "encode", lambda text, **own: read.append(len(text)) or encode(text, **own)
    )
    text = "word " * 400_000
    with attached(engine) as server:
        for url, body in ((COMPLETIONS, {"prompt": text}), (CHAT, {"messages": [{"role": "user", "content": text}]})):
            read.clear()
            assert ask(server.address, url, body)[1]["error"]["code"] == "context_length_exceeded"
            assert sum(read) < 1.2 * context
        assert ask(server.address, "/tokenize", {"prompt": text[:200_000]})[1]["count"] == 200_000
    read.clear()
    with pytest.raises(InvalidRequest, match="more tokens than"):
        engine.submit([Request(text)], print)
    assert sum(read) < 1.2 * context


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_tokenises_only_the_end_that_it_keeps(engine, monkeypatch, side):
    tokenizer, rng = engine.tokenizer, random.Random(0)
    text = "".join(rng.choices(["word ", "é", "</s>", "7"], k=60_000))
    messages = [{"role": "user", "content": text}]
    wholes = tokenizer.encode(text), tokenizer.open_chat(messages).ids
    read, encode = [], tokenizer.hf.encode
    monkeypatch.setattr(tokenizer.hf, "encode", lambda text, **own: read.append(len(text)) or encode(text, **own))
    for url, body, whole in zip((COMPLETIONS, CHAT), ({"prompt": text}, {"messages": messages}), wholes, strict=True):
        exchange = open_exchange(url, body | {"truncate_prompt_tokens": 3000, "truncation_side": side}, engine)
        assert exchange.requests[0].prompt == (whole[-3000:] if side == "left" else whole[:3000])
    assert sum(read) < len(text) / 4
    with pytest.raises(InvalidRequest, match="more than that in prompt"):
        open_exchange(COMPLETIONS, {"prompt": text, "truncate_prompt_tokens": 10**9}, engine)


@pytest.mark.parametrize(("arguments", "in_tags"), [(1, True), (30, False)])
def test_definitions_that_no_rule_can_express_are_not_copied_for_each_use(tmp_path, arguments, in_tags):
    def few(number):
        return {"type": "array", "items": {"$ref": f"#/$defs/d{number % 60}"}, "maxItems": 3}

    defined = {f"d{n}": {"type": "object", "properties": {"a": few(n + 1), "b": few(n + 2)}} for n in range(60)}
    tool = function("f", {f"a{n}": few(n) for n in range(arguments)}, ["a0"], **{"$defs": defined})
    turn = Tokenizer(write_family(tmp_path, "qwen3.5")).open_chat(HI, tools=[tool], tool_choice=tool, thinking=False)
    grammar = turn.constraint(None).grammar
    assert grammar.count('"d7":') == 1 and ("<function=" in grammar) == in_tags


def test_a_text_that_just_fits_is_never_refused_early(tiny_qwen3):
    tokenizer = Tokenizer(tiny_qwen3)
    for text in ("</s>" * 50_001, "x" + "</s>" * 30_000 + "é" * 20_000):
        ids = tokenizer.encode(text)
        assert tokenizer.encode(text, limit=TokenLimit(len(ids), SamplingParams())) == ids


@pytest.mark.parametrize("stages", [1, 2])
@pytest.mark.parametrize("between", [0, 3])
def test_a_short_prompt_shares_the_next_step_with_a_long_prefill(stages, between):
    scheduler = make_scheduler(Capacity(2**15, 8, 2048, 2**14, 16, True), stages)
    long, *others = (Seq([token] * 30_000, RowParams(30_000, 30_001)) for token in range(1 + between))
    short = Seq([9] * 20, RowParams(20, 21))
    scheduler.add(long)
    scheduler.schedule()
    for seq in (*others, short):
        scheduler.add(seq)
    assert [(chunk.row, chunk.size) for chunk in scheduler.schedule().chunks] == [(short.row, 20), (long.row, 2028)]


def test_a_short_prompt_waits_for_neither_a_medium_one_nor_the_many_answers_of_a_long_one():
    scheduler = make_scheduler(Capacity(2**15, 8, 2048, 2**14, 16, True), 4)
    prompts = [[1] * 30_000, [2] * 12_000, *[[3] * 30_000] * 256]
    for prompt in prompts:
        scheduler.add(Seq(prompt, RowParams(len(prompt), len(prompt) + 1)))
    assert len(scheduler.schedule().chunks) == 2
    scheduler.add(short := Seq([9] * 20, RowParams(20, 21)))
    assert scheduler.schedule().chunks[0] == (short.row, 0, 20)


def test_a_stream_of_short_prompts_leaves_a_long_one_half_of_each_step():
    scheduler = make_scheduler(Capacity(2**15, 64, 2048, 2**14, 16, True), 4)
    scheduler.add(long := Seq([0] * 30_000, RowParams(30_000, 30_001)))
    for token in range(1, 40):
        scheduler.add(Seq([token] * 700, RowParams(700, 701)))
    steps = [scheduler.schedule() for _ in range(5)]
    assert [chunk.size for step in steps for chunk in step.chunks if chunk.row == long.row] == [1024] * 5


@pytest.mark.full
def test_the_benchmark_passes_each_limit_under_its_cap_on_memory(launch, tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    code, out, err = launch("bench", "limits", model, "--json", tmp_path / "out")
    assert code == 0 and "Past the limit" in out, err
    report = json.loads((tmp_path / "out").read_text())
    causes = {row["name"]: row["message"] for row in report["refusals"]}
    assert "grammar passes" in causes["A forced tool's grammar"] and "5000000 values" in causes["Ids: 5 million"]
    assert {row["status"] for row in report["refusals"]} == {400, 413, 429} and len(report["scaling"]) == 6
