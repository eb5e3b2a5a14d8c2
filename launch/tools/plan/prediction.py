"""Predicts a layout's time for three kinds of work, from the bytes that it reads, multiplies and sends."""

import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from enfilade.launch.tools.floor import StepBytes, stage_bytes
from enfilade.launch.tools.plan.fabric import Fabric
from enfilade.launch.tools.plan.gpus import GpuSpec
from enfilade.parallel.stage_message import SMALLEST_SLICED
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.driver.chunking import prefill_budget
from enfilade.runtime.driver.seqs import Capacity
from enfilade.runtime.inventory import contents
from enfilade.runtime.layers.embedding import VocabParallelEmbedding
from enfilade.runtime.layers.linear import Linear, RowParallelLinear
from enfilade.runtime.layers.moe import FusedMoE
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.rank.reads import surveyed_reads
from enfilade.runtime.rank.stage import Stage

CONTEXT, BUSY_CONTEXT = 4096, 1024
"""The tokens of the one request of the latency and of the prefill, and of each request of the throughput."""
_MATMUL_SHARE = 0.55
"""Of the peak rate, attention and norms included. Qwen3-4B's prefill reaches it on an H100."""
_LAYER_SECONDS = 10e-6
"""What a layer's kernels take beyond their bytes, in that model's decode step. More shards do not shorten it."""
_CANDIDATE_BYTES = 10_000
"""What the shards exchange to sample one position."""
_ALL_EXPERTS = 512
"""A step of this many tokens is taken to read every expert."""


class StageCost:
    """The work of a stage's first shard."""

    def __init__(self, config: EngineConfig, rank: int, stage: Stage, survey: Survey) -> None:
        self._config, self._stage, self.parallel = config, stage, config.parallel_state(rank)
        self._weight_reads = cache(partial(surveyed_reads, config, self.parallel, stage, survey))
        depth, width = stage.model.depth_and_width(config.model)
        self.layers = len(self.parallel.layers(depth))
        self.update_bytes = width * (4 if config.invariant else getattr(torch, config.dtype).itemsize)
        self.stream_bytes = sum(spec.bytes for spec in stage.intermediates.values())
        """For each token, what goes to the next stage."""
        self.all_reduces = _count_all_reduces(stage.model) + self.parallel.is_first
        self.drafter_all_reduces = _count_all_reduces(stage) - _count_all_reduces(stage.model)
        self.layer_weights = _multiplied_weights(stage.model, self.parallel.ep)
        self.drafter_weights = _multiplied_weights(stage, self.parallel.ep) - self.layer_weights
        self.head_weights = _size(stage.model.head.table) if self.parallel.is_last else 0

    def reads(self, rows: float, context: float, tokens: float) -> StepBytes:
        """The bytes of a step of `tokens` tokens, from `rows` requests."""
        rounds = math.ceil(tokens / (self._config.max_drafts + 1)) if tokens < _ALL_EXPERTS else None
        return stage_bytes(self._config, self._stage, self._weight_reads(rounds), rows, context)


class _Work(NamedTuple):
    """One step."""

    rows: float
    context: float
    tokens: float
    decodes: bool = True


class _Leg(NamedTuple):
    """A stage or a link, in a step's trip. It is busy for `seconds`, and what it passes on arrives `delay` later."""

    seconds: float
    delay: float = 0
    compute: float = 0


