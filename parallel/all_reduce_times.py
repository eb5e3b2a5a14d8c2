"""Times each form of the all-reduce on a stage's own links."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist

from enfilade.parallel.collectives import Mesh

Times = dict[str, dict[int, float]]
"""The seconds of one call, by form and then by the message's bytes."""


def time_all_reduces(
    mesh: Mesh, device: torch.device, sizes: Sequence[int], *, calls: int = 8, repeats: int = 3
) -> Times:
    """Time every form that can sum each of `sizes`, in bytes. All shards call this, and all get the slowest's times.

    On a GPU a CUDA graph holds `calls` calls, and the best of `repeats` replays counts. Where ranks share a GPU each
    call takes a time slice, so ask for few.
    """
    dtype = torch.float32 if mesh.parallel.invariant or device.type == "cpu" else torch.float16
    own: dict[tuple[str, int], float] = {}
    for size in sizes:
        message = torch.zeros(size // dtype.itemsize, dtype=dtype, device=device)
        for form, all_reduce in mesh.all_reduce_forms(message).items():
            own[form, size] = time_call(partial(all_reduce, message), device, calls=calls, repeats=repeats)
    slowest = torch.tensor(list(own.values()), device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX, mesh.shards)
    times: Times = {}
    for (form, size), seconds in zip(own, slowest.tolist(), strict=True):
        times.setdefault(form, {})[size] = seconds
    return times


def time_call(call: Callable[[], object], device: torch.device, *, calls: int = 8, repeats: int = 3) -> float:
    """The seconds of one call on this rank, at best."""
    call()  # It may open connections, which a capture cannot.
    time_calls = _time_in_graph if device.type == "cuda" else _time_on_host
    return min(time_calls(call, calls, repeats)) / calls


def _time_in_graph(call: Callable[[], object], calls: int, repeats: int) -> list[float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(calls):
            call()
    # The first replay only brings the ranks into step.
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    for end in ends:
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    graph.reset()  # NCCL cannot close a communicator that a graph still uses.
    return [ends[i].elapsed_time(ends[i + 1]) / 1000 for i in range(repeats)]


def _time_on_host(call: Callable[[], object], calls: int, repeats: int) -> list[float]:
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        for _ in range(calls):
            call()
        seconds.append(time.perf_counter() - began)
    return seconds
