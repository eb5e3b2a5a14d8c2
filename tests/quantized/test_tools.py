"""`plan`, `gate`, `doctor`, the byte floor and the resume record follow the quantisation."""

import json
import shlex

import pytest
import torch

from enfilade import ConfigError
from enfilade.kernels.formats import Layout, Packed
from enfilade.launch import cli
from enfilade.launch.batch.identity import run_identity
from enfilade.launch.tools.doctor import trial
from enfilade.launch.tools.floor import step_bytes
from enfilade.launch.tools.gate import reference
from enfilade.launch.tools.gate.golden import read_golden, seeded_cases, write_golden
from enfilade.launch.tools.gate.replay import gate_config, replay
from enfilade.launch.tools.gate.report import render
from enfilade.launch.tools.intercept import OPS, intercepting
from enfilade.launch.tools.plan.gpus import GPU_SPECS
from enfilade.launch.tools.plan.layouts import make_plan
from enfilade.launch.tools.plan.report import render as render_plan
from enfilade.launch.tools.shapes import SHAPES
from enfilade.launch.tools.transformers_model import load_transformers
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.inventory import contents
from tests.checkpoints import edit_json
from tests.deepseek.tiny import write_deepseek
from tests.quantized.helpers import configure, surveyed
from tests.quantized.writers import LAYERS, by_encoder, write_moe

NVFP4 = SHAPES / "qwen3.8-27b-nvfp4"


def plan(model, gpus, gpu, **options):
    return make_plan(EngineOptions(model, **options), gpus, gpu, GPU_SPECS[gpu], (1, gpus, 1))


def test_a_27b_model_in_nvfp4_fits_four_small_v100s_at_32k():
    (layout,) = plan(NVFP4, 4, "v100-16gb", max_model_len=32768)["layouts"]
    assert layout["longest_context"] == 32768
    # From the published shapes: a byte for each FP8 weight, 9/16 for NVFP4, and 2 for the embedding.
    hidden, mlp, vocabulary = 5120, 3 * 5120 * 17408, 248320
    attention = 16 * hidden * (3 * 6144 + 2 * 1024) + 48 * hidden * (10240 + 2 * 6144)
    weights = attention + 8 * mlp + 56 * mlp * 9 / 16 + 3 * vocabulary * hidden
    assert layout["stages"][0]["weight_bytes"] == pytest.approx(weights / 4, rel=0.01)
    read = step_bytes(configure(NVFP4, load_format="dummy", dtype="bfloat16"), 1, 1).weights
    assert read == pytest.approx(weights - 2 * vocabulary * hidden, rel=0.005)


@pytest.mark.parametrize(
    ("model", "gpus", "context", "flags"),
    [
        ("qwen3.8-27b", 4, 32768, ["--quantization fp8"]),
        ("qwen3-4b", 1, 40960, ["--quantization fp8", "--kv-cache-dtype fp8", "--max-model-len 16384"]),
        ("qwen3.8-27b", 1, 4096, []),
    ],
)
def test_a_plan_that_is_short_names_the_flags_that_make_it_fit(capsys, model, gpus, context, flags):
    report = plan(SHAPES / model, gpus, "v100-16gb", max_model_len=context)
    assert report["layouts"][0]["fits_with"] == flags
    line = f"plan {SHAPES / model} --gpus {gpus} --tp {gpus} --gpu v100-16gb --max-model-len {context}"
    for flag in flags:
        assert f"It fits with {flag}" in render_plan(report)
        assert cli.run(shlex.split(f"{line} {flag}")) == 0


def test_the_gate_judges_quantised_weights_and_its_golden_knows_of_the_option(tmp_path, monkeypatch):
    monkeypatch.setattr(
        reference, "seeded_cases", lambda size: sorted(seeded_cases(size), key=lambda c: len(c.prompt))[:2]
    )
    source = write_moe(tmp_path / "source")
    options = EngineOptions(source, device="cpu", quantization="fp8", kv_cache_dtype="fp8", show_progress=False)
    write_golden(tmp_path / "golden", reference.record_golden(gate_config(options), []))
    golden = read_golden(tmp_path / "golden")
    report = replay(gate_config(options), golden)
    assert not report.failed and "without FP8 activations, and with an unquantised KV cache" in render(report)
    served = replay(gate_config(options, as_served=True), golden)
    assert served.failed and "with an FP8 KV cache" in render(served)
    with pytest.raises(ConfigError, match="with different quantization"):
        replay(gate_config(EngineOptions(source, device="cpu")), golden)


@pytest.mark.full
def test_the_gate_decodes_deepseek_as_transformers_does(tmp_path):
    from transformers import AutoModelForCausalLM, FineGrainedFP8Config

    folder = write_deepseek(tmp_path, packed=True, moe_intermediate_size=256)
    decoding = FineGrainedFP8Config(dequantize=True)
    wanted = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=decoding
    ).state_dict()
    found = load_transformers(configure(folder), "float32", "cpu").state_dict()
    torch.testing.assert_close(found, wanted, atol=0, rtol=0, check_dtype=False)


def test_a_resumed_run_must_have_the_same_rounding(tiny_qwen3):
    def differences(first, second):
        one, other = (
            run_identity(configure(tiny_qwen3, **own), {}, False, ChatSettings(), {}) for own in (first, second)
        )
        return [name for name in one if one[name] != other[name]]

    fp8, off = {"quantization": "fp8"}, {"fp8_activations": False}
    assert differences({}, fp8) == ["--quantization"]
    assert differences(fp8, fp8 | off) == ["--no-fp8-activations"]
    assert differences({}, off) == []


def test_the_doctors_trial_has_every_layout_dense_and_in_experts():
    dense, moe = list(trial._configs("float16"))[4:6]
    layouts = set(Layout) - {Layout.PLAIN}
    assert {layer.mlp.down_proj.weight.layout for layer in surveyed(dense).model.layers.values()} == layouts
    assert {layer.mlp.experts.w2.layout for layer in surveyed(moe).model.layers.values()} == layouts


def test_the_doctor_tries_each_kind_of_layer_of_a_given_model(tmp_path):
    assert trial.model_trial(EngineOptions(NVFP4, tensor_parallel_size=4)).ranks == [
        4 * i for i in (0, 1, 3, 56, 59, 63)
    ]
    folder = by_encoder(write_moe(tmp_path / "source", 4), tmp_path, {LAYERS: "awq"}).folder
    edit_json(folder / "config.json", max_position_embeddings=128)
    given, rows = trial.model_trial(EngineOptions(folder)), set()

    def note(name, arguments):
        rows.update((name, len(arguments["x"])) for _ in contents(arguments, Packed))
        return OPS[name](**arguments)

    with intercepting(note):
        trial.run_trial(torch.device("cpu"), "float32", given)
    assert given.ranks == [0, 1, 3]
    assert rows == {(op, count) for op in ("linear", "gated_linear", "fused_moe") for count in (1, 8, 24, 40)}


@pytest.mark.full
def test_the_benches_run_quantised_dummy_weights(tmp_path):
    folder = by_encoder(write_moe(tmp_path / "source"), tmp_path, {LAYERS: "awq"}).folder
    assert cli.run(shlex.split(f"bench shard {folder} --tp 2 --context-len 32 --json {tmp_path / 'out'}")) == 0
    ops = json.loads((tmp_path / "out").read_text())["results"][0]["ops"]
    assert "gated_linear 384 x 128 INT4" in [op["op"] for op in ops]
