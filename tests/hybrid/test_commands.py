"""Qwen3.5 in `launch bench`, `launch plan` and `launch gate`."""

import json

import pytest
import torch

from enfilade.launch.cli import run
from enfilade.launch.tools import floor
from enfilade.launch.tools.bench import run as bench_run
from enfilade.launch.tools.bench.shard import run as shard_run
from enfilade.launch.tools.shapes import SHAPES
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.rank.stage import Stage
from tests.hybrid.tiny import FULL, LINEAR, write_hybrid

TARGET, DRAFTER = SHAPES / "qwen3.8-27b", SHAPES / "qwen3.8-27b-dflash2"


def configure(**options):
    return resolve(EngineOptions.from_keywords(TARGET, device="cpu", dtype="bfloat16", load_format="dummy", **options))


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Runs a command on a device that copies 1 GB/s, and returns its JSON."""
    for module in (bench_run, shard_run):
        monkeypatch.setattr(module, "copy_bandwidth", lambda device: 1e9)

    def report(*words):
        assert run([*map(str, words), "--json", str(tmp_path / "report.json")]) == 0
        return json.loads((tmp_path / "report.json").read_text())

    return report


def test_the_floor_is_the_parameters_the_kv_and_the_state():
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(TARGET))
    read = floor.step_bytes(configure(), 1, 4096)
    looked_up = model.get_input_embeddings().weight.numel()
    assert read.weights == pytest.approx(2 * (model.num_parameters() - looked_up), rel=1e-5)  # A few are float32.
    assert read.cache == 4096 * 16 * 2 * 4 * 256 * 2 + 144 * 2**20 + 48 * 3 * 10240 * 2


def test_the_drafter_has_the_published_size_and_a_row_keeps_no_state_for_each_draft():
    config, survey = configure(speculative_config={"model": str(DRAFTER)}), Survey(torch.bfloat16)
    stage = Stage.build(config, Mesh(config.parallel_state(0)), survey)
    assert sum(size for name, size in survey.sizes.items() if name.startswith("drafter.")) == 2 * 1_924_404_480
    assert config.max_drafts == 7
    assert 144 < sum(spec.bytes for spec in stage.model.row_state.values()) / 2**20 < 176


def test_plan_lists_the_layouts_of_four_v100s(report):
    layouts = report("plan", TARGET, "--gpus", 4, "--gpu", "v100-32gb", "--max-model-len", "32K")["layouts"]
    assert [(layout["pp"], layout["tp"]) for layout in layouts] == [(1, 4), (2, 2), (4, 1)]
    assert sum(stage["weight_bytes"] for stage in layouts[2]["stages"]) == pytest.approx(53.8e9, rel=0.01)


def test_bench_reports_the_first_token_on_a_hit(hybrid, report, capsys, caplog):
    line = "bench", hybrid, "--device", "cpu", "--max-num-seqs", 2, "--context-len", 100, "--output-len", 4
    (result,) = report(*line, "--prefix-hit", "--transformers")["results"]
    assert 80 <= result["hit"]["cached_tokens"] < 100 and result["transformers"]["step_ms"] > 0
    assert "first token on a hit" in capsys.readouterr().out
    assert run([*map(str, line), "--prefix-hit", "--no-enable-prefix-caching"]) != 0
    assert "needs the prefix cache" in caplog.text


def test_a_shards_floor_counts_the_state(hybrid, report):
    (result,) = report("bench", "shard", hybrid, "--device", "cpu", "--context-len", 20)["results"]
    (delta,) = (op for op in result["ops"] if op["op"] == "gated_delta")
    state, taps = 6 * 16 * 12 + 3 * 168, 4 * 168 + 6 + 6 + 12
    assert (delta["calls"], delta["floor_us"]) == (3, pytest.approx(3 * 4 * (state + taps) / 1e3))


@pytest.mark.full
def test_the_gate_passes(tmp_path, capsys):
    folder = write_hybrid(tmp_path, tokenizer=False, num_hidden_layers=2, layer_types=[LINEAR, FULL])
    assert run(["gate", str(folder), "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}']) == 0
    assert sum(line.endswith(" ok") for line in capsys.readouterr().out.splitlines()) == 6
