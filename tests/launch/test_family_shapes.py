"""The built-in shapes of the families with windows and experts, and their byte floors."""

import json
from pathlib import Path

import pytest

from enfilade.launch.tools.bench.shard import run as shard_run
from enfilade.launch.tools.floor import rank_bytes
from enfilade.launch.tools.shapes import SHAPES
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve

PUBLISHED = Path(__file__).resolve().parents[3] / "shared" / "configs"
CONTEXT = 4096


def gemma_4(layers, hidden, heads, kv_heads, global_kv_heads, widths):
    """The bytes of weights and of cache. Full layers have no value projection, but cache keys and values."""
    full = layers // 6
    attention = (layers - full) * 2 * (heads + kv_heads) * 256 + full * (2 * heads + global_kv_heads) * 512
    cache = (layers - full) * 1024 * kv_heads * 256 + full * CONTEXT * global_kv_heads * 512
    return 2 * hidden * (attention + layers * widths + 262144), 2 * 2 * cache


def qwen3_5():
    attention = 10 * (3 * 16 + 2 * 2) * 256 + 30 * (2 * 16 + 3 * 32) * 128 + 30 * 2 * 32
    cache = 10 * CONTEXT * 2 * 2 * 256 * 2 + 30 * 32 * 128 * 128 * 4
    return 2 * 2048 * (attention + 40 * (3 * 9 * 512 + 257) + 248320), cache


def gpt_oss():
    in_16_bits = 2 * 2880 * (24 * (2 * (64 + 8) * 64 + 32) + 201088)
    experts = 24 * 4 * 3 * 2880 * (2880 * 17 / 32 + 4)
    return in_16_bits + experts, 12 * (CONTEXT + 128) * 2 * 8 * 64 * 2


FLOORS = {
    "gemma-4-31b": gemma_4(60, 5376, 32, 16, 4, 3 * 21504),
    "gemma-4-26b-a4b": gemma_4(30, 2816, 16, 8, 2, 3 * (2112 + 8 * 704) + 128),
    "qwen3.5-35b-a3b": qwen3_5(),
    "gpt-oss-20b": gpt_oss(),
}


def floor(model, context, **options):
    """In 16 bits, on one rank."""
    options = EngineOptions(str(model), device="cpu", dtype="bfloat16", load_format="dummy", **options)
    return rank_bytes(resolve(options), 0, 1, context)


@pytest.mark.parametrize("name", FLOORS)
def test_the_floor_has_the_active_experts_the_head_once_and_the_windows(name):
    weights, cache = floor(SHAPES / name, CONTEXT)
    assert weights == pytest.approx(FLOORS[name][0], rel=1e-3)
    assert cache == pytest.approx(FLOORS[name][1], rel=0.02)


@pytest.mark.full
@pytest.mark.parametrize("name", FLOORS)
def test_a_shape_reads_what_its_published_config_does(tmp_path, name):
    if not PUBLISHED.exists():
        pytest.skip("the published configs are not beside this checkout")
    is_quantized = name == "gemma-4-31b"
    (tmp_path / "config.json").symlink_to(PUBLISHED / f"{name}{'-nvfp4' * is_quantized}.json")
    overrides = {"quantization_config": None} if is_quantized else None
    assert floor(tmp_path, CONTEXT, hf_overrides=overrides) == floor(SHAPES / name, CONTEXT)


@pytest.mark.parametrize("name", FLOORS)
@pytest.mark.full
def test_bench_shard_counts_that_floor(launch, tmp_path, monkeypatch, name):
    """Narrow, and with one layer of each kind. The context is several windows."""
    monkeypatch.setattr(shard_run, "copy_bandwidth", lambda device: 1e6)
    kinds = ["linear_attention" if "qwen" in name else "sliding_attention", "full_attention"]
    small = {"num_hidden_layers": 2, "layer_types": kinds, "vocab_size": 512, "hidden_size": 64, "sliding_window": 32}
    small |= {"intermediate_size": 64, "moe_intermediate_size": 32}
    if "qwen" in name:
        del small["sliding_window"]
    flags = "--hf-overrides", json.dumps(small), "--context-len", 100, "--device", "cpu", "--dtype", "bfloat16"
    code, _, err = launch("bench", "shard", SHAPES / name, *flags, "--json", tmp_path / "shard.json")
    assert code == 0, err
    (result,) = json.loads((tmp_path / "shard.json").read_text())["results"]
    assert result["floor_us"] == pytest.approx(sum(floor(SHAPES / name, 104, hf_overrides=small)), rel=0.02)
