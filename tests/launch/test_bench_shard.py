"""`launch bench shard`'s arithmetic and output. No test here depends on how fast the machine is."""

import json
from pathlib import Path

import pytest
import torch

from enfilade.kernels import ops
from enfilade.launch.tools.bench.shard import run as shard_run
from enfilade.launch.tools.floor import rank_bytes
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.rank.round import Round
from tests.deepseek.tiny import tiny_config, write_config
from tests.families.tiny import WINDOW, write_family


@pytest.fixture
def shard(launch, tmp_path, monkeypatch):
    """Runs the command on a device that copies a byte in a microsecond."""
    monkeypatch.setattr(shard_run, "copy_bandwidth", lambda device: 1e6)

    def run(model, *flags):
        code, out, err = launch("bench", "shard", str(model), *flags, "--json", str(tmp_path / "shard.json"))
        assert code == 0, err
        return json.loads((tmp_path / "shard.json").read_text()), out

    return run


def declared_floor(model, rank, context, **options):
    config = resolve(EngineOptions.from_keywords(model, load_format="dummy", share_gpus=True, **options))
    return sum(rank_bytes(config, rank, 1, context))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_ops_floors_add_up_to_the_floor_that_the_model_declares(shard, tmp_path, device):
    folder, linear = write_config(tmp_path, tiny_config("dspark", packed=True, moe_intermediate_size=256)), ops.linear
    flags = "--pp", "2", "--tp", "2", "--context-len", "140", "-sc", '{"method": "dspark"}', "--device", device
    report, out = shard(folder, *flags, "--pp-layer-partition", "3,3")  # As without the drafter.
    plain, drafted = report["results"]
    assert (report["rank"], plain["drafts"], drafted["drafts"]) == (2, 0, 5)
    assert plain["floor_us"] == pytest.approx(declared_floor(folder, 2, 140, pp=2, tp=2, device=device), rel=0.02)
    assert [op["calls"] for run in (plain, drafted) for op in run["ops"] if op["op"] == "fused_moe"] == [3, 6]
    assert "Collectives and the traffic between stages are left out" in out
    assert f"{drafted['step_us'] / plain['step_us']:.2f} plain steps" in out
    assert ops.linear is linear
    # Two sums a layer, and the logits of so small a step are gathered.
    vocab_size = json.loads((Path(folder) / "config.json").read_text())["vocab_size"]
    assert plain["collectives"]["all-reduce"]["calls"] == 6 and plain["sent_bytes"] == 0
    assert plain["collectives"]["all-gather"] == {"calls": 1, "bytes": 8 * -(-vocab_size // 2)}
    assert "all-reduce: 6 calls" in out
    if torch.device(device).type == "cuda":
        assert plain["launches"] >= sum(op["launches"] for op in plain["ops"]) > 30


def test_a_first_stage_of_a_dense_model(shard, tiny_qwen3):
    report, _ = shard(tiny_qwen3, "--pp", "2", "--rank", "0", "--context-len", "300,40", "--device", "cpu")
    assert [result["context_len"] for result in report["results"]] == [40, 300]
    hidden_size = json.loads((Path(tiny_qwen3) / "config.json").read_text())["hidden_size"]
    assert (report["results"][0]["collectives"], report["results"][0]["sent_bytes"]) == ({}, 4 * hidden_size)
    wanted = declared_floor(tiny_qwen3, 0, 304, pp=2, device="cpu")
    assert report["results"][1]["floor_us"] == pytest.approx(wanted, rel=0.01)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("--rank 1", "--rank must be an integer from 0 to 0"), ("--context-len 4k", "commas"), ("", "4181, not 512")],
)
def test_a_mistake_names_its_cause(launch, tiny_qwen3, line, cause):
    code, out, err = launch("bench", "shard", str(tiny_qwen3), *line.split())
    assert (code, out) == (2, "") and cause in err


def test_sliding_layers_cycle_through_a_few_pages_and_read_only_their_window(shard, tmp_path, monkeypatch):
    folder, rounds = write_family(tmp_path / "gemma", "gemma4"), []
    monkeypatch.setattr(shard_run, "Round", lambda *args: rounds.append(Round(*args)) or rounds[-1])
    flags = "--context-len", "300", "--batch-size", "2", "--max-num-batched-tokens", "64", "--device", "cpu"
    report, _ = shard(folder, *flags)
    (attention,) = (op for op in report["results"][0]["ops"] if op["op"] == "paged_attention")
    sliding, full = 3 * WINDOW * 3 * 16, 2 * 300 * 1 * 32  # Layers, tokens, KV heads and their size.
    assert attention["floor_us"] == pytest.approx(2 * (sliding + full) * 2 * 4, rel=0.03)

    tables = rounds[0].table.page_tables[:, 1:, : 300 // 16].flatten(0, 1)
    pages = [set(table.tolist()) for table in tables]
    assert [len(each) for each in pages] == [18] * 2 + [7] * 6
    assert len(set().union(*pages) - {0}) == sum(map(len, pages))
