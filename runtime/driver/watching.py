"""What the engine shows of itself to a status page or to metrics."""

from typing import NamedTuple, Protocol

from enfilade.runtime.results import Output


class Stats(NamedTuple):
    """The first three are gauges. The rest count from the start."""

    running: int
    waiting: int
    used_pages: int
    steps: int
    preemptions: int
    prefix_cache_queries: int
    """In tokens, like the hits."""
    prefix_cache_hits: int
    generated_tokens: int
    draft_tokens: int
    accepted_tokens: int
    drafts_by_position: tuple[int, ...]
    accepted_by_position: tuple[int, ...]
    draft_length: int
    """The present one, which is a gauge too."""


class RankStatus(NamedTuple):
    rank: int
    stage: int
    shard: int
    node: str
    """Its machine's address."""
    device: str
    """cpu, or cuda:N with the card's number on that machine."""
    pid: int
    healthy: bool
    memory_bytes: int
    """On its card, or resident on the CPU."""
    timed_steps: int
    """A sample of its steps, since its process started."""
    step_seconds: float
    """What those took on its device."""


class Times(NamedTuple):
    """Of one answer, by `time.monotonic`. What has not happened is None."""

    arrived: float
    scheduled: float | None
    first_token: float | None
    previous_token: float | None
    """When the piece before this one had tokens."""
    now: float
    tokens: int
    """In the answer so far, with this piece's."""


class Watcher(Protocol):
    """It is called on the engine's thread, and must be quick."""

    def on_step(self, tokens: int) -> None:
        """A step was sent to the ranks, with this many token slots."""

    def on_piece(self, piece: Output, times: Times) -> None: ...
