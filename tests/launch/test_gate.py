"""The gate passes a right engine, and fails a wrong one in the passes that can see the fault."""

import subprocess
import sys

import pytest
import torch

from enfilade.launch.cli import run
from enfilade.launch.tools.bench.suite.figures import Sizes
from enfilade.launch.tools.gate import reference
from enfilade.launch.tools.gate.golden import read_golden, write_golden
from enfilade.launch.tools.gate.judge import EXACT_LIMITS, FIXED_LIMITS
from enfilade.launch.tools.gate.reference import HALF_TYPES, record_golden
from enfilade.launch.tools.gate.replay import gate_config, replay
from enfilade.launch.tools.gate.report import render
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve, stage_layers
from tests.checkpoints import SMOL, write_tiny

PASSES = ["single", "single again", "batched", "9 in 16", "5 in 8", "drafts"]


def configure(model, fault=None, **options):
    planted = {"worker_cls": f"tests.launch.faults:{fault}"} if fault else {}
    return gate_config(EngineOptions.from_keywords(model, show_progress=False, **planted, **options))


def judge(model, golden, fault=None, **options):
    report = replay(configure(model, fault, **options), golden)
    print(render(report))
    return report


def few(golden):
    """Four sequences, for tests whose subject is not the gate's sensitivity. Groups repeat them."""
    return golden._replace(cases=sorted(golden.cases, key=lambda case: len(case.prompt))[:4])


