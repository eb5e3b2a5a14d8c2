"""Quantised checkpoints through the engine, on both backends. Nothing here needs an outside quantiser."""

import gc
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from enfilade import LLM
from enfilade.kernels.formats import Packed
from enfilade.launch.tools.alone import Alone
from enfilade.launch.tools.plan.gpus import GpuSpec
from enfilade.launch.tools.plan.layouts import make_plan
from enfilade.launch.tools.shapes import SHAPES
from enfilade.runtime.config.hardware import has_fp8_cores
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.driver.capacity import fit
from enfilade.runtime.inventory import contents
from enfilade.runtime.layers.linear import Linear
from enfilade.runtime.rank import worker
from tests import oracle as hf
from tests.hybrid.checks import PROMPTS, assert_logprobs
from tests.hybrid.tiny import write_hybrid
from tests.probes import PROBE
from tests.quantized.encoders import ENCODINGS
from tests.quantized.helpers import builder, store
from tests.quantized.writers import LAYERS, by_encoder, write_moe
from tests.runtime.helpers import greedy_params

pytestmark = pytest.mark.gpu
SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 64} | PROBE
BACKENDS = [("triton", "bfloat16"), ("sm70", "float16")]
KINDS = ["fp8 block", "fp8 channel", "int8", "int8 packed", "int4", "int4 zeros", "nvfp4", "mxfp4"]


def every_layout(folder):
    """A layer of experts for each, after a dense one. Every token takes all experts, so that no near tie matters."""
    kinds = {rf".*layers\.{i + 1}\.(?!mlp\.gate$)": kind for i, kind in enumerate(KINDS)}
    source = write_moe(folder / "source", len(KINDS) + 1, num_experts_per_tok=4)
    return by_encoder(source, folder, kinds | {LAYERS: "int4", "lm_head": "fp8 channel"})


def every_layout_dense(folder):
    kinds = {rf".*layers\.{i}\.": kind for i, kind in enumerate(KINDS)}
    source = write_moe(folder / "source", len(KINDS), mlp_only_layers=list(range(len(KINDS))))
    return by_encoder(source, folder, kinds | {"lm_head": "nvfp4"})


def mixed_hybrid(folder):
    source = write_hybrid(folder / "source", tokenizer=False, hidden_size=64, intermediate_size=112)
    kinds = {r".*(self_attn|in_proj_qkv|in_proj_z|out_proj|lm_head|layers\.4\.mlp)": "fp8 channel", ".*mlp": "nvfp4"}
    return by_encoder(source, folder, kinds)


def errors(llm, twin, other):
    """The mean distances from the twin's float32 logprobs: of the engine's, and of the model `other`'s."""
    ours, theirs = [], []
    results = llm.generate(PROMPTS, greedy_params(30, logprobs=0, prompt_logprobs=0))
    for prompt, result in zip(PROMPTS, results, strict=True):
        ids = prompt + result.token_ids
        places = range(len(ids) - 1), ids[1:]
        wanted = hf.logprobs(twin, ids)[places]
        ours.append(torch.tensor([entry.logprob for entry in (*result.prompt_logprobs[1:], *result.logprobs)]) - wanted)
        theirs.append(other(torch.tensor([ids])).logits[0].detach().float().log_softmax(-1)[places] - wanted)
    found = [float(torch.cat(each).abs().mean()) for each in (ours, theirs)]
    print(f"the engine is {found[0]:.4f} off, and the other model {found[1]:.4f}")
    return found


@pytest.mark.parametrize("kind", ENCODINGS)
def test_the_gpu_repacks_as_the_cpu_does(tmp_path, kind):
    files = store(tmp_path, {"a": ENCODINGS[kind].encode(torch.randn(264, 416))[0]})
    builds = [builder(files, ENCODINGS[kind].config, dtype=torch.float16, device=device) for device in ("cpu", "cuda")]
    for cut in ({"part": range(20, 250)}, {"part": range(70, 400), "dim": 1}):
        wanted, found = (list(contents(Linear(build, "a", 416, 264, **cut), torch.Tensor)) for build in builds)
        torch.testing.assert_close(found, wanted, rtol=2e-7, atol=0, check_device=False)


