"""What the fields of a body mean, and which bodies are refused."""

import json
import math
import queue
from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from enfilade import InvalidRequest, Output
from enfilade.launch.batch.input import Line
from enfilade.launch.batch.prompter import Prompter
from enfilade.launch.batch.results import result_line
from enfilade.launch.remote import protocol
from enfilade.launch.server.grpc.text.messages import chat_request
from enfilade.launch.server.openai.body import read_body
from enfilade.launch.server.openai.exchange import to_json_in_parts
from enfilade.launch.server.openai.json_limits import parse_json
from enfilade.launch.server.openai.protocol import ChatBody, CompletionBody
from enfilade.launch.server.openai.routes import open_exchange
from enfilade.launch.server.openai.spelling import Spelling
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.results import TokenLogprobs
from tests import oracle
from tests.checkpoints import VOCAB_SIZE
from tests.launch.web import CHAT, COMPLETIONS, ask, attached, events
from tests.runtime.chat_models import function, write_family

HELLO = [{"role": "user", "content": "hello"}]
PLAIN = {COMPLETIONS: {"prompt": "hello", "max_tokens": 3}, CHAT: {"messages": HELLO, "max_tokens": 3}}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "role", "json", "1"]), inner),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def server(shared_engine):
    with attached(shared_engine) as server:
        yield server


@pytest.fixture
def post(server, engine):
    return lambda url, body: ask(server.address, url, body)


