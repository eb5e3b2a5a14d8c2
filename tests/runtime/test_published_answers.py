"""Each family's answers: what its template writes parses back, and what its grammars allow is valid."""

import json
import random
import re

import jsonschema
import pytest

from enfilade import LLM, InvalidRequest, Reply, SamplingParams, StructuredOutputs, ToolCall
from enfilade.launch.server.openai.reasoning_tokens import ReasoningTokens
from enfilade.runtime.chat.settings import ChatSettings
from tests.checkpoints import EOS, write_tiny
from tests.runtime.chat_models import arguments_of, function
from tests.runtime.published_models import PUBLISHED, write_published
from tests.runtime.schemas import record
from tests.runtime.test_chat import HI
from tests.runtime.test_chat_turns import FLAT, NOT_FLAT, parse, prompt, wander
from tests.runtime.test_generated_schemas import GENERATED
from tests.runtime.test_strict_tools import GOOD, TOOLS, allows, strict, written

WITH_CALLS = [name for name in PUBLISHED if name != "gemma3"]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
TYPED = [function("f", {"s": STRING, "n": INTEGER, "o": {"type": "array"}, "b": {"type": "boolean"}})]
WORDS = ["1", "true", "é😀", "a, b", '"', "\\", "{x:1}", "]", "<b>", " \n ", "</invoke>", "call:f{"]


def answer_to(tokenizer, turn, reply, **options):
    """The text with which a model would give `reply`, taken from what its template writes for that message."""
    whole = prompt(tokenizer, [*HI, reply.message()], add_generation_prompt=False, **options)
    answer = whole[len(start := tokenizer.decode(turn.ids)) :]
    assert whole.startswith(start)
    ends = "|".join(re.escape(tokenizer.decode([token])) for token in (EOS, *turn.stop_ids))
    return re.sub(rf"({ends})\n?$", "", answer)


def made(name, *arguments):
    return tuple(ToolCall(name, json.dumps(each)) for each in arguments)


@pytest.mark.parametrize("name", WITH_CALLS)
def test_what_the_template_writes_parses_back(published, name):
    tokenizer, rng, options = published(name), random.Random(name), {"tools": TYPED, "thinking": True}
    turn = tokenizer.open_chat(HI, **options)

    def text():
        return "".join(rng.choices(WORDS, k=rng.randrange(4)))

    for _ in range(12):
        values = [{"s": text(), "n": -7, "o": [text(), {"k": None}, 1.5], "b": False} for _ in range(rng.randrange(3))]
        calls = [dict(rng.sample(list(each.items()), rng.randrange(5))) for each in values]
        reasoning, content = f"a{text()}b" * PUBLISHED[name].reasons, "" if calls else f"c{text()}d"
        answer = answer_to(tokenizer, turn, Reply(reasoning, content, made("f", *calls)), **options)
        ids, reply = tokenizer.encode(answer, False), parse(turn, *answer)
        assert (reply.reasoning, reply.content, arguments_of(reply)) == (reasoning, content, [("f", a) for a in calls])
        assert parse(turn, answer) == reply and not tokenizer.unparsed_ids.intersection(ids)
        id_pattern = "[A-Za-z0-9]{9}" if "[TOOL_CALLS]" in answer else r"call_\w+"
        assert all(re.fullmatch(id_pattern, each.id) for each in reply.tool_calls)

        (counter := ReasoningTokens(turn, tokenizer)).add(ids)
        assert counter.count - len(reasoning.encode()) in (0, 1)  # The line break before the closing tag counts.


@pytest.mark.parametrize("name", WITH_CALLS)
def test_each_grammar_allows_what_the_template_writes_and_no_wrong_call(published, name):
    tokenizer, reasoning = published(name), "So <" * PUBLISHED[name].reasons
    as_json = StructuredOutputs(json=record(done={"type": "boolean"}))
    for choice, requested in (("required", None), (TOOLS[0], None), ("auto", None), ("auto", as_json), ("none", None)):
        options = {"tools": TOOLS[:1] if choice == "required" else TOOLS, "tool_choice": choice, "thinking": True}
        turn = tokenizer.open_chat(HI, **options)
        verdicts = [
            ("", made("f", GOOD), choice != "none"),
            ("", made("f", GOOD, GOOD | {"note": None}), choice in ("required", "auto")),
            ("", made("loose", {"set": []}), choice == "auto"),
            ("", made("f", GOOD | {"n": "x"}), False),
            ("", made("f", GOOD | {"unit": "K"}), False),
            ("", made("f", {"n": 1}), False),
            ("", made("unknown", {}), False),
            ("No need: 1 < 2", (), choice in ("auto", "none") and not requested),
            ('{"done": true}', (), choice in ("auto", "none")),
        ]
        rule = turn.constraint(requested)
        for content, calls, is_allowed in verdicts:
            text = answer_to(tokenizer, turn, Reply(reasoning, content, calls), **options)
            assert allows(tokenizer, rule, text) == is_allowed, (choice, text)
            assert is_allowed or content or not allows(tokenizer, rule, text, spelt=True)


