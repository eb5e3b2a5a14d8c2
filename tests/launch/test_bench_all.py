"""`launch bench all`, on tiny models. No test here depends on how fast the machine is."""

from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from enfilade.launch.tools.bench.idle import summarise_spans
from enfilade.launch.tools.bench.shard import run as shard_run
from enfilade.launch.tools.bench.suite import load, steps
from enfilade.launch.tools.bench.suite.figures import PARTS, Figure, Model, Sizes
from enfilade.launch.tools.bench.suite.page import BEGIN, END, read_results, table, write_plots
from enfilade.launch.tools.bench.suite.run import run_suite
from enfilade.launch.tools.bench.suite.text import stand_in_tokenizer
from enfilade.launch.tools.bench.workload import mixed_jobs
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.config.resolve import resolve
from tests.checkpoints import TINY
from tests.deepseek import tiny as deepseek
from tests.runtime.drafters.tiny import save, tiny_config

QWEN3 = TINY | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.fixture
def sizes(tmp_path, monkeypatch):
    """Tiny ones, on a device that copies 1 GB/s."""
    for module in steps, shard_run:
        monkeypatch.setattr(module, "copy_bandwidth", lambda device: 1e9)
    configs = {
        "Dense": QWEN3,
        "Drafter": tiny_config("dflash"),
        "Experts": QWEN3 | EXPERTS | {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]},
        "DeepSeek": deepseek.tiny_config("dspark"),
    }
    models = [Model(name, save(tmp_path / name, config)) for name, config in configs.items()]
    lengths = {"context": 40, "short_context": 32, "long_context": 200, "answer": 16, "step_tokens": 128}
    return Sizes(*models, **lengths, batch=3, rows=6, drafts=3)


def measured(sizes, folder, *parts):
    assert not run_suite(parts, folder / "figures.json", sizes)[1]
    return read_results(folder / "figures.json")


def test_steps_stand_beside_the_floors_of_their_own_sizes(sizes, tmp_path):
    results = measured(sizes, tmp_path, "dense", "drafts", "moe")
    dense = results["parts"]["dense"]
    greedy, sampled, batch, long, _ = (Figure(**figure) for figure in dense["figures"])
    assert sampled.baseline == greedy.value
    token_ms = 5 * 2 * 3 * 16 * 4 / 1e6  # Layers, keys and values, heads, head size and float32, at 1 GB/s.
    assert long.baseline - greedy.baseline == pytest.approx((200 - 40) * token_ms)
    assert batch.baseline - greedy.baseline == pytest.approx((3 * (32 + 8) - (40 + 8)) * token_ms)
    assert [result["batch_size"] for result in dense["details"]["batches"]] == [1, 2, 3]
    forced = results["parts"]["drafts"]["details"]
    assert (forced["drafting_share"], forced["tokens_per_step"]) == (14 / 15, 1)  # The last has no room for drafts.
    assert forced["floor_ms"] > greedy.baseline
    assert table(results).count("the floor") == 5 and "a forced 6-token Drafter round" in table(results)
    for file in write_plots(results, tmp_path).values():
        assert len(ElementTree.parse(file).findall("{*}polyline")) > 5


def test_the_prefills_baseline_is_every_layers_matmuls_and_no_head(sizes):
    outputs = steps._matmuls(resolve(sizes.dense.options()), 9)()
    assert sorted(tuple(output.shape) for output in outputs) == sorted(5 * [(9, 192), (9, 56), (9, 202), (9, 56)])


@pytest.mark.full
def test_the_parts_that_start_other_programs(sizes, tmp_path, monkeypatch):
    import transformers

    small = transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=256)  # Or it takes all the memory.
    mixin = transformers.generation.ContinuousMixin
    manage = mixin.continuous_batching_context_manager
    monkeypatch.setattr(
        mixin, manage.__name__, lambda *args, **rest: manage(*args, **rest, continuous_batching_config=small)
    )
    parts = measured(sizes, tmp_path, "deepseek", "start", "stages", "pipeline", "throughput")["parts"]
    assert parts["throughput"]["details"]["output_tokens"] == sum(job.answer for job in mixed_jobs(6, 301, 32, 16))
    assert list(parts["stages"]["details"]["tail"]) == ["1", "1, drafting", "4"]
    for count, runs in parts["pipeline"]["details"].items():
        for run in runs.values():
            assert (len(run["layers"]), sum(run["layers"])) == (int(count), 5)
            assert all(0 < share < 1.2 for share in run["busy"])
    assert all(Figure(**figure).score > 0 for part in parts.values() for figure in part["figures"])