@pytest.mark.parametrize("write", [every_layout, every_layout_dense, mixed_hybrid])
def test_float32_is_within_a_thousandth(tmp_path, write):
    written = write(tmp_path)
    with LLM(written.folder, dtype="float32", **SMALL) as llm:
        assert_logprobs(llm, written.twin)


@pytest.mark.parametrize(("kernels", "dtype"), BACKENDS)
@pytest.mark.parametrize("write", [every_layout, every_layout_dense, mixed_hybrid])
def test_sixteen_bits_are_about_as_near_to_float32_as_transformers_is(tmp_path, write, kernels, dtype):
    from transformers import AutoModelForCausalLM

    written = write(tmp_path)
    narrow = AutoModelForCausalLM.from_pretrained(written.twin, dtype=getattr(torch, dtype))
    with LLM(written.folder, dtype=dtype, kernels=kernels, fp8_activations=False, **SMALL) as llm:
        ours, theirs = errors(llm, written.twin, narrow)
    assert ours < 1.5 * theirs


@pytest.mark.parametrize("kind", ["fp8 block", "fp8 modelopt channel"])
def test_fp8_activations_cost_about_what_fp8_weights_do(tmp_path, kind):
    """Both are rounded to e4m3. The second kind's twin is what `quantization` makes of the source."""
    if not has_fp8_cores(torch.cuda.get_device_capability()):
        pytest.skip("needs Ada or Hopper")
    source = write_moe(tmp_path / "source", 3, num_experts_per_tok=4)
    written = by_encoder(source, tmp_path, {LAYERS: kind})
    found = {}
    for rounds in (False, True):
        model = written.folder if kind == "fp8 block" else source
        with LLM(model, quantization="fp8", dtype="float16", fp8_activations=rounds, **SMALL) as llm:
            found[rounds], of_weights = errors(llm, written.twin, hf.reference_model(source))
    assert 2 * found[False] < found[True] < 1.5 * of_weights


def test_a_shard_of_a_27b_model_in_nvfp4_allocates_what_the_plan_says(monkeypatch):
    """At TP 4 and 32k of context, within the share of this card that a 16 GB V100 would give it."""
    total = torch.cuda.get_device_properties(0).total_memory
    layout = {"tp": 4, "kernels": "sm70", "max_model_len": 32768, "gpu_memory_utilization": 0.9 * 15.7 * 2**30 / total}
    options = EngineOptions.from_keywords(SHAPES / "qwen3.8-27b-nvfp4", load_format="dummy", share_gpus=True, **layout)
    (planned,) = make_plan(options, 4, "this card", GpuSpec(total / 2**30, 1), (1, 4, 1))["layouts"]
    config, (stage,) = replace(resolve(options), ranks_per_gpu=1), planned["stages"]
    monkeypatch.setattr(worker, "connect", lambda place, *_, **__: Alone(place))
    gc.collect()
    torch.cuda.empty_cache()
    with closing(worker.Worker(config, 0, "", lambda *_: None)) as shard:
        shard.load()
        weights = torch.cuda.memory_allocated()
        assert {weight.layout.name for weight in contents(shard.stage, Packed)} == {"FP8", "NVFP4"}
        capacity = fit(config, [shard.measure()])
        shard.start(capacity.max_num_seqs, capacity.num_pages, capacity.num_snapshots)
        held = torch.cuda.memory_allocated()
    wanted = stage["weight_bytes"] + stage["row_bytes"] + stage["cache_bytes"]
    print(f"weights {weights:,} of {stage['weight_bytes']:,} planned; all {held:,} of {wanted:,}; {capacity}")
    assert capacity.max_model_len == 32768
    assert weights == pytest.approx(stage["weight_bytes"], rel=0.05) and held == pytest.approx(wanted, rel=0.05)
