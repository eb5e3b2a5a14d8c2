"""Everything at once: DeepSeek-V4 with DSpark at PP 2 x TP 2 x EP 2, as a cluster's job, through a killed rank."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import pytest

from enfilade import LLM, SamplingParams
from tests.cluster.hosts import LAUNCH, Machine, network
from tests.deepseek.tiny import write_deepseek
from tests.waiting import eventually

SIZES = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 100, "num_gpu_blocks_override": 64}
SIZES |= {"prefix_checkpoint_bytes": 2**26}
LAYOUT = {
    "pp": 2,
    "tp": 2,
    "ep": 2,
    "speculative_config": json.dumps({"method": "dspark", "num_speculative_tokens": 5}),
}
# Each stage has a tap and a layer with compressed entries, and both kinds of routing are there.
LAYERS = {"num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 3}
MODEL = LAYERS | {"dspark_target_layer_ids": [1, 2, 3], "n_routed_experts": 8, "index_topk": 16}
REAL_HEADS = {"head_dim": 512, "num_attention_heads": 16, "sliding_window": 128, "hidden_size": 256}
# Two answers cross position 128. At a high temperature, even a random drafter is often right.
REQUESTS = [
    {"prompt": prompt, "temperature": temperature, "seed": 7, "max_tokens": 64, "ignore_eos": True}
    for prompt, temperature in [("A row of rooms. " * 7, 0), ("Doors that line up. " * 5, 0.8), ("Hello", 6)]
]
KEY = {"ENFILADE_API_KEY": "secret"}
VICTIM = 3


def as_flags(options):
    flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]


def one_ranks_ids(folder, options):
    """Each request alone, with no drafter."""
    with LLM(folder, ray_address="local", enforce_eager=True, show_progress=False, **SIZES, **options) as llm:
        results = []
        for request in map(dict, REQUESTS):
            results += llm.generate(request.pop("prompt"), SamplingParams(**request))
    return [result.token_ids for result in results]


@contextmanager
def cluster(desk, *file):
    try:
        desk.launch("cluster", "up", *file)
        yield
    finally:
        desk.launch("cluster", "down")


def serve_through_a_kill(desk, head, folder, options):
    """Submit a server from `desk`, and stream to it. Returns the client's report, and then the cluster's status."""
    flags = as_flags(SIZES | LAYOUT | options | {"host": head.address, "grpc_port": 0, "share_gpus": True})
    command = *LAUNCH, "submit", "--cwd", folder, "--", "serve", folder, *flags
    with (log := desk.home / "job.log").open("w") as output:
        job = desk.start(*command, env=KEY, stdout=output, stderr=subprocess.STDOUT)

    def address():
        assert job.poll() is None
        return re.search(r"Serving .* on (\S+:\d+)", log.read_text())

    try:
        client = "tests.cluster.killing_client", eventually(address, 600)[1], VICTIM, json.dumps(REQUESTS)
        seen = json.loads(desk.run(sys.executable, "-m", *client, env=KEY, timeout=800).stdout)
        return seen, json.loads(desk.launch("cluster", "status", "--json").stdout)
    finally:
        job.kill()  # The job itself goes on, until the cluster ends.
        job.wait()
        print(log.read_text())


def assert_nothing_was_lost(seen, wanted):
    answers, during, after = seen["answers"], seen["during"], seen["after"]
    assert [[token for piece in pieces for token in piece["token_ids"]] for pieces in answers] == wanted
    for pieces in answers:
        assert [piece["finish_reason"] for piece in pieces if piece["finish_reason"]] == ["length"]

    assert f"rank {VICTIM} died" in during["trouble"]
    assert during["load"]["running"] + during["load"]["waiting"] == len(REQUESTS)
    replaced = [
        old["rank"]
        for old, new in zip(seen["before"]["ranks"], after["ranks"], strict=True)
        if old["pid"] != new["pid"]
    ]
    assert (after["state"], after["restarts"], replaced) == ("serving", 1, [VICTIM])

    assert after["acceptance"]["drafter"] == "dspark"
    for count in ("draft_tokens", "accepted_tokens"):
        assert after["acceptance"][count] > during["acceptance"][count]
    assert all(any(piece["draft_tokens"] for piece in pieces[-5:]) for pieces in answers)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_on_two_nodes(tmp_path):
    """The shared expert is cut between its blocks of 128."""
    folder = write_deepseek(tmp_path, "dspark", packed=True, tokenizer=True, moe_intermediate_size=256, **MODEL)
    options = {"device": "cpu", "dtype": "float32", "kv_cache_dtype": "unquantized"}
    wanted = one_ranks_ids(folder, options)
    with network(3) as hosts:
        head, worker, desk = hosts
        with cluster(desk, hosts.cluster_file(slots=[2, 2])):
            seen, status = serve_through_a_kill(desk, head, folder, options)
        eventually(lambda: not hosts.processes())
    assert_nothing_was_lost(seen, wanted)
    assert [rank["node"] for rank in seen["after"]["ranks"]] == [head.address] * 2 + [worker.address] * 2
    assert [node["used"] for node in status["nodes"]] == [2, 2]
    assert [(job["kind"], job["command"]) for job in status["jobs"]] == [("submitted", f"launch serve {folder} ...")]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.full), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_on_one_node_with_batch_invariance(tmp_path, device):
    """On a GPU, the ranks share it and run Volta's kernels."""
    options, sizes = {"device": device, "batch_invariant": True}, {}
    if device == "cuda":
        options, sizes = options | {"kernels": "sm70", "dtype": "float16"}, REAL_HEADS
    folder = write_deepseek(tmp_path / "model", "dspark", packed=True, tokenizer=True, **MODEL, **sizes)
    wanted, here = one_ranks_ids(folder, options), Machine(tmp_path)
    with cluster(here):
        seen, status = serve_through_a_kill(here, here, folder, options)
    assert_nothing_was_lost(seen, wanted)
    assert {rank["device"].partition(":")[0] for rank in seen["after"]["ranks"]} == {device}
    assert status["nodes"][0]["used"] > 0
