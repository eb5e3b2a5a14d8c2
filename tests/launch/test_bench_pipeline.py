"""What the simulated pipeline must respect, on a clock of its own."""

from inspect import signature
from itertools import pairwise

import pytest

from enfilade.launch.tools.bench.pipeline import measure
from enfilade.launch.tools.bench.pipeline.fake import LINK, TimedWorker, Timeline
from enfilade.launch.tools.bench.pipeline.times import StageTimes
from enfilade.parallel.topology import balance
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.rank.round import Round
from enfilade.runtime.rank.worker import Worker
from enfilade.runtime.steps import Chunk, Step
from tests.families.tiny import write_family

TIMES = StageTimes(
    layer={"1": [(1, 1), (5, 2), (9, 6)], "4": [(1, 2), (9, 10)]},
    tail={"1": [(1, 3), (9, 3)], "1, drafting": [(1, 5), (9, 5)], "4": [(1, 7), (9, 15)]},
    prefill=[(2, 1), (102, 11)],
    launching=4,
)
LAYERS = [12, 7]


def step(number=1, needs=0, rows=1, width=1, drafts=False, chunk=0):
    chunks = [Chunk(0, 0, chunk)] if chunk else []
    return Step(number, needs, [], [], [], width, drafts, list(range(rows)), chunks, rows, [], [])


def layer_time(**shape):
    return TIMES.device(step(**shape), 1, False)


def stage_times(**shape):
    return [TIMES.device(step(**shape), layers, layers == LAYERS[-1]) for layers in LAYERS]


def about(seconds):
    return pytest.approx(seconds, abs=10 * LINK)


def test_a_measured_size_takes_its_measured_time():
    for width in 1, 4:
        for rows, seconds in TIMES.layer[str(width)]:
            assert layer_time(rows=rows, width=width) == seconds
    for tokens, seconds in TIMES.prefill:
        assert layer_time(rows=0, chunk=tokens) == seconds


def test_other_sizes_are_on_the_line_through_the_nearest_measurements():
    for smaller, middle, larger in (1, 3, 5), (5, 7, 9), (5, 9, 13):
        assert 2 * layer_time(rows=middle) == layer_time(rows=smaller) + layer_time(rows=larger)
    assert layer_time(rows=0, chunk=1) == layer_time(rows=0, chunk=2)


@pytest.mark.parametrize(
    ("kind", "shape"), [("1", {}), ("1, drafting", {"drafts": True}), ("4", {"width": 4})], ids=range(3)
)
def test_only_the_last_stage_samples_and_drafts(kind, shape):
    for rows, tail in TIMES.tail[kind]:
        layers = 10 * layer_time(rows=rows, **shape)
        assert TIMES.device(step(rows=rows, **shape), 10, False) == layers
        assert TIMES.device(step(rows=rows, **shape), 10, True) == layers + tail
    assert TIMES.device(step(rows=0, chunk=52), 10, True) == 10 * layer_time(rows=0, chunk=52)


def test_a_mixed_step_reads_the_weights_once():
    apart = layer_time(rows=5) + layer_time(rows=0, chunk=52)
    reading_weights = layer_time(rows=0, chunk=1)
    assert layer_time(rows=5, chunk=52) == apart - reading_weights


def test_independent_steps_end_at_the_pace_of_the_slowest_stage():
    timeline, stages = Timeline(TIMES, LAYERS), stage_times()
    ends = [timeline.add(step(number), 0) for number in (1, 2, 3)]
    assert ends[0] == about(sum(stages))
    assert [later - earlier for earlier, later in pairwise(ends)] == about([max(stages)] * 2)
    assert timeline.add(step(4), 100) == about(100 + sum(stages))


def test_a_step_that_needs_the_last_commit_overlaps_nothing():
    timeline = Timeline(TIMES, LAYERS)
    for number in 1, 2, 3:
        assert timeline.add(step(number, needs=number - 1), 0) == about(number * sum(stage_times()))


def test_a_stage_that_waits_for_its_host_is_not_busy():
    timeline, stages = Timeline(TIMES, LAYERS), stage_times(chunk=2)
    launching = LAYERS[0] * TIMES.launching
    for number in 1, 2:
        assert timeline.add(step(number, chunk=2), 0) == about(number * launching + stages[1])
    assert [worked for _, worked in timeline.work] == [stages] * 2
    assert Timeline(TIMES, LAYERS).add(step(chunk=2), 0, in_graph=True) == about(sum(stages))


@pytest.mark.parametrize(("stages", "tail"), [(2, 0), (2, 8), (4, 4), (3, 2.5), (4, 50)])
def test_the_last_stage_gives_up_layers_for_its_other_work(stages, tail):
    layers = balance(36, stages, tail)
    assert (len(layers), sum(layers)) == (stages, 36) and min(layers) >= 1
    loads = [*layers[:-1], layers[-1] + tail]
    # No stage with a layer to spare could lighten the load by passing it on.
    assert all(load <= min(loads) + 1 for load, count in zip(loads, layers, strict=True) if count > 1)


@pytest.mark.parametrize("method", ["measure", "start", "step"])
def test_a_simulated_rank_takes_what_the_driver_sends_a_real_one(method):
    simulated, real = (list(signature(getattr(each, method)).parameters) for each in (TimedWorker, Worker))
    assert simulated == real


def test_stages_are_measured_with_their_kv_cache_groups(tmp_path, monkeypatch):
    rounds = []
    monkeypatch.setattr(measure, "Round", lambda *args: rounds.append(Round(*args)) or rounds[-1])
    sizes = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "pp_layer_partition": [3, 2]}
    times = measure.measure_stages(EngineOptions(write_family(tmp_path, "gemma4"), device="cpu", **sizes), 100)
    assert [size for size, _ in times.prefill] == [2, 4, 16]
    for stage in rounds:
        full, *sliding = (set(table.tolist()) for table in stage.table.page_tables[:, 1, :7])
        assert len(full) == 7 and sliding and all(len(pages) == 4 for pages in sliding)
