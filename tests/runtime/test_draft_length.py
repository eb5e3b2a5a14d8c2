"""The choice of draft length, against a simulated pipeline with a clock of its own."""

import random
from collections import Counter, deque

import pytest

from enfilade.runtime.config.engine import EngineConfig, SpeculativeConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.driver.acceptance import Acceptance
from enfilade.runtime.driver.draft_length import DraftLength
from enfilade.runtime.driver.round_times import DrafterCost
from enfilade.runtime.driver.scheduler import Scheduler
from enfilade.runtime.driver.seqs import Capacity, Seq
from enfilade.runtime.steps import Outcome, RowParams, StepResult

LENGTHS = (0, 1, 3, 7, 15)


def like_a_gpu(rows, width, drafts):
    """Milliseconds: reading the weights or the arithmetic, whichever is longer, then the KV, then the drafter."""
    return max(3.0, 0.015 * rows * width) + 0.05 * rows, (max(0.8, 0.05 * rows) if drafts else 0.1)


def like_a_cpu(rows, width, drafts):
    return 20 + 4.0 * rows * width, (5 + 6.0 * rows if drafts else 1)


def like_a_draft_model(rows, width, drafts):
    """Each draft costs a third of a step."""
    layers, _ = like_a_gpu(rows, width, drafts)
    return layers, drafts * like_a_gpu(rows, 1, 0)[0] / 3


