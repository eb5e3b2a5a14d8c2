"""The HTTP server's life, its guards and its limits, alone and beside gRPC."""

import asyncio
import json
import logging
import re
import signal
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest
from grpc import StatusCode

from enfilade import InvalidRequest, RankFailure, Request, SamplingParams
from enfilade.launch.access import Access, read_origins
from enfilade.launch.server.frontend import Frontend
from enfilade.launch.server.http import connection, wire
from enfilade.launch.server.http.server import HttpServer
from enfilade.launch.server.limits import MAX_REQUEST_BYTES, Limits
from enfilade.launch.tools.bench.frontend.streams import completion, read_all
from enfilade.runtime.driver.streams import Backlog, stream_request
from tests.checkpoints import write_tiny
from tests.launch import clients
from tests.launch.children import Child
from tests.launch.clients import make_engine, refusal
from tests.launch.scraping import scrape, trusting
from tests.launch.web import CHAT, COMPLETIONS, ENDLESS, ask, attached, begin, events, sdk
from tests.waiting import eventually

KEY = "k3y-of-the-test"
SHORT = {"prompt": "a", "max_tokens": 1}
WORDY = {"prompt": [1] * 1500, "echo": True, "logprobs": 20}


def connect(server):
    host, port = server.address.split(":")
    return socket.create_connection((host, port), timeout=60)


def test_it_is_unavailable_while_loading_failing_and_draining(engine, monkeypatch):
    def statuses():
        asked = ("/health",), ("/v1/models",), (COMPLETIONS, SHORT), ("/reset_prefix_cache", b""), ("/version",)
        return [ask(server.address, *request)[0] for request in asked]

    with HttpServer() as server:
        assert statuses() == [503, 503, 503, 503, 200]
        server.attach(engine)
        assert statuses() == [200] * 5
        with monkeypatch.context() as patch:
            patch.setattr(type(engine), "trouble", RankFailure(1, "died"))
            status, body = ask(server.address, "/health")
            assert status == 503 and "rank 1 died" in body["error"]["message"]
        with closing(begin(server.address, COMPLETIONS, ENDLESS | {"stream": True})) as open_stream:
            response = open_stream.getresponse()
            assert not server.frontend.drain(0) and statuses() == [503, 503, 503, 503, 200]
            assert len([response.readline() for _ in range(20)][-2]) > 100
            response.close()
        assert server.frontend.drain(120)


@pytest.mark.parametrize("stream", [False, True])
def test_a_closed_connection_aborts_its_requests_running_or_waiting(engine, stream):
    with attached(engine) as server:
        with closing(begin(server.address, COMPLETIONS, ENDLESS | {"prompt": ["a", "b"], "n": 3, "stream": stream})):
            eventually(lambda: engine.stats()[:2] == (4, 2))
        eventually(lambda: scrape(server.address)["vllm:request_success_total/abort"] == 6)
        assert server.frontend.open_calls == server.frontend.backlog.size == 0


def test_an_engine_that_ends_fails_open_calls_and_a_model_needs_no_tokenizer(tmp_path):
    model = write_tiny(tmp_path, tokenizer=False, max_position_embeddings=2**16)
    with closing(make_engine(model, max_num_seqs=2)) as engine, attached(engine) as server, sdk(server.url) as client:
        assert "no tokenizer" in ask(server.address, COMPLETIONS, SHORT)[1]["error"]["message"]
        with closing(begin(server.address, COMPLETIONS, ENDLESS)) as whole:
            stream = client.post("/completions", body=ENDLESS | {"stream": True}, cast_to=object, stream=True,
                                 stream_cls=openai.Stream[object])  # fmt: skip
            assert next(stream)["choices"][0]["finish_reason"] is None
            eventually(lambda: engine.stats().running == 2)
            engine.close()
            assert whole.getresponse().status == 503
        with pytest.raises(openai.APIError, match="shut down"):
            list(stream)


def test_metrics_and_the_prefix_cache(engine):
    def cached():
        return ask(server.address, COMPLETIONS, SHORT | {"prompt": [7] * 100})[1]["usage"]["prompt_tokens_details"]

    with attached(engine) as server:
        cached()
        assert cached()["cached_tokens"] > 0
        assert ask(server.address, "/reset_prefix_cache", b"") == (200, {"success": True})
        assert cached() == {"cached_tokens": 0}
        assert scrape(server.address)["vllm:time_to_first_token_seconds_count"] == 3


