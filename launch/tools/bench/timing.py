"""Times a batch in the engine, from the moments at which its tokens reach the caller."""

import queue
import random
import time
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, median, median_low
from typing import NamedTuple

from enfilade.runtime.driver.requests import Request
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.replicas.client import EngineClient
from enfilade.runtime.results import Output, PositionCounts
from enfilade.runtime.sampling.params import SamplingParams


class Arrival(NamedTuple):
    seconds: float
    """Since the batch was submitted."""
    tokens: int
    """How many of its answer's tokens the row has by now."""
    drafts: int = 0
    """How many this round verified."""
    accepted: int = 0
    cached: int = 0
    """How many of its prompt's tokens came from the prefix cache."""


class Timing(NamedTuple):
    step_ms: float
    mean_step_ms: float
    timed_steps: int
    tokens_per_step: float
    mean_context: float
    first_token_ms: float
    decode_tokens_per_s: float
    overall_tokens_per_s: float
    drafting_share: float
    """Of the timed steps, those that verified drafts."""
    accepted_by_position: list[float]
    median_drafts: int
    """How many drafts the median step verified."""


def arrival_of(piece: Output, earlier: Sequence[Arrival], start: float) -> Arrival:
    tokens = (earlier[-1].tokens if earlier else 0) + len(piece.token_ids)
    return Arrival(time.perf_counter() - start, tokens, piece.draft_tokens, piece.accepted_tokens, piece.cached_tokens)


def run_batch(
    engine: EngineClient,
    batch: int,
    context: int,
    max_tokens: int,
    generator: random.Random,
    *,
    cached: bool = False,
    temperature: float = 0,
    top_p: float = 1,
) -> list[list[Arrival]]:
    """Generate from random prompts, and return what arrived for each row and when. Only `cached` lets them hit."""
    params = SamplingParams(temperature=temperature, top_p=top_p, max_tokens=max_tokens, ignore_eos=True)
    ids = range(engine.config.model.vocab_size)
    requests = [Request(generator.choices(ids, k=context), params) for _ in range(batch)]
    rows: dict[str, list[Arrival]] = {request.request_id: [] for request in requests}
    ended: queue.SimpleQueue[Output] = queue.SimpleQueue()

    def sink(piece: Output) -> None:
        row = rows[piece.request_id]
        row.append(arrival_of(piece, row, start))
        if piece.finish_reason:
            ended.put(piece)

    if not cached:
        engine.reset_prefix_cache()
    start = time.perf_counter()
    engine.submit(requests, sink, bounded=False)
    for _ in requests:
        if error := ended.get().error:
            raise error
    return list(rows.values())


def summarise(rows: Sequence[Sequence[Arrival]], context: int) -> Timing:
    """A step is the time between two arrivals in one row. It counts if every row was decoding throughout."""
    opens = max(row[0].seconds for row in rows)
    closes = min(row[-1].seconds for row in rows)
    steps = [(a, b) for row in rows for a, b in pairwise(row) if a.seconds >= opens and b.seconds <= closes]
    if not steps:
        raise ConfigError(f"the {len(rows)} rows never decoded together; raise --output-len")
    seconds = [b.seconds - a.seconds for a, b in steps]
    tokens_per_step = fmean(b.tokens - a.tokens for a, b in steps)
    counts = PositionCounts()
    for _, arrival in steps:
        counts.add(arrival.drafts, arrival.accepted)
    return Timing(
        step_ms=1e3 * median(seconds),
        mean_step_ms=1e3 * fmean(seconds),
        timed_steps=round(len(steps) / len(rows)),
        tokens_per_step=tokens_per_step,
        mean_context=context + fmean(a.tokens for a, _ in steps),
        first_token_ms=1e3 * median(row[0].seconds for row in rows),
        decode_tokens_per_s=len(rows) * tokens_per_step / fmean(seconds),
        overall_tokens_per_s=sum(row[-1].tokens for row in rows) / max(row[-1].seconds for row in rows),
        drafting_share=fmean(b.drafts > 0 for _, b in steps),
        accepted_by_position=counts.shares(),
        median_drafts=median_low(b.drafts for _, b in steps),
    )
