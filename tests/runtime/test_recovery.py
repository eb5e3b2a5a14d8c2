"""Ranks that die, freeze or raise are rebuilt, and no stream loses or repeats a token."""

import os
import re
import signal
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch

from enfilade import LLM, EngineClosed, GenerationError, RankFailure, Request
from enfilade.launch.tools.bench.recovery.run import run_recovery
from enfilade.parallel.ray.pools import on_node
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.driver import startup
from enfilade.runtime.rank.worker import Worker
from tests.oracle import random_ids
from tests.probes import ORACLE, POISON
from tests.runtime.helpers import Stream, greedy_params, ids_of
from tests.runtime.outages import NOTICED_WITHIN, eight_requests, through_fault
from tests.waiting import eventually

ALLERGIC = {"worker_cls": "tests.probes:Allergic", "show_progress": False, "dtype": "float32", **ORACLE}


def pids(llm):
    return [status.pid for status in llm.engine.rank_status()]


def survive(llm, wanted, rank, number):
    """Returns the ranks that got new processes."""
    before = pids(llm)
    victim = psutil.Process(before[rank])
    trouble, noticed, _ = through_fault(llm, wanted, lambda: victim.send_signal(number))
    assert trouble.startswith(f"rank {rank} {'died' if number == signal.SIGKILL else 'is not responding'}")
    assert noticed < NOTICED_WITHIN
    eventually(lambda: not victim.is_running(), 30)
    assert pids(llm) == llm.engine.ranks.call("pid") and all(status.healthy for status in llm.engine.rank_status())
    return [rank for rank, (old, new) in enumerate(zip(before, pids(llm), strict=True)) if old != new]


@pytest.fixture(scope="module")
def wanted(plain):
    return plain.run(eight_requests(120))


def test_streams_outlive_a_dead_rank_and_its_peer_keeps_its_weights(tiny_qwen3, wanted, spares):
    with LLM(tiny_qwen3, pp=2, device="cpu", **ALLERGIC) as llm:
        (spare,) = eventually(llm.engine.ranks.spare_pids)
        assert survive(llm, wanted, 1, signal.SIGKILL) == [1] and pids(llm)[1] == spare
        assert all(status.memory_bytes and status.step_seconds for status in llm.engine.rank_status())


@pytest.mark.full
def test_a_dead_spare_is_replaced_and_a_frozen_one_is_passed_over(tiny_qwen3, wanted, spares):
    with LLM(tiny_qwen3, pp=2, device="cpu", **ALLERGIC) as llm:
        (first,) = eventually(llm.engine.ranks.spare_pids)
        os.kill(first, signal.SIGKILL)
        (second,) = eventually(lambda: set(llm.engine.ranks.spare_pids()) - {first})
        os.kill(second, signal.SIGSTOP)
        assert llm.engine.restarts == 0
        assert survive(llm, wanted, 0, signal.SIGKILL) == [0] and second not in pids(llm)
        (third,) = eventually(llm.engine.ranks.spare_pids)
    eventually(lambda: not any(map(psutil.pid_exists, (second, third))))


@pytest.mark.full
def test_a_spare_that_cannot_warm_up_is_logged_once(tiny_qwen3, monkeypatch, caplog):
    monkeypatch.setattr(startup, "_SPARE_WARM_UP", "no_such_module:warm_up")
    monkeypatch.setattr("enfilade.parallel.executor.spares._RETRY_SECONDS", 0)
    monkeypatch.setattr("enfilade.parallel.executor.spares.on_node", placed := Mock(wraps=on_node))
    with LLM(tiny_qwen3, pp=2, device="cpu", **ALLERGIC):
        eventually(lambda: placed.call_count >= 3, 180)  # So two have failed.
    (warning,) = [message for message in caplog.messages if "did not warm up" in message]
    assert "raised ModuleNotFoundError: No module named 'no_such_module'" in warning


@pytest.mark.full
def test_each_fault_in_turn_at_pp2_tp2(tiny_qwen3, wanted, caplog):
    with LLM(tiny_qwen3, pp=2, tp=2, device="cpu", **ALLERGIC) as llm:
        for rank, number in ((0, signal.SIGKILL), (3, signal.SIGKILL), (1, signal.SIGSTOP)):
            assert survive(llm, wanted, rank, number) == [rank]
        llm.engine.ranks.call("corrupt", 0)
        os.kill((before := pids(llm))[2], signal.SIGKILL)
        eventually(lambda: llm.engine.trouble, 30)
        assert ids_of(llm.run(eight_requests(9))) == [result.token_ids[:9] for result in wanted]
        assert [old == new for old, new in zip(before, pids(llm), strict=True)] == [False, True, False, True]
    assert re.findall(r"Rank (\d) gets a new process too, because .* checksum", caplog.text) == ["0"]


