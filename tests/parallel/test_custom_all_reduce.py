"""The custom all-reduce, among processes that share a GPU or emulate one. Run as a module, this file starts them."""

import multiprocessing.connection
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from enfilade.kernels import backends
from enfilade.kernels.cuda import all_reduce as kernel
from enfilade.kernels.errors import KernelError
from enfilade.parallel import all_reduce_limits
from enfilade.parallel.all_reduce_limits import choose_limits
from enfilade.parallel.collectives import connect, disconnect, sever
from enfilade.parallel.custom_all_reduce import Limits
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.layers.partial_sum import PartialSum
from tests.parallel import emulated
from tests.trees import tree_sum

F32, F16, BF16 = kernel.KINDS
FORCED = {0: Limits(), 1: Limits(2**21, 0), 2: Limits(0, 2**23)}
"""By the number of shots."""
gpu, full = pytest.mark.gpu, pytest.mark.full


class Call(NamedTuple):
    shots: int
    shape: tuple[int, int]
    dtype: torch.dtype
    gain: torch.dtype | None = None
    """The type of the norm that it is fused with."""


SMALL = [Call(1, (1, 4096), BF16), Call(2, (5, 56), BF16, BF16), Call(2, (1, 4), F32), Call(1, (3, 2880), F32, F16)]
SMALL += [Call(2, (7, 1028), F32), Call(1, (1, 8), BF16, BF16)]
LARGE = [Call(2, (768, 4096), BF16), Call(1, (1, 8192), F16, F16), Call(2, (385, 4096), F16, F16)]
LARGE += [
    Call(1, (64, 1024), F32),
    Call(2, (70, 5120), F32, BF16),
    Call(1, (129, 1024), F32, F32),
    Call(2, (3, 8), F16),
]


@pytest.fixture
def run(tmp_path, pytestconfig):
    def run(scenario, route, size, *arguments):
        env = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"OMP_NUM_THREADS": "1", "ENFILADE_STATE_DIR": str(tmp_path / "state")}
        words = map(str, (scenario.__name__, route, size, tmp_path, *arguments))
        command = [sys.executable, "-m", "tests.parallel.test_custom_all_reduce", *words]
        subprocess.run(command, env=env, cwd=pytestconfig.rootpath, check=True)

    if sys.platform != "linux" or not (torch.cuda.is_available() or shutil.which("g++")):
        pytest.skip("needs Linux, and a GPU or g++")
    return run


@pytest.mark.parametrize(
    ("route", "size", "replays"),
    [
        ("emulator", 3, 1),
        pytest.param("emulator", 6, 4, marks=full),
        pytest.param("triton", 2, 60, marks=gpu),
        pytest.param("sm70", 3, 25, marks=gpu),
        pytest.param("triton", 6, 6, marks=gpu),
        pytest.param("sm70", 8, 4, marks=gpu),
    ],
)
def test_all_forms_in_one_graph_agree_with_nccl(run, route, size, replays):
    run(replays_agree, route, size, replays)


ROUTES = [pytest.param("emulator", marks=full), pytest.param("triton", marks=gpu), pytest.param("sm70", marks=gpu)]


@pytest.mark.parametrize("route", ROUTES)
def test_waits_end_and_the_ranks_join_again(run, route):
    run(waits_end, route, 2)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_each_form_is_batch_invariant(run, route):
    run(invariant_replays_agree, route, 4)


@pytest.mark.parametrize("route", ROUTES[:2])
def test_the_ranks_agree_on_limits_and_find_them_again(run, route):
    run(limits_are_kept, route, 2)


