"""Each family's format through each API and `LLM.chat`. gpt-oss's has a file of its own."""

import json

import pytest

from enfilade import LLM, Reply, SamplingParams, ToolCall
from tests.checkpoints import write_tiny
from tests.launch.scripted import scripted, strict_anthropic, strict_openai
from tests.launch.web import attached
from tests.runtime.chat_models import function
from tests.runtime.published_models import PUBLISHED, write_published

HI = [{"role": "user", "content": "Rain?"}]
OSLO = {"days": 2, "town": "Oslo"}
_ONLY_OSLO = {"days": {"const": 2}, "town": {"type": "string", "enum": ["Oslo"]}}
RAIN = function("rain", _ONLY_OSLO, OSLO, additionalProperties=False)
_JSON = json.dumps({"name": "rain", "arguments": OSLO})
_GLM = "<tool_call>rain|<arg_key>days</arg_key>|<arg_value>2</arg_value>|<arg_key>town</arg_key>|<arg_value>Oslo"
_GLM += "</arg_value>|</tool_call>"
_QWEN = "<tool_call>\n<function=rain>\n<parameter=days>\n2\n</parameter>\n<parameter=town>\nOslo\n</parameter>\n"
_QWEN += "</function>\n</tool_call>"
_MINIMAX = '<minimax:tool_call>\n<invoke name="rain">\n<parameter name="days">2</parameter>\n'
_MINIMAX += '<parameter name="town">Oslo</parameter>\n</invoke>\n</minimax:tool_call>'
# How each model reasons after a prompt that asks it to, and how it calls.
WRITTEN = {
    "gemma4": ("<|channel>thought\nLook.\n<channel|>", '<|tool_call>call:rain{days:2,town:<|"|>Oslo<|"|>}<tool_call|>'),
    "gemma3": ("", f"```json\n{_JSON}\n```"),
    "glm4.5": ("\n<think>Look.</think>\n", _GLM.replace("|", "\n")),
    "glm4.7": ("Look.</think>", _GLM.replace("|", "")),
    "minimax": ("Look.\n</think>\n\n", _MINIMAX),
    "mistral-nemo": ("", f"[TOOL_CALLS][{_JSON}]"),
    "mistral-small3.2": ("", f"[TOOL_CALLS]rain[CALL_ID]a1b2c3d4e[ARGS]{json.dumps(OSLO)}"),
    "ministral3": ("[THINK]Look.[/THINK]", f"[TOOL_CALLS]rain[ARGS]{json.dumps(OSLO)}"),
    "qwen3.5": ("Look.\n</think>\n\n", _QWEN),
    "qwen3.6": ("Look.\n</think>\n\n", _QWEN),
    "qwen3-vl": ("", f"<tool_call>\n{_JSON}\n</tool_call>"),
}


def by_chat_completions(url, history, stream, forced=False, **more):
    """The answer, and what a client then sends back, with a result for each call. The next two do the same."""
    fields = {"model": "tiny", "messages": history, "reasoning_effort": "high", "max_tokens": 400, "extra_body": more}
    fields |= {"tools": [RAIN | {"function": RAIN["function"] | {"strict": True}}]}
    fields |= {"tool_choice": "required", "parallel_tool_calls": False} if forced else {}
    with strict_openai(url) as client:
        if stream:
            with client.chat.completions.stream(**fields) as events:
                (choice,) = events.get_final_completion().choices
        else:
            (choice,) = client.chat.completions.create(**fields).choices
    message, calls = choice.message, choice.message.tool_calls or []
    assert choice.finish_reason == ("tool_calls" if calls else "stop")
    made = tuple(ToolCall(call.function.name, call.function.arguments) for call in calls)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "9 mm"} for call in calls]
    reply = Reply(getattr(message, "reasoning", None) or "", message.content or "", made)
    return reply, [message.model_dump(), *results]


