"""`open_chat` for each family: what its template is given, how its answers parse, and what its grammars allow."""

import json
import random
import re
from functools import cache
from itertools import pairwise

import jsonschema
import llguidance
import llguidance.hf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enfilade import LLM, ConfigError, InvalidRequest, Reply, SamplingParams, ToolCall
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.sampling.structured import StructuredOutputs
from tests.checkpoints import SMOL, write_tiny
from tests.runtime.chat_models import FAMILIES, TEMPLATES, arguments_of, function, write_family
from tests.runtime.test_chat import CLOSE, HI, OPEN, PARTS, PROSE, call, invoke, nested, say, soup

TYPED = {"s": {"type": "string"}, "n": {"type": "integer"}, "b": {"type": "boolean"}, "o": {"type": "array"}}
F = [function("f", TYPED | {"maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}})]
ONE = ToolCall("f", '{"s": "1"}')
# What opens a block, one good call, and what closes the block.
MARKUP = {
    "qwen3": ("<tool_call>\n", '{"name": "f", "arguments": {"s": "1"}}', "\n</tool_call>"),
    "qwen3.5": ("<tool_call>\n", "<function=f>\n<parameter=s>\n1\n</parameter>\n</function>", "\n</tool_call>"),
    "llama": ("<|python_tag|>", '{"name": "f", "parameters": {"s": "1"}}', ""),
    "deepseek": (OPEN, invoke("f", ("s", "true", "1")), CLOSE),
    "plain": ("", '{"name": "f", "arguments": {"s": "1"}}', ""),
}


def parse(turn, *pieces):
    parser = turn.parser()
    return Reply.join([parser.feed(piece, last=index == len(pieces)) for index, piece in enumerate(pieces, 1)])


def prompt(tokenizer, messages=HI, **options):
    return tokenizer.decode(tokenizer.open_chat(messages, **options).ids)


def test_messages_reach_a_template_in_the_shape_that_it_expects(model):
    messages = [
        say("developer", PARTS),
        say("user", "q", name=None),
        say("assistant", None, reasoning="r", tool_calls=[call("f", '{"n": 1}', id="1"), call("g", "")]),
        say("tool", PARTS, tool_call_id="1"),
        say("assistant", "a", tool_calls=[], reasoning_content=None),
    ]
    calls = (
        '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>\n<tool_call>\n{"name": "g", "arguments": {}}'
    )
    start, end = "f|<s>system:x\ny</s><s>user:q</s><s>assistant:", ":x\ny</s><s>assistant:a</s><s>assistant:"
    assert prompt(model("qwen3"), messages, tools=F) == (
        f"{start}<think>\nr\n</think>\n\n{calls}\n</tool_call></s><s>tool{end}"
    )
    expected = f'{start}{{"name": "f", "parameters": {{"n": 1}}}}</s><s>ipython{end}'
    assert prompt(model("llama"), messages, tools=F) == expected
    others = [{"type": "input_text", "text": "x"}, {"type": "refusal", "refusal": "y"}]
    assert prompt(model("llama"), [say("assistant", others)]) == prompt(model("llama"), [say("assistant", PARTS)])

    parts_only = ChatSettings("{% for m in messages %}{% for p in m['content'] %}{{ p.text }}{% endfor %}{% endfor %}")
    assert prompt(model("plain"), settings=parts_only) == "q"


def test_encode_chat_hands_a_template_the_messages_as_they_are(model):
    tokenizer, messages = model("plain"), [say("developer", PARTS), say("user", {"any": 1}), say("assistant", None)]
    expected = tokenizer.hf.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(tokenizer.encode_chat(messages)) == expected


def test_a_template_with_no_place_for_tools_has_them_spelled_out(model):
    results = [say("tool", "x"), say("tool", {"y": 1})]
    text = prompt(model("plain"), [say("system", "S"), *HI, Reply(tool_calls=(ONE,)).message(), *results], tools=F)
    assert text.startswith("<s>system: S\n\n") and json.dumps(F[0]["function"]) in text
    returned = 'The call returned: x\nThe call returned: {"y": 1}'
    assert text.endswith(f"<s>assistant: {MARKUP['plain'][1]}</s><s>user: {returned}</s><s>assistant: ")
    assert prompt(model("plain"), tools=F, tool_choice="none") == prompt(model("plain"), tools=F)


@pytest.mark.parametrize(
    ("options", "thinks"),
    [
        ({"thinking": True, "template_kwargs": {"enable_thinking": False}}, True),
        ({"template_kwargs": {"enable_thinking": False}, "reasoning_effort": "high"}, False),
        ({"template_kwargs": {"thinking": True}}, True),
        ({"reasoning_effort": "medium"}, True),
        ({"reasoning_effort": "none"}, False),
    ],
)
@pytest.mark.parametrize("family", ["qwen3.5", "deepseek"])
def test_each_way_to_ask_for_thinking(model, family, options, thinks):
    turn = model(family).open_chat(HI, **options)
    assert model(family).decode(turn.ids).rstrip().endswith("<think>" if thinks else "</think>")
    assert parse(turn, "r</think>a") == (Reply("r", "a") if thinks else Reply("", "r</think>a"))


def test_the_prompt_says_whether_the_answer_starts_in_its_reasoning(model):
    qwen, deepseek = model("qwen3"), model("deepseek")
    turn = qwen.open_chat([say("user", "<think>")])
    assert parse(turn, "\n<think>\nr\n</think>\n\na\n</s>") == Reply("r", "a\n")
    assert parse(turn, " a <think>r</think>") == Reply("", " a <think>r</think>")
    turn = qwen.open_chat([*HI, say("assistant", "<think>So")], continue_final_message=True)
    assert qwen.decode(turn.ids).endswith("<think>So") and parse(turn, ",</think>a") == Reply(",", "a")
    turn = deepseek.open_chat([*HI, say("assistant", "So")], thinking=True, continue_final_message=True)
    assert deepseek.decode(turn.ids).endswith("</think>So") and parse(turn, ", a") == Reply("", ", a")
    assert prompt(deepseek, [say("developer", "d"), *HI], thinking=True, add_generation_prompt=False).endswith(
        ">d<｜User｜>q"
    )
    assert "Shape" in prompt(deepseek, response_format={"type": "json_object"})
    assert prompt(qwen, response_format={"type": "json_object"}) == prompt(qwen)


def test_settings_override_the_model(model, tmp_path):
    plain, answer = model("plain"), "r</think>" + "".join(MARKUP["qwen3.5"]) + "</s>"
    assert parse(plain.open_chat(HI), answer) == Reply("", answer)
    named = ChatSettings(tool_parser="qwen3_coder", reasoning_parser="deepseek_r1")
    turn = plain.open_chat(HI, tools=F, settings=named)
    assert "<function=function_name>" in plain.decode(turn.ids)
    assert parse(turn, answer) == parse(turn, "<think>" + answer) == Reply("r", "", (ONE,))

    (file := tmp_path / "t.jinja").write_bytes(("\ufeff" + TEMPLATES["qwen3.5"]).replace("\n", "\r\n").encode())
    for template in (str(file), TEMPLATES["qwen3.5"]):
        turn = plain.open_chat(HI, tools=F, settings=ChatSettings(template))
        assert plain.decode(turn.ids) == prompt(model("qwen3.5"), tools=F)
        assert parse(turn, answer) == Reply("r", "", (ONE,))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"tool_parser": "granite"}, "--tool-call-parser must be one of hermes"),
        ({"reasoning_parser": "granite"}, "--reasoning-parser must be one of qwen3"),
        ({"template": "absent.jinja"}, "cannot read --chat-template absent.jinja: No such file"),
        ({"template": "\n{% if %}"}, "not valid Jinja, at line 2"),
    ],
)
def test_bad_settings_name_their_flag(given, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        ChatSettings(**given)


@pytest.mark.parametrize(
    ("messages", "options", "cause"),
    [
        ([], {}, "at least one message"),
        ([say("User", "q")], {}, "messages[0].role must be one of"),
        ([say("user")], {}, "messages[0].content must be a string or"),
        ([say("user", [{"type": "image_url"}])], {}, "messages[0].content[0].type must be 'text'"),
        ([say("assistant", tool_calls=[call(None)])], {}, "messages[0].tool_calls[0].function.name must be"),
        ([say("assistant", tool_calls=[call("f", nested(10**5))])], {}, "nested more than 64"),
        (HI, {"tool_choice": "required"}, "there are no tools"),
        (HI, {"tools": F, "tool_choice": "any"}, "tool_choice must be auto, none"),
        (HI, {"tools": F, "tool_choice": function("g")}, "the name of one of the tools, not 'g'"),
        (HI, {"tools": [{"function": {"name": "f", "parameters": []}}]}, "tools[0].function.parameters must be"),
        (HI, {"template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        (HI, {"template_kwargs": {"enable_thinking": "no"}}, "enable_thinking must be true or false"),
    ],
)
def test_a_bad_request_names_its_cause(model, messages, options, cause):
    with pytest.raises(InvalidRequest, match=re.escape(cause)):
        model("qwen3").open_chat(messages, **options)


WORDS = PROSE.map(lambda text: f"a{text}b")
STRINGS = PROSE | soup("1", "true", "}", "</tool_call>", "<tool_call>", "</function>", "</think>", "<|python_tag|>")
VALUES = {"s": STRINGS, "n": st.integers(), "b": st.booleans(), "o": st.lists(STRINGS, max_size=2)}
ARGUMENTS = st.fixed_dictionaries({}, optional=VALUES | {"maybe": st.none() | st.just("1")})


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "llama"])
@settings(max_examples=40)
@given(reasoning=WORDS, content=WORDS | st.just(""), calls=st.lists(ARGUMENTS, max_size=3))
def test_what_a_template_writes_parses_back(model, family, reasoning, content, calls):
    if family == "llama":
        reasoning, content, calls = "", "" if calls else content, calls[:1]
    message = Reply(reasoning, content, tuple(ToolCall("f", json.dumps(each)) for each in calls)).message()
    turn = model(family).open_chat(HI, tools=F)
    whole = prompt(model(family), [*HI, message], tools=F, add_generation_prompt=False)
    answer = whole.removeprefix(model(family).decode(turn.ids))
    reply = parse(turn, *answer)
    assert (reply.reasoning, reply.content, arguments_of(reply)) == (reasoning, content, [("f", a) for a in calls])
    assert parse(turn, answer) == reply


@pytest.mark.parametrize("family", FAMILIES)
def test_any_cuts_give_the_same_reply_and_no_text_is_lost(model, family):
    rng, (opener, good, closer), outcomes = random.Random(family), MARKUP[family], set()
    turns = [model(family).open_chat(HI, tools=F, thinking=thinking) for thinking in (False, True)]
    turns.append(model(family).open_chat(HI))
    words = [opener, opener + good, opener + good + closer, good, closer, "<think>", "</think>", "</s>", *'\n x;"\\{}']
    for _ in range(600):
        chosen = rng.choices(words, k=rng.randrange(8))
        text = "".join(
            rng.choice([word, word, word[: rng.randrange(40)], word[-rng.randrange(40) :]]) for word in chosen
        )
        turn, cuts = rng.choice(turns), sorted(rng.choices(range(len(text) + 1), k=rng.randrange(1, 8)))
        whole, pieces = parse(turn, text), [text[start:end] for start, end in pairwise([0, *cuts, None])]
        assert parse(turn, *pieces) == parse(turn, *text, "") == whole, text
        outcomes.add(len(whole.tool_calls))
        assert all(isinstance(json.loads(each.arguments), dict) for each in whole.tool_calls)
        if not whole.tool_calls:
            kept, said = (re.sub("</?think>|\n", "", each) for each in (whole.reasoning + whole.content, text))
            assert re.fullmatch(rf" *{re.escape(kept)}(</s>)?", said), text
    assert outcomes >= {0, 1, 2}


JSON_FAULTS = [('"1"', "NaN"), ('"1"', "'1'"), ('"1"', nested(65)), ('"1"', nested(10**4)), ('"1"', r'"\d"')]
JSON_FAULTS += [('"f"', "1"), ('"f"', '""'), ('{"s": "1"}', "[]"), ('"name"', '"name": "f", "name"'), (", ", " ")]
XML_FAULTS = [("=f>", "=>"), ("<parameter=s>", "words"), ("</parameter>", "</parameter>words")]


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "llama", "plain"])
def test_a_malformed_call_is_content(model, family):
    turn, (opener, good, closer) = model(family).open_chat(HI, tools=F, thinking=False), MARKUP[family]
    faults = [good.replace(*fault) for fault in (XML_FAULTS if family == "qwen3.5" else JSON_FAULTS)]
    for bad in [*(opener + each + closer for each in faults), *(opener + good[:end] for end in range(1, len(good)))]:
        assert parse(turn, bad) == Reply("", bad)
        assert parse(turn, f"{opener}{good}{closer}\n{bad}") == Reply("", "\n" + bad, (ONE,))


