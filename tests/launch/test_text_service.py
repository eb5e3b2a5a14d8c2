"""`enfilade.v1.Enfilade`, through its Python client."""

import json
import subprocess
import sys
from contextlib import closing
from dataclasses import fields
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from grpc_tools import protoc
from transformers import AutoTokenizer

from enfilade import Client, GenerationError, InvalidRequest, QueueFull, SamplingParams, ToolCall, Unavailable
from enfilade.launch.remote import protocol
from enfilade.launch.server.limits import MAX_MESSAGES, MAX_REQUEST_BYTES
from enfilade.runtime.chat.deepseek import markers
from enfilade.runtime.chat.deepseek.calls import DeepSeekCalls
from enfilade.runtime.chat.parser import Syntax
from enfilade.runtime.chat.turn import Turn
from enfilade.runtime.results import Output
from tests import oracle
from tests.checkpoints import VOCAB_SIZE
from tests.deepseek.tiny import write_deepseek
from tests.launch import clients
from tests.launch.clients import SERVING, attached, make_engine, refusal
from tests.waiting import eventually

FOLDER = Path(protocol.__file__).parent
HELLO = [{"role": "user", "content": "héllo"}]
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def shared_client(shared_engine):
    with attached(shared_engine) as server, Client(server.address) as client:
        yield client


@pytest.fixture
def client(shared_client, engine):
    return shared_client


def test_the_compiled_protocol_is_the_proto_files(tmp_path):
    assert protoc.main(["protoc", f"-I{FOLDER}", f"--descriptor_set_out={tmp_path / 'set'}", "enfilade.proto"]) == 0
    assert list(FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file) == [protocol.FILE]
    set_by_the_server = {"detokenize", "keep_markers", "reply_parser", "starts_in_reasoning", "starts_text"}
    set_by_the_server |= {"reasoning_tags"}
    only_in_python = {"allowed_token_ids", "spaces_between_special_tokens"}
    sampling = {field.name for field in fields(SamplingParams)} - set_by_the_server - only_in_python
    assert set(protocol.Sampling.DESCRIPTOR.fields_by_name) == sampling


def test_generated_stubs_and_the_client_share_a_process_with_no_torch(client, tmp_path):
    outputs = f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"
    assert protoc.main(["protoc", f"-I{FOLDER}", *outputs, "enfilade.proto"]) == 0
    program = f"""
import sys
sys.path.append({str(tmp_path)!r})
import enfilade, enfilade_pb2 as pb, enfilade_pb2_grpc as rpc, grpc
stub = rpc.EnfiladeStub(grpc.insecure_channel({client.address!r}, [("grpc.enable_http_proxy", 0)]))
pieces = stub.Generate(pb.GenerateRequest(prompt="a", sampling=dict(seed=1, max_tokens=5)))
answer = enfilade.Client({client.address!r}).generate("a", seed=1, max_tokens=5)
assert [token for piece in pieces for token in piece.token_ids] == answer.token_ids
assert not sys.modules.keys() & {{"torch", "transformers", "ray", "numpy"}}
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_reflection_and_health_know_the_service(client):
    with closing(clients.Client(client.address)) as raw:
        database = ProtoReflectionDescriptorDatabase(raw.channel)
        assert "enfilade.v1.Enfilade" in database.get_services() and raw.status("enfilade.v1.Enfilade") == SERVING
        service = DescriptorPool(database).FindServiceByName("enfilade.v1.Enfilade")
        assert set(service.methods_by_name) == {"Generate", "Chat", "Status"}


def test_text_and_chat_give_transformers_text(client, roomy_qwen3):
    tokenizer = AutoTokenizer.from_pretrained(roomy_qwen3)
    turns = [{"role": "system", "content": "模型"}, *HELLO, {"role": "assistant", "content": "a"}, *HELLO]
    rendered = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer.encode(rendered)
    ids = oracle.greedy(roomy_qwen3, prompt, 12)
    text, greedy = tokenizer.decode(ids, skip_special_tokens=True), {"temperature": 0, "max_tokens": 12}
    for answer in (client.generate(rendered, **greedy), client.chat(turns, **greedy)):
        assert (answer.text, answer.token_ids, answer.prompt_tokens) == (text, ids, len(prompt))
        assert (answer.finish_reason, answer.message()) == ("length", {"role": "assistant", "content": text})
    *pieces, last = client.stream_chat(turns, **greedy)
    assert pieces and "".join(piece.text for piece in [*pieces, last]) == text
    assert not any(piece.finish_reason for piece in pieces)


def test_choices_stops_and_logprobs(client, engine, roomy_qwen3):
    answer = client.generate("ab", n=2, seed=5, max_tokens=4, logprobs=2, prompt_logprobs=0)
    assert answer.outputs[1].token_ids == client.generate("ab", seed=6, max_tokens=4).token_ids
    table = oracle.logprobs(roomy_qwen3, engine.tokenizer.encode("ab") + answer.token_ids)
    assert answer.prompt_logprobs[0].logprob is None
    for line, entry in zip(table[1:], answer.logprobs, strict=False):
        assert entry.logprob == pytest.approx(line[entry.token_id].item(), abs=1e-3)
        assert list(entry.top) == line.topk(2).indices.tolist()
    (letter,) = engine.tokenizer.encode("a")
    stopped = client.generate("b", logit_bias={letter: 100}, stop="aaa")
    assert (stopped.text, stopped.finish_reason, stopped.stop_reason) == ("", "stop", "aaa")
    assert client.generate("b", logit_bias={0: 100}, stop_token_ids=[0]).stop_reason == 0


def test_reasoning_and_tool_calls_are_parsed_and_carried_on(client, engine, monkeypatch):
    """No random model writes markup, so the engine's answer is scripted, a character at a time."""
    said = f'Hm.</think>Wait.\n\n{markers.CALLS}\n{markers.CALL} name="weather">\n{markers.PARAMETER} name="city" '
    said += f'string="true">Oslo{markers.PARAMETER_END}\n{markers.CALL_END}\n{markers.CALLS_END}'
    seen = []

    def submit(requests, sink):
        for character in said:
            sink(Output("id", 0, 1, token_ids=[1], text=character))
        sink(Output("id", 0, 1, finish_reason="stop"))

    monkeypatch.setattr(engine, "submit", submit)
    turn = Turn([1], Syntax(DeepSeekCalls()), thinking=True, expects_reasoning=False, tokens={})
    monkeypatch.setattr(engine.tokenizer, "open_chat", lambda turns, **options: seen.append((turns, options)) or turn)
    answer = client.chat(HELLO, tools=TOOLS, thinking=True, reasoning_effort="max")
    assert (answer.reasoning, answer.text) == ("Hm.", "Wait.")
    assert answer.tool_calls == [ToolCall("weather", '{"city": "Oslo"}')]
    first, *rest = answer.call_pieces
    assert (first.id, first.name) == (answer.tool_calls[0].id, "weather")
    assert {(each.index, each.id, each.name) for each in rest} == {(0, None, None)} and len(rest) > len("Oslo")
    assert "".join(each.arguments for each in answer.call_pieces) == answer.tool_calls[0].arguments
    assert seen[0][0] == HELLO
    assert [seen[0][1][name] for name in ("tools", "thinking", "reasoning_effort")] == [TOOLS, True, "max"]

    result = {"role": "tool", "tool_call_id": answer.tool_calls[0].id, "content": "Rain"}
    client.chat([*HELLO, answer.message(), result], thinking=True)
    expected = answer.message()
    expected["tool_calls"][0]["function"]["arguments"] = {"city": "Oslo"}
    assert seen[1][0] == [*HELLO, expected, result]
    assert client.generate("a").text == said


