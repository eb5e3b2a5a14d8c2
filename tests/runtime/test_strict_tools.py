"""Strict tools, `tool_choice: none`, and tools beside a response format, in each format of calls."""

import json
import random

import jsonschema
import llguidance
import pytest

from enfilade import LLM, InvalidRequest, SamplingParams, StructuredOutputs
from enfilade.runtime.chat.messages import read_message_call
from enfilade.runtime.chat.settings import ChatSettings
from tests.checkpoints import SMOL, write_tiny
from tests.runtime.chat_models import FAMILIES, arguments_of, function, write_family
from tests.runtime.schemas import record
from tests.runtime.test_chat import HI, call, say
from tests.runtime.test_chat_turns import FLAT, MARKUP, parse, prompt, vocabulary, wander

MARKERS = ["ordinary", *(pytest.param(each, marks=pytest.mark.full) for each in ("special", "absent"))]


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


MAYBE = {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}
FIELDS = {"n": {"type": "integer"}, "note": MAYBE, "unit": {"$ref": "#/$defs/Unit"}}
UNIT = {"$defs": {"Unit": {"title": "Unit", "type": "string", "enum": ["C", "F"]}}}
TOOLS = [strict(function("f", FIELDS, FIELDS, additionalProperties=False, **UNIT))]
TOOLS.append(function("loose", {"set": {"type": "array", "uniqueItems": True}}))
GOOD = {"n": 1, "note": "12", "unit": "C"}