class Rank:
    def __init__(self, rank, route, size, folder):
        self.place, self.folder, self.on_gpu = ParallelState(1, size, rank), folder, route != "emulator"
        self.device = torch.device("cuda", 0) if self.on_gpu else torch.device("cpu")
        self.meeting = dist.FileStore(str(folder / "meeting"), size)
        torch.manual_seed(0)  # So that every rank knows the others' values.
        if self.on_gpu:
            os.environ["NCCL_HOSTID"] = f"test-{rank}"
            torch.cuda.set_device(self.device)
            backends.choose(route)
        else:
            emulated.stand_in_for_cuda(self.place, folder / "inboxes")

    @contextmanager
    def joined(self, name, invariant=False):
        mesh = connect(replace(self.place, invariant=invariant), self.device, str(self.folder / name))
        yield mesh if self.on_gpu else emulated.with_custom(mesh)
        self.meeting.set(f"{name} {self.place.rank}", "")
        self.meeting.wait([f"{name} {each}" for each in range(self.place.tp)])
        sever(mesh)
        disconnect(mesh)

    def replays(self, work, inputs, count):
        """What `work` returns for new random `inputs`, `count` times. On a GPU it runs as a graph."""
        if self.on_gpu:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                outputs = work()
        for replay in range(count):
            for x in inputs:
                x.normal_()
            if self.on_gpu:
                if replay % self.place.tp == self.place.rank:
                    torch.cuda._sleep(10**7)
                graph.replay()
            yield outputs if self.on_gpu else work()
        if self.on_gpu:
            torch.cuda.synchronize()
            graph.reset()


def check_forms(rank, mesh, calls, replays):
    assert mesh.custom, mesh.no_custom
    shard, device = rank.place.shard, rank.device
    parts = [torch.zeros(rank.place.tp, *call.shape, dtype=call.dtype, device=device) for call in calls]
    residuals = [torch.zeros(call.shape, device=device) for call in calls]
    weights = [torch.zeros(call.shape[1], dtype=call.gain, device=device) for call in calls]

    def work():
        outputs = []
        for call, values, residual, weight in zip(calls, parts, residuals, weights, strict=True):
            x, mesh.custom.limits = values[shard].clone(), FORCED[call.shots]
            assert mesh.custom.shots_for(x, weight if call.gain else None) == call.shots
            update, added = PartialSum(mesh, x), residual.clone()
            outputs.append((x, added, update.add_norm(added, weight, 1e-6)) if call.gain else update.total())
        return outputs

    for outputs in rank.replays(work, parts + residuals + weights, replays):
        totals, norms = [tree_sum(values) for values in parts], []
        for call, values, total, residual, weight, output in zip(
            calls, parts, totals, residuals, weights, outputs, strict=True
        ):
            if not call.gain:
                assert torch.equal(output, total), call
                continue
            x, added, normed = output
            assert torch.equal(x, values[shard]), f"{call} was not fused"
            assert torch.equal(added, residual + total), call
            exact = F.rms_norm(added.double(), weight.shape, weight.double(), 1e-6)
            torch.testing.assert_close(normed, exact.to(call.gain), msg=lambda text, call=call: f"{call}: {text}")
            norms.append(normed.view(torch.uint8).sum())
        # Every value was compared above. On a shared GPU NCCL is slow, so it gets a sample of them.
        samples = [values[shard].flatten()[::37].float() for values in parts]
        dist.all_reduce(theirs := torch.cat(samples), group=mesh.shards)
        for total, sample in zip(totals, theirs.split(list(map(len, samples))), strict=True):
            torch.testing.assert_close(total.flatten()[::37], sample.to(total.dtype))
        # Calls outside the graph share its turns.
        mesh.custom.limits = FORCED[1]
        assert (mesh.all_reduce(torch.ones(9, device=device)[1:]) == rank.place.tp).all()
    every = mesh.all_gather(torch.stack(norms))
    assert (every == every[0]).all(), "the ranks' norms differ"
    assert (mesh.all_reduce(torch.ones(3, device=device)) == rank.place.tp).all()  # Not whole packs.
    mesh.custom.check()


def replays_agree(rank, replays):
    with rank.joined("forms") as mesh:
        check_forms(rank, mesh, SMALL[:3] + LARGE * rank.on_gpu + SMALL[3:], int(replays))


