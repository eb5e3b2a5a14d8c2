"""Decides what each step runs. Plain Python: steps go out, results come in, and a test can play the ranks.

The device owns each row's true length, and the scheduler hears of it up to PP + 1 steps late. So it reserves pages
as if every draft in flight will be accepted, and stops scheduling a row that must have finished even if none is.
"""

import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import islice
from operator import eq
from typing import Any

from enfilade.runtime.driver.backlog import Backlog
from enfilade.runtime.driver.chunking import chunk_sizes, longest_admissible, prefill_budget
from enfilade.runtime.driver.draft_length import DraftLength
from enfilade.runtime.driver.hits import Hit
from enfilade.runtime.driver.pages import PagePool
from enfilade.runtime.driver.prefixes import PrefixCache
from enfilade.runtime.driver.priority import by_priority, preemption_victim
from enfilade.runtime.driver.seqs import Capacity, Progress, Seq
from enfilade.runtime.driver.step_masks import StepMasks
from enfilade.runtime.driver.windows import WindowPages
from enfilade.runtime.steps import Admission, Chunk, Outcome, PageTableEntry, Step, StepResult

_MAX_SKIPPED = 64
"""How many waiting prompts a step may skip, to admit those behind them."""
_MAX_SIBLINGS = 1024
"""How many further answers of skipped requests it may look past."""
_MAX_GENERATION = 2**31 - 1
"""The device keeps a row's generation as an int32."""


