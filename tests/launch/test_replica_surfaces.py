"""What users see of several replicas: pins, health, status, loads, metrics, the log, batch files and the hit rate."""

import json
import os
import queue
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from itertools import cycle

import psutil
import pytest
from smg_grpc_proto import vllm_engine_pb2 as pb

from enfilade import Request, SamplingParams
from enfilade.launch.console import log_to_stderr
from enfilade.launch.server.metrics.stats_log import StatsLog
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.replicas.start import start_engines
from tests import oracle
from tests.launch import clients
from tests.launch.scraping import families
from tests.launch.web import COMPLETIONS, ask, attached
from tests.runtime.conversations import Conversations
from tests.waiting import eventually

PIN = "X-data-parallel-rank"
PAGES = 512
SIZES = {"device": "cpu", "max_model_len": 1280, "show_progress": False}


def by_replica(server, name):
    samples = [sample for family in families(server.address) for sample in family.samples if sample.name == name]
    return {int(sample.labels["engine"]): sample.value for sample in samples}


def test_a_replica_that_is_down_shows_everywhere_and_leaves_the_server_healthy(launch, engine, monkeypatch):
    (serving,) = engine.replica_status()
    down = serving._replace(number=1, pid=0, state="failed", trouble="its node is gone", engine_restarts=6)
    monkeypatch.setattr(engine, "replica_status", lambda: [serving, down])
    options = replace(engine.config.options, data_parallel_size=2)
    monkeypatch.setattr(engine, "config", replace(engine.config, options=options))
    monkeypatch.setattr(engine, "watchers", [])
    with attached(engine) as server:
        assert [ask(server.address, "/health", headers=pin)[0] for pin in ({}, {PIN: "0"}, {PIN: "1"})] == [
            200,
            200,
            503,
        ]
        for bad in "2", "-1", "first":
            status, body = ask(server.address, COMPLETIONS, {"prompt": "a"}, {PIN: bad})
            assert status == 400 and f"{PIN} must be an integer from 0 to 1" in body["error"]["message"]
        assert by_replica(server, "enfilade:replica_healthy") == {0: 1, 1: 0}
        assert by_replica(server, "enfilade:engine_restarts_total") == {0: 0, 1: 6}
        assert by_replica(server, "enfilade:healthy") == {0: 1}
        status = json.loads(launch("status", "--url", server.url, "--json")[1])
        assert [(each["pid"], each["state"]) for each in status["replicas"]] == [
            (serving.pid, "serving"),
            (0, "failed"),
        ]
        assert [rank["replica"] for rank in status["ranks"]] == [0, 1]
        assert status["load"]["max_running"] == 2 * engine.capacity.max_num_seqs
        text = launch("status", "--url", server.url)[1]
        assert "restarts: 6" in text and "Replica 1: its node is gone" in text


@pytest.fixture(scope="module")
def four(roomy_qwen3):
    options = EngineOptions(roomy_qwen3, data_parallel_size=4, max_num_seqs=32, num_gpu_blocks_override=PAGES, **SIZES)
    with closing(start_engines(options)) as engine:
        yield engine


def hit_rate(engine, pins=None):
    """Of 400 conversations, with 24 requests open at a time."""
    engine.reset_prefix_cache()
    workload, pieces = Conversations(seed=0, count=400, open_at_once=192), queue.SimpleQueue()
    params = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, detokenize=False)
    running, tokens = {}, Counter()
    while True:
        while len(running) < 24 and (prompt := workload.next_prompt()):
            request = Request(prompt, params, data_parallel_rank=next(pins) if pins else None)
            running[request.request_id] = prompt, []
            engine.submit([request], pieces.put)
        if not running:
            return tokens["cached"] / tokens["prompt"]
        piece = pieces.get(timeout=120)
        assert not piece.error
        running[piece.request_id][1].extend(piece.token_ids)
        if piece.finish_reason:
            tokens.update(cached=piece.cached_tokens, prompt=piece.prompt_tokens)
            workload.answered(*running.pop(piece.request_id))


@pytest.mark.full
def test_four_replicas_hit_within_5_percent_of_one_engine_with_all_their_cache(four, roomy_qwen3):
    with closing(clients.make_engine(roomy_qwen3, num_gpu_blocks_override=4 * PAGES, **SIZES)) as single:
        one = hit_rate(single)
    routed, round_robin = hit_rate(four), hit_rate(four, cycle(range(4)))
    print(f"one engine {one:.1%}, routed {routed:.1%}, round-robin {round_robin:.1%}")
    assert round_robin < 0.95 * one <= routed


