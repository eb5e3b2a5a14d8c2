"""`/v1/responses` and `/v1/messages`, with their makers' own clients and a scripted model."""

import asyncio
import copy
import json
import logging
import random
import threading
from contextlib import closing
from itertools import pairwise
from types import SimpleNamespace

import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from enfilade import Output
from enfilade.launch.access import Access
from enfilade.launch.server.http import calls
from enfilade.launch.server.limits import MAX_MESSAGES, MAX_REQUEST_BYTES
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.errors import ConfigError, GenerationError, QueueFull, RankFailure
from tests.checkpoints import EOS
from tests.launch.children import ROOT
from tests.launch.scripted import (
    COUNT,
    HELLO,
    MESSAGES,
    PLAIN,
    RESPONSES,
    scripted,
    send,
    strict_anthropic,
    strict_openai,
    thought,
    xml_call,
)
from tests.launch.web import CHAT, ask, attached, begin
from tests.runtime.chat_models import write_family
from tests.waiting import eventually

SCHEMA = {"type": "object", "properties": {"town": {"type": "string"}, "days": {"type": "integer"}}}
OPENAI_TOOL = {"type": "function", "name": "rain", "description": "Rainfall.", "parameters": SCHEMA}
ANTHROPIC_TOOL = {"name": "rain", "description": "Rainfall.", "input_schema": SCHEMA}
OSLO, ROME = {"town": "Oslo", "days": 2}, {"town": "Rome", "days": 3}
CALLS = thought("Two towns.", f"I will look.\n{xml_call('rain', **OSLO)}\n{xml_call('rain', **ROME)}")
FINAL = thought("Now I know.", "Oslo is wetter.")
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
STREAMED = {"stream": True}


@pytest.fixture(scope="module")
def shared_server(shared_engine, tmp_path_factory):
    with scripted(shared_engine, write_family(tmp_path_factory.mktemp("qwen3.5"), "qwen3.5")) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.script.clear()
    return shared_server


def prompt_of(server, url, body):
    status, answer = send(server, url, body)
    assert status == 200, answer
    return server.script.prompts[-1]


def assert_replayed(script, answer):
    """The second prompt is the first, then the model's answer exactly as it wrote it, then more."""
    first, second = script.prompts
    assert second.startswith(first + answer)


@BOTH_WAYS
def test_the_openai_client_finishes_a_tool_loop(server, stream):
    def create(items):
        fields = {"model": "tiny", "instructions": "Be brief.", "input": items, "tools": [OPENAI_TOOL]}
        if not stream:
            return client.responses.create(**fields)
        with client.responses.stream(**fields) as events:
            numbers = [event.sequence_number for event in events]
            assert numbers == list(range(len(numbers)))
            return events.get_final_response()

    server.script.say(CALLS)
    server.script.say(FINAL, cached_tokens=16)
    with strict_openai(server.url) as client:
        first = create(HELLO)
        reasoning, _, *made = first.output
        assert (reasoning.content[0].text, first.output_text) == ("Two towns.", "I will look.")
        assert [(call.name, json.loads(call.arguments)) for call in made] == [("rain", OSLO), ("rain", ROME)]
        results = [{"type": "function_call_output", "call_id": call.call_id, "output": "9 mm"} for call in made]
        second = create([*HELLO, *first.output, *results])
    assert (second.status, second.output_text) == ("completed", "Oslo is wetter.")
    usage = second.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (len(server.script.requests[1].prompt), 16)
    assert usage.output_tokens_details.reasoning_tokens == len("Now I know.\n")
    assert usage.total_tokens - usage.input_tokens == usage.output_tokens == len(FINAL) - len("</think>") + 1
    assert_replayed(server.script, CALLS)


@BOTH_WAYS
def test_the_anthropic_client_finishes_a_tool_loop(server, stream):
    shared = {"model": "tiny", "system": "Be brief.", "tools": [ANTHROPIC_TOOL], "thinking": {"type": "adaptive"}}

    def create(messages):
        if not stream:
            return client.messages.create(**shared, messages=messages, max_tokens=500)
        with client.messages.stream(**shared, messages=messages, max_tokens=500) as events:
            return events.get_final_message()

    server.script.say(CALLS)
    server.script.say(FINAL, cached_tokens=16)
    with strict_anthropic(server.url) as client:
        first = create(HELLO)
        thinking, text, *made = first.content
        assert (thinking.thinking, text.text, first.stop_reason) == ("Two towns.", "I will look.", "tool_use")
        assert thinking.signature and [(call.name, call.input) for call in made] == [("rain", OSLO), ("rain", ROME)]
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": "9 mm"} for call in made]
        history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
        second = create(history)
        counted = client.messages.count_tokens(**shared, messages=history).input_tokens
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", "Oslo is wetter.")
    assert counted == len(server.script.requests[1].prompt)
    assert (second.usage.input_tokens, second.usage.cache_read_input_tokens) == (counted - 16, 16)
    assert second.usage.output_tokens_details.thinking_tokens == len("Now I know.\n")
    assert_replayed(server.script, CALLS)


