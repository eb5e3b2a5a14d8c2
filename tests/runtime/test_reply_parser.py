"""Tool calls and reasoning as models really write them, whole and under every way of cutting the text."""

import json
import random
import sys
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, TypeAdapter

from enfilade.runtime.chat.deepseek.calls import DeepSeekCalls
from enfilade.runtime.chat.gemma.calls import GemmaCalls
from enfilade.runtime.chat.glm_calls import Glm45Calls, Glm47Calls
from enfilade.runtime.chat.json_calls import FencedCalls, HermesCalls, LlamaCalls, PlainCalls
from enfilade.runtime.chat.messages import read_message_call
from enfilade.runtime.chat.minimax_calls import MiniMaxCalls
from enfilade.runtime.chat.mistral.calls import MistralCalls, MistralListCalls
from enfilade.runtime.chat.parser import ReplyParser, Syntax
from enfilade.runtime.chat.reasoning import DEEPSEEK_V4_TAGS, GEMMA_TAGS, GLM_45_TAGS, MISTRAL_TAGS, THINK_TAGS
from enfilade.runtime.chat.reply import Reply, ToolCall
from enfilade.runtime.chat.tagged_calls import QwenXmlCalls
from enfilade.runtime.chat.tools import Tools
from enfilade.runtime.driver.stops import Stops
from enfilade.runtime.sampling.params import SamplingParams
from tests.runtime.chat_models import arguments_of

FORMATS = [HermesCalls, LlamaCalls, PlainCalls, QwenXmlCalls, DeepSeekCalls]
FORMATS += [GemmaCalls, Glm45Calls, Glm47Calls, MiniMaxCalls, MistralCalls, MistralListCalls]
TAGS = {DeepSeekCalls: DEEPSEEK_V4_TAGS, GemmaCalls: GEMMA_TAGS, Glm45Calls: GLM_45_TAGS, MistralCalls: MISTRAL_TAGS}
STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
RAIN = {"type": "object", "properties": {"town": STRING, "days": INTEGER}}
OSLO = {"town": "Oslo", "days": 2}
Q = '<|"|>'
D = "｜DSML｜"


def syntax_of(calls, schema=RAIN, forced=False, parallel=True):
    declared = [{"type": "function", "function": {"name": "rain", "parameters": schema}}]
    tools = Tools.read(declared, "required" if forced else "auto", parallel)
    return Syntax(calls(tools), may_think=calls is not DeepSeekCalls, tags=TAGS.get(calls, THINK_TAGS), ends=("</s>",))


def written(calls, arguments=OSLO):
    return calls.write([read_message_call("call", {"function": {"name": "rain", "arguments": arguments}})])


def feed(syntax, pieces, thinking=False):
    """The reply, and each call's name and arguments as a client would join them from its pieces."""
    parser = ReplyParser(thinking, syntax=syntax)
    reply = Reply.join([parser.feed(piece, last=number == len(pieces)) for number, piece in enumerate(pieces, 1)])
    joined = []
    for piece in reply.call_pieces:
        if piece.id is not None:
            joined.append([piece.id, piece.name, ""])
        assert piece.index == len(joined) - 1 and (piece.id is None) == (piece.name is None)
        joined[-1][2] += piece.arguments
    runnable = [each for each in joined if is_object(each[2])]
    assert runnable == [[call.id, call.name, call.arguments] for call in reply.tool_calls]
    return reply, [each[1:] for each in joined]


def is_object(text):
    try:
        return isinstance(json.loads(text, parse_constant=int), dict)
    except ValueError:
        return False


def parse(syntax, text, thinking=False):
    """The reply, which is the same whole, by characters, and cut in two at every place."""
    whole = feed(syntax, [text], thinking)
    for pieces in ([*text, ""], *([text[:cut], text[cut:]] for cut in range(len(text)))):
        assert feed(syntax, pieces, thinking) == whole, pieces
    return whole[0]


