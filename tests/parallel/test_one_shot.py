"""The one-shot all-reduce, among processes that share a GPU. Run as a module, this file is one of them."""

import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from enfilade.kernels import backends
from enfilade.kernels.cuda import all_reduce as kernel
from enfilade.kernels.errors import KernelError
from enfilade.parallel.collectives import connect, disconnect, sever
from enfilade.parallel.topology import ParallelState
from tests.trees import tree_sum

pytestmark = pytest.mark.gpu
# The last two are not for the kernel.
MESSAGES = [(4096, torch.float16), (2**16, torch.float32), (8, torch.bfloat16), (6 * 4096 + 8, torch.bfloat16)]
MESSAGES += [(2**16 + 4, torch.float32), (3, torch.float16)]


@pytest.mark.parametrize(("size", "route"), [(2, "triton"), (4, "sm70")])
def test_it_agrees_with_nccl_in_graphs_and_its_waits_end(size, route, tmp_path, pytestconfig):
    ranks = []
    try:
        for rank in range(size):
            env = os.environ | {"NCCL_HOSTID": f"test-{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
            command = [sys.executable, "-m", "tests.parallel.test_one_shot", str(rank), str(size), route, tmp_path]
            ranks.append(subprocess.Popen(command, env=env, cwd=pytestconfig.rootpath))
        assert [rank.wait(150) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()


def replays_agree(mesh, replays):
    inputs = [torch.zeros(count, dtype=dtype, device="cuda") for count, dtype in MESSAGES]
    assert [mesh.custom.takes(x) for x in inputs] == [True] * 4 + [False] * 2
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = [mesh.all_reduce(x.clone()) for x in inputs[:4]]
    for replay in range(replays):
        for x in inputs:
            x.normal_()
        if replay % mesh.parallel.tp == mesh.parallel.shard:
            torch.cuda._sleep(10**7)
        graph.replay()
        # Calls outside the graph share its turns.
        for x, ours in zip(inputs, [*outputs, *(mesh.all_reduce(x.clone()) for x in inputs[4:])], strict=True):
            dist.all_reduce(theirs := x.float().clone(), group=mesh.shards)
            parts, taken = mesh.all_gather(x), mesh.custom.takes(x)
            torch.testing.assert_close(ours, theirs.to(x.dtype), **{} if taken else {"atol": 0.01, "rtol": 0.01})
            if taken:  # The same bits on every rank.
                assert torch.equal(ours, tree_sum(parts))
        assert (mesh.all_reduce(torch.ones(9, device="cuda")[1:]) == mesh.parallel.tp).all()
    mesh.custom.check()


def invariant_replays_agree(mesh):
    inputs = [torch.zeros(count, device="cuda") for count in (3, 4096, 2**16 + 4, 2**18 + 1, 2**22)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        outputs = [mesh.all_reduce(x.clone()) for x in inputs]
    for _ in range(2):
        for x in inputs:
            x.normal_()
        graph.replay()
        for x, replayed in zip(inputs, outputs, strict=True):
            wanted = tree_sum(mesh.all_gather(x))
            assert torch.equal(replayed, wanted), f"{len(x)} values in a graph"
            assert torch.equal(mesh.all_reduce(x.clone()), wanted), f"{len(x)} values"


def a_lone_wait_ends(mesh, by_timeout):
    if mesh.parallel.shard == 0:
        mesh.custom.timeout = 0.3 if by_timeout else 100
        first, second = (mesh.all_reduce(torch.ones(4096, device="cuda")) for _ in range(2))
        assert not torch.cuda.current_stream().query()
        if not by_timeout:
            threading.Timer(0.3, mesh.custom.give_up).start()
        assert first.isnan().all() and second.isnan().all()
        with pytest.raises(TimeoutError, match="gave up"):
            mesh.custom.check()


def run_rank(rank, size, route, folder):
    torch.manual_seed(rank)
    torch.cuda.set_device(device := torch.device("cuda", 0))
    backends.choose(route)
    place, meeting = ParallelState(1, size, rank), dist.FileStore(str(folder / "meeting"), size)

    def leave(mesh, name):
        meeting.set(f"{name} {rank}", "")
        meeting.wait([f"{name} {each}" for each in range(size)])
        sever(mesh)
        disconnect(mesh)

    # The second time is as after a rebuild.
    for name, replays in ("timeout", 12), ("halt", 2):
        mesh = connect(place, device, str(folder / name))
        assert mesh.custom, mesh.no_custom
        replays_agree(mesh, replays)
        a_lone_wait_ends(mesh, name == "timeout")
        leave(mesh, name)

    unmappable = mock.Mock(side_effect=KernelError("no peer access")) if rank == 1 else kernel.open_inbox
    with mock.patch.object(kernel, "open_inbox", unmappable):
        mesh = connect(place, device, str(folder / "fallback"))
    assert not mesh.custom and "cannot map each other's memory (no peer access)" in mesh.no_custom
    assert (mesh.all_reduce(torch.ones(8, device="cuda")) == size).all()
    leave(mesh, "fallback")

    for name, custom in ("invariant", True), ("invariant on NCCL alone", False):
        mesh = connect(replace(place, invariant=True), device, str(folder / name), custom=custom)
        invariant_replays_agree(mesh)
        leave(mesh, name)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], Path(sys.argv[4]))
