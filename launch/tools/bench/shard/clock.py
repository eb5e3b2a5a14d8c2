"""Times work on a device: on a GPU as replays of a CUDA graph, whose launches it also counts."""

import ctypes
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

import torch

REPEATS = 21
_FLUSH_BYTES = 2**28


class Reading(NamedTuple):
    microseconds: float
    launches: int | None


def measure(work: Callable[[], Any], device: torch.device, before: Callable[[], Any] = lambda: None) -> Reading:
    """The median time of `work`, with a cold L2 cache. `before` runs before each repeat, and is not timed."""
    work()
    if device.type != "cuda":
        times = []
        for _ in range(3):
            before()
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return Reading(1e6 * median(times), None)
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(graph):
        work()
    nodes = ctypes.c_size_t()
    if code := ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(
        ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(nodes)
    ):
        raise RuntimeError(f"cuGraphGetNodes failed with code {code}")
    graph.instantiate()
    # L2 is flushed by reading, which leaves no dirty cache lines for the work to write back. The read also keeps the
    # GPU busy while the host launches the graph.
    flush = torch.zeros(_FLUSH_BYTES // 4, device=device)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    for begin, end in events:
        before()
        flush.sum()
        begin.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return Reading(1e3 * median(begin.elapsed_time(end) for begin, end in events), nodes.value)


def now(device: torch.device) -> float:
    """Seconds, once the device is idle."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
