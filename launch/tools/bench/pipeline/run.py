"""Loads the real driver, over Ray and its own channels, with ranks that take measured times."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from enfilade.launch.tools.bench.pipeline.times import StageTimes
from enfilade.launch.tools.bench.workload import Job
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import stage_layers
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.driver.watching import Times, Watcher
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.llm import LLM
from enfilade.runtime.results import Output


def simulate(options: EngineOptions, times: StageTimes, jobs: Sequence[Job]) -> list[dict[str, Any]]:
    """Two runs: with the layers divided evenly, and then as the engine divides them."""
    worker, stages = f"{__package__}.fake:TimedWorker", options.pipeline_parallel_size
    options = replace(options, worker_cls=worker, device="cpu", load_format="dummy", ray_address="local")
    with LLM(**vars(options)) as llm:
        chosen = stage_layers(llm.engine.config)
        even = [len(ParallelState(stages, 1, stage).layers(sum(chosen))) for stage in range(stages)]
        return [_run(llm, times, layers, jobs) for layers in (even, chosen)]


class _Load(Watcher):
    """The engine is under load from the first answer's end, while requests still wait for a row."""

    def __init__(self, waiting: int) -> None:
        self.waiting, self.ends, self.tokens, self.rounds = waiting, list[float](), 0, 0

    def on_step(self, tokens: int, replica: int = 0) -> None:
        pass

    def on_piece(self, piece: Output, times: Times) -> None:
        if self.ends and len(self.ends) < self.waiting:
            self.tokens, self.rounds = self.tokens + len(piece.token_ids), self.rounds + 1
        if piece.finish_reason and len(self.ends) < self.waiting:
            self.ends.append(times.now)


def _run(llm: LLM, times: StageTimes, layers: list[int], jobs: Sequence[Job]) -> dict[str, Any]:
    engine, load = llm.engine, _Load(len(jobs) - llm.engine.capacity.max_num_seqs)
    assert isinstance(engine, Engine)
    engine.ranks.call("play", times, layers)
    engine.reset_prefix_cache()
    engine.watchers = [load]
    llm.generate([job.prompt for job in jobs], [job.params for job in jobs])
    steps = [step for step in engine.ranks.call("work")[-1] if load.ends and load.ends[0] <= step[0] <= load.ends[-1]]
    if len(steps) < 2:
        raise ConfigError(f"{len(jobs)} requests are too few to keep {engine.capacity.max_num_seqs} rows under load")
    seconds = steps[-1][0] - steps[0][0]
    return {
        "layers": layers,
        "busy": [sum(stage) / seconds for stage in zip(*(worked for _, worked in steps[1:]), strict=True)],
        "step_ms": 1e3 * seconds / (len(steps) - 1),
        "tokens_per_round": load.tokens / load.rounds,
        "tokens_per_s": load.tokens / (load.ends[-1] - load.ends[0]),
    }