@pytest.mark.parametrize("name", PUBLISHED)
def test_whatever_a_forced_answer_says_is_a_valid_call(published, name):
    tokenizer, rng = published(name), random.Random(0)
    for tools, choice in ((FLAT, "required"), (FLAT, FLAT[0]), (NOT_FLAT, "required")):
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {"const": {}}) for tool in tools}
        for thinking in (False, True):
            turn = tokenizer.open_chat(HI, tools=tools, tool_choice=choice, thinking=thinking)
            reply = parse(turn, text := wander(tokenizer, turn.constraint(None).grammar, rng))
            assert reply.tool_calls and not reply.content, text
            for called, arguments in arguments_of(reply):
                jsonschema.validate(arguments, schemas[called])


@pytest.mark.parametrize(
    "name", ["gemma4", *(pytest.param(each, marks=pytest.mark.full) for each in ("glm4.7", "minimax", "ministral3"))]
)
@pytest.mark.parametrize("case", GENERATED)
def test_a_generated_schema_is_forced(published, name, case):
    (schema, _), tokenizer, rng = GENERATED[case], published(name), random.Random(0)
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    turn = tokenizer.open_chat(HI, tools=[tool], tool_choice=tool, thinking=False)
    ((_, arguments),) = arguments_of(parse(turn, wander(tokenizer, turn.constraint(None).grammar, rng)))
    jsonschema.validate(arguments, schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "minLength": 1, "maxLength": 2}, ["é", "a\n"], ["", "abc", 1]),
        ({"type": ["string", "null"], "enum": ["", "a", None]}, ["", "a", None], ["b"]),
        ({"type": ["string", "integer"]}, ["1", 1], [None]),
        ({"type": "array", "items": STRING, "minItems": 1, "maxItems": 2}, [["a"], ["a", "b"]], [[], ["a"] * 3, [1]]),
        ({"type": "object", "additionalProperties": INTEGER}, [{}, {"a b": 1, "é": 2}], [{"a": "1"}]),
        (record(b=STRING, A=INTEGER, **{"c:d": STRING}), [{"b": "", "A": 1, "c:d": "x"}], [{"b": ""}]),
        ({}, [{"a": [1, "b", None, {"c": True}]}], []),
        ({"type": "integer", "maximum": 5}, [5], [6, "5"]),
    ],
)
def test_gemmas_grammar_keeps_a_schema_in_gemmas_own_notation(published, schema, good, bad):
    tokenizer, rng = published("gemma4"), random.Random(0)
    turn = tokenizer.open_chat(HI, tools=[function("f", {"x": schema}, ["x"])], tool_choice=function("f"))
    rule = turn.constraint(None)
    for value in good + bad:
        text = written(turn, "f", {"x": value})
        assert allows(tokenizer, rule, text) == (value in good), text
        assert arguments_of(parse(turn, text)) == [("f", {"x": value})]
    for _ in range(3):
        ((_, arguments),) = arguments_of(parse(turn, wander(tokenizer, rule.grammar, rng)))
        jsonschema.validate(arguments["x"], schema)


@pytest.mark.parametrize(("name", "closer"), [("gemma4", '<|"|>'), ("glm4.7", "</arg_value>")])
def test_a_forced_string_cannot_spell_its_own_end(published, name, closer):
    tokenizer = published(name)
    turn = tokenizer.open_chat(HI, tools=TYPED, tool_choice="required", thinking=False)
    before, _, after = written(turn, "f", {"s": "VALUE"}).partition("VALUE")
    assert allows(tokenizer, turn.constraint(None), [before, *closer[:-1], after], spelt=True)
    assert not allows(tokenizer, turn.constraint(None), [before, *closer, after], spelt=True)


