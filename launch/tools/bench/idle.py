"""How much of the time a GPU does nothing, from a trace of all that runs on it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd import DeviceType

from enfilade.runtime.errors import ConfigError

_LONG_GAP = 20e-6
"""Shorter gaps lie between the kernels of one graph or one full queue. Longer ones are waits for the host."""
_KERNELS = 16


def profile(work: Callable[[], float]) -> dict[str, Any]:
    """`work` returns its own seconds. Tracing slows the host, also afterwards, so time nothing else in this process."""
    if not torch.cuda.is_available():
        raise ConfigError("idle time can be traced only on a CUDA GPU")
    with torch.autograd.profiler.profile(use_device="cuda", use_kineto=True, use_cpu=False) as trace:
        seconds = work()
    assert trace.kineto_results
    events = [event for event in trace.kineto_results.events() if event.device_type() == DeviceType.CUDA]
    if not events:
        raise ConfigError("PyTorch's profiler recorded nothing on the GPU; it needs CUPTI")
    origin = min(event.start_ns() for event in events)
    return summarise_spans(((e.name(), (e.start_ns() - origin) / 1e9, e.duration_ns() / 1e9) for e in events), seconds)


def summarise_spans(spans: Iterable[tuple[str, float, float]], seconds: float) -> dict[str, Any]:
    """Spans are (kernel, start, duration). One that overlaps an earlier one counts from where that ends."""
    kernels: dict[str, float] = defaultdict(float)
    reached = short_gaps = 0.0
    for name, start, duration in sorted(spans, key=lambda span: span[1]):
        gap = start - reached
        if 0 < gap < _LONG_GAP:
            short_gaps += gap
        kernels[name[:80]] += max(start + duration - max(start, reached), 0)
        reached = max(reached, start + duration)
    largest = sorted(kernels, key=kernels.__getitem__, reverse=True)[:_KERNELS]
    return {
        "seconds": seconds,
        "idle": 1 - sum(kernels.values()) / seconds,
        "idle_between_kernels": short_gaps / seconds,
        "kernels": {name: kernels[name] / seconds for name in largest},
    }