def test_what_models_write_beside_the_template(model):
    qwen, xml, llama = (model(each).open_chat(HI, tools=F, thinking=False) for each in ("qwen3", "qwen3.5", "llama"))
    assert parse(qwen, r'<tool_call>{"arguments": "{\"s\": \"1\"}", "name": "f"}') == Reply(tool_calls=(ONE,))
    assert parse(qwen, '<tool_call>{"name": "g"}</tool_call>Done') == Reply("", "Done", (ToolCall("g", "{}"),))
    assert parse(qwen, '<tool_call>{"name":"f","arguments":{"n":1.10}}').tool_calls[0].arguments == '{"n":1.10}'
    assert parse(xml, "So\n\n" + "".join(MARKUP["qwen3.5"][1:])) == Reply("", "So", (ONE,))
    tags = "".join(
        f"<parameter={name}>{text}</parameter>" for name, text in zip("nbx", ("two", "true", "['1']"), strict=True)
    )
    assert arguments_of(parse(xml, f"<function=f>{tags}</function>")) == [("f", {"n": "two", "b": True, "x": "['1']"})]
    good = MARKUP["llama"][1]
    assert parse(llama, f" {good}; {good}\n") == Reply(tool_calls=(ONE, ONE))
    for answer in ('{"name": "Ada", "parameters": {}}', '{"name": "f", "age": 3}', f"Like {good}"):
        assert parse(llama, answer) == Reply("", answer)
    single = model("llama").open_chat(HI, tools=F, parallel_tool_calls=False)
    assert parse(single, good * 2) == Reply(tool_calls=(ONE,))
    assert parse(model("llama").open_chat(HI, tools=F, tool_choice="none"), good) == Reply("", good)


