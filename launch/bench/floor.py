"""The byte floor: the bytes that a step must read, and the speed at which the device can move them."""

import time
from dataclasses import replace
from typing import NamedTuple

import psutil
import torch

from enfilade.parallel.collectives import Mesh
from enfilade.parallel.layers import VocabTable
from enfilade.runtime.checkpoint.weights import Survey
from enfilade.runtime.config import EngineConfig
from enfilade.runtime.rank.stage import Stage


class StepBytes(NamedTuple):
    weights: int
    cache: int


def step_bytes(config: EngineConfig, batch: int, context: float) -> StepBytes:
    """What is read, one byte after another, between two rounds of a row, with `context` tokens in each row.

    Stages run in turn, so they add up. A stage's shards run at once, so the largest counts. The other microbatches
    are in other stages meanwhile, so only the cache of the row's own counts.
    """
    pp, tp = config.options.pipeline_parallel_size, config.options.tensor_parallel_size
    rows = batch / min(batch, pp)
    stages = [
        max((_rank_bytes(config, stage * tp + shard, rows, context) for shard in range(tp)), key=sum)
        for stage in range(pp)
    ]
    return StepBytes(*map(sum, zip(*stages, strict=True)))


def _rank_bytes(config: EngineConfig, rank: int, rows: float, context: float) -> StepBytes:
    mesh, dtype = Mesh(config.place(rank)), getattr(torch, config.dtype)
    whole, target = Survey(dtype), Survey(dtype)
    stage = Stage.build(config, mesh, whole)
    Stage.build(replace(config, speculative=None), mesh, target)
    # A vocabulary table is only looked up, except as the head. A drafter that has weights reads the head again.
    tables = _table_bytes(stage.model)
    weights = whole.bytes - sum(tables) - (sum(_table_bytes(stage.drafter)) if stage.drafter else 0)
    if mesh.place.is_last:
        weights += max(tables) * (2 if whole.bytes > target.bytes else 1)
    per_token = sum(spec.bytes for spec in stage.paged_state.values()) / config.options.block_size
    per_row = sum(spec.bytes for spec in stage.row_state.values())
    return StepBytes(weights, round(rows * (context * per_token + per_row)))


def _table_bytes(owner: object) -> list[int]:
    """The size of each distinct vocabulary table, without the padding of the last shard."""
    tables = {value for value in vars(owner).values() if isinstance(value, VocabTable)}
    return [table.weight[: max(table.vocab_size - table.first_id, 0)].nbytes for table in tables]


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written in a second, at best, by copies far larger than any cache."""
    on_gpu = device == "cuda"
    free = torch.cuda.mem_get_info()[0] if on_gpu else psutil.virtual_memory().available
    size, copies = (2**31, 10) if on_gpu else (2**29, 1)
    source = torch.arange(min(size, free // 4) // 4, dtype=torch.int32, device=device)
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
