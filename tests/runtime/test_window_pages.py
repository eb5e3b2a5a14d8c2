"""How the scheduler treats sliding groups, against fake ranks that check every position that a token reads."""

import random
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enfilade.runtime.cache_groups import CacheGroups, pages_touched
from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.steps import Outcome, RowParams, StepResult
from tests.runtime.test_scheduler import check_books, make_scheduler, play

PAGE, WINDOW, CHUNK, SLIDING = 4, 16, 8, 5
WINDOWS = st.tuples(st.integers(0, 1), st.integers(1, 3), st.sampled_from([1, 2, 5, 8, 17]), st.sampled_from([1, 6]))


@pytest.mark.parametrize("examples", [300, pytest.param(3000, marks=pytest.mark.full)])
def test_every_position_that_is_read_holds_its_own_kv_and_every_request_ends(examples):
    @settings(max_examples=examples)
    @given(
        seed=st.integers(0, 2**32),
        windows=WINDOWS,
        stages=st.integers(1, 4),
        lengths=st.sampled_from([(0,), (1,), (4,), (0, 1, 4)]),
        snapshots=st.sampled_from([0, 0, 1, 3, 50]),
        page_size=st.sampled_from([1, 4, 16]),
        spare_pages=st.sampled_from([0, 1, 5, 20, 400]),
        rows=st.integers(1, 8),
        budget=st.sampled_from([1, 7, 32, 500]),
        caching=st.sampled_from([True, True, False]),
        failures=st.sampled_from([0, 0.01, 0.1]),
        masked=st.sampled_from([0, 0, 0.5, 1]),
        priorities=st.booleans(),
        small_step=st.sampled_from([8, 512]),
        lookahead=st.sampled_from([0, 0, 1, 4]),
    )
    def check(small_step, **case):
        with patch("enfilade.runtime.driver.chunking._SMALL_STEP", small_step):
            play(**case)

    check()


@pytest.mark.parametrize("full", [0, 1])
def test_the_random_play_reaches_preemption_hits_and_copies(full):
    for snapshots in (0, 6):
        runs = [play(seed, 2, (4,), 4, 9, 8, 32, True, snapshots, windows=(full, 2, 8, 6)) for seed in range(30)]
        assert sum(scheduler.preemptions for scheduler, _ in runs) > 3
        assert sum(scheduler.cache.counts["prefix_cache_hits"] for scheduler, _ in runs) > 100
        assert (sum(ranks.page_copies for _, ranks in runs) > 0) == (snapshots > 0)


def sliding_groups(full=1):
    return CacheGroups(full, SLIDING, WINDOW, pages_touched(WINDOW - 1 + CHUNK, PAGE))


class Server:
    """Its ranks answer with the token 1."""

    def __init__(self, pages, groups, stages=1, budget=32):
        self.scheduler = make_scheduler(Capacity(9000, 8, budget, pages, PAGE, True, groups=groups), stages)
        self.chunks, self.most_used = [], 0

    def submit(self, prompt, count=1):
        self.scheduler.add(seq := Seq(list(prompt), RowParams(len(prompt), len(prompt) + count)))
        return seq

    def step(self, finish=None):
        scheduler = self.scheduler
        while step := scheduler.schedule():
            self.chunks += [chunk.size for chunk in step.chunks]
        self.most_used = max(self.most_used, scheduler.pool.size - scheduler.pool.free)
        step, seqs = scheduler.in_flight[0]
        ends = ["length" if len(seq.tokens) + 1 == seq.params.limit else None for seq, _ in seqs[: step.num_sampled]]
        scheduler.confirm(StepResult(step.id, [Outcome([1], finish or end, 0) for end in ends], [], []))

    def drain(self, finish=None):
        while self.scheduler.running or self.scheduler.waiting or self.scheduler.in_flight:
            self.step(finish)
        check_books(self.scheduler)

    def run(self, prompt, count=1, finish=None):
        seq = self.submit(prompt, count)
        self.drain(finish)
        return seq


def text(seed, length):
    return random.Random(seed).choices(range(2, 1000), k=length)


