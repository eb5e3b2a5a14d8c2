"""`launch bench serve` against a mock. Times are on a virtual clock, so they are exact."""

import asyncio
import itertools
import json
import statistics
import tempfile
import threading
from pathlib import Path
from xml.etree import ElementTree

import aiohttp
import pytest
from aiohttp import web
from scipy import stats
from transformers import AutoTokenizer

from enfilade.launch import cli
from enfilade.launch.access import Access
from enfilade.launch.tools.bench.serve.endpoint import Endpoint
from enfilade.launch.tools.bench.serve.load import Load, arrivals, measure
from enfilade.launch.tools.bench.serve.plot import COLOURS, draw
from enfilade.launch.tools.bench.serve.prompts import random_bodies, read_bodies
from tests.checkpoints import SMOL
from tests.launch.mock_openai import KEY, Mock, VirtualLoop
from tests.launch.parsing import commands


@pytest.fixture
def offer(monkeypatch):
    """Offers a load to a mock, in virtual time."""

    async def run(path, mock, prompts, load, tokens, chat):
        runner = web.AppRunner(mock.app, handler_cancellation=True)
        await runner.setup()
        await web.UnixSite(runner, path).start()
        async with Endpoint("http://localhost/v1", chat, {}, 100, None, None) as endpoint:
            requests = [endpoint.encode({"prompt": prompt, "max_tokens": tokens}) for prompt in prompts]
            result = await measure(endpoint, requests, load, 0)
        await runner.cleanup()
        return result

    def start(mock, prompts, load, tokens=9, chat=False):
        with tempfile.TemporaryDirectory() as folder, asyncio.Runner(loop_factory=VirtualLoop) as runner:
            path = f"{folder}/socket"
            monkeypatch.setattr(aiohttp, "TCPConnector", lambda ssl, **rest: aiohttp.UnixConnector(path, **rest))
            return runner.run(run(path, mock, prompts, load, tokens, chat))

    return start


@pytest.mark.parametrize("chat", [False, True])
def test_a_closed_loop_with_several_tokens_in_an_event(offer, chat):
    result = offer(Mock(first=0.5, gap=0.1, burst=3), ["a b"] * 12, Load(None, 4), chat=chat)
    medians = [result[f"{name}_ms"]["p50"] for name in ("first_token", "per_token", "between_events", "whole")]
    assert medians == pytest.approx([500, 200 / 8, 100, 700])
    rates = [result[name] for name in ("seconds", "requests_per_s", "output_tokens_per_s")]
    assert rates == pytest.approx([2.1, 12 / 2.1, 108 / 2.1])
    counts = "completed", "failed", "peak_concurrency", "prompt_tokens", "cached_tokens", "output_tokens"
    assert [result[name] for name in counts] == [12, 0, 4, 24, 12, 108]


@pytest.mark.parametrize("concurrency", [None, 2])
def test_an_open_loop_measures_the_queue_wherever_it_forms(offer, concurrency):
    mock, due = Mock(first=1, slots=1), arrivals(50, 120, 0)
    result = offer(mock, ["a"] * 120, Load(50, concurrency), tokens=1)
    ends = itertools.accumulate(due, lambda free, arrival: max(free, arrival) + 1, initial=0)
    waits = [1e3 * (end - arrival) for arrival, end in zip(due, list(ends)[1:], strict=True)]
    waits = waits if concurrency else [wait for wait in waits if wait < 100e3]  # The others time out.
    cuts = statistics.quantiles(waits, n=100, method="inclusive")
    expected = {f"p{rank}": cuts[rank - 1] for rank in (50, 90, 95, 99)}
    assert result["first_token_ms"] == pytest.approx(expected | {"mean": statistics.mean(waits), "max": max(waits)})
    assert (result["failed"], result["per_token_ms"]) == (120 - len(waits), None)
    if not concurrency:
        assert mock.times == pytest.approx(due) and result["peak_concurrency"] > 100


def test_arrivals_are_poisson():
    gaps = [b - a for a, b in itertools.pairwise(arrivals(20, 5000, 1))]
    assert stats.kstest(gaps, "expon", args=(0, 1 / 20)).pvalue > 0.05


def test_failures_are_counted_by_kind_and_flatter_nothing(offer):
    faults = ["429", "429", "307", "whole", "reset", "ends", "hangs", "error", "garbage", "abort"]
    mock = Mock(first=0.5, gap=0.1, burst=3)
    result = offer(mock, [*faults, "fine", "bare", "silent"], Load(None, None))
    kinds = {"HTTP 429": 2, "cut short": 2}
    kinds |= dict.fromkeys(
        ["HTTP 307", "not a stream", "timeout", "error event", "bad event", "finish_reason abort"], 1
    )
    assert {each["kind"]: each["count"] for each in result["failures"]} == kinds and len(mock.bodies) == 13
    assert {"full", "a rank died"} < {each["example"] for each in result["failures"]}
    assert [result[name] for name in ("completed", "failed", "without_usage", "without_text")] == [3, 10, 1, 1]
    assert (result["output_tokens_per_s"], result["whole_ms"]["max"]) == pytest.approx(((9 + 3 + 9) / 100, 700))


def test_a_random_word_is_a_token():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    assert len(tokenizer.encode(next(random_bodies(0, 2000, 1, 0, 0))["prompt"])) == 2000
    bodies = list(itertools.islice(random_bodies(0, 10, 20, 5, 0.5), 300))
    words = [body["prompt"].split() for body in bodies]
    assert {len(each) for each in words} == set(range(10, 21)) and len({tuple(each[:5]) for each in words}) == 1
    assert {body["max_tokens"] for body in bodies} == set(range(10, 31))


