"""Forced calls, strict tools and response formats in gpt-oss's format."""

import json
import random

import jsonschema
import llguidance
import llguidance.hf
import pytest

from enfilade import InvalidRequest, StructuredOutputs
from enfilade.runtime.sampling.grammars import Cursor, Grammar, Vocabulary
from tests.runtime.chat_models import function
from tests.runtime.harmony.gpt_oss import HI, MARKERS, NEXT, OSLO, RAIN, answer, calling, on

STRICT = RAIN | {"function": RAIN["function"] | {"strict": True}}
TOOLS = [STRICT, function("rainy", {"n": {"enum": [1, 2]}}, ["n"], additionalProperties=False), function("a b")]
NUMBER = {"type": "object", "properties": {"n": {"enum": [7]}}, "required": ["n"], "additionalProperties": False}
THOUGHT, BAD = on("analysis", "1 <| 2\n"), calling(arguments='{"days": 2}')


@pytest.fixture(scope="module")
def allows(tokenizer):
    """Whether the engine's masks let an answer be this text, and stop there."""
    vocabulary = Vocabulary(tokenizer.hf.backend_tokenizer.to_str(), len(tokenizer.hf), [tokenizer.hf.eos_token_id])
    (stop,) = tokenizer.encode("<|call|>")

    def allows(constraint, text):
        kind = "regex" if constraint.regex else "grammar"
        grammar = Grammar(vocabulary, kind, getattr(constraint, kind), constraint.after)
        cursor = Cursor(grammar, [stop], 0, constraint.prefix)
        for token in tokenizer.encode(text):
            if not cursor.allowed() >> token & 1:
                return False
            cursor.advance(token)
        return bool(cursor.allowed() >> stop & 1)

    return allows


def test_a_forced_call_follows_free_reasoning_under_the_models_own_headers(tokenizer, allows):
    required = tokenizer.open_chat(HI, tools=TOOLS, tool_choice="required").constraint(None)
    named = tokenizer.open_chat(HI, tools=TOOLS, tool_choice=RAIN).constraint(None)
    calls = [calling(), on("analysis to=functions.rain", OSLO), " to=functions.rain" + on("commentary json", OSLO)]
    for rule in (required, named):
        assert all(allows(rule, text) and allows(rule, answer(THOUGHT, text)) for text in calls)
        for text in ("", THOUGHT, on("final", "No."), BAD, calling("snow"), on("analysis to=python", "{}")):
            assert not allows(rule, text)
    assert allows(required, calling("rainy", '{"n": 1}')) and not allows(named, calling("rainy", '{"n": 1}'))


def test_strict_tools_and_none_leave_text_free(tokenizer, allows):
    strict = tokenizer.open_chat(HI, tools=TOOLS).constraint(None)
    none = tokenizer.open_chat(HI, tools=TOOLS, tool_choice="none").constraint(None)
    for rule in (strict, none):
        assert allows(rule, answer(THOUGHT, on("final", "a <| b"))) and allows(rule, on("final", ""))
        assert not allows(rule, answer(THOUGHT, BAD)) and not allows(rule, answer(on("final", "a"), calling()))
    assert allows(strict, answer(THOUGHT, on("commentary", "I look."), calling()))
    assert allows(strict, calling("rainy", '{"unchecked": 1}')) and not allows(none, calling())
    assert tokenizer.open_chat(HI, tools=[RAIN]).constraint(None) is None

    matcher = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer.hf), strict.grammar, log_level=0)
    assert matcher.consume_tokens(tokenizer.encode(THOUGHT))
    assert not matcher.consume_tokens([token for character in NEXT for token in tokenizer.encode(character)])


@pytest.mark.parametrize(
    ("form", "good"),
    [
        ({"json": NUMBER}, '{"n": 7}'),
        ({"regex": "[0-9]{2}"}, "42"),
        ({"choice": ["yes", "no"]}, "no"),
        ({"grammar": 'start: "a"+'}, "aa"),
        ({"grammar": 'root ::= "a"+ "::="'}, "aa::="),
    ],
)
def test_a_response_format_holds_for_the_final_message(tokenizer, allows, form, good):
    rule = tokenizer.open_chat(HI, tools=TOOLS).constraint(StructuredOutputs(**form))
    assert allows(rule, answer(THOUGHT, on("final", good))) and allows(rule, on("final", good))
    assert allows(rule, answer(THOUGHT, on("final <|constrain|>json", good)))
    for text in (on("final", "bad"), on("final <|constrain|>json", "bad"), on("commentary", good), THOUGHT):
        assert not allows(rule, answer(THOUGHT, text))
    assert allows(rule, answer(THOUGHT, calling())) == ("json" in form)


@pytest.mark.parametrize(
    ("grammar", "cause"), [("root ::= a", "not valid GBNF"), ("root ::=" + ' "a"' * 3000, "Lark")], ids=["bad", "long"]
)
def test_gbnf_that_cannot_be_translated_is_refused(tokenizer, grammar, cause):
    with pytest.raises(InvalidRequest, match=cause):
        tokenizer.open_chat(HI).constraint(StructuredOutputs(grammar=grammar))


def test_a_constraint_starts_where_the_prompt_ends(tokenizer, allows):
    begun = [*HI, {"role": "assistant", "content": "4"}]
    digits = StructuredOutputs(regex="[0-9]{2}")
    rule = tokenizer.open_chat(begun, continue_final_message=True).constraint(digits)
    assert allows(rule, "2") and not allows(rule, "42")
    rule = tokenizer.open_chat(begun, continue_final_message=True, tools=TOOLS, tool_choice="required").constraint(None)
    assert allows(rule, answer(".", calling()))
    rule = tokenizer.open_chat(HI, add_generation_prompt=False).constraint(digits)
    assert allows(rule, "<|start|>assistant" + on("final", "42")) and not allows(rule, on("final", "42"))


def test_whatever_a_forced_answer_says_is_one_valid_call(tokenizer):
    turn, rng = tokenizer.open_chat(HI, tools=TOOLS, tool_choice="required"), random.Random(0)
    start = llguidance.LLMatcher(llguidance.hf.from_tokenizer(tokenizer.hf), turn.constraint(None).grammar)
    endings = set(tokenizer.encode('"}]' + "".join(MARKERS)))
    names = set()
    for _ in range(100):
        matcher, ids = start.deep_copy(), []
        while not matcher.is_accepting():
            allowed = [token for token, is_allowed in enumerate(matcher.compute_logit_bias()) if is_allowed]
            ids += rng.choices(allowed, [50 if token in endings and len(allowed) > 9 else 1 for token in allowed])
            assert matcher.consume_token(ids[-1])
        reply = turn.parser().feed(tokenizer.decode(ids), last=True)
        (call,) = reply.tool_calls
        jsonschema.validate(json.loads(call.arguments), turn.tools.schemas[call.name])
        assert not reply.content
        names.add(call.name)
    assert len(names) == len(TOOLS)
