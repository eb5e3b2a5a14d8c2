"""Kills the ranks of an engine in turn, and times what its streams see."""

import os
import queue
import signal
import statistics
import time
from contextlib import closing

from enfilade.launch.tools.bench.workload import Job
from enfilade.parallel.executor.actors import RayRanks
from enfilade.parallel.executor.timeline import DRIVER, Timeline
from enfilade.parallel.ray.cluster import is_here
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.results import Output

_STREAMS = 8
_PROMPT, _ANSWER = 16, 256
_SPARE_TIMEOUT = 120
_WIDTH = 38


def run_recovery(options: EngineOptions, kills: int) -> None:
    with closing(Engine(options)) as engine:
        victims = [status.rank for status in engine.rank_status() if is_here(status.node)]
        if not victims:
            raise ConfigError("no rank is on this machine, so none can be killed from here")
        pauses = []
        for turn in range(kills):
            rank = victims[turn % len(victims)]
            _await_spares(engine)
            before = engine.rank_status()
            killed, resumed = _kill_while_streaming(engine, before[rank].pid, turn)
            pauses.append(resumed - killed)
            new = [str(now.rank) for was, now in zip(before, engine.rank_status(), strict=True) if was.pid != now.pid]
            print(f"Rank {rank} killed: next token after {pauses[-1]:.2f} s. New processes: {', '.join(new)}")
            _print_phases(engine.ranks.timeline, engine.ranks.size, killed, resumed)
        print(f"Median {statistics.median(pauses):.2f} s, longest {max(pauses):.2f} s")


def _print_phases(timeline: Timeline, size: int, killed: float, resumed: float) -> None:
    """The driver's phases add up to the pause. The ranks' run beside them, and include waits for each other."""
    of_driver = {"noticing": timeline.began - killed, **timeline.seconds(DRIVER)}
    of_driver["a test request, and the prefills"] = resumed - killed - sum(of_driver.values())
    for phase, seconds in of_driver.items():
        print(f"  {phase:{_WIDTH}}{seconds:7.2f}")
    of_ranks = [timeline.seconds(rank) for rank in range(size)]
    print(f"  {'On rank':{_WIDTH}}" + "".join(f"{rank:7}" for rank in range(size)))
    for phase in dict.fromkeys(phase for phases in of_ranks for phase in phases):
        cells = (f"{phases[phase]:7.2f}" if phase in phases else f"{'-':>7}" for phases in of_ranks)
        print(f"    {phase:{_WIDTH - 2}}{''.join(cells)}")
    print(flush=True)


def _await_spares(engine: Engine) -> None:
    assert isinstance(engine.ranks, RayRanks)
    nodes = len({status.node for status in engine.rank_status()})
    deadline = time.monotonic() + _SPARE_TIMEOUT
    while len(engine.ranks.spare_pids()) < nodes and time.monotonic() < deadline:
        time.sleep(0.1)


def _kill_while_streaming(engine: Engine, pid: int, turn: int) -> tuple[float, float]:
    """The time of the kill, and that at which the last stream has a token from the rebuilt ranks."""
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
    return killed, arrived
