"""SIGINT and SIGTERM end the command and all that it started, whenever they come."""

import json
import re
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from grpc import StatusCode
from smg_grpc_proto import vllm_engine_pb2 as pb

from tests.launch.children import Child
from tests.launch.clients import SERVING, Client, refusal

INT, TERM = signal.SIGINT, signal.SIGTERM


@pytest.mark.parametrize("number", [TERM, pytest.param(INT, marks=pytest.mark.full)])
def test_while_serving(roomy_qwen3, tmp_path, number):
    flags = "--grpc-port", 0, "--pp", 2, "--max-num-seqs", 1, "--served-model-name", "tiny"
    with closing(Child(tmp_path, "serve", roomy_qwen3, *flags)) as child:
        address = child.until(lambda: re.search(r"Listening for gRPC on (127\.0\.0\.1:\d+)\n", child.log))[1]
        with closing(Client(address)) as client:
            child.until(lambda: client.status() == SERVING)
            assert client.stub.GetModelInfo(pb.GetModelInfoRequest()).served_model_name == "tiny"
            call = client.endless()
            assert len(child.descendants()) > 2
            child.stop(number)
            assert refusal(lambda: list(call))[0] == StatusCode.UNAVAILABLE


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
from enfilade.launch import signals
signals._GRACE = 0.1
signals.StopSignals()
with contextlib.suppress(KeyboardInterrupt):
    signal.raise_signal(signal.SIGTERM)
time.sleep(60)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 128 + TERM
