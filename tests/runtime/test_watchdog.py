"""A hung step is noticed soon, and a slow one is left alone."""

import subprocess
import threading

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from enfilade import LLM
from enfilade.runtime.driver import watchdog
from enfilade.runtime.driver.watchdog import Watchdog
from enfilade.runtime.steps import Chunk, Step
from tests.probes import ProbeWorker
from tests.runtime.helpers import greedy_params


def step(rounds=0, prefill=0, start=0):
    chunks = [Chunk(1, start, prefill)] if prefill else []
    return Step(0, 0, [], [], [], 1, False, list(range(rounds)), chunks, rounds, [], [])


def patience(history, hung, working=False, timeout=None, on_cpu=False):
    """The seconds until a step counts as hung, after steps that took these times."""
    dog = Watchdog(timeout, on_cpu)
    for earlier, seconds in history:
        dog.on_sent(earlier, 0)
        dog.on_result(seconds)
    assert dog.verdict_after(10**6, False) is None  # Nothing is in flight.
    dog.on_sent(hung, 0)
    return next(seconds for seconds in range(1, 10**4) if dog.verdict_after(1, working))


def test_the_wait_follows_the_expected_time():
    decodes = [(step(8), 0.02)]
    assert patience(decodes, step(8)) == 11
    assert patience([*decodes, (step(prefill=8192), 2)], step(prefill=8192)) == 41
    assert patience(decodes, step(prefill=8192)) == patience([], step(8)) == 301
    assert patience(decodes, step(8), working=True) == 301
    assert patience(decodes, step(prefill=2048), working=True, on_cpu=True) == 3601
    assert (patience(decodes, step(8), timeout=500), patience([], step(8), working=True, timeout=2)) == (501, 3)


def test_a_plain_prefill_says_nothing_of_one_that_scores_its_prompt():
    """At TP 2 that one gathers gigabytes of logits."""
    plain = step(prefill=8192)
    scored = plain._replace(prompt_logprobs=[(0, 8191, 1)])
    assert patience([(plain, 0.3)], scored) == 301
    assert patience([(plain, 0.3), (scored, 4)], scored) == 81
    assert patience([(plain, 0.3), (scored, 4)], plain) == 11


STEPS = st.builds(step, st.integers(0, 256), st.integers(0, 8192), st.integers(0, 10**5))


@given(st.lists(STEPS, max_size=6), STEPS, st.floats(0, 1), st.floats(0, 1e-2), st.floats(0, 1e-7))
def test_a_gpu_may_slow_down_tenfold_whatever_its_costs(history, last, fixed, per_token, per_pair):
    def seconds(each):
        return fixed + per_token * each.size + per_pair * sum(c.size * (c.start + c.size) for c in each.chunks)

    assert patience([(each, seconds(each)) for each in history], last) > min(10 * seconds(last), 300)


class Dawdler(ProbeWorker):
    def spin(self, rank, seconds):
        done = threading.Event()
        threading.Timer(seconds, done.set).start()
        while rank == self.parallel.rank and not done.is_set():
            pass

    def jam_gpu(self, rank):
        if rank == self.parallel.rank:
            torch.cuda._sleep(2 * 10**11)  # In cycles: about 100 s.

    def await_a_compiler(self, rank, seconds):
        if rank == self.parallel.rank:
            subprocess.run(["sleep", str(seconds)], check=True)


@pytest.mark.full
def test_a_busy_rank_is_spared_and_a_hung_one_is_replaced(tiny_qwen3, monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "_SHORTEST_WAIT", 2)
    monkeypatch.setattr(watchdog, "_MARGIN", 0.01)
    with LLM(tiny_qwen3, pp=2, device="cpu", worker_cls=f"{__name__}:Dawdler", show_progress=False) as llm:
        wanted = llm.generate([[1]], greedy_params(4))[0].token_ids
        for command, restarts in ((("spin", 0, 5), 0), (("await_a_compiler", 1, 5), 0), (("hang", 1), 1)):
            llm.engine.ranks.cast(*command)
            assert llm.generate([[1]], greedy_params(4))[0].token_ids == wanted
            assert llm.engine.restarts == restarts
    assert "rank 1 is stuck" in caplog.text and "was expected" in caplog.text


@pytest.mark.gpu
def test_a_rank_whose_gpu_is_stuck_is_replaced(tiny_qwen3, caplog):
    options = {"share_gpus": True, "max_num_seqs": 8, "num_gpu_blocks_override": 200, "max_num_batched_tokens": 64}
    with LLM(tiny_qwen3, pp=2, worker_cls=f"{__name__}:Dawdler", show_progress=False, **options) as llm:
        wanted = llm.generate([[1]], greedy_params(4))[0].token_ids
        llm.engine.ranks.cast("jam_gpu", 0)
        assert llm.generate([[1]], greedy_params(4))[0].token_ids == wanted
        assert llm.engine.restarts == 1
    assert "is stuck" in caplog.text and "was expected" in caplog.text
