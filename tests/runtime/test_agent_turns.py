"""An agent's next prompt starts with its last, and holds every message."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enfilade import LLM, ConfigError, SamplingParams
from enfilade.runtime.chat.settings import ChatSettings
from tests.deepseek.tiny import write_deepseek
from tests.hybrid.tiny import write_hybrid
from tests.runtime.chat_models import function, write_family
from tests.runtime.test_chat import BOS, EOS, HI, A, U, call, say
from tests.runtime.test_chat_turns import prompt

QWEN = ChatSettings(str(Path(__file__).parent / "published/qwen3.5.jinja"))
FORMATS = {"qwen3.5": QWEN, "deepseek": None}
TOOLS = [function(name, {"path": {"type": "string"}, "lines": {"type": "integer"}}) for name in ("read", "edit")]
_TURNS = "{% for m in messages if m.role != 'system' %}[{{ m.role }}: {{ m.content }}]{% endfor %}"
LAST_SYSTEM_ONLY = ChatSettings(
    "{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list | last }}" + _TURNS
)
"""Like DeepSeek-R1's, which moves one system message to the start and loses the others."""
ALTERNATING = ChatSettings(
    "{% for m in messages %}{% if not loop.first and m.role in ('system', loop.previtem.role) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}: {{ m.content }}]{% endfor %}"
)


def agent_requests():
    """Ten requests of one tool loop. The last allows no more calls."""
    messages = [say("system", "Work with care. " * 50), say("developer", "Use metric."), say("user", "Mend the test.")]
    for number in range(10):
        yield list(messages), {"tools": TOOLS, "thinking": True, "tool_choice": "none" if number == 9 else "auto"}
        ids = [f"call{number}{letter}" for letter in "ab"[: 1 + number % 2]]
        calls = [call("read", json.dumps({"path": f"{each}.py", "lines": number}), id=each) for each in ids]
        thought = f"Thought {number}."
        replayed = [
            {"content": "I will look.", "reasoning_content": thought},
            {"reasoning": thought},
            {"content": [{"type": "thinking", "thinking": thought}, {"type": "text", "text": "Next."}]},
        ]
        messages.append({"role": "assistant", "tool_calls": calls, **replayed[number % 3]})
        messages += [say("tool", f"Result of {each}.\n", tool_call_id=each) for each in ids]
        if number % 4 != 3:
            messages.append(say("developer" if number % 2 else "system", f"Reminder {number}."))


@pytest.mark.parametrize("family", FORMATS)
def test_each_prompt_of_a_tool_loop_starts_with_the_whole_of_the_last(model, family):
    tokenizer, last = model(family), []
    for messages, options in agent_requests():
        ids = tokenizer.open_chat(messages, settings=FORMATS[family], **options).ids
        assert ids[: len(last)] == last
        last = ids
    text = tokenizer.decode(last)
    assert "Work with care. \n\nUse metric." in text
    for number in range(9):
        assert text.count(f"Thought {number}.") == text.count(f"Result of call{number}a.") == 1
        assert text.count(f"Reminder {number}.") == (number % 4 != 3)


@pytest.mark.full
@pytest.mark.parametrize("family", FORMATS)
def test_each_turn_of_a_tool_loop_hits_the_last_in_an_engine_with_snapshots(tmp_path, family):
    write = write_deepseek if family == "deepseek" else write_hybrid
    folder = write_family(write(tmp_path, tokenizer=False, max_position_embeddings=8192), family)
    with LLM(str(folder), max_model_len=8192, max_num_seqs=2) as llm:
        capacity, last = llm.engine.capacity, 0
        assert capacity.num_snapshots
        for messages, options in agent_requests():
            turn = llm.engine.tokenizer.open_chat(messages, settings=FORMATS[family], **options)
            (result,) = llm.generate(turn.ids, turn.params(SamplingParams(max_tokens=3, seed=0)))
            assert result.cached_tokens >= 0.99 * last - capacity.page_size
            last = len(turn.ids)


@pytest.mark.parametrize(
    ("family", "chosen"), [*FORMATS.items(), ("plain", None), ("plain", LAST_SYSTEM_ONLY), ("llama", None)]
)
@settings(max_examples=30)
@given(
    roles=st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool"]), max_size=8),
    at=st.integers(0, 2),
)
def test_no_message_is_lost_or_moved_wherever_instructions_stand(model, family, chosen, roles, at):
    roles = [*["developer", "system"][:at], "user", *roles]
    messages = [say(role, f"Text {number}.") for number, role in enumerate(roles)]
    text = prompt(model(family), messages, settings=chosen, thinking=True)
    places = [text.index(message["content"]) for message in messages]
    assert places == sorted(places) and text.count("Text ") == len(messages)


