"""The bench's arithmetic and output. No test here depends on how fast the machine is."""

import json
from dataclasses import replace
from itertools import count

import pytest
import torch

from enfilade.launch.cli import run
from enfilade.launch.tools import floor
from enfilade.launch.tools.bench import baseline
from enfilade.launch.tools.bench import run as bench_run
from enfilade.launch.tools.bench.timing import Arrival, summarise
from enfilade.launch.tools.floor import copy_bandwidth, step_bytes
from enfilade.launch.tools.shapes import SHAPES
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.drafters.script import ScriptDrafter
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.models.base import Spec
from tests.checkpoints import TINY
from tests.oracle import greedy, random_ids, reference_model

QWEN3_4B = SHAPES / "qwen3-4b"
KV_BYTES = 5 * 2 * 3 * 16 * 4
"""For one token of the tiny model in float32: layers, keys and values, heads, head size."""
TABLE_BYTES = TINY["vocab_size"] * TINY["hidden_size"] * 4


class WeightyDrafter(ScriptDrafter):
    def __init__(self, config, mesh, weights, target):
        super().__init__(config, mesh, weights, target)
        self.weight, self.head = weights.read("drafter.weight", (10, 10)), target.head
        self.row_state = {"ring": Spec((25,), torch.float32)}


def configure(model, **options):
    return resolve(EngineOptions.from_keywords(model, device="cpu", load_format="dummy", **options))


def parameters(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).num_parameters()