def test_a_file_as_people_save_it(tmp_path):
    lines = [{"prompt": "é", "max_tokens": 3}, {"custom_id": "a", "body": {"messages": [], "max_tokens": None}}]
    text = "\ufeff" + "\r\n \r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "in").write_bytes(text.encode())
    wanted = [{"prompt": "é", "max_tokens": 3}, {"messages": [], "max_tokens": 7}]
    assert read_bodies(tmp_path / "in", 9, 7, chat=True) == wanted


@pytest.fixture
def serving(tmp_path, monkeypatch):
    """Serves a mock on loopback, in real time, and returns its port."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_commands", commands)
    loop, runners = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    async def start(mock, tls):
        runners.append(runner := web.AppRunner(mock.app))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        return runner.addresses[0][1]

    yield lambda mock, tls=None: asyncio.run_coroutine_threadsafe(start(mock, tls), loop).result()
    for runner in runners:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_a_sweep_writes_its_table_json_and_plot(launch, serving, monkeypatch):
    monkeypatch.setenv("ENFILADE_API_KEY", KEY)
    port = serving(mock := Mock(key=KEY))
    flags = f"bench serve --port {port} --random-input-len 30 --output-len 4 --num-prompts 5 --seed 3".split()
    code, out, _ = launch(*flags, "--max-concurrency", "1,4", "--json", "a.json", "--extra-body", '{"top_k": 2}')
    report = json.loads(Path("a.json").read_text())
    assert (code, report["format"], report["version"]) == (0, "enfilade-bench-serve", 1) and KEY not in str(report)
    assert [(each["max_concurrency"], each["output_tokens"]) for each in report["results"]] == [(1, 20), (4, 20)]
    assert "prompts of 30 tokens and answers of 4" in out and "\n4 at once " in out
    assert len({body["prompt"] for body in mock.bodies}) == len(mock.bodies) == 11
    assert mock.bodies[0].items() >= {"model": "mock <&>", "ignore_eos": True, "top_k": 2}.items()

    assert launch(*flags, "--request-rate", "500,inf", "--plot", "b.svg", "--compare", "a.json", "--label", "B")[0] == 0
    assert mock.bodies[11]["prompt"] == mock.bodies[0]["prompt"]
    texts = set(ElementTree.parse("b.svg").getroot().itertext())
    assert texts > {"B", f"mock <&> at http://127.0.0.1:{port}/v1", "500/s", "all at once", "4 at once"}


def test_points_lie_where_the_axes_say():
    result = {"request_rate": 2, "max_concurrency": None, "failed": 3, "output_tokens_per_s": 300, "per_token_ms": None}
    picture = draw([{"label": "a", "results": [result | {"first_token_ms": {"p50": 20, "p99": 50}}]}])
    panel = ElementTree.fromstring(picture).find("{*}g")
    at = {text.text: (float(text.get("x")), float(text.get("y")) - 4) for text in panel.findall(".//{*}text")}
    dots = {dot.get("fill"): (float(dot.get("cx")), float(dot.get("cy"))) for dot in panel.findall("{*}circle")}
    assert dots == {COLOURS[0]: (at["300"][0], at["20"][1]), "white": (at["300"][0], at["50"][1])}
    assert "2/s (3 failed)" in at


def test_failures_set_the_exit_code_and_no_key_is_shown(launch, serving):
    flags = "bench", "serve", "--base-url", f"http://127.0.0.1:{serving(Mock(key=KEY))}/v1/", "--num-prompts", 4
    for more in [], ["--model", "m"]:
        code, out, err = launch(*flags, "--api-key", "wr0ng", *more)
        assert (code, out) == (1, "") and "HTTP 401" in err and "wr0ng" not in err
    Path("in.jsonl").write_text('{"prompt": "fine"}\n{"prompt": "429"}')
    code, out, _ = launch(*flags, "--api-key", KEY, "--dataset-path", "in.jsonl", "--backend", "openai-chat")
    assert code == 1 and "2 failed: HTTP 429 (full)" in out and "so they repeat" in out


def test_tls_with_a_client_certificate(launch, serving, pki):
    access = Access(certfile=pki / "server.pem", keyfile=pki / "server.key", ca_certs=pki / "ca.pem")
    url = f"https://127.0.0.1:{serving(Mock(), access.ssl_context())}"
    flags = "bench", "serve", "--base-url", url, "--num-prompts", 1, "--output-len", 2
    assert "certificate verify failed" in launch(*flags)[2]
    own = "--ssl-certfile", pki / "client.pem", "--ssl-keyfile", pki / "client.key"
    assert launch(*flags, "--ssl-ca-certs", pki / "ca.pem", *own)[0] == 0


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--request-rate 1,0", "--request-rate must be"),
        ("--request-rate nan", "--request-rate must be"),
        ("--max-concurrency 1,,2", "--max-concurrency must be"),
        ("--num-prompts 1000000", "words in all"),
        ("--extra-body []", "a JSON object"),
        ("--dataset-name sharegpt", "--dataset-name can be random"),
        ("--dataset-path in.jsonl", 'in.jsonl, line 3: "messages" need --backend openai-chat'),
        ("--dataset-path in.jsonl --backend openai-chat --json ./in.jsonl", "would be overwritten"),
        ("--plot a.svg --compare in.jsonl", "is not a report"),
        ("--json absent/a.json", "cannot write"),
        (f"--base-url URL?key={KEY}", "no login or query"),
    ],
)
def test_a_mistake_is_refused_before_any_request(launch, serving, line, cause):
    url = f"http://127.0.0.1:{serving(mock := Mock())}"
    Path("in.jsonl").write_text('{"prompt": "a"}\n\n{"messages": []}')
    code, out, err = launch("bench", "serve", "--base-url", url, *line.replace("URL", url).split())
    assert (code, out, mock.bodies) == (2, "", []) and cause in err and KEY not in err
