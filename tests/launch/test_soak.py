"""A real `launch serve` under 2,000 mixed requests, with cancels, bad requests and two kills."""

import os
import random
import re
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from enfilade import Client, InvalidRequest
from tests.launch.children import Child
from tests.launch.scraping import scrape
from tests.waiting import eventually

REQUESTS, BATCH, KILLS = 2000, 200, {2: 1, 5: 0}
"""A kill is a batch's number and a rank."""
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


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_every_request_ends_once_gauges_return_to_zero_and_memory_is_flat(tiny_qwen3, tmp_path):
    flags = "--pp", 2, "--device", "cpu", "--max-num-seqs", 12, "--num-gpu-blocks-override", 48
    ports = "--grpc-port", 0, "--metrics-port", 0
    with closing(Child(tmp_path, "serve", tiny_qwen3, *flags, *ports, "-sc", '{"method": "ngram"}')) as server:
        address = server.until(lambda: re.search(r"Serving .* on (\S+)", server.log))[1]
        metrics = re.search(r"(?i)metrics.*?(127\.0\.0\.1:\d+)", server.log)[1]
        outcomes, memory = [], []
        with Client(address) as client, ThreadPoolExecutor(24) as pool:
            for batch, start in enumerate(range(0, REQUESTS, BATCH)):
                running = pool.map(lambda number: attempt(client, number), range(start, start + BATCH))
                if batch in KILLS:
                    outcomes += [next(running) for _ in range(20)]
                    os.kill(client.status()["ranks"][KILLS[batch]]["pid"], signal.SIGKILL)
                outcomes += running
                pids = server.process.pid, *(rank["pid"] for rank in client.status()["ranks"])
                memory.append([psutil.Process(pid).memory_info().rss / 2**20 for pid in pids])
        eventually(lambda: not any(scrape(metrics)[name] for name in GAUGES))
        found = scrape(metrics)
        server.stop(signal.SIGTERM)

    kinds, answers = Counter(outcome[0] for outcome in outcomes), {}
    assert kinds.total() == REQUESTS and min(kinds.values()) > 100
    for _, _, key, ids in outcomes:
        assert answers.setdefault(key, ids) == ids
    ended = {reason: found[f"vllm:request_success_total/{reason}"] for reason in ("stop", "length", "abort", "error")}
    assert sum(ended.values()) == sum(outcome[1] for outcome in outcomes)
    assert ended["error"] == 0 < ended["abort"] <= kinds["cancelled"]
    assert (found["enfilade:restarts_total"], found["enfilade:healthy"], found["enfilade:unread_bytes"]) == (2, 1, 0)
    print(kinds, ended, "MiB of the driver and each rank:", *([round(size) for size in sizes] for sizes in memory))
    assert memory[-1][0] - memory[1][0] < 16
    assert all(last - settled < 16 for settled, last in zip(memory[max(KILLS) + 1], memory[-1], strict=True))
