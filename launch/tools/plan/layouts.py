"""Builds each layout's stages from tensors with no data, and divides their memory as the engine would."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from itertools import combinations
from typing import Any, NamedTuple

import torch

from enfilade.kernels.backends import TRITON
from enfilade.launch.tools.plan.fabric import Fabric, usual_fabric
from enfilade.launch.tools.plan.gpus import GpuSpec
from enfilade.launch.tools.plan.prediction import CONTEXT, Predictor, StageCost
from enfilade.launch.tools.plan.ranking import rank_layouts
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import ALIASES, EngineOptions
from enfilade.runtime.config.resolve import configure, gpu_backend, gpu_dtype, stage_layers, with_tail
from enfilade.runtime.driver.capacity import divide
from enfilade.runtime.driver.grouping import group_layers
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.inventory import contents, tensor_bytes
from enfilade.runtime.layers.moe import FusedMoE
from enfilade.runtime.loader.model_info import model_info_for
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.models import model_class
from enfilade.runtime.rank.memory import budget, kept_free, pipeline_bytes
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.steps import Budget

FORMAT, VERSION = "enfilade-plan", 1
_SHORTEST_CONTEXT = 4096
"""Unless a length is asked for, a layout fits if it holds one request of this many tokens."""
_SMALL_STEP, _SMALL_CONTEXT = 2048, 2048
"""The least --max-num-batched-tokens and --max-model-len that a plan suggests."""
_SHORT_FLAGS = {name: alias for alias, name in ALIASES.items()}

Only = tuple[int | None, int | None, int | None]
"""The PP, TP and EP that the user asked for. None is any."""


class _Rank(NamedTuple):
    """A stage's first shard, which takes the most memory."""

    weights: int
    working: int
    budget: Budget
    stage: Stage
    survey: Survey


