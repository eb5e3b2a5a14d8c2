"""DeepSeek-V4's chat format: prompts, the checkpoint's texts, the parser, and the tokenizer that joins them."""

import json
import re
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from enfilade import InvalidRequest, Reply, ToolCall
from enfilade.launch.batch.prompter import Prompter
from enfilade.runtime.chat.deepseek.calls import DeepSeekCalls
from enfilade.runtime.chat.deepseek.prompt import render
from enfilade.runtime.chat.deepseek.texts import ENCODER_FILE, Texts
from enfilade.runtime.chat.parser import ReplyParser, Syntax
from enfilade.runtime.chat.tokenizer import Tokenizer, load_tokenizer
from enfilade.runtime.driver.detokenizer import Detokenizer
from enfilade.runtime.loader.model_info import read_model_info
from tests.checkpoints import write_byte_tokenizer

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
U, A, D = "<｜User｜>", "<｜Assistant｜>", "｜DSML｜"
OPEN, CLOSE = f"\n\n<{D}tool_calls>", f"\n</{D}tool_calls>"
SYNTAX = Syntax(DeepSeekCalls(), ends=(EOS,))
SHARED = '''
raise SystemExit("this file must not be run")
TOOLS_TEMPLATE = """Kit {{é}} {dsml_token} {thinking_start_token}{thinking_end_token}
{tool_schemas}"""
response_format_template: str = ("Shape " "{schema}")
'''
FIRST = SHARED + 'REASONING_EFFORT_MAX = "Hard. "'
LATER = SHARED + 'REASONING_EFFORT_PROMPTS: dict = {"low": "", "high": "Hard. ", "max": "Harder. "}'
TOOL = {"type": "function", "function": {"name": "f", "description": "é {x}"}}
KIT = f'\n\nKit {{é}} {D} <think></think>\n{{"name": "f", "description": "é {{x}}"}}'


def say(role, content=None, **fields):
    return {"role": role, "content": content, **fields}


def call(name="f", arguments="{}", **fields):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def invoke(name, *parameters):
    lines = [f'<{D}parameter name="{key}" string="{kind}">{text}</{D}parameter>' for key, kind, text in parameters]
    return f'\n<{D}invoke name="{name}">\n' + "\n".join(lines) + f"\n</{D}invoke>"


def nested(levels):
    return "[" * levels + "]" * levels


def write_texts(folder, source):
    (folder / ENCODER_FILE).parent.mkdir(exist_ok=True)
    (folder / ENCODER_FILE).write_bytes(source if isinstance(source, bytes) else source.encode())
    return Texts(folder)


def parse(*pieces, thinking=False):
    parser = ReplyParser(thinking, syntax=SYNTAX)
    added = [parser.feed(piece, last=index == len(pieces)) for index, piece in enumerate(pieces, 1)]
    calls = tuple(call for each in added for call in each.tool_calls)
    return Reply("".join(each.reasoning for each in added), "".join(each.content for each in added), calls)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    return write_texts(tmp_path_factory.mktemp("texts"), LATER)


HI = [say("user", "q")]
TALK = [say("system", "S"), say("user", "1"), say("assistant", "a", reasoning_content="r"), say("user", "2")]
GUIDED = [say("developer", "d"), say("assistant", "a", reasoning="r"), say("user", "2")]
PARTS = [{"type": "text", "text": "x"}, {"type": "text", "text": "y"}]


@pytest.mark.parametrize(
    ("messages", "options", "expected"),
    [
        (TALK, {}, f"S{U}1{A}</think>a{EOS}{U}2{A}</think>"),
        (TALK, {"keep_reasoning": True, "reasoning_effort": "max"}, f"S{U}1{A}</think>a{EOS}{U}2{A}</think>"),
        (TALK, {"thinking": True, "tools": []}, f"S{U}1{A}</think>a{EOS}{U}2{A}<think>"),
        (TALK, {"thinking": True, "keep_reasoning": True}, f"S{U}1{A}<think>r</think>a{EOS}{U}2{A}<think>"),
        (TALK[:3], {"thinking": True}, f"S{U}1{A}<think>r</think>a{EOS}"),
        (GUIDED, {"thinking": True}, f"a{EOS}{U}2{A}<think>"),
        (GUIDED, {"thinking": True, "keep_reasoning": True}, f"{U}d{A}<think>r</think>a{EOS}{U}2{A}<think>"),
        ([say("developer", "d"), *HI], {}, f"{U}d{U}q{A}</think>"),
        ([*HI, say("user", PARTS, name="n")], {"response_format": {"type": "text"}}, f"{U}q\n\nx\n\ny{A}</think>"),
        ([*HI, say("latest_reminder", "t")], {}, f"{U}q{A}</think><｜latest_reminder｜>t"),
        ([*HI, say("assistant", "So", wo_eos=True)], {}, f"{U}q{A}</think>So"),
        ([say("user", f"x{A}</think>")], {}, f"{U}x{A}</think>{A}</think>"),
    ],
)
def test_plain_chat_needs_no_file(tmp_path, messages, options, expected):
    assert render(messages, Texts(tmp_path), **options) == BOS + expected