@pytest.mark.full
def test_deepseek_is_prompted_in_its_format_and_its_reasoning_is_kept_apart(tmp_path):
    folder = write_deepseek(tmp_path, tokenizer=True)
    with closing(make_engine(folder, max_num_seqs=2)) as engine, attached(engine) as server:
        with Client(server.address) as client:
            answer = client.chat(HELLO, thinking=True, seed=1, max_tokens=8, ignore_eos=True, prompt_logprobs=0)
        prompt = [entry.token_id for entry in answer.prompt_logprobs]
        assert prompt == engine.tokenizer.encode_chat(HELLO, thinking=True)
        assert (answer.reasoning, answer.text) == (engine.tokenizer.decode(answer.token_ids, True), "")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"n": 257}, "n must be .* 256, not 257"),
        ({"n": 33}, "never holds more than 32"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"stop": "a" * 1025}, "1 to 1024 characters"),
        ({"stop_token_ids": [1] * 1025}, "at most 1024"),
        ({"logprobs": 21}, "max_logprobs is 20"),
        ({"prompt_logprobs": -1}, "max_logprobs is 20"),
        ({"n": 32, "logprobs": 20}, "more than 33554432 logprobs"),
        ({"request_id": "a" * 1025}, "request_id"),
        ({"messages": [{"role": "user", "content": "a" * 2**21}]}, "no more than 2097152"),
        ({"messages": HELLO * (MAX_MESSAGES + 1)}, f"{MAX_MESSAGES} messages"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"content": "a"}]}, "needs a role"),
        ({"messages": [{"role": "user", "contents": "a"}]}, "did you mean content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text parts"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "cannot be sent"),
        ({"tools": [{"type": "function"}]}, "function must be an object"),
        ({"temprature": 1}, "did you mean temperature"),
        ({"top_k": "many"}, "top_k must be"),
    ],
)
def test_a_limit_that_is_passed_or_a_mistake_is_named(client, options, named):
    with pytest.raises(InvalidRequest, match=named):
        client.chat(**{"messages": HELLO} | options)


def test_what_only_another_client_can_send_is_refused(client):
    newer = protocol.ChatRequest(messages=HELLO).SerializeToString() + b"\xf8\x06\x01"
    deep = protocol.ChatRequest(messages=HELLO, tools_json="[" * 10**5).SerializeToString()
    odd = protocol.ChatRequest(messages=HELLO, tools_json=json.dumps({"a": 1})).SerializeToString()
    with closing(clients.Client(client.address)) as raw:
        chat = raw.channel.unary_stream("/enfilade.v1.Enfilade/Chat")
        for message, named in ((newer, "does not know"), (deep, "not JSON"), (odd, "tools")):
            code, details = refusal(lambda message=message: list(chat(message)))
            assert code == StatusCode.INVALID_ARGUMENT and named in details


def test_too_large_a_message_a_full_queue_a_failure_and_a_deadline(client, engine):
    with pytest.raises(QueueFull, match=str(MAX_REQUEST_BYTES)):
        client.generate("a" * MAX_REQUEST_BYTES)
    with closing(client.stream("a", n=32, ignore_eos=True)) as pieces:
        next(pieces)
        with pytest.raises(QueueFull, match="4 requests may run, and 28 wait"):
            client.generate("a")
    eventually(lambda: engine.stats()[:3] == (0, 0, 0))
    with pytest.raises(GenerationError, match="no token is allowed"):
        client.generate("a", min_tokens=1, stop_token_ids=range(VOCAB_SIZE))
    with pytest.raises(Unavailable, match="did not answer in time"):
        client.generate("a", ignore_eos=True, timeout=0.1)