@pytest.mark.full
def test_the_log_shows_where_a_survivor_is_stuck(tiny_qwen3, caplog):
    with LLM(tiny_qwen3, pp=2, device="cpu", **ALLERGIC) as llm:
        before = pids(llm)
        llm.engine.ranks.cast("hang", 0)
        llm.engine.ranks.cast("throw", 1)
        assert llm.generate([[1]], greedy_params(2))[0].token_ids and not set(before) & set(pids(llm))
    assert "Rank 0 gets a new process too, because it did not leave its collectives" in caplog.text
    assert re.search(r"Rank 0 printed: .*probes.py.* in hang", caplog.text)


@pytest.mark.full
def test_the_benchmark_accounts_for_the_pause(tiny_qwen3, spares, capsys):
    run_recovery(EngineOptions(tiny_qwen3, pipeline_parallel_size=2, device="cpu", show_progress=False), kills=2)
    *kills, summary = capsys.readouterr().out.split("\n\n")
    assert len(kills) == 2 and summary.startswith("Median")
    for rank, text in enumerate(kills):
        assert re.match(rf"Rank {rank} killed: .* New processes: {rank}\n", text)
        assert re.search(r"a test request, and the prefills +\d", text)  # The rest, which must not be negative.
        loading = re.search(r"loading weights +(\S+) +(\S+)", text).groups()
        assert float(loading[rank]) >= 0 and loading[1 - rank] == "-"


@pytest.mark.gpu
def test_a_rank_dies_during_nccl_traffic(tiny_qwen3):
    options = {"share_gpus": True, "max_num_seqs": 8, "num_gpu_blocks_override": 200, "max_num_batched_tokens": 64}
    with LLM(tiny_qwen3, pp=2, tp=2, **options, **ALLERGIC) as llm:
        wanted = llm.run(eight_requests(40))
        for rank in (3, 0):
            print("replaced:", replaced := survive(llm, wanted, rank, signal.SIGKILL))
            assert replaced == [rank]


@torch.no_grad()  # A worker turns gradients off for its thread.
def test_a_rank_keeps_its_weights_although_its_all_reduce_loses_its_buffers(tiny_qwen3):
    worker = Worker(resolve(EngineOptions(tiny_qwen3, device="cpu")), 0, "", lambda *_: None)
    worker.config = replace(worker.config, options=replace(worker.config.options, pipeline_parallel_size=2))
    worker.mesh.custom = SimpleNamespace(inboxes=torch.arange(2), give_up=lambda: None, close=lambda: None)
    worker.load()
    worker.interrupt()
    assert worker.release()
    worker.stage.model.norm.weight[0] += 1
    assert not worker.release()


@pytest.mark.parametrize("pp", [1, pytest.param(2, marks=pytest.mark.full)])
def test_a_request_that_keeps_killing_ranks_fails_alone(tiny_qwen3, plain, pp):
    prompts = [random_ids(i, 10) for i in range(4)]
    alone = ids_of(plain.generate(prompts, greedy_params(12)))
    with LLM(tiny_qwen3, pp=pp, max_restarts=4, **ALLERGIC) as llm:
        for place in (0, 2, 4) if pp == 1 else (2,):
            with pytest.raises(GenerationError, match=f"failed 3 times .* rank {pp - 1}") as raised:
                llm.generate([*prompts[:place], [POISON, 1], *prompts[place:]], greedy_params(12))
            results = raised.value.results
            assert results.pop(place).finish_reason == "error"
            assert ids_of(results) == alone
        assert (llm.engine.trouble, llm.engine.stats().used_pages) == (None, 0)


def test_no_pattern_of_bad_requests_ends_the_service(tiny_qwen3):
    bad, good = [POISON, 1], [2]
    with LLM(tiny_qwen3, max_restarts=3, **ALLERGIC) as llm:
        engine = llm.engine
        for prompts, n in (([bad], 1), ([bad], 1), ([bad], 5), ([bad] * 5 + [good], 1)):
            with pytest.raises(GenerationError) as raised:
                llm.generate(prompts, greedy_params(3, n=n, temperature=1))
            assert [result.error is None for result in raised.value.results] == [each == good for each in prompts]

        # A client that gives up during the first rebuild.
        def leave(failure, begin=engine._recovery.begin):
            engine.abort("impatient")
            begin(failure)

        engine._recovery.begin, before = leave, engine.restarts
        for _ in range(4):
            assert Stream(llm, Request(bad, request_id="impatient")).next().finish_reason == "abort"
            assert llm.generate([good], greedy_params(1))[0].token_ids
        assert engine.restarts == before + 4