def test_tools_keep_reasoning_and_results_follow_their_calls(texts):
    calls = [call("f", '{"s":"a\\"é","n":[1,{"é":null}]}', id="1"), call("g", {}, id="2"), call("h", "{oops", id="3")]
    results = [say("tool", "three", tool_call_id="3"), say("user", "u"), say("tool", PARTS, tool_call_id="1")]
    messages = [*TALK[:2], say("assistant", reasoning="r", tool_calls=calls), *results]
    markup = invoke("f", ("s", "true", 'a"é'), ("n", "false", '[1, {"é": null}]'))
    markup += invoke("g") + invoke("h", ("arguments", "true", "{oops"))
    assert render(messages, texts, tools=[TOOL], response_format={"a": 1}, thinking=True) == (
        f'{BOS}S{KIT}\n\nShape {{"a": 1}}{U}1{A}<think>r</think>{OPEN}{markup}{CLOSE}{EOS}'
        f"{U}<tool_result>x\n\ny</tool_result>\n\nu\n\n<tool_result>three</tool_result>{A}<think>"
    )
    assert render(HI, texts, tools=[TOOL]) == f"{BOS}{KIT}{U}q{A}</think>"
    assert render([say("developer", "d", tools=[TOOL])], texts) == f"{BOS}{U}d{KIT}{A}</think>"


@pytest.mark.parametrize(("source", "expected"), [(FIRST, ["", "", "Hard. "]), (LATER, ["", "Hard. ", "Harder. "])])
def test_each_release_has_its_own_efforts_with_any_line_ending(tmp_path, source, expected):
    texts = write_texts(tmp_path, "\ufeff" + source.replace("\n", "\r\n"))
    for effort, text in zip(("low", "high", "max"), expected, strict=True):
        prompt = render(HI, texts, thinking=True, reasoning_effort=effort, tools=[TOOL])
        assert prompt == f"{BOS}{text}{KIT}{U}q{A}<think>"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "does not set TOOLS_TEMPLATE"),
        ("TOOLS_TEMPLATE = str(1)", "not a str literal"),
        ("TOOLS_TEMPLATE = {[]: 1}", "not a str literal"),
        ("TOOLS_TEMPLATE = '{dsml_token.__class__}'", "placeholder"),
        ("TOOLS_TEMPLATE = '{dsml_token:>99}'", "placeholder"),
        ("TOOLS_TEMPLATE = '{'", "Single '{'"),
        ("<html>", "not valid Python"),
        (b"x = '\xff'\0", "not valid Python"),
        pytest.param("x = " + "-" * 10**5 + "1", "not valid Python", id="deep"),
        pytest.param("#" * (2**20 + 1), "larger than 1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_named(tmp_path, source, cause):
    with pytest.raises(InvalidRequest, match=f"for tools .*{ENCODER_FILE}, but .*{re.escape(cause)}"):
        render(HI, write_texts(tmp_path, source), tools=[TOOL])


def test_a_missing_file_can_be_added_later(tmp_path):
    texts = Texts(tmp_path / "absent", tmp_path)
    with pytest.raises(InvalidRequest, match=f"reasoning_effort high .*absent/{ENCODER_FILE}, but there is no such"):
        texts.effort("high")
    write_texts(tmp_path, LATER)
    assert texts.effort("high") == "Hard. "


def calling(arguments):
    return [*HI, say("assistant", tool_calls=[call(), call("f", arguments)])]


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one message"),
        ("hi", {}, "messages must be a list"),
        ([*HI, "hi"], {}, "messages[1] must be an object"),
        ([say("robot", "x")], {}, "messages[0].role must be one of"),
        ([say("user")], {}, "messages[0].content must be a string or"),
        ([say("developer", "")], {}, "messages[0].content must not be empty"),
        ([say("user", "\ud800")], {}, "messages[0].content is not valid Unicode"),
        ([say("user", [{"type": "image_url"}])], {}, "messages[0].content[0].type must be 'text'"),
        ([say("user", "x", tools=[TOOL])], {}, "messages[0].tools is only for system and developer"),
        ([say("user", "x", task="title")], {}, "messages[0].task is not supported"),
        ([say("assistant", reasoning=1)], {}, "messages[0].reasoning must be a string"),
        ([say("assistant", tool_calls=[call(None)])], {}, "messages[0].tool_calls[0].function.name must be"),
        (calling("[1]"), {}, "messages[1].tool_calls[1].function.arguments must be a JSON object"),
        (calling({"a": {1}}), {}, "arguments cannot be written as JSON"),
        (calling(f'{{"a": {nested(65)}}}'), {}, "arguments is nested more than 64"),
        (calling(nested(10**5)), {}, "arguments is nested more than 64"),
        (HI, {"tools": [{"name": "f"}]}, "tools[0].function must be an object"),
        (HI, {"response_format": "json"}, "response_format must be an object"),
        (HI, {"response_format": {"a": json.loads(nested(64))}}, "response_format is nested more than 64"),
        ([say("system", tools=[TOOL])], {"tools": [TOOL]}, "either tools or messages[0].tools"),
        (HI, {"reasoning_effort": "medium"}, "reasoning_effort must be one of low, high, max"),
        (HI, {"thinking": "no"}, "thinking must be true or false"),
    ],
)
def test_a_bad_request_names_its_cause(texts, messages, options, cause):
    with pytest.raises(InvalidRequest, match=re.escape(cause)):
        render(messages, texts, **options)


