"""Checkpoints that outside tools wrote, against transformers on the weights that those tools decode in float32."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from enfilade import LLM
from enfilade.kernels.formats import Layout, Packed
from enfilade.launch.tools.decoded_weights import decoded_weights
from enfilade.launch.tools.transformers_model import load_transformers
from enfilade.runtime.inventory import contents
from tests import oracle as hf
from tests.checkpoints import write_tiny
from tests.deepseek.tiny import write_deepseek
from tests.hybrid.checks import PROMPTS, assert_drafts_change_nothing, assert_logprobs
from tests.hybrid.tiny import write_hybrid
from tests.probes import ORACLE, PROBE
from tests.quantized.helpers import configure, surveyed
from tests.quantized.writers import (
    LAYERS,
    WEIGHTS,
    by_compressed_tensors,
    by_encoder,
    by_transformers,
    stack_experts,
    write_moe,
)
from tests.runtime.drafters.oracles import Oracle
from tests.runtime.drafters.test_proposals import assert_plays
from tests.runtime.drafters.tiny import DRAFTS, Traced, tiny_config
from tests.runtime.helpers import greedy_params

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples"
SMALL = {"device": "cpu", "max_num_seqs": 8, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 64} | PROBE
FULL = pytest.mark.full
ONE_RANK, FOUR_RANKS = pytest.param({}, id="one rank"), pytest.param({"pp": 2, "tp": 2}, id="pp2 tp2", marks=FULL)


def assert_the_gate_decodes_alike(written):
    """The gate's decoder is ours, so it is held to the outside tool's too."""
    wanted = load_file(written.twin / "model.safetensors")
    found = decoded_weights(configure(written.folder), torch.float32, to_fp8=False)
    for name in [name for name in found if name.endswith("_proj")]:  # The twin's experts are separate.
        layer, _, stack = name.rpartition(".")
        parts = stack.split("_")[:-1]
        for expert, matrices in enumerate(found.pop(name)):
            names = [f"{layer}.{expert}.{part}_proj.weight" for part in parts]
            found |= zip(names, matrices.chunk(len(parts)), strict=True)
    assert found.keys() == wanted.keys()
    for name, tensor in wanted.items():
        torch.testing.assert_close(found[name], tensor, rtol=1e-6, atol=0)


@pytest.mark.parametrize("layout", [ONE_RANK, FOUR_RANKS])
@pytest.mark.parametrize(
    "name", ["awq", "block-fp8", "compressed-tensors-int4", "gptq-v1", "modelopt-fp8", "modelopt-nvfp4"]
)
def test_the_samples_give_their_recorded_logprobs(name, layout):
    if not (folder := SAMPLES / name).exists():
        pytest.skip("the sample checkpoints are not beside this checkout")
    expected = json.loads((folder / "expected.json").read_text())
    with LLM(folder, **SMALL, **layout) as llm:
        (result,) = llm.generate([expected["ids"]], greedy_params(1, prompt_logprobs=0))
    assert [entry.logprob for entry in result.prompt_logprobs[1:]] == pytest.approx(expected["logprobs"], abs=1e-3)
    ids = torch.tensor(expected["ids"])
    logits = load_transformers(configure(folder), "float32", "cpu")(ids[None]).logits[0]
    assert logits.log_softmax(1)[range(len(ids) - 1), ids[1:]].tolist() == pytest.approx(expected["logprobs"], abs=1e-4)


@pytest.mark.parametrize("layout", [ONE_RANK, FOUR_RANKS, pytest.param({"tp": 4, "ep": 2}, id="tp4 ep2", marks=FULL)])
def test_every_format_of_compressed_tensors_in_one_model_with_experts(tmp_path, layout):
    """Layer i's attention and MLP have the i-th format, but for a down projection in the next. The last is stacked."""
    kinds = list(WEIGHTS)
    downs = {rf".*layers\.{i}\..*down_proj": kinds[i - 1] for i in range(len(kinds))}
    others = {rf".*layers\.{i}\.(?!mlp\.gate$)": kind for i, kind in enumerate(kinds)}
    chosen = {"lm_head": "nvfp4", r".*layers\.2\.mlp\.gate$": "int8", r".*layers\.0\.mlp\.up": "mxfp4"} | downs | others
    written = by_compressed_tensors(write_moe(tmp_path / "source", len(kinds) + 1), tmp_path, chosen)
    assert_the_gate_decodes_alike(written)
    stack_experts(written.folder, len(kinds))
    layouts = {weight.layout for weight in contents(surveyed(configure(written.folder)), Packed)}
    assert layouts == set(Layout) - {Layout.PLAIN}
    with LLM(written.folder, **SMALL, **layout) as llm:
        assert_logprobs(llm, written.twin)


@pytest.mark.full
@pytest.mark.parametrize("kind", WEIGHTS)
def test_each_format_of_compressed_tensors_in_a_llama_with_biases(tmp_path, kind):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 2}
    source = write_tiny(
        tmp_path / "source",
        "llama",
        attention_bias=True,
        mlp_bias=True,
        num_attention_heads=4,
        num_key_value_heads=2,
        **sizes,
    )
    written = by_compressed_tensors(source, tmp_path, {".*": kind})
    assert_the_gate_decodes_alike(written)
    with LLM(written.folder, quantization="compressed-tensors", **SMALL) as llm:
        assert_logprobs(llm, written.twin)