def waits_end(rank):
    for by_timeout in True, False:  # The second time is as after a rebuild.
        with rank.joined(f"timeout {by_timeout}") as mesh:
            check_forms(rank, mesh, SMALL, 2)
            if rank.place.shard == 0:
                wait_alone(mesh, rank.device, by_timeout)

    unmappable = mock.Mock(side_effect=KernelError("no peer access")) if rank.place.rank == 1 else kernel.open_inbox
    with mock.patch.object(kernel, "open_inbox", unmappable), rank.joined("fallback") as mesh:
        assert not mesh.custom and "cannot map each other's memory (no peer access)" in mesh.no_custom
        assert (mesh.all_reduce(torch.ones(8, device=rank.device)) == rank.place.tp).all()


def wait_alone(mesh, device, by_timeout):
    custom, (x, update, residual) = mesh.custom, torch.ones(3, 1, 1024, device=device)
    weight = torch.ones(1024, dtype=F16, device=device)
    custom.peers, custom.limits = custom.peers._replace(timeout=0.3 if by_timeout else 100), FORCED[2]
    if not by_timeout:
        threading.Timer(0.3, custom.give_up).start()
    first, second = mesh.all_reduce(x), PartialSum(mesh, update).add_norm(residual, weight, 1e-6)
    assert first.isnan().all() and second.isnan().all()
    with pytest.raises(TimeoutError, match="gave up"):
        custom.check()


def invariant_replays_agree(rank):
    counts = (3, 4096, 2**16 + 4, 2**18 + 1, 2**19) if rank.on_gpu else (3, 4096, 2**15 + 1)
    parts = [torch.zeros(rank.place.tp, count, device=rank.device) for count in counts]
    with rank.joined("invariant", invariant=True) as mesh:

        def work():
            outputs = []
            for limits in FORCED.values():
                mesh.custom.limits = limits
                outputs += [mesh.all_reduce(values[rank.place.shard].clone()) for values in parts]
            return outputs

        for outputs in rank.replays(work, parts, 2):
            for values, replayed, eager in zip(parts * len(FORCED), outputs, work(), strict=True):
                assert torch.equal(replayed, tree_sum(values)) and torch.equal(eager, replayed), values.shape


def limits_are_kept(rank):
    if not rank.on_gpu:
        all_reduce_limits._SIZES_ON_A_SHARED_GPU = 2**10, 2**12
    with rank.joined("limits") as mesh:
        limits, origin = choose_limits(mesh, rank.device, shares_gpu=True)
        print(limits, origin)
        assert origin.startswith("timed, and stored")
        assert mesh.all_gather(torch.tensor(limits, device=rank.device)).tolist() == [list(limits)] * rank.place.tp
        (file,) = (rank.folder / "state" / "all-reduce").glob("*.json")
        assert choose_limits(mesh, rank.device, shares_gpu=True) == (limits, f"read from {file}")
        if rank.place.shard == 0:
            print(file.read_text())
            file.write_text('{"one_shot": 48, "two_shot": 4096}')
        assert choose_limits(mesh, rank.device, shares_gpu=True)[0] == (48, 4096)
        if rank.place.shard == 0:
            file.write_text('{"one_shot": 48, "two_')
        limits, origin = choose_limits(mesh, rank.device, shares_gpu=True)
        assert origin.startswith("timed, and stored") and all_reduce_limits.read_limits(file) == limits
        with mock.patch.dict(os.environ, ENFILADE_STATE_DIR=str(file)):
            _, origin = choose_limits(mesh, rank.device, shares_gpu=True)
        assert rank.place.shard or "not stored" in origin
        mesh.custom.check()


def run_rank(rank, scenario, route, size, folder, *arguments):
    globals()[scenario](Rank(rank, route, int(size), Path(folder)), *arguments)


if __name__ == "__main__":
    start = multiprocessing.get_context("fork" if sys.argv[2] == "emulator" else "spawn").Process
    ranks = [start(target=run_rank, args=(rank, *sys.argv[1:]), daemon=True) for rank in range(int(sys.argv[3]))]
    for process in ranks:
        process.start()
    while running := [process.sentinel for process in ranks if process.exitcode is None]:
        assert multiprocessing.connection.wait(running, 150), "the ranks hang"
        assert not any(process.exitcode for process in ranks)
    assert not any(process.exitcode for process in ranks)