@pytest.mark.parametrize("calls", FORMATS)
@pytest.mark.parametrize("town", [STRING, {"anyOf": [STRING, NULL]}, {}])
def test_a_string_streams_while_it_is_written(calls, town):
    value = 'null or "x" < \\ \té😀\n</param <parameter {} END'
    text = written(calls, {"days": 2, "town": value})
    syntax = syntax_of(calls, {"properties": {"town": town, "days": INTEGER}})
    reply = ReplyParser(False, syntax=syntax).feed(text[: text.index("END") + 3])
    (piece,) = reply.call_pieces
    assert (piece.name, json.loads(piece.arguments + '"}')) == ("rain", {"days": 2, "town": value})
    assert not reply.tool_calls and arguments_of(parse(syntax, text)) == [("rain", {"days": 2, "town": value})]


@pytest.mark.parametrize("calls", FORMATS)
def test_a_call_that_is_cut_off_is_content_and_its_pieces_are_no_json(calls):
    text = written(calls)
    whole_at = text.rindex(calls.call[1]) + len(calls.call[1])
    for end in range(whole_at):
        reply, joined = feed(syntax_of(calls), [*text[:end], ""])
        assert (reply, joined) == feed(syntax_of(calls), [text[:end]]) and reply == Reply("", text[:end])
    ((name, start),) = joined
    assert (name, json.loads(start + "}")) == ("rain", OSLO)


@pytest.mark.parametrize("calls", [HermesCalls, QwenXmlCalls, DeepSeekCalls])
def test_a_call_that_ends_open_reasoning_is_made_and_a_drafted_one_is_not(calls):
    syntax, arguments = syntax_of(calls), OSLO | {"town": "<think>"}
    call = written(calls, arguments)
    for ending in ("", "\n</s>", "\n</think>\n\n</s>"):
        reply = parse(syntax, f"I should look.\n\n{call}{ending}", thinking=True)
        assert (reply.reasoning, reply.content, arguments_of(reply)) == ("I should look.", "", [("rain", arguments)])
    assert len(feed(syntax, [f"{call}\n{call}"], thinking=True)[0].tool_calls) == 2
    for thought, content in ((f"Say {call} Or not", ""), (f"Say {call}", "Dry."), (call[:-40], "Dry.")):
        text = thought + (f"</think>{content}" if content else "")
        assert feed(syntax, [*text, ""], thinking=True) == (Reply(thought, content), [])
    reply = parse(syntax, f"{call}</think>{written(calls)}", thinking=True)
    assert (reply.reasoning, arguments_of(reply)) == (call, [("rain", OSLO)])
    cut_short = parse(replace(syntax, expects_json=True), f"Say {call}", thinking=True)
    assert (cut_short.reasoning, cut_short.tool_calls) == (f"Say {call}", ())


