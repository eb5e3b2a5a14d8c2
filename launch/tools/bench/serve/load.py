"""Offers one load to an endpoint, and sums up what came back."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from enfilade.launch.tools.bench.serve.endpoint import Answer, Endpoint

PERCENTILES = 50, 90, 95, 99


class Load(NamedTuple):
    rate: float | None
    """Requests a second. With None, each starts as soon as the concurrency allows."""
    concurrency: int | None

    def __str__(self) -> str:
        parts = self.rate and f"{self.rate:g}/s", self.concurrency and f"{self.concurrency} at once"
        return ", ".join(part for part in parts if part) or "all at once"


def arrivals(rate: float, count: int, seed: int) -> list[float]:
    """A Poisson process from time zero, given its count: so a short load has the rate that was asked for.

    With one seed, all rates have the same pattern.
    """
    generator = random.Random(f"arrivals {seed}")
    return [0.0, *sorted(generator.random() * count / rate for _ in range(count - 1))]


async def measure(endpoint: Endpoint, requests: Sequence[bytes], load: Load, seed: int) -> dict[str, Any]:
    """At a rate, a request's times count from when it was due. So a slow server cannot hide a queue in the client."""
    clock, slots = asyncio.get_running_loop().time, asyncio.Semaphore(load.concurrency or len(requests))
    due = iter(arrivals(load.rate, len(requests), seed)) if load.rate else None
    tasks, open_now, peak = [], 0, 0

    async def ask(data: bytes, start: float) -> Answer:
        nonlocal open_now, peak
        open_now += 1
        peak = max(peak, open_now)
        answer = await endpoint.ask(data, start)
        open_now -= 1
        slots.release()
        return answer

    began, cpu = clock(), time.thread_time()
    async with asyncio.TaskGroup() as group:
        for data in requests:
            start = began + next(due) if due else None
            await asyncio.sleep(0 if start is None else start - clock())
            await slots.acquire()
            tasks.append(group.create_task(ask(data, clock() if start is None else start)))
    seconds = clock() - began
    about = {"request_rate": load.rate, "max_concurrency": load.concurrency, "peak_concurrency": peak}
    busy = {"client_cpu_share": (time.thread_time() - cpu) / seconds}
    return about | summarise([task.result() for task in tasks], seconds) | busy


def summarise(answers: Sequence[Answer], seconds: float) -> dict[str, Any]:
    """A request that failed adds to the time and to the failures, and to nothing else."""
    done = [(answer, answer.finished) for answer in answers if not answer.failure and answer.finished is not None]
    # Special tokens have no text, so an answer may show nothing before its end.
    firsts = [answer.arrivals[0] if answer.arrivals else None for answer, _ in done]
    counts = [len(answer.arrivals) if answer.output_tokens is None else answer.output_tokens for answer, _ in done]
    timed = [
        (first, end, count) for first, (_, end), count in zip(firsts, done, counts, strict=True) if first is not None
    ]
    details = {answer.failure: answer.detail for answer in reversed(answers)}
    failures = Counter(answer.failure for answer in answers if answer.failure).most_common()
    return {
        "seconds": seconds,
        "completed": len(done),
        "failed": len(answers) - len(done),
        "failures": [{"kind": kind, "count": count, "example": details[kind]} for kind, count in failures],
        "without_usage": sum(answer.output_tokens is None for answer, _ in done),
        "without_text": len(done) - len(timed),
        "prompt_tokens": sum(answer.prompt_tokens or 0 for answer, _ in done),
        "cached_tokens": sum(answer.cached_tokens or 0 for answer, _ in done),
        "output_tokens": sum(counts),
        "requests_per_s": len(done) / seconds,
        "output_tokens_per_s": sum(counts) / seconds,
        "first_token_ms": _spread([first for first, _, _ in timed]),
        "per_token_ms": _spread([(end - first) / (count - 1) for first, end, count in timed if count > 1]),
        "between_events_ms": _spread([b - a for answer, _ in done for a, b in pairwise(answer.arrivals)]),
        "whole_ms": _spread([end for _, end in done]),
    }


def _spread(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = 1e3 * np.array(seconds)
    ranks = {f"p{rank}": float(np.percentile(values, rank)) for rank in PERCENTILES}
    return {"mean": float(values.mean()), **ranks, "max": float(values.max())}
