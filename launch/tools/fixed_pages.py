"""Page tables that never change, for the tools that run one rank with no scheduler."""

from typing import NamedTuple

from enfilade.parallel.topology import ParallelState
from enfilade.runtime.cache_groups import pages_touched
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.driver.grouping import group_layers
from enfilade.runtime.rank.memory import budget
from enfilade.runtime.rank.rows import RowTable
from enfilade.runtime.rank.stage import Stage


class FixedPages(NamedTuple):
    """A row has its own run of the pool's pages. In a sliding group it cycles through a few of them."""

    context: int
    """The entries in each of a row's page tables."""
    full: int
    """A row's pages in the full group."""
    sliding_groups: int
    cycle: int
    """A row's pages in each sliding group."""
    page_bytes: int

    @property
    def per_row(self) -> int:
        return self.full + self.sliding_groups * self.cycle

    def assign(self, table: RowTable, row: int) -> None:
        """Pages descend, so that no kernel can get by without the table."""
        pages = range(row * self.per_row, 0, -1)
        sliding = pages[self.full : self.per_row]
        bundles = [(row, i, sliding[i % self.cycle :: self.cycle]) for i in range(self.context)] if sliding else []
        table.add_pages([(row, i, pages[i]) for i in range(self.full)], bundles)


def fixed_pages(config: EngineConfig, parallel: ParallelState, stage: Stage, tokens: int, chunk: int) -> FixedPages:
    """For rows of `tokens`, of which a step writes `chunk` at most. The groups are those that suit this stage."""
    page_size = config.options.block_size
    groups, (sizes,) = group_layers(config, [budget(config, parallel, stage, 0, 0)])
    context = -(-tokens // page_size)
    cycle = min(context, pages_touched(groups.window - 1 + chunk, page_size))
    return FixedPages(context, groups.full * context, groups.sliding, cycle, sizes.page)