@pytest.mark.gpu
def test_idle_time_comes_from_a_trace_of_the_kernels(sizes, tmp_path):
    details = measured(sizes, tmp_path, "idle")["parts"]["idle"]["details"]
    assert 0 < details["idle"] < 1 and any("_attend" in name for name in details["kernels"])


def test_overlapping_kernels_count_once():
    spans = [("b", 1, 2), ("a", 0, 2), ("inside", 2, 0.5), ("a", 3 + 1e-5, 1), ("b", 6, 1)]
    summary = summarise_spans(spans, 10)
    assert summary["kernels"] == pytest.approx({"a": 0.3, "b": 0.2, "inside": 0})
    assert (summary["idle"], summary["idle_between_kernels"]) == pytest.approx((0.5, 1e-6))


def test_the_stand_in_tokenizer_has_a_text_for_every_id(sizes):
    with stand_in_tokenizer(sizes.dense) as folder:
        tokenizer = Tokenizer(Path(folder))
    assert all(tokenizer.decode([token]) for token in range(301)) and len(tokenizer.hf) == 301
    assert tokenizer.decode(ids := tokenizer.encode("ab é")) == "ab é" and len(ids) == 4


@pytest.fixture
def bench_all(launch, tmp_path, monkeypatch):
    """The command, with parts that measure nothing."""

    def stages(sizes):
        return [], {"layer": {}, "tail": {}, "prefill": [], "launching": 7}

    def dense(sizes):
        return [], {"batches": [{"batch_size": 1, "context_len": 8, "mean_step_ms": 3.0, "floor_ms": 2.0}]}

    def moe(sizes):
        return [Figure("Experts", 4.2, "ms", 2.0, "the floor", 2.0)], {}

    def drafts(sizes):
        raise MemoryError("no room")

    def pipeline(sizes, times):
        return [Figure("Busy", 85 + times.launching, "%", 90, at_least=True)], {}

    for module, part in (load, stages), (load, pipeline), (steps, dense), (steps, moe), (steps, drafts):
        monkeypatch.setattr(module, part.__name__, part)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    return partial(launch, "bench", "all", "--out", str(tmp_path / "my figures"))


def test_a_page_keeps_its_own_text_and_the_figures_of_other_parts(bench_all, tmp_path):
    (page := tmp_path / "page.md").write_bytes(f"\ufeffBefore\r\n{BEGIN}\r\nstale\r\n{END}\r\nAfter".encode())
    assert bench_all("--only", "pipeline, stages")[0] == 0
    code, out, err = bench_all("--only", "dense,drafts,moe", "--page", str(page))
    assert code == 1 and "drafts raised MemoryError: no room" in err
    text = page.read_bytes().decode()
    assert text.startswith(f"\ufeffBefore\r\n{BEGIN}\n") and text.endswith(f"{END}\r\nAfter") and "stale" not in text
    assert "| Experts | 4.20 ms | 2.00 ms, the floor | 2.10 | at most 2.00: **missed** |" in out
    assert "| Busy | 92.0% |  |  | at least 90% |" in out
    assert "| Experts | 4.20 ms | 2.00 ms, the floor | 2.10 |\n| Busy | 92.0% |  |  |\n" in text
    assert "(<my figures/batches.svg>)" in text and "target" not in text.lower()
    assert (tmp_path / "my figures" / "targets.svg").exists()
    assert "`moe`, `stages`: one card with" in text


def test_what_cannot_work_is_refused_before_any_is_measured(bench_all, tmp_path, monkeypatch):
    (page := tmp_path / "page.md").write_text("Mine")
    assert "has no place for the figures" in bench_all("--page", str(page))[2]
    assert all(name in bench_all("--only", "moe,nothing")[2] for name in PARTS)
    (marked := tmp_path / "marked.md").write_text(before := f"{BEGIN}\nNone yet\n{END}")
    assert "needs the times of the part `stages`" in bench_all("--only", "pipeline", "--page", str(marked))[2]
    assert marked.read_text() == before
    for foreign in "[]", "{", '{"format": "enfilade-bench", "version": 1}':
        (file := tmp_path / "my figures" / "figures.json").write_text(foreign)
        assert "choose another --out" in bench_all("--only", "moe")[2] and file.read_text() == foreign
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "needs a CUDA GPU" in bench_all()[2]
    assert page.read_text() == "Mine"
