"""What the engine shows of itself to a status page or to metrics."""

from typing import Literal, NamedTuple, Protocol

from enfilade.runtime.driver.scheduler import Scheduler
from enfilade.runtime.driver.seqs import Capacity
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
    """The draft length in use now, which is a gauge too."""
    hits_with_features: int = 0
    """This and the next count admissions. Both are zero unless the drafter keeps features in its rows."""
    hits_without_features: int = 0
    checkpoints: int = 0
    """The snapshots of per-row state that are held now. A gauge, like their bytes on all ranks together."""
    checkpoint_bytes: int = 0
    checkpoint_evictions: int = 0
    failed_captures: int = 0
    failed_restores: int = 0


def read_stats(scheduler: Scheduler, open_answers: int, generated_tokens: int) -> Stats:
    """Safe on any thread."""
    counts = scheduler.cache.counts
    snapshots = scheduler.cache.snapshots
    drafts = scheduler.draft_length.acceptance.totals
    verified = tuple(drafts.verified)
    accepted = tuple(drafts.accepted)
    running = len(scheduler.running)
    return Stats(
        running=running,
        waiting=max(0, open_answers - running),
        used_pages=scheduler.pool.size - scheduler.pool.free,
        steps=scheduler.last_step,
        preemptions=scheduler.preemptions,
        prefix_cache_queries=counts["prefix_cache_queries"],
        prefix_cache_hits=counts["prefix_cache_hits"],
        generated_tokens=generated_tokens,
        draft_tokens=sum(verified),
        accepted_tokens=sum(accepted),
        drafts_by_position=verified,
        accepted_by_position=accepted,
        draft_length=scheduler.draft_length.length,
        hits_with_features=counts["hits_with_features"],
        hits_without_features=counts["hits_without_features"],
        checkpoints=snapshots.count,
        checkpoint_bytes=snapshots.size,
        checkpoint_evictions=snapshots.evictions,
        failed_captures=counts["failed_captures"],
        failed_restores=counts["failed_restores"],
    )


def cache_usage(stats: Stats, capacity: Capacity) -> float:
    """The share of one replica's pages that are in use. `capacity` may be that of a smaller replica."""
    return min(stats.used_pages / capacity.num_pages, 1.0)


class RankStatus(NamedTuple):
    rank: int
    stage: int
    shard: int
    node: str
    """Its machine's address."""
    device: str
    """cpu, or cuda:N with the GPU's number on that machine."""
    pid: int
    healthy: bool
    memory_bytes: int
    """On its GPU, or resident on the CPU."""
    timed_steps: int
    """How many of its steps have been timed since its process started. On a GPU they are a sample."""
    step_seconds: float
    """The time that those steps took on its device."""
    sent_bytes: int
    """Of the tensors that it has sent to the next stage, since its process started."""


class ReplicaStatus(NamedTuple):
    number: int
    pid: int
    """Its engine's process, on the server's machine, or 0 while it has none."""
    state: Literal["starting", "serving", "recovering", "failed"]
    """While it is "recovering", its ranks are being rebuilt. One that has "failed" is not started again."""
    trouble: str
    engine_restarts: int
    restarts: int
    """How often its ranks have been rebuilt."""
    stats: Stats
    """The counts go on across restarts."""
    ranks: list[RankStatus]


class Times(NamedTuple):
    """The times of one answer, by `time.monotonic`. What has not happened is None."""

    arrived: float
    scheduled: float | None
    first_token: float | None
    previous_token: float | None
    """When the last earlier piece with tokens was sent."""
    now: float
    tokens: int
    """The tokens in the answer so far, including this piece's."""
    n: int = 1
    """This and the next two are its request's."""
    max_tokens: int | None = None
    caller: str = ""
    replica: int = 0


class Watcher(Protocol):
    """It is called on the engine's thread, and must be quick."""

    def on_step(self, tokens: int, replica: int = 0) -> None:
        """A step was sent to a replica's ranks, with this many token slots."""

    def on_piece(self, piece: Output, times: Times) -> None: ...