@BOTH_WAYS
def test_the_agents_sdk_finishes_a_tool_loop(server, stream, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def rain(town: str, days: int) -> str:
        """Rainfall."""
        asked.append((town, days))
        return f"{days} mm"

    async def run():
        async with strict_openai(server.url, asynchronous=True) as client:
            agent = agents.Agent("forecaster", tools=[rain], model=agents.OpenAIResponsesModel("tiny", client))
            if not stream:
                return await agents.Runner.run(agent, "hello")
            result = agents.Runner.run_streamed(agent, "hello")
            async for _ in result.stream_events():
                pass
            return result

    server.script.say(CALLS)
    server.script.say(FINAL)
    assert asyncio.run(run()).final_output == "Oslo is wetter."
    assert sorted(asked) == [("Oslo", 2), ("Rome", 3)] and "3 mm" in server.script.prompts[1]
    assert_replayed(server.script, CALLS)


def test_namespace_and_custom_tools_come_back_as_the_client_named_them(server):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "x"}}
    group = {"type": "namespace", "name": "sky", "description": "Weather.", "tools": [OPENAI_TOOL]}
    added = {"type": "additional_tools", "role": "developer", "tools": [patch]}
    body = {"input": [added, *HELLO], "tools": [group, {"type": "web_search"}]}
    answer = thought("Both.", xml_call("patch", input='a "b"\nc') + "\n" + xml_call("sky__rain", **OSLO))
    server.script.say(answer)
    _, events = send(server, RESPONSES, body | STREAMED)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    done = [event for event in events if event["type"] == "response.output_item.done"]
    assert [event["output_index"] for event in done] == [0, 1, 2]
    _, custom, function = items = [event["item"] for event in done]
    assert items == events[-1]["response"]["output"]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", 'a "b"\nc')
    assert (function["namespace"], function["name"], json.loads(function["arguments"])) == ("sky", "rain", OSLO)

    results = [{"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "done"} for call in items[1:]]
    bare = [{key: value for key, value in item.items() if key not in ("id", "status")} for item in items]
    assert prompt_of(server, RESPONSES, body | {"input": body["input"] + bare + results}).startswith("sky__rain,patch|")
    assert_replayed(server.script, answer)


def test_a_stream_joins_to_the_whole_response_however_the_answer_is_cut(server):
    for _ in range(10):
        for _ in range(4):
            server.script.say(CALLS)
        body = PLAIN[MESSAGES] | {"tools": [ANTHROPIC_TOOL]}
        (_, whole), (_, events) = send(server, MESSAGES, body), send(server, MESSAGES, body | STREAMED)
        texts = [""] * 4
        for event in events:
            if event["type"] == "content_block_delta" and event["delta"]["type"] != "signature_delta":
                _, text = event["delta"].values()
                texts[event["index"]] += text
        expected = [block.get("thinking") or block.get("text") or block["input"] for block in whole["content"]]
        assert [*texts[:2], *map(json.loads, texts[2:])] == expected and events[-2]["usage"] == whole["usage"]

        body = PLAIN[RESPONSES] | {"tools": [OPENAI_TOOL]}
        (_, whole), (_, events) = send(server, RESPONSES, body), send(server, RESPONSES, body | STREAMED)
        texts = [""] * 4
        for event in events:
            if "delta" in event:
                texts[event["output_index"]] += event["delta"]
        assert texts == [item.get("arguments") or item["content"][0]["text"] for item in whole["output"]]
        assert events[-1]["response"]["usage"] == whole["usage"]


@BOTH_WAYS
def test_an_answer_that_is_cut_inside_a_call_says_so_and_offers_no_whole_call(server, stream):
    for _ in range(2):
        server.script.say(CALLS[: CALLS.index("Oslo") + 2], "length")
    _, answer = send(server, RESPONSES, PLAIN[RESPONSES] | {"tools": [OPENAI_TOOL], "stream": stream})
    response = answer[-1]["response"] if stream else answer
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})
    assert not [item for item in response["output"] if "call_id" in item and item["status"] == "completed"]
    _, answer = send(server, MESSAGES, PLAIN[MESSAGES] | {"tools": [ANTHROPIC_TOOL], "stream": stream})
    assert (answer[-2]["delta"] if stream else answer)["stop_reason"] == "max_tokens"
    assert stream or "tool_use" not in [block["type"] for block in answer["content"]]


