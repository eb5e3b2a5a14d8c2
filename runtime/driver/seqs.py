"""What the driver knows of one answer, and the sizes that it schedules within."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from enfilade.runtime.steps import RowParams

STRIKES = 3
"""A sequence that is in flight at this many failures of the ranks, and gets no further in between, is their cause."""


class Capacity(NamedTuple):
    """The sizes that the engine runs with, now that memory has been measured."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_pages: int
    page_size: int
    prefix_caching: bool
    num_checkpoints: int = 0
    """Copies of per-row state. With any, a prefix hit must end at one."""
    checkpoint_bytes: int = 0
    """The size of one, on all ranks together."""
    feature_bytes: int = 0
    """The part of that which is the drafter's features. With zero, no checkpoint has them."""
    feature_span: int = 0
    """How many positions a row's features cover. Zero if the drafter has none, or cannot do without them."""
    graph_tokens: int = 0
    """`Budget.graph_tokens`"""


@dataclass(eq=False, slots=True)
class Seq:
    """One answer in the making. Its confirmed tokens are the only state that matters: all else can be recomputed."""

    tokens: list[int]
    """The answers of a request share this list, and `keys`, until each gets a row."""
    params: RowParams
    script: Sequence[int] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    """Becomes None with the first token."""
    prompt_scores: list[Any] = field(default_factory=list)
    cached_tokens: int | None = None
    keys: list[bytes] = field(default_factory=list)
    salt: bytes = b""
    """The parent of its first page's key. Sequences share pages and checkpoints only if theirs are equal."""
    proposal: Sequence[int] = ()
    """The drafts for its next round."""
    watched: Sequence[int] | None = None
    """A proposal that is being compared with the tokens that follow it, whether or not it is verified."""
    matched: int = 0

    # These describe its stay in a row.
    row: int = 0
    generation: int = 0
    pages: list[int] = field(default_factory=list)
    published: int = 0
    prefilled: int = 0
    prefill_end: int = 0
    cuts: list[int] = field(default_factory=list)
    """The positions, in order, at which its prefill stops for a checkpoint."""
    rounds: int = 0
    """Steps in flight that will each give it a token at least."""
    reach: int = 0
    """The most tokens that those steps can give it."""
    last_round: int = 0
    drafted: bool = False
    """Whether its last round was to leave drafts."""

    scheduled_at: float | None = None
    strikes: tuple[int, ...] = ()
    """The numbers of the restarts before which it was in flight."""
    danger: int = 0
    """Its strikes are forgotten once it is longer than this."""
    floor: int = 0
    """Its row has no features of the positions below this."""
    masks: Sequence[bytes] = ()
    """What its grammar allows next, and after each of those drafts. Empty while they are being computed."""


class Progress(NamedTuple):
    """What one step added to a sequence."""

    seq: Seq
    tokens: list[int]
    finish: str | None
    scores: list[Any] | None = None
    drafts: Sequence[int] | None = None
    """Those that were verified. None for a prefill."""
    accepted: int = 0
