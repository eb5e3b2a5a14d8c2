"""`launch plan`. That it matches what a GPU really allocates is tested in tests/deepseek/test_real_shapes.py."""

import json
import shlex

import pytest

from enfilade.launch.tools.shapes import SHAPES
from enfilade.runtime.rank.reads import busiest_group
from tests.families.test_configs import published, write_config

FLASH, GIB = str(SHAPES / "deepseek-v4-flash-0731"), 2**30


@pytest.fixture
def plan(launch, tmp_path):
    def run(model, line, code=0):
        found, out, err = launch("plan", str(model), *shlex.split(line), "--json", str(tmp_path / "plan.json"))
        assert found == code, err
        report = json.loads((tmp_path / "plan.json").read_text())
        return {(each["pp"], each["tp"], each["ep"]): each for each in report["layouts"]}, out

    return run


def test_eight_v100s_hold_what_is_known_of_the_published_model(plan):
    """The figures were derived from the checkpoint's headers, apart from this code."""
    layouts, out = plan(FLASH, "--gpus 8 --gpu v100-32gb --max-model-len 8K")
    assert [layout[:2] for layout in layouts if layout[2] == 1] == [(1, 8), (2, 4), (4, 2), (8, 1)]
    weights = [stage["weight_bytes"] / GIB for key in ((1, 8, 1), (2, 4, 4)) for stage in layouts[key]["stages"]]
    assert weights == pytest.approx([19.24, 19.04, 18.21], abs=0.015)
    assert [layouts[key]["step_bytes"] / 1e9 for key in ((1, 8, 1), (2, 4, 1))] == pytest.approx([2.6, 3.8], abs=0.06)
    assert layouts[2, 4, 4]["floor_ms"] > layouts[2, 4, 1]["floor_ms"]
    assert f"launch serve {FLASH} --max-model-len 8192 --pp 2 --tp 4 --ep 4 --port 8000 --grpc-port 50051\n" in out
    assert "float16" in out


def test_a_layout_that_is_short_fits_with_that_much_more(plan):
    line = "--gpus 4 --gpu v100-32gb --pp 1 --ep 4 --gpu-memory-utilization 1"
    layouts, out = plan(FLASH, line, code=1)
    short = layouts[1, 4, 4]["short_by_bytes"] / GIB
    assert f"PP 1 x TP 4 x EP 4 is {short:.2f} GiB short" in out and "launch serve" not in out
    plan(FLASH, f"{line} --gpu-memory {31.7 + short - 0.02}", code=1)
    plan(FLASH, f"{line} --gpu-memory {31.7 + short + 0.02}")


def test_rows_give_way_to_a_context_that_is_asked_for(plan):
    line = "--gpus 8 --gpu v100-32gb --tp 8 --ep 1 --gpu-memory-utilization 0.97"
    default, asked = (plan(FLASH, line + more)[0][1, 8, 1] for more in ("", " --max-model-len 1M"))
    assert default["longest_context"] < asked["longest_context"] == 2**20
    assert default["max_num_seqs"] > asked["max_num_seqs"]