@pytest.mark.full
def test_one_hot_prefix_spreads_over_all_replicas(four):
    prefix = oracle.random_ids(0, 512)
    with attached(four) as server, ThreadPoolExecutor(32) as pool:
        bodies = [{"prompt": prefix + oracle.random_ids(seed, 40), "max_tokens": 16} for seed in range(1, 129)]
        assert {status for status, _ in pool.map(lambda body: ask(server.address, COMPLETIONS, body), bodies)} == {200}
        counts = by_replica(server, "vllm:e2e_request_latency_seconds_count")
    print(counts)
    assert sum(counts.values()) == 128 and min(counts.values()) >= 16


@pytest.mark.full
def test_pinned_requests_are_counted_for_their_replica_and_a_killed_engine_shows(launch, capfd, four, roomy_qwen3):
    prompt = oracle.random_ids(1, 20)
    wanted = oracle.greedy(roomy_qwen3, prompt, 5, eos_token_id=None)
    sampling = {"temperature": 0, "max_tokens": 5, "ignore_eos": True}
    with attached(four) as server, clients.attached(four) as grpc, closing(clients.Client(grpc.address)) as client:
        log = StatsLog(four, server.metrics.recorder, now=0)
        before = by_replica(server, "vllm:generation_tokens_total")
        for _ in range(2):
            _, body = ask(
                server.address, COMPLETIONS, {"prompt": prompt, "return_token_ids": True, **sampling}, {PIN: "3"}
            )
            assert body["choices"][0]["token_ids"] == wanted
        request = pb.GenerateRequest(tokenized={"input_ids": prompt}, sampling_params=sampling, data_parallel_rank=1)
        assert [list(response.complete.output_ids) for response in client.stub.Generate(request)] == [wanted]

        after = by_replica(server, "vllm:generation_tokens_total")
        assert [after[replica] - before[replica] for replica in range(4)] == [0, 5, 0, 10]
        assert by_replica(server, "vllm:prompt_tokens_total") == {0: 0, 1: 20, 2: 0, 3: 40}
        steps = by_replica(server, "vllm:iteration_tokens_total_count")
        assert [replica for replica in steps if steps[replica]] == [1, 3]
        log_to_stderr()
        capfd.readouterr()
        log.tick(10)
        assert [line[20:38] for line in capfd.readouterr().err.splitlines()] == [
            "Replica 1: Prefill",
            "Replica 3: Prefill",
        ]
        assert client.stub.GetServerInfo(pb.GetServerInfoRequest()).data_parallel_size == 4
        assert [load.dp_rank for load in client.stub.GetLoads(pb.GetLoadsRequest()).loads] == [0, 1, 2, 3]
        assert [load.dp_rank for load in client.stub.GetLoads(pb.GetLoadsRequest(dp_rank=0)).loads] == [0]

        def replicas():
            return json.loads(launch("status", "--address", grpc.address, "--json")[1])["replicas"]

        pids = [replica["pid"] for replica in replicas()]
        assert len(set(pids)) == 4 and set(pids) <= {child.pid for child in psutil.Process().children()}
        os.kill(pids[2], signal.SIGKILL)
        eventually(lambda: ask(server.address, "/health", headers={PIN: "2"})[0] == 503)
        assert ask(server.address, "/health")[0] == 200
        assert ask(server.address, COMPLETIONS, {"prompt": prompt}, {PIN: "2"})[0] == 200
        eventually(lambda: replicas()[2]["state"] == "serving")
        assert [replica["engine_restarts"] for replica in replicas()] == [0, 0, 1, 0]


@pytest.mark.full
def test_a_batch_goes_on_with_another_number_of_replicas(launch, tiny_qwen3, tmp_path, monkeypatch):
    from enfilade.launch.batch.output import OutputFile

    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    prompts = [oracle.random_ids(seed, 10) for seed in range(24)]
    source.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    command = "generate", tiny_qwen3, "--device", "cpu", "--input", source, "--output", target
    command += "--temperature", 0, "--max-tokens", 6, "--ignore-eos", "--max-num-seqs", 2
    write, room = OutputFile.write, iter(range(8, -100, -1))

    def write_until_full(self, result):
        if next(room) <= 0:
            raise OSError(28, "No space left on device")
        write(self, result)

    with monkeypatch.context() as patch:
        patch.setattr(OutputFile, "write", write_until_full)
        assert launch(*command)[0] != 0
    code, _, err = launch(*command, "--dp", 2)
    assert code == 0 and "which has 8 of 24 results" in err, err
    found = [json.loads(line)["token_ids"] for line in target.read_text().splitlines()]
    assert found == [oracle.greedy(tiny_qwen3, prompt, 6, eos_token_id=None) for prompt in prompts]
