"""SIGINT and SIGTERM end the command and all that it started, whenever they come."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing

import pytest
from grpc import StatusCode
from smg_grpc_proto import vllm_engine_pb2 as pb

from tests.launch.children import Child, alive
from tests.launch.clients import NOT_SERVING, SERVING, Client, refusal, split
from tests.waiting import eventually

INT, TERM = signal.SIGINT, signal.SIGTERM


@pytest.mark.parametrize("number", [TERM, INT])
@pytest.mark.full
def test_while_serving(roomy_qwen3, tmp_path, number):
    flags = "--grpc-port", 0, "--pp", 2, "--max-num-seqs", 1, "--served-model-name", "tiny", "--drain-timeout", 0.5
    with closing(Child(tmp_path, "serve", roomy_qwen3, *flags)) as child:
        address = child.until(lambda: re.search(r"Listening for gRPC on (127\.0\.0\.1:\d+)\n", child.log))[1]
        with closing(Client(address)) as client:
            child.until(lambda: client.status() == SERVING)
            assert client.stub.GetModelInfo(pb.GetModelInfoRequest()).served_model_name == "tiny"
            call = client.endless()
            assert len(child.descendants()) > 2
            child.stop(number)
            assert refusal(lambda: list(call))[0] == StatusCode.UNAVAILABLE


@pytest.mark.full
@pytest.mark.parametrize("interrupted", [False, True])
def test_sigterm_drains_however_often_it_comes_and_sigint_cuts_that_short(roomy_qwen3, tmp_path, interrupted):
    flags = "--grpc-port", 0, "--pp", 2, "--max-num-seqs", 2, "--drain-timeout", 600
    with closing(Child(tmp_path, "serve", roomy_qwen3, *flags)) as child:
        address = child.until(lambda: re.search(r"Listening for gRPC on (127\.0\.0\.1:\d+)\n", child.log))[1]
        with closing(Client(address)) as client:
            child.until(lambda: client.status() == SERVING)
            held, short = client.endless(request_id="held"), client.endless(max_tokens=200)
            descendants = child.descendants()
            for _ in range(3):
                os.killpg(child.process.pid, TERM)
                child.until(lambda: client.status() == NOT_SERVING)
            code, details = refusal(lambda: client.complete([1], max_tokens=1))
            assert code == StatusCode.UNAVAILABLE and "shutting down" in details
            assert split(short)[1][0].completion_tokens == 200
            if interrupted:
                child.stop(INT)
                assert refusal(lambda: list(held))[0] == StatusCode.UNAVAILABLE
                return
            time.sleep(6)  # Longer than a process may linger after a signal that does not drain.
            client.stub.Abort(pb.AbortRequest(request_ids=["held"]))
            assert split(held)[1][0].finish_reason == "abort"
            assert child.process.wait(60) == 128 + TERM and "Traceback" not in child.log
            eventually(lambda: not any(map(alive, descendants)), 30)


@pytest.mark.parametrize(
    ("number", "processes"),
    [
        (INT, 3),
        pytest.param(TERM, 1, marks=pytest.mark.full),
        pytest.param(TERM, 11, marks=pytest.mark.full),
        pytest.param(INT, 11, marks=pytest.mark.full),
    ],
)
def test_while_ray_starts(roomy_qwen3, tmp_path, number, processes):
    """The number of descendants marks the moment: the keeper is the first, and the ranks are the last."""
    with closing(Child(tmp_path, "generate", roomy_qwen3, "--prompt", "a", "--ignore-eos", "--pp", 2)) as child:
        child.until(lambda: len(child.descendants()) >= processes)
        child.stop(number)


def test_finished_results_are_written(roomy_qwen3, tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    source.write_text("".join(json.dumps({"prompt": "a", "max_tokens": count}) + "\n" for count in (99, None, 2, None)))
    flags = "--input", source, "--output", target, "--ignore-eos", "--max-num-seqs", 4
    with closing(Child(tmp_path, "generate", roomy_qwen3, *flags)) as child:
        child.until(lambda: target.exists() and target.stat().st_size)
        child.stop(INT)
    first, second, third = map(json.loads, target.read_bytes().splitlines())
    assert (len(first["token_ids"]), len(third["token_ids"])) == (99, 2) and "not finished" in second["error"]


def test_an_interrupt_that_is_swallowed_still_ends_the_process():
    program = """
import contextlib, signal, time
from enfilade.launch.cli import signals
signals._GRACE = 0.1
signals.StopSignals()
with contextlib.suppress(KeyboardInterrupt):
    signal.raise_signal(signal.SIGTERM)
time.sleep(60)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 128 + TERM


def test_an_interrupt_that_cannot_be_raised_prints_no_stack_trace():
    """Python prints what a finaliser raises, as it does for parts of a Cython module's import. Other errors show."""
    program = """
import signal, time, weakref
from enfilade.launch.cli import signals
signals._GRACE = 0.1
signals.StopSignals()
doomed = set()
references = weakref.ref(doomed, lambda _: signal.raise_signal(signal.SIGTERM)), weakref.ref(doomed, lambda _: 1 / 0)
del doomed
time.sleep(60)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode == 128 + TERM
    assert "ZeroDivisionError" in ended.stderr and "KeyboardInterrupt" not in ended.stderr


def test_a_drain_that_hangs_still_ends_the_process():
    program = """
import signal, time
from enfilade.launch.cli import signals
signals._GRACE = 0.1
heard = signals.StopSignals().defer_sigterm(0.1)
signal.raise_signal(signal.SIGTERM)
heard.wait()
time.sleep(60)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 128 + TERM