def by_responses(url, history, stream, forced=False, **more):
    fields = {"model": "tiny", "input": history, "reasoning": {"effort": "high"}, "max_output_tokens": 400}
    fields |= {"tools": [{"type": "function", **RAIN["function"]}], "extra_body": more}
    fields |= {"tool_choice": {"type": "function", "name": "rain"}} if forced else {}
    with strict_openai(url) as client:
        if stream:
            with client.responses.stream(**fields) as events:
                response = events.get_final_response()
        else:
            response = client.responses.create(**fields)
    assert response.status == "completed"
    calls = [item for item in response.output if item.type == "function_call"]
    reasoning = "".join(part.text for item in response.output if item.type == "reasoning" for part in item.content)
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "9 mm"} for call in calls]
    reply = Reply(reasoning, response.output_text, tuple(ToolCall(call.name, call.arguments) for call in calls))
    return reply, [*response.output, *results]


def by_messages(url, history, stream, forced=False, thinking_token_budget=300):
    fields = {"model": "tiny", "messages": history, "max_tokens": 400}
    fields |= {"tools": [{"name": "rain", "input_schema": RAIN["function"]["parameters"]}]}
    fields |= {"thinking": {"type": "enabled", "budget_tokens": thinking_token_budget}}
    fields |= {"tool_choice": {"type": "tool", "name": "rain"}} if forced else {}
    with strict_anthropic(url) as client:
        if stream:
            with client.messages.stream(**fields) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(**fields)
    calls = [block for block in message.content if block.type == "tool_use"]
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    reasoning, text = (
        "".join(getattr(block, kind) for block in message.content if block.type == kind)
        for kind in ("thinking", "text")
    )
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "9 mm"} for call in calls]
    reply = Reply(reasoning, text, tuple(ToolCall(call.name, json.dumps(call.input)) for call in calls))
    return reply, [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


APIS = by_chat_completions, by_responses, by_messages
CALLS = (ToolCall("rain", json.dumps(OSLO)),)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_tool_loop_through_each_api(shared_engine, tmp_path, name):
    thought, call = WRITTEN[name]
    reasoning = "Look." if thought else ""
    with scripted(shared_engine, write_published(tmp_path, name)) as server:
        for ask in APIS:
            server.script.clear()
            server.script.say(thought + call)
            first, sent_back = ask(server.url, HI, stream=True)
            assert first == Reply(reasoning, "", CALLS), ask
            # After a result, Gemma 4's prompt opens the thought.
            server.script.say(thought.removeprefix("<|channel>thought\n") + "It rains.")
            second, _ = ask(server.url, [*HI, *sent_back], stream=False)
            assert second == Reply(reasoning, "It rains."), ask
            before, after = server.script.prompts
            assert after.startswith(before)
            assert all(text in after[len(before) :] for text in (reasoning, "Oslo", "9 mm"))


@pytest.fixture(scope="module", params=PUBLISHED)
def served(request, tmp_path_factory):
    """A family, and an engine with its tokenizer and random weights."""
    folder = tmp_path_factory.mktemp("family")
    write_tiny(folder, tokenizer=False, num_hidden_layers=1, max_position_embeddings=4096)
    with LLM(write_published(folder, request.param), device="cpu", max_model_len=4096) as llm:
        yield PUBLISHED[request.param], llm


@pytest.mark.full
def test_each_api_forces_a_call_out_of_a_random_model(served):
    _, llm = served
    with attached(llm.engine) as server:
        for ask in APIS:
            reply, _ = ask(server.url, HI, stream=True, forced=True, thinking_token_budget=3)
            assert [(call.name, json.loads(call.arguments)) for call in reply.tool_calls] == [("rain", OSLO)], ask
            assert not reply.content


@pytest.mark.full
def test_llm_chat_stops_at_each_of_the_familys_ends_and_keeps_the_markers(served):
    family, llm = served
    tokenizer = llm.engine.tokenizer

    def repeating(text):
        (token,) = tokenizer.encode(text, False)
        params = SamplingParams(temperature=0, max_tokens=2, logit_bias={token: 100})
        (result,) = llm.chat(HI, params, tools=[RAIN])
        return result.text, result.finish_reason

    for end in [*family.ends.split(), "</s>"]:
        assert repeating(end) == ("", "stop")
    if marker := tokenizer.open_chat(HI, tools=[RAIN]).syntax.calls.first_marker():
        assert repeating(marker) == (marker * 2, "length")
