"""gpt-oss's format through each API, with a scripted model, and through a real engine's masks and stop ids."""

import json
from dataclasses import replace

import pytest

from enfilade import LLM, Client, Request, SamplingParams
from enfilade.launch.batch.input import Line
from enfilade.launch.batch.prompter import Prompter
from tests.checkpoints import write_tiny
from tests.launch import clients
from tests.launch.scripted import scripted, strict_anthropic, strict_openai
from tests.runtime.harmony.gpt_oss import HI, NEXT, OSLO, RAIN, answer, calling, on, write_gpt_oss_tokenizer

BEFORE_CALL = answer(on("analysis", "Look."), on("commentary", "I will look."))
CALL = answer(BEFORE_CALL, calling())
FINAL = answer(on("analysis", "Wet."), on("analysis", "Yes."), on("final", "It rains."))
BOTH_WAYS = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def shared_server(shared_engine, tmp_path_factory):
    with scripted(shared_engine, write_gpt_oss_tokenizer(tmp_path_factory.mktemp("gpt-oss"))) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Its model calls a tool, and then answers."""
    shared_server.script.clear()
    shared_server.script.say(CALL)
    shared_server.script.say(FINAL)
    return shared_server


def assert_replayed(script):
    first, second = script.prompts
    made = f" to=functions.rain<|channel|>commentary json<|message|>{OSLO}<|call|>"
    result = '<|start|>functions.rain to=assistant<|channel|>commentary<|message|>"9 mm"'
    assert second == first + BEFORE_CALL + NEXT + made + result + NEXT


def test_chat_completions(server):
    with strict_openai(server.url) as client:
        with client.chat.completions.stream(model="tiny", messages=HI, tools=[strict_tool()]) as events:
            (choice,) = events.get_final_completion().choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.arguments) == ("tool_calls", OSLO)
        messages = [*HI, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "9 mm"}]
        second = client.chat.completions.create(model="tiny", messages=messages, tools=[strict_tool()])
        assert (second.choices[0].message.reasoning, second.choices[0].message.content) == ("Wet.\nYes.", "It rains.")
        assert second.usage.completion_tokens_details.reasoning_tokens == len("Wet.Yes.")
        assert_replayed(server.script)

        server.script.say(CALL[:-3], "length")
        (cut,) = client.chat.completions.create(model="tiny", messages=HI, tools=[RAIN]).choices
        assert cut.finish_reason == "length" and OSLO[:-3].startswith(cut.message.tool_calls[0].function.arguments)


def strict_tool():
    return RAIN | {"function": RAIN["function"] | {"strict": True}}


@BOTH_WAYS
def test_responses(server, stream):
    def create(items):
        fields = {"model": "tiny", "input": items, "tools": [{"type": "function", **RAIN["function"]}]}
        if not stream:
            return client.responses.create(**fields, reasoning={"effort": "high"})
        with client.responses.stream(**fields, reasoning={"effort": "high"}) as events:
            return events.get_final_response()

    with strict_openai(server.url) as client:
        first = create(HI)
        assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "9 mm"}
        second = create([*HI, *first.output, result])
    assert (second.status, second.output_text) == ("completed", "It rains.")
    assert second.usage.output_tokens_details.reasoning_tokens == len("Wet.Yes.")
    assert "Reasoning: high\n" in server.script.prompts[0]
    assert_replayed(server.script)


@BOTH_WAYS
def test_messages(server, stream):
    def create(messages):
        tool = {"name": "rain", "input_schema": RAIN["function"]["parameters"]}
        fields = {"model": "tiny", "max_tokens": 500, "messages": messages, "tools": [tool]}
        if not stream:
            return client.messages.create(**fields)
        with client.messages.stream(**fields) as events:
            return events.get_final_message()

    with strict_anthropic(server.url) as client:
        first = create(HI)
        assert (first.stop_reason, first.content[-1].input) == ("tool_use", json.loads(OSLO))
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "9 mm"}
        second = create([*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}])
    assert (second.stop_reason, second.content[-1].text) == ("end_turn", "It rains.")
    assert_replayed(server.script)


def test_grpc(server, shared_engine):
    with clients.attached(shared_engine) as grpc_server, Client(grpc_server.address) as client:
        first = client.chat(HI, tools=[RAIN])
        result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "9 mm"}
        second = client.chat([*HI, first.message(), result], tools=[RAIN])
    assert (second.reasoning, second.text) == ("Wet.\nYes.", "It rains.")
    assert_replayed(server.script)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("harmony"), num_hidden_layers=1, max_position_embeddings=2048)
    with LLM(write_gpt_oss_tokenizer(folder), device="cpu") as llm:
        yield llm


def test_the_engine_goes_past_end_and_stops_at_call_and_return(llm):
    turn = llm.engine.tokenizer.open_chat(HI, tools=[RAIN])
    params = turn.params(SamplingParams(max_tokens=300))
    scripts = [llm.engine.tokenizer.encode(text) for text in (CALL + "<|call|>more", FINAL + "<|return|>more")]
    results = llm.run([Request(turn.ids, params, script=script, forced=True) for script in scripts])
    assert [(result.text, result.finish_reason) for result in results] == [(CALL, "stop"), (FINAL, "stop")]


@pytest.mark.parametrize(("marker", "text"), [("<|call|>", ""), ("<|return|>", ""), ("<|end|>", "<|end|><|end|>")])
def test_llm_chat_keeps_the_markers_and_stops_only_at_call_and_return(llm, marker, text):
    (token,) = llm.engine.tokenizer.encode(marker)
    (result,) = llm.chat(HI, SamplingParams(temperature=0, max_tokens=2, logit_bias={token: 100}), tools=[RAIN])
    assert (result.text, result.finish_reason) == (text, "length" if text else "stop")


def test_a_budget_ends_the_reasoning_before_a_forced_call_or_a_form(llm):
    tokenizer = llm.engine.tokenizer
    channel, letter, end, stop = tokenizer.encode("<|channel|>a<|end|><|call|>")
    # The model opens its reasoning, and would never end it.
    bias = {channel: 50, letter: 50, tokenizer.encode("<|message|>")[0]: 50, end: -100, stop: 20}
    tool = {"type": "function", "function": {"name": "f"}}
    forced = tokenizer.open_chat(HI, tools=[tool], tool_choice="required")
    for budget in (0, 5):
        given = SamplingParams(temperature=0, max_tokens=120, logit_bias=bias, thinking_token_budget=budget)
        plain = tokenizer.open_chat(HI)
        params = [forced.params(given), plain.params(replace(given, structured_outputs={"choice": ["yes"]}))]
        call, form = llm.generate([forced.ids, plain.ids], params)
        assert all(each.text.startswith(on("analysis", "a" * budget) + NEXT) for each in (call, form))
        assert [(made.name, made.arguments) for made in forced.parser().feed(call.text, last=True).tool_calls] == [
            ("f", "{}")
        ]
        assert plain.parser().feed(form.text, last=True).content == "yes"
        assert call.finish_reason == form.finish_reason == "stop"


def test_a_batch_files_line(llm):
    job = Prompter(llm.engine, {"max_tokens": 300}, False).job(Line({"messages": HI, "tools": [RAIN]}), 0)
    script = llm.engine.tokenizer.encode(CALL + "<|call|>")
    answers = llm.run([replace(request, script=script, forced=True) for request in job.requests])
    message = json.loads(job.result(answers))["message"]
    assert (message["reasoning_content"], message["content"]) == ("Look.", "I will look.")
    assert message["tool_calls"][0]["function"] == {"name": "rain", "arguments": OSLO}
