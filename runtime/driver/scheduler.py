"""Decides what each step runs. Plain Python: steps go out, results come in, and a test can play the ranks.

The device owns each row's true length, and the scheduler hears of it up to PP + 1 steps late. So it reserves pages
as if every draft in flight will be accepted, and stops scheduling a row that must have finished even if none is.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from enfilade.runtime.driver.pages import PagePool, page_key
from enfilade.runtime.steps import Admission, Chunk, Outcome, RowParams, Step, StepResult

_MAX_PASSED_OVER = 64


class Capacity(NamedTuple):
    """The sizes that the engine runs with, now that memory has been measured."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_pages: int
    page_size: int
    prefix_caching: bool


@dataclass(eq=False, slots=True)
class Seq:
    """One answer in the making. Its confirmed tokens are the only state that matters: all else can be recomputed."""

    tokens: list[int]
    params: RowParams
    script: Sequence[int] = ()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    """Becomes None with the first token."""
    prompt_scores: list[Any] = field(default_factory=list)
    cached_tokens: int | None = None
    keys: list[bytes] = field(default_factory=list)

    # These describe its stay in a row.
    row: int = 0
    generation: int = 0
    pages: list[int] = field(default_factory=list)
    published: int = 0
    prefilled: int = 0
    prefill_end: int = 0
    rounds: int = 0
    """Steps in flight that will each give it a token at least."""
    reach: int = 0
    """The most tokens that those steps can give it."""
    last_round: int = 0


class Progress(NamedTuple):
    seq: Seq
    outcome: Outcome
    scores: list[Any] | None