@pytest.mark.parametrize("layout", [ONE_RANK, FOUR_RANKS])
def test_transformers_fp8_with_separate_and_stacked_experts(tmp_path, layout):
    written = by_transformers(write_moe(tmp_path / "source", 3), tmp_path, stacked=2)
    with LLM(written.folder, quantization="fp8", **SMALL, **layout) as llm:
        assert_logprobs(llm, written.twin)
    found = load_transformers(configure(written.folder), "float32", "cpu")(torch.tensor([PROMPTS[3]])).logits[0]
    torch.testing.assert_close(found.log_softmax(1), hf.logprobs(written.twin, PROMPTS[3]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layout", [ONE_RANK, FOUR_RANKS])
def test_a_qwen3_5_of_mixed_formats_with_drafts(tmp_path, layout):
    """As published: FP8 attention and head, 16-bit in_proj_a and in_proj_b, and NVFP4 MLPs but for the last."""
    source = write_hybrid(tmp_path / "source", tokenizer=False, hidden_size=64, intermediate_size=112)
    kinds = {
        r".*\.1\.self_attn": "fp8 block",
        r".*(self_attn|in_proj_qkv|in_proj_z|out_proj|lm_head|layers\.4\.mlp)": "fp8 channel",
        r".*mlp": "nvfp4",
    }
    written = by_compressed_tensors(source, tmp_path, kinds)
    with LLM(written.folder, **SMALL, **ORACLE, **layout) as llm:
        assert_drafts_change_nothing(llm, assert_logprobs(llm, written.twin))
    found = load_transformers(configure(written.folder), "float32", "cpu")(torch.tensor([PROMPTS[3]])).logits[0]
    torch.testing.assert_close(found.log_softmax(1), hf.logprobs(written.twin, PROMPTS[3]), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("dflash2", {}),
        pytest.param("dflash2", {"pp": 2, "tp": 2}, marks=FULL),
        pytest.param("dspark", {}, marks=FULL),
        pytest.param("dflash", {"tp": 3}, marks=FULL),
    ],
    ids=str,
)
def test_a_quantised_drafter_proposes_as_its_own_code_does_with_a_quantised_head(tiny_qwen3, tmp_path, kind, layout):
    """The hidden size is 56, so every matmul pads its inputs, and `fc` is cut inside its runs."""
    target = by_compressed_tensors(tiny_qwen3, tmp_path / "target", {".*": "fp8 channel"})
    oracle = Oracle(tiny_config(kind), target.twin)
    kinds = {r".*\.k_proj": "fp8 tensor", r".*mlp\.": "int8", r"(?!.*codebook)": "fp8 block"}
    drafter = by_compressed_tensors(oracle.save(tmp_path / "source"), tmp_path / "drafter", kinds)
    decoded = load_file(drafter.twin / "model.safetensors")
    for name, tensor in oracle.tensors().items():
        tensor.copy_(decoded[name])
    with Traced(target.folder, drafter.folder, tmp_path / "trace", DRAFTS[kind], **layout) as llm:
        assert_plays(llm, [oracle.play(prompt, 4) for prompt in (hf.random_ids(0, 51), [7])])


@pytest.mark.full
@pytest.mark.parametrize(("packed", "options"), [(True, {"tp": 2}), (False, {"quantization": "fp8"})], ids=str)
def test_deepseek_cut_through_its_blocks_and_quantised_as_it_loads(tmp_path, packed, options):
    folder, prompt = write_deepseek(tmp_path, packed=packed, num_hidden_layers=3), PROMPTS[4]
    with LLM(folder, kv_cache_dtype="unquantized", speculative_config={"method": "mtp"}, **SMALL, **options) as llm:
        (result,) = llm.generate([prompt], greedy_params(4, prompt_logprobs=0))
        reference = load_transformers(llm.engine.config, "float32", "cpu")
    wanted = reference(torch.tensor([prompt])).logits[0].log_softmax(1)[range(len(prompt) - 1), prompt[1:]]
    assert [entry.logprob for entry in result.prompt_logprobs[1:]] == pytest.approx(wanted.tolist(), abs=1e-3)


@pytest.mark.parametrize("layout", [ONE_RANK, FOUR_RANKS])
def test_quantization_fp8_rounds_each_row_of_each_layer_and_expert(tmp_path, layout):
    """No size is a multiple of 16. The twin is rounded by PyTorch, a whole row at a time."""
    sizes = {"hidden_size": 56, "intermediate_size": 101, "moe_intermediate_size": 44, "head_dim": 12}
    source = write_moe(tmp_path / "source", **sizes)
    twin = by_encoder(source, tmp_path, {LAYERS: "fp8 modelopt channel"}).twin
    with LLM(source, quantization="fp8", **SMALL, **layout) as llm:
        assert_logprobs(llm, twin)
    found = load_transformers(configure(source, quantization="fp8"), "float32", "cpu")(torch.tensor([PROMPTS[3]]))
    torch.testing.assert_close(found.logits[0].log_softmax(1), hf.logprobs(twin, PROMPTS[3]), atol=1e-4, rtol=0)
