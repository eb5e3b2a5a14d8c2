"""Brings ranks from nothing to ready: load, measure memory, settle the sizes, capture."""

import logging
from collections.abc import Callable
from typing import Any

from enfilade.parallel.executor.actors import RayRanks
from enfilade.parallel.executor.group import LocalRank, RankGroup, WorkerSpec
from enfilade.parallel.executor.timeline import DRIVER
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.resolve import stage_layers
from enfilade.runtime.driver.acceptance import Acceptance
from enfilade.runtime.driver.capacity import fit
from enfilade.runtime.driver.draft_length import DraftLength
from enfilade.runtime.driver.loading_bar import Bar
from enfilade.runtime.driver.round_times import DrafterCost
from enfilade.runtime.driver.same_sums import SameSums
from enfilade.runtime.driver.same_weights import Reads, SameWeights
from enfilade.runtime.driver.seqs import Capacity
from enfilade.runtime.driver.watching import RankStatus
from enfilade.runtime.errors import CheckpointChanged, RankFailure
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.rank.reads import drafter_share
from enfilade.runtime.steps import Budget

_log = logging.getLogger("enfilade")
_SPARE_WARM_UP = "enfilade.runtime.rank.spare:warm_up"
_LOOKUP_SHARE = 0.02
"""What a drafter with no weights takes, as a share of a plain step."""


def make_ranks(
    config: EngineConfig, on_event: Callable[[int, str, Any], None], on_failure: Callable[[RankFailure], None]
) -> RankGroup:
    if not config.uses_ray:
        return LocalRank(on_event, on_failure)
    stages = config.options.pipeline_parallel_size
    return RayRanks(config.num_ranks, config.ranks_per_gpu, on_event, on_failure, stages, config.cluster)


def worker_spec(config: EngineConfig) -> WorkerSpec:
    options = config.options
    return WorkerSpec(options.worker_cls, config, _SPARE_WARM_UP if options.max_restarts else None)


def draft_length_for(config: EngineConfig) -> DraftLength:
    drafter, cost = config.speculative, DrafterCost(_LOOKUP_SHARE)
    if drafter and drafter.has_weights and len(config.draft_lengths) > 1:
        cost = DrafterCost(drafter_share(config), drafter.autoregressive)
    acceptance = Acceptance(config.max_drafts, drafter.name if drafter else "")
    stages = config.options.pipeline_parallel_size
    return DraftLength(config.draft_lengths, acceptance, stages, cost, proposed=config.drafts_proposed)


def bring_up(
    config: EngineConfig, ranks: RankGroup, bar: Bar, settle_sums: Callable[[], SameSums], reads: Reads | None = None
) -> tuple[Capacity, SameWeights, SameSums]:
    """With `reads`, the ranks must load just what those of an earlier engine did."""
    with bar:
        descriptions = ranks.call("load", timeout=config.options.start_timeout)
    weights = SameWeights(config, ranks, config.options.start_timeout, reads)
    weights.check()
    for status, description in zip(rank_status(config, ranks), descriptions, strict=True):
        where = f"stage {status.stage}, shard {status.shard}, on {status.node} {status.device}"
        _log.info("Rank %d is %s: %s, %s", status.rank, where, description, config.dtype)
    if config.options.pipeline_parallel_size > 1:
        _log.info("Layers on each stage: %s", ",".join(map(str, stage_layers(config))))
    if config.invariant:
        _log_invariance(config)
    if config.num_ranks > 1:
        _log_link_speeds(config, ranks)
    sums = settle_sums()
    budgets = [Budget(*budget) for budget in ranks.call("measure", timeout=config.options.start_timeout)]
    capacity = fit(config, budgets)
    _start_ranks(config, ranks, capacity)
    return capacity, weights, sums


def _log_invariance(config: EngineConfig) -> None:
    facts = ["Results are batch-invariant"]
    if config.options.expert_groups > 1:
        facts.append(f"each expert is whole on one shard (EP {config.options.expert_groups})")
    if config.options.fp8_activations and Quantization.of_target(config).asks_for_fp8_activations:
        facts.append("activations are never rounded to FP8")
    _log.info("; ".join(facts))


def _log_link_speeds(config: EngineConfig, ranks: RankGroup) -> None:
    for rank, speeds in enumerate(ranks.call("link_speeds", timeout=config.options.start_timeout)):
        if speeds:
            _log.info("Links of rank %d: %s", rank, ", ".join(f"{link} {gbs:.2f} GB/s" for link, gbs in speeds.items()))


def bring_back(
    config: EngineConfig, ranks: RankGroup, capacity: Capacity, weights: SameWeights, sums: SameSums
) -> None:
    """Make the ranks ready again after a restart. Only new ranks load, and none measures its memory."""
    ranks.timeline.enter(DRIVER, "connecting and loading")
    _load_again(config, ranks, weights)
    sums.restore()
    ranks.timeline.enter(DRIVER, "allocating, warming up and capturing")
    _start_ranks(config, ranks, capacity)


def bring_up_again(
    config: EngineConfig, ranks: RankGroup, capacity: Capacity, settle_sums: Callable[[], SameSums], reads: Reads | None
) -> tuple[Capacity, SameWeights, SameSums]:
    """For an engine that takes another's place. It keeps that one's sizes, so that every open request still fits."""
    weights = SameWeights(config, ranks, config.options.start_timeout, reads)
    _load_again(config, ranks, weights)
    sums = settle_sums()
    _start_ranks(config, ranks, capacity)
    return capacity, weights, sums


def _load_again(config: EngineConfig, ranks: RankGroup, weights: SameWeights) -> None:
    for problem in ranks.call("load_if_new", timeout=config.options.start_timeout):
        if problem:
            raise CheckpointChanged(problem)
    weights.check()


def _start_ranks(config: EngineConfig, ranks: RankGroup, capacity: Capacity) -> None:
    sizes = capacity.max_num_seqs, capacity.num_pages, capacity.num_snapshots, capacity.groups.sliding
    graphs = ranks.call("start", *sizes, timeout=config.options.start_timeout)
    tokens = capacity.tokens_in(capacity.num_pages)
    if capacity.groups.sliding:
        _log.info(
            "Sliding layers keep a window of %d tokens, so a request of %d tokens needs %d of the %d KV cache blocks",
            capacity.groups.window,
            capacity.max_model_len,
            capacity.pages_for(capacity.max_model_len - 1),
            capacity.num_pages,
        )
    _log.info("Ready: KV for %d tokens, %d requests at once, %d CUDA graphs", tokens, capacity.max_num_seqs, graphs[0])
    if isinstance(ranks, RayRanks):
        ranks.begin_serving(config.options.rank_timeout)


def rank_status(config: EngineConfig, ranks: RankGroup) -> list[RankStatus]:
    statuses = []
    for rank, (node, gpu, pid, healthy, vitals) in zip(range(config.num_ranks), ranks.members(), strict=False):
        parallel = config.parallel_state(rank)
        device = "cpu" if gpu is None else f"cuda:{gpu}"
        statuses.append(RankStatus(rank, parallel.stage, parallel.shard, node, device, pid, healthy, *vitals))
    return statuses
