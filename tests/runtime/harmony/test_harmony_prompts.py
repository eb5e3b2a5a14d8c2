"""gpt-oss's prompts, against transformers with the published template."""

import random
from datetime import date
from unittest.mock import patch

import pytest

from enfilade import InvalidRequest, SamplingParams
from enfilade.runtime.chat.settings import ChatSettings
from tests.runtime.chat_models import function
from tests.runtime.harmony.gpt_oss import HI, MARKERS, NEXT, OSLO, RAIN, answer, calling, on

NEW_YEAR = {"date_string": "2026-01-01"}


def say(role, content="", **rest):
    return {"role": role, "content": content, **rest}


def call(name="rain", arguments=OSLO, **rest):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **rest}


def prompt(tokenizer, messages=HI, **options):
    return tokenizer.decode(tokenizer.open_chat(messages, **{"template_kwargs": NEW_YEAR} | options).ids)


def by_transformers(tokenizer, messages, **options):
    with patch("transformers.utils.chat_template_utils.datetime", now=lambda: date(2026, 1, 1)):
        return tokenizer.hf.apply_chat_template(
            messages, return_dict=False, **{"add_generation_prompt": True} | options
        )


def random_chat(rng, steps):
    """One conversation as a client sends it, and as the template takes it."""
    ours = [say(rng.choice(["system", "developer"]), "Be brief.")] * rng.randrange(2) + HI
    theirs = list(ours)
    for step in range(steps):
        if rng.random() < 0.1:
            ours += [say("assistant", f"é{step}", reasoning=f"so {step}"), *HI]
            theirs += [say("assistant", f"é{step}", thinking=f"so {step}"), *HI]
            continue
        field = rng.choice(["reasoning", "reasoning_content", "thinking", "content", "name"])
        made = call(f"f{step}", f'{{"n":{step}}}', id="same")
        ours.append(say("assistant", None, tool_calls=[made]) | {field: f"why {step}"})
        native = "thinking" if field.startswith("reasoning") else field
        theirs.append(say("assistant", tool_calls=[call(f"f{step}", {"n": step})]) | {native: f"why {step}"})
        ours.append(say("tool", f'{step} "mm"\n', tool_call_id="same"))
        theirs.append(ours[-1])
    return ours, theirs


@pytest.mark.parametrize("steps", [0, 1, 2, 5, 12, 36, 37, 110])
def test_prompts_equal_those_of_transformers(tokenizer, steps):
    rng = random.Random(steps)
    for options in ({}, {"tools": [RAIN], "reasoning_effort": "high"}, {"add_generation_prompt": False}):
        ours, theirs = random_chat(rng, steps)
        turn = tokenizer.open_chat(ours, template_kwargs=NEW_YEAR, **options)
        assert turn.ids == by_transformers(tokenizer, theirs, **options)
    ours, theirs = ([*each, say("assistant", "It is")] for each in (ours, theirs))
    continued = {"add_generation_prompt": False, "continue_final_message": True}
    turn = tokenizer.open_chat(ours, template_kwargs=NEW_YEAR, **continued)
    assert turn.ids == by_transformers(tokenizer, theirs, **continued)
    assert turn.parser().feed(" wet.", last=True).content == " wet."


def test_the_template_never_sees_a_long_run_of_calls(tokenizer, monkeypatch):
    """Its time is quadratic in them."""
    lengths, render = [], tokenizer.hf.apply_chat_template
    monkeypatch.setattr(tokenizer.hf, "apply_chat_template", lambda m, **o: lengths.append(len(m)) or render(m, **o))
    assert prompt(tokenizer, [*HI, say("assistant", tool_calls=[call()] * 500)]).count("<|call|>") == 500
    assert max(lengths) < 50


def test_the_system_message_has_the_date_and_an_effort_that_the_model_knows(tokenizer):
    before = date.today()
    text = prompt(tokenizer, template_kwargs={})
    assert any(f"Current date: {day}\n\nReasoning: medium\n" in text for day in (before, date.today()))
    cases = [({"reasoning_effort": given}, level) for given, level in (("none", "low"), ("xhigh", "high"))]
    cases += [({"thinking": False}, "low"), ({"template_kwargs": {"reasoning_effort": "max"}}, "high")]
    cases += [({"template_kwargs": {"reasoning_effort": None}}, "medium")]
    cases += [({"settings": ChatSettings(default_template_kwargs={"reasoning_effort": "low"})}, "low")]
    for options, level in cases:
        assert f"Reasoning: {level}\n" in prompt(tokenizer, **options)
    with pytest.raises(InvalidRequest, match="reasoning_effort"):
        prompt(tokenizer, reasoning_effort="<|end|>")