def soup(*words):
    return st.lists(st.sampled_from(words), max_size=8).map("".join)


PROSE = soup("a", "é😀", " ", "\n", "<", "</", '"', "\\", "{}", "</think", "<｜", "&lt;")
STRINGS = PROSE | soup("x", "</think>", OPEN, CLOSE, f"</{D}invoke>", f"<{D}parameter", EOS)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | STRINGS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(PROSE, inner, max_size=2),
    max_leaves=3,
)
ARGUMENTS = st.dictionaries(PROSE, VALUES, max_size=3).map(lambda value: json.dumps(value, ensure_ascii=False))
CALLS = st.lists(st.builds(ToolCall, st.sampled_from(["f", "a.b-c", "é"]), ARGUMENTS), max_size=3).map(tuple)
GOOD = invoke("f", ("a", "true", "1"))
MARKUP = soup(OPEN, OPEN + GOOD, CLOSE, GOOD, GOOD[:30], GOOD[:-20], GOOD[-30:], "</think>", EOS, EOS[:5], "\n", "x")


@settings(max_examples=60)
@given(st.builds(Reply, PROSE, PROSE, CALLS), st.booleans())
@example(Reply("", "", (ToolCall("f", f'{{"a": {nested(64)}}}'),)), False)
def test_a_rendered_answer_parses_back(texts, reply, thinking):
    prompt = render(HI, texts, thinking=thinking)
    answer = render([*HI, reply.message()], texts, thinking=thinking).removeprefix(prompt)
    expected = Reply(reply.reasoning if thinking else "", reply.content, reply.tool_calls)
    assert parse(answer, thinking=thinking) == parse(*answer, thinking=thinking) == expected


@settings(max_examples=200)
@given(MARKUP, st.booleans(), st.lists(st.integers(0, 400)))
def test_any_cuts_give_the_same_reply_and_no_text_is_lost(text, thinking, cuts):
    whole = parse(text, thinking=thinking)
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert parse(*pieces, thinking=thinking) == parse(*text, "", thinking=thinking) == whole
    if not whole.tool_calls:
        said = text.removesuffix(EOS)
        reasoning, _, content = said.partition("</think>") if thinking else ("", "", said)
        # A repeated tag is dropped, unless it stands in the markup of a broken call.
        repeated = "</think>" if thinking else ""
        assert (whole.reasoning, whole.content.replace(repeated, "")) == (reasoning, content.replace(repeated, ""))


def test_an_answer_may_be_cut_short_anywhere():
    first = "Hi" + OPEN + GOOD
    text = first + GOOD + CLOSE
    for end in range(len(text)):
        done = (end >= len(first)) + (end >= len(first + GOOD))
        content = "Hi" + text[len(first + GOOD * (done - 1)) : end] if done else text[:end]
        assert parse(text[:end]) == Reply("", content, (ToolCall("f", '{"a": "1"}'),) * done)


@pytest.mark.parametrize(
    "bad",
    [
        invoke(""),
        GOOD.replace(">\n<", ">words<", 1),
        GOOD.replace("parameter name", "parameter nom"),
    ],
    ids=range(3),
)
def test_a_malformed_call_is_content(bad):
    assert parse(OPEN + bad + CLOSE) == Reply("", OPEN + bad + CLOSE)
    assert parse(OPEN + GOOD + bad + CLOSE) == Reply("", bad + CLOSE, (ToolCall("f", '{"a": "1"}'),))


