"""A real `launch serve` with two replicas under mixed requests, with cancels, bad requests and kills."""

import os
import random
import re
import shutil
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import psutil
import pytest

from enfilade import Client, InvalidRequest
from tests.checkpoints import write_tiny
from tests.launch.children import Child, alive
from tests.launch.scraping import scrape
from tests.launch.test_loopback import outside_calls
from tests.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.timeout(3600)]
BATCHES = 10
STEMS = ["The same long beginning, for the prefix cache. " * 2, "abababababab", "x"]
BAD = [{"max_tokens": 0}, {"logprobs": 999}, {"n": 9999}, {"stop": ["s"] * 999}, {"logit_bias": {99999: 1.0}}]
GAUGES = "vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc", "enfilade:open_calls"


def attempt(client, number):
    """What became of one request: its kind, its number of answers, and for a repeatable one its key and ids."""
    rng = random.Random(number)
    kind = rng.choices(("plain", "chat", "sampled", "cancelled", "bad"), (4, 1, 3, 1, 1))[0]
    prompt, length = rng.choice(STEMS) + str(rng.randrange(5)), rng.choice((1, 6, 20))
    if kind == "bad":
        with pytest.raises(InvalidRequest):
            client.generate(prompt, **rng.choice(BAD))
        return kind, 0, None, None
    if kind == "cancelled":
        with closing(client.stream(prompt, ignore_eos=True)) as pieces:
            next(pieces)
        return kind, 1, None, None
    sampling, count = {"temperature": 0, "max_tokens": length}, 1
    if kind == "sampled":
        count = rng.choice((1, 2))
        sampling |= {"temperature": 0.9, "seed": 3, "n": count, "logprobs": 2, "stop": ["q"], "presence_penalty": 0.5}
    messages = [{"role": "user", "content": prompt}]
    pieces = list(client.stream_chat(messages, **sampling) if kind == "chat" else client.stream(prompt, **sampling))
    assert sorted(piece.index for piece in pieces if piece.finish_reason in ("stop", "length")) == list(range(count))
    ids = [token for piece in pieces if piece.index == 0 for token in piece.token_ids]
    return kind, count, (kind, prompt, length), ids


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), num_hidden_layers=2)


@contextmanager
def serving(model, folder, *flags, under=()):
    """The server, a client, and the address of its metrics."""
    sizes = "--dp", 2, "--device", "cpu", "--max-num-seqs", 24, "--num-gpu-blocks-override", 96
    ports = "--grpc-port", 0, "--metrics-port", 0
    arguments = "serve", model, *sizes, *ports, *flags, "-sc", '{"method": "ngram"}'
    with closing(Child(folder, *arguments, under=under)) as server:
        address = server.until(lambda: re.search(r"Serving .* on (\S+)", server.log))[1]
        with Client(address) as client:
            yield server, client, re.search(r"(?i)metrics.*?(127\.0\.0\.1:\d+)", server.log)[1]


def to_engines(number, *replicas):
    return lambda status: [os.kill(status["replicas"][replica]["pid"], number) for replica in replicas]


def kill_rank(rank):
    return lambda status: os.kill(status["ranks"][rank]["pid"], signal.SIGKILL)


def soak(server, client, metrics, requests, faults):
    """`faults` are by the batch that they interrupt. Returns the metrics, once every request has ended just once."""
    outcomes, memory, size = [], [], requests // BATCHES
    with ThreadPoolExecutor(64) as pool:
        for batch in range(BATCHES):
            running = pool.map(partial(attempt, client), range(batch * size, (batch + 1) * size))
            if batch in faults:
                outcomes += [next(running) for _ in range(20)]
                faults[batch](client.status())
            outcomes += running
            eventually(lambda: all(each["state"] == "serving" for each in client.status()["replicas"]), 600)
            status = client.status()
            pids = dict.fromkeys(each["pid"] for each in (*status["replicas"], *status["ranks"]))
            processes = [psutil.Process(pid) for pid in pids]
            memory.append([each.memory_info().rss / 2**20 for each in (processes[0].parent(), *processes)])
    eventually(lambda: not any(scrape(metrics)[name] for name in GAUGES))
    found = scrape(metrics)

    kinds, answers = Counter(outcome[0] for outcome in outcomes), {}
    assert kinds.total() == requests and min(kinds.values()) > requests / 20
    for _, _, key, ids in outcomes:
        assert answers.setdefault(key, ids) == ids
    ended = {reason: found[f"vllm:request_success_total/{reason}"] for reason in ("stop", "length", "abort", "error")}
    assert sum(ended.values()) == sum(outcome[1] for outcome in outcomes)
    assert ended["error"] == 0 < ended["abort"] <= kinds["cancelled"]
    assert (found["enfilade:replica_healthy"], found["enfilade:unread_bytes"]) == (2, 0)
    print(kinds, ended, "MiB of the server, engines and ranks:", *([round(size) for size in each] for each in memory))
    assert memory[-1][0] - memory[1][0] < 16
    assert all(last - settled < 16 for settled, last in zip(memory[max(faults) + 1], memory[-1], strict=True))
    assert "Traceback" not in server.log
    return found


def test_20000_requests_each_end_once_while_engines_die_and_memory_is_flat(model, tmp_path):
    faults = {1: to_engines(signal.SIGKILL, 1), 2: to_engines(signal.SIGSTOP, 0), 4: to_engines(signal.SIGKILL, 0, 1)}
    with serving(model, tmp_path) as (server, client, metrics):
        assert soak(server, client, metrics, 20_000, faults)["enfilade:engine_restarts_total"] == 4
        server.stop(signal.SIGTERM)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_on_ray_nothing_calls_out_while_ranks_and_engines_die_and_nothing_outlives_the_server(model, tmp_path):
    strace = "strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-s", "64"
    faults = {1: kill_rank(1), 3: to_engines(signal.SIGKILL, 1), 5: kill_rank(0)}
    with serving(model, tmp_path, "--pp", 2, under=(*strace, "-o", tmp_path / "trace")) as (server, client, metrics):
        (traced,) = psutil.Process(server.process.pid).children()
        try:
            found = soak(server, client, metrics, 2000, faults)
            assert (found["enfilade:restarts_total"], found["enfilade:engine_restarts_total"]) == (2, 1)
            ranks = [each for each in server.descendants() if alive(each) and "RankActor.serve" in str(each.cmdline())]
            assert {each.pid for each in ranks} == {rank["pid"] for rank in client.status()["ranks"]}
        finally:
            traced.kill()
        server.process.wait(120)  # strace ends with the last process that the server has ever started.
    trace = (tmp_path / "trace").read_text(errors="replace")
    assert re.search(r'^\d+ +connect\(.*"127\.0\.0\.1"', trace, re.MULTILINE), "the trace missed the ranks' traffic"
    assert outside_calls(trace) == []