class Scheduler:
    def __init__(self, capacity: Capacity, stages: int, draft_length: DraftLength) -> None:
        self.capacity = capacity
        self.draft_length = draft_length
        self.pool = PagePool(capacity.num_pages, capacity.groups.sliding)
        self.windows = WindowPages(capacity, self.pool) if capacity.groups.sliding else None
        self.cache = PrefixCache(capacity, self.pool, self.windows)
        self.masks = StepMasks(draft_length.lengths[-1] + 1)
        self.backlog = Backlog(capacity) if capacity.drafter_falls_behind else None
        self.waiting: OrderedDict[Seq, None] = OrderedDict()
        self.running: dict[Seq, None] = {}
        """The oldest first."""
        self.isolated: set[Seq] = set()
        """While one of these runs, no other sequence is admitted. They go first after a restart."""
        self.in_flight: deque[tuple[Step, list[tuple[Seq, int]]]] = deque()
        """Each step that has no result yet, with its sequences and the generations that they had then."""
        self.last_step = 0
        self.preemptions = 0
        self._stages = stages
        self._free_rows = list(range(capacity.max_num_seqs, 0, -1))
        self._generation = 0
        self._has_priorities = False
        self._queue_is_sorted = True

    def add(self, seq: Seq) -> None:
        self.waiting[seq] = None
        self._has_priorities |= seq.priority != 0
        self._queue_is_sorted = False

    def add_first(self, seq: Seq) -> None:
        """Put a sequence at the head of the queue. If it has a row, it loses it and will be recomputed."""
        self._free_row(seq)
        self.waiting[seq] = None
        self.waiting.move_to_end(seq, last=False)
        self._queue_is_sorted = False

    def remove(self, seq: Seq) -> None:
        """The sequence has ended, or is aborted."""
        self.waiting.pop(seq, None)
        self._free_row(seq)
        self.masks.forget(seq)
        self.draft_length.forget(seq)

    def restart(self) -> None:
        """The ranks have lost their state and the steps in flight, so every sequence waits to be recomputed."""
        queue = sorted([*self.running, *self.waiting], key=lambda seq: seq not in self.isolated)
        self.draft_length.restart(self.running)
        for seq in list(self.running):
            self._free_row(seq)
        self.waiting = OrderedDict.fromkeys(queue)
        self._queue_is_sorted = False
        self.in_flight.clear()
        self.cache.restart()

    def seqs_in_flight(self) -> set[Seq]:
        """The running sequences that are part of a step with no result yet."""
        return {seq for _, seqs in self.in_flight for seq, generation in seqs if seq.generation == generation}

    def only_constrained_rounds(self) -> bool:
        """Whether there is nothing to run but the rounds of sequences that have a grammar."""
        if self.waiting and self._free_rows:
            return False
        return all(seq.params.masked and seq.prefilled == seq.prefill_end for seq in self.running)

    def schedule(self) -> Step | None:
        """The next step, or None until a result or a request arrives."""
        if len(self.in_flight) > self._stages:
            return None
        if len(self.in_flight) == self._stages and self.only_constrained_rounds():
            return None  # Such rows have one step in flight each, so a further step would only spread them more thinly.
        step_id = self.last_step + 1
        new_pages: list[PageTableEntry] = []
        decode_only = self.draft_length.wants_decode_only()

        # Rounds come first. Reserving pages for one may preempt another that was picked too.
        preemptions_before = self.preemptions
        rounds, width = self._pick_rounds(step_id, decode_only)
        rounds = [seq for seq in rounds if seq in self.running and self._reserve_round(seq, width, new_pages)]
        if self.windows:
            self._renew_prefill_windows(self.windows, new_pages)
        preempted = self.preemptions > preemptions_before
        if preempted:
            rounds = [seq for seq in rounds if seq in self.running]
        if not rounds:
            width = 1

        # Prefills get the tokens that are left.
        prefills = [seq for seq in self.running if seq.prefilled < seq.prefill_end]
        budget = 0 if decode_only and rounds else self._prefill_budget(prefills, len(rounds) * width)
        admissions = [] if preempted else list(self._admit(budget, new_pages, prefills))
        sizes = self._chunk_sizes(prefills, budget)
        if not rounds and not sizes:
            return self.schedule() if preempted else None
        copies = self.cache.take_copies(step_id)  # Before the chunks, whose snapshots are saved in the next step.
        chunks = self._make_chunks(sizes)

        seqs = rounds + list(chunks)
        sampled = [seq for seq in seqs if seq.prefilled == seq.prefill_end]
        drafts = any(seq.params.speculate for seq in sampled) and self.draft_length.drafts(step_id)
        last_confirmed = self.last_step - len(self.in_flight)
        step = Step(
            id=step_id,
            needs=max([last_confirmed, *(seq.last_step for seq in rounds)]),
            admissions=admissions,
            pages=new_pages,
            width=width,
            drafts=drafts,
            rounds=[seq.row for seq in rounds],
            chunks=list(chunks.values()),
            num_sampled=len(sampled),
            logprobs=[(i, seq.logprobs) for i, seq in enumerate(sampled) if seq.logprobs is not None],
            prompt_logprobs=list(_prompt_logprobs(chunks, len(rounds))),
            masks=self.masks.for_step(sampled, len(rounds), width),
            bundles=self.windows.take_entries() if self.windows else (),
            backlog=self.backlog.plan(rounds, chunks, drafts) if self.backlog else (),
            **copies,
        )
        for i, seq in enumerate(sampled):
            seq.steps_in_flight += 1
            seq.max_tokens_in_flight += width if i < len(rounds) else 1
            seq.last_step = step_id
            seq.drafted = step.drafts and seq.params.speculate
        self.last_step = step_id
        self.in_flight.append((step, [(seq, seq.generation) for seq in seqs]))
        self.draft_length.on_step(step)
        return step

    def confirm(self, result: StepResult) -> list[Progress]:
        """Take in the oldest step's result. Sequences that have left their rows since it was planned are skipped."""
        step, seqs = self.in_flight.popleft()
        assert step.id == result.id
        for failed_restore in reversed(self.cache.confirm(step.id, result.faults)):
            self.add_first(failed_restore)
        current = [seq if seq.generation == generation else None for seq, generation in seqs]
        if self.backlog:
            self.backlog.confirm(step, current)
        for (i, _, _), prompt_scores in zip(step.prompt_logprobs, result.prompt_logprobs, strict=True):
            if seq := current[i]:
                seq.prompt_scores += prompt_scores
        scores = {i: scores for (i, _), scores in zip(step.logprobs, result.logprobs, strict=True)}

        progress = []
        num_rounds = len(step.rounds)
        for i, seq in enumerate(current):
            if seq is None:
                continue
            if i < step.num_sampled:
                is_round = i < num_rounds
                seq.steps_in_flight -= 1
                seq.max_tokens_in_flight -= step.width if is_round else 1
                progress.append(self._advance(seq, Outcome(*result.outcomes[i]), scores.get(i), is_round))
            else:
                chunk = step.chunks[i - num_rounds]
                self._on_computed(seq, chunk.start + chunk.size)
        self.masks.on_progress(progress)
        self.draft_length.on_result(step, progress)
        return progress

    def _advance(self, seq: Seq, outcome: Outcome, scores: list[Any] | None, is_round: bool) -> Progress:
        drafts = seq.proposal[: outcome.verified]
        accepted = 0
        if drafts and not seq.params.single:
            accepted = sum(map(eq, drafts, outcome.tokens))
        seq.tokens += outcome.tokens
        seq.proposal = outcome.proposal
        seq.prompt_logprobs = None
        if outcome.finish == "error":
            self.cache.forget(seq)  # Its KV may hold NaN.
        else:
            computed = len(seq.tokens) - 1  # The last token has no KV yet.
            self._on_computed(seq, computed)
            if outcome.finish:
                self.cache.snapshot(seq, computed)  # The device has frozen the row there.
        if outcome.finish:
            self._free_row(seq)
        return Progress(seq, outcome.tokens, outcome.finish, scores, drafts if is_round else None, accepted)

    def _on_computed(self, seq: Seq, computed: int) -> None:
        """The KV of the sequence's first `computed` tokens is confirmed."""
        self.cache.publish(seq, computed)
        if self.windows:
            self.windows.slide(seq, computed)

    def _pick_rounds(self, step_id: int, decode_only: bool) -> tuple[list[Seq], int]:
        """One microbatch of the decoding sequences, oldest request first, and the width of their rounds."""
        decoding = [seq for seq in self.running if seq.prefilled == seq.prefill_end]
        unfinished = [seq for seq in decoding if len(seq.tokens) + seq.steps_in_flight < seq.params.limit]
        ready = self.masks.runnable(unfinished)
        if not ready:
            return [], 1
        # A row whose last step is still in the pipeline holds up the whole step. It runs only if nothing else can.
        newest_allowed = step_id - self._stages
        if decode_only or len(decoding) == len(self.running):
            newest_allowed = max(newest_allowed, min(seq.last_step for seq in ready))
        ready = [seq for seq in ready if seq.last_step <= newest_allowed]

        num_drafts = self.draft_length.choose(step_id, decoding)
        width = num_drafts + 1 if any(seq.drafted for seq in ready) else 1
        rows_per_stage = -(-len(decoding) // self._stages)
        microbatch = min(rows_per_stage, self.capacity.max_num_batched_tokens // width)
        if len(ready) > microbatch:
            longest_idle = set(sorted(ready, key=lambda seq: seq.last_step)[:microbatch])
            ready = [seq for seq in ready if seq in longest_idle]
        return ready, width

    def _reserve_round(self, seq: Seq, width: int, new_pages: list[PageTableEntry]) -> bool:
        """Give `seq` the pages for one more round."""
        written = len(seq.tokens) + seq.max_tokens_in_flight + width - 1  # The last token needs no KV.
        has_full_pages = written + self.capacity.lookahead <= len(seq.pages) * self.capacity.page_size
        if has_full_pages and (not self.windows or written <= self.windows.end(seq)):
            return True
        return self._reserve(seq, min(written, seq.params.limit - 1), new_pages)

    def _renew_prefill_windows(self, windows: WindowPages, new_pages: list[PageTableEntry]) -> None:
        """Prefills replace the sliding pages that they have released. One preempts only if it could not go on."""
        for seq in [seq for seq in self.running if seq.prefilled < seq.prefill_end]:
            if seq in self.running and self._reserve(seq, windows.least_prefill_end(seq), new_pages):
                windows.grow(seq, windows.assured_prefill_end(seq))

    def _reserve(self, seq: Seq, tokens: int, new_pages: list[PageTableEntry]) -> bool:
        """Give `seq` the pages to write up to `tokens`, if need be by preempting younger or less urgent rows."""
        missing = max(0, self._full_pages_for(seq, tokens) - len(seq.pages))
        if self.windows:
            missing += self.windows.missing(seq, tokens)
        while missing > self.pool.free:
            victim = preemption_victim(self.running)
            if victim is seq and seq.steps_in_flight:
                return False  # Its steps in flight may finish it, or show that it needs fewer pages.
            self.add_first(victim)
            self.preemptions += 1
            if victim is seq:
                return False
        self._allocate(seq, tokens, new_pages)
        if self.windows:
            self.windows.grow(seq, tokens)
        return True

    def _prefill_budget(self, prefills: list[Seq], round_tokens: int) -> int:
        free_rows = len(self._free_rows)
        backlog = sum(seq.prefill_end - seq.prefilled for seq in prefills)
        backlog += sum(len(seq.tokens) for seq in islice(self.waiting, free_rows))
        return prefill_budget(self.capacity, self._stages, backlog, round_tokens, len(self.waiting) > free_rows)

    def _chunk_sizes(self, prefills: list[Seq], budget: int) -> dict[Seq, int]:
        """With windows, a chunk is only as long as the pool can spare sliding pages for."""
        sizes = chunk_sizes(prefills, budget, {})
        if not self.windows:
            return sizes
        for seq, size in sizes.items():
            self.windows.grow(seq, seq.prefilled + size, leave_free=self._headroom())
        return chunk_sizes(prefills, budget, {seq: self.windows.end(seq) for seq in prefills})

    def _make_chunks(self, sizes: dict[Seq, int]) -> dict[Seq, Chunk]:
        """The chunks that end their prefills come first, since they are sampled."""
        final: dict[Seq, Chunk] = {}
        partial: dict[Seq, Chunk] = {}
        for seq, size in sizes.items():
            chunk = Chunk(seq.row, seq.prefilled, size)
            seq.prefilled += size
            if seq.prefilled == seq.prefill_end:
                final[seq] = chunk
            else:
                partial[seq] = chunk
            if seq.snapshot_positions and seq.prefilled == seq.snapshot_positions[0]:
                self.cache.snapshot(seq, seq.snapshot_positions.pop(0))
        return final | partial

    def _admit(self, budget: int, new_pages: list[PageTableEntry], prefills: list[Seq]) -> Iterator[Admission]:
        """Give rows to waiting sequences, in order, while the step has room for them. They are added to `prefills`."""
        if not self.waiting or not self._free_rows or budget <= 0:
            return
        if self.isolated and not self.isolated.isdisjoint(self.running):
            return
        remaining = [seq.prefill_end - seq.prefilled for seq in prefills]
        longest = longest_admissible(remaining, budget)
        if not longest:
            return
        if self._has_priorities and not self._queue_is_sorted:
            self.waiting = OrderedDict.fromkeys(by_priority(self.waiting, self.isolated))
            self._queue_is_sorted = True
        keys_in_progress = {
            key
            for seq in self.running
            if seq.published_pages < len(seq.page_keys)
            for key in seq.page_keys[seq.published_pages :]
        }
        skipped = 0
        skipped_prompt = None
        for seq in list(islice(self.waiting, len(self._free_rows) + _MAX_SKIPPED + _MAX_SIBLINGS)):
            if seq.tokens is skipped_prompt:
                continue  # Another answer of the same request has just been skipped.
            if self.masks.awaited_by(seq):
                continue  # It lost its row while its masks were being computed.
            hit = self.cache.match(seq)
            # If another row is computing its next page, that will be a hit in a step or two.
            soon_cached = hit.next_key in keys_in_progress
            too_long = len(seq.tokens) - hit.position > longest
            if (soon_cached or too_long) and skipped < _MAX_SKIPPED:
                skipped += 1
                skipped_prompt = seq.tokens
                continue
            if too_long or not self._has_pages_for(seq, hit):
                return
            yield self._start(seq, hit, new_pages)
            keys_in_progress.update(seq.page_keys[seq.published_pages :])
            prefills.append(seq)
            remaining.append(seq.prefill_end - seq.prefilled)
            longest = longest_admissible(remaining, budget)
            if not longest or not self._free_rows or seq in self.isolated:
                return

    def _has_pages_for(self, seq: Seq, hit: Hit) -> bool:
        needed = self._full_pages_for(seq, len(seq.tokens)) - len(hit.pages) + self.pool.unheld(hit.pages)
        if self.windows:
            needed += self.windows.admission_cost(seq, hit)
        return needed + self._headroom() <= self.pool.free

    def _headroom(self) -> int:
        """Each running row's next pages are kept free, so that a full pool does not preempt what it just admitted."""
        return len(self.running) * self.capacity.groups.total

    def _start(self, seq: Seq, hit: Hit, new_pages: list[PageTableEntry]) -> Admission:
        """Give a waiting sequence a row, and the pages for its tokens."""
        del self.waiting[seq]
        self.running[seq] = None
        self._generation = self._generation % _MAX_GENERATION + 1
        seq.row = self._free_rows.pop()
        seq.generation = self._generation
        seq.scheduled_at = seq.scheduled_at or time.monotonic()
        # The request's other answers may share these two lists.
        seq.tokens = list(seq.tokens)
        seq.page_keys = list(seq.page_keys)
        seq.prompt_scores = []
        seq.prefilled = hit.position
        seq.prefill_end = len(seq.tokens)
        seq.steps_in_flight = 0
        seq.max_tokens_in_flight = 0

        seq.pages = hit.pages
        seq.published_pages = hit.position // self.capacity.page_size
        self.cache.admit(seq, hit)
        if self.backlog:
            self.backlog.admit(seq, hit)
        # All of the hit is shared first, so that no allocation evicts a part of it.
        self.pool.share(hit.pages)
        new_pages += [(seq.row, index, page) for index, page in enumerate(hit.pages)]
        if self.windows:
            self.windows.share(seq, hit)
            self.windows.grow(seq, self.windows.assured_prefill_end(seq))
        self._allocate(seq, len(seq.tokens), new_pages)

        script = seq.script[len(seq.tokens) - seq.params.prompt_length :]
        slot = hit.snapshot.slot if hit.snapshot else 0
        return Admission(
            seq.row, seq.generation, list(seq.tokens), script, slot, self._page_copies(seq, hit), seq.params
        )

    def _page_copies(self, seq: Seq, hit: Hit) -> list[tuple[int, int]]:
        """If the hit ends inside a page, each group's cached page is copied to the sequence's own."""
        if not hit.partial_pages:
            return []
        targets = [seq.pages[seq.published_pages]] if self.capacity.groups.full else []
        if self.windows:
            targets += self.windows.pages_at(seq, hit.position)
        return list(zip(hit.partial_pages, targets, strict=True))

    def _free_row(self, seq: Seq) -> None:
        """Its row and pages are free at once: every stage runs steps in order, so old writes land before new ones."""
        if seq not in self.running:
            return
        del self.running[seq]
        if self.windows:
            self.windows.release(seq)
        self.pool.release(seq.pages)
        self.cache.retire(seq)
        if self.backlog:
            self.backlog.forget(seq)
        self._free_rows.append(seq.row)
        seq.pages = []
        seq.generation = 0

    def _allocate(self, seq: Seq, tokens: int, new_pages: list[PageTableEntry]) -> None:
        """Grow the sequence's page table in the full group to hold `tokens`."""
        for index in range(len(seq.pages), self._full_pages_for(seq, tokens)):
            page = self.pool.allocate()
            seq.pages.append(page)
            new_pages.append((seq.row, index, page))
            if self.backlog:
                self.backlog.on_new_page(page)

    def _full_pages_for(self, seq: Seq, tokens: int) -> int:
        """With room for the drafter's lookahead, which ends before the last token that `seq` may have."""
        tokens = max(tokens, min(tokens + self.capacity.lookahead, seq.params.limit - 1))
        return -(-tokens // self.capacity.page_size) * self.capacity.groups.full


def _prompt_logprobs(chunks: dict[Seq, Chunk], num_rounds: int) -> Iterator[tuple[int, int, int]]:
    """The entries of `Step.prompt_logprobs`."""
    for i, (seq, chunk) in enumerate(chunks.items(), num_rounds):
        count = min(chunk.size, seq.params.prompt_length - 1 - chunk.start)
        if seq.prompt_logprobs is not None and count > 0:
            yield i, count, seq.prompt_logprobs
