"""The byte floor: the bytes that a step must read, and the speed at which the device can move them."""

import math
import time
from typing import NamedTuple

import psutil
import torch

from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.rank.reads import WeightReads, weight_reads
from enfilade.runtime.rank.stage import Stage


class StepBytes(NamedTuple):
    weights: int
    cache: int


def step_bytes(config: EngineConfig, batch: int, context: float) -> StepBytes:
    """The bytes on the critical path between two rounds of a request, with `context` tokens in each request.

    Stages run in turn, so they add up. A stage's shards run at once, so the largest counts. The other microbatches
    are in other stages meanwhile, so only the KV cache of the request's own microbatch counts.
    """
    pp, tp = config.options.pipeline_parallel_size, config.options.tensor_parallel_size
    rows = batch / min(batch, pp)
    stages = [
        max((rank_bytes(config, stage * tp + shard, rows, context) for shard in range(tp)), key=sum)
        for stage in range(pp)
    ]
    return StepBytes(*map(sum, zip(*stages, strict=True)))


def rank_bytes(config: EngineConfig, rank: int, rows: float, context: float) -> StepBytes:
    return stage_bytes(config, *weight_reads(config, rank, math.ceil(rows)), rows, context)


def stage_bytes(config: EngineConfig, stage: Stage, weights: WeightReads, rows: float, context: float) -> StepBytes:
    page_size, passes = config.options.block_size, config.drafter_passes
    cache = stage.model.cache_bytes(context, page_size)
    if stage.drafter:
        cache += passes * stage.drafter.cache_bytes(context, page_size)
    return StepBytes(weights.in_a_round(passes), round(rows * cache))


def copy_bandwidth(device: str, most_bytes: int = 2**31) -> float:
    """Bytes read plus bytes written in a second, at best, by copies far larger than any cache."""
    on_gpu = device == "cuda"
    free = torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available
    size, copies = (2**31, 10) if on_gpu else (2**29, 1)
    source = torch.arange(min(size, most_bytes, free // 4) // 4, dtype=torch.int32, device=device)
    target = source.clone()

    def now() -> float:
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def seconds() -> float:
        start = now()
        for _ in range(copies):
            target.copy_(source)
        return now() - start

    return 2 * copies * source.nbytes / min(seconds() for _ in range(8))