def test_text_comes_out_as_soon_as_it_is_certain(model):
    parser = model("qwen3").open_chat(HI, tools=F).parser()
    assert parser.feed("<think>\na\n</th") == Reply("a")
    assert parser.feed("ink>\n\nSo\n<tool") == Reply("", "So")
    assert parser.feed("_call>" + MARKUP["qwen3"][1] + "\n</t") == Reply(tool_calls=(ONE,))
    assert parser.feed("ool_call>Or <tool_call> is a tag") == Reply("", "Or <tool_call> is a tag")
    assert model("llama").open_chat(HI, tools=F).parser().feed("So {") == Reply("", "So {")


@cache
def vocabulary(tokenizer):
    return llguidance.hf.from_tokenizer(tokenizer.hf)


def wander(tokenizer, grammar, rng):
    """The text of a random answer that the grammar allows. It leans to what ends a value, so that it does end."""
    matcher, ids = llguidance.LLMatcher(vocabulary(tokenizer), grammar), []
    endings = ['"', "}", "]", "\n", "</think>", "\n</parameter>", "</｜DSML｜parameter>"]
    endings += [each for each in ('<|"|>', "<channel|>", "[/THINK]", "</arg_value>") if each in tokenizer.hf.vocab]
    endings += ["</parameter>"] * ("<minimax:tool_call>" in tokenizer.hf.vocab)
    endings = [tokenizer.encode(each, False) for each in endings]
    while True:
        mask = matcher.compute_logit_bias()
        assert not matcher.is_error() and len(ids) < 10**4, matcher.get_error()
        picked = rng.choice(endings)
        if rng.random() < 0.5 or matcher.validate_tokens(picked) < len(picked):
            picked = [rng.choice([token for token, allowed in enumerate(mask) if allowed])]
        if picked == [257]:
            return tokenizer.decode([token for token in ids if token not in tokenizer.unparsed_ids])
        ids += picked
        assert matcher.consume_tokens(picked)