NEAR_MISSES = {
    "no end of an argument": (QwenXmlCalls, "Oslo\n</parameter>", "Oslo"),
    "no end of an argument, on one line": (QwenXmlCalls, "Oslo\n</parameter>\n", "Oslo"),
    "no end of the last argument": (QwenXmlCalls, "2\n</parameter>", "2"),
    "an unfinished end": (QwenXmlCalls, "Oslo\n</parameter>", "Oslo\n</parameter"),
    "no end of the function": (QwenXmlCalls, "</function>\n", ""),
    "a doubled end": (QwenXmlCalls, "</parameter>", "</parameter>\n</parameter>"),
    "the same argument twice": (QwenXmlCalls, "</function>", "<parameter=days>2</parameter></function>"),
    "a corrected argument": (QwenXmlCalls, "<parameter=town>", "<parameter=town>Rome</parameter><parameter=town>"),
    "no string attribute": (DeepSeekCalls, ' string="true"', ""),
    "no string attribute on a number": (DeepSeekCalls, ' string="false"', ""),
    "a string marked as JSON": (DeepSeekCalls, '"true"', '"false"'),
    "a number marked as a string": (DeepSeekCalls, '"false"', '"true"'),
    "no block": (DeepSeekCalls, f"<{D}tool_calls>\n", ""),
    "a misspelt block": (DeepSeekCalls, "tool_calls", "toolcalls"),
    "no end of the invoke": (DeepSeekCalls, f"</{D}invoke>", ""),
    "no end of a parameter": (DeepSeekCalls, f"</{D}parameter>", ""),
    "a quoted number": (LlamaCalls, "2", '"2"'),
    "a label": (LlamaCalls, '{"name"', '{"type": "function", "name"'),
    "a trailing comma": (HermesCalls, "2", "2, "),
    "a brace too few": (HermesCalls, "}}", "}"),
    "a brace too many": (HermesCalls, "}}", "}}}"),
    "no word before Gemma's name": (GemmaCalls, "call:", ":"),
    "no quotes": (GemmaCalls, Q, ""),
    "JSON's quotes": (GemmaCalls, Q, '"'),
    "a quoted key and spaces": (GemmaCalls, ",town:", f", {Q}town{Q} : "),
    "a number in Gemma's quotes": (GemmaCalls, "2", f"{Q}2{Q}"),
    "a comma and a brace too many": (GemmaCalls, "}", ",}}"),
    "parentheses": (GemmaCalls, f"{{days:2,town:{Q}Oslo{Q}}}", f"(days:2,town:{Q}Oslo{Q})"),
    "no end of GLM's value": (Glm45Calls, "Oslo</arg_value>", "Oslo"),
    "no end of GLM's last value": (Glm47Calls, "2</arg_value>", "2"),
    "spaces around GLM's name": (Glm47Calls, "rain", " rain \n"),
    "single quotes": (MiniMaxCalls, '"', "'"),
    "bare names": (MiniMaxCalls, '"', ""),
    "one line": (MiniMaxCalls, "\n", ""),
    "no end of MiniMax's parameter": (MiniMaxCalls, "Oslo</parameter>", "Oslo"),
    "no marker before the arguments": (MistralCalls, "[ARGS]", ""),
    "an id of the model's": (MistralCalls, "[ARGS]", "[CALL_ID]a1b2c3d4e[ARGS]"),
    "spaces around the list": (MistralListCalls, "[{", "  [ {"),
    "an id in the list": (MistralListCalls, "}}", '}, "id": "a1b2c3d4e"} '),
    "no list": (MistralListCalls, "][", "]"),
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_a_near_miss_is_recovered(miss):
    calls, right, wrong = NEAR_MISSES[miss]
    assert right in written(calls)
    text = written(calls).replace(right, wrong)
    reply = parse(syntax_of(calls), text)
    assert (reply.content, arguments_of(reply)) == ("", [("rain", OSLO)])
    assert arguments_of(feed(syntax_of(calls), [f"{text}\n{text}"])[0]) == [("rain", OSLO)] * 2


@pytest.mark.parametrize("calls", [QwenXmlCalls, DeepSeekCalls])
def test_arguments_inside_one_wrapper_are_unwrapped(calls):
    for wrapped in ({"arguments": OSLO}, {"input": json.dumps({"town": "Oslo", "days": "2"})}):
        assert arguments_of(parse(syntax_of(calls), written(calls, wrapped))) == [("rain", OSLO)]
    own = syntax_of(calls, {"properties": RAIN["properties"] | {"input": {"type": "object"}}})
    assert arguments_of(parse(own, written(calls, {"input": OSLO}))) == [("rain", {"input": OSLO})]


@pytest.mark.parametrize("calls", FORMATS)
def test_markup_in_a_string_stays_in_it(calls):
    quoting = f"Write:\n{written(calls, {'days': 2} if calls is GemmaCalls else OSLO)}\nLike so."
    syntax = replace(syntax_of(calls), tags=THINK_TAGS)
    for value in (quoting, "grep '<parameter=x>' <function=f>", "a\n</function>\n</tool_call>\nb", "</think>"):
        arguments = {"town": value, "days": 2}
        reply, _ = feed(syntax, [*"a</think>", *written(calls, arguments), ""], thinking=True)
        assert (reply.content, arguments_of(reply)) == ("", [("rain", arguments)])


def test_a_forced_call_is_read_exactly_as_its_grammar_wrote_it():
    arguments = {"town": "a\n<parameter=days>\n3", "days": 2}
    reply = parse(syntax_of(QwenXmlCalls, forced=True), written(QwenXmlCalls, arguments))
    assert arguments_of(reply) == [("rain", arguments)]


def test_json_calls_are_mended_only_where_their_meaning_is_plain():
    syntax = syntax_of(HermesCalls)
    reply = parse(syntax, '<tool_call>{"arguments": {"town": "a\n\tb", "days": "2", "x": None}, "name": "rain"}')
    assert arguments_of(reply) == [("rain", {"town": "a\n\tb", "days": 2, "x": None})]
    for members in ('"town": "Oslo"', '"arguments": {"town": "Oslo"}, "days": 2', '"arguments": {"town": "Oslo'):
        bad = f'<tool_call>\n{{"name": "rain", {members}}}\n</tool_call>'
        reply = parse(syntax, f"{bad}\n{written(HermesCalls)}")
        assert (reply.content, arguments_of(reply)) == (bad, [("rain", OSLO)])


@pytest.mark.parametrize("calls", [HermesCalls, LlamaCalls, PlainCalls, MistralCalls, MistralListCalls])
@pytest.mark.parametrize("early", ['}}, "days"', '}}}\n, "days"', '}, "days"', '}, "id"', '}, "unlisted"'])
def test_a_call_that_a_stray_brace_closes_before_its_last_argument_is_not_made(calls, early):
    text = written(calls).replace(', "days"', early)
    assert parse(syntax_of(calls), text) == Reply("", text)


@pytest.mark.parametrize(
    "arguments", ["{days:2},town:Oslo}", "{town:Oslo, Norway}", "{days:}", f"{{town:{Q}Oslo}}", f"{{town:{Q}a{Q}b{Q}}}"]
)
def test_a_call_of_gemmas_whose_meaning_is_unclear_is_not_made(arguments):
    text = f"<|tool_call>call:rain{arguments}<tool_call|>"
    assert parse(syntax_of(GemmaCalls), text) == Reply("", text)


@pytest.mark.parametrize("calls", [GemmaCalls, Glm47Calls, MiniMaxCalls, MistralCalls, MistralListCalls])
def test_a_call_may_follow_text_end_open_reasoning_and_have_no_arguments(calls):
    text = "Let me {see." + written(calls, {}).replace("rain", "sky.get-rain")
    made = (ToolCall("sky.get-rain", "{}"),)
    assert parse(syntax_of(calls), text) == Reply("", "Let me {see.", made)
    assert parse(syntax_of(calls), text, thinking=True) == Reply("Let me {see.", "", made)
    mention = f"Write {calls().first_marker()} and then the name.\nLike so."
    assert feed(syntax_of(calls), [*mention, ""]) == (Reply("", mention), [])


@pytest.mark.parametrize("depth", [64, 65, 10**4])
def test_gemmas_values_nest_as_deep_as_a_message_may(depth):
    text = f"<|tool_call>call:rain{{x:{'[' * depth}{']' * depth}}}<tool_call|>"
    assert bool(feed(syntax_of(GemmaCalls), [text])[0].tool_calls) == (depth == 64)


def test_a_mention_of_a_function_sends_no_piece():
    mention = "Use <tool_call>\n<function=rain>\nWait, I mean:"
    reply, joined = feed(syntax_of(QwenXmlCalls), [*mention, "\n" + written(QwenXmlCalls)])
    assert (reply.content, joined) == (mention, [["rain", json.dumps(OSLO)]])


def test_calls_after_the_first_send_no_piece_unless_parallel():
    _, joined = feed(syntax_of(HermesCalls, parallel=False), [*written(HermesCalls) * 2, ""])
    assert joined == [["rain", json.dumps(OSLO)]]


def only(schema, **rest):
    return {"properties": {"x": schema}, **rest}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (only(STRING), "null", "null"),
        (only({"type": ["string", "null"]}), "None", None),
        (only({"type": ["string", "null"]}), "12", "12"),
        (only({"type": ["string", "integer"]}), "1.5", "1.5"),
        (only({"type": "string", "nullable": True}), "null", None),
        (only({"type": "boolean"}), "TRUE", True),
        (only({"enum": ["1", 2]}), "1", "1"),
        (only({"enum": ["1", 2]}), "2", 2),
        (only({"oneOf": [{"const": "None"}, NULL]}), "None", "None"),
        (only({"anyOf": [{"not": {}}, STRING]}), "12", "12"),
        (only({"allOf": [{"description": "d"}, {"type": ["string", "integer"]}, STRING]}), "12", "12"),
        (only({"$ref": "#/definitions/a~1b%20c"}, definitions={"a/b c": STRING}), "12", "12"),
        ({"properties": {"y": {"anyOf": [NULL, STRING]}, "x": {"$ref": "#/properties/y/anyOf/1"}}}, "12", "12"),
        (only({"anyOf": [{"$ref": "#/properties/x"}] * 9}), "12", 12),
        (only({"type": "array", "prefixItems": [STRING], "items": INTEGER}), "[1, '2']", ["1", 2]),
        (only({"type": "array", "items": [STRING, INTEGER]}), '[1, "2"]', ["1", 2]),
        ({"$ref": "#/$defs/a", "$defs": {"a": only(INTEGER)}}, "12", 12),
        ({"allOf": [RAIN, only(INTEGER)]}, "12", 12),
        ({"oneOf": [RAIN | {"additionalProperties": True}, only(STRING)]}, "12", "12"),
        ({"additionalProperties": INTEGER}, "12", 12),
        ({"additionalProperties": True}, "[1]", [1]),
        ({"patternProperties": {"^[w-z]$": INTEGER}, "additionalProperties": STRING}, "12", 12),
        ({"patternProperties": {"^y": INTEGER}, "additionalProperties": STRING}, "12", "12"),
        (RAIN, "1234", "1234"),
    ],
)
def test_a_value_gets_the_type_that_its_schema_means(schema, text, value):
    reply, _ = feed(syntax_of(QwenXmlCalls, schema), [*written(QwenXmlCalls, {"x": text}), ""])
    assert reply.tool_calls[0].arguments == json.dumps({"x": value})


