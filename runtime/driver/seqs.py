"""What the driver knows of one answer, and the sizes that it schedules within."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from enfilade.runtime.cache_groups import CacheGroups
from enfilade.runtime.sampling.thinking_budget import ThinkingBudget
from enfilade.runtime.steps import RowParams


class Capacity(NamedTuple):
    """The sizes that the engine runs with, now that memory has been measured."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_pages: int
    page_size: int
    prefix_caching: bool
    num_snapshots: int = 0
    """Slots for snapshots of per-row state. If there are any, a prefix hit must end at a snapshot."""
    snapshot_bytes: int = 0
    """The size of one snapshot, on all ranks together."""
    feature_bytes: int = 0
    """The part of `snapshot_bytes` that holds the drafter's features. With zero, no snapshot has them."""
    feature_span: int = 0
    """How many positions a row's features cover. Zero if the drafter has none, or cannot do without them."""
    graph_tokens: int = 0
    """The most tokens in a step that has a prefill and runs as a CUDA graph."""
    groups: CacheGroups = CacheGroups()
    lookahead: int = 0
    """The positions after a step's own that the drafter writes to, in the full group's pages."""
    drafter_falls_behind: bool = False
    """Whether the drafter skips the rounds of steps that do not draft, and so has a `Backlog`."""

    def pages_for(self, tokens: int) -> int:
        """The pages that a sequence needs in order to cache this many tokens."""
        return self.groups.pool_pages(-(-tokens // self.page_size))

    def tokens_in(self, pages: int) -> int:
        """The tokens of context that pages stand for."""
        return self.groups.tokens_in(pages, self.page_size, self.max_model_len)


@dataclass(eq=False, slots=True)
class Seq:
    """One answer that is being generated. All its state can be recomputed from its confirmed tokens."""

    tokens: list[int]
    """The prompt, then the answer so far. A request's answers share this list and `page_keys` until each gets a row."""
    params: RowParams
    script: Sequence[int] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    """Becomes None with the first token, so that a recompute does not score the prompt again."""
    prompt_scores: list[Any] = field(default_factory=list)
    proposal: Sequence[int] = ()
    """The drafts for its next round."""
    scheduled_at: float | None = None
    caller: str = ""
    priority: int = 0
    allowed: bytes = b""
    """If it is `restricted`, its mask wherever no token is forced."""
    budget: ThinkingBudget | None = None

    # Prefix caching.
    salt: bytes = b""
    """The parent of its first page's key. Sequences share pages and snapshots only if their salts are equal."""
    page_keys: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None
    """How many tokens its first admission found in the cache."""
    published_pages: int = 0
    """How many of its leading pages it has found in the cache or offered to it."""
    favoured_pages: Sequence[range] = ()
    """The indices at which later hits are likely to need its sliding groups' pages."""
    snapshot_positions: list[int] = field(default_factory=list)
    """Where its prefill must end a chunk so that a snapshot can be taken, in rising order."""
    first_valid_position: int = 0
    """Its row has the drafter's features only from this position on."""

    # Its stay in a row.
    row: int = 0
    generation: int = 0
    """Numbers the admission, so that results from an earlier stay are ignored. Zero while it has no row."""
    pages: list[int] = field(default_factory=list)
    """Its page table in the full group."""
    bundles: list[int] = field(default_factory=list)
    """Its page tables in the sliding groups, from the index `first_bundle` on."""
    first_bundle: int = 0
    prefilled: int = 0
    """How many tokens are cached or scheduled for prefill. It decodes once this equals `prefill_end`."""
    prefill_end: int = 0
    steps_in_flight: int = 0
    """Steps in flight that sample it. Each will give it at least one token."""
    max_tokens_in_flight: int = 0
    """The tokens that those steps give it if every draft is accepted."""
    last_step: int = 0
    """The last step that sampled it."""
    drafted: bool = False
    """Whether that step was asked to propose drafts for it."""


class Progress(NamedTuple):
    """What one step added to a sequence."""

    seq: Seq
    tokens: list[int]
    finish: str | None
    scores: list[Any] | None = None
    drafts: Sequence[int] | None = None
    """The drafts that were verified. None for a prefill."""
    accepted: int = 0