class Simulation:
    """Every right token is 1, and each draft is right with the probability `rate`."""

    def __init__(self, cost, stages, rows, lengths=LENGTHS, autoregressive=False):
        self.cost, self.free_at, self.now, self.rng = cost, [0.0] * stages, 0.0, random.Random(0)
        acceptance, longest = Acceptance(LENGTHS[-1]), lengths[-1] if autoregressive else LENGTHS[-1]
        speculative = SpeculativeConfig("simulated", longest, len(lengths) > 1, {}, autoregressive=autoregressive)
        self.proposed = EngineConfig(
            EngineOptions("m"), None, speculative, "cpu", 0, "float32", 9, 9, 9
        ).drafts_proposed
        guess = DrafterCost(0.2, autoregressive)
        length = DraftLength(lengths, acceptance, stages, guess, lambda: self.now, self.proposed)
        self.scheduler = Scheduler(Capacity(10**6, 256, 8192, 10**5, 64, False), stages, length)
        self.pending, self.drafts, self.done_at = deque(), {}, {}
        self.add(rows)

    def add(self, rows, speculate=True):
        for _ in range(rows):
            self.scheduler.add(Seq([1], RowParams(1, 10**6, speculate=speculate)))

    def run(self, steps, rate, arrival_every=0):
        """Tokens a millisecond, and the commonest draft length. An arrival replaces the oldest request."""
        start, tokens, widths = self.now, 0, Counter()
        for number in range(steps):
            if arrival_every and number % arrival_every == 0 and not self.scheduler.waiting:
                self.scheduler.remove(next(iter(self.scheduler.running)))
                self.add(1)
            while step := self.scheduler.schedule():
                self.pending.append(self._execute(step, rate))
                widths[step.width] += 1
            self.now, result = self.pending.popleft()
            tokens += sum(len(progress.tokens) for progress in self.scheduler.confirm(result))
        return tokens / (self.now - start), widths.most_common(1)[0][0] - 1

    def _execute(self, step, rate):
        rows, outcomes = step.rounds + [chunk.row for chunk in step.chunks], []
        drafts = self.proposed(step.width, len(step.rounds)) if step.drafts else 0
        layers, drafter = self.cost(len(rows), step.width, drafts)
        time = max(self.now, self.done_at.get(step.needs, 0))
        for stage, free_at in enumerate(self.free_at):
            own = layers / len(self.free_at) + (drafter if stage == len(self.free_at) - 1 else 0)
            time = self.free_at[stage] = max(time, free_at) + own * self.rng.uniform(0.97, 1.03)
        self.done_at[step.id] = time
        speculates = {seq.row: seq.params.speculate for seq in self.scheduler.running}
        for row in rows:
            verified = self.drafts[row][: step.width - 1] if row in step.rounds else []
            self.drafts[row] = [int(self.rng.random() < rate) for _ in range(drafts * speculates[row])]
            outcomes.append(Outcome([1] * ([*verified, 0].index(0) + 1), None, len(verified), self.drafts[row]))
        return time, StepResult(step.id, outcomes, [], [])


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize(("cost", "rows"), [(like_a_gpu, 1), (like_a_gpu, 16), (like_a_gpu, 64), (like_a_cpu, 4)])
@pytest.mark.parametrize("rate", [0.0, 0.5, 0.85])
def test_it_comes_close_to_the_best_fixed_length(stages, cost, rows, rate):
    steps = 2400 // min(rows, 8)

    def speed(lengths, steps):
        simulation = Simulation(cost, stages, rows, lengths)
        simulation.run(100 * stages if len(lengths) > 1 else 10, rate)
        return simulation.run(steps, rate)[0]

    best = max(speed((length,), steps // 2) for length in LENGTHS)
    assert speed(LENGTHS, steps) > 0.9 * best


@pytest.mark.parametrize("stages", [1, 2])
def test_it_goes_down_to_zero_and_back_up(stages):
    simulation = Simulation(like_a_gpu, stages, 2)
    assert simulation.run(400, 0.9)[1] >= 7
    simulation.run(500, 0.0)
    assert simulation.run(200, 0.0)[1] == 0
    simulation.run(300, 0.9)
    assert simulation.run(200, 0.9)[1] >= 7


def test_it_shortens_under_load():
    simulation = Simulation(like_a_gpu, 1, 1)
    assert simulation.run(300, 0.6)[1] >= 7
    simulation.add(200)
    assert simulation.run(150, 0.6)[1] <= 1


@pytest.mark.parametrize(("cost", "stages", "rows"), [(like_a_cpu, 1, 4), (like_a_cpu, 4, 16), (like_a_gpu, 1, 64)])
def test_it_learns_on_a_server_where_prompts_never_stop_coming(cost, stages, rows):
    def speed(lengths):
        simulation = Simulation(cost, stages, rows, lengths)
        simulation.run(10, 0.5)
        simulation.run(400 if len(lengths) > 1 else 10, 0.5, arrival_every=2)
        return simulation.run(400, 0.5, arrival_every=2)[0]

    assert speed(LENGTHS) > 0.9 * max(speed((length,)) for length in LENGTHS)


@pytest.mark.parametrize("stages", [2, 4])
def test_costs_measured_with_an_empty_pipeline_do_not_hold_it_back_when_full(stages):
    simulation = Simulation(like_a_gpu, stages, 1)
    simulation.run(300, 0.0)
    simulation.run(500, 0.9)
    simulation.add(stages - 1)
    simulation.run(100, 0.9)
    simulation.run(500, 0.0)
    assert simulation.run(100, 0.0)[1] == 0


def test_costs_from_long_contexts_do_not_outlive_them():
    simulation = Simulation(lambda *step: [3 * ms for ms in like_a_gpu(*step)], 1, 1)
    simulation.run(300, 0.0)
    simulation.run(400, 0.9)
    simulation.cost = like_a_gpu
    simulation.run(500, 0.0)
    assert simulation.run(100, 0.0)[1] == 0


def test_one_drafting_row_does_not_widen_a_batch_of_plain_ones():
    simulation = Simulation(like_a_gpu, 1, 1)
    simulation.add(63, speculate=False)
    assert simulation.run(200, 0.9)[1] == 0


@pytest.mark.parametrize(("rate", "best"), [(0.1, 0), (0.5, 1), (0.95, 5)])
def test_a_drafter_that_pays_for_each_draft_finds_its_length_from_any_other(rate, best):
    for earlier_rate in (0.0, 0.5, 1.0):
        simulation = Simulation(like_a_draft_model, 1, 4, (0, 1, 3, 5), autoregressive=True)
        simulation.run(200, earlier_rate)
        simulation.run(400, rate)
        assert simulation.run(100, rate)[1] == best


@pytest.mark.parametrize("stages", [1, 2])
def test_a_useless_drafter_costs_a_large_batch_little_from_the_start(stages):
    """A draft model that has fallen behind may need three steps' time to catch up."""

    def cost(rows, width, drafts):
        layers, drafter = like_a_draft_model(rows, width, drafts)
        return layers, drafter + (3 * layers if drafts and width == 1 else 0)

    plain = Simulation(like_a_draft_model, stages, 64, (0,)).run(256 * stages, 0.0)[0]
    useless = Simulation(cost, stages, 64, (0, 1, 3, 5), autoregressive=True)
    assert useless.run(512 * stages, 0.0)[0] > 0.9 * plain
