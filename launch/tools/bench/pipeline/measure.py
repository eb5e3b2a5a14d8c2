"""Measures the stage times on one device, from the two stages of PP 2."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

import torch

from enfilade.kernels.layouts import SPARE_ROW
from enfilade.launch.tools.alone import Alone
from enfilade.launch.tools.bench.pipeline.times import Curve, StageTimes, kind
from enfilade.launch.tools.bench.shard.clock import REPEATS, measure, now
from enfilade.launch.tools.bench.shard.run import resolve_alone
from enfilade.launch.tools.fixed_pages import fixed_pages
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.loader.weights import Loader
from enfilade.runtime.models import model_class
from enfilade.runtime.rank.inputs import StepInputs, prepare_inputs
from enfilade.runtime.rank.round import Round
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.steps import Admission, Chunk, RowParams


def measure_stages(options: EngineOptions, context: int) -> StageTimes:
    """Rows have `context` tokens, and so has each prompt of a prefill."""
    config = resolve_alone(replace(options, pipeline_parallel_size=2))
    depth, _ = model_class(config.model.architecture).depth_and_width(config.model)
    front, back = (len(config.parallel_state(rank).layers(depth)) for rank in range(2))
    most, budget = -(-config.max_num_seqs // 2), config.max_num_batched_tokens
    counts = sorted({1, *(max(most // divisor, 1) for divisor in (8, 4, 2, 1))})
    sizes = sorted({2, *(max(budget // divisor, 2) for divisor in (64, 16, 4, 1))})
    with config.choosing_backend():
        first, last = (_Rank(config, rank, max(most, -(-budget // context)), context) for rank in range(2))
        layer: dict[str, Curve] = {}
        tail: dict[str, Curve] = {}
        for width in sorted({1, *(length + 1 for length in config.draft_lengths)}):
            layer[kind(width)] = each = [(rows, first.rounds(rows, width, False) / front) for rows in counts]
            for drafts in {True, width > 1}:
                extra = [(rows, last.rounds(rows, width, drafts) - back * seconds) for rows, seconds in each]
                tail[kind(width, drafts)] = extra
        prefill = [(size, first.prefill(size) / front) for size in sizes]
        return StageTimes(layer, tail, prefill, first.launching() / front)


class _Rank:
    """Its times are in seconds. No time depends on what the cache holds, so that is left as zeros."""

    def __init__(self, config: EngineConfig, rank: int, rows: int, context: int) -> None:
        self.config, self.context, self.device = config, context, torch.device(config.device)
        self.parallel = config.parallel_state(rank)
        loader = Loader(None, self.device, getattr(torch, config.dtype), config.options.seed, lambda _: None)
        stage = Stage.build(config, Alone(self.parallel), loader)
        longest = context + REPEATS + 2 * config.max_drafts + 4
        pages = fixed_pages(config, self.parallel, stage, longest, config.max_num_batched_tokens)
        self.round = Round(
            config, self.parallel, stage, rows, rows * pages.per_row, 0, self.device, pages.sliding_groups
        )
        for row in range(1, rows + 1):
            pages.assign(self.round.table, row)
        for name in stage.paged_state:
            self.round.state[name].zero_()

    def rounds(self, rows: int, width: int, drafts: bool) -> float:
        work = self._work(prepare_inputs(self._admit(rows), width, [], rows, drafts, self.device))
        renew = partial(self.round.table.rows.num_drafts[1:].fill_, width - 1)
        return measure(work, self.device, renew).microseconds / 1e6

    def prefill(self, tokens: int) -> float:
        sizes = [min(self.context, tokens - start) for start in range(0, tokens, self.context)]
        chunks = [Chunk(row, 0, size) for row, size in zip(self._admit(len(sizes)), sizes, strict=True)]
        return measure(self._work(prepare_inputs([], 1, chunks, 0, False, self.device)), self.device).microseconds / 1e6

    def launching(self) -> float:
        """The host's time for a step so small that the device keeps up with it."""
        work, times = self._work(prepare_inputs(self._admit(2), 1, [Chunk(SPARE_ROW, 0, 2)], 3, False, self.device)), []
        for _ in range(7):
            start = now(self.device)
            work()
            times.append(time.perf_counter() - start)
        return median(times)

    def _admit(self, rows: int) -> range:
        params, ids = RowParams(self.context, self.config.max_model_len, single=True), range(1, rows + 1)
        self.round.table.admit([Admission(row, 1, [0] * self.context, (), 0, (), params) for row in ids])
        self.round.table.rows.tokens.random_(self.config.model.vocab_size)
        return ids

    def _work(self, inputs: StepInputs) -> Callable[[], object]:
        specs = {} if self.parallel.is_first else self.round.stage.intermediates
        intermediates = {
            name: spec.zeros(inputs.plan.num_tokens, self.device).normal_() for name, spec in specs.items()
        }
        return partial(self.round.run, inputs, intermediates)