def test_a_pattern_cannot_stall_the_parser():
    name = "a" * 100 + "b"
    syntax = syntax_of(QwenXmlCalls, {"patternProperties": {"^(a+)+$": INTEGER, "(": INTEGER}})
    assert arguments_of(feed(syntax, [written(QwenXmlCalls, {name: "1"})])[0]) == [("rain", {name: "1"})]


class Stop(BaseModel):
    postcode: str
    nights: int | None
    then: "Stop | None" = None


class Trip(BaseModel):
    code: str | None
    seats: Literal[1, 2]
    deck: Literal["1", "2"]
    price: float
    paid: bool
    stops: list[Stop]
    counts: dict[str, int]
    pair: tuple[str, int]
    note: Any


@pytest.mark.parametrize("calls", FORMATS)
def test_quoted_and_unquoted_numbers_fit_a_pydantic_model(calls):
    stop = {"postcode": 150, "nights": "2", "then": {"postcode": 151, "nights": "null", "then": None}}
    given = {"code": 7, "seats": "2", "deck": 1, "price": "1.5", "paid": "true", "stops": [stop]}
    given |= {"counts": '{"a": 1}', "pair": [1, "2"], "note": [1]}
    schema = TypeAdapter(Trip).json_schema()
    ((_, arguments),) = arguments_of(feed(syntax_of(calls, schema), [*written(calls, given), ""])[0])
    jsonschema.validate(arguments, schema)
    stops = [Stop(postcode="150", nights=2, then=Stop(postcode="151", nights=None))]
    assert Trip(**arguments) == Trip(
        code="7", seats=2, deck="1", price=1.5, paid=True, stops=stops, counts={"a": 1}, pair=("1", 2), note=[1]
    )