def test_several_prompts_with_several_answers_each(post, roomy_qwen3):
    prompts = [[5, 6, 7], [9]]
    body = {"prompt": prompts, "n": 2, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
    _, greedy = post(COMPLETIONS, body | {"temperature": 0})
    expected = [oracle.greedy(roomy_qwen3, prompt, 6, eos_token_id=None) for prompt in prompts for _ in range(2)]
    assert [choice["token_ids"] for choice in greedy["choices"]] == expected
    assert [choice["prompt_token_ids"] for choice in greedy["choices"]] == [prompts[0]] * 2 + [prompts[1]] * 2

    body |= {"seed": 1, "echo": True, "logprobs": 2}
    (_, whole), (_, (*chunks, last)) = post(COMPLETIONS, body), post(COMPLETIONS, body | STREAMED)
    assert len({tuple(choice["token_ids"]) for choice in whole["choices"]}) == 4
    for index, choice in enumerate(Completion.model_construct(**whole).choices):
        pieces = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert (choice.index, choice.text) == (index, "".join(piece["text"] for piece in pieces))
        for column in ("tokens", "text_offset"):
            assert getattr(choice.logprobs, column) == [x for piece in pieces for x in piece["logprobs"][column]]
    assert whole["usage"] == last["usage"]
    assert (whole["usage"]["prompt_tokens"], whole["usage"]["completion_tokens"]) == (4, 24)


def test_the_bodies_of_vllms_benchmark(post):
    shared = {"model": "tiny", "ignore_eos": True, **STREAMED}
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    for url, body in (
        (COMPLETIONS, {"prompt": "hello", "repetition_penalty": 1.0, "max_tokens": 5, "logprobs": None}),
        (CHAT, {"messages": parts, "max_completion_tokens": 5}),
    ):
        _, (*chunks, last) = post(url, shared | body | {"return_token_ids": True})
        assert all(chunk["choices"][0]["token_ids"] for chunk in chunks), "an empty event would pass for a token"
        assert last["choices"] == [] and last["usage"]["completion_tokens"] == 5
    options = {"include_usage": True, "continuous_usage_stats": True}
    _, chunks = post(url, shared | body | {"stream_options": options})
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts[0] == 1 and counts[-2:] == [5, 5] and counts == sorted(counts)


def test_null_is_unset_and_what_changes_nothing_is_taken(post):
    nulls = dict.fromkeys(["model", "n", "stop", "seed", "tools", "tool_choice", "response_format", "suffix", "echo"])
    idle = {"best_of": 1, "bad_words": [], "use_beam_search": False, "modalities": ["text"], "user": "u", "new": [1]}
    for url, body in PLAIN.items():
        body = body | {"temperature": 0}
        assert post(url, body | nulls | idle)[1]["choices"] == post(url, body)[1]["choices"]
    loose = {"prompt": "hello", "max_tokens": 3.0, "top_p": 0, "logprobs": False, "stop": ""}
    assert post(COMPLETIONS, loose)[1]["choices"] == post(COMPLETIONS, PLAIN[COMPLETIONS] | {"top_k": 1})[1]["choices"]
    assert post(COMPLETIONS, {"prompt": "a", "max_tokens": None, "ignore_eos": True})[1]["usage"]["total_tokens"] == 17
    assert post(COMPLETIONS, b'\xef\xbb\xbf{"prompt": "a",\r\n"max_tokens": 1}\r\n')[0] == 200


def test_prompt_logprobs_and_truncation(post, roomy_qwen3):
    body = {"prompt": [1, 2, 3, 4, 5], "truncate_prompt_tokens": 3, "prompt_logprobs": 1, "max_tokens": 1}
    first, *rest = post(COMPLETIONS, body | {"return_tokens_as_token_ids": True})[1]["choices"][0]["prompt_logprobs"]
    assert first is None
    for position, token, row in zip(rest, (4, 5), oracle.logprobs(roomy_qwen3, [3, 4]), strict=True):
        assert position[str(int(row.argmax()))]["rank"] == 1
        assert position[str(token)]["logprob"] == pytest.approx(float(row[token]), abs=1e-4)
        assert position[str(token)]["decoded_token"] == f"token_id:{token}"


@pytest.mark.parametrize(
    ("url", "fields", "cause"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt is missing"),
        (COMPLETIONS, {"prompt": []}, "the prompt is empty"),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt must be"),
        (COMPLETIONS, {"prompt": [VOCAB_SIZE]}, "each id in prompt"),
        (COMPLETIONS, {"prompt": "\ud800"}, "not valid Unicode"),
        (COMPLETIONS, {"prompt": ["a"] * 17, "n": 2}, "34 answers"),
        (COMPLETIONS, {"prompt": "a" * (2**21 + 1)}, "are ever read"),
        (COMPLETIONS, {"max_tokens": 0}, "max_tokens must be"),
        (COMPLETIONS, {"max_tokens": 2**16}, "maximum context length is 65536 tokens"),
        (COMPLETIONS, {"suffix": "x"}, "suffix is not supported"),
        (COMPLETIONS, {"best_of": 2}, "best_of is not supported; use n"),
        (COMPLETIONS, {"cache_salt": "x" * 1025}, "cache_salt must be"),
        (COMPLETIONS, {"prompt_logprobs": 1, "stream": True}, "cannot be streamed"),
        (COMPLETIONS, {"stream": "yes"}, "stream must be true or false"),
        (COMPLETIONS, {"guided_regex": "("}, "regex"),
        (COMPLETIONS, {"guided_regex": "a", "structured_outputs": {"choice": ["a"]}}, "give one"),
        (COMPLETIONS, {"stream_options": {"include_usage": 1}}, "stream_options.include_usage must be true or false"),
        (COMPLETIONS, {"guided_regex": "\ud800"}, "not valid Unicode"),
        (COMPLETIONS, {"temperature": 10**400}, "temperature must be"),
        (CHAT, {"thinking": {"type": "maybe"}}, "thinking.type must be"),
        (CHAT, {"top_logprobs": -2, "logprobs": True}, "top_logprobs must be"),
        (CHAT, {"messages": []}, "messages must be"),
        (CHAT, {"messages": HELLO * (2**14 + 1)}, "16384 messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"functions": [{"name": "f"}]}, "use tools"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "--chat-template"),
        (CHAT, {"response_format": {"type": "structural_tag"}}, "response_format.type must be"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "schema is missing"),
        (CHAT, {"guided_json": {"type": "nothing"}}, "nothing"),
        (CHAT, {"structured_outputs": {"json": {"title": "x" * 2**18}}}, "at most"),
        (CHAT, {"unknown": [[]] * 2**18}, "262144 objects and arrays"),
        (CHAT, {"unknown": json.loads("[" * 128 + "]" * 128)}, "nested more than 128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(post, url, fields, cause):
    for stream in (False, True):
        status, body = post(url, PLAIN[url] | {"stream": stream} | fields)
        assert status == 400 and body["error"]["type"] == "invalid_request_error" and cause in body["error"]["message"]


@pytest.mark.parametrize(
    "data", [b"", b"[]", b"{", b"\xff", b'{"prompt": "a", "top_p": NaN}', b"[" * 10**5, b"[0," * 2**18], ids=len
)
def test_a_body_that_is_no_json_object(post, data):
    status, body = post(COMPLETIONS, data)
    assert status == 400 and body["error"]["message"].startswith("the body ")


@pytest.mark.parametrize(
    ("url", "body", "param"),
    [
        (COMPLETIONS, {}, "prompt"),
        (CHAT, {"messages": None}, "messages"),
        (CHAT, {"messages": HELLO, "suffix": "x"}, "suffix"),
        ("/tokenize", {"model": "other"}, "model"),
        ("/detokenize", {}, "tokens"),
    ],
)
def test_param_is_the_field_at_fault(post, url, body, param):
    assert post(url, body)[1]["error"]["param"] == param


def test_large_values_are_neither_walked_nor_copied():
    given = {name: [object()] for name in ("prompt", "messages", "tools", "stop_token_ids", "logit_bias")}
    assert read_body(CompletionBody, given).prompt is given["prompt"]
    chat = read_body(ChatBody, given)
    assert all(getattr(chat, name) is given[name] for name in given.keys() - {"prompt"})


def test_a_body_of_many_values_is_read_like_any_other():
    value = {"ids": list(range(2**17)), "rest": [{"a": "é\n", "b": [None, True, -1.5e3]}, {}], "text": "[{" * 2**18}
    assert parse_json(json.dumps(value, indent=1).encode()) == value


FIELDS = """model prompt messages n max_tokens max_completion_tokens logprobs top_logprobs echo stop logit_bias best_of
stream_options response_format structured_outputs guided_json guided_choice tools tool_choice chat_template_kwargs
thinking reasoning_effort documents truncate_prompt_tokens prompt_logprobs continue_final_message modalities""".split()  # noqa: SIM905


@settings(max_examples=400)
@given(st.sampled_from(list(PLAIN)), st.dictionaries(st.sampled_from(FIELDS), JSON, min_size=1, max_size=2))
def test_any_value_in_any_field_is_taken_or_refused(shared_engine, url, fields):
    try:
        exchange = open_exchange(url, PLAIN[url] | fields, shared_engine)
    except InvalidRequest as error:
        assert str(error)
    else:
        assert exchange.requests


def test_constraints_under_each_name(post):
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"], "additionalProperties": False}
    for url, (fields, answer) in product(
        PLAIN,
        [
            ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}, '{"a":7}'),
            ({"structured_outputs": {"regex": "ab{3}", "json": None, "disable_fallback": False}}, "abbb"),
            ({"guided_choice": ["only"]}, "only"),
            ({"guided_grammar": 'start: "x" "y"'}, "xy"),
        ],
    ):
        (choice,) = post(url, PLAIN[url] | fields | {"max_tokens": 200, "seed": 0})[1]["choices"]
        assert "".join(choice.get("message", {"content": choice.get("text")})["content"].split()) == answer
    body = PLAIN[COMPLETIONS] | {"response_format": {"type": "json_object"}}
    assert post(COMPLETIONS, body)[1]["choices"][0]["text"].lstrip().startswith("{")


def test_json_without_any_whitespace(post, engine):
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"], "additionalProperties": False}
    (space,) = engine.tokenizer.encode(" ", False)
    body = {"messages": HELLO, "logit_bias": {space: 100}, "max_tokens": 8}
    loose, compact = (
        post(CHAT, body | {"structured_outputs": {"json": schema, "disable_any_whitespace": flag}})[1]["choices"][0]
        for flag in (False, True)
    )
    assert " " in loose["message"]["content"] and compact["message"]["content"] == '{"a":7}'


@given(st.lists(st.integers(1, 30), min_size=1))
def test_reasoning_and_tool_calls_stream_as_they_stand_whole(shared_engine, sizes):
    call = '<tool_call>\n{{"name": "f", "arguments": {{"x": {}}}}}\n</tool_call>'.format
    text = f"<think>\nwhy\n</think>\n\nLet me\u2028see.\n{call(1)}\n{call(2)}"
    chosen = ChatSettings("{{ tools }}{{ messages[0].content }}", "hermes", "qwen3")
    body = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}]}
    whole, streamed = (open_exchange(CHAT, body, shared_engine, settings=chosen) for _ in range(2))

    def piece(exchange, text, finish=None):
        return Output(exchange.requests[0].request_id, 0, 1, token_ids=[1], text=text, finish_reason=finish)

    (choice,) = ChatCompletion.model_validate(whole.response([piece(whole, text, "stop")])).choices
    data = ""
    for size in sizes:
        data, text = data + streamed.event(piece(streamed, text[:size])), text[size:]
    data += streamed.event(piece(streamed, text, "stop")) + streamed.last_events()
    chunks = [ChatCompletionChunk.model_validate(event).choices[0] for event in events(data.encode())]

    assert choice.finish_reason == chunks[-1].finish_reason == "tool_calls"
    for name, expected in (("reasoning", "why"), ("reasoning_content", "why"), ("content", "Let me\u2028see.")):
        joined = "".join(getattr(chunk.delta, name, None) or "" for chunk in chunks)
        assert joined == getattr(choice.message, name) and joined.strip() == expected
    pieces = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    heads = [piece for piece in pieces if piece.id]
    assert [head.index for head in heads] == [0, 1] and len({head.id for head in heads}) == 2
    for head, call, x in zip(heads, choice.message.tool_calls, (1, 2), strict=True):
        joined = "".join(piece.function.arguments for piece in pieces if piece.index == head.index)
        assert (head.function.name, joined) == (call.function.name, call.function.arguments)
        assert (call.function.name, json.loads(joined)) == ("f", {"x": x})