def claude_code_turn(number, history):
    system = [
        {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={number};"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    ignored = {"metadata": {"user_id": str(number)}, "context_management": {"edits": []}}
    settings = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}, "max_tokens": 10**6}
    return {"system": system, "messages": history, "tools": [ANTHROPIC_TOOL]} | ignored | settings


def claude_code_results(number, answer):
    results = [
        {"type": "tool_result", "tool_use_id": block["id"], "content": [{"type": "text", "text": "9 mm"}]}
        for block in answer["content"]
        if block["type"] == "tool_use"
    ]
    reminder = {"type": "text", "text": "<system-reminder>Mind the time.</system-reminder>"}
    return [
        {"role": "assistant", "content": answer["content"]},
        {"role": "user", "content": [*results, reminder]},
        {"role": "system", "content": f"Notice {number}."},
    ]


def codex_turn(number, history):
    ignored = {"client_metadata": {"turn": str(number)}, "include": ["reasoning.encrypted_content"], "store": False}
    items = [{"role": "developer", "content": [{"type": "input_text", "text": "Use metric."}]}, *history]
    fields = {"instructions": "Be brief.", "input": items, "tools": [OPENAI_TOOL], "reasoning": {"effort": "xhigh"}}
    return fields | ignored


def codex_results(number, answer):
    made = [item["call_id"] for item in answer["output"] if "call_id" in item]
    results = [{"type": "function_call_output", "call_id": call_id, "output": "9 mm"} for call_id in made]
    return [*answer["output"], *results, {"role": "developer", "content": f"Notice {number}."}]


DEEPSEEK_CALL = (
    'Look.</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="rain">\n'
    '<｜DSML｜parameter name="town" string="true">Oslo</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
)


@pytest.mark.parametrize("family", ["qwen3.5", "deepseek"])
@pytest.mark.parametrize(
    ("url", "turn", "results"),
    [(MESSAGES, claude_code_turn, claude_code_results), (RESPONSES, codex_turn, codex_results)],
)
def test_each_turn_of_a_tool_loop_extends_the_last_prompt_and_its_answer(
    server, monkeypatch, tmp_path, family, url, turn, results
):
    """Qwen3.5's published template refuses a late system message, and drops the reasoning before a user's turn."""
    if family == "deepseek":
        said = DEEPSEEK_CALL
        model = SimpleNamespace(folder=tmp_path, architecture="DeepseekV4ForCausalLM", eos_token_ids=(EOS,))
        monkeypatch.setattr(server.script.engine, "tokenizer", Tokenizer(write_family(tmp_path, family), model))
    else:
        said = CALLS.replace("look.\n", "look.\n\n")
        template = ROOT / "tests/runtime/published/qwen3.5.jinja"
        monkeypatch.setattr(server.frontend, "chat_settings", ChatSettings(str(template)))
    history = list(HELLO)
    for number in range(4):
        server.script.say(said)
        status, answer = send(server, f"{url}?beta=true", turn(number, history), {"X-Request-Id": str(number)})
        assert status == 200, answer
        history += results(number, answer)
    prompts = server.script.prompts
    for number, (earlier, later) in enumerate(pairwise(prompts)):
        assert later.startswith(earlier + said) and f"Notice {number}." in later.removeprefix(earlier)
    assert "billing" not in prompts[-1] and "Be brief." in prompts[-1] and "9 mm" in prompts[-1]
    assert prompts[-1].count("Mind the time.") == (3 if url == MESSAGES else 0)


