"""The files in version_1/ were written by release 0.1.0, and must always open. `test_gate_golden` has its golden."""

import shutil
from pathlib import Path

import pytest

from enfilade.launch.cluster.hostfile import Host
from enfilade.launch.cluster.record import Record
from enfilade.parallel.ray.cluster import find_cluster
from enfilade.parallel.ray.records import NODE, is_running, read_record
from tests import oracle
from tests.launch.test_gate_golden import write_fixed
from tests.launch.test_jsonl import read

STORED = Path(__file__).with_name("version_1")
OVERRIDE = "--hf-overrides.rope_theta", 7
COMMAND = "generate", "fixed", "--input", "in.jsonl", "--output", "out.jsonl", "--temperature", 0, "--ignore-eos"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED, tmp_path / "stored"))
    monkeypatch.setenv("ENFILADE_STATE_DIR", str(folder))
    return folder


def test_an_unfinished_batch_goes_on_under_resume(launch, stored):
    (stored / "cluster.json").unlink()
    model, before = write_fixed(stored / "fixed"), read(stored / "out.jsonl")
    others = [
        (["--resume", *flag], "had another input or flags")
        for flag in (("--top-k", 5), OVERRIDE, ["--batch-invariant"])
    ]
    for flags, cause in (([], "give --resume if"), *others):
        code, _, err = launch(*COMMAND, *flags)
        assert code == 2 and cause in err and "--no-resume" in err and read(stored / "out.jsonl") == before

    code, _, err = launch(*COMMAND, "--resume")
    after = read(stored / "out.jsonl")
    assert code == 0 and "has 4 of 5 results" in err and not (stored / "out.jsonl.resume").exists()
    assert "not finished" in before.pop(2)["error"]
    assert after.pop(2)["token_ids"][:8] == oracle.greedy(model, [3], 8, eos_token_id=None) and after == before


def test_the_cluster_and_node_records_open(stored, monkeypatch):
    monkeypatch.setattr("enfilade.parallel.ray.cluster.connected_address", lambda: None)
    assert Record.load() == Record("e4ee5eebd28f", "127.0.0.1:6379", "http://127.0.0.1:8265", [Host("127.0.0.1")])
    assert find_cluster(None) == "127.0.0.1:6379"
    node = read_record(stored, NODE)
    assert node["id"] == "e4ee5eebd28f" and not is_running(node)