@pytest.mark.parametrize("calls", [HermesCalls, DeepSeekCalls])
@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        ("a</think>b</think>c", "a", "bc"),
        ("<think>a<think>b</think></think>c", "ab", "c"),
        ("a</think><think>b</think>c", "ab", "c"),
        ("a</think>Use <think> and </think>.", "a", "Use <think> and </think>."),
    ],
)
def test_repeated_reasoning_tags_do_not_leak(calls, text, reasoning, content):
    assert parse(syntax_of(calls), text, thinking=True) == Reply(reasoning, content)


def test_an_answer_without_reasoning_loses_only_a_leading_end_tag():
    syntax = Syntax(follows_reasoning=True)
    assert parse(syntax, "</think>a") == Reply("", "a")
    assert parse(syntax, "a</think>") == Reply("", "a</think>")


def scrambled(rng, calls):
    """Calls of one format, with parts removed, repeated and put in."""
    words = ["<think>", "</think>", "</s>", "STOP", "\\ud800", "1e999", "null", *calls.block, *calls.call]
    tags = TAGS.get(calls, THINK_TAGS)
    words += [tags.opening, tags.end, Q] if calls in TAGS else []
    words += ["```json\n", "\n```"] * 3 if calls is FencedCalls else []
    words += [*'\n "\\{}[],<>é', "\n\n"]
    arguments = [OSLO, {}, {"town": "STOP\n", "x": [{"y": None}]}, {"arguments": OSLO}, {"days": "2"}]
    parts = [written(calls, rng.choice(arguments)) if rng.random() < 0.5 else rng.choice(words) for _ in range(4)]
    text = "".join(parts)
    for _ in range(rng.randrange(4)):
        at, source = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        added = rng.choice(["", rng.choice(words), text[source : source + 30]])
        text = text[:at] + added + text[at + rng.choice([0, 0, 1, 12]) :]
    return text