def test_blocks_and_items_mean_what_the_same_chat_means(server):
    call = {"id": "c", "type": "function", "function": {"name": "rain", "arguments": json.dumps(OSLO)}}
    messages = [
        {"role": "user", "content": "one\n\ntwo </s>"},
        {"role": "assistant", "content": "", "reasoning": "Hm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Error: no <tool_call>"},
        {"role": "user", "content": "Stop."},
    ]
    assert ask(server.address, CHAT, {"messages": messages, "thinking": False})[0] == 200
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two </s>"}]
    answer = [{"type": "thinking", "thinking": "Hm."}, {"type": "redacted_thinking", "data": "x"}]
    answer.append({"type": "tool_use", "id": "c", "name": "rain", "input": OSLO})
    result = {"type": "tool_result", "tool_use_id": "c", "content": "no <tool_call>", "is_error": True}
    messages = [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": answer},
        {"role": "user", "content": [result, {"type": "text", "text": "Stop."}]},
    ]
    prompt_of(server, MESSAGES, {"messages": messages, "max_tokens": 9, "thinking": {"type": "disabled"}})
    items = [
        {"role": "user", "content": [part | {"type": "input_text"} for part in parts]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}], "content": None},
        {"type": "web_search_call", "id": "w"},
        {"type": "function_call", "call_id": "c", **call["function"]},
        {"type": "function_call_output", "call_id": "c", "output": "Error: no <tool_call>"},
        {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": "Stop."}]},
    ]
    prompt_of(server, RESPONSES, {"input": items, "reasoning": {"effort": "none"}})
    chat, *others = (request.prompt for request in server.script.requests)
    assert others == [chat, chat] and chat.count(server.script.engine.tokenizer.hf.eos_token_id) == 4


def test_tools_that_messages_add_and_remove_and_media_in_a_result(server):
    changes = [
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": ANTHROPIC_TOOL | {"name": "snow"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "hail"}},
    ]
    content = [{"type": "image", "source": {}}, {"type": "tool_reference", "tool_name": "rain"}]
    messages = [
        *HELLO,
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "rain", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": content}]},
        {"role": "system", "content": changes},
    ]
    tools = [ANTHROPIC_TOOL, ANTHROPIC_TOOL | {"name": "hail"}, {"type": "web_search_20250305", "name": "web_search"}]
    prompt = prompt_of(server, MESSAGES, PLAIN[MESSAGES] | {"messages": messages, "tools": tools})
    assert prompt.startswith("rain,snow|") and "reads only text" in prompt and "The tool rain is available" in prompt


def test_a_last_assistant_message_is_continued_and_a_stop_sequence_is_named(server):
    server.script.say("lo", stop_reason="!")
    body = {"messages": [*HELLO, {"role": "assistant", "content": "Os"}], "max_tokens": 9, "stop_sequences": ["!"]}
    _, answer = send(server, MESSAGES, body)
    assert server.script.prompts[0].endswith("assistant:Os") and server.script.requests[0].params.stop == ("!",)
    assert answer["content"] == [{"type": "text", "text": "lo"}]
    assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", "!")


def test_choices_formats_and_budgets_give_the_parameters_that_chat_gives(server):
    tools = {
        CHAT: [{"type": "function", "function": {"name": "rain", "description": "Rainfall.", "parameters": SCHEMA}}],
        RESPONSES: [OPENAI_TOOL],
        MESSAGES: [ANTHROPIC_TOOL],
    }
    form = {"type": "json_schema", "schema": SCHEMA}
    sampling = {"temperature": 0.5, "top_k": 3, "seed": 1, "cache_salt": "s", "priority": -2}
    for chat, responses, messages in [
        (
            {"tool_choice": "required", "parallel_tool_calls": False},
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [OPENAI_TOOL]}}
            | {"parallel_tool_calls": False},
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        ),
        (
            {"tool_choice": {"type": "function", "function": {"name": "rain"}}},
            {"tool_choice": {"type": "function", "name": "rain"}},
            {"tool_choice": {"type": "tool", "name": "rain"}},
        ),
        ({"tool_choice": "none"}, {"tool_choice": "none"}, {"tool_choice": {"type": "none"}}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"text": {"format": form, "verbosity": "low"}},
            {"output_config": {"format": form}},
        ),
        (
            {"thinking_token_budget": 7},
            {"thinking_token_budget": 7},
            {"thinking": {"type": "enabled", "budget_tokens": 7}},
        ),
    ]:
        server.script.clear()
        assert ask(server.address, CHAT, PLAIN[MESSAGES] | {"tools": tools[CHAT]} | sampling | chat)[0] == 200
        for url, fields in ((RESPONSES, responses | {"max_output_tokens": 500}), (MESSAGES, messages)):
            prompt_of(server, url, PLAIN[url] | {"tools": tools[url]} | sampling | fields)
        wanted, *others = ((each.prompt, each.params, each.priority) for each in server.script.requests)
        assert others == [wanted, wanted]
    assert (wanted[1].thinking_token_budget, wanted[2]) == (7, -2)


