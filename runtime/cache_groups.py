"""How layers with and without a sliding window share one pool of equal pages, as in vLLM's hybrid KV cache manager.

Layers form KV cache groups. Each group has its own page table, and a page holds the KV of one group's layers. Group 0
has the layers that attend to everything. The sliding layers are spread over as many groups as make the pages about
equally large, and those groups free the pages that the window has passed.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple


class CacheGroups(NamedTuple):
    """The default is one group of all layers, which frees nothing."""

    full: int = 1
    """How many groups keep the whole context. It is 0 if every layer slides."""
    sliding: int = 0
    """How many groups keep only a window."""
    window: int = 0
    """The widest window of their layers, in tokens."""
    span: int = 0
    """The most pages that a sequence needs in a sliding group: a window, and a prefill chunk after it."""

    @property
    def total(self) -> int:
        return self.full + self.sliding

    def pool_pages(self, context_pages: int) -> int:
        """How many of the pool's pages a sequence needs, if its tokens fill `context_pages`."""
        return self.full * context_pages + self.sliding * min(context_pages, self.span)

    def context_pages(self, pool_pages: int) -> int:
        """The inverse of `pool_pages`: how many pages of tokens one sequence can have in a pool of this size."""
        if pool_pages < self.total * self.span:
            return pool_pages // self.total
        return pool_pages - self.sliding * self.span if self.full else sys.maxsize

    def tokens_in(self, pool_pages: int, page_size: int, max_model_len: int) -> int:
        """The tokens of context that pages hold. With windows that depends on the requests: these are the longest."""
        context_pages = -(-max(max_model_len - 1, 1) // page_size)
        return pool_pages * context_pages * page_size // self.pool_pages(context_pages)


def pages_touched(tokens: int, page_size: int) -> int:
    """The most pages that a run of tokens lies in, wherever it starts."""
    return -(-(tokens - 1) // page_size) + 1


class Placement(NamedTuple):
    """Where one rank's sliding layers lie in their pages."""

    places: list[tuple[int, int]]
    """For each layer: which of the sliding groups it is in, and its offset in that group's pages."""
    page_bytes: int
    """The bytes that the fullest group needs."""


def place_layers(layer_bytes: Sequence[int], groups: int) -> Placement:
    """Spread layers evenly over groups. The largest go first, each to the group that is emptiest."""
    filled = [0] * groups
    places = {}
    for layer in sorted(range(len(layer_bytes)), key=lambda layer: -layer_bytes[layer]):
        group = filled.index(min(filled))
        places[layer] = group, filled[group]
        filled[group] += layer_bytes[layer]
    return Placement([places[layer] for layer in range(len(layer_bytes))], max(filled))
