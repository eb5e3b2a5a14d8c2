"""How the limits follow from the times, and how they are kept."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enfilade.parallel.all_reduce_limits import SIZES, fastest_limits, read_limits, store_limits
from enfilade.parallel.custom_all_reduce import Limits
from enfilade.runtime.driver.same_sums import SameSums


def line(microseconds, gb_per_second, sizes=SIZES):
    return {size: microseconds * 1e-6 + size / gb_per_second / 1e9 for size in sizes}


@pytest.mark.parametrize(
    ("one_shot", "two_shot", "wanted"),
    [
        (line(5, 40, SIZES[:6]), line(10, 120), (2**18, 2**23)),
        (line(5, 40, SIZES[:6]), line(10, 70), (2**18, 2**21)),
        (line(5, 400, SIZES[:6]), line(10, 10), (2**21, 0)),
        (line(50, 4), line(10, 200), (0, 2**23)),
        (line(30, 2), line(60, 8), (0, 0)),
        (line(25, 100), line(25, 100), (0, 0)),
    ],
)
def test_each_form_gets_the_sizes_at_which_it_is_fastest(one_shot, two_shot, wanted):
    assert fastest_limits({"NCCL": line(25, 100), "one-shot": one_shot, "two-shot": two_shot}) == wanted


def test_one_noisy_time_does_not_end_a_form():
    times = {"NCCL": line(25, 100), "two-shot": line(10, 200) | {2**16: 27e-6}}
    assert fastest_limits(times) == (0, 2**23)


@given(st.lists(st.floats(1e-6, 1e-2), min_size=21, max_size=21))
def test_no_form_gets_a_size_that_it_cannot_sum(seconds):
    each = iter(seconds)
    taken = {"NCCL": SIZES, "one-shot": SIZES[:6], "two-shot": SIZES[:7]}
    limits = fastest_limits({form: {size: next(each) for size in sizes} for form, sizes in taken.items()})
    assert limits.one_shot <= SIZES[5] and limits.two_shot <= SIZES[6]


DAMAGED = [b"", b"\xff", b"[1, 2]", b'{"one_shot": 16}', b'{"one_shot": 16, "two_sh']
DAMAGED += [json.dumps({"one_shot": 16, "two_shot": bad}).encode() for bad in (-1, "16", 1.5, True, 2**70)]


@pytest.mark.parametrize("content", [None, *DAMAGED])
def test_starts_that_find_no_sound_file_all_end_with_the_same_limits(tmp_path, content):
    path, starts = tmp_path / "state" / "all-reduce" / "gpus.json", Barrier(6)
    if content is not None:
        path.parent.mkdir(parents=True)
        path.write_bytes(content)
    assert read_limits(path) is None

    def start(number):
        starts.wait()
        return store_limits(path, Limits(16 * number, 0), {"seconds": line(1, 1)})

    with ThreadPoolExecutor(starts.parties) as pool:
        assert set(pool.map(start, range(starts.parties))) == {read_limits(path)} != {None}


def test_the_driver_logs_each_stages_limits_and_warns_if_a_rebuilt_stage_cannot_keep_them(caplog):
    ranks = mock.Mock()
    ranks.call.return_value = [[[2**16, 2**22], "timed"]] * 2 + [[[0, 0], "read"]] * 2 + [[[0, 0], ""]] * 2
    with caplog.at_level(logging.INFO, "enfilade"):
        sums = SameSums(ranks, 2, 60)
        ranks.call.return_value = ["the shards are on several machines"] * 2 + [""] * 4
        sums.restore()
    ranks.call.assert_called_with("limit_all_reduce", [(2**16, 2**22), (0, 0), (0, 0)], timeout=60)
    first, second, warning = caplog.messages
    assert first == "All-reduces of stage 0: one-shot up to 64 KiB, two-shot up to 4096 KiB, and NCCL above; timed"
    assert second == "All-reduces of stage 1: NCCL at every size; read"
    assert warning.startswith("Stage 0 now sums with NCCL alone, as the shards are on several machines")
