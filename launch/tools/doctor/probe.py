"""The worker that the doctor runs on each rank, in place of a model. It times its device, links and collectives."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from enfilade.kernels import backends
from enfilade.launch.tools.doctor import nccl_log
from enfilade.launch.tools.doctor.report import CPU
from enfilade.launch.tools.floor import copy_bandwidth
from enfilade.parallel.all_reduce_times import time_all_reduces, time_call
from enfilade.parallel.collectives import Link, Mesh, connect, disconnect, sever
from enfilade.parallel.executor.group import Emit
from enfilade.parallel.executor.rank_logs import LogFile
from enfilade.parallel.ray.compat import logs_folder
from enfilade.parallel.topology import ParallelState

NCCL_WARNINGS = "nccl warnings"
"""The event that comes before an error."""
_INFINIBAND = Path("/sys/class/infiniband")
_LATENCY_TRIALS = 12
_MESSAGES = [2**power for power in range(16, 29, 2)]
_LONG_ENOUGH = 0.02
"""Seconds. A transfer of this long gives a link's bandwidth, so a slow link is spared the larger messages."""


class ProbeConfig(NamedTuple):
    ranks: int
    ranks_per_gpu: int
    """Zero on the CPU."""
    kernels: str | None
    kernel_cache: str | None
    invariant: bool


