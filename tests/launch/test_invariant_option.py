"""`--batch-invariant` on its way to the ranks and through the tools. Its bits are tested elsewhere."""

import json
import shlex
from dataclasses import replace

import pytest

from enfilade import ConfigError
from enfilade.launch.cluster.submit import job_variables
from enfilade.launch.tools.bench.shard import run as shard_run
from enfilade.launch.tools.plan.gpus import GPU_SPECS
from enfilade.launch.tools.plan.layouts import make_plan
from enfilade.launch.tools.shapes import SHAPES
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import with_fp8_activations
from enfilade.runtime.rank.worker import Worker
from tests.families.test_configs import CONFIGS, write_config
from tests.quantized.helpers import configure


def test_vllms_variable_is_the_default_and_goes_with_a_job(monkeypatch):
    assert not EngineOptions("any").batch_invariant
    for value, wanted in ("0", False), ("1", True):
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", value)
        assert bool(EngineOptions("any").batch_invariant) is wanted
    assert EngineOptions("any", batch_invariant=False).batch_invariant is False
    assert job_variables([])["VLLM_BATCH_INVARIANT"] == "1"
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "yes")
    with pytest.raises(ConfigError, match="VLLM_BATCH_INVARIANT must be"):
        EngineOptions("any")


@pytest.mark.parametrize(
    ("variable", "flags", "is_on"),
    [("", ["--batch-invariant"], True), ("1", [], True), ("1", ["--no-batch-invariant"], False), ("", [], False)],
)
def test_a_rank_multiplies_in_leaves_only_if_asked(launch, tiny_qwen3, monkeypatch, variable, flags, is_on):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", variable)
    monkeypatch.setattr(shard_run, "copy_bandwidth", lambda device: 1e6)
    code, out, err = launch("bench", "shard", tiny_qwen3, "--tp", 2, "--context-len", 8, "--device", "cpu", *flags)
    assert code == 0 and ("tree_linear" in out) is is_on and "VLLM_BATCH_INVARIANT" not in err


def test_activations_are_never_rounded_and_the_log_says_so(launch, tiny_qwen3):
    for is_on in False, True:
        config = replace(configure(tiny_qwen3, batch_invariant=is_on), kernels="triton", dtype="bfloat16")
        assert with_fp8_activations(config, has_fp8_cores=True).fp8_activations is not is_on
    code, _, err = launch("generate", tiny_qwen3, "--prompt", "a", "--max-tokens", 1, "-q", "fp8", "--batch-invariant")
    assert code == 0 and "Results are batch-invariant; activations are never rounded to FP8" in err


def test_three_shards_are_refused_before_any_rank_starts(tiny_qwen3):
    with pytest.raises(ConfigError, match="batch_invariant needs a tensor_parallel_size of 1, 2, 4 or 8"):
        configure(tiny_qwen3, tp=3, batch_invariant=True)


def test_a_rebuilt_rank_refuses_another_kind_of_device(tiny_qwen3, monkeypatch):
    monkeypatch.setattr(Worker, "_set_up_thread", lambda self: None)
    config = replace(configure(tiny_qwen3, batch_invariant=True), gpu_name="H200")
    assert "one kind of GPU, but a rank got CPU, not H200" in Worker(config, 0, None, print).load_if_new()


def test_a_plan_keeps_experts_whole_and_counts_the_scratch(launch, tmp_path):
    def layouts(*flags):
        command = "plan", SHAPES / "qwen3.5-35b-a3b", "--gpus", 12, "--gpu", "a100-80gb", "--json", tmp_path / "plan"
        assert launch(*command, "--hf-overrides.num_experts", 16, *flags)[0] == 0
        return {(each["tp"], each["ep"]): each for each in json.loads((tmp_path / "plan").read_text())["layouts"]}

    invariant, ordinary = layouts("--batch-invariant", "--ep", 1), layouts("--tp", 4, "--ep", 4)[4, 4]
    assert [layout for layout, found in invariant.items() if "command" in found] == [(4, 4), (2, 2), (1, 1)]
    assert "1, 2, 4 or 8" in invariant[3, 3]["refused"]
    assert "--batch-invariant" in shlex.split(invariant[4, 4]["command"])
    ours, theirs = invariant[4, 4]["stages"][0], ordinary["stages"][0]
    three_quarters_of_the_shared_experts = ours["layers"] * 3 * 2048 * 384 * 2
    assert ours["weight_bytes"] - theirs["weight_bytes"] == three_quarters_of_the_shared_experts
    assert ours["working_bytes"] - theirs["working_bytes"] > 2 * (2**27 + 8192 * 2048 * 2)


@pytest.mark.full
@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.json")), ids=lambda path: path.stem)
def test_a_published_model_plans_wherever_it_does_without_the_flag(tmp_path, path):
    folder, spec = write_config(tmp_path, json.loads(path.read_text())), GPU_SPECS["a100-80gb"]._replace(gibibytes=1024)

    def plans(tp, is_on):
        report = make_plan(EngineOptions(folder, batch_invariant=is_on), tp, "a100-80gb", spec, (1, tp, 1))
        return "command" in report["layouts"][0]

    try:
        sizes = [tp for tp in (1, 2, 4, 8) if plans(tp, False)]
    except ConfigError as error:
        pytest.skip(f"it is no model that loads: {error}")
    assert sizes and all(plans(tp, True) for tp in sizes)