def test_no_system_or_developer_message_is_lost(tokenizer):
    text = prompt(tokenizer, [say("system", "One."), say("developer", "Two."), *HI, say("developer", "Three.")])
    assert "<|start|>developer<|message|># Instructions\n\nOne.\n\nTwo.\n\n<|end|>" in text
    assert text.endswith(f"<|start|>user<|message|>hi\n\nThree.{NEXT}")


@pytest.mark.parametrize(("ids", "order"), [("abc", (2, 0, 1)), ("aaa", (0, 1, 2)), ([None] * 3, (0, 1, 2))])
def test_each_of_several_calls_is_followed_by_its_own_result(tokenizer, ids, order):
    calls = [call(f"f{n}", {"n": n}, id=ids[n]) for n in range(3)]
    results = [say("tool", f"r{n}", tool_call_id=ids[n]) for n in range(3)]
    wanted = [each for n in range(3) for each in (say("assistant", tool_calls=[calls[n]]), results[n])]
    shapes = [[say("assistant", tool_calls=calls)]]
    if ids == "abc":
        shapes.append([say("assistant", tool_calls=[each]) for each in calls])
    for made in shapes:
        text = prompt(tokenizer, [*HI, *made, *(results[n] for n in order)])
        assert text == tokenizer.decode(by_transformers(tokenizer, HI + wanted))


def test_an_agents_next_prompt_starts_with_all_that_came_before_the_call(tokenizer):
    messages = list(HI)
    for said in (answer(on("analysis", "Look."), on("commentary", "I will look.")), on("analysis", "Again.")):
        turn = tokenizer.open_chat(messages, tools=[RAIN], template_kwargs=NEW_YEAR)
        reply = turn.parser().feed(answer(said, calling()), last=True)
        messages += [reply.message(), say("tool", "9 mm", tool_call_id=reply.tool_calls[0].id)]
        assert prompt(tokenizer, messages, tools=[RAIN]).startswith(tokenizer.decode(turn.ids) + said + NEXT)
    assert prompt(tokenizer, tools=[RAIN], tool_choice="none") == prompt(tokenizer, tools=[RAIN])


def test_tools_that_would_break_the_template_are_shown(tokenizer):
    choices = {"n": {"type": "integer", "enum": [1, 2], "default": 1}, "u": {"enum": ["C", None], "default": None}}
    text = prompt(tokenizer, tools=[function("bare"), function("pick", choices | {"items": True})])
    assert "type bare = () => any;" in text and "n?: number, // default: 1,\nu?: any, // default: null,\n" in text


def test_only_the_template_writes_markers(tokenizer):
    def markers_in(text):
        tool = {"type": "function", "function": {"name": "f", "description": text}}
        made = say("assistant", text, reasoning=text, tool_calls=[call(text, {text: text})])
        messages = [say("user", text), say("assistant", text), made, say("tool", text), made | {"thinking": text}]
        ids = tokenizer.open_chat(messages, tools=[tool]).ids
        assert tokenizer.decode(ids).count(text) == 15
        return [token for token in ids if token in tokenizer.special_ids]

    assert markers_in(answer("".join(MARKERS), on("final", "x"), on("analysis", "y"))) == markers_in("plain")


def test_an_answer_stops_at_return_and_call_and_keeps_its_markers(tokenizer):
    params = tokenizer.open_chat(HI).params(SamplingParams())
    assert sorted(tokenizer.decode([token]) for token in params.stop_token_ids) == ["<|call|>", "<|return|>"]
    assert params.keep_markers and tokenizer.unparsed_ids.isdisjoint(tokenizer.encode("".join(MARKERS)))


def test_vllms_parser_names_must_agree_with_the_model(tokenizer, model):
    named = ChatSettings(tool_parser="openai", reasoning_parser="openai_gptoss")
    assert prompt(tokenizer, settings=named) == prompt(tokenizer)
    with pytest.raises(InvalidRequest, match="--tool-call-parser hermes cannot read"):
        prompt(tokenizer, settings=ChatSettings(tool_parser="hermes"))
    with pytest.raises(InvalidRequest, match="--tool-call-parser openai is for gpt-oss"):
        prompt(model("qwen3"), settings=named)


def test_what_the_format_cannot_show_is_refused(tokenizer):
    with pytest.raises(InvalidRequest, match="no previous assistant message with a tool call"):
        prompt(tokenizer, [*HI, say("tool", "9 mm")])
    with pytest.raises(InvalidRequest, match="cannot continue a call"):
        prompt(tokenizer, [*HI, say("assistant", "x", tool_calls=[call()])], continue_final_message=True)