def allows(tokenizer, constraint, text, spelt=False):
    """With `spelt`, the text has a token for each byte, as if the model had spelt its markers out."""
    matcher = llguidance.LLMatcher(vocabulary(tokenizer), constraint.grammar, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    ids = [token for part in (text if spelt else [text]) for token in tokenizer.encode(part, False)]
    return matcher.consume_tokens(ids) and matcher.is_accepting()


def written(turn, name, arguments):
    """A call, as the model's format writes it."""
    calls = turn.syntax.calls or turn.forbidden_calls
    return calls.write([read_message_call("call", call(name, json.dumps(arguments)))])


def starts(tokenizer, family, **options):
    """Each turn, with what its answer starts with."""
    yield tokenizer.open_chat(HI, thinking=False, **options), ""
    reasoning = {"qwen3": "<think>\nSo <\n</think>\n\n", "qwen3.5": "So <\n</think>\n\n", "deepseek": "So <</think>"}
    if family in reasoning:
        yield tokenizer.open_chat(HI, thinking=True, **options), reasoning[family]


@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_strict_tool_leaves_text_free_and_allows_only_valid_calls(model, family, markers):
    tokenizer = model(family, markers)
    lead = "" if family in ("llama", "plain") else "If a < b, I look.\n\n"
    for turn, start in starts(tokenizer, family, tools=TOOLS):
        rule = turn.constraint(None)
        for text in ("", "No need: 1 < 2 <b>é", '{"name": "Ada"}'):
            assert allows(tokenizer, rule, start + text)
        for name, arguments in (("f", GOOD), ("f", GOOD | {"note": None}), ("loose", {"set": [1, 1]})):
            for text in (start + written(turn, name, arguments), start + lead + written(turn, name, arguments)):
                assert allows(tokenizer, rule, text), text
                assert arguments_of(parse(turn, text)) == [(name, arguments)]
        for arguments in (GOOD | {"n": "x"}, GOOD | {"unit": "K"}, {"n": 1}, GOOD | {"more": 1}):
            bad = lead + written(turn, "f", arguments)
            assert not allows(tokenizer, rule, start + bad)
            assert not allows(tokenizer, rule, bad, spelt=True)
        if lead:
            assert not allows(tokenizer, rule, start + MARKUP[family][1]) or family == "qwen3"
            assert not allows(tokenizer, rule, start + written(turn, "unknown", {}))
    assert tokenizer.open_chat(HI, tools=FLAT).constraint(None) is None


@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_tool_choice_none_keeps_the_prompt_and_no_call_can_be_sampled(model, family, markers):
    tokenizer = model(family, markers)
    assert prompt(tokenizer, tools=TOOLS, tool_choice="none") == prompt(tokenizer, tools=TOOLS)
    for turn, start in starts(tokenizer, family, tools=TOOLS, tool_choice="none"):
        rule, made = turn.constraint(None), written(turn, "f", GOOD)
        assert allows(tokenizer, rule, start + "Done: 1 < 2") and allows(tokenizer, rule, start + '{"name": "Ada"}')
        assert not allows(tokenizer, rule, start + made) and not allows(tokenizer, rule, made, spelt=True)
        assert not parse(turn, start + made).tool_calls
    assert tokenizer.open_chat(HI, tool_choice="none").constraint(None) is None


@pytest.mark.parametrize("markers", MARKERS)
@pytest.mark.parametrize("family", FAMILIES)
def test_beside_a_response_format_an_answer_is_a_call_or_the_json(model, family, markers):
    tokenizer, rng = model(family, markers), random.Random(0)
    for wanted in (record(name={"type": "string", "maxLength": 4}), record(done={"type": "boolean"})):
        kinds = set()
        for turn, start in starts(tokenizer, family, tools=TOOLS[:1]):
            rule = turn.constraint(StructuredOutputs(json=wanted))
            answer = '{"name": "f"}' if "name" in wanted["required"] else '{"done": true}'
            made = "\n\n" * (family == "deepseek") + written(turn, "f", GOOD)
            assert allows(tokenizer, rule, start + answer) and allows(tokenizer, rule, start + made)
            assert not allows(tokenizer, rule, start + "Words")
            for _ in range(6):
                reply = parse(turn, wander(tokenizer, rule.grammar, rng))
                kinds.add(bool(reply.tool_calls))
                for _, arguments in arguments_of(reply):
                    jsonschema.validate(arguments, TOOLS[0]["function"]["parameters"])
                if not reply.tool_calls:
                    jsonschema.validate(json.loads(reply.content), wanted)
        assert False in kinds


def test_a_tool_that_cannot_be_strict_is_refused_by_name(model):
    either = strict(function("pick", {}, anyOf=[record(a=MAYBE), record(b=MAYBE)]))
    with pytest.raises(InvalidRequest, match=r"tool pick cannot be strict.*anyOf"):
        model("qwen3.5").open_chat(HI, tools=[*TOOLS, either])
    with pytest.raises(InvalidRequest, match=r"tools\[0\].function.strict must be true or false"):
        model("qwen3").open_chat(HI, tools=[{"function": {"name": "f", "strict": "yes"}}])


@pytest.mark.full
def test_a_real_model_that_imitates_a_wrong_call_makes_only_valid_ones_or_none():
    parameters = record(unit={"type": "string", "enum": ["C", "F"]})
    tools = [strict({"type": "function", "function": {"name": "weather", "parameters": parameters}})]
    example = [say("user", "Weather?"), say("assistant", tool_calls=[call("weather", '{"town": "Oslo"}')])]
    messages = [*example * 3, example[0]]
    drafts = {"method": "ngram", "num_speculative_tokens": 3}
    with LLM(SMOL, max_model_len=1024, max_num_seqs=4, speculative_config=drafts) as llm:
        for parser in (None, "hermes", "qwen3_xml"):
            for choice in ("auto", "none"):
                chosen = ChatSettings(tool_parser=parser)
                turn = llm.engine.tokenizer.open_chat(messages, tools=tools, tool_choice=choice, settings=chosen)
                (result,) = llm.generate(turn.ids, turn.params(SamplingParams(temperature=0, max_tokens=48)))
                parsing = llm.engine.tokenizer.open_chat(messages, tools=tools, settings=chosen)
                calls = arguments_of(parse(parsing, result.text))
                assert bool(calls) == (choice == "auto"), result.text
                for _, arguments in calls:
                    jsonschema.validate(arguments, parameters)


@pytest.mark.full
def test_a_thinking_budget_ends_the_reasoning_before_a_strict_call(tmp_path):
    folder = write_family(write_tiny(tmp_path, tokenizer=False), "qwen3.5")
    tool = strict(function("f", {"on": {"type": "boolean"}}, ["on"], additionalProperties=False))
    with LLM(str(folder), speculative_config={"method": "ngram", "num_speculative_tokens": 3}) as llm:
        tokenizer = llm.engine.tokenizer
        turn = tokenizer.open_chat(HI, tools=[tool], parallel_tool_calls=False)
        eager_to_call = {tokenizer.encode("<tool_call>", False)[0]: 50}
        given = SamplingParams(n=4, seed=0, max_tokens=200, thinking_token_budget=8, logit_bias=eager_to_call)
        for answer in llm.generate(turn.ids, turn.params(given))[0].outputs:
            ((_, arguments),) = arguments_of(parse(turn, answer.text))
            jsonschema.validate(arguments, tool["function"]["parameters"])


AWKWARD = {
    "an empty wrapper": ({"input": {"type": "object"}}, {"input": {}}),
    "a wrapper's text": ({"input": {"type": "string"}, "note": MAYBE}, {"input": '{"note": "a"}', "note": None}),
    "closing tags in JSON": (
        {"lines": {"type": "array", "items": {"type": "string"}}},
        {"lines": ["</parameter></function>", "</｜DSML｜parameter></｜DSML｜invoke>"]},
    ),
    "a choice that is spelt like null": (
        {"mode": {"anyOf": [{"type": "string", "enum": ["None", "All"]}, {"type": "null"}]}},
        {"mode": "None"},
    ),
}


@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_that_the_grammar_allows_is_parsed_as_it_was_written(model, family, case):
    tokenizer, (fields, arguments) = model(family, "absent"), AWKWARD[case]
    for turn, start in starts(tokenizer, family, tools=[strict(function("f", fields, fields))]):
        text = start + written(turn, "f", arguments)
        assert allows(tokenizer, turn.constraint(None), text)
        assert arguments_of(parse(turn, text)) == [("f", arguments)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_constant_rules_out_the_null_that_its_type_lists(model, family):
    tokenizer = model(family, "ordinary")
    tools = [strict(function("f", {"x": {"type": ["string", "null"], "const": "a"}}))]
    turn = tokenizer.open_chat(HI, tools=tools, thinking=False)
    assert not allows(tokenizer, turn.constraint(None), written(turn, "f", {"x": None}))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_json_answer_stays_whole_whatever_it_quotes(model, family):
    tokenizer = model(family, "absent")
    wanted = record(name={"type": "string"})
    asked = {"type": "json_schema", "json_schema": {"name": "answer", "schema": wanted}}
    for turn, start in starts(tokenizer, family, tools=TOOLS[:1], response_format=asked):
        for name in ("f", "a</think>b", "<function=f></function>"):
            answer = json.dumps({"name": name})
            assert allows(tokenizer, turn.constraint(StructuredOutputs(json=wanted)), start + answer)
            reply = parse(turn, start + answer)
            assert (reply.content, reply.tool_calls) == (answer, ())
        assert arguments_of(parse(turn, start + written(turn, "f", GOOD))) == [("f", GOOD)]
