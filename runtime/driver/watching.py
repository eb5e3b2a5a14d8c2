"""What the engine shows of itself to a status page or to metrics."""

from typing import NamedTuple, Protocol

from enfilade.runtime.driver.scheduler import Scheduler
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
    hits_with_features: int = 0
    """In admissions. Both are zero unless the drafter keeps features in its rows."""
    hits_without_features: int = 0
    checkpoints: int = 0
    """Those that are held now. A gauge, like their bytes on all ranks together."""
    checkpoint_bytes: int = 0
    checkpoint_evictions: int = 0
    failed_captures: int = 0
    failed_restores: int = 0


def read_stats(scheduler: Scheduler, open_answers: int, generated_tokens: int) -> Stats:
    """Safe on any thread."""
    totals, counts, checkpoints = scheduler.acceptance.totals, scheduler.cache.counts, scheduler.cache.checkpoints
    verified, accepted, running = tuple(totals.verified), tuple(totals.accepted), len(scheduler.running)
    return Stats(
        running=running,
        waiting=max(0, open_answers - running),
        used_pages=scheduler.pool.size - scheduler.pool.free,
        steps=scheduler.last_step,
        preemptions=scheduler.preemptions,
        prefix_cache_queries=scheduler.cache_queries,
        prefix_cache_hits=scheduler.cache_hits,
        generated_tokens=generated_tokens,
        draft_tokens=sum(verified),
        accepted_tokens=sum(accepted),
        drafts_by_position=verified,
        accepted_by_position=accepted,
        draft_length=scheduler.draft_length.length,
        hits_with_features=counts["hits_with_features"],
        hits_without_features=counts["hits_without_features"],
        checkpoints=checkpoints.count,
        checkpoint_bytes=checkpoints.size,
        checkpoint_evictions=checkpoints.evictions,
        failed_captures=counts["failed_captures"],
        failed_restores=counts["failed_restores"],
    )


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