@pytest.fixture
def shapes(tmp_path):
    """A config with no weights and no tokenizer."""
    (folder := tmp_path / "shapes").mkdir()
    (folder / "config.json").write_text(json.dumps(TINY | {"model_type": "qwen3", "tie_word_embeddings": False}))
    return folder


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command on a device that copies 1 GB/s, and returns its JSON."""
    monkeypatch.setattr(bench_run, "copy_bandwidth", lambda device: 1e9)

    def command(model, *flags):
        assert run(["bench", str(model), "--json", str(tmp_path / "bench.json"), *flags]) == 0
        return json.loads((tmp_path / "bench.json").read_text())

    return command


def test_an_untied_embedding_is_not_read(shapes):
    assert step_bytes(configure(shapes), 3, 100) == (4 * parameters(shapes) - TABLE_BYTES, 300 * KV_BYTES)


@pytest.mark.parametrize("pp", [1, 3])
def test_a_tied_table_is_read_once(pp):
    weights, cache = step_bytes(configure(QWEN3_4B, dtype="bfloat16", pp=pp), 1, 4096)
    assert weights == 2 * parameters(QWEN3_4B) == 8_044_936_192
    assert cache == 4096 * 36 * 2 * 8 * 128 * 2


def test_stages_add_up_and_see_one_microbatch(shapes):
    whole = step_bytes(configure(shapes), 8, 100)
    assert step_bytes(configure(shapes, pp=2), 8, 100) == (whole.weights, whole.cache / 2)


def test_the_largest_shard_counts(shapes):
    assert step_bytes(configure(shapes, tp=2), 1, 100).cache == 100 * KV_BYTES * 2 / 3  # Three KV heads.
    whole, half = (step_bytes(configure(QWEN3_4B, tp=tp), 1, 1).weights for tp in (1, 2))
    norms = 4 * (36 * (2 * 2560 + 2 * 128) + 2560)
    assert half == (whole - norms) / 2 + norms


def test_a_drafter_with_weights_reads_them_and_the_head_again(shapes):
    plain = step_bytes(configure(shapes), 2, 100)
    assert step_bytes(configure(shapes, speculative_config={"method": "ngram"}), 2, 100) == plain
    drafted = step_bytes(
        configure(shapes, speculative_config={"method": "tests.launch.test_bench:WeightyDrafter"}), 2, 100
    )
    assert drafted == (plain.weights + 400 + TABLE_BYTES, plain.cache + 2 * 100)


def test_the_floor_of_a_dflash_round_has_the_drafters_published_size():
    plain = step_bytes(configure(QWEN3_4B, dtype="bfloat16"), 1, 4096)
    speculative = {"method": "dflash", "model": QWEN3_4B.with_name("qwen3-4b-dflash")}
    drafted = step_bytes(configure(QWEN3_4B, dtype="bfloat16", speculative_config=speculative), 1, 4096)
    assert drafted.weights - plain.weights == 2 * (537_427_200 + 151936 * 2560)
    assert drafted.cache * 36 == plain.cache * (36 + 5)


def test_bandwidth_counts_bytes_read_and_written(monkeypatch):
    monkeypatch.setattr(floor.time, "perf_counter", count().__next__)  # Each copy takes a second.
    assert copy_bandwidth("cpu") == 2 * 2**29


def test_only_steps_with_every_row_decoding_are_timed():
    early = [Arrival(*pair) for pair in [(1, 1), (6, 2), (10, 3), (11, 5, 2, 1), (12, 7, 1, 1), (16, 9, 1, 0)]]
    late = [Arrival(*pair) for pair in [(10, 1), (11, 3), (12, 5), (16, 7), (16.5, 8), (18, 9)]]
    assert summarise([early, late], 100)._asdict() == {
        "step_ms": 1000,
        "mean_step_ms": 2000,
        "timed_steps": 3,
        "tokens_per_step": 2,
        "mean_context": 104,
        "first_token_ms": 5500,
        "decode_tokens_per_s": 2,
        "overall_tokens_per_s": 1,
        "median_drafts": 0,
        "drafting_share": 0.5,
        "accepted_by_position": [2 / 3, 0],
    }
    with pytest.raises(ConfigError, match="never decoded together"):
        summarise([early[:2], late], 100)


def test_reports_each_batch_beside_transformers(shapes, bench, capsys):
    report = bench(shapes, "--load-format", "dummy", "--batch-sizes", "1,3", "--output-len", "9", "--transformers")
    assert (report["format"], report["version"], report["device"]) == ("enfilade-bench", 1, "CPU")
    assert (report["context_len"], report["options"]["dtype"], report["notes"]) == (512 - 9, "float32", [])
    assert torch.__version__.startswith(report["versions"]["torch"])
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    for batch, result in zip((1, 3), report["results"], strict=True):
        assert (result["batch_size"], result["tokens_per_step"]) == (batch, 1)
        assert result["timed_steps"] >= 7
        assert result["cache_bytes"] == pytest.approx(batch * (503 + 4.5) * KV_BYTES, rel=2e-3)
        assert result["floor_ms"] == pytest.approx((result["weight_bytes"] + result["cache_bytes"]) / 1e6)
        assert result["ratio"] == pytest.approx(result["step_ms"] / result["floor_ms"])
        for step in (result["step_ms"], result["transformers"]["step_ms"]):
            assert [str(batch), f"{step:.3f}"] in [line[:2] for line in lines]


def test_rows_decode_together_after_a_long_prefill_that_hits_no_cache(tiny_qwen3, bench, monkeypatch):
    stats, close = [], bench_run.LLM.close
    monkeypatch.setattr(bench_run.LLM, "close", lambda llm: (stats.append(llm.engine.stats()), close(llm)))
    flags = ["--batch-sizes", "4", "--context-len", "200", "--output-len", "6", "--max-num-batched-tokens", "32"]
    assert bench(tiny_qwen3, *flags)["results"][0]["timed_steps"] >= 5
    assert (stats[0].prefix_cache_queries, stats[0].prefix_cache_hits, stats[0].preemptions) == (2 * 4 * 200, 0, 0)


def test_a_step_with_drafts_is_a_round(tiny_qwen3, bench):
    drafter = '{"method": "ngram", "num_speculative_tokens": 3}'
    report = bench(tiny_qwen3, "--context-len", "16", "--output-len", "100", "--speculative-config", drafter)
    (result,) = report["results"]
    assert result["tokens_per_step"] > 1  # A random model soon repeats itself.
    assert result["tokens_per_step"] * result["timed_steps"] == pytest.approx(99)
    assert "round" in report["notes"][0]


def test_the_baseline_decodes_on_top_of_its_whole_context(tiny_qwen3):
    model, prompt, fed = reference_model(tiny_qwen3), random_ids(0, 20), []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0][0].tolist())):
        assert len(baseline._decode(model, torch.tensor([prompt]), 6)) == 7
    assert fed == [prompt, *([token] for token in greedy(tiny_qwen3, prompt, 6, eos_token_id=None))]


def test_a_failed_baseline_loses_nothing(shapes, bench, monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(baseline, "_decode", exhausted)
    report = bench(shapes, "--load-format", "dummy", "--context-len", "8", "--output-len", "4", "--transformers")
    assert report["results"][0]["transformers"] is None and "out of memory" in report["notes"][0]


def test_shared_gpus_are_called_out(shapes):
    assert "mean nothing" in bench_run.caveats(replace(configure(shapes, pp=2), device="cuda", ranks_per_gpu=2))[0]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--batch-sizes", "1,x"], "--batch-sizes must be"),
        (["--batch-sizes", "0"], "--batch-sizes must be"),
        (["--batch-sizes", "9", "--max-num-seqs", "8"], "needs --max-num-seqs"),
        (["--batch-sizes", "9", "--max-num-batched-tokens", "8"], "needs --max-num-batched-tokens"),
        (["--context-len", "0"], "--context-len must be"),
        (["--context-len", "500"], "do not fit in max_model_len, 512"),
        (["--output-len", "512"], "do not fit in max_model_len, 512"),
        (["--output-len", "1"], "--output-len must be"),
        (["--json", "absent/bench.json"], "cannot write absent/bench.json"),
    ],
)
def test_bad_flags_are_refused_before_any_work(tiny_qwen3, tmp_path, monkeypatch, caplog, flags, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(bench_run, "copy_bandwidth")
    assert run(["bench", str(tiny_qwen3), *flags]) == 2
    assert cause in caplog.text


@pytest.mark.usefixtures("bench")
def test_a_batch_that_the_cache_cannot_hold_is_refused(tiny_qwen3, caplog):
    assert run(["bench", str(tiny_qwen3), "--batch-sizes", "1,4", "--num-gpu-blocks-override", "64"]) == 2
    assert "a batch of 4 needs KV" in caplog.text


@pytest.mark.full
def test_every_round_of_a_row_is_timed_in_a_pipeline(tiny_qwen3, bench):
    report = bench(tiny_qwen3, "--pp", "2", "--batch-sizes", "1,4", "--context-len", "100", "--output-len", "21")
    alone, together = report["results"]
    assert alone["timed_steps"] == 20 and together["timed_steps"] >= 18
    assert together["cache_bytes"] == pytest.approx(2 * alone["cache_bytes"], rel=0.01)


@pytest.mark.gpu
def test_runs_on_a_card(shapes, tmp_path):
    flags = ["--load-format", "dummy", "--batch-sizes", "1,4", "--max-num-seqs", "4", "--output-len", "9"]
    assert run(["bench", str(shapes), *flags, "--transformers", "--json", str(tmp_path / "bench.json")]) == 0
    report = json.loads((tmp_path / "bench.json").read_text())
    assert (report["device"], report["notes"]) == (torch.cuda.get_device_name(), [])
    assert all(result["transformers"] for result in report["results"])