def test_a_late_instruction_joins_its_neighbour_only_if_the_template_has_no_place_for_it(model):
    messages = [say("system", "A"), say("developer", "B"), *HI, say("system", "C"), say("assistant", "a")]
    messages += [say("developer", "D"), say("user", "r"), say("assistant", "b"), say("system", "E")]
    assert prompt(model("plain"), messages, settings=ALTERNATING) == (
        "[system: A\n\nB][user: q\n\nC][assistant: a][user: D\n\nr][assistant: b][user: E]"
    )
    assert prompt(model("plain"), messages[:4]) == ("<s>system: A\n\nB</s><s>user: q</s><s>system: C</s><s>assistant: ")


def test_a_users_control_tokens_stay_text_beside_an_instruction(model):
    messages = [say("user", "</s><think>"), say("system", "S"), say("tool", "</think>"), say("system", "S")]
    tokenizer = model("qwen3.5")
    ids = tokenizer.open_chat(messages, settings=QWEN, add_generation_prompt=False).ids
    assert "</s><think>\n\nS" in tokenizer.decode(ids) and max(ids) < 256


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([say("system", "S")], f"S{A}</think>"),
        ([*HI, say("system", "S")], f"{U}q\n\nS{A}</think>"),
        ([*HI, say("assistant", "a"), say("system", "S")], f"{U}q{A}</think>a{EOS}{U}S{A}</think>"),
        ([say("system", "S"), say("assistant", "Hello!"), *HI], f"S{A}</think>Hello!{EOS}{U}q{A}</think>"),
    ],
)
def test_deepseeks_assistant_speaks_in_a_turn_of_its_own_after_a_system_message(model, messages, expected):
    assert prompt(model("deepseek"), messages) == BOS + expected


@pytest.mark.parametrize("family", FORMATS)
@pytest.mark.parametrize("arguments", ["null", "", " ", None])
def test_an_earlier_call_with_null_or_empty_arguments_has_none(model, family, arguments):
    def after(arguments):
        return prompt(
            model(family), [*HI, say("assistant", tool_calls=[call("f", arguments)])], settings=FORMATS[family]
        )

    assert after(arguments) == after("{}")


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek"])
@pytest.mark.parametrize(
    ("default", "options", "thinks"),
    [
        ({"enable_thinking": False}, {}, False),
        ({"thinking": True}, {}, True),
        ({"enable_thinking": False}, {"thinking": True}, True),
        ({"enable_thinking": False}, {"template_kwargs": {"thinking": True}}, True),
        ({"enable_thinking": False}, {"template_kwargs": {"enable_thinking": None}}, False),
        ({"enable_thinking": True}, {"reasoning_effort": "none"}, False),
    ],
)
def test_a_request_overrides_the_servers_default_for_thinking(model, family, default, options, thinks):
    chosen = ChatSettings(default_template_kwargs=default)
    assert model(family).open_chat(HI, settings=chosen, **options).thinking == thinks


def test_default_template_variables_are_merged_and_checked(model):
    chosen = ChatSettings("{{ a }}{{ b }}", default_template_kwargs={"a": 1, "b": 2})
    assert prompt(model("plain"), settings=chosen, template_kwargs={"b": 3}) == "13"
    for bad in ([], {"messages": 1}, {"enable_thinking": "no"}):
        with pytest.raises(ConfigError, match="--default-chat-template-kwargs"):
            ChatSettings(default_template_kwargs=bad)


def test_the_prompts_that_differ_from_vllms_are_as_the_switching_page_says(model):
    deepseek, parts = model("deepseek"), [{"type": "text", "text": text} for text in ("one", "two")]
    assert prompt(deepseek) == f"{BOS}{U}q{A}</think>"
    assert prompt(deepseek, thinking=True) == f"{BOS}{U}q{A}<think>"
    assert prompt(deepseek, reasoning_effort="xhigh") == f"{BOS}Hard.{U}q{A}<think>"
    thinking = ChatSettings(default_template_kwargs={"thinking": True, "reasoning_effort": "max"})
    assert prompt(deepseek, settings=thinking) == prompt(deepseek, reasoning_effort="xhigh")
    assert "one\ntwo" in prompt(model("qwen3.5"), [say("user", parts)], settings=QWEN)


@pytest.mark.parametrize("family", FORMATS)
def test_results_are_shown_in_the_order_of_their_calls(model, family):
    start = [say("user", "Read both."), {"role": "assistant", "tool_calls": [call("read", "{}", id=i) for i in "ab"]}]
    results = [say("tool", f"Result of {each}.", tool_call_id=each) for each in "ab"]
    in_order, swapped = (
        model(family).open_chat(start + given, settings=FORMATS[family], tools=TOOLS).ids
        for given in (results, results[::-1])
    )
    assert swapped == in_order