def test_every_route_but_health_needs_the_key(engine, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    routes = [(path, SHORT) for path in (COMPLETIONS, CHAT, "/tokenize", "/detokenize", "/reset_prefix_cache")]
    routes += [(path, None) for path in ("/v1/models", "/v1/models/tiny", "/metrics", "/version", "/health/../metrics")]
    with attached(engine, access=Access([KEY])) as server:
        for route in routes:
            for headers in ({}, {"Authorization": KEY}, {"Authorization": f"Bearer {KEY}x"}):
                assert ask(server.address, *route, headers)[0] == 401
        trusted = {"Authorization": f"Bearer {KEY}"}
        assert ask(server.address, COMPLETIONS, SHORT, trusted)[0] == ask(server.address, "/health")[0] == 200
        monkeypatch.setattr(type(engine), "trouble", RankFailure(1, "raised: /a/private/path"))
        assert ask(server.address, "/health")[1]["error"]["message"] == "rank 1 failed"
        assert "private" in ask(server.address, "/health", None, trusted)[1]["error"]["message"]
    assert KEY not in caplog.text


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(engine, pki, mutual):
    authority = pki / "ca.pem" if mutual else None
    access = Access(certfile=pki / "server.pem", keyfile=pki / "server.key", ca_certs=authority)
    known = trusting(pki)
    known.load_cert_chain(pki / "client.pem", pki / "client.key")
    with attached(engine, access=access) as server:
        with sdk(server.url, verify=known if mutual else trusting(pki)) as client:
            assert client.models.list().data[0].id == "tiny"
        with sdk(server.url, verify=trusting(pki) if mutual else ssl.create_default_context()) as client:  # noqa: SIM117
            with pytest.raises(openai.APIConnectionError):
                client.models.list()


def test_web_pages_cannot_use_a_server_with_no_key(engine):
    def status(headers, **settings):
        return ask(server.address, COMPLETIONS, SHORT, {"Content-Type": "text/plain"} | headers, **settings)[0]

    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with attached(engine, allowed_origins=read_origins(['["https://chat.example/"]'])) as server:
        for origin in ("https://evil.example", "null", "http://localhost.evil.example", "http://192.0.2.1", "http://["):
            assert status({"Origin": origin}) == status({"Origin": origin} | preflight, method="OPTIONS") == 403
        assert ask(server.address, "/v1/models", None, {"Host": "rebound.example:8000"})[0] == 403
        for origin in ("http://localhost:3000", "http://[::1]", "vscode-webview://x", "https://chat.example"):
            assert status({"Origin": origin}) == 200
        for host in ("localhost:8000", "[::1]:8000", "llm", "host.docker.internal", "chat.example"):
            assert status({"Host": host}) == 200
    with attached(engine, access=Access([KEY])) as server:
        page = {"Origin": "https://any.example", "Host": "llm.example"}
        with closing(begin(server.address, CHAT, None, page | preflight, "OPTIONS")) as asking:
            assert asking.getresponse().getheader("Access-Control-Allow-Headers") == "authorization"
        assert (status(page), status(page | {"Authorization": f"Bearer {KEY}"})) == (401, 200)


def test_requests_that_are_too_large_too_slow_or_astray(engine, monkeypatch):
    with attached(engine) as server:
        assert ask(server.address, COMPLETIONS, b"", {"Content-Length": MAX_REQUEST_BYTES + 1})[0] == 413
        assert ask(server.address, COMPLETIONS, iter([b" " * 2**20] * 17))[0] == 413
        assert ask(server.address, COMPLETIONS, b"x", {"Content-Encoding": "gzip"})[0] == 415
        assert ask(server.address, COMPLETIONS)[0] == 405
        status, body = ask(server.address, "/chat/completions", SHORT)
        assert status == 404 and "ends in /v1" in body["error"]["message"]
        with connect(server) as raw:
            raw.sendall(b"GET /health HTTP/1.1\r\nLong: ".ljust(2**16 + 1, b"a"))
            assert b"larger than 64 KiB" in raw.recv(1000)
        for module in (connection, wire):
            monkeypatch.setattr(module, "SILENCE", 0.3)
        assert ask(server.address, COMPLETIONS, b"{", {"Content-Length": 2})[0] == 408
        for sent in (b"", b"GET /health HT"):
            with connect(server) as raw:
                raw.sendall(sent)
                assert raw.recv(1000) == b""


@pytest.fixture
def narrow(monkeypatch):
    """Servers' sockets hold little, so that a reader that stops is soon felt."""

    def listen(*at):
        (listening := socket.create_server(at)).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**15)
        return listening

    monkeypatch.setattr("enfilade.launch.server.http.server._listen", listen)