@pytest.mark.parametrize("url", [CHAT, RESPONSES, MESSAGES])
def test_the_priority_header_wins_over_the_field(server, url):
    body = PLAIN.get(url, PLAIN[MESSAGES]) | {"priority": 3}
    assert [send(server, url, body, headers)[0] for headers in ({}, {"X-Vllm-Priority": "-4"})] == [200, 200]
    assert [request.priority for request in server.script.requests] == [3, -4]
    for bad in ("high", "1.5", str(2**31), "9" * 5000):
        status, answer = send(server, url, body, {"X-Vllm-Priority": bad})
        assert status == 400 and "X-Vllm-Priority must be an integer" in answer["error"]["message"]


@BOTH_WAYS
def test_a_chat_counts_its_reasoning_tokens(server, stream):
    body = {"messages": HELLO, "stream": stream, "stream_options": {"include_usage": True}}
    for text, fields, count in [
        (FINAL, {}, len("Now I know.\n")),
        ("Never ends", {}, len("Never ends")),
        (FINAL, {"thinking": False}, 0),
    ]:
        server.script.say(text)
        _, answer = ask(server.address, CHAT, body | fields)
        assert (answer[-1] if stream else answer)["usage"]["completion_tokens_details"] == {"reasoning_tokens": count}


@pytest.mark.parametrize(("asked", "shown"), [("minimal", "low"), ("medium",) * 2, ("high", "xhigh"), ("max", "xhigh")])
def test_an_effort_that_the_template_refuses_becomes_one_that_it_takes(server, monkeypatch, asked, shown):
    check = "{% if reasoning_effort not in ('xhigh', 'medium', 'low') %}{{ raise_exception('no') }}{% endif %}"
    monkeypatch.setattr(server.frontend, "chat_settings", ChatSettings(check + "{{ reasoning_effort }}"))
    assert prompt_of(server, MESSAGES, PLAIN[MESSAGES] | {"output_config": {"effort": asked}}) == shown
    assert prompt_of(server, RESPONSES, PLAIN[RESPONSES] | {"reasoning": {"effort": asked}}) == shown


def test_a_chat_takes_the_fields_that_vllm_takes(server):
    for fields in ({"verbosity": "low"}, {"function_call": "none"}, {"thinking": {"type": "adaptive"}}):
        assert prompt_of(server, CHAT, {"messages": HELLO, "cache_salt": "s"} | fields).endswith("<think>\n")
    assert send(server, CHAT, {"messages": HELLO, "function_call": {"name": "f"}})[0] == 400


@pytest.mark.parametrize(("url", "alive"), [(RESPONSES, "response.in_progress"), (MESSAGES, "ping")])
def test_a_silent_stream_is_kept_alive_with_events(server, monkeypatch, url, alive):
    monkeypatch.setattr(calls, "KEEP_ALIVE", 0.01)
    waiting = []
    server.script.say(lambda *call: waiting.extend(call))
    with closing(begin(server.address, url, PLAIN[url] | STREAMED)) as connection:
        response = connection.getresponse()
        seen = 0
        while seen < 3:
            line = response.readline()
            assert line
            seen += line == f"event: {alive}\n".encode()
        request, sink = waiting
        sink(Output(request.request_id, 0, 1, text="at last", finish_reason="stop"))
        assert b"at last" in response.read()


def assert_error(url, answer, kind):
    assert answer["error"]["type"] == kind and answer["error"]["message"]
    if url == RESPONSES:
        assert answer.keys() == {"error"} and answer["error"].keys() == {"message", "type", "param", "code"}
    else:
        assert answer["type"] == "error" and answer["error"].keys() == {"type", "message"}


@pytest.mark.parametrize("url", PLAIN)
def test_each_api_has_its_own_errors_and_takes_the_key_both_ways(server, url):
    def full(request, sink):
        raise QueueFull("the queue is full")

    def check(status, kind, path, body, headers):
        got, answer = send(keyed, path, body, headers)
        assert got == status
        assert_error(url, answer, kind)

    key = {"x-api-key": "key"}
    with attached(server.script.engine, access=Access(["key"])) as keyed:
        for headers in (key, {"Authorization": "Bearer key"}, key | {"Authorization": "Bearer other"}):
            assert send(keyed, url, PLAIN[url], headers)[0] == 200
        for headers in ({}, {"x-api-key": ""}, {"x-api-key": "keys"}, {"x-api-key": "Bearer key"}):
            check(401, "authentication_error", url, PLAIN[url], headers)
        check(404, "not_found_error", url, PLAIN[url] | {"model": "other"}, key)
        check(404, "not_found_error", f"{url}/other", PLAIN[url], key)
        too_large = "invalid_request_error" if url == RESPONSES else "request_too_large"
        check(413, too_large, url, b"", key | {"Content-Length": MAX_REQUEST_BYTES + 1})
        for data in (b"", b"[]", b"{", b"\xff", b"[" * 10**4):
            check(400, "invalid_request_error", url, data, key)
        if url != COUNT:
            server.script.say(full)
            check(429, "rate_limit_error", url, PLAIN[url] | STREAMED, key)


