"""Prefix snapshots when anything may happen between any two messages, and when copies fail."""

import random
from collections import Counter

import pytest
import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from enfilade.runtime.driver.capacity import fit
from enfilade.runtime.driver.watching import read_stats
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.steps import CAPTURE, FEATURE_RESTORE, RESTORE, Budget
from tests.probes import SPOILERS
from tests.runtime.snapshot_rig import FEATURES, NAN, PAGE, SPAN, Rig, assert_holds, configure
from tests.runtime.test_scheduler import check_books

STEM, OTHER = (random.Random(seed).choices((1, 2), k=40) for seed in (0, 1))
TRAPS = [(1, FEATURE_RESTORE)] * 3 + [(0, CAPTURE), (1, CAPTURE), (0, RESTORE), (1, RESTORE)]


class Machine(RuleBasedStateMachine):
    def __init__(self, folder, reached):
        super().__init__()
        self.folder, self.reached, self.texts, self.tokens_of = folder, reached, [STEM[:17], STEM[:30]], {}

    @initialize(
        slots=st.sampled_from([30, 8, 4, 2, 1]),
        pages=st.sampled_from([60, 15]),
        features=st.sampled_from(["on", "on", "on", "off"]),
        recurrent=st.sampled_from([True, True, False]),
    )
    def start(self, **sizes):
        self.rig = Rig(self.folder, **sizes)
        snapshot = self.rig.cache.snapshot

        def noting(seq, position):
            snapshot(seq, position)
            if self.rig.capacity.num_snapshots:
                self.tokens_of[key := self.rig.cache._snapshot_keys(seq, position)[1]] = seq.tokens[:position]
                self.reached["upgrades"] += self.rig.table.get(key).replaces is not None

        self.rig.cache.snapshot = noting

    @rule(seed=st.integers(0, 999), together=st.integers(1, 3), messages=st.sampled_from([9, 0, 1, 3, 20]))
    def ask(self, seed, together, messages):
        """A recent prompt or conversation, or its start, goes on. Prompt logprobs make it start cold."""
        draw = random.Random(f"{seed} {len(self.texts)}")
        for _ in range(together):
            text = draw.choice(self.texts[-6:] + self.texts[:2])[: draw.choice([33, 33, 33, 13, 22])]
            prompt = text + draw.choices((1, 2), k=draw.choice([1, 1, 3, SPAN - 1, 12]))
            if draw.random() < 0.03:
                self.rig.submit([*text, *[NAN] * 12])
            else:
                scored = 0 if draw.random() < 0.15 else None
                seq = self.rig.submit(prompt, draw.choice([1, 3, 20]), prompt_logprobs=scored)
                self.texts += [prompt[:-1], self.rig.wanted[seq]]
        self.rig.plan()
        self.hear(messages, True, (0, 1))

    @rule(trap=st.sampled_from(TRAPS), how=st.sampled_from(list(SPOILERS)), seed=st.integers(0, 999))
    def ask_and_spoil_the_next_copy(self, trap, how, seed):
        self.rig.ranks.traps[trap[0]][trap[1]] = how
        self.ask(seed, 1, seed % 8)

    @rule(messages=st.integers(1, 6), result=st.booleans(), ranks=st.sampled_from([(0, 1), (0,), (1,), ()]))
    def hear(self, messages, result, ranks):
        for _ in range(messages):
            self.rig.deliver(result, ranks)
            self.bytes_are_exact_and_confirmed_snapshots_whole()

    @rule(event=st.sampled_from(["abort"] * 6 + ["flush", "death"]), which=st.integers(0, 9))
    def disturb(self, event, which):
        if event == "flush":
            self.rig.cache.clear()
        elif event == "death":
            self.rig.lose_ranks()
        elif self.rig.wanted:
            del self.rig.wanted[seq := list(self.rig.wanted)[which % len(self.rig.wanted)]]
            self.reached["aborts"] += seq in self.rig.scheduler.running
            self.rig.scheduler.remove(seq)

    @invariant()
    def bytes_are_exact_and_confirmed_snapshots_whole(self):
        rig, first = self.rig, self.rig.capacity.max_num_seqs + 1
        check_books(rig.scheduler)
        held = [each for newest in rig.table._by_key.values() for each in (newest, newest.replaces) if each]
        slots = [each.slot for each in held] + rig.table._free
        assert sorted(slots) == list(range(first, first + rig.capacity.num_snapshots))
        stores = [runner.snapshots.slots for runner in rig.ranks.rounds]
        allocated = [sum(tensor.nbytes for tensor in store.values()) for store in stores]
        assert sum(allocated) == rig.capacity.num_snapshots * rig.capacity.snapshot_bytes
        assert max(allocated) <= rig.config.options.prefix_checkpoint_bytes
        changes = filter(None, (rig.cache._next, *rig.cache._in_flight.values()))
        pending, size = {snapshot for each in changes for _, snapshot in each.saves}, 0
        for each, store in ((each, store) for each in held for store in stores):
            own = {name: t[each.slot - first] for name, t in store.items() if each.has_features or name not in FEATURES}
            size += sum(tensor.nbytes for tensor in own.values())
            if each not in pending:
                assert not each.replaces
                assert_holds(own, self.tokens_of[each.key], 0)
        assert read_stats(rig.scheduler, 0, 0).checkpoint_bytes == size

    def teardown(self):
        if rig := getattr(self, "rig", None):
            rig.drain()
            assert rig.scheduler.pool.free == rig.capacity.num_pages
            self.reached.update(rig.cache.counts, evictions=rig.table.evictions, preemptions=rig.scheduler.preemptions)
            self.reached["page copies"] += rig.ranks.page_copies