POINT = {"type": "object", "properties": {"x": TYPED["n"]}, "required": ["x"], "additionalProperties": False}
FIELDS = {"s": TYPED["s"], "unit": {"type": "string", "enum": ["1", 'é"']}, "at": {"$ref": "#/$defs/point"}}
FIELDS |= {"code": {"type": "string", "pattern": "^[0-9]{2}$"}, "b": {"type": ["boolean", "string"]}}
FLAT = [function("f", FIELDS, ["s", "at"], additionalProperties=False, **{"$defs": {"point": POINT}}), function("g")]
NOT_FLAT = [function('a "b"', {"x": TYPED["n"]}, ["x"], additionalProperties=TYPED["b"])]


@pytest.mark.parametrize("markers", ["ordinary", "special", "absent"])
@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_a_forced_answer_says_is_a_valid_call(model, family, markers):
    tokenizer, rng, names, counts = model(family, markers), random.Random(0), set(), set()
    for tools, choice in ((FLAT, "required"), (FLAT, FLAT[0]), (NOT_FLAT, "required")):
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {"const": {}}) for tool in tools}
        for thinking in (False, True) * 4:
            turn = tokenizer.open_chat(HI, tools=tools, tool_choice=choice, thinking=thinking)
            text = wander(tokenizer, turn.constraint(StructuredOutputs(regex="x")).grammar, rng)
            reply = parse(turn, text)
            assert reply.tool_calls and not reply.content, text
            for name, arguments in arguments_of(reply):
                jsonschema.validate(arguments, schemas[name])
            if choice != "required":
                assert [each.name for each in reply.tool_calls] == ["f"]
                assert family == "llama" or MARKUP[family][0] in text
            names |= {each.name for each in reply.tool_calls}
            counts.add(len(reply.tool_calls) > 1)
    assert names == {"f", "g", 'a "b"'} and counts == {False, family != "llama"}


