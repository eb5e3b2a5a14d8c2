"""`launch chat` and `launch status`."""

import io
import json
import os
import pty
import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress
from dataclasses import replace

import pytest

from enfilade import Client, RankFailure
from enfilade.launch.access import Access
from enfilade.launch.client import connect
from enfilade.launch.console import plain_text
from enfilade.launch.server.grpc.server import GrpcServer
from enfilade.launch.server.http.server import HttpServer
from enfilade.runtime.results import Output
from tests.launch import clients, web
from tests.launch.clients import NGRAM, NOT_SERVING, attached, make_engine
from tests.waiting import eventually


@pytest.fixture
def address(engine):
    with attached(engine) as server:
        yield server.address


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_each_piped_line_is_a_turn_of_one_conversation(launch, address, monkeypatch):
    turns, expected = [{"role": "system", "content": "Be brief"}], ""
    with Client(address) as client:
        for text in ("héllo", "/exit"):
            turns.append({"role": "user", "content": text})
            answer = client.chat(turns, seed=3, max_tokens=12)
            turns.append(answer.message())
            expected += plain_text(answer.text) + "\n"
    pipe(monkeypatch, "héllo\r\n\n/exit".encode())
    flags = "--system", "Be brief", "--seed", 3, "--max-tokens", 12
    assert launch("chat", "--address", address, *flags) == (0, expected, "")
    pipe(monkeypatch, b"\xff\n")
    assert launch("chat", "--address", address) == (2, "", "error: line 1 is not UTF-8\n")


def test_a_servers_text_cannot_steer_the_terminal(launch, address, engine, monkeypatch):
    text = "a\x1b]0;title\x07\r\x9b2J\u202e\n\t👩\u200d🚀\u3000"
    monkeypatch.setattr(engine, "submit", lambda _, sink: sink(Output("id", 0, 1, text=text, finish_reason="stop")))
    pipe(monkeypatch, b"a\n")
    assert launch("chat", "--address", address)[1] == "a\\x1b]0;title\\x07\\r\\x9b2J\\u202e\n\t👩\u200d🚀\u3000\n"


def test_on_a_terminal_a_refused_turn_does_not_end_the_conversation(address, engine, monkeypatch):
    conversations, encode = [], engine.tokenizer.open_chat

    def record(turns, **options):
        conversations.append([turn["content"] for turn in turns if turn["role"] == "user"])
        turn = encode(turns, **options)
        return replace(turn, ids=[]) if turns[-1]["content"] == "bad" else turn

    monkeypatch.setattr(engine.tokenizer, "open_chat", record)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "enfilade.launch", "chat", "--address", address, "--max-tokens", "2"]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process, open(ours, "r+b", 0) as tty:
        os.close(theirs)
        tty.write(b"one\nbad\ntwo\n/clear\nthree\n/exit\n")
        shown = b""
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while data := tty.read(4096):
                shown += data
        assert process.wait(60) == 0 and b"error: the prompt is empty" in shown
    assert conversations == [["one"], ["one", "bad"], ["one", "two"], ["three"]]


def test_status_shows_ranks_load_and_acceptance(launch, address, engine):
    with Client(address) as client:
        client.generate("aaaa", max_tokens=16, logit_bias={engine.tokenizer.encode("a")[0]: 100})
        with closing(client.stream("a", n=5, ignore_eos=True)) as pieces:
            next(pieces)
            status = json.loads(launch("status", "--address", address, "--json")[1])
            code, table, _ = launch("status", "--address", address)
    (rank,) = status["ranks"]
    assert (rank["rank"], rank["stage"], rank["device"], rank["pid"]) == (0, 0, "cpu", os.getpid())
    assert rank["node"] and rank["healthy"] and rank["memory_bytes"] > 0
    assert (status["state"], status["model"], status["restarts"]) == ("serving", "tiny", 0)
    assert status["acceptance"]["accepted_tokens"] == sum(status["acceptance"]["accepted_by_position"]) > 0
    assert code == 0 and table.startswith("tiny: serving\n") and f"  {os.getpid()}  " in table
    assert "4 of 4 running, 1 waiting" in table and "drafts of ngram" in table


