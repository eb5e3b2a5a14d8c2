"""Builds each layout's stages from tensors with no data, and divides their memory as the engine would."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

import torch

from enfilade.kernels.backends import TRITON
from enfilade.launch.tools.bench.floor import rank_bytes
from enfilade.launch.tools.plan.gpus import Card
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import configure, gpu_dtype, gpu_route, stage_layers, with_tail
from enfilade.runtime.driver.startup import divide
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.inventory import tensor_bytes
from enfilade.runtime.loader.model_info import read_model_info
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.models import model_class
from enfilade.runtime.rank.memory import budget, kept_free
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.steps import Budget

FORMAT, VERSION = "enfilade-plan", 1
FLOOR_CONTEXT = 4096
_SHORTEST_CONTEXT = 4096
"""Unless a length is asked for, a layout fits if it holds one request of this many tokens."""
_SHORT_FLAGS = {"pipeline_parallel_size": "pp", "tensor_parallel_size": "tp", "expert_parallel_size": "ep"}

Only = tuple[int | None, int | None, int | None]


class _Rank(NamedTuple):
    """A stage's first shard, which has the most."""

    weights: int
    working: int
    budget: Budget


def make_plan(options: EngineOptions, gpus: int, name: str, card: Card, only: Only) -> dict[str, Any]:
    """The report, as it is written to JSON."""
    model = read_model_info(options.model, options.revision)
    dtype = gpu_dtype(options.dtype, model, gpu_route(options, name, card.has_bf16) == TRITON)
    base = configure(replace(options, expert_parallel_size=None), model, "cuda", 1, dtype)
    layouts = []
    for pp, tp, ep in _grids(gpus, model_class(model.architecture).has_experts, options, only):
        own = replace(
            options, pipeline_parallel_size=pp, tensor_parallel_size=tp, expert_parallel_size=ep if ep > 1 else None
        )
        try:
            config = replace(base, options=replace(own, block_size=base.options.block_size), tail_layers=0)
            found = _assess(with_tail(config), card)
        except ConfigError as error:
            found = {"refused": str(error)}
        if "longest_context" in found:
            found["command"] = _command(own)
        layouts.append({"pp": pp, "tp": tp, "ep": ep, **found})
    if not layouts:
        raise ConfigError(f"no layout of {gpus} cards has the sizes that --pp, --tp and --ep ask for")
    about = {"model": options.model, "dtype": base.dtype, "gpus": gpus, "gpu": name, "supported": True}
    limits = {"allowed_bytes": _allowed(base, card), "bytes_per_s": card.gigabytes_per_s * 1e9}
    return {"format": FORMAT, "version": VERSION, **about, **limits, "layouts": layouts}


def _grids(gpus: int, has_experts: bool, options: EngineOptions, only: Only) -> Iterator[tuple[int, int, int]]:
    for tp in range(gpus, 0, -1):
        for ep in range(1, tp + 1 if has_experts else 2):
            grid, every_shard = (gpus // tp, tp, ep), options.enable_expert_parallel and not only[2]
            wanted = all(asked in (None, size) for asked, size in zip(only, grid, strict=True))
            if gpus % tp == 0 and tp % ep == 0 and wanted and (ep == tp or not every_shard):
                yield grid


def _allowed(config: EngineConfig, card: Card) -> int:
    return int(card.gibibytes * 2**30 * config.options.gpu_memory_utilization)


def _rank(config: EngineConfig, rank: int, card: Card) -> _Rank:
    place = config.parallel_state(rank)
    stage = Stage.build(config, Mesh(place), Survey(getattr(torch, config.dtype)))
    # Twice the peak, as the engine keeps: graphs have a pool of their own.
    per_token = 2 * max(owner.token_bytes for owner in (stage.model, stage.drafter) if owner)
    weights, working = tensor_bytes(stage), per_token * config.max_num_batched_tokens + kept_free(config)
    spare = _allowed(config, card) - weights - working
    gathered = 2 * 4 * config.model.vocab_size * (place.tp + 1) // place.tp if place.is_last and place.tp > 1 else 0
    per_row = max(per_token, gathered) * (config.max_drafts + 1)
    return _Rank(weights, working, budget(config, place, stage, spare, per_row))


def _assess(config: EngineConfig, card: Card) -> dict[str, Any]:
    options, size = config.options, config.options.block_size
    firsts = range(0, config.num_ranks, options.tensor_parallel_size)
    ranks = [_rank(config, rank, card) for rank in firsts]
    budgets = [rank.budget for rank in ranks]
    rows, checkpoints, pages = divide(config, budgets)
    stages = [
        {"layers": layers, "weight_bytes": rank.weights, "working_bytes": rank.working}
        for layers, rank in zip(stage_layers(config), ranks, strict=True)
    ]

    def taken(b: Budget, rows: int, checkpoints: int, pages: int) -> tuple[int, int]:
        return (rows + 1) * b.row + checkpoints * b.row_state, (pages + 1) * b.page

    needed = -(-((options.max_model_len or min(config.max_model_len, _SHORTEST_CONTEXT)) - 1) // size)
    if pages < needed and (options.num_gpu_blocks_override or options.kv_cache_memory_bytes):
        raise ConfigError(f"the KV cache that is asked for holds only {pages * size} tokens")
    if (excess := max(sum(taken(b, rows, checkpoints, max(pages, needed))) - b.spare for b in budgets)) > 0:
        return {"stages": stages, "short_by_bytes": excess}
    for stage, b in zip(stages, budgets, strict=True):
        stage["row_bytes"], stage["cache_bytes"] = taken(b, rows, checkpoints, pages)
        stage["checkpoint_bytes"], stage["feature_bytes"] = checkpoints * b.row_state, checkpoints * b.features
    read = sum(sum(rank_bytes(config, rank, 1, min(FLOOR_CONTEXT, config.max_model_len))) for rank in firsts)
    return {
        "stages": stages,
        "max_num_seqs": rows,
        "checkpoints": checkpoints,
        "cache_tokens": pages * size,
        "longest_context": min(config.max_model_len, pages * size + 1),
        "step_bytes": read,
        "floor_ms": read / card.gigabytes_per_s / 1e6,
    }


def _command(options: EngineOptions) -> str:
    words = ["launch", "serve", options.model]
    for option in fields(options)[1:]:
        value, flag = getattr(options, option.name), _SHORT_FLAGS.get(option.name, option.name).replace("_", "-")
        if value == option.default:
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, Mapping) else str(value)]
    return shlex.join([*words, "--port", "8000", "--grpc-port", "50051"])
