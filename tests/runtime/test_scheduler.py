"""The scheduler against fake ranks that keep real pages, so that a lost or wrongly shared page changes a token."""

import random
import zlib
from collections import Counter, deque
from itertools import accumulate
from unittest.mock import Mock, patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enfilade.launch.tools.bench.workload import head_start
from enfilade.runtime.cache_groups import CacheGroups, pages_touched
from enfilade.runtime.driver.acceptance import Acceptance
from enfilade.runtime.driver.blame import STRIKES, CrashBlame
from enfilade.runtime.driver.draft_length import DraftLength
from enfilade.runtime.driver.scheduler import Scheduler
from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.steps import Outcome, RowParams, StepResult

STOP = 0


def make_scheduler(capacity, stages, lengths=(0,), **settings):
    acceptance = Acceptance(lengths[-1])
    return Scheduler(capacity, stages, DraftLength(lengths, acceptance, stages, **settings))


def next_token(context):
    """Few values, so that prefixes collide often. One in 24 is the stop id."""
    value = zlib.crc32(bytes(context)) % 24
    return STOP if value == 0 else 1 + value % 2


def answer(prompt, limit):
    tokens = list(prompt)
    while len(tokens) < limit and (len(tokens) == len(prompt) or tokens[-1] != STOP):
        tokens.append(next_token(tokens))
    return tokens


def masks_of(tokens, drafts):
    """Each names the context that it was made for."""
    return [bytes([*tokens, *drafts[:count]]) for count in range(len(drafts) + 1)]


