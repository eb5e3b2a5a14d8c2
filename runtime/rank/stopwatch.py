"""Times a sample of a rank's steps on its device, without ever waiting for it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_EVERY = 17
"""On a GPU, one step in this many is timed. It is a prime, so that the sample takes in every microbatch."""


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.steps = 0
        self.seconds = 0.0
        self._on_gpu = device.type == "cuda"
        self._seen = 0
        self._running: list[torch.cuda.Event] = []

    @contextmanager
    def step(self) -> Iterator[None]:
        if self._running and self._running[1].query():
            self._add(self._running[0].elapsed_time(self._running[1]) / 1e3)
            self._running = []
        self._seen += 1
        if not self._on_gpu:
            start = time.perf_counter()
            yield
            self._add(time.perf_counter() - start)
        elif self._running or self._seen % _EVERY != 1:
            yield
        else:
            events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            events[0].record()
            yield
            events[1].record()
            self._running = events

    def _add(self, seconds: float) -> None:
        self.steps += 1
        self.seconds += seconds