@pytest.mark.parametrize("full", [0, 1])
@pytest.mark.parametrize("stages", [1, 3])
def test_a_long_request_holds_a_window_and_its_chunks_in_flight(full, stages):
    server = Server(10_000, sliding_groups(full), stages)
    server.run(text(0, 1024), 200)
    assert set(server.chunks) == {32}
    assert server.most_used <= full * 1224 / PAGE + SLIDING * ((WINDOW + (stages + 1) * 32) / PAGE + 1)


def test_in_the_smallest_pool_a_prefill_still_takes_the_assured_chunk():
    groups = sliding_groups()
    server = Server(groups.pool_pages(1000 // PAGE), groups)
    server.run(text(0, 1000))
    assert min(server.chunks[:-1]) >= CHUNK and not server.scheduler.preemptions


def test_a_long_prefill_leaves_decoding_requests_their_next_pages():
    server = Server(500, sliding_groups(), budget=512)
    for seed in range(3):
        server.submit(text(seed, 30), 60)
    server.submit(text(3, 800))
    server.drain()
    assert max(server.chunks) > 100 and not server.scheduler.preemptions


@pytest.mark.parametrize("full", [0, 1])
def test_while_nothing_is_evicted_every_hit_is_that_of_full_attention(full):
    rng, history = random.Random(0), [text(0, 100)]
    windowed, plain = Server(100_000, sliding_groups(full)), Server(100_000, CacheGroups())
    for seed in range(1, 60):
        earlier = rng.choice(history)
        prompt = earlier[: rng.choice([len(earlier), rng.randrange(len(earlier))])] + text(seed, rng.randint(1, 50))
        count = rng.randint(1, 30)
        found, wanted = windowed.run(prompt, count), plain.run(prompt, count)
        assert found.cached_tokens == wanted.cached_tokens
        history.append(found.tokens)
    assert plain.scheduler.cache.counts["prefix_cache_hits"] > 2000


@pytest.mark.parametrize("full", [0, 1])
def test_a_long_prompt_evicts_its_own_passed_windows_before_those_that_turns_need(full):
    """The long prompt writes more sliding pages than the pool holds."""
    server, system = Server(900, sliding_groups(full), budget=16), text(0, 60)
    server.run(system + text(1, 30))
    turn = server.run(system + text(2, 40), 41)
    assert turn.cached_tokens == 60
    server.run(text(3, 1200))
    assert server.run(turn.tokens + text(4, 9)).cached_tokens == 140
    assert server.run(turn.tokens[:97] + text(5, 9)).cached_tokens == 96  # Its reasoning is left out.
    assert server.run(system + text(6, 9)).cached_tokens == 60


def test_the_second_prompt_with_a_prefix_hits_in_a_cache_that_was_full():
    server, system = Server(900, sliding_groups()), text(0, 60)
    for seed in range(1, 60):
        server.run(text(seed, 15))
    assert len(server.scheduler.pool._empty) <= 2 * SLIDING
    server.run(system + text(60, 60))
    assert server.run(system + text(61, 9)).cached_tokens == 60


def test_a_window_that_was_missed_is_kept_once_it_has_been_computed_again():
    server, system = Server(900, sliding_groups(), budget=16), text(0, 60)
    server.run(system + text(1, 800))
    assert server.run(system + text(2, 800)).cached_tokens == 0
    assert server.run(system + text(3, 9)).cached_tokens == 60


@pytest.mark.parametrize("full", [0, 1])
def test_requests_with_one_prefix_prefill_it_once(full):
    server = Server(10_000, sliding_groups(full), budget=64)
    for seed in range(1, 5):
        server.submit(text(0, 100) + text(seed, 30))
    server.drain()
    assert sum(server.chunks) == 100 + 4 * 30


@pytest.mark.parametrize("full", [0, 1])
def test_the_released_pages_of_a_row_that_overflowed_leave_the_cache_too(full):
    server = Server(10_000, sliding_groups(full))
    server.run(text(0, 200), finish="error")
    assert not server.scheduler.pool._page_of
    assert server.run(text(0, 50)).cached_tokens == 0
