"""Decides when a step has hung, although every rank still sends heartbeats.

Taking long is not enough, since a step may compile kernels or share its cores. What counts is the time in which no
rank's host does anything. Only the GPUs and the links can be at work then, and earlier steps show how fast they are.
"""

import math
from collections import deque
from typing import NamedTuple

from enfilade.runtime.config.options import DEFAULT_STEP_TIMEOUT
from enfilade.runtime.steps import Chunk, Step

_MARGIN = 20
"""How many times its expected time a step may take."""
_SHORTEST_WAIT = 10.0
_LONGEST_ON_CPU = 3600.0


class _Work(NamedTuple):
    tokens: int
    attention: int
    """The pairs of a query and a key in its prefills."""
    logprobs: int
    """The positions whose whole logits it scores. Under TP they cross the links, at up to 1 MB each."""

    @staticmethod
    def of(step: Step) -> "_Work":
        chunks: list[Chunk] = [*step.chunks, *(chunk for chunks in step.backlog for chunk in chunks)]
        tokens = 1 + len(step.rounds) * step.width + sum(chunk.size for chunk in chunks)
        attention = tokens + sum(chunk.size * (chunk.start + chunk.size) for chunk in chunks)
        logprobs = 1 + len(step.logprobs) * step.width + sum(positions for _, positions, _ in step.prompt_logprobs)
        return _Work(tokens, attention, logprobs)


class Watchdog:
    """With a `timeout`, that alone is the limit. Times are by `time.monotonic`."""

    def __init__(self, timeout: float | None, on_cpu: bool) -> None:
        self._timeout = timeout
        self._on_cpu = on_cpu
        self._in_flight: deque[tuple[_Work, float]] = deque()
        self._seen: dict[tuple[int, ...], tuple[_Work, float]] = {}
        """The latest step of each order of magnitude, and its seconds."""
        self._waited = 0.0
        self._idle = 0.0

    def on_sent(self, step: Step, now: float) -> None:
        self._in_flight.append((_Work.of(step), now))

    def on_result(self, now: float) -> None:
        """Of the oldest step. Its time includes its wait behind other steps, which errs on the safe side."""
        work, sent = self._in_flight.popleft()
        self._seen[tuple(amount.bit_length() for amount in work)] = work, now - sent
        self._waited = self._idle = 0.0

    def on_failure(self) -> None:
        self._in_flight.clear()
        self._waited = self._idle = 0.0

    def verdict_after(self, seconds: float, hosts_working: bool) -> str | None:
        """Add to the wait for the oldest step. Returns how it has hung, if it has."""
        if not self._in_flight:
            return None
        self._waited += seconds
        self._idle += 0 if hosts_working else seconds
        if self._waited <= (self._timeout or _SHORTEST_WAIT):
            return None
        taken = f"a step has taken {self._waited:.0f} s"
        if self._timeout:
            return taken
        expected = sum(self._expected(work) for work, _ in self._in_flight)
        if self._idle > min(max(_MARGIN * expected, _SHORTEST_WAIT), DEFAULT_STEP_TIMEOUT):
            return f"{taken}, where at most {expected:.2g} s was expected" if self._seen else taken
        # A host that spins looks like one that works. Only on the CPU may a step's own work take minutes.
        longest = min(_MARGIN * expected, _LONGEST_ON_CPU) if self._on_cpu else 0
        return taken if self._waited > max(longest, DEFAULT_STEP_TIMEOUT) else None

    def _expected(self, work: _Work) -> float:
        """An upper bound: a step that is n times as large as another in every way takes at most n times as long."""
        bounds = (
            seconds * max(1, *(amount / earlier for amount, earlier in zip(work, seen, strict=True)))
            for seen, seconds in self._seen.values()
        )
        return min(bounds, default=math.inf)