def test_a_stalled_reader_is_dropped_and_told_so(engine, narrow):
    limited = Frontend(Limits(unread_bytes=2**14, patience=0.2))
    with attached(engine, frontend=limited) as server:
        with closing(begin(server.address, COMPLETIONS, ENDLESS | WORDY | {"stream": True})) as stalled:
            eventually(lambda: limited.backlog.dropped == 1 and engine.stats().running == 0)
            assert limited.backlog.size == 0 and ask(server.address, COMPLETIONS, SHORT)[0] == 200
            assert "read too slowly" in events(stalled.getresponse().read())[-1]["error"]["message"]
        eventually(lambda: limited.open_calls == 0)


def test_responses_that_are_never_read_are_bounded_and_do_not_delay_the_end(engine, narrow):
    limited = Frontend(Limits(stalled_bytes=2**19, patience=0.2))
    with ExitStack() as readers, attached(engine, frontend=limited) as server:
        readers.enter_context(closing(begin(server.address, COMPLETIONS, SHORT | WORDY)))
        eventually(lambda: ask(server.address, "/tokenize", SHORT)[0] == 429)
        assert "do not read" in ask(server.address, COMPLETIONS, SHORT)[1]["error"]["message"]
    assert limited.open_calls == 0


def test_prompts_that_take_long_to_tokenise_hold_up_no_other(engine, monkeypatch):
    entered, release, encode = threading.Event(), threading.Event(), engine.tokenizer.encode

    def held(text, *rest, **options):
        if len(text) > 2**18:
            entered.set()
            assert release.wait(120)
        return encode(text[:9], *rest, **options)

    monkeypatch.setattr(engine.tokenizer, "encode", held)
    huge = SHORT | {"prompt": "a" * 2**19, "messages": [{"role": "user", "content": "a" * 2**19}]}
    with attached(engine) as server, ThreadPoolExecutor(36) as pool:
        waiting = [pool.submit(ask, server.address, url, huge) for url in (COMPLETIONS, CHAT, "/tokenize") * 12]
        try:
            eventually(lambda: entered.is_set() and server.frontend.open_calls == 36)
            assert ask(server.address, COMPLETIONS, SHORT | {"stream": True})[0] == 200
            assert not any(each.done() for each in waiting)
        finally:
            release.set()
        assert {each.result()[0] for each in waiting} == {200}


def test_grammars_that_take_long_to_compile_hold_up_no_free_request(engine, monkeypatch):
    release, prepare, compiling = threading.Event(), engine.guides.prepare, []

    def held(params, seqs):
        if params.structured_outputs:
            compiling.append(params)
            assert release.wait(120)
            raise InvalidRequest("it takes too long")
        return prepare(params, seqs)

    monkeypatch.setattr(engine.guides, "prepare", held)
    count = 32  # asyncio's own pool never has more threads.
    with attached(engine) as server, ThreadPoolExecutor(count) as pool:
        waiting = [pool.submit(ask, server.address, COMPLETIONS, SHORT | {"regex": "a"}) for _ in range(count)]
        try:
            eventually(lambda: len(compiling) == count)
            assert ask(server.address, COMPLETIONS, SHORT)[0] == 200
        finally:
            release.set()
        assert {each.result()[0] for each in waiting} == {400}


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("write_size", [7, 2**16])
def test_an_offer_of_http_2_loses_no_body(engine, chunked, write_size):
    body = b'{"prompt": "abc"}'
    framed = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%s\r\n0\r\n\r\n" if chunked else b"Content-Length: %d\r\n\r\n%s"
    start = (
        b"POST /tokenize HTTP/1.1\r\nUpgrade: h2c\r\nHTTP2-Settings: AAEAAEAA\r\nConnection: Upgrade, HTTP2-Settings"
    )
    data = b"".join(start + end + framed % (len(body), body) for end in (b"\r\n", b", close\r\n"))
    with attached(engine) as server, connect(server) as client:
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for at in range(0, len(data), write_size):
            client.sendall(data[at : at + write_size])
        answers = b"".join(iter(lambda: client.recv(2**16), b""))
    assert answers.count(b"HTTP/1.1 ") == answers.count(b'{"count":3,') == 2


def test_both_protocols_share_the_queue_and_the_counts(engine):
    with clients.attached(engine) as rpc, attached(engine, frontend=rpc.frontend) as server:
        frontend = server.frontend
        with closing(clients.Client(rpc.address)) as client:
            call = client.endless(n=2)
            with closing(begin(server.address, COMPLETIONS, ENDLESS | {"n": 30})):
                eventually(lambda: sum(engine.stats()[:2]) == 32)
                assert frontend.open_calls == 2 and ask(server.address, COMPLETIONS, SHORT)[0] == 429
                assert refusal(lambda: client.complete([1]))[0] == StatusCode.RESOURCE_EXHAUSTED
            call.cancel()
            eventually(lambda: frontend.open_calls == frontend.backlog.size == 0)