class Probe:
    """Every rank runs each method, and the driver waits for all. So only one link is busy at a time."""

    def __init__(self, config: ProbeConfig, rank: int, rendezvous: dist.Store, emit: Emit) -> None:
        self.config, self.rank, self.store, self.emit = config, rank, rendezvous, emit
        self.log = LogFile(logs_folder() / f"enfilade-nccl-{os.getpid()}.log")
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,ENV", NCCL_DEBUG_FILE=str(self.log.path))
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if config.ranks_per_gpu else "cpu")
        if config.ranks_per_gpu:
            torch.cuda.set_device(self.device)
        else:
            torch.set_num_threads(max(1, (os.cpu_count() or 1) // config.ranks))
        backends.choose(config.kernels, config.kernel_cache, config.invariant)
        self.mesh = Mesh(ParallelState())
        self._stores: list[dist.Store] = []

    def describe(self) -> dict[str, Any]:
        """The fields of `RankFacts`, but for the node."""
        facts = {"device": CPU, "has_bf16": True, "memory_bytes": psutil.virtual_memory().total}
        if self.config.ranks_per_gpu:
            gpu = torch.cuda.get_device_properties(self.device)
            facts = {"device": gpu.name, "has_bf16": gpu.major >= 8, "memory_bytes": gpu.total_memory}
        speeds = {"bytes_per_s": copy_bandwidth(self.device.type, most_bytes=2**28), "flops": self._matmul_speed()}
        return facts | speeds | {"infiniband": active_rdma_devices()}

    def connect(self, tp: int) -> str:
        """Join the others as the engine would. Returns why the custom all-reduce is off, if it is."""
        parallel = ParallelState(self.config.ranks // tp, tp, self.rank, invariant=self.config.invariant)
        self._stores.append(dist.PrefixStore(f"tp {tp}", self.store))
        with self._explaining():
            self.mesh = connect(parallel, self.device, self._stores[-1])
        return self.mesh.no_custom

    def disconnect(self) -> None:
        disconnect(self.mesh)

    def shard_transports(self) -> list[str]:
        """Those of a new communicator of the stage's shards, since the log does not say whose a connection is."""
        parallel, own_group = self.mesh.parallel, None
        for stage in range(parallel.pp):
            group = dist.new_group(list(range(stage * parallel.tp, (stage + 1) * parallel.tp)))
            if stage == parallel.stage:
                own_group = group
        self.log.new_lines()
        with self._explaining():
            dist.all_reduce(torch.zeros(2**12, device=self.device), group=own_group)
            self._finish()
        names = self._transports()
        dist.destroy_process_group(own_group)
        return names

    def time_collectives(self, size: int) -> list[tuple[str, str, float]]:
        """Each collective's name, form and seconds, for a result of `size` bytes. A wrong result raises."""
        calls = 2 if self.config.ranks_per_gpu > 1 else 8
        with self._explaining():
            self._check_collectives(size)
            forms = time_all_reduces(self.mesh, self.device, [size], calls=calls)
            piece = torch.zeros(size // self.mesh.parallel.tp, dtype=torch.uint8, device=self.device)
            gather = time_call(partial(self.mesh.all_gather, piece), self.device, calls=calls)
        backend = "NCCL" if self.config.ranks_per_gpu else "Gloo"
        return [*(("all-reduce", form, times[size]) for form, times in forms.items()), ("all-gather", backend, gather)]

    def time_link(self, source: int, target: int, is_pipelines: bool) -> tuple[float, float, list[str]] | None:
        """The latency, bytes a second and transports, on the two ranks. The source's times count.

        A pipeline's link is timed on its own communicator, which may use only a few SMs.
        """
        group = None if is_pipelines else dist.new_group([source, target])
        if self.rank not in (source, target):
            return None
        leads = self.rank == source
        if group is None:
            link = self.mesh.downstream if leads else self.mesh.upstream
        else:
            link = Link(target if leads else source, group)
        assert link is not None
        self.log.new_lines()
        with self._explaining():
            latency, bandwidth = self._time_link(link, leads)
        names = self._transports()
        if group is not None:
            dist.destroy_process_group(group)
        return latency, bandwidth, names

    def interrupt(self) -> None:
        sever(self.mesh)

    def release(self) -> bool:
        return False

    def _time_link(self, link: Link, leads: bool) -> tuple[float, float]:
        """Outside any graph, as the pipeline sends. The source's message is answered with a few bytes."""
        answer = torch.zeros(8, dtype=torch.uint8, device=self.device)
        outward, back = (dist.send, dist.recv) if leads else (dist.recv, dist.send)

        def round_trip(message: Tensor, trips: int = 1) -> float:
            self._finish()
            began = time.perf_counter()
            for _ in range(trips):
                outward(message, link.peer, link.group)
                back(answer, link.peer, link.group)
            self._finish()
            return (time.perf_counter() - began) / trips

        def agreed(verdict: bool) -> bool:
            shared = torch.tensor([verdict], dtype=torch.uint8, device=self.device)
            outward(shared, link.peer, link.group)
            return bool(shared)

        round_trip(answer)  # Opens the connections.
        trips = 4 if answer.is_cuda else 1  # Several make up for the time that it takes to wait for a GPU.
        empty_trip = min(round_trip(answer, trips) for _ in range(_LATENCY_TRIALS))
        for size in _MESSAGES:
            message = torch.zeros(size, dtype=torch.uint8, device=self.device)
            trip = min(round_trip(message) for _ in range(3))
            if agreed(trip - empty_trip > max(_LONG_ENOUGH, 2 * empty_trip)):
                break
        return empty_trip / 2, size / max(trip - empty_trip, trip / 2)

    def _check_collectives(self, size: int) -> None:
        """With small integers, whose sums are exact in any order."""
        parallel = self.mesh.parallel
        dtype = torch.float32 if parallel.invariant or not self.config.ranks_per_gpu else torch.float16
        pattern = (torch.arange(size // dtype.itemsize, device=self.device, dtype=torch.int32) % 7).to(dtype)
        expected = pattern * parallel.tp + sum(range(parallel.tp))
        for form, all_reduce in self.mesh.all_reduce_forms(pattern).items():
            all_reduce(total := pattern + parallel.shard)
            if not torch.equal(total, expected):
                raise ArithmeticError(f"the {form} all-reduce of {size:,} bytes gave a wrong sum")
        piece = pattern[: len(pattern) // parallel.tp]
        pieces = torch.stack([piece + shard for shard in range(parallel.tp)])
        if not torch.equal(self.mesh.all_gather(piece + parallel.shard), pieces):
            raise ArithmeticError(f"the all-gather of {size:,} bytes gave wrong values")

    def _matmul_speed(self) -> float:
        side, dtype = (4096, torch.float16) if self.config.ranks_per_gpu else (512, torch.float32)
        matrix = torch.randn(side, side, dtype=dtype, device=self.device)
        product = torch.empty_like(matrix)
        return 2 * side**3 / time_call(partial(torch.mm, matrix, matrix.T, out=product), self.device, repeats=5)

    def _transports(self) -> list[str]:
        """Of the connections that were opened since the log was last read."""
        return sorted(nccl_log.transports(self.log.new_lines())) if self.config.ranks_per_gpu else ["Gloo over TCP"]

    def _finish(self) -> None:
        if self.config.ranks_per_gpu:
            torch.cuda.synchronize()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """PyTorch's error does not say where NCCL failed, and the log that does is on this rank's node."""
        try:
            yield
        except RuntimeError:
            self.emit(NCCL_WARNINGS, nccl_log.warnings(self.log.new_lines()))
            raise


def active_rdma_devices(folder: Path = _INFINIBAND) -> list[str]:
    states = folder.glob("*/ports/*/state")  # Each holds a number and its name, as in "4: ACTIVE".
    return sorted({state.parents[2].name for state in states if state.read_text().split()[-1:] == ["ACTIVE"]})