@pytest.mark.parametrize(
    ("requested", "pattern"),
    [
        ({"json": POINT}, r'\{"x": -?\d+\}'),
        ({"regex": "a/\\/[\n/]\\\\"}, "a//[\n/]\\\\"),
        ({"choice": ['"', "é\\"]}, r'"|é\\'),
        ({"grammar": 'start: "a" rule_0\nrule_0: "b"+ // c'}, "ab+"),
    ],
)
def test_a_constraint_leaves_the_reasoning_free(model, requested, pattern):
    wanted, rng = StructuredOutputs(**requested), random.Random(0)
    assert model("llama").open_chat(HI).constraint(wanted) is wanted
    assert model("qwen3").open_chat(HI, thinking=False).constraint(wanted) is wanted
    assert model("qwen3.5").open_chat(HI).constraint(wanted) == StructuredOutputs(**requested, after="</think>")
    turn = model("qwen3").open_chat(HI)
    replies = [parse(turn, wander(model("qwen3"), turn.constraint(wanted).grammar, rng)) for _ in range(16)]
    assert all(re.fullmatch(pattern, reply.content) for reply in replies)
    assert {bool(reply.reasoning) for reply in replies} == {False, True} and turn.constraint(None) is None


def check_forced_calls(llm, count, **sampling):
    """Every answer that ends holds valid calls and nothing else. Most must end."""
    tools = [function("weather", {"unit": FIELDS["unit"], "exact": TYPED["b"]}, ["unit"], additionalProperties=False)]
    tools.append(function("time"))
    schemas = {"weather": tools[0]["function"]["parameters"], "time": {"const": {}}}
    for choice, allowed in (("required", {"weather", "time"}), (function("weather"), {"weather"})):
        turn = llm.engine.tokenizer.open_chat([say("user", "Is it cold?")], tools=tools, tool_choice=choice)
        params = turn.params(SamplingParams(n=count, seed=0, **sampling))
        ended = [each for each in llm.generate(turn.ids, params)[0].outputs if each.finish_reason == "stop"]
        assert len(ended) > count // 2
        for reply in (parse(turn, answer.text) for answer in ended):
            assert reply.tool_calls and not reply.content
            for name, arguments in arguments_of(reply):
                assert name in allowed
                jsonschema.validate(arguments, schemas[name])


@pytest.mark.parametrize(
    "family", ["qwen3.5", *(pytest.param(each, marks=pytest.mark.full) for each in ("qwen3", "llama"))]
)
def test_the_engine_forces_a_call_out_of_a_random_model(tmp_path, family):
    folder = write_family(write_tiny(tmp_path, tokenizer=False), family, "special")
    ending = Tokenizer(folder).encode("</think>", False)[0]
    bias = {257: 5} | ({ending: 5} if family != "llama" else {})
    with LLM(str(folder), speculative_config={"method": "ngram", "num_speculative_tokens": 3}) as llm:
        check_forced_calls(llm, 4, max_tokens=300, logit_bias=bias)


@pytest.mark.full
def test_the_engine_forces_a_call_out_of_a_model_with_no_tool_format():
    with LLM(SMOL, max_model_len=512, max_num_seqs=8) as llm:
        check_forced_calls(llm, 8, max_tokens=100)