def make_plan(
    options: EngineOptions,
    gpus: int,
    name: str,
    spec: GpuSpec,
    only: Only,
    server_flags: str = "",
    *,
    fabric: Fabric | None = None,
    rank_by: str = "latency",
    compare_replicas: bool = False,
) -> dict[str, Any]:
    """The report, as it is written to JSON. `server_flags` end each layout's command."""
    fabric = fabric or usual_fabric(spec, gpus, only[1])
    model = model_info_for(options)
    dtype: str
    if spec.device == "cpu":
        dtype = "float32" if options.dtype == "auto" else options.dtype
    else:
        dtype = gpu_dtype(options.dtype, model, gpu_backend(options, name, spec.has_bf16) == TRITON)
    base = configure(replace(options, expert_parallel_size=None), model, spec.device, int(spec.device != "cpu"), dtype)
    has_experts = model_class(model.architecture).has_experts(model)
    layouts = []
    for dp in (dp for dp in _divisors(gpus) if compare_replicas or dp == options.data_parallel_size):
        for pp, tp, ep in _grids(gpus // dp, has_experts, options, only):
            sizes: dict[str, Any] = {ALIASES["dp"]: dp, ALIASES["pp"]: pp, ALIASES["tp"]: tp}
            try:
                own = replace(options, **sizes, expert_parallel_size=ep if ep > 1 else None)
                config = replace(base, options=replace(own, block_size=base.options.block_size), tail_layers=0)
                found = _assess(config, spec, fabric.with_room_for(tp))
            except ConfigError as error:
                found = {"refused": str(error)}
            if "longest_context" in found:
                found["command"] = f"{_command(own)} {server_flags}".rstrip()
            layouts.append({"dp": dp, "pp": pp, "tp": tp, "ep": ep, **found})
    if not layouts:
        raise ConfigError(f"no layout of {gpus} GPUs has the sizes that --dp, --pp, --tp and --ep ask for")
    rank_layouts(layouts, rank_by)
    about = {"model": options.model, "dtype": base.dtype, "gpus": gpus, "gpu": name, "supported": True}
    limits = {"allowed_bytes": _allowed(base, spec), "bytes_per_s": spec.gigabytes_per_s * 1e9}
    links = {"nodes": list(fabric.nodes), "gpu_link": fabric.inside._asdict(), "network": fabric.across._asdict()}
    work = {"context": min(CONTEXT, base.max_model_len), "ranked_by": rank_by}
    return {"format": FORMAT, "version": VERSION, **about, **limits, **links, **work, "layouts": layouts}


def _assess(config: EngineConfig, spec: GpuSpec, fabric: Fabric) -> dict[str, Any]:
    """A layout's memory, and then its speed, or what would make it fit."""
    options, balanced = config.options, with_tail(config)
    ranks, shards = _first_shards(balanced, spec), options.tensor_parallel_size
    placed = fabric.place(options.data_parallel_size, options.pipeline_parallel_size, shards)
    found = _divide_memory(balanced, ranks)
    if "short_by_bytes" in found:
        return found | {"fits_with": _remedies(config, spec)}
    costs = [StageCost(balanced, i * shards, rank.stage, rank.survey) for i, rank in enumerate(ranks)]
    read = sum(sum(cost.reads(1, min(CONTEXT, config.max_model_len), 1)) for cost in costs)
    most_spread = max(placed, key=lambda nodes: len(set(nodes)))
    predictor = Predictor(balanced, costs, most_spread, spec, fabric)
    predicted = predictor.predict(found["max_num_seqs"], found["cache_tokens"])
    return found | {"step_bytes": read, "floor_ms": read / spec.gigabytes_per_s / 1e6, "predicted": predicted}


def _grids(gpus: int, has_experts: bool, options: EngineOptions, only: Only) -> Iterator[tuple[int, int, int]]:
    """Each (PP, TP, EP) that uses all the GPUs, and has the sizes that the user asked for."""
    _, _, asked_ep = only
    needs_ep_of_tp = options.enable_expert_parallel and not asked_ep
    if options.batch_invariant and has_experts:  # The engine keeps each expert whole, whatever is asked for.
        only, needs_ep_of_tp = (*only[:2], None), True
    for tp in _divisors(gpus)[::-1]:
        for ep in _divisors(tp) if has_experts else [1]:
            grid = gpus // tp, tp, ep
            is_asked_for = all(asked in (None, size) for asked, size in zip(only, grid, strict=True))
            if is_asked_for and (ep == tp or not needs_ep_of_tp):
                yield grid


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _allowed(config: EngineConfig, spec: GpuSpec) -> int:
    return int(spec.gibibytes * 2**30 * config.options.gpu_memory_utilization)


def _rank(config: EngineConfig, rank: int, spec: GpuSpec) -> _Rank:
    parallel = config.parallel_state(rank)
    survey = Survey(getattr(torch, config.dtype))
    stage = Stage.build(config, Mesh(parallel), survey)
    # Twice the peak, as the engine keeps: graphs have a pool of their own.
    per_token = 2 * max(owner.token_bytes for owner in (stage.model, stage.drafter) if owner)
    if stage.drafter:
        per_token += 2 * stage.drafter.tapped_bytes
    if config.invariant:
        per_token += 2 * _invariant_token_bytes(config, stage)
    weights = tensor_bytes(stage)
    working = per_token * config.max_num_batched_tokens + kept_free(config) + pipeline_bytes(config, parallel, stage)
    spare = _allowed(config, spec) - weights - working
    # Between its exchanges, a shard's sampler keeps a token's float32 scores. They count twice too.
    scores = 2 * 4 * parallel.vocab_share(config.model.vocab_size) if parallel.is_last and parallel.tp > 1 else 0
    per_row = max(per_token, scores) * (config.max_drafts + 1)
    return _Rank(weights, working, budget(config, parallel, stage, spare, per_row), stage, survey)


def _invariant_token_bytes(config: EngineConfig, stage: Stage) -> int:
    """What batch invariance adds to a model's `token_bytes`."""
    shards, itemsize = config.options.tensor_parallel_size, getattr(torch, config.dtype).itemsize
    _, hidden_size = stage.model.depth_and_width(config.model)
    float32_update = (4 - itemsize) * hidden_size
    # Beside the update, a pairwise all-reduce holds the pieces that it received, and their partial sums.
    exchanged = 7 * hidden_size if shards > 2 else 0
    widths = (layer.router.top_k * layer.experts.w2.shape[2] for layer in contents(stage, FusedMoE))
    whole_experts = max(widths, default=0) * itemsize * (shards - 1) // shards
    return float32_update + exchanged + whole_experts


def _first_shards(config: EngineConfig, spec: GpuSpec) -> list[_Rank]:
    return [_rank(config, rank, spec) for rank in range(0, config.num_ranks, config.options.tensor_parallel_size)]


def _divide_memory(config: EngineConfig, ranks: list[_Rank]) -> dict[str, Any]:
    options, page_size = config.options, config.options.block_size
    groups, budgets = group_layers(config, [rank.budget for rank in ranks])
    rows, snapshots, pages = divide(config, budgets, groups)
    cached_tokens = groups.context_pages(pages) * page_size  # Of one request.
    stages = [
        {"layers": layers, "weight_bytes": rank.weights, "working_bytes": rank.working}
        for layers, rank in zip(stage_layers(config), ranks, strict=True)
    ]

    def taken(memory: Budget, rows: int, snapshots: int, pages: int) -> tuple[int, int]:
        """The bytes of per-row state and of the KV cache, each with the spare one that padding uses."""
        return (rows + 1) * memory.row + snapshots * memory.row_state, (pages + 1) * memory.page

    context = options.max_model_len or min(config.max_model_len, _SHORTEST_CONTEXT)
    needed = groups.pool_pages(math.ceil((context - 1) / page_size))  # The last token is never cached.
    if pages < needed and (options.num_gpu_blocks_override or options.kv_cache_memory_bytes):
        raise ConfigError(f"the KV cache that is asked for holds only {cached_tokens} tokens")
    excess = max(sum(taken(memory, rows, snapshots, max(pages, needed))) - memory.spare for memory in budgets)
    if excess > 0:
        return {"stages": stages, "short_by_bytes": excess}
    longest = min(config.max_model_len, cached_tokens + 1)
    for stage, memory in zip(stages, budgets, strict=True):
        stage["request_cache_bytes"] = groups.pool_pages(math.ceil((longest - 1) / page_size)) * memory.page
        stage["row_bytes"], stage["cache_bytes"] = taken(memory, rows, snapshots, pages)
        stage["checkpoint_bytes"], stage["feature_bytes"] = snapshots * memory.row_state, snapshots * memory.features
    return {
        "stages": stages,
        "max_num_seqs": rows,
        "checkpoints": snapshots,
        "cache_tokens": groups.tokens_in(pages, page_size, longest),
        "longest_context": longest,
    }


def _remedies(config: EngineConfig, spec: GpuSpec) -> list[str]:
    """Sets of flags with which a layout would fit. They are all of those with the fewest flags."""
    options, context = config.options, config.options.max_model_len or min(config.max_model_len, _SHORTEST_CONTEXT)
    changes: dict[str, Any] = {}
    if not (options.quantization or config.model.raw.get("quantization_config")):
        changes["quantization"] = "fp8"
    if options.kv_cache_dtype != "fp8" and not model_class(config.model.architecture).packs_cache:
        changes["kv_cache_dtype"] = "fp8"
    if config.max_num_batched_tokens > _SMALL_STEP:
        changes["max_num_batched_tokens"] = _SMALL_STEP
    if context > _SMALL_CONTEXT:
        changes["max_model_len"] = _SMALL_CONTEXT

    def assess(changed: dict[str, Any]) -> dict[str, Any]:
        sizes = {name: value for name, value in changed.items() if name.startswith("max_")}
        try:
            smaller = with_tail(replace(config, options=replace(options, **changed), **sizes))
            return _divide_memory(smaller, _first_shards(smaller, spec))
        except ConfigError as error:
            return {"refused": str(error)}

    def fits(changed: dict[str, Any]) -> bool:
        return "longest_context" in assess(changed)

    def as_flags(changed: dict[str, Any]) -> str:
        """With as long a context as fits, among the powers of two."""
        while "max_model_len" in changed:
            longer = changed | {"max_model_len": 2 * changed["max_model_len"]}
            if longer["max_model_len"] >= context or not fits(longer):
                break
            changed = longer
        return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changed.items())

    if "short_by_bytes" in assess(changes):  # Then no part of them is enough.
        return []
    for count in range(1, len(changes) + 1):
        if found := [as_flags(some) for some in map(dict, combinations(changes.items(), count)) if fits(some)]:
            return found
    return []


def _command(options: EngineOptions) -> str:
    words = ["launch", "serve", options.model]
    for option in fields(options)[1:]:
        value = getattr(options, option.name)
        flag = _SHORT_FLAGS.get(option.name, option.name).replace("_", "-")
        if value == option.default:
            continue
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, Mapping) else str(value)]
    return shlex.join(words)