@pytest.mark.parametrize("examples", [50, pytest.param(600, marks=pytest.mark.full)])
def test_nothing_stale_is_read_and_every_byte_is_counted(tiny_qwen3, examples):
    reached = Counter()
    how = settings(max_examples=examples, stateful_step_count=40, suppress_health_check=list(HealthCheck))
    events = "hits_with_features", "hits_without_features", "failed_captures", "failed_restores", "upgrades"
    events += "evictions", "preemptions", "aborts", "page copies"
    for attempt in range(6):  # What Hypothesis draws depends on the modules that are loaded, and upgrades are rare.
        run_state_machine_as_test(seed(attempt)(lambda: Machine(tiny_qwen3, reached)), settings=how)
        if all(reached[event] for event in events):
            return
    pytest.fail(f"some events never happened: {reached}")


def replace_state(rig, rank, name, change):
    """What happens if a model or a drafter puts a new tensor in `step.state`, and does not write in place."""
    state = rig.ranks.rounds[rank].state
    state[name] = change(state[name])


def held(rig):
    return sorted((each.position, each.has_features) for each in rig.table._by_key.values())


def without_features(folder, slots=8):
    """A rig whose snapshot after 16 tokens has lost its features."""
    rig = Rig(folder, slots)
    rig.run(STEM[:25])
    rig.ranks.traps[1][FEATURE_RESTORE] = "midway"
    seq = rig.run([*STEM[:16], 3])
    assert (seq.cached_tokens, seq.first_valid_position, held(rig)[0]) == (16, 16, (16, False))
    return rig


@pytest.mark.parametrize("how", SPOILERS)
@pytest.mark.parametrize("rank", [0, 1])
def test_a_failed_upgrade_leaves_the_old_snapshot_and_the_next_one_replaces_it(tiny_qwen3, rank, how):
    rig = without_features(tiny_qwen3)
    rig.run([3])  # Its step carries the capture of the answer before it.
    rig.run([3])
    rig.ranks.traps[rank][CAPTURE] = how
    for features in (False, True):
        rig.run([*STEM[:16], *OTHER[:20]], prompt_logprobs=0)
        seq = rig.run([*STEM[:16], 4])
        assert (seq.cached_tokens, seq.first_valid_position, rig.cache.counts["failed_captures"]) == (
            16,
            0 if features else 16,
            1,
        )


def test_snapshots_have_features_again_once_the_ring_has_filled_past_the_first_valid_position(tiny_qwen3):
    rig = without_features(tiny_qwen3)
    for extra in range(2, SPAN + 2):
        seq = rig.run([*STEM[:16], *[10 + extra] * extra])
        key = rig.cache._snapshot_keys(seq, 16 + extra)[1]
        assert (seq.first_valid_position, rig.table.get(key).has_features) == (16, extra >= SPAN)


def test_a_failed_capture_in_a_full_cache_evicts_nothing(tiny_qwen3):
    rig = Rig(tiny_qwen3, 4)
    for token in range(10, 16):
        rig.run([token] * 2)
    rig.run([15] * 2)  # This one adds nothing, but its step carries the last capture.
    before, evictions = set(rig.table._by_key), rig.table.evictions
    rig.run([20] * 2)
    replace_state(rig, 0, "tail", torch.Tensor.double)
    assert rig.run([20] * 3).cached_tokens == 0
    assert rig.cache.counts["failed_captures"] == 1 and rig.table.evictions == evictions > 0
    assert before < set(rig.table._by_key)


@pytest.mark.parametrize(
    ("change", "found"),
    [(lambda tensor: tensor[:, :1], "torch.int64 [1]"), (torch.Tensor.double, "torch.float64 [2]")],
    ids=["would broadcast", "would convert"],
)
def test_state_that_is_not_as_declared_is_never_copied_and_answers_stay_right(tiny_qwen3, change, found, caplog):
    rig = Rig(tiny_qwen3, 8)
    replace_state(rig, 1, "kept", change)
    prompt = STEM[: 2 * PAGE + 9]
    rig.run(prompt)
    assert rig.run([*prompt, 3], count=5).cached_tokens == 0
    written = [[bool(t.any()) for t in runner.snapshots.slots.values()] for runner in rig.ranks.rounds]
    assert written == [[True] * 2, [False] * 4]
    cause = f"kept cannot be copied from {found} to torch.int64 [2]"
    assert f"capture failed on rank 1: raised ValueError: {cause}" in caplog.text


def test_a_budget_that_is_too_small_or_too_large_is_named(tiny_qwen3, caplog):
    rig = Rig(tiny_qwen3, 0)
    assert not rig.capacity.prefix_caching and "takes 112 bytes of prefix_checkpoint_bytes" in caplog.text
    with pytest.raises(ConfigError, match="lower prefix_checkpoint_bytes"):
        fit(configure(tiny_qwen3, prefix_checkpoint_bytes=1000), [Budget(spare=1000, row=10, page=10, row_state=100)])


def test_without_features_more_snapshots_fit_and_a_model_with_no_row_state_needs_none(tiny_qwen3):
    on, off = (Rig(tiny_qwen3, 6, features=features) for features in ("on", "off"))
    assert (on.capacity.num_snapshots, off.capacity.num_snapshots) == (6, 14)
    assert not FEATURES.keys() & off.ranks.rounds[1].snapshots.slots.keys()
    rig = Rig(tiny_qwen3, 0, features="off", recurrent=False)
    rig.run(STEM)
    seq = rig.run([*STEM[:13], 3])
    assert (rig.capacity.num_snapshots, seq.cached_tokens, seq.first_valid_position) == (0, 12, 12)
