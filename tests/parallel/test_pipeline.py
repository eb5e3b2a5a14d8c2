"""Three stages of two shards, on Gloo or on one GPU. Run as a module, this file forks the ranks."""

import json
import multiprocessing.connection
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

from enfilade.parallel.collectives import connect, disconnect
from enfilade.parallel.link_sms import SMS_OF_A_LINK
from enfilade.parallel.pipeline import Pipeline, ring_bytes
from enfilade.parallel.ray.placement import shared_gpu_env
from enfilade.parallel.stage_message import MessageLayout
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.layers.state import Spec

STAGES, SHARDS, WIDTH = 3, 2, 1001
LAYOUT = MessageLayout(
    {"stream": Spec((WIDTH,), torch.float32), "sum": Spec((3,), torch.float32, partial_sum=True)}, SHARDS
)
TOKENS = 1, 2000, 16, 17, 2000, 1999, 3, 500, 1, 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_and_partial_sums_arrive_whole_while_the_rings_are_reused(device, tmp_path, pytestconfig):
    loopback = "lo" if sys.platform == "linux" else "lo0"
    env = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.parallel.test_pipeline", tmp_path, device]
    subprocess.run(command, env=env, cwd=pytestconfig.rootpath, check=True, timeout=300)


def run_rank(rank, folder, device):
    os.environ.update(shared_gpu_env(rank))
    warnings.filterwarnings("error", ".*timeout was specified")
    parallel = ParallelState(STAGES, SHARDS, rank)
    mesh = connect(parallel, device, f"{folder}/store")
    if device.type == "cpu":
        run_steps(mesh, device)
    else:
        before = torch.cuda.memory_allocated()
        pipeline = Pipeline(mesh, device, LAYOUT, max(TOKENS))
        assert 1 <= (torch.cuda.memory_allocated() - before) / ring_bytes(parallel, LAYOUT, max(TOKENS)) < 1.1
        del pipeline
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run_steps(mesh, device)
            torch.cuda.synchronize()
        check_grids(profile, f"{folder}/trace-{rank}.json")
    meeting = dist.FileStore(f"{folder}/meeting", STAGES * SHARDS)
    meeting.set(str(rank), "")
    meeting.wait([str(each) for each in range(STAGES * SHARDS)])
    disconnect(mesh)


def run_steps(mesh, device):
    """Each stage adds one to the stream, and each shard adds its rank to the sum."""
    parallel, generator = mesh.parallel, torch.Generator().manual_seed(0)
    pipeline = Pipeline(mesh, device, LAYOUT, max(TOKENS))
    streams = [torch.randint(1000, (tokens, WIDTH), generator=generator).float().to(device) for tokens in TOKENS]
    arrived, sent = [], []
    for step, (tokens, stream) in enumerate(zip(TOKENS, streams, strict=True)):
        first = {"stream": stream.clone(), "sum": stream.new_zeros(tokens, 3)}
        tensors = first if parallel.is_first else pipeline.receive(tokens)
        if device.type == "cuda":  # The transfers of later steps must not overtake a slow one.
            torch.cuda._sleep(10**7 * parallel.stage)
        tensors["stream"] += 1
        tensors["sum"] += parallel.rank
        if parallel.is_last:
            arrived.append((tensors["stream"].clone(), mesh.all_reduce(tensors["sum"].clone())))
        else:
            sent.append(pipeline.send(tensors, tokens))
        pipeline.share_commit(step, torch.full((4,), step if parallel.is_last else -1, device=device))
    commits = [commit[0].item() for commit in pipeline.settle(len(TOKENS))]
    if parallel.is_last:
        assert all(torch.equal(got, stream + STAGES) for (got, _), stream in zip(arrived, streams, strict=True))
        assert all((total == sum(range(STAGES * SHARDS))).all() for _, total in arrived)
    else:
        assert commits == list(range(len(TOKENS)))
        copies = [SHARDS * size / (tokens * 4 * (WIDTH + 3)) for tokens, size in zip(TOKENS, sent, strict=True)]
        assert copies == pytest.approx([1 if tokens > 16 else SHARDS for tokens in TOKENS], rel=0.01)


def check_grids(profile, path):
    profile.export_chrome_trace(path)
    with open(path) as trace:
        events = json.load(trace)["traceEvents"]
    blocks = [event["args"]["grid"][0] for event in events if "SendRecv" in event["name"] and event["cat"] == "kernel"]
    assert blocks and max(blocks) <= SMS_OF_A_LINK, blocks


if __name__ == "__main__":
    _, folder, kind = sys.argv
    device = torch.device(kind, 0) if kind == "cuda" else torch.device(kind)
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(rank, folder, device), daemon=True) for rank in range(STAGES * SHARDS)]
    for process in ranks:
        process.start()
    while running := [process.sentinel for process in ranks if process.is_alive()]:
        multiprocessing.connection.wait(running)
        assert not any(process.exitcode for process in ranks)
    assert not any(process.exitcode for process in ranks)