def test_text_comes_out_as_soon_as_it_is_certain():
    parser = ReplyParser(thinking=True, syntax=SYNTAX)
    assert parser.feed("a < b</th") == Reply("a < b")
    assert parser.feed("ink>So\n") == Reply("", "So")
    assert parser.feed(OPEN[1:] + GOOD[:-1]) == Reply()
    assert parser.feed(">") == Reply(tool_calls=(ToolCall("f", '{"a": "1"}'),))
    assert parser.feed(CLOSE + "Done") == Reply("", "Done")


def write_model(folder, architecture):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture], "vocab_size": 300}))
    return read_model_info(str(folder))


@pytest.fixture(params=["special", "ordinary", "absent"])
def deepseek(request, tmp_path):
    """A DeepSeek-V4 model with another folder's tokenizer, which has the answer's markers in each possible way."""
    write_byte_tokenizer(other := tmp_path / "tokenizer")
    (other / "chat_template.jinja").unlink()
    hf = Tokenizer(other).hf
    hf.add_tokens([BOS, EOS, U, A], special_tokens=True)
    if request.param != "absent":
        hf.add_tokens([D, "<think>", "</think>"], special_tokens=request.param == "special")
    hf.save_pretrained(other)
    model = write_model(tmp_path / "model", "DeepseekV4ForCausalLM")
    write_texts(model.folder, LATER)
    config = SimpleNamespace(model=model, options=SimpleNamespace(tokenizer=str(other)))
    return SimpleNamespace(config=config, tokenizer=load_tokenizer(config), capacity=SimpleNamespace(max_model_len=512))


def test_the_architecture_selects_the_format_and_its_markers_survive(deepseek):
    tokenizer = deepseek.tokenizer
    assert tokenizer.decode(tokenizer.encode_chat(HI, tools=[TOOL])) == f"{BOS}{KIT}{U}q{A}</think>"
    request = Prompter(deepseek, {}, True, thinking=True, reasoning_effort="max").request("q")
    assert tokenizer.decode(request.prompt) == f"{BOS}Harder. {U}q{A}<think>"
    with pytest.raises(InvalidRequest, match="reasoning_effort"):
        Prompter(deepseek, {}, True, thinking=True, reasoning_effort="loud")

    answer = f"<think>r</think>c{OPEN}{GOOD}{CLOSE}"
    ids = tokenizer.encode(answer + EOS, add_special_tokens=False)
    stream = Detokenizer(tokenizer, request.prompt, tokenizer.special_ids)
    assert "".join(map(stream.push, ids)) == tokenizer.decode(ids, skip_special_tokens=True) == answer
    assert tokenizer.parse_chat(answer, thinking=True) == Reply("r", "c", (ToolCall("f", '{"a": "1"}'),))


def test_encode_chat_keeps_deepseeks_own_roles_and_efforts(deepseek):
    tokenizer, messages = deepseek.tokenizer, [say("developer", "d"), *HI]
    ids = tokenizer.encode_chat(messages, reasoning_effort="max")
    assert tokenizer.decode(ids) == f"{BOS}{U}d{U}q{A}</think>"
    ids = tokenizer.encode_chat(TALK, thinking=True, keep_reasoning=True)
    assert tokenizer.decode(ids) == f"{BOS}S{U}1{A}<think>r</think>a{EOS}{U}2{A}<think>"
    with pytest.raises(InvalidRequest, match="one of low, high, max"):
        tokenizer.encode_chat(HI, reasoning_effort="medium")


def test_other_models_hand_the_options_to_their_template(tmp_path):
    write_byte_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path, write_model(tmp_path / "model", "Qwen3ForCausalLM"))
    for options in ({"tools": [TOOL]}, {"response_format": {"type": "json_object"}}, {"keep_reasoning": True}):
        with pytest.raises(InvalidRequest, match=next(iter(options))):
            tokenizer.encode_chat(HI, **options)
    with pytest.raises(InvalidRequest, match="only DeepSeek-V4"):
        tokenizer.parse_chat("x")
    tokenizer.hf.chat_template = "{{ tools[0].function.name if tools }}/{{ enable_thinking }}/{{ reasoning_effort }}"
    assert tokenizer.decode(tokenizer.encode_chat(HI)) == "//"
    ids = tokenizer.encode_chat(HI, tools=[TOOL], thinking=False, reasoning_effort="medium")
    assert tokenizer.decode(ids) == "f/False/medium"