class Scheduler:
    def __init__(self, capacity: Capacity, stages: int, max_drafts: int) -> None:
        self.capacity, self._stages, self._max_drafts = capacity, stages, max_drafts
        self.pool = PagePool(capacity.num_pages)
        self.waiting: OrderedDict[Seq, None] = OrderedDict()
        self.running: dict[Seq, None] = {}  # The oldest first.
        self.in_flight: deque[tuple[Step, list[tuple[Seq, int]]]] = deque()
        self.last_step = self.preemptions = self.cache_queries = self.cache_hits = 0
        self._rows = list(range(capacity.max_num_seqs, 0, -1))
        self._generation = 0

    def add(self, seq: Seq) -> None:
        self.waiting[seq] = None

    def remove(self, seq: Seq) -> None:
        """Its row and pages are free at once: every stage runs steps in order, so old writes land before new ones."""
        self.waiting.pop(seq, None)
        if seq in self.running:
            del self.running[seq]
            self.pool.release(seq.pages)
            self._rows.append(seq.row)
            seq.pages, seq.generation = [], 0

    def schedule(self) -> Step | None:
        """The next step, or None until a result or a request arrives."""
        if len(self.in_flight) > self._stages:
            return None
        step_id, preemptions = self.last_step + 1, self.preemptions
        pages: list[tuple[int, int, int]] = []
        rounds, width = self._pick_rounds(step_id)
        rounds = [seq for seq in rounds if seq in self.running and self._reserve(seq, width, pages)]
        budget = self.capacity.max_num_batched_tokens - len(rounds) * width

        admissions: list[Admission] = []
        prefills = [seq for seq in self.running if seq.prefilled < seq.prefill_end]
        if self.preemptions == preemptions:
            room = budget - sum(seq.prefill_end - seq.prefilled for seq in prefills)
            for seq in self._admit(room, pages):
                script = seq.script[len(seq.tokens) - seq.params.prompt_length :]
                admissions.append(Admission(seq.row, seq.generation, list(seq.tokens), script, seq.params))
                prefills.append(seq)
        chunks: list[Chunk] = []
        for seq in prefills:  # Only the last chunk can stop short, so the sampled ones lead.
            if budget > 0:
                chunks.append(Chunk(seq.row, seq.prefilled, min(budget, seq.prefill_end - seq.prefilled)))
                budget -= chunks[-1].size
                seq.prefilled += chunks[-1].size
        if not rounds and not chunks:
            return self.schedule() if self.preemptions > preemptions else None

        seqs = rounds + prefills[: len(chunks)]
        sampled = [seq for seq in seqs if seq.prefilled == seq.prefill_end]
        width = width if rounds else 1
        step = Step(
            id=step_id,
            needs=max([self.last_step - len(self.in_flight), *(seq.last_round for seq in rounds)]),
            admissions=admissions,
            pages=pages,
            width=width,
            rounds=[seq.row for seq in rounds],
            chunks=chunks,
            num_sampled=len(sampled),
            logprobs=[(i, seq.logprobs) for i, seq in enumerate(sampled) if seq.logprobs is not None],
            prompt_logprobs=list(_prompt_scoring(seqs, chunks)),
        )
        for i, seq in enumerate(sampled):
            seq.rounds, seq.last_round = seq.rounds + 1, step_id
            seq.reach += width if i < len(rounds) else 1
        self.last_step = step_id
        self.in_flight.append((step, [(seq, seq.generation) for seq in seqs]))
        return step

    def confirm(self, result: StepResult) -> list[Progress]:
        """Take in the oldest step's result. Sequences that have left their rows since it was planned are skipped."""
        step, seqs = self.in_flight.popleft()
        assert step.id == result.id
        current = [seq if seq.generation == generation else None for seq, generation in seqs]
        for (i, _, _), prompt_scores in zip(step.prompt_logprobs, result.prompt_logprobs, strict=True):
            if seq := current[i]:
                seq.prompt_scores += prompt_scores
        scores = {i: scores for (i, _), scores in zip(step.logprobs, result.logprobs, strict=True)}
        progress = []
        for i, seq in enumerate(current):
            if seq is None:
                continue
            if i >= step.num_sampled:
                chunk = step.chunks[i - len(step.rounds)]
                self._publish(seq, chunk.start + chunk.size)
                continue
            outcome = Outcome(*result.outcomes[i])
            seq.tokens += outcome.tokens
            seq.rounds, seq.prompt_logprobs = seq.rounds - 1, None
            seq.reach -= step.width if i < len(step.rounds) else 1
            if outcome.finish == "error":
                self.pool.forget(seq.pages)  # Its KV may hold NaN.
            else:
                self._publish(seq, len(seq.tokens) - 1)  # The last token has no KV yet.
            if outcome.finish:
                self.remove(seq)
            progress.append(Progress(seq, outcome, scores.get(i)))
        return progress

    def reset_prefix_cache(self) -> None:
        self.pool.forget()

    def _pick_rounds(self, step_id: int) -> tuple[list[Seq], int]:
        """One stage's share of the decoding rows, those that have waited longest, oldest request first."""
        decoding = [seq for seq in self.running if seq.prefilled == seq.prefill_end]
        ready = [seq for seq in decoding if len(seq.tokens) + seq.rounds < seq.params.limit]
        if not ready:
            return [], 1
        # A row whose last round is still in the pipeline holds up the whole step. It runs only if nothing else can.
        rested = step_id - self._stages
        if len(decoding) == len(self.running):
            rested = max(rested, min(seq.last_round for seq in ready))
        ready = [seq for seq in ready if seq.last_round <= rested]
        width = self._max_drafts + 1 if any(seq.params.speculate for seq in ready) else 1
        share = min(-(-len(decoding) // self._stages), self.capacity.max_num_batched_tokens // width)
        if len(ready) > share:
            chosen = set(sorted(ready, key=lambda seq: seq.last_round)[:share])
            ready = [seq for seq in ready if seq in chosen]
        return ready, width

    def _reserve(self, seq: Seq, width: int, added: list[tuple[int, int, int]]) -> bool:
        """Give `seq` the pages for one more round, if need be by preempting younger rows. The oldest always runs."""
        wanted = self._pages_for(min(len(seq.tokens) + seq.reach + width, seq.params.limit) - 1)
        while wanted - len(seq.pages) > self.pool.free:
            youngest = next(reversed(self.running))
            if youngest is seq and seq.rounds:
                return False  # What it has in flight may finish it, or show that it needs less.
            self.remove(youngest)
            self.add(youngest)
            self.waiting.move_to_end(youngest, last=False)
            self.preemptions += 1
            if youngest is seq:
                return False
        self._grow(seq, wanted, added)
        return True

    def _admit(self, room: int, added: list[tuple[int, int, int]]) -> Iterator[Seq]:
        """Give rows to waiting sequences, in order, while the step has room for their first tokens."""
        if not self.waiting or not self._rows or room <= 0:
            return
        page_size, passed_over = self.capacity.page_size, 0
        coming = {key for seq in self.running if seq.published < len(seq.keys) for key in seq.keys[seq.published :]}
        for seq in list(islice(self.waiting, len(self._rows) + _MAX_PASSED_OVER)):
            # The last token is always computed, for its logits. Prompt logprobs need the logits of every token.
            keys = self._keys(seq, len(seq.tokens) - 1)
            usable = keys if seq.prompt_logprobs is None else []
            cached = self.pool.lookup(usable)
            if len(cached) < len(usable) and usable[len(cached)] in coming and passed_over < _MAX_PASSED_OVER:
                passed_over += 1  # Another row is computing its next page. In a step or two that will be a hit.
                continue
            # A page to spare for each running row keeps a full pool from preempting what it has just admitted.
            wanted = self._pages_for(len(seq.tokens))
            if wanted - len(cached) + self.pool.unheld(cached) + len(self.running) > self.pool.free:
                return
            del self.waiting[seq]
            self.running[seq] = None
            self._generation = self._generation % (2**31 - 1) + 1
            seq.row, seq.generation = self._rows.pop(), self._generation
            seq.published, seq.prefilled, seq.prefill_end = len(cached), len(cached) * page_size, len(seq.tokens)
            seq.rounds = seq.reach = 0
            seq.pages, seq.prompt_scores = cached, []
            if seq.cached_tokens is None:
                seq.cached_tokens = seq.prefilled
                self.cache_queries += len(seq.tokens)
                self.cache_hits += seq.prefilled
            self.pool.share(cached)
            added += [(seq.row, place, page) for place, page in enumerate(cached)]
            self._grow(seq, wanted, added)
            coming.update(keys[seq.published :])
            yield seq
            room -= seq.prefill_end - seq.prefilled
            if room <= 0 or not self._rows:
                return

    def _grow(self, seq: Seq, wanted: int, added: list[tuple[int, int, int]]) -> None:
        for place in range(len(seq.pages), wanted):
            seq.pages.append(self.pool.allocate())
            added.append((seq.row, place, seq.pages[-1]))

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.capacity.page_size)

    def _keys(self, seq: Seq, tokens: int) -> list[bytes]:
        """The keys of the full pages among the first `tokens`."""
        size = self.capacity.page_size
        count = tokens // size if self.capacity.prefix_caching else 0
        for start in range(len(seq.keys) * size, count * size, size):
            seq.keys.append(page_key(seq.keys[-1] if seq.keys else b"", seq.tokens[start : start + size]))
        return seq.keys[:count]

    def _publish(self, seq: Seq, computed: int) -> None:
        if computed // self.capacity.page_size > seq.published:
            for key in self._keys(seq, computed)[seq.published :]:
                self.pool.publish(seq.pages[seq.published], key)
                seq.published += 1


def _prompt_scoring(seqs: list[Seq], chunks: list[Chunk]) -> Iterator[tuple[int, int, int]]:
    for i, chunk in enumerate(chunks, len(seqs) - len(chunks)):
        top, count = seqs[i].prompt_logprobs, min(chunk.size, seqs[i].params.prompt_length - 1 - chunk.start)
        if top is not None and count > 0:
            yield i, count, top