@pytest.mark.parametrize("calls", [*FORMATS, FencedCalls])
@pytest.mark.parametrize("rounds", [150, pytest.param(4000, marks=pytest.mark.full)])
def test_scrambled_answers_never_raise_and_their_pieces_join_to_the_whole(calls, rounds):
    rng, outcomes = random.Random(rounds), set()
    for _ in range(rounds):
        text, thinking = scrambled(rng, calls), rng.random() < 0.3
        syntax = syntax_of(calls, forced=rng.random() < 0.2, parallel=rng.random() < 0.8)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(1, 30)))
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, None])]
        reply, joined = whole = feed(syntax, [text], thinking)
        assert feed(syntax, pieces, thinking) == feed(syntax, [*text, ""], thinking) == whole, text
        outcomes.add((bool(reply.tool_calls), len(joined) > len(reply.tool_calls)))

        params = SamplingParams(stop="STOP", reply_parser=lambda s=syntax, t=thinking: ReplyParser(t, syntax=s))
        stops, shown = Stops(params), ""
        for number, piece in enumerate(pieces, 1):
            released, stop = stops.push(piece, may_stop=True, last=number == len(pieces))
            shown += released
            if stop:
                break
        assert text.startswith(shown + "STOP") and "STOP" in reply.content if stop else shown == text, text
    assert len(outcomes) == 4


def work(syntax, text, thinking):
    """How many functions, Python's own included, a parse by small pieces calls."""
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    parser = ReplyParser(thinking, syntax=syntax)
    sys.setprofile(count)
    try:
        for start in range(0, len(text), 16):
            parser.feed(text[start : start + 16])
            assert len(parser._text._text) < 200
        parser.feed("", last=True)
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.parametrize("calls", FORMATS)
def test_the_work_grows_no_faster_than_the_text(calls):
    call, syntax = written(calls), syntax_of(calls)
    in_string, in_number = call[: call.index("Oslo")], call[: call.index("2")]
    repeats = [("", call), ("", calls().first_marker() + " "), (in_string, "\n<parameter="), (in_number + "[", "1, ")]
    for start, unit in repeats:
        for thinking in (False, True):
            short, long = (work(syntax, start + unit * (size // len(unit)), thinking) for size in (500, 2000))
            assert long < 6 * short