def test_a_checkpoint_counts_the_drafters_features_unless_they_are_off(plan):
    line = """--gpus 8 --gpu h100-80gb --tp 8 --ep 1 -sc '{"method": "dspark"}' --prefix-checkpoint-bytes 2G"""
    on, off = (plan(FLASH, f"{line} --prefix-features {word}")[0][1, 8, 1] for word in ("on", "off"))
    (whole, features), bare = (
        [each["stages"][0][key] // each["checkpoints"] for key in ("checkpoint_bytes", "feature_bytes")]
        for each in (on, off)
    )
    assert features == 3 * (128 + 5) * 592  # Three layers' rings of packed keys.
    assert bare == [whole - features, 0] and "--prefix-features off" in off["command"]
    assert on["checkpoints"] == 2 * GIB // whole < off["checkpoints"]


def test_the_stage_whose_layers_dspark_reads_has_room_for_their_features(plan):
    line = """--gpus 8 --gpu v100-32gb --pp 2 --ep 1 -sc '{"method": "dspark", "num_speculative_tokens": 5}'"""
    first, last = (stage["working_bytes"] for stage in plan(FLASH, line)[0][2, 4, 1]["stages"])
    assert last - first == 2 * 8192 * 4096 * 4  # A step's float32 features, and again in the graphs' pool.


@pytest.mark.parametrize("drafter", ["qwen3-4b-dflash", "qwen3-4b-eagle3"])
def test_other_drafters_features_count_too(plan, drafter):
    line = "--gpus 1 --gpu h100-80gb"
    plain, drafted = (
        plan(SHAPES / "qwen3-4b", line + more)[0][1, 1, 1]["stages"][0]["working_bytes"]
        for more in ("", f" -sc '{json.dumps({'model': str(SHAPES / drafter)})}'")
    )
    assert drafted - plain == 2 * 8192 * 2560 * 4


def test_each_stages_layers_are_given(plan):
    line = f"""--gpus 2 --gpu h100-80gb -sc '{{"model": "{SHAPES / "qwen3-4b-dflash"}"}}'"""
    layouts, out = plan(SHAPES / "qwen3-4b", line)
    assert [[stage["layers"] for stage in layouts[key]["stages"]] for key in ((1, 2, 1), (2, 1, 1))] == [[36], [24, 12]]
    assert ["PP", "2", "x", "TP", "1", "0", "24"] in [line.split()[:7] for line in out.splitlines()]


def test_the_command_is_one_that_launch_takes(plan, launch, tiny_qwen3, tmp_path):
    (folder := tmp_path / "it's a model").symlink_to(tiny_qwen3)
    line = """--gpus 1 --gpu A100-40GB --no-enable-prefix-caching -sc '{"method": "ngram"}'"""
    _, serve, *words = shlex.split(plan(folder, line)[0][1, 1, 1]["command"])
    assert (serve, words[0], words[-4], words[-2]) == ("serve", str(folder), "--port", "--grpc-port")
    assert {"--no-enable-prefix-caching", '{"method": "ngram"}'} < set(words)
    assert launch("generate", *words[:-4], "--prompt", "a", "--max-tokens", "1")[0] == 0


def test_a_layout_that_the_model_cannot_take_says_why(plan, tiny_qwen3):
    layouts, out = plan(tiny_qwen3, "--gpus 8 --gpu h100-80gb")
    assert [key for key, layout in layouts.items() if "command" in layout] == [(2, 4, 1), (4, 2, 1)]
    assert "PP 8 x TP 1 is not possible: 8 pipeline stages need at least as many layers" in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--gpus 8 --gpu v100", "--gpu must be one of v100-16gb"),
        ("--gpus 0 --gpu v100-32gb", "--gpus must be"),
        ("--gpus 8 --gpu v100-32gb --tp 3", "no layout of 8 GPUs"),
        ("--gpus 8 --gpu v100-32gb --dtype bf16", "no bfloat16"),
        ("--gpus 8", "--gpu"),
    ],
)
def test_a_mistake_names_its_cause(launch, line, cause):
    code, out, err = launch("plan", FLASH, *line.split())
    assert (code, out) == (2, "") and cause in err


def test_the_busiest_expert_group():
    assert busiest_group(256, 1, 6, 1) == pytest.approx(6)
    assert busiest_group(256, 4, 6, 1) == pytest.approx(2.8, abs=0.05)
    assert busiest_group(256, 4, 6, 1000) == 64


def test_a_long_request_of_gemma_4_takes_under_a_quarter_of_the_cache_of_full_attention(plan, tmp_path):
    raw, tokens = published("gemma-4-31b-nvfp4"), 128 * 1024
    text = raw["text_config"]
    values = {
        "sliding_attention": text["num_key_value_heads"] * text["head_dim"],
        "full_attention": text["num_global_key_value_heads"] * text["global_head_dim"],
    }
    token_bytes = {kind: 2 * 2 * size * text["layer_types"].count(kind) for kind, size in values.items()}
    least = token_bytes["full_attention"] * tokens + token_bytes["sliding_attention"] * text["sliding_window"]
    for gpus, pp in ((1, 1), (2, 2)):
        layouts, _ = plan(write_config(tmp_path, raw), f"--gpus {gpus} --pp {pp} --gpu h100-80gb --max-model-len 128K")
        stages = layouts[pp, 1, 1]["stages"]
        assert layouts[pp, 1, 1]["longest_context"] == tokens
        assert least <= sum(stage["request_cache_bytes"] for stage in stages) <= sum(token_bytes.values()) * tokens / 4
