"""Decides what each step runs. Plain Python: steps go out, results come in, and a test can play the ranks.

The device owns each row's true length, and the scheduler hears of it up to PP + 1 steps late. So it reserves pages
as if every draft in flight will be accepted, and stops scheduling a row that must have finished even if none is.
A constrained row needs masks that depend on its last result. So it has one round in flight, and steps go on without it.
"""

import math
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import accumulate, islice
from operator import eq
from typing import Any

from enfilade.runtime.driver.acceptance import Acceptance
from enfilade.runtime.driver.draft_length import DraftLength
from enfilade.runtime.driver.pages import PagePool
from enfilade.runtime.driver.prefixes import Hit, PrefixCache
from enfilade.runtime.driver.seqs import STRIKES, Capacity, Progress, Seq
from enfilade.runtime.steps import CHUNKS_IN_GRAPH, PREFILL_SIZES, Admission, Chunk, Outcome, Step, StepResult

_MAX_PASSED_OVER = 64
_MAX_SIBLINGS = 1024
"""Further answers of requests that are passed over, which must not hide the prompts behind them."""
_SMALL_STEP = 512
"""Prompts are not shared out in fewer tokens: each piece pays for launches and for reading the weights."""
_SLOWEST_PACE = 256
"""The same in a graph, which has no launches."""
_LONG_PREFILL = 2
"""A prefill that would fill more steps than this lets shorter prompts start beside it."""


