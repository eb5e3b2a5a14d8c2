"""Brings ranks from nothing to ready: load, measure memory, settle the sizes, capture."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

from enfilade.parallel.executor.actors import RayRanks
from enfilade.parallel.executor.group import LocalRank, RankGroup
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.resolve import stage_layers
from enfilade.runtime.driver.same_weights import SameWeights
from enfilade.runtime.driver.seqs import Capacity
from enfilade.runtime.driver.watching import RankStatus
from enfilade.runtime.errors import ConfigError, RankFailure
from enfilade.runtime.steps import Budget

_log = logging.getLogger("enfilade")
_PHASE_TIMEOUT = 3600


class LoadingBar:
    """One bar for each rank, on standard error. With no terminal, only the full bars are printed."""

    def __init__(self, shown: bool) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TimeElapsedColumn()
        self.progress = Progress(*columns, console=Console(stderr=True), redirect_stdout=False, disable=not shown)
        self._tasks: dict[int, Any] = {}
        self._lock = threading.Lock()

    def on_event(self, rank: int, kind: str, size: int) -> None:
        with self._lock:
            if kind == "to load" and rank in self._tasks:
                self.progress.reset(self._tasks[rank])
            elif kind == "to load":
                self._tasks[rank] = self.progress.add_task(f"Loading rank {rank}", total=size)
            else:
                self.progress.advance(self._tasks[rank], size)


def make_ranks(
    config: EngineConfig, on_event: Callable[[int, str, Any], None], on_failure: Callable[[RankFailure], None]
) -> RankGroup:
    if config.num_ranks == 1 and not config.cluster:
        return LocalRank(on_event, on_failure)
    stages = config.options.pipeline_parallel_size
    return RayRanks(config.num_ranks, config.ranks_per_gpu, on_event, on_failure, stages, config.cluster)


def bring_up(config: EngineConfig, ranks: RankGroup, bar: LoadingBar) -> tuple[Capacity, SameWeights]:
    if config.options.show_progress:
        bar.progress.start()
    try:
        descriptions = ranks.call("load", timeout=_PHASE_TIMEOUT)
    finally:
        if config.options.show_progress:
            bar.progress.stop()
    weights = SameWeights(config, ranks, _PHASE_TIMEOUT)
    for at, description in zip(rank_status(config, ranks), descriptions, strict=True):
        where = f"stage {at.stage}, shard {at.shard}, on {at.node} {at.device}"
        _log.info("Rank %d is %s: %s, %s", at.rank, where, description, config.dtype)
    if config.options.pipeline_parallel_size > 1:
        _log.info("Layers on each stage: %s", ",".join(map(str, stage_layers(config))))
    if config.num_ranks > 1:
        _log_link_speeds(ranks)
    capacity = fit(config, [Budget(*budget) for budget in ranks.call("measure", timeout=_PHASE_TIMEOUT)])
    _start_ranks(config, ranks, capacity)
    return capacity, weights


def _log_link_speeds(ranks: RankGroup) -> None:
    for rank, speeds in enumerate(ranks.call("link_speeds", timeout=_PHASE_TIMEOUT)):
        if speeds:
            _log.info("Links of rank %d: %s", rank, ", ".join(f"{link} {gbs:.1f} GB/s" for link, gbs in speeds.items()))


def bring_back(config: EngineConfig, ranks: RankGroup, capacity: Capacity, weights: SameWeights) -> None:
    """After a restart. Only new ranks load, and none measures its memory."""
    for problem in ranks.call("load_if_new", timeout=_PHASE_TIMEOUT):
        if problem:
            raise ConfigError(problem)
    weights.check_rebuilt()
    _start_ranks(config, ranks, capacity)


def _start_ranks(config: EngineConfig, ranks: RankGroup, capacity: Capacity) -> None:
    graphs = ranks.call(
        "start", capacity.max_num_seqs, capacity.num_pages, capacity.num_checkpoints, timeout=_PHASE_TIMEOUT
    )
    tokens = capacity.num_pages * capacity.page_size
    _log.info("Ready: KV for %d tokens, %d requests at once, %d CUDA graphs", tokens, capacity.max_num_seqs, graphs[0])
    if isinstance(ranks, RayRanks):
        ranks.begin_serving(config.options.rank_timeout)


def rank_status(config: EngineConfig, ranks: RankGroup) -> list[RankStatus]:
    places = map(config.parallel_state, range(config.num_ranks))
    return [
        RankStatus(at.rank, at.stage, at.shard, node, "cpu" if card is None else f"cuda:{card}", pid, healthy, *vitals)
        for at, (node, card, pid, healthy, vitals) in zip(places, ranks.members(), strict=False)
    ]


def divide(config: EngineConfig, budgets: list[Budget]) -> tuple[int, int, int]:
    """The rows, checkpoints and pages. Pages get what the others leave.

    By default rows take half of the spare memory at most, and leave room for a `max_model_len` that was asked for.
    """
    options, size = config.options, config.options.block_size
    stateful = [budget for budget in budgets if budget.row_state]
    checkpoints = 0
    if stateful and options.enable_prefix_caching:
        allowed = options.prefix_checkpoint_bytes
        checkpoints = min((b.spare // 10 if allowed is None else allowed) // b.row_state for b in stateful)
        checkpoints = max(0, min(checkpoints, 4096))
    asked = -(-(options.max_model_len or 0) // size) + 1
    most = (min(b.spare // 2, b.spare - checkpoints * b.row_state - asked * b.page - b.row) // b.row for b in budgets)
    rows = options.max_num_seqs or max(1, min(config.max_num_seqs, *most))
    enough = min(4 * rows * -(-config.max_model_len // size), 2**24)  # A tiny model needs no more.
    if options.num_gpu_blocks_override:
        pages = options.num_gpu_blocks_override
    elif options.kv_cache_memory_bytes:
        pages = min((options.kv_cache_memory_bytes // b.page for b in budgets if b.page), default=enough)
    else:
        left = ((b.spare - (rows + 1) * b.row - checkpoints * b.row_state, b.page) for b in budgets)
        pages = min(enough, *(spare // max(page, 1) - 1 for spare, page in left))  # A stage may have no paged state.
    return rows, checkpoints, pages


def fit(config: EngineConfig, budgets: list[Budget]) -> Capacity:
    options, size = config.options, config.options.block_size
    rows, checkpoints, pages = divide(config, budgets)
    caching = options.enable_prefix_caching and (checkpoints > 0 or not any(b.row_state for b in budgets))
    if options.enable_prefix_caching and not caching:
        _log.warning(
            "There is no room for a checkpoint of per-row state, so the prefix cache is off. "
            "One takes %d bytes of prefix_checkpoint_bytes",
            max(b.row_state for b in budgets),
        )
    if pages < 1:
        copies = "prefix_checkpoint_bytes, " if checkpoints else ""
        raise ConfigError(
            f"no memory is left for the KV cache; raise gpu_memory_utilization, lower {copies}max_num_seqs or "
            "max_num_batched_tokens, or use more ranks"
        )
    longest = pages * size + 1  # A sequence's last token needs no KV.
    if longest < config.max_model_len:
        if options.max_model_len:
            raise ConfigError(f"max_model_len is {options.max_model_len}, but the KV cache holds {pages * size} tokens")
        _log.warning("The KV cache holds less than the model's context, so max_model_len is %d", longest)
    sizes = (min(config.max_model_len, longest), rows, config.max_num_batched_tokens, pages, size, caching, checkpoints)
    whole, features = sum(b.row_state for b in budgets), sum(b.features for b in budgets)
    return Capacity(*sizes, whole, features, max(b.feature_span for b in budgets), budgets[0].graph_tokens)
