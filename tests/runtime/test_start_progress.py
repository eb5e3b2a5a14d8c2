"""A start may take any time while it advances. One that stalls names its rank and phase."""

import threading
import time

import pytest

from enfilade import LLM, RankFailure
from enfilade.kernels import backends
from enfilade.parallel.executor.stalls import StallClock
from enfilade.runtime.driver import loading_bar
from enfilade.runtime.rank.round import Round


@pytest.fixture
def quick_clock(monkeypatch):
    """The driver counts a second for each wait of a tenth."""
    monkeypatch.setattr(StallClock, "tick", lambda self: setattr(self, "idle_seconds", self.idle_seconds + 1))


def test_compiling_may_outlast_the_timeout(tiny_qwen3, monkeypatch, quick_clock):
    ticks, tick, run = [], StallClock.tick, Round.run
    monkeypatch.setattr(StallClock, "tick", lambda self: ticks.append(1) or tick(self))

    def compile_slowly(*arguments):
        while len(ticks) < 30:
            time.sleep(0.01)
            backends.note_compiled()
        return run(*arguments)

    monkeypatch.setattr(Round, "run", compile_slowly)
    monkeypatch.setattr("enfilade.runtime.rank.worker.working_bytes", lambda device, step: step() or 0)
    LLM(tiny_qwen3, device="cpu", start_timeout=20, show_progress=False).close()
    assert len(ticks) >= 30


@pytest.mark.parametrize(
    ("stuck_in", "phase"),
    [("loader.weights.Loader.slice_of", "loading weights"), ("rank.worker.Pipeline", "allocating its KV cache")],
)
def test_a_stall_names_the_rank_and_the_phase(tiny_qwen3, monkeypatch, quick_clock, stuck_in, phase):
    released = threading.Event()

    def hang(*_):
        released.wait()
        raise InterruptedError

    monkeypatch.setattr(f"enfilade.runtime.{stuck_in}", hang)
    try:
        with pytest.raises(RankFailure, match=f"rank 0 stalled while {phase}: nothing advanced for 10 s"):
            LLM(tiny_qwen3, device="cpu", start_timeout=10, show_progress=False)
    finally:
        released.set()


def test_the_rank_that_stopped_first_is_blamed():
    clock = StallClock()
    for rank, phase in [(3, "loading"), (0, "loading"), (2, "downloading"), (1, "loading"), (0, "loading")]:
        clock.note_progress(rank, phase)
    clock.note_reply(3)
    failure = clock.failure("load", [0, 1, 2], 5)
    assert failure.rank == 2
    assert failure.cause == "stalled while downloading: nothing advanced for 5 s (also unfinished: rank 0, rank 1)"
    assert "stalled while running `start`" in clock.failure("start", [0, 3], 5).cause


def test_with_no_terminal_a_long_download_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(loading_bar, "_LOG_SECONDS", 0)
    with caplog.at_level("INFO", "enfilade"):
        loading_bar.LoadingBar(shown=True).on_event(2, "downloaded", (15e8, 4e9))
    assert caplog.messages == ["Downloading for rank 2: 1.5 of 4.0 GB"]
