"""Ray Serve and Ray Data. Each runs as a program of its own, with its own Ray, under strace if there is one."""

import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest

from enfilade import BatchGenerator, ConfigError, InvalidRequest, build_serve_app
from enfilade.launch.on_ray.pinning import pin
from enfilade.launch.on_ray.rows import output_columns, row_to_line
from enfilade.launch.on_ray.serve import replica_bundles
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import CheckpointChanged
from enfilade.runtime.replicas.identity import Identity
from tests.checkpoints import nudge_one_weight
from tests.launch.children import ROOT
from tests.launch.test_loopback import outside_calls


@pytest.mark.full
@pytest.mark.timeout(2400)
@pytest.mark.parametrize(("program", "needs"), [("serve_program", "mmh3"), ("data_program", "pandas")])
def test_the_program_works_and_stays_on_loopback(program, needs, roomy_qwen3, tmp_path):
    pytest.importorskip(needs)
    model, trace = shutil.copytree(roomy_qwen3, tmp_path / "model"), tmp_path / "trace"
    command = [sys.executable, "-m", f"tests.launch.{program}", model]
    if has_strace := shutil.which("strace"):
        # A datagram needs no `connect`, but tracing every `sendto` would slow each stream. The demo's test does that.
        command = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect", "-o", trace, *command]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-6000:]
    if has_strace:
        calls = trace.read_text(errors="replace")
        assert re.search(r'^\d+ +connect\(.*127\.0\.0\.1"', calls, re.MULTILINE), "the trace missed Ray's traffic"
        assert outside_calls(calls) == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"dp": 2}, "use min_replicas and max_replicas"),
        ({"min_replicas": 2, "max_replicas": 1}, "max_replicas must be an integer from 2"),
        ({"api_key": ""}, "api_key must be"),
        ({"allowed_origins": "example"}, "allowed-origins"),
        ({"tool_call_parser": "none of them"}, "tool-call-parser"),
        ({"max_model_length": 9}, "max_model_len"),
        ({"model": "/no/such/folder"}, "there is no folder"),
    ],
)
def test_a_bad_application_is_refused_before_ray_starts(settings, cause, monkeypatch):
    monkeypatch.setattr("enfilade.launch.on_ray.serve.init_ray", pytest.fail)
    with pytest.raises(ConfigError, match=cause):
        build_serve_app(**{"model": "/model"} | settings)


@pytest.mark.parametrize("nothing", [None, []])
def test_with_no_key_given_the_environments_counts(nothing, monkeypatch):
    monkeypatch.setenv("ENFILADE_API_KEY", "two words")
    with pytest.raises(ConfigError, match="ENFILADE_API_KEY must be"):
        build_serve_app("/model", api_key=nothing)


def add_a_space(file):
    return lambda folder: (folder / file).write_text((folder / file).read_text() + " ")


@pytest.mark.parametrize(
    ("checkpoint", "file", "change"),
    [
        ("model", "model.safetensors", nudge_one_weight),
        ("drafter", "model.safetensors", nudge_one_weight),
        ("model", "config.json", add_a_space("config.json")),
        ("model", "tokenizer.json", add_a_space("tokenizer.json")),
    ],
)
def test_a_later_replica_takes_a_copy_of_a_checkpoint_but_no_other(checkpoint, file, change, tiny_qwen3, tmp_path):
    model, drafter = (shutil.copytree(tiny_qwen3, tmp_path / name) for name in ("model", "drafter"))
    speculative = {"method": "draft_model", "model": str(drafter)}
    pinned = pin(EngineOptions(model, device="cpu", speculative_config=speculative))
    shutil.rmtree(tmp_path / checkpoint)
    shutil.copytree(tiny_qwen3, tmp_path / checkpoint)
    pinned.check(Identity.of(pinned.options))
    change(tmp_path / checkpoint)
    with pytest.raises(CheckpointChanged, match=f"{file} has changed since the application was built"):
        pinned.check(Identity.of(pinned.options))


def test_an_application_keeps_the_folder_or_commit_that_a_name_meant(tiny_qwen3, tmp_path, monkeypatch):
    (tmp_path / "latest").symlink_to(tiny_qwen3)
    assert pin(EngineOptions(tmp_path / "latest")).options.model == str(tiny_qwen3.resolve())

    repository, commit = tmp_path / "models--some--model", "a" * 40
    shutil.copytree(tiny_qwen3, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    speculative = {"method": "draft_model", "model": "some/model"}
    options = pin(EngineOptions("some/model", speculative_config=speculative)).options
    assert (options.model, options.revision) == ("some/model", commit)
    assert options.speculative_config == speculative | {"revision": commit}


def test_each_stage_is_a_bundle():
    assert replica_bundles(EngineOptions.from_keywords("model", pp=3, tp=2, device="cuda")) == [{"GPU": 2}] * 3


def test_a_bad_generator_is_refused_before_its_engine_starts(monkeypatch):
    monkeypatch.setattr("enfilade.launch.on_ray.data.connect_ray", pytest.fail)
    with pytest.raises(ConfigError, match="ActorPoolStrategy"):
        BatchGenerator("model", dp=2)
    with pytest.raises(InvalidRequest, match="temperature must be"):
        BatchGenerator("model", sampling_params={"temperature": -1})


def test_a_row_loses_arrows_nulls_and_numpys_types_and_its_own_settings_win():
    own = {"max_tokens": np.float64(3), "stop": np.array(["a"], dtype=object), "seed": None}
    row = {"prompt": np.array([1, 2]), "messages": np.nan, "sampling_params": own}
    line = row_to_line(row, {"max_tokens": 9, "seed": 4})
    assert json.dumps(line) == json.dumps({"max_tokens": 3, "seed": 4, "stop": ["a"], "prompt": [1, 2]})


@pytest.mark.parametrize(
    "row",
    [{"prompt": b"bytes"}, {"prompt": None}, {"messages": "["}, {"prompt": "a", "messages": []}]
    + [{"prompt": "a", "sampling_params": own} for own in (3, "[" * 10**5, {"top_q": 1}, {"body": {}, "custom_id": 1})],
)
def test_a_bad_row_is_only_an_invalid_request(row):
    with pytest.raises(InvalidRequest):
        row_to_line(row, {})


def test_an_error_that_quotes_broken_text_can_still_be_stored():
    columns = output_columns([json.dumps({"error": "\ud800", "finish_reason": "error"}).encode()])
    assert columns["error"][0].encode() == rb"\ud800"