def test_an_overflow_is_worded_so_that_agents_compact(server):
    long = "a" * 2**16
    body = PLAIN[MESSAGES] | {"messages": [{"role": "user", "content": long[30:]}], "system": long[:30]}
    counted = send(server, COUNT, body)[1]["input_tokens"]
    status, answer = send(server, MESSAGES, body | STREAMED)
    assert status == 400 and answer["error"]["message"].startswith("prompt is too long: ") and counted > 2**16
    status, answer = send(server, RESPONSES, {"input": long})
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
    status, (first, *_, last) = send(server, RESPONSES, {"input": long} | STREAMED)
    assert (status, first["type"], last["type"]) == (200, "response.created", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded" and not server.script.requests


@pytest.mark.parametrize(
    ("error", "code", "kind"),
    [
        (RankFailure(1, "died"), "server_is_overloaded", "overloaded_error"),
        (QueueFull("too slow"), "rate_limit_exceeded", "rate_limit_error"),
        (GenerationError("not finite"), "server_error", "api_error"),
    ],
)
def test_a_failure_inside_a_stream_is_its_last_event(server, error, code, kind):
    for _ in range(2):
        server.script.say("Hm", "error", error=error)
    last = send(server, RESPONSES, PLAIN[RESPONSES] | STREAMED)[1][-1]
    assert (last["type"], last["response"]["error"]) == ("response.failed", {"code": code, "message": str(error)})
    last = send(server, MESSAGES, PLAIN[MESSAGES] | STREAMED)[1][-1]
    assert last == {"type": "error", "error": {"type": kind, "message": str(error)}}


@pytest.mark.parametrize(
    ("url", "fields", "cause"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "stores nothing"),
        (RESPONSES, {"background": True}, "background is not supported"),
        (RESPONSES, {"input": []}, "input must be"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "x"}]}, "input[0].type must be"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        (RESPONSES, {"input": HELLO * (MAX_MESSAGES + 1)}, "16384 messages"),
        (RESPONSES, {"tools": [OPENAI_TOOL, {"type": "custom", "name": "rain"}]}, "both be named"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "n" * 257, "tools": [OPENAI_TOOL]}]}, "1 to 256"),
        (RESPONSES, {"tool_choice": {"type": "function", "name": "snow"}}, "tool_choice.name must be"),
        (RESPONSES, {"reasoning": {"effort": "huge"}}, "reasoning.effort must be"),
        (RESPONSES, {"max_output_tokens": 0}, "max_output_tokens must be"),
        (MESSAGES, {"max_tokens": None}, "max_tokens is missing"),
        (MESSAGES, {"messages": [], "system": "a"}, "messages must be"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "messages[0].content[0].type"),
        (MESSAGES, {"system": "\ud800"}, "system is not valid Unicode"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "tool_choice.name is missing"),
        (MESSAGES, {"unknown": json.loads("[" * 128 + "]" * 128)}, "nested more than 128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(server, url, fields, cause):
    status, answer = send(server, url, PLAIN[url] | fields)
    assert status == 400 and cause in answer["error"]["message"]


def rich_body(server, url):
    """A second turn that uses most of an API's fields."""
    server.script.say(CALLS)
    if url == RESPONSES:
        history = HELLO + codex_results(0, send(server, url, codex_turn(0, HELLO))[1])
        group = {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c", "format": {}}]}
        history.append({"type": "additional_tools", "tools": [group]})
        choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "rain"}]}
        text = {"format": {"type": "json_schema", "name": "x", "schema": SCHEMA}}
        return codex_turn(1, history) | {"tool_choice": choice, "text": text, "max_output_tokens": 9, "top_p": 1}
    history = HELLO + claude_code_results(0, send(server, MESSAGES, claude_code_turn(0, HELLO))[1])
    history.append(
        {"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "a"}}]}
    )
    config = {"effort": "max", "format": {"type": "json_schema", "schema": SCHEMA}}
    fields = {"tool_choice": {"type": "tool", "name": "rain"}, "stop_sequences": ["x"], "output_config": config}
    return claude_code_turn(1, history) | fields


def slots(value):
    """Each container in a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from slots(value[key])


@pytest.mark.parametrize("url", PLAIN)
@pytest.mark.parametrize("rounds", [150, pytest.param(2500, marks=pytest.mark.full)])
def test_a_mangled_body_is_answered_or_refused_and_never_fails(server, url, rounds):
    junk = [None, True, -1, 1.5, 10**30, "", "\ud800", "text", "assistant", [], [[]], [None], [{}], {}, {"type": []}]
    original = rich_body(server, url) | {"stream": False}
    chance = random.Random(rounds)
    statuses = set()
    for _ in range(rounds):
        body = json.loads(json.dumps(original))
        for _ in range(chance.randint(1, 2)):
            (holder, key), (other_holder, other_key) = chance.choices(list(slots(body)), k=2)
            if chance.random() < 0.2:
                del holder[key]
            else:
                holder[key] = copy.deepcopy(other_holder[other_key] if chance.random() < 0.3 else chance.choice(junk))
        status, answer = send(server, url, body)
        statuses.add(status)
        assert status in (200, 400), (body, answer)
        if status == 400:
            assert_error(url, answer, "invalid_request_error")
    assert statuses == {200, 400}


def headers_and_body(server, url, body, headers=None):
    with closing(begin(server.address, url, body, headers)) as connection:
        response = connection.getresponse()
        return response.headers, json.loads(response.read())


def test_a_callers_request_id_is_kept(server):
    chat = {"messages": HELLO}
    for body, given in (
        (chat | {"request_id": "mine"}, {}),
        (chat | {"request_id": "other"}, {"X-Request-Id": "mine"}),
    ):
        headers, answer = headers_and_body(server, CHAT, body, given)
        assert (headers.get_all("x-request-id"), answer["id"]) == (["mine"], "chatcmpl-mine")
    assert len({request.request_id for request in server.script.requests}) == 2, (
        "the engine refuses an id that is in use"
    )
    for url, body in (*PLAIN.items(), (CHAT, {}), ("/nowhere", {})):
        headers, _ = headers_and_body(server, url, body, {"X-Request-Id": "mine"})
        assert headers["x-request-id"] == headers["request-id"] == "mine"
    for unusable in (None, 7, "a\r\nb: c", "é", "x" * 257):
        headers, answer = headers_and_body(server, CHAT, chat | {"request_id": unusable})
        assert headers["x-request-id"] == answer["id"] and len(answer["id"]) == len("chatcmpl-") + 32


def test_the_access_log_has_a_line_for_each_request_and_no_secret(server, caplog):
    def lines():
        return [record.getMessage() for record in caplog.records if "id=logged" in record.getMessage()]

    caplog.set_level(logging.DEBUG, "enfilade")
    headers = {"x-api-key": "SECRET", "X-Request-Id": "logged"}
    with attached(server.script.engine, access=Access(["other", "SECRET"])) as keyed:
        ask(keyed.address, "/health", None, headers)
        server.script.say("SECRET")
        send(keyed, f"{RESPONSES}?key=SECRET", {"input": "SECRET"} | STREAMED, headers)
        send(keyed, MESSAGES, PLAIN[MESSAGES] | {"max_tokens": "SECRET"}, headers)
        send(keyed, "/SECRET", {}, headers | {"x-api-key": "SECRETS"})
        submitted = threading.Event()
        server.script.say(lambda *_: submitted.set())
        with closing(begin(keyed.address, MESSAGES, PLAIN[MESSAGES], headers)):
            assert submitted.wait(60)
        eventually(lambda: len(lines()) == 4)
    answered, refused, astray, left = lines()
    prompt_tokens = len(server.script.requests[0].prompt)
    assert answered.startswith("127.0.0.1 POST /v1/responses 200 ")
    assert answered.endswith(f"id=logged key=1 prompt_tokens={prompt_tokens} output_tokens=6")
    assert " /v1/messages 400 " in refused and " (other path) 401 " in astray and left.endswith("disconnected")
    assert "SECRET" not in caplog.text

    with attached(server.script.engine, access_log=False) as quiet:
        assert send(quiet, COUNT, PLAIN[COUNT], headers)[0] == 200
    assert len(lines()) == 4


@pytest.mark.parametrize("flags", [(), ("--disable-uvicorn-access-log",)])
def test_a_flag_turns_the_access_log_off(launch, monkeypatch, roomy_qwen3, flags):
    def refuse(*_, access_log, **others):
        raise ConfigError(f"access_log is {access_log}")

    monkeypatch.setattr("enfilade.launch.server.http.server.HttpServer", refuse)
    assert f"access_log is {not flags}" in launch("serve", roomy_qwen3, *flags)[2]


def without_ids(blocks):
    return [{key: value for key, value in each.items() if key not in ("id", "call_id", "signature")} for each in blocks]


def test_text_between_and_after_calls_stays_in_its_place(server):
    said = thought("Hm.", f"First.\n{xml_call('rain', **OSLO)}\nThen.\n{xml_call('rain', **ROME)}\nDone.")
    for _ in range(6):
        server.script.say(said)
    _, answer = send(server, MESSAGES, PLAIN[MESSAGES] | {"tools": [ANTHROPIC_TOOL]})
    assert [block["type"] for block in answer["content"]] == ["thinking", *["text", "tool_use"] * 2, "text"]
    body = PLAIN[RESPONSES] | {"tools": [OPENAI_TOOL]}
    whole = without_ids(send(server, RESPONSES, body)[1]["output"])
    for _ in range(4):
        assert without_ids(send(server, RESPONSES, body | STREAMED)[1][-1]["response"]["output"]) == whole


def test_results_reach_the_model_in_the_order_of_their_calls(server):
    """Most templates show no ids, so only its place tells the model which call a result answers."""
    made = [{"type": "tool_use", "id": town, "name": "rain", "input": {"town": town}} for town in ("Oslo", "Rome")]
    results = [{"type": "tool_result", "tool_use_id": town, "content": f"{town} is wet"} for town in ("Rome", "Oslo")]
    messages = [*HELLO, {"role": "assistant", "content": made}, {"role": "user", "content": results}]
    items = [{"type": "function_call", "call_id": each["id"], "name": "rain", "arguments": "{}"} for each in made]
    items += [
        {"type": "function_call_output", "call_id": each["tool_use_id"], "output": each["content"]} for each in results
    ]
    for url, fields in ((MESSAGES, {"messages": messages}), (RESPONSES, {"input": HELLO + items})):
        prompt = prompt_of(server, url, PLAIN[url] | fields)
        assert prompt.index("Oslo is wet") < prompt.index("Rome is wet")


def test_a_user_message_that_only_changes_tools_opens_no_turn(server):
    body = PLAIN[MESSAGES] | {"tools": [ANTHROPIC_TOOL]}
    change = {
        "role": "user",
        "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "rain"}}],
    }
    assert prompt_of(server, MESSAGES, body | {"messages": [*HELLO, change]}) == prompt_of(server, MESSAGES, body)


def test_the_text_of_a_search_result_or_a_document_is_not_left_out(server):
    def text(words):
        return [{"type": "text", "text": words}]

    found = {"type": "search_result", "source": "wiki/7", "title": "Rain", "content": text("Oslo is wet")}
    document = {"type": "document", "source": {"type": "content", "content": text("Rome is dry")}}
    made = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "rain", "input": {}}]}
    for block, words in (document, ["Rome is dry"]), (found, ["wiki/7", "Rain", "Oslo is wet"]):
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": [block]}]}
        for messages in [*HELLO, made, result], [{"role": "user", "content": [block]}]:
            prompt = prompt_of(server, MESSAGES, PLAIN[MESSAGES] | {"messages": messages})
            assert all(each in prompt for each in words)


def test_a_number_too_large_for_a_float_leaves_the_response_json(server):
    server.script.say(thought("Hm.", xml_call("rain", days="1e999")))
    tool = {"name": "rain", "input_schema": {"properties": {"days": {"type": "number"}}}}
    assert send(server, MESSAGES, PLAIN[MESSAGES] | {"tools": [tool]})[1]["content"][-1]["input"] == {"days": "1e999"}


@BOTH_WAYS
@pytest.mark.parametrize("url", [RESPONSES, MESSAGES])
def test_a_request_runs_as_its_key_and_is_aborted_when_its_client_leaves(server, monkeypatch, url, stream):
    aborted = []
    monkeypatch.setattr(server.script.engine, "abort", lambda name, _, caller: aborted.append((name, caller)))
    submitted = threading.Event()
    server.script.say(lambda *_: submitted.set())
    access = Access(["other", "key"])
    with attached(server.script.engine, access=access) as keyed:
        assert [send(keyed, "/status", None, {"x-api-key": key})[0] for key in ("wrong", "key")] == [401, 200]
        with closing(begin(keyed.address, url, PLAIN[url] | {"stream": stream}, {"x-api-key": "key"})):
            assert submitted.wait(60)
        eventually(lambda: aborted)
    (request,) = server.script.requests
    assert aborted == [(request.request_id, request.caller)] and request.caller == access.caller("Bearer key")
