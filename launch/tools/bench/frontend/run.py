"""Starts `launch serve` and the bare loop, each in a process of its own, and reads from one at a time."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from itertools import pairwise
from typing import Any, NamedTuple

from enfilade.launch.tools.bench.frontend.servers import instant_server, machine, serving
from enfilade.launch.tools.bench.frontend.streams import Reading, completion, read_all
from enfilade.runtime.errors import EnfiladeError

_TEXT = "An enfilade is a row of rooms whose doors line up, so that one can look through them all. "
_HUGE = 2**20 - 1
"""The longest prompt that is always read."""


class _Rate(NamedTuple):
    per_second: float
    per_read: float


def run_frontend_bench(model: str, streams: int, tokens: int, repeats: int) -> dict[str, Any]:
    sizes = "--max-num-seqs", str(streams), "--max-num-batched-tokens", str(max(streams, 8192))
    with instant_server(model, *sizes) as (ours, _), serving(f"{__package__}.bare") as (bare, _):
        rates = [(_rate(bare, streams, tokens), _rate(ours, streams, tokens)) for _ in range(repeats + 1)][1:]
        pauses = _pauses(ours)
    return {
        "format": "enfilade-bench-frontend",
        "version": 1,
        "machine": machine(),
        "model": model,
        "streams": streams,
        "tokens": tokens,
        "bare_events_per_s": [bare.per_second for bare, _ in rates],
        "events_per_s": [ours.per_second for _, ours in rates],
        "bare_events_per_read": statistics.median(bare.per_read for bare, _ in rates),
        "events_per_read": statistics.median(ours.per_read for _, ours in rates),
        "ratio": statistics.median(ours.per_second / bare.per_second for bare, ours in rates),
        **pauses,
    }


def _rate(port: int, streams: int, tokens: int) -> _Rate:
    began = time.perf_counter()
    readings = read_all(port, [completion(f"{number}. {_TEXT}", tokens) for number in range(streams)])
    seconds = time.perf_counter() - began
    _check(readings, tokens)
    return _Rate(streams * tokens / seconds, streams * tokens / sum(len(reading.times) for reading in readings))


def _pauses(port: int) -> dict[str, Any]:
    """The longest that short streams, one after another, go without an event while a huge prompt is tokenised."""
    times = [time.perf_counter()]
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(_tokenise_huge_prompt, port)
        while not huge.done():
            (reading,) = _check(read_all(port, [completion(_TEXT, 64)]), 64)
            times += reading.times
    return {
        "huge_prompt_characters": _HUGE,
        "huge_prompt_s": huge.result() - times[0],
        "longest_pause_s": max(after - before for before, after in pairwise(times)),
    }


def _tokenise_huge_prompt(port: int) -> float:
    """Returns when the answer began."""
    prompt = (_TEXT * (_HUGE // len(_TEXT) + 1))[:_HUGE]
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/tokenize", json.dumps({"prompt": prompt}))
        if (status := connection.getresponse().status) != 200:
            raise EnfiladeError(f"the huge prompt got the status {status}")
        return time.perf_counter()


def _check(readings: list[Reading], tokens: int) -> list[Reading]:
    for reading in readings:
        if reading.events != tokens:
            said = (reading.first + reading.last).rpartition(b'{"error":')[2][-300:].decode(errors="replace")
            raise EnfiladeError(f"a stream had {max(reading.events, 0)} events, not {tokens}: {said}")
    return readings
