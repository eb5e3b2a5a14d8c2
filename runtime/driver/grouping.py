"""Chooses the KV cache groups, which all ranks must share, from the layers that each rank reports."""

from enfilade.runtime.cache_groups import CacheGroups, pages_touched, place_layers
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.steps import Budget

_MAX_SLIDING_GROUPS = 16
"""Each costs a page table in every row, and some of the scheduler's time."""
_ASSURED_CHUNK = 512
"""A prefill always has sliding pages for a chunk of this many tokens. It takes more while the pool has them."""


def group_layers(config: EngineConfig, budgets: list[Budget]) -> tuple[CacheGroups, list[Budget]]:
    """The groups that waste the least memory, and the budgets with what a page and a row cost under them."""
    page_size = config.options.block_size
    window = max(budget.window for budget in budgets)
    chunk = max(min(_ASSURED_CHUNK, config.max_num_batched_tokens), config.max_drafts + 1)
    full = int(any(budget.full_layers for budget in budgets))
    most = min(max(len(budget.sliding_layers) for budget in budgets), _MAX_SLIDING_GROUPS)
    span = pages_touched(window - 1 + chunk, page_size)
    candidates = [CacheGroups()]
    if window < config.max_model_len:
        candidates += [CacheGroups(full, sliding, window, span) for sliding in range(1, most + 1)]

    def cost(groups: CacheGroups) -> int:
        """The bytes of a short request times those of the longest as it decodes, so that both count alike."""
        page = max(_under(groups, budget).page for budget in budgets)
        decoding = groups._replace(span=pages_touched(window, page_size))
        longest = decoding.pool_pages(-(-config.max_model_len // page_size))
        return (groups.total * page) * (longest * page)

    best = min(candidates, key=cost)
    return best, [_under(best, budget) for budget in budgets]


def _under(groups: CacheGroups, budget: Budget) -> Budget:
    if not groups.sliding:
        return budget
    page = max(budget.full_layers, place_layers(budget.sliding_layers, groups.sliding).page_bytes)
    return budget._replace(page=page, row=budget.row + groups.sliding * budget.page_table)