class Scheduler:
    def __init__(self, capacity: Capacity, stages: int, draft_length: DraftLength, acceptance: Acceptance) -> None:
        self.capacity, self._stages, self.draft_length, self.acceptance = capacity, stages, draft_length, acceptance
        self.pool = PagePool(capacity.num_pages)
        self.cache = PrefixCache(capacity, self.pool)
        self.waiting: OrderedDict[Seq, None] = OrderedDict()
        self.running: dict[Seq, None] = {}  # The oldest first.
        self.in_flight: deque[tuple[Step, list[tuple[Seq, int]]]] = deque()
        self.last_step = self.preemptions = 0
        self._rows = list(range(capacity.max_num_seqs, 0, -1))
        self._generation = 0
        self._on_trial: Seq | None = None

    @property
    def cache_queries(self) -> int:
        return self.cache.counts["prefix_cache_queries"]

    @property
    def cache_hits(self) -> int:
        return self.cache.counts["prefix_cache_hits"]

    def add(self, seq: Seq) -> None:
        self.waiting[seq] = None

    def remove(self, seq: Seq) -> None:
        """Its row and pages are free at once: every stage runs steps in order, so old writes land before new ones."""
        self.waiting.pop(seq, None)
        if seq is self._on_trial:
            self._on_trial = None
        if seq in self.running:
            del self.running[seq]
            self.pool.release(seq.pages)
            self.cache.retire(seq)
            self._rows.append(seq.row)
            seq.pages, seq.generation = [], 0

    def restart(self, number: int) -> Seq | None:
        """The ranks have lost their state, so every sequence waits to be recomputed. Returns one that is to blame.

        Each that was in flight gets a strike. Those with one strike left run one at a time, while no other starts.
        """
        suspects = {seq for _, seqs in self.in_flight for seq, generation in seqs if seq.generation == generation}
        culprit = self._on_trial if self._on_trial in suspects else None
        for seq in suspects:
            seq.strikes, seq.danger = (*seq.strikes, number), max(seq.danger, len(seq.tokens) + seq.reach)
        order = [seq for seq in (*self.running, *self.waiting) if seq is not culprit]
        for seq in list(self.running):
            self.remove(seq)
            seq.watched = None
        self.waiting = OrderedDict.fromkeys(sorted(order, key=lambda seq: len(seq.strikes) < STRIKES - 1))
        self.in_flight.clear()
        self.draft_length.forget_plans()
        self.cache.restart()
        return culprit

    def add_canary(self, seq: Seq) -> None:
        """Run `seq` to its end before any other starts. A failure meanwhile is then no request's fault."""
        seq.strikes, seq.danger = (0,) * (STRIKES - 1), seq.params.limit
        self._requeue(seq)

    def schedule(self) -> Step | None:
        """The next step, or None until a result or a request arrives."""
        if len(self.in_flight) > self._stages:
            return None
        if len(self.in_flight) == self._stages and self.all_masked():
            return None  # A step more would only spread the same rows more thinly.
        step_id, preemptions = self.last_step + 1, self.preemptions
        pages: list[tuple[int, int, int]] = []
        quiet = self.draft_length.wants_quiet()
        rounds, width = self._pick_rounds(step_id, quiet)
        rounds = [seq for seq in rounds if seq in self.running and self._reserve(seq, width, pages)]
        width = width if rounds else 1

        prefills = [seq for seq in self.running if seq.prefilled < seq.prefill_end]
        unread = sum(seq.prefill_end - seq.prefilled for seq in prefills)
        budget = 0 if quiet and rounds else self._prefill_budget(unread, len(rounds) * width)
        admissions = list(self._admit(budget, pages, prefills)) if self.preemptions == preemptions else []
        if not rounds and not prefills:
            return self.schedule() if self.preemptions > preemptions else None
        copies = self.cache.hand_over(step_id)  # Before the chunks, whose saves are for the next step.
        chunks = self._cut_chunks(prefills, budget)

        seqs = rounds + list(chunks)
        sampled = [seq for seq in seqs if seq.prefilled == seq.prefill_end]
        step = Step(
            id=step_id,
            needs=max([self.last_step - len(self.in_flight), *(seq.last_round for seq in rounds)]),
            admissions=admissions,
            pages=pages,
            width=width,
            drafts=any(seq.params.speculate for seq in sampled) and self.draft_length.drafts(step_id),
            rounds=[seq.row for seq in rounds],
            chunks=list(chunks.values()),
            num_sampled=len(sampled),
            logprobs=[(i, seq.logprobs) for i, seq in enumerate(sampled) if seq.logprobs is not None],
            prompt_logprobs=list(_prompt_scoring(chunks, len(rounds))),
            masks=_masks(sampled, len(rounds), width),
            **copies,
        )
        for i, seq in enumerate(sampled):
            seq.rounds, seq.last_round, seq.drafted = seq.rounds + 1, step_id, step.drafts and seq.params.speculate
            seq.reach += width if i < len(rounds) else 1
        self.last_step = step_id
        self.draft_length.planned(step)
        self.in_flight.append((step, [(seq, seq.generation) for seq in seqs]))
        return step

    def all_masked(self) -> bool:
        """Whether there is nothing to run but constrained rows' rounds."""
        decoding = all(seq.params.masked and seq.prefilled == seq.prefill_end for seq in self.running)
        return decoding and not (self.waiting and self._rows)

    def confirm(self, result: StepResult) -> list[Progress]:
        """Take in the oldest step's result. Sequences that have left their rows since it was planned are skipped."""
        step, seqs = self.in_flight.popleft()
        assert step.id == result.id
        self.draft_length.confirmed(step.id)
        for spoilt in reversed(self.cache.confirm(step.id, result.faults)):
            self._requeue(spoilt)
        current = [seq if seq.generation == generation else None for seq, generation in seqs]
        for (i, _, _), prompt_scores in zip(step.prompt_logprobs, result.prompt_logprobs, strict=True):
            if seq := current[i]:
                seq.prompt_scores += prompt_scores
        scores = {i: scores for (i, _), scores in zip(step.logprobs, result.logprobs, strict=True)}
        progress = []
        for i, seq in enumerate(current):
            if seq and i < step.num_sampled:
                seq.reach -= step.width if i < len(step.rounds) else 1
                progress.append(self._advance(seq, Outcome(*result.outcomes[i]), scores.get(i), i < len(step.rounds)))
            elif seq:
                chunk = step.chunks[i - len(step.rounds)]
                self.cache.publish(seq, chunk.start + chunk.size)
        self.acceptance.record(progress)
        for seq, *_ in progress if step.drafts else ():
            if seq.params.speculate:
                self.acceptance.watch(seq)
        return progress

    def _advance(self, seq: Seq, outcome: Outcome, scores: list[Any] | None, is_round: bool) -> Progress:
        drafts = seq.proposal[: outcome.verified]
        accepted = sum(map(eq, drafts, outcome.tokens)) if drafts and not seq.params.single else 0
        seq.tokens += outcome.tokens
        seq.rounds, seq.proposal, seq.masks, seq.prompt_logprobs = seq.rounds - 1, outcome.proposal, (), None
        if seq.strikes and len(seq.tokens) > seq.danger:
            seq.strikes, self._on_trial = (), None if seq is self._on_trial else self._on_trial
        if outcome.finish == "error":
            self.cache.forget(seq)  # Its KV may hold NaN.
        else:
            self.cache.publish(seq, len(seq.tokens) - 1)  # The last token has no KV yet.
            if outcome.finish:
                self.cache.checkpoint(seq, len(seq.tokens) - 1)  # The device has frozen the row there.
        if outcome.finish:
            self.remove(seq)
        return Progress(seq, outcome.tokens, outcome.finish, scores, drafts if is_round else None, accepted)

    def _pick_rounds(self, step_id: int, quiet: bool) -> tuple[list[Seq], int]:
        """One stage's share of the decoding rows, oldest request first, and their width."""
        decoding = [seq for seq in self.running if seq.prefilled == seq.prefill_end]
        ready = [seq for seq in decoding if len(seq.tokens) + seq.rounds < seq.params.limit]
        ready = [seq for seq in ready if not seq.params.masked or (seq.masks and not seq.rounds)]
        if not ready:
            return [], 1
        # A row whose last round is still in the pipeline holds up the whole step. It runs only if nothing else can.
        rested = step_id - self._stages
        if quiet or len(decoding) == len(self.running):
            rested = max(rested, min(seq.last_round for seq in ready))
        ready = [seq for seq in ready if seq.last_round <= rested]
        length = self.draft_length.choose(step_id, decoding)
        width = length + 1 if any(seq.drafted for seq in ready) else 1
        share = min(-(-len(decoding) // self._stages), self.capacity.max_num_batched_tokens // width)
        if len(ready) > share:
            chosen = set(sorted(ready, key=lambda seq: seq.last_round)[:share])
            ready = [seq for seq in ready if seq in chosen]
        return ready, width

    def _prefill_budget(self, unread: int, round_tokens: int) -> int:
        """A step that is longer than its neighbours idles the other stages. So waiting prompts are shared out."""
        backlog = unread + sum(len(seq.tokens) for seq in islice(self.waiting, len(self._rows)))
        room = self.capacity.max_num_batched_tokens - round_tokens
        in_graph = 0 < round_tokens <= self.capacity.graph_tokens - _SLOWEST_PACE
        if in_graph and self._stages > 1 and len(self.waiting) > len(self._rows):
            # Requests queue for rows anyway, so an even pace counts for more than an early first token.
            pace = max(backlog // (2 * self._stages) + CHUNKS_IN_GRAPH, _SLOWEST_PACE)
            return min(room, next((size for size in PREFILL_SIZES if size >= pace), pace) - CHUNKS_IN_GRAPH)
        pieces = min(backlog // _SMALL_STEP, self._stages)
        return min(room, -(-backlog // pieces)) if pieces > 1 else room

    def _cut_chunks(self, prefills: list[Seq], budget: int) -> dict[Seq, Chunk]:
        """In the result, the chunks that are sampled lead."""
        chunks = []
        for seq, size in _share_out(prefills, budget).items():
            if size:
                chunks.append((seq, Chunk(seq.row, seq.prefilled, size)))
                seq.prefilled += size
                if seq.cuts and seq.prefilled == seq.cuts[0]:
                    self.cache.checkpoint(seq, seq.cuts.pop(0))
        return dict(sorted(chunks, key=lambda pair: pair[0].prefilled < pair[0].prefill_end))

    def _reserve(self, seq: Seq, width: int, added: list[tuple[int, int, int]]) -> bool:
        """Give `seq` the pages for one more round, if need be by preempting younger rows. The oldest always runs."""
        if (reach := len(seq.tokens) + seq.reach + width) - 1 <= len(seq.pages) * self.capacity.page_size:
            return True
        wanted = self._pages_for(min(reach, seq.params.limit) - 1)
        while wanted - len(seq.pages) > self.pool.free:
            youngest = next(reversed(self.running))
            if youngest is seq and seq.rounds:
                return False  # What it has in flight may finish it, or show that it needs less.
            self._requeue(youngest)
            self.preemptions += 1
            if youngest is seq:
                return False
        self._grow(seq, wanted, added)
        return True

    def _requeue(self, seq: Seq) -> None:
        self.remove(seq)
        self.add(seq)
        self.waiting.move_to_end(seq, last=False)

    def _admit(self, budget: int, added: list[tuple[int, int, int]], prefills: list[Seq]) -> Iterator[Admission]:
        """Give rows to waiting sequences, in order, while the step has room for their first tokens.

        Beside a long prefill there is always room, in half of the step, for prompts that are under half as long.
        """
        if not self.waiting or not self._rows or budget <= 0 or self._on_trial:
            return
        unread = [seq.prefill_end - seq.prefilled for seq in prefills]
        if not _longest_admissible(unread, budget):
            return
        passed_over, awaited_prompt = 0, None
        coming = {key for seq in self.running if seq.published < len(seq.keys) for key in seq.keys[seq.published :]}
        for seq in list(islice(self.waiting, len(self._rows) + _MAX_PASSED_OVER + _MAX_SIBLINGS)):
            if seq.params.masked and not seq.masks:
                continue  # It lost its row while it waited for them.
            if seq.tokens is awaited_prompt:
                continue  # Another answer of the same request has just been passed over.
            hit = self.cache.match(seq)
            # If another row is computing its next page, that will be a hit in a step or two.
            soon_cached = hit.next_key in coming
            too_long = len(seq.tokens) - hit.position > _longest_admissible(unread, budget)
            if (soon_cached or too_long) and passed_over < _MAX_PASSED_OVER:
                passed_over, awaited_prompt = passed_over + 1, seq.tokens
                continue
            if too_long:
                return
            # A page to spare for each running row keeps a full pool from preempting what it has just admitted.
            wanted = self._pages_for(len(seq.tokens))
            if wanted - len(hit.pages) + self.pool.unheld(hit.pages) + len(self.running) > self.pool.free:
                return
            yield self._start(seq, hit, added)
            coming.update(seq.keys[seq.published :])
            prefills.append(seq)
            unread.append(seq.prefill_end - seq.prefilled)
            self._on_trial = seq if len(seq.strikes) >= STRIKES - 1 else None
            if not self._rows or self._on_trial or not _longest_admissible(unread, budget):
                return

    def _start(self, seq: Seq, hit: Hit, added: list[tuple[int, int, int]]) -> Admission:
        """Give a waiting sequence a row, and the pages for its tokens."""
        del self.waiting[seq]
        self.running[seq] = None
        self._generation = self._generation % (2**31 - 1) + 1
        seq.tokens, seq.keys = list(seq.tokens), list(seq.keys)
        seq.row, seq.generation = self._rows.pop(), self._generation
        seq.published, seq.prefilled, seq.prefill_end = len(hit.pages), hit.position, len(seq.tokens)
        seq.pages, seq.prompt_scores, seq.scheduled_at = hit.pages, [], seq.scheduled_at or time.monotonic()
        seq.rounds = seq.reach = 0
        self.cache.admit(seq, hit)
        self.pool.share(hit.pages)
        added += [(seq.row, place, page) for place, page in enumerate(hit.pages)]
        self._grow(seq, self._pages_for(len(seq.tokens)), added)
        script = seq.script[len(seq.tokens) - seq.params.prompt_length :]
        page_copy = (hit.last_page, seq.pages[seq.published]) if hit.last_page else None
        return Admission(seq.row, seq.generation, list(seq.tokens), script, hit.checkpoint, page_copy, seq.params)

    def _grow(self, seq: Seq, wanted: int, added: list[tuple[int, int, int]]) -> None:
        for place in range(len(seq.pages), wanted):
            seq.pages.append(self.pool.allocate())
            added.append((seq.row, place, seq.pages[-1]))

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.capacity.page_size)


def _longest_admissible(unread: list[int], budget: int) -> float:
    """The most uncached tokens of a prompt that may start beside prefills with so many left. With zero, none may."""
    if sum(unread) < budget:
        return math.inf
    if max(unread) <= _LONG_PREFILL * budget:
        return 0
    # Half of the step goes shortest first. A newcomer must be well below the prefill at which that half runs out.
    shortest_first = sorted(unread)
    totals = accumulate(shortest_first)
    return next(size for size, total in zip(shortest_first, totals, strict=True) if total >= budget // 2) // 2


def _share_out(prefills: list[Seq], budget: int) -> dict[Seq, int]:
    """The tokens that each prefill gets: oldest first, but beside a long one, half of them go shortest first."""

    def unread(seq: Seq) -> int:
        return seq.prefill_end - seq.prefilled

    sizes = dict.fromkeys(prefills, 0)
    for_shortest = budget // 2 if any(unread(seq) > _LONG_PREFILL * budget for seq in prefills) else 0
    left = 0
    for order, share in (sorted(prefills, key=unread), for_shortest), (prefills, budget - for_shortest):
        left += share
        for seq in order:
            end = seq.cuts[0] if seq.cuts else seq.prefill_end
            more = max(0, min(left, end - seq.prefilled - sizes[seq]))
            sizes[seq] += more
            left -= more
    return sizes


def _masks(sampled: list[Seq], rounds: int, width: int) -> list[tuple[bytes, list[int]]]:
    """Equal masks are common, as inside strings, and go once."""
    slots: dict[bytes, list[int]] = {}
    for i, seq in enumerate(sampled):
        if seq.masks:
            for slot, mask in enumerate(seq.masks[: width if i < rounds else 1], i * width):
                slots.setdefault(mask, []).append(slot)
    return list(slots.items())


def _prompt_scoring(chunks: dict[Seq, Chunk], first: int) -> Iterator[tuple[int, int, int]]:
    for i, (seq, chunk) in enumerate(chunks.items(), first):
        count = min(chunk.size, seq.params.prompt_length - 1 - chunk.start)
        if seq.prompt_logprobs is not None and count > 0:
            yield i, count, seq.prompt_logprobs
