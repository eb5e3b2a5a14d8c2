"""Brings ranks from nothing to ready: load, measure memory, settle the sizes, capture."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

from enfilade.parallel.actors import RayRanks
from enfilade.parallel.group import LocalRank, RankGroup
from enfilade.runtime.config import EngineConfig
from enfilade.runtime.driver.scheduler import Capacity
from enfilade.runtime.errors import ConfigError, RankFailure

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
            if kind == "to load":
                self._tasks[rank] = self.progress.add_task(f"Loading rank {rank}", total=size)
            else:
                self.progress.advance(self._tasks[rank], size)


def make_ranks(
    config: EngineConfig, on_event: Callable[[int, str, Any], None], on_failure: Callable[[RankFailure], None]
) -> RankGroup:
    if config.num_ranks == 1:
        return LocalRank(on_event, on_failure)
    return RayRanks(config.num_ranks, config.ranks_per_gpu, on_event, on_failure)


def bring_up(config: EngineConfig, ranks: RankGroup, bar: LoadingBar) -> Capacity:
    if config.options.show_progress:
        bar.progress.start()
    try:
        descriptions = ranks.call("load", timeout=_PHASE_TIMEOUT)
    finally:
        if config.options.show_progress:
            bar.progress.stop()
    for rank, description in enumerate(descriptions):
        place = config.place(rank)
        _log.info("Rank %d is stage %d, shard %d: %s, %s", rank, place.stage, place.shard, description, config.dtype)
    capacity = fit(config, ranks.call("measure", timeout=_PHASE_TIMEOUT))
    graphs = ranks.call("start", capacity.max_num_seqs, capacity.num_pages, timeout=_PHASE_TIMEOUT)
    tokens = capacity.num_pages * capacity.page_size
    _log.info("Ready: KV for %d tokens, %d requests at once, %d CUDA graphs", tokens, capacity.max_num_seqs, graphs[0])
    if isinstance(ranks, RayRanks):
        ranks.max_silence = config.options.rank_timeout
    return capacity


def fit(config: EngineConfig, budgets: list[tuple[int, int, int, bool]]) -> Capacity:
    """Rows are budgeted first, and by default take half of the spare memory at most. Pages get the rest."""
    options, size = config.options, config.options.block_size
    rows = options.max_num_seqs or max(
        1, min(config.max_num_seqs, *(spare // 2 // row for spare, row, _, _ in budgets))
    )
    if options.num_gpu_blocks_override:
        pages = options.num_gpu_blocks_override
    elif options.kv_cache_memory_bytes:
        pages = min(options.kv_cache_memory_bytes // page for _, _, page, _ in budgets)
    else:
        pages = min((spare - (rows + 1) * row) // page - 1 for spare, row, page, _ in budgets)
        pages = min(pages, 4 * rows * -(-config.max_model_len // size), 2**24)  # A tiny model needs no more.
    if pages < 1:
        raise ConfigError(
            "no memory is left for the KV cache; raise gpu_memory_utilization, lower max_num_seqs or "
            "max_num_batched_tokens, or use more ranks"
        )
    longest = pages * size + 1  # A sequence's last token needs no KV.
    if longest < config.max_model_len:
        if options.max_model_len:
            raise ConfigError(f"max_model_len is {options.max_model_len}, but the KV cache holds {pages * size} tokens")
        _log.warning("The KV cache holds less than the model's context, so max_model_len is %d", longest)
    # A prefix hit skips the steps that would have built per-row state.
    caching = options.enable_prefix_caching and not any(has_row_state for *_, has_row_state in budgets)
    return Capacity(min(config.max_model_len, longest), rows, config.max_num_batched_tokens, pages, size, caching)