def test_a_backlog_keeps_count_on_several_loops(engine):
    backlog = Backlog(2**30)

    async def read(count):
        request = Request([count], SamplingParams(max_tokens=count, n=3, ignore_eos=True))
        return sum([len(piece.token_ids) async for piece in stream_request(engine, request, backlog)])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda count: asyncio.run(read(count)), range(1, 13))) == list(range(3, 37, 3))
    assert backlog.size == 0 and not backlog.streams


def test_no_event_is_lost_when_the_engine_outruns_many_streams(tiny_qwen3):
    worker = "enfilade.launch.tools.bench.frontend.instant:InstantWorker"
    with closing(make_engine(tiny_qwen3, worker_cls=worker, max_num_seqs=64)) as engine, attached(engine) as server:
        readings = read_all(int(server.address.rpartition(":")[2]), [completion("abc", 200)] * 64)
    assert [reading.events for reading in readings] == [200] * 64


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--allowed-origins chat.example", "--allowed-origins must be"),
        ("--tool-call-parser granite", "--tool-call-parser must be"),
        ("--chat-template absent.jinja", "cannot read --chat-template"),
        ("--port TAKEN", "cannot listen on 127.0.0.1 port"),
    ],
)
def test_bad_settings_are_found_before_the_model(launch, flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, err = launch("serve", "./absent", *flags.replace("TAKEN", str(taken.getsockname()[1])).split())
    assert code == 2 and err.count("\n") == 1 and cause in err


@pytest.mark.parametrize(
    ("flags", "ports"), [("", [8000]), ("--grpc-port 0", []), ("--grpc --port 0", []), ("--grpc-port 0 --port 9", [9])]
)
def test_which_flags_open_an_http_port(launch, monkeypatch, flags, ports):
    asked = []
    monkeypatch.setattr(
        "enfilade.launch.server.http.server.HttpServer", lambda *at, **_: asked.append(at) or ExitStack()
    )
    _, _, err = launch("serve", "./absent", *flags.split())
    assert asked == [("127.0.0.1", port) for port in ports] and ("Listening for gRPC" in err) == bool(flags)


def test_the_command_serves_both_and_drains(roomy_qwen3, tmp_path):
    flags = "--port", 0, "--grpc-port", 0, "--max-num-seqs", 4, "--served-model-name", "tiny", "org/alias"
    flags += "--drain-timeout", 2, "--enable-auto-tool-choice", "--chat-template", "{{ messages[0].content }}!"
    with closing(Child(tmp_path, "serve", roomy_qwen3, *flags)) as child:
        address = child.until(lambda: re.search(r"Serving tiny at http://(127\.0\.0\.1:\d+)/v1\n", child.log))[1]
        assert [model["id"] for model in ask(address, "/v1/models")[1]["data"]] == ["tiny", "org/alias"]
        _, answer = ask(address, CHAT, {"model": "org/alias", "messages": [{"role": "user", "content": "ab"}]} | SHORT)
        assert answer["usage"]["prompt_tokens"] == len("ab!")
        with closing(clients.Client(re.search(r"Serving tiny on (\S+)\n", child.log)[1])) as client:
            assert client.complete([1], max_tokens=1).output_ids
        assert scrape(address)["vllm:time_to_first_token_seconds_count"] == 2
        with closing(begin(address, COMPLETIONS, ENDLESS | {"stream": True})) as stream:
            response = stream.getresponse()
            child.stop(signal.SIGTERM)
            assert events(response.read())[-1]["error"]["message"] == "the engine is shut down"


@pytest.mark.full
def test_the_benchmark_counts_every_event(roomy_qwen3, launch, tmp_path):
    flags = "--streams", 8, "--output-len", 50, "--repeats", 2, "--json", tmp_path / "out"
    code, out, err = launch("bench", "frontend", roomy_qwen3, *flags)
    assert code == 0 and "Ratio" in out, err
    report = json.loads((tmp_path / "out").read_text())
    assert len(report["events_per_s"]) == len(report["bare_events_per_s"]) == 2
    code, _, err = launch("bench", "frontend", roomy_qwen3, "--streams", 1, "--output-len", 2**16)
    assert code == 1 and "maximum context length" in err