class Predictor:
    """For one replica, whose stages are on `nodes`."""

    def __init__(
        self, config: EngineConfig, stages: Sequence[StageCost], nodes: Sequence[int], spec: GpuSpec, fabric: Fabric
    ) -> None:
        self._config, self._stages, self._nodes, self._spec, self._fabric = config, stages, nodes, spec, fabric
        self._shards, self._width = config.options.tensor_parallel_size, config.max_drafts + 1

    def predict(self, max_num_seqs: int, cache_tokens: int) -> dict[str, float]:
        """The figures of the plan's JSON. The throughput is that of all the replicas."""
        context, busy_context = (min(tokens, self._config.max_model_len) for tokens in (CONTEXT, BUSY_CONTEXT))
        requests = max(min(max_num_seqs, cache_tokens // busy_context), 1)
        latency, communication = self._latency(context)
        replicas = self._config.options.data_parallel_size
        return {
            "latency_ms": 1e3 * latency,
            "communication_ms": 1e3 * communication,
            "requests": replicas * requests,
            "tokens_per_s": replicas * self._rounds_per_second(requests, busy_context),
            "prefill_ms": 1e3 * self._prefill(context),
        }

    def _latency(self, context: int) -> tuple[float, float]:
        """The seconds of one request's round, and the part of them that is communication."""
        legs = self._legs(_Work(1, context, self._width))
        seconds = self._round_trip(legs)
        return seconds, seconds - sum(leg.compute for leg in legs)

    def _rounds_per_second(self, requests: int, context: int) -> float:
        """Each stage has a part of the requests at a time. The busiest leg sets the pace, or else the round trip."""
        microbatches = min(requests, len(self._stages))
        rows = min(requests / microbatches, self._config.max_num_batched_tokens / self._width)
        legs = self._legs(_Work(rows, context, rows * self._width))
        cycle = max(self._round_trip(legs), microbatches * max(leg.seconds for leg in legs))
        return microbatches * rows / cycle

    def _prefill(self, tokens: int) -> float:
        """The seconds to one prompt's first token. Its chunks, cut as by the scheduler, follow each other."""
        config, stages = self._config, len(self._stages)
        capacity = Capacity(config.max_model_len, 1, config.max_num_batched_tokens, 0, 1, False)
        free_at = [0.0] * (2 * stages - 1)
        done, now = 0, 0.0
        while done < tokens:
            size = min(tokens - done, prefill_budget(capacity, stages, tokens - done, 0, False))
            done, now = done + size, 0
            for i, leg in enumerate(self._legs(_Work(1, done, size, decodes=False))):
                free_at[i] = max(now, free_at[i]) + leg.seconds
                now = free_at[i] + leg.delay
        return now

    def _round_trip(self, legs: Sequence[_Leg]) -> float:
        """Through every stage, and the commit's way back to the first."""
        back = self._fabric.inside if self._nodes[0] == self._nodes[-1] else self._fabric.across
        return sum(leg.seconds + leg.delay for leg in legs) + (back.latency_s if len(legs) > 1 else 0)

    def _legs(self, work: _Work) -> list[_Leg]:
        legs = [self._stage(self._stages[0], work)]
        for stage, (before, node) in zip(self._stages[1:], pairwise(self._nodes), strict=True):
            legs += [self._hop(work.tokens * stage.stream_bytes, before != node), self._stage(stage, work)]
        return legs

    def _stage(self, stage: StageCost, work: _Work) -> _Leg:
        """Matmuls take as long as the slower of reading and multiplying. No collective overlaps them."""
        reads = stage.reads(work.rows, work.context, work.tokens)
        weights = stage.layer_weights + (stage.head_weights + stage.drafter_weights if work.decodes else 0)
        multiplying = 2 * weights * work.tokens / (_MATMUL_SHARE * self._spec.teraflops * 1e12)
        reading_weights, reading_cache = (size / (self._spec.gigabytes_per_s * 1e9) for size in reads)
        compute = max(multiplying, reading_weights) + reading_cache + stage.layers * _LAYER_SECONDS
        return _Leg(compute + self._collectives(stage, work), compute=compute)

    def _collectives(self, stage: StageCost, work: _Work) -> float:
        fabric, shards = self._fabric, self._shards
        seconds = stage.all_reduces * fabric.all_reduce(shards, work.tokens * stage.update_bytes)
        if not stage.parallel.is_first and (message := work.tokens * stage.stream_bytes) >= SMALLEST_SLICED:
            seconds += fabric.all_gather(shards, message)
        if stage.parallel.is_last:
            seconds += fabric.all_gather(shards, (work.tokens if work.decodes else 1) * _CANDIDATE_BYTES)
        if work.decodes and stage.drafter_all_reduces:
            passes = self._config.drafter_passes
            a_pass = stage.drafter_all_reduces * fabric.all_reduce(shards, work.tokens / passes * stage.update_bytes)
            seconds += passes * (a_pass + fabric.all_gather(shards, work.tokens / passes * _CANDIDATE_BYTES))
        return seconds

    def _hop(self, message: float, crosses_nodes: bool) -> _Leg:
        """Each shard sends its slice of a large message, and all of a small one."""
        own = message / self._shards if message >= SMALLEST_SLICED else message
        link, size = (self._fabric.across, own * self._shards) if crosses_nodes else (self._fabric.inside, own)
        return _Leg(size / link.bytes_per_s, link.latency_s)


def _count_all_reduces(owner: Any) -> int:
    return sum(1 for kind in (RowParallelLinear, FusedMoE) for _ in contents(owner, kind))


def _multiplied_weights(owner: Any, expert_groups: int) -> float:
    """How many of a rank's weights a token meets, but for the head's."""
    dense = sum(map(_size, contents(owner, Linear)))
    tables = sum(_size(embedding.table) for embedding in contents(owner, VocabParallelEmbedding))
    experts = 0.0
    for layer in contents(owner, FusedMoE):
        one = math.prod(layer.experts.w13.shape[1:]) + math.prod(layer.experts.w2.shape[1:])
        shared = sum(math.prod(matrix.shape) for matrix in layer.experts.shared or ())
        experts += one * layer.router.top_k / expert_groups + shared
    return dense - tables + experts


def _size(layer: Linear) -> int:
    return sum(math.prod(matrix.shape) for matrix in layer.matrices)
