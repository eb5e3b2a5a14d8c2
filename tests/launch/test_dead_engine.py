"""A server whose engine is dead exits with 1 and the cause, so that a supervisor starts another."""

import re
from contextlib import closing, contextmanager

import pytest

from tests.launch.children import ROOT, Child, alive
from tests.launch.web import COMPLETIONS, ask
from tests.waiting import eventually


@contextmanager
def serving(model, folder, *flags):
    with closing(Child(folder, "serve", model, "--port", 0, "--device", "cpu", *flags)) as child:
        address = child.until(lambda: re.search(r"Listening .*(127\.0\.0\.1:\d+)", child.log))[1]
        child.until(lambda: ask(address, "/health")[0] == 200)
        yield child, address


def last_words(child):
    descendants = child.descendants() if child.process.poll() is None else []
    assert child.process.wait(45) == 1, child.log
    eventually(lambda: not any(map(alive, descendants)), 30)
    assert "Traceback" not in child.log
    return child.log.splitlines()[-1]


@pytest.mark.parametrize(
    ("fault", "flags", "cause"),
    [
        ("doom", ["--max-restarts", 1], "planted; there have been 1 restarts"),
        pytest.param("stall", ["--step-timeout", 2, "--max-restarts", 1], "rank 0 is stuck", marks=pytest.mark.full),
    ],
)
def test_open_calls_hear_the_cause_and_the_process_ends(copy, tmp_path, monkeypatch, fault, flags, cause):
    monkeypatch.chdir(ROOT)
    with serving(copy, tmp_path, "--worker-cls", "tests.probes:Doomed", *flags) as (child, address):
        (copy / fault).touch()
        status, body = ask(address, COMPLETIONS, {"prompt": [1], "ignore_eos": True})
        assert status == 503 and cause in body["error"]["message"]
        assert cause in last_words(child)


@pytest.mark.full
def test_the_end_of_the_raylet_is_reported_in_our_own_line(tiny_qwen3, tmp_path):
    with serving(tiny_qwen3, tmp_path, "--pp", 2) as (child, _):
        (raylet,) = [process for process in child.descendants() if process.name() == "raylet"]
        raylet.kill()
        assert re.fullmatch(r"error: rank \d .* Ray has ended on the driver's node", last_words(child)), child.log