def test_status_while_loading_and_with_no_server(launch):
    with GrpcServer() as server:
        assert "loading (the model is loading)" in launch("status", "--address", server.address)[1]
        assert json.loads(launch("status", "--address", server.address, "--json")[1])["ranks"] == []
    code, out, err = launch("status", "--address", server.address)
    assert (code, out) == (1, "") and err.startswith(f"error: cannot connect to {server.address}: check that a server")


def test_while_recovering_health_is_red_and_requests_are_taken(launch, address, engine, monkeypatch):
    monkeypatch.setattr(type(engine), "trouble", RankFailure(1, "died: \x1b[2J"))
    assert launch("status", "--address", address)[1].startswith("tiny: recovering (rank 1 died: \\x1b[2J)\n")
    with closing(clients.Client(address)) as client:
        assert client.status() == NOT_SERVING and client.complete([1], max_tokens=1).output_ids


@pytest.fixture
def closed_port():
    """An address that refuses connections, and that no other program can take."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_over_http_chat_and_status_say_what_they_say_over_grpc(launch, address, engine, monkeypatch):
    def chat(where, *more):
        pipe(monkeypatch, "héllo\nagain\n".encode())
        return launch("chat", "--address", where, "--system", "Be brief", "--seed", 3, "--max-tokens", 12, *more)

    def status(where):
        found = json.loads(launch("status", "--url", where, "--json")[1])
        return found | {"uptime_seconds": 0, "ranks": [rank["pid"] for rank in found["ranks"]]}

    with web.attached(engine) as server:
        code, expected, _ = chat(address)
        assert code == 0 and expected.strip()
        for where in server.address, f"{server.url}/v1":
            assert chat(where)[:2] == (0, expected)
        eventually(lambda: status(server.url) == status(address))
        code, _, err = chat(server.url, "--system", "long " * 2**16)
        assert code == 2 and "error: " in err and "tokens" in err


def test_with_no_address_grpc_is_tried_and_then_http(launch, address, closed_port, monkeypatch):
    with HttpServer() as loading:
        monkeypatch.setattr(connect, "USUAL_HTTP", loading.address)
        monkeypatch.setattr(connect, "USUAL_GRPC", address)
        assert launch("status")[1].startswith("tiny: serving")
        monkeypatch.setattr(connect, "USUAL_GRPC", closed_port)
        assert "loading (the model is loading)" in launch("status")[1]
        pipe(monkeypatch, b"a\n")
        code, _, err = launch("chat")
        assert code == 1 and err.endswith("error: the model is loading\n")
    monkeypatch.setattr(connect, "USUAL_HTTP", closed_port)
    code, _, err = launch("status")
    assert code == 1 and err.startswith(f"error: no server answers HTTP on {closed_port}, and for gRPC, cannot connect")


def test_status_over_http_needs_the_key_and_a_trusted_certificate(launch, pki):
    with HttpServer(access=Access(["key"], certfile=pki / "server.pem", keyfile=pki / "server.key")) as server:
        line = "status", "--address", server.url, "--ssl-ca-certs", pki / "ca.pem"
        assert launch(*line, "--api-key", "key")[0] == 0
        assert "wants an API key" in launch(*line)[2] and "refused the API key" in launch(*line, "--api-key", "no")[2]
        assert "check the certificates" in launch(*line[:3], "--api-key", "key")[2]
    code, _, err = launch("status", "--address", "http://me:s3cr3t@127.0.0.1")
    assert code == 2 and "s3cr3t" not in err


@pytest.mark.full
def test_status_and_a_stream_through_a_real_recovery(roomy_qwen3):
    options = {"pp": 2, "max_num_seqs": 2, "speculative_config": NGRAM}
    with closing(make_engine(roomy_qwen3, **options)) as engine, attached(engine) as server:
        client, sampling = Client(server.address), {"seed": 1, "max_tokens": 300, "ignore_eos": True}
        expected, victim = client.generate("a", **sampling).text, client.status()["ranks"][1]["pid"]
        pieces = client.stream("a", **sampling)
        text = next(pieces).text
        os.kill(victim, signal.SIGKILL)
        status = eventually(lambda: (status := client.status())["state"] == "recovering" and status)
        assert status["trouble"].startswith("rank 1 ") and len(status["ranks"]) == 2
        assert text + "".join(piece.text for piece in pieces) == expected
        status = eventually(lambda: (status := client.status())["state"] == "serving" and status)
        assert status["restarts"] == 1 and status["ranks"][1]["pid"] != victim
        assert all(rank["healthy"] for rank in status["ranks"])
