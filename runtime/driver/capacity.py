"""Divides the ranks' spare memory among snapshots, rows and pages. The tightest rank decides each number."""

import logging

from enfilade.runtime.cache_groups import CacheGroups
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.driver.grouping import group_layers
from enfilade.runtime.driver.seqs import Capacity
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.steps import Budget

_log = logging.getLogger("enfilade")
_MAX_SNAPSHOTS = 4096
_MAX_PAGES = 2**24


def fit(config: EngineConfig, budgets: list[Budget]) -> Capacity:
    """The sizes to run with, given each rank's budget. Raises a `ConfigError` if the options do not fit."""
    options = config.options
    groups, budgets = group_layers(config, budgets)
    rows, snapshots, pages = divide(config, budgets, groups)
    needs_snapshots = any(budget.row_state for budget in budgets)
    caching = options.enable_prefix_caching and (snapshots > 0 or not needs_snapshots)
    if options.enable_prefix_caching and not caching:
        _log.warning(
            "There is no room for a snapshot of per-row state, so the prefix cache is off. "
            "One takes %d bytes of prefix_checkpoint_bytes",
            max(budget.row_state for budget in budgets),
        )
    if pages < groups.total and options.num_gpu_blocks_override:
        raise ConfigError(
            f"num_gpu_blocks_override is {pages}, but a request needs a block in each of {groups.total} KV cache groups"
        )
    if pages < groups.total:
        snapshot_option = "prefix_checkpoint_bytes, " if snapshots else ""
        raise ConfigError(
            f"no memory is left for the KV cache; raise gpu_memory_utilization, lower {snapshot_option}max_num_seqs or "
            "max_num_batched_tokens, or use more ranks"
        )
    cached_tokens = groups.context_pages(pages) * options.block_size
    longest = cached_tokens + 1  # A sequence's last token needs no KV.
    if longest < config.max_model_len:
        if options.max_model_len:
            raise ConfigError(
                f"max_model_len is {options.max_model_len}, but the KV cache holds {cached_tokens} tokens"
            )
        _log.warning("The KV cache holds less than the model's context, so max_model_len is %d", longest)
    return Capacity(
        max_model_len=min(config.max_model_len, longest),
        max_num_seqs=rows,
        max_num_batched_tokens=config.max_num_batched_tokens,
        num_pages=pages,
        page_size=options.block_size,
        prefix_caching=caching,
        num_snapshots=snapshots,
        snapshot_bytes=sum(budget.row_state for budget in budgets),
        feature_bytes=sum(budget.features for budget in budgets),
        feature_span=max(budget.feature_span for budget in budgets),
        graph_tokens=budgets[0].graph_tokens,
        groups=groups,
        lookahead=max(budget.lookahead for budget in budgets),
        drafter_falls_behind=budgets[-1].drafter_falls_behind,
    )


def divide(config: EngineConfig, budgets: list[Budget], groups: CacheGroups) -> tuple[int, int, int]:
    """The numbers of rows, snapshots and pages. Every rank also holds the spare row and page 0, for padding."""
    snapshots = _num_snapshots(config, budgets)
    rows = config.options.max_num_seqs or _default_rows(config, budgets, groups, snapshots)
    return rows, snapshots, _num_pages(config, budgets, groups, rows, snapshots)


def _num_snapshots(config: EngineConfig, budgets: list[Budget]) -> int:
    """By default they take a tenth of the spare memory."""
    stateful = [budget for budget in budgets if budget.row_state]
    if not stateful or not config.options.enable_prefix_caching:
        return 0
    asked = config.options.prefix_checkpoint_bytes
    most = _MAX_SNAPSHOTS
    for budget in stateful:
        allowed = budget.spare // 10 if asked is None else asked
        most = min(most, allowed // budget.row_state)
    return max(0, most)


def _default_rows(config: EngineConfig, budgets: list[Budget], groups: CacheGroups, snapshots: int) -> int:
    """Rows take half of the spare memory at most, and leave room for a `max_model_len` that was asked for."""
    pages = groups.pool_pages(-(-(config.options.max_model_len or 0) // config.options.block_size)) + 1
    most = config.max_num_seqs
    for budget in budgets:
        left = budget.spare - snapshots * budget.row_state - pages * budget.page - budget.row
        most = min(most, min(budget.spare // 2, left) // budget.row)
    return max(1, most)


def _num_pages(config: EngineConfig, budgets: list[Budget], groups: CacheGroups, rows: int, snapshots: int) -> int:
    """By default pages get what the others leave."""
    options = config.options
    if options.num_gpu_blocks_override:
        return options.num_gpu_blocks_override
    pages_per_row = -(-config.max_model_len // options.block_size) * groups.total
    most = min(4 * rows * pages_per_row, _MAX_PAGES)  # A tiny model needs no more.
    if options.kv_cache_memory_bytes:
        return min((options.kv_cache_memory_bytes // budget.page for budget in budgets if budget.page), default=most)
    for budget in budgets:
        left = budget.spare - (rows + 1) * budget.row - snapshots * budget.row_state
        most = min(most, left // max(budget.page, 1) - 1)  # A stage may have no paged state.
    return most