def test_tokenize_and_detokenize(post, engine):
    hf, text = engine.tokenizer.hf, "é 東京"
    _, tokens = post("/tokenize", {"prompt": text, "return_token_strs": True})
    ids = hf.encode(text)
    assert tokens == {"count": len(ids), "max_model_len": 2**16, "tokens": ids, "token_strs": hf.tokenize(text)}
    assert post("/detokenize", {"tokens": ids}) == (200, {"prompt": text})
    assert post("/tokenize", {"messages": HELLO})[1]["tokens"] == hf.apply_chat_template(HELLO)["input_ids"]
    assert [post("/detokenize", body)[0] for body in ({}, {"tokens": [-1]}, {"model": "x"})] == [400, 400, 404]


def test_tokens_that_hold_part_of_a_character(engine, tmp_path):
    from tokenizers import Tokenizer as Core
    from tokenizers import decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    names = ["▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Core(models.BPE({name: i for i, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    core.decoder = decoders.Sequence(list(steps))
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(tmp_path)
    text = " a é€🙂\ufffd a\n"
    for tokenizer in (engine.tokenizer, Tokenizer(tmp_path)):
        spelling = Spelling(tokenizer)
        assert b"".join(map(spelling.raw, tokenizer.encode(text))) == text.encode()
        assert [spelling.text(token) for token in tokenizer.encode("é")[-2:]] == [r"bytes:\xc3", r"bytes:\xa9"]


@pytest.mark.parametrize(("value", "written"), [(-math.inf, -9999), (math.nan, None)])
def test_a_logprob_that_is_not_finite_is_still_json(engine, value, written):
    exchange = open_exchange(COMPLETIONS, {"prompt": "a", "logprobs": 1}, engine)
    scores = [TokenLogprobs(1, value, {2: value})] * 600
    answer = Output(exchange.requests[0].request_id, 0, 1, logprobs=scores, finish_reason="stop")
    response = exchange.response([answer])
    assert parse_json(to_json_in_parts(response).encode()) == response
    assert response["choices"][0]["logprobs"]["token_logprobs"] == [written] * 600
    assert parse_json(result_line([answer]))["logprobs"][0] == {
        "token_id": 1,
        "logprob": written,
        "top": {"2": written},
    }


@pytest.mark.parametrize(("family", "marker"), [("llama", "<|python_tag|>"), ("qwen3", "</think>")])
def test_a_special_marker_is_kept_only_for_a_parser(engine, monkeypatch, tmp_path, family, marker):
    tokenizer = Tokenizer(write_family(tmp_path, family, "special"))
    monkeypatch.setattr(engine, "tokenizer", tokenizer)
    (token,) = tokenizer.encode(marker, False)
    assert tokenizer.decode([token], skip_special_tokens=True) == ""

    def text(request):
        pieces = queue.SimpleQueue()
        engine.submit(
            [replace(request, params=replace(request.params, logit_bias={token: 1e6}, max_tokens=1))], pieces.put
        )
        return pieces.get().text

    body = {"prompt": "a", "messages": HELLO, "tools": [function("f")]}
    assert [text(*open_exchange(url, body, engine).requests) for url in (COMPLETIONS, CHAT)] == ["", marker]
    assert text(*open_exchange(CHAT, {"messages": HELLO}, engine).requests) == ("" if family == "llama" else marker)
    assert text(*Prompter(engine, {}, False).job(Line(messages=HELLO, tools=body["tools"]), 0).requests) == marker
    message = protocol.message_class("ChatRequest")(messages=HELLO, tools_json=json.dumps(body["tools"]))
    assert text(chat_request(message, engine)[0]) == marker
