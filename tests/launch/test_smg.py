"""The SMG gateway, unchanged, turns the server into an OpenAI endpoint."""

import http.client
import importlib.util
import json
import socket
from contextlib import closing, contextmanager, suppress

import pytest
from transformers import AutoTokenizer

from enfilade.launch.access import Access
from tests import oracle
from tests.checkpoints import SMOL
from tests.launch.children import Child
from tests.launch.clients import NGRAM, attached, serving
from tests.waiting import eventually

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(not importlib.util.find_spec("smg"), reason="needs the gateway: pip install smg"),
]
FLAG = {"type": "boolean"}
CHAT = [{"role": "user", "content": "Repeat this exactly: the quick brown fox jumps over the lazy dog."}]


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        return first.getsockname()[1], second.getsockname()[1]


class Gateway(Child):
    def __init__(self, folder, worker, *flags):
        self.port, metrics_port = free_ports()
        flags += "--host", "127.0.0.1", "--port", self.port, "--worker-urls", f"grpc://{worker}"
        flags += "--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port
        super().__init__(folder, *flags, module="smg.launch_router")

    @contextmanager
    def request(self, path, body=None):
        """Leaving the block hangs up."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
            yield connection

    def call(self, path, body=None):
        with self.request(path, body) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def ready(self):
        with suppress(ConnectionError):
            return self.call("/readiness")[0] == 200


def test_chat_through_the_gateway(tmp_path):
    def chat(**fields):
        body = {"model": "smol", "messages": CHAT, "temperature": 0, "max_tokens": 16} | fields
        return gateway.call("/v1/chat/completions", json.dumps(body))

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    ids = oracle.greedy(SMOL, prompt, 16)
    text = tokenizer.decode(ids, skip_special_tokens=True)

    with (
        serving(SMOL, "smol", speculative_config=NGRAM, max_num_seqs=4, max_model_len=256) as client,
        closing(Gateway(tmp_path, client.address)) as gateway,
    ):
        gateway.until(gateway.ready)
        status, body = chat(logprobs=True, top_logprobs=2)
        assert status == 200, body
        (choice,), usage = json.loads(body)["choices"], json.loads(body)["usage"]
        assert choice["message"]["content"] == text
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt), len(ids))
        table = oracle.logprobs(SMOL, prompt + ids)[len(prompt) - 1 : -1]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        shown = len(ids) - (ids[-1] == tokenizer.eos_token_id)  # The gateway drops the stop token's.
        assert logprobs == pytest.approx(table.amax(-1).tolist()[:shown], abs=1e-3)

        _, body = chat(stream=True, stream_options={"include_usage": True})
        events = [json.loads(line[5:]) for line in body.splitlines() if line.startswith("data: {")]
        deltas = [choice["delta"].get("content") or "" for event in events for choice in event["choices"]]
        assert "".join(deltas) == text and events[-1]["usage"]["completion_tokens"] == len(ids)

        status, body = chat(response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": FLAG}})
        assert status == 200 and json.loads(json.loads(body)["choices"][0]["message"]["content"]) in (True, False)
        client.engine.close()
        assert chat()[0] == 503


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_on_the_gateway_frees_its_request(engine, tmp_path, stream):
    body = {"model": "tiny", "messages": CHAT, "stream": stream, "ignore_eos": True, "max_tokens": 60_000}
    with attached(engine) as server, closing(Gateway(tmp_path, server.address)) as gateway:
        gateway.until(gateway.ready)
        before = engine.stats().generated_tokens
        with gateway.request("/v1/chat/completions", json.dumps(body)):
            eventually(lambda: engine.stats().generated_tokens > before + 10)
            assert engine.stats().running == 1
        eventually(lambda: engine.stats()[:3] == (0, 0, 0) and server.frontend.open_calls == 0)
        assert engine.stats().generated_tokens - before < 60_000


def test_the_gateway_does_not_pass_its_key_on(engine, tmp_path):
    """The manual says so. If this fails, a newer gateway can use a server that has a key."""
    with (
        attached(engine, access=Access(["key"])) as server,
        closing(Gateway(tmp_path, server.address, "--api-key", "key")) as gateway,
    ):
        gateway.until(lambda: "API key is missing" in gateway.log or gateway.ready())
        assert not gateway.ready()