class FakeRanks:
    """A KV slot and a row's state each hold the whole prefix that they came from, and every read checks that.

    A slot also holds the KV cache group that wrote it.
    """

    def __init__(self, capacity, rng):
        self.capacity, self.rng = capacity, rng
        self.rows, self.tables, self.slots, self.last_commit = {}, {}, {}, {}
        self.states, self.page_copies = {0: []}, 0

    def run(self, step):
        first_spare = self.capacity.max_num_seqs + 1
        for row, snapshot in step.saves:
            assert first_spare <= snapshot < first_spare + self.capacity.num_snapshots
            self.states[snapshot] = self.states[row]
        for row, _, tokens, _, snapshot, page_copies, params in step.admissions:
            self.states[row] = self.states[snapshot]
            self.page_copies += bool(page_copies)
            self.slots |= {
                (target, place): self.slots.get((source, place))
                for source, target in page_copies
                for place in range(self.capacity.page_size)
            }
            assert 1 <= row <= self.capacity.max_num_seqs
            self.rows[row], self.tables[row] = {"tokens": list(tokens), "params": params, "finish": None}, {}
        entries = [(row, 0, place, page) for row, place, page in step.pages]
        for row, place, bundle in step.bundles:
            entries += [(row, group, place, page) for group, page in enumerate(bundle, 1)]
        for row, group, place, page in entries:
            assert 1 <= page <= self.capacity.num_pages
            self.tables.setdefault(row, {})[group, place] = page
        used = step.rounds + [chunk.row for chunk in step.chunks]
        assert len(set(used)) == len(used)
        assert (
            0 < len(step.rounds) * step.width + sum(c.size for c in step.chunks) <= self.capacity.max_num_batched_tokens
        )
        self.masks = {slot: mask for mask, slots in step.masks for slot in slots}
        outcomes = [self.verify(row, step) for row in step.rounds]
        for row, start, size in step.chunks:
            tokens = self.rows[row]["tokens"]
            self.compute(row, tokens[: start + size], start)
            assert (start + size == len(tokens)) == (len(outcomes) < step.num_sampled)
            if start + size == len(tokens):
                outcomes.append(self.commit(row, [], step))
        scored = [
            [step.chunks[i - len(step.rounds)].start + j for j in range(count)] for i, count, _ in step.prompt_logprobs
        ]
        return StepResult(step.id, outcomes, [], scored)

    def verify(self, row, step):
        assert step.needs >= self.last_commit[row], "an earlier stage would start from a stale length"
        state = self.rows[row]
        if state["finish"]:
            return Outcome([], state["finish"], 0)
        tokens = state["tokens"]
        drafts = state["drafts"][: min(step.width - 1, state["params"].limit - len(tokens) - 1)]
        self.compute(row, tokens + drafts, len(tokens) - 1)
        return self.commit(row, drafts, step)

    def compute(self, row, tokens, start):
        size = self.capacity.page_size
        assert self.states[row] == tokens[:start] or not self.capacity.num_snapshots
        self.states[row] = list(tokens)
        groups = self.capacity.groups
        seen = [
            ((self.tables[row][group, position // size], position % size), group, position)
            for group in range(1 - groups.full, 1 + groups.sliding)
            for position in range(max(0, start - groups.window + 1) if group else 0, len(tokens))
        ]
        self.slots |= {slot: (group, tokens[: position + 1]) for slot, group, position in seen if position >= start}
        for slot, group, position in seen:
            assert self.slots[slot] == (group, tokens[: position + 1])

    def commit(self, row, drafts, step):
        state, new = self.rows[row], []
        self.last_commit[row] = step.id
        first = [*step.rounds, *(chunk.row for chunk in step.chunks)].index(row) * step.width
        for slot, draft in enumerate([*drafts, None], first):
            assert self.masks.get(slot) == (bytes(state["tokens"]) if state["params"].masked else None)
            new.append(next_token(state["tokens"]))
            state["tokens"].append(new[-1])
            at_limit = len(state["tokens"]) >= state["params"].limit
            state["finish"] = "stop" if new[-1] == STOP else "length" if at_limit else None
            if state["finish"] or new[-1] != draft:
                break
        self.states[row], state["drafts"] = state["tokens"][:-1], []
        for _ in range(4 if step.drafts and state["params"].speculate else 0):
            state["drafts"].append(next_token(state["tokens"] + state["drafts"]) if self.rng.random() < 0.7 else 3)
        if step.drafts and not state["finish"]:
            self.write_ahead(row, len(state["tokens"]) - 1, state["params"].limit - 1)
        return Outcome(new, state["finish"], len(drafts), state["drafts"])

    def write_ahead(self, row, anchor, end):
        """As a drafter does that keeps its drafts' keys in the full group's pages."""
        size = self.capacity.page_size
        for position in range(anchor, min(anchor + self.capacity.lookahead, end)):
            self.slots[self.tables[row][0, position // size], position % size] = "a draft"


def check_books(scheduler):
    pool = scheduler.pool
    held = Counter(page for seq in scheduler.running for page in (*seq.pages, *seq.bundles))
    assert {page: count for page, count in enumerate(pool._holders) if count} == held
    in_use, idle = (
        [page for first in pages for page in pool._bundles.get(first, [first])] for pages in (held, pool._idle)
    )
    assert sorted([*in_use, *idle, *pool._empty]) == list(range(1, pool.size + 1))
    assert pool.free == pool.size - len(in_use)
    assert pool._expendable.keys() <= pool._idle.keys() and pool._favoured <= pool._page_of.keys()
    rows = [seq.row for seq in scheduler.running] + scheduler._free_rows
    assert sorted(rows) == list(range(1, scheduler.capacity.max_num_seqs + 1))


def play(
    seed,
    stages,
    lengths,
    page_size,
    spare_pages,
    rows,
    budget,
    caching,
    snapshots,
    failures=0,
    masked=0,
    priorities=False,
    windows=None,
    lookahead=0,
):
    """`windows` is (full groups, sliding groups, window, the chunk that a prefill is assured of)."""
    rng, longest, groups = random.Random(seed), 40, CacheGroups()
    if windows:
        full, sliding, window, chunk = windows
        groups = CacheGroups(full, sliding, window, pages_touched(window - 1 + max(chunk, lengths[-1] + 1), page_size))
    pages = groups.pool_pages(-(-(longest - 1) // page_size)) + spare_pages
    sizes = longest, rows, budget + lengths[-1], pages, page_size
    capacity = Capacity(*sizes, caching, snapshots * caching, groups=groups, lookahead=lookahead * groups.full)
    ticks = accumulate(iter(rng.random, None))
    scheduler, ranks = make_scheduler(capacity, stages, lengths, clock=ticks.__next__), FakeRanks(capacity, rng)
    blame = CrashBlame(scheduler)
    stems = [rng.choices((1, 2), k=30) for _ in range(2)]
    arrivals, wanted, results = deque(), {}, deque()
    for _ in range(rng.randint(1, 16)):
        prompt = rng.choice(stems)[: rng.randint(0, 30)] + rng.choices((1, 2), k=rng.randint(1, 4))
        if wanted and rng.random() < 0.3:  # The next turn of a conversation.
            prompt = [*rng.choice(list(wanted.values())), 2][: longest - 1]
        params = RowParams(len(prompt), rng.randint(len(prompt) + 1, longest), speculate=rng.random() < 0.7)
        params = params._replace(masked=masked > 0 and rng.random() < masked)
        arrivals.append(Seq(list(prompt), params, prompt_logprobs=0 if rng.random() < 0.2 else None))
        if priorities:
            arrivals[-1].caller, arrivals[-1].priority = rng.choice("ab"), rng.randrange(3)
        if params.masked:
            scheduler.masks.put(arrivals[-1], masks_of(prompt, ()))
        wanted[arrivals[-1]] = answer(prompt, params.limit)
    owed = []
    scoring = {seq for seq in arrivals if seq.prompt_logprobs is not None}

    for _ in range(20_000):
        if not wanted and not results:
            break
        event = rng.random()
        if arrivals and (event < 0.2 or not results):
            scheduler.add(arrivals.popleft())
        elif event < 0.21 and (present := [*scheduler.running, *scheduler.waiting]):
            del wanted[aborted := rng.choice(present)]
            scheduler.remove(aborted)
        elif event < 0.22:
            scheduler.cache.clear()
        elif event > 1 - failures:
            results.clear()
            ranks = FakeRanks(capacity, rng)
            if culprit := blame.on_failure(0):
                assert len(blame.strikes(culprit)) >= STRIKES and culprit not in scheduler.waiting
                del wanted[culprit]
        elif owed and (event < 0.6 or not results):
            seq = owed.pop(rng.randrange(len(owed)))
            if seq in wanted:
                scheduler.masks.put(seq, masks_of(seq.tokens, seq.proposal))
        elif results:
            for seq, tokens, finish, _, drafts, accepted in blame.on_progress(scheduler.confirm(results.popleft())):
                assert accepted >= len(tokens) - 1 and list(drafts or ())[:accepted] == tokens[:accepted]
                if seq in scoring:
                    scoring.remove(seq)
                    assert seq.prompt_scores == list(range(seq.params.prompt_length - 1))
                if finish:
                    assert seq.tokens == wanted.pop(seq)
                elif seq.params.masked:
                    owed.append(seq)
        while step := scheduler.schedule():
            results.append(ranks.run(step))
        assert len(results) <= stages + 1
        assert results or owed or not (scheduler.running or scheduler.waiting), "work is left, and nothing will wake it"
        assert results or set(scheduler.running) <= set(owed), "a row waits for another's masks"
        check_books(scheduler)
    assert not wanted, "a request never ended"
    assert scheduler.pool.free == capacity.num_pages
    assert not scheduler.masks._masks and not scheduler.draft_length.acceptance._scoring, "an ended sequence is held"
    return scheduler, ranks


@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    stages=st.integers(1, 4),
    lengths=st.sampled_from([(0,), (1,), (4,), (0, 1, 4)]),
    snapshots=st.sampled_from([0, 1, 3, 50]),
    page_size=st.sampled_from([1, 4, 16]),
    spare_pages=st.sampled_from([0, 1, 5, 200]),
    rows=st.integers(1, 8),
    budget=st.sampled_from([1, 7, 32, 500]),
    caching=st.booleans(),
    failures=st.sampled_from([0, 0.01, 0.1]),
    masked=st.sampled_from([0, 0, 0.5, 1]),
    priorities=st.booleans(),
    small_step=st.sampled_from([8, 512]),
    lookahead=st.sampled_from([0, 0, 1, 4]),
)
def test_no_page_is_lost_or_wrongly_shared_and_every_request_ends(small_step, **case):
    with patch("enfilade.runtime.driver.chunking._SMALL_STEP", small_step):
        play(**case)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_row_whose_masks_never_come_takes_no_step_from_another(stages):
    scheduler = make_scheduler(Capacity(500, 4, 32, 100, 16, False), stages)
    scheduler.add(late := Seq([1], RowParams(1, 400, masked=True)))
    scheduler.masks.put(late, [b"first"])
    scheduler.add(free := Seq([2], RowParams(1, 400)))
    for _ in range(20):
        while scheduler.schedule():
            pass
        assert len(scheduler.in_flight) == stages + 1
        step, _ = scheduler.in_flight[0]
        scheduler.confirm(StepResult(step.id, [Outcome([3], None, 0)] * step.num_sampled, [], []))
    assert (len(late.tokens), len(free.tokens)) == (2, 21)


def test_the_random_play_reaches_preemption_and_cache_hits():
    for snapshots in (0, 6):
        runs = [play(seed, 2, (4,), 4, 5, 8, 32, True, snapshots) for seed in range(30)]
        assert sum(scheduler.preemptions for scheduler, _ in runs) > 10
        assert sum(scheduler.cache.counts["prefix_cache_hits"] for scheduler, _ in runs) > 100
        assert (sum(ranks.page_copies for _, ranks in runs) > 3) == (snapshots > 0)


def steps_of(scheduler, count):
    """Keep the pipeline full, for ranks that accept no draft."""
    steps = []
    while len(steps) < count:
        while step := scheduler.schedule():
            steps.append(step)
        step = scheduler.in_flight[0][0]
        scheduler.confirm(StepResult(step.id, [Outcome([1], None, 0)] * step.num_sampled, [], []))
    return steps


@pytest.mark.parametrize(("stages", "requests"), [(2, 2), (2, 3), (3, 7), (4, 8)])
def test_stages_work_on_different_microbatches(stages, requests):
    scheduler = make_scheduler(Capacity(200, 16, 100, 400, 4, True), stages)
    for i in range(requests):
        scheduler.add(Seq([i], RowParams(1, 200)))
    steps = steps_of(scheduler, 12 * stages)[2 * stages : 12 * stages]
    assert all(step.needs <= step.id - stages for step in steps)
    assert set(Counter(row for step in steps for row in step.rounds).values()) == {10}


@pytest.mark.parametrize(
    ("stages", "prompts", "sizes"),
    [
        (1, [8000], [8000]),
        (2, [1000], [1000]),
        (2, [8000], [4000, 2000, 1000, 1000]),
        (4, [4000], [1000, 750, 563, 563, 562, 562]),
        (2, [8000] * 4, [8192, 8192, 7808, 3904, 1952, 976, 976]),
    ],
)
def test_a_pipeline_spreads_prompts_over_its_stages_unless_they_are_short_or_fill_every_step(stages, prompts, sizes):
    scheduler = make_scheduler(Capacity(9000, 16, 8192, 4000, 16, False), stages)
    for length in prompts:
        scheduler.add(Seq([1] * length, RowParams(length, length + 1)))
    assert [sum(chunk.size for chunk in step.chunks) for step in steps_of(scheduler, len(sizes))] == sizes


def test_decoding_rows_make_a_prompts_pieces_no_smaller():
    scheduler = make_scheduler(Capacity(9000, 256, 8192, 4000, 16, False), 4, (7,))
    for _ in range(250):
        scheduler.add(Seq([1], RowParams(1, 100)))
    steps_of(scheduler, 12)
    scheduler.add(Seq([1] * 2000, RowParams(2000, 2001)))
    steps = [step for step in steps_of(scheduler, 12) if step.chunks]
    assert [step.chunks[0].size for step in steps] == [667, 667, 666] and all(step.rounds for step in steps)


@pytest.mark.parametrize(
    ("stages", "graph_tokens", "sizes"),
    [(1, 1536, [2900]), (4, 1536, [376] * 3 + [248] * 7), (4, 0, [725, 544, 544, 544, 543])],
)
def test_while_requests_queue_for_rows_a_pipeline_with_graphs_reads_at_an_even_pace(stages, graph_tokens, sizes):
    scheduler = make_scheduler(Capacity(9000, 9, 8192, 4000, 16, False, graph_tokens=graph_tokens), stages)
    for _ in range(8):
        scheduler.add(Seq([1], RowParams(1, 100)))
    steps_of(scheduler, 12)
    for _ in range(2):
        scheduler.add(Seq([1] * 2900, RowParams(2900, 3000)))
    assert [step.chunks[0].size for step in steps_of(scheduler, 20) if step.chunks][:10] == sizes


@settings(max_examples=60)
@given(st.integers(1, 8), st.integers(2, 16), st.integers(1, 3000), st.sampled_from([64, 2048, 8192]))
def test_the_bench_allows_for_the_first_rows_head_start(stages, batch, context, budget):
    scheduler = make_scheduler(Capacity(9000, batch, budget, 4000, 16, False), stages)
    for seq in (seqs := [Seq([1] * context, RowParams(context, 9000)) for _ in range(batch)]):
        scheduler.add(seq)
    while len(seqs[-1].tokens) == context:
        while scheduler.schedule():
            pass
        step = scheduler.in_flight[0][0]
        scheduler.confirm(StepResult(step.id, [Outcome([1], None, 0)] * step.num_sampled, [], []))
    config = Mock(max_num_batched_tokens=budget, max_drafts=0, options=Mock(pipeline_parallel_size=stages))
    assert len(seqs[0].tokens) - len(seqs[-1].tokens) <= head_start(config, batch, context)


def test_requests_with_one_prompt_prefill_it_once():
    scheduler = make_scheduler(Capacity(200, 16, 1000, 400, 4, True), 1)
    for _ in range(4):
        scheduler.add(Seq(list(range(41)), RowParams(41, 200)))
    assert sum(chunk.size for step in steps_of(scheduler, 6) for chunk in step.chunks) == 41 + 3


def test_the_pages_of_a_row_that_overflowed_leave_the_cache():
    scheduler = make_scheduler(Capacity(200, 4, 8, 40, 4, True), 1)
    scheduler.add(Seq(list(range(20)), RowParams(20, 30)))
    while step := scheduler.schedule():
        scheduler.confirm(StepResult(step.id, [Outcome([], "error", 0)] * step.num_sampled, [], []))
    scheduler.add(again := Seq(list(range(20)), RowParams(20, 30)))
    scheduler.schedule()
    assert again.cached_tokens == 0
