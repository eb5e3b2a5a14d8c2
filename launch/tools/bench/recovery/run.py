"""Kills the ranks of an engine in turn, and times what its streams see."""

import os
import queue
import signal
import statistics
import time
from contextlib import closing

from enfilade.launch.tools.bench.workload import Job
from enfilade.parallel.executor.actors import RayRanks
from enfilade.parallel.ray.cluster import is_here
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.results import Output

_STREAMS = 8
_PROMPT, _ANSWER = 16, 256
_SPARE_TIMEOUT = 120


def run_recovery(options: EngineOptions, kills: int) -> None:
    with closing(Engine(options)) as engine:
        victims = [status.rank for status in engine.rank_status() if is_here(status.node)]
        if not victims:
            raise ConfigError("no rank is on this machine, so none can be killed from here")
        print("Rank  Next token (s)  New processes")
        pauses = []
        for turn in range(kills):
            rank = victims[turn % len(victims)]
            _await_spares(engine)
            before = engine.rank_status()
            pauses.append(_pause_after_killing(engine, before[rank].pid, turn))
            new = [str(now.rank) for was, now in zip(before, engine.rank_status(), strict=True) if was.pid != now.pid]
            print(f"{rank:4}  {pauses[-1]:14.2f}  {', '.join(new)}", flush=True)
        print(f"Median {statistics.median(pauses):.2f} s, longest {max(pauses):.2f} s")


def _await_spares(engine: Engine) -> None:
    assert isinstance(engine.ranks, RayRanks)
    nodes = len({status.node for status in engine.rank_status()})
    deadline = time.monotonic() + _SPARE_TIMEOUT
    while len(engine.ranks.spare_pids()) < nodes and time.monotonic() < deadline:
        time.sleep(0.1)


def _pause_after_killing(engine: Engine, pid: int, turn: int) -> float:
    """The seconds from the kill until the last stream has a token from the rebuilt ranks."""
    restarts, killed = engine.restarts, 0.0
    length = min(_ANSWER, engine.capacity.max_model_len - _PROMPT)
    jobs = [Job([stream] * _PROMPT, length) for stream in range(min(_STREAMS, engine.capacity.max_num_seqs))]
    requests = [Request(job.prompt, job.params, f"{turn}-{number}") for number, job in enumerate(jobs)]
    started, resumed = set[str](), set[str]()
    pieces: queue.SimpleQueue[tuple[Output, int, float]] = queue.SimpleQueue()
    engine.submit(requests, lambda piece: pieces.put((piece, engine.restarts, time.monotonic())))
    while len(resumed) < len(requests):
        piece, restarts_then, arrived = pieces.get()
        if piece.error:
            raise piece.error
        if restarts_then > restarts:
            resumed.add(piece.request_id)
        elif piece.finish_reason:
            raise ConfigError("a stream ended before the kill was noticed; raise --max-model-len")
        started.add(piece.request_id)
        if len(started) == len(requests) and not killed:
            killed = time.monotonic()
            os.kill(pid, signal.SIGKILL)
    for request in requests:
        engine.abort(request.request_id)
    return arrived - killed
