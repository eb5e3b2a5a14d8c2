"""A batch-invariant mesh on Gloo. Run as a module, this file forks the ranks, so that PyTorch is imported once."""

import multiprocessing
import os
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist

from enfilade.parallel.all_reduce_times import time_all_reduces
from enfilade.parallel.collectives import connect, disconnect, sever
from enfilade.parallel.topology import ParallelState
from tests.trees import tree_sum

SHAPES = (1,), (3, 56), (2**15,), (2**15 + 1,), (130, 1024), (131, 1023)


@pytest.mark.parametrize("sizes", ["4", pytest.param("28", marks=pytest.mark.full)])
def test_two_four_and_eight_ranks_add_as_numpys_tree_does_at_every_size(sizes, tmp_path, pytestconfig):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.parallel.test_pairwise_all_reduce", tmp_path, *sizes]
    subprocess.run(command, env=env, cwd=pytestconfig.rootpath, check=True, timeout=300)


def run_rank(rank, size, folder):
    place, generator = ParallelState(1, size, rank, invariant=True), torch.Generator().manual_seed(0)
    mesh = connect(place, torch.device("cpu"), f"{folder}/store-{size}")
    for shape in SHAPES:
        parts = torch.randn(size, *shape, generator=generator)
        wanted = tree_sum(parts)
        x = parts[rank].clone()
        assert mesh.all_reduce(x) is x and torch.equal(x, wanted), shape
        assert torch.equal(mesh.all_reduce(parts[rank].clone().t()), wanted.t()), shape
    assert size == 2 or not torch.equal(wanted, sum(parts))  # Another order would have shown.
    assert torch.equal(mesh.all_gather(parts[rank].t()), parts.transpose(1, 2))

    times = time_all_reduces(mesh, torch.device("cpu"), [64, 2**18], calls=1, repeats=1)
    assert list(times) == ["Gloo"] and list(times["Gloo"]) == [64, 2**18]
    every = mesh.all_gather(torch.tensor(list(times["Gloo"].values())))
    assert (every == every[0]).all() and (every > 0).all()

    meeting = dist.FileStore(f"{folder}/meeting-{size}", size)
    meeting.set(f"summed {rank}", "")
    meeting.wait([f"summed {each}" for each in range(size)])
    if rank == 0:  # No other rank joins this sum.
        threading.Timer(0.1, sever, [mesh]).start()
        with pytest.raises(RuntimeError):
            mesh.all_reduce(x)
        meeting.set("severed", "")
    meeting.wait(["severed"])
    disconnect(mesh)


if __name__ == "__main__":
    for size in map(int, sys.argv[2:]):
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=run_rank, args=(rank, size, sys.argv[1]), daemon=True) for rank in range(size)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(80)
            assert rank.exitcode == 0, f"{size} ranks"
