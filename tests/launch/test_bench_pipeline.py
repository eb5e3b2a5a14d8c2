"""The simulated pipeline's arithmetic, on a clock of its own."""

import pytest

from enfilade.launch.tools.bench.pipeline.fake import LINK, Timeline
from enfilade.launch.tools.bench.pipeline.run import balance
from enfilade.launch.tools.bench.pipeline.times import StageTimes
from enfilade.runtime.steps import Chunk, Step

TIMES = StageTimes(
    layer={"1": [(1, 1), (5, 2), (9, 6)], "4": [(1, 2), (9, 10)]},
    tail={"1": [(1, 3), (9, 3)], "1, drafting": [(1, 5), (9, 5)], "4": [(1, 7), (9, 15)]},
    prefill=[(2, 1), (102, 11)],
    launching=4,
)


def step(number=1, needs=0, rows=1, width=1, drafts=False, chunk=0):
    chunks = [Chunk(0, 0, chunk)] if chunk else []
    return Step(number, needs, [], [], [], width, drafts, list(range(rows)), chunks, rows, [], [])


def test_times_are_read_between_and_beyond_the_measurements():
    assert [TIMES.device(step(rows=rows), 10, False) for rows in (1, 3, 5, 7, 13)] == [10, 15, 20, 40, 100]
    assert [TIMES.device(step(drafts=drafts), 10, True) for drafts in (False, True)] == [13, 15]
    assert TIMES.device(step(rows=3, width=4), 10, True) == 40 + 9
    assert [TIMES.device(step(rows=0, chunk=size), 10, True) for size in (1, 52)] == [10, 60]
    assert TIMES.device(step(rows=5, chunk=52), 10, False) == 20 + 50


def test_stages_overlap_unless_a_step_needs_the_last_commit():
    free, chained = Timeline(TIMES, [10, 7]), Timeline(TIMES, [10, 7])
    assert [free.add(step(n), 0) for n in (1, 2, 3)] == pytest.approx([20, 30, 40], abs=10 * LINK)
    assert [chained.add(step(n, needs=n - 1), 0) for n in (1, 2, 3)] == pytest.approx([20, 40, 60], abs=10 * LINK)
    assert free.add(step(4), 100) == pytest.approx(120, abs=10 * LINK)


def test_a_stage_that_waits_for_its_host_is_not_busy():
    timeline = Timeline(TIMES, [10, 7])
    assert [timeline.add(step(n, chunk=2), 0) for n in (1, 2)] == pytest.approx([50, 90], abs=10 * LINK)
    assert [worked for _, worked in timeline.work] == [[10, 10]] * 2
    assert Timeline(TIMES, [10, 7]).add(step(chunk=2), 0, in_graph=True) == pytest.approx(20, abs=10 * LINK)


def test_the_last_stage_gives_up_layers_for_its_other_work():
    assert balance(36, 2, 0) == [18, 18] and balance(36, 2, 8) == [22, 14]
    assert balance(36, 4, 4) == [10, 10, 10, 6] and balance(36, 4, 50) == [12, 12, 11, 1]