def test_restarts_are_bounded(tiny_qwen3):
    with LLM(tiny_qwen3, max_restarts=2, **ALLERGIC) as llm:
        for restarts in (1, 2):
            llm.engine.ranks.cast("throw", 0)
            eventually(lambda restarts=restarts: llm.engine.restarts == restarts and not llm.engine.trouble, 30)
        stream = Stream(llm, Request([1], greedy_params(500)))
        llm.engine.ranks.cast("throw", 0)
        assert str(stream.drain()[-1].error) == (
            "rank 0 raised ZeroDivisionError: planted; there have been 2 restarts in ten minutes (max_restarts)"
        )
        with pytest.raises(RankFailure):
            llm.generate([[1]])


@pytest.mark.full
def test_a_replacement_dies_while_the_survivor_waits_for_it(tiny_qwen3, wanted):
    with LLM(tiny_qwen3, pp=2, device="cpu", **ALLERGIC) as llm:
        before = pids(llm)
        os.kill(before[1], signal.SIGKILL)
        eventually(lambda: pids(llm)[1] != before[1], 120)
        time.sleep(0.7)  # The replacement is still importing PyTorch.
        assert llm.engine.trouble
        os.kill(pids(llm)[1], signal.SIGKILL)
        eventually(lambda: llm.engine.restarts == 2 and not llm.engine.trouble, 120)
        assert ids_of(llm.run(eight_requests(9))) == [result.token_ids[:9] for result in wanted]
        assert pids(llm)[0] == before[0]


@pytest.mark.full
def test_abort_and_close_do_not_wait_for_a_rebuild(tiny_qwen3):
    with LLM(tiny_qwen3, pp=2, device="cpu", **ALLERGIC) as llm:
        survivor = psutil.Process(pids(llm)[0])
        os.kill(pids(llm)[1], signal.SIGKILL)
        eventually(lambda: llm.engine.restarts, 30)
        assert [status.healthy for status in llm.engine.rank_status()] == [True, False]
        aborted, waiting = Stream(llm, Request([1], request_id="a")), Stream(llm, Request([2]))
        llm.engine.abort("a")
        assert (aborted.next().finish_reason, llm.engine.trouble is not None) == ("abort", True)
    assert isinstance(waiting.next().error, EngineClosed)
    eventually(lambda: not survivor.is_running(), 30)


@pytest.mark.parametrize("fault", ["doom", "no prefill"])
def test_a_fault_that_hits_every_step_ends_the_engine_and_blames_no_request(copy, fault):
    with LLM(copy, **ALLERGIC | {"worker_cls": "tests.probes:Doomed"}) as llm:
        (copy / fault).touch()
        stream = Stream(llm, *(Request([token] * 3, greedy_params(4)) for token in range(4)))
        errors = [piece.error for piece in stream.drain() if piece.finish_reason]
        assert all(isinstance(error, RankFailure) and "(max_restarts)" in str(error) for error in errors)
        assert llm.engine.restarts == 6


@pytest.mark.full
def test_a_recovery_spares_other_threads_sockets_and_no_timeout_is_special(tiny_qwen3, monkeypatch, caplog):
    from enfilade.parallel.executor.handles import WorkerHandles
    from enfilade.parallel.ray.pools import START_TIMEOUT

    moves, refill = [], WorkerHandles.refill
    monkeypatch.setattr(
        WorkerHandles,
        "refill",
        lambda self, lost, avoid, *rest: moves.append(avoid) or refill(self, lost, avoid, *rest),
    )
    caplog.set_level("INFO", "enfilade")
    options = ALLERGIC | {"worker_cls": "tests.probes:Sociable", "rank_timeout": START_TIMEOUT}
    with LLM(tiny_qwen3, pp=2, device="cpu", **options) as llm:
        survivor, victim = pids(llm)
        os.kill(victim, signal.SIGKILL)
        assert llm.generate([[1]], greedy_params(2))[0].token_ids and pids(llm)[0] == survivor
        assert (llm.engine.ranks.call("echo"), moves) == ([b"x", b"x"], [False])
        assert llm.engine.ranks.call("variable", "TORCH_DIST_USE_NCCL2") == ["0", "0"]
    assert re.search(r"Links of rank 1: from rank 0 \d+\.\d\d GB/s", caplog.text)