def assert_only_padded_passes_fail(report):
    """'batched' and 'drafts' are padded in only a few of their steps, so they may go either way."""
    assert [name for name in report.failed if name not in ("batched", "drafts")] == ["9 in 16", "5 in 8"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A Qwen3 of two layers, since a whole gate is two thousand steps."""
    return write_tiny(tmp_path_factory.mktemp("tiny"), tokenizer=False, num_hidden_layers=2)


@pytest.fixture(scope="module")
def golden(tiny):
    return record_golden(configure(tiny), [])


def test_it_replays_the_stages_that_would_serve():
    flags = {
        "device": "cpu",
        "load_format": "dummy",
        "pp": 2,
        "kv_cache_dtype": "fp8_ds_mla",  # Qwen3 would refuse it, but the gate sets its own.
        "speculative_config": {"model": str(Sizes().drafter.folder)},
    }
    for partition, expected in (None, [24, 12]), ("20,16", [20, 16]):
        config = configure(Sizes().dense.folder, pp_layer_partition=partition, **flags)
        assert stage_layers(resolve(config.options)) == expected


def test_records_and_replays_by_default(tiny, capsys):
    drafter = '{"method": "ngram", "num_speculative_tokens": 3}'
    assert run(["gate", str(tiny), "--speculative-config", drafter]) == 0
    out = capsys.readouterr().out
    rows = [line for line in out.splitlines() if line.endswith(" ok")]
    assert [row[:12].strip() for row in rows] == PASSES
    assert [int(row[12:].split()[0]) for row in rows] == [816, 816, 816, 54 * 17, 50 * 17, 816]
    assert "replaces --speculative-config" in out and "3 a round" in out
    assert "Note" not in out and out.endswith("The gate passed.\n")


def test_a_recorded_golden_replays_with_no_reference(tiny, tmp_path, monkeypatch, capsys):
    path = tmp_path / "golden.json"
    assert run(["gate", str(tiny), "--record", str(path)]) == 0
    golden = read_golden(path)
    lengths = [len(case.prompt) for case in golden.cases]
    assert (len(lengths), min(lengths), max(lengths), golden.positions) == (48, 1, 256, 816)
    # float16 has three more bits than bfloat16.
    assert 4 < golden.own_errors["bfloat16"].mean / golden.own_errors["float16"].mean < 16

    write_golden(path, few(golden))
    monkeypatch.delattr(reference, "load_transformers")
    capsys.readouterr()
    assert run(["gate", str(tiny), "--golden", str(path), "--dtype", "bfloat16"]) == 0
    assert f"{2 * golden.own_errors['bfloat16'].mean:.6f}" in capsys.readouterr().out


@pytest.mark.full
def test_a_decode_position_off_by_one_fails_every_pass(tiny, golden):
    assert judge(tiny, golden, "LateRope").failed == PASSES


@pytest.mark.full
def test_padding_that_writes_to_a_live_page_fails_the_padded_passes(tiny, golden):
    assert_only_padded_passes_fail(judge(tiny, golden, "LivePadding"))


@pytest.mark.full
def test_a_missing_all_reduce_fails_every_pass(tiny, golden):
    report = judge(tiny, few(golden), "MissingAllReduce", tp=2)
    assert report.failed == PASSES
    assert all("mean" in verdict.faults for verdict in report.verdicts)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("Jitter", {"single again": ["not bit-identical"]}),
        ("NoDrafts", {"drafts": ["drafts not all accepted"]}),
        ("NotANumber", {name: ["logits not finite"] for name in PASSES}),
    ],
)
def test_faults_that_no_limit_shows(tiny, golden, fault, expected):
    report = judge(tiny, few(golden), fault)
    assert {verdict.name: verdict.faults for verdict in report.verdicts if verdict.faults} == expected


@pytest.mark.parametrize(
    ("fault", "failed"),
    [
        (None, []),
        ("OrderByRows", [*PASSES[2:], "rescored"]),
        pytest.param("RoundedPromptScores", ["rescored"], marks=pytest.mark.full),
    ],
)
def test_batch_invariance_demands_the_same_bits_of_every_pass(tiny, golden, tmp_path, capsys, fault, failed):
    cases = [case._replace(forced=case.forced[:5], tops=case.tops[:5]) for case in few(golden).cases]
    write_golden(path := tmp_path / "golden.json", golden._replace(cases=cases))
    planted = ["--worker-cls", f"tests.launch.faults:{fault}"] if fault else []
    assert run(["gate", str(tiny), "--golden", str(path), "--batch-invariant", *planted]) == bool(failed)
    lines = capsys.readouterr().out.splitlines()
    assert [line[:12].strip() for line in lines if line.endswith((" ok", " FAIL"))] == [*PASSES, "rescored"]
    assert [line for line in lines if "failed:" in line] == [f"'{name}' failed: not bit-identical." for name in failed]


@pytest.mark.full
def test_without_batch_invariance_an_order_may_follow_the_rows(tiny, golden):
    assert not judge(tiny, few(golden), "OrderByRows").failed


def test_a_failure_sets_the_exit_code(tiny, golden, tmp_path, capsys):
    write_golden(path := tmp_path / "golden.json", few(golden))
    assert run(["gate", str(tiny), "--golden", str(path), "--worker-cls", "tests.launch.faults:NotANumber"]) == 1
    out = capsys.readouterr().out
    assert "'single' failed: logits not finite." in out and out.endswith("The gate FAILED.\n")


@pytest.mark.parametrize(
    ("options", "noted", "cause"),
    [
        ({"enforce_eager": True}, ["9 in 16", "5 in 8"], "--enforce-eager"),
        ({"max_num_seqs": 8}, ["9 in 16"], "--max-num-seqs"),
        ({"num_gpu_blocks_override": 5, "block_size": 64}, ["9 in 16", "5 in 8"], "rows on average"),
    ],
)
def test_says_when_a_pass_is_not_padded_as_named(tiny, golden, options, noted, cause):
    report = judge(tiny, few(golden), **options)
    assert not report.failed
    assert [verdict.name for verdict in report.verdicts if verdict.note] == noted
    assert cause in render(report)


def test_without_room_for_float32_the_limits_are_fixed(tiny, monkeypatch):
    monkeypatch.setattr(reference, "has_room", lambda config, dtype, device: dtype != "float32")
    golden = record_golden(configure(tiny, dtype="float16"), HALF_TYPES)
    assert (golden.dtype, golden.own_errors) == ("float16", {})
    report = judge(tiny, few(golden))
    assert report.limits == FIXED_LIMITS and not report.failed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--load-format", "dummy"], "no reference"),
        (["--record", "a", "--golden", "b"], "not both"),
        (["--record", "absent/golden.json"], "cannot write absent/golden.json"),
        (["--record", "."], "is a folder"),
        (["--golden", "absent.json"], "cannot read absent.json"),
        (["--max-model-len", "272"], "needs a context of 273"),
    ],
)
def test_bad_flags_are_refused_before_any_work(tiny, tmp_path, monkeypatch, caplog, flags, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(reference, "load_transformers")
    assert run(["gate", str(tiny), *flags]) == 2
    assert cause in caplog.text
    assert not list(tmp_path.iterdir())


def test_the_commands_import_no_torch():
    commands = "enfilade.launch.tools.gate.command, enfilade.launch.tools.bench.command"
    code = f"import sys, {commands}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.full
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2, "tp": 2}])
def test_passes_across_ranks(tiny, golden, layout):
    report = judge(tiny, golden, **layout)
    assert not report.failed and not any(verdict.note for verdict in report.verdicts)


@pytest.fixture(scope="module")
def smol_golden():
    return record_golden(configure(SMOL), [])


@pytest.mark.full
@pytest.mark.timeout(3600)  # About 2,000 steps of SmolLM2 on one core.
def test_smol_passes_in_float32(smol_golden):
    report = judge(SMOL, smol_golden)
    assert report.limits == EXACT_LIMITS and not report.failed


@pytest.mark.full
def test_smol_fails_on_each_fault(smol_golden):
    assert judge(SMOL, few(smol_golden), "LateRope").failed == PASSES
    assert_only_padded_passes_fail(judge(SMOL, few(smol_golden), "LivePadding"))
    assert judge(SMOL, few(smol_golden), "MissingAllReduce", tp=2).failed == PASSES


def write_moderate(folder, family="qwen3"):
    """A checkpoint with the head size of real models, and its golden."""
    shapes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 4, "vocab_size": 4096}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    write_tiny(folder, family, tokenizer=False, **shapes, **heads)
    return folder, record_golden(configure(folder), HALF_TYPES)


@pytest.fixture(scope="module")
def moderate(tmp_path_factory):
    return write_moderate(tmp_path_factory.mktemp("moderate"))


ON_A_CARD = {"device": "cuda", "max_num_seqs": 48, "num_gpu_blocks_override": 1024}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_passes_in_graphs(moderate, dtype):
    report = judge(*moderate, dtype=dtype, **ON_A_CARD)
    assert moderate[1].source["device"] == torch.cuda.get_device_name()
    assert "CUDA graphs" in report.setting and not any(verdict.note for verdict in report.verdicts)
    assert not report.failed


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_passes_on_sm70(tmp_path, family):
    report = judge(*write_moderate(tmp_path, family), kernels="sm70", **ON_A_CARD)
    assert "CUDA graphs" in report.setting and "sm70" in report.setting
    assert not report.failed and not any(verdict.note for verdict in report.verdicts)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["triton", "sm70"])
def test_every_pass_has_the_same_bits_in_graphs(moderate, kernels):
    report = judge(*moderate, kernels=kernels, batch_invariant=True, **ON_A_CARD)
    assert "CUDA graphs, batch-invariant" in report.setting and not report.failed


@pytest.mark.gpu
def test_padding_that_writes_to_a_live_page_fails_in_graphs(moderate):
    assert_only_padded_passes_fail(judge(*moderate, "LivePadding", dtype="bfloat16", **ON_A_CARD))


@pytest.mark.gpu
def test_a_decode_position_off_by_one_fails_in_graphs(moderate):
    assert judge(*moderate, "LateRope", dtype="bfloat16", **ON_A_CARD).failed == PASSES