def test_a_strict_tool_whose_name_the_format_cannot_hold_is_refused(published):
    with pytest.raises(InvalidRequest, match=r"tool f\{ cannot be strict.*its name"):
        published("gemma4").open_chat(HI, tools=[strict(function("f{"))])


@pytest.mark.parametrize(
    ("name", "options", "text", "reply"),
    [
        ("gemma4", {}, "<|channel>thought\n<channel|>Dry.<turn|>", Reply("", "Dry.")),
        ("gemma4", {"thinking": True}, "<|channel>thought<channel|>Dry.", Reply("", "Dry.")),
        ("gemma4", {"thinking": True}, "thought is free", Reply("", "thought is free")),
        ("gemma4", {"thinking": True}, "<|channel>thought\na<channel|><think>b<channel|>", Reply("a", "<think>b")),
        ("glm4.5", {"thinking": False}, "\nDry.<|user|>", Reply("", "Dry.")),
        ("glm4.7", {}, "Cut sho", Reply("Cut sho")),
        ("ministral3", {}, "[THINK]\na\n[/THINK]\nb</s>", Reply("\na\n", "\nb")),
        ("ministral3", {}, "No thought", Reply("", "No thought")),
    ],
)
def test_reasoning_as_each_model_writes_it(published, name, options, text, reply):
    turn = published(name).open_chat(HI, **options)
    assert parse(turn, text) == parse(turn, *text) == reply


def test_gemma_3_may_put_its_call_in_a_block_of_code(published):
    tokenizer = published("gemma3")
    turn = tokenizer.open_chat(HI, tools=TOOLS)
    fenced, other = (f"I look.\n```json\n{written(turn, name, GOOD)}\n```" for name in ("f", "Ada"))
    assert parse(turn, *fenced) == Reply("", "I look.", made("f", GOOD)) and parse(turn, *other) == Reply("", other)
    assert allows(tokenizer, turn.constraint(None), other)
    assert not allows(tokenizer, turn.constraint(None), fenced.replace('"C"', '"K"'))


@pytest.mark.parametrize(
    ("name", "tool_parser", "reasoning_parser"),
    [
        ("gemma4", "gemma4", "gemma4"),
        ("glm4.5", "glm47", "glm47"),
        ("glm4.7", "glm47", "glm45"),
        ("minimax", "minimax_m2", "minimax_m2_append_think"),
        ("mistral-nemo", "mistral", None),
        ("ministral3", "mistral", "mistral"),
        ("qwen3.6", "qwen3_coder", "qwen3"),
    ],
)
def test_vllms_names_choose_what_the_template_does(published, name, tool_parser, reasoning_parser):
    named = ChatSettings(tool_parser=tool_parser, reasoning_parser=reasoning_parser)
    chosen, detected = (published(name).open_chat(HI, tools=TYPED, settings=each).syntax for each in (named, None))
    assert (type(chosen.calls), chosen.tags) == (type(detected.calls), detected.tags)


@pytest.mark.full
@pytest.mark.parametrize("name", ["gemma4", "glm4.5", "minimax", "ministral3"])
def test_the_engine_ends_the_reasoning_at_its_budget_and_forces_a_call(tmp_path, name):
    folder = write_published(
        write_tiny(tmp_path, tokenizer=False, num_hidden_layers=1, max_position_embeddings=2048), name
    )
    tool = function(
        "f", {"on": {"type": "boolean"}, "unit": {"enum": ["C"]}}, ["on", "unit"], additionalProperties=False
    )
    with LLM(str(folder), max_model_len=2048) as llm:
        tokenizer = llm.engine.tokenizer
        turn = tokenizer.open_chat(HI, tools=[tool], tool_choice=tool, thinking=True)
        start, end = (tokenizer.encode(tag, False)[0] for tag in (turn.syntax.tags.start, turn.syntax.tags.end))
        eager_to_think = {start: 60, tokenizer.encode("a", False)[0]: 50, end: -100}
        for budget in (0, 5):
            given = SamplingParams(seed=0, max_tokens=120, thinking_token_budget=budget, logit_bias=eager_to_think)
            (result,) = llm.generate(turn.ids, turn.params(given))
            reply = parse(turn, result.text)
            # The line break with which MiniMax's prompt ends is a part of the reasoning.
            assert reply.reasoning == "a" * (budget - turn.thinking) and not reply.content
            ((_, arguments),) = arguments_of(reply)
            jsonschema.validate(arguments, tool["function"]["parameters"])
