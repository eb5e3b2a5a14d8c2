"""Gemma differs most from Llama, so it stands for the new families with drafters and quantised weights."""

import pytest
import torch
from safetensors.torch import load_file

from enfilade import LLM
from enfilade.kernels.formats import Layout, Packed
from enfilade.runtime.inventory import contents
from tests.checkpoints import edit_weights
from tests.families.checks import PROMPTS, SMALL, assert_matches
from tests.families.tiny import build_model, save_model, unstack_experts, write_family
from tests.oracle import greedy, reference_model
from tests.quantized.helpers import configure, surveyed
from tests.quantized.writers import by_encoder
from tests.runtime.drafters.oracles import Oracle
from tests.runtime.drafters.test_proposals import assert_plays
from tests.runtime.drafters.tiny import DRAFTS, Traced, tiny_config
from tests.runtime.helpers import greedy_params


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("gemma"), "gemma4_moe")


@pytest.mark.parametrize("layout", [{}, pytest.param({"pp": 2, "tp": 2}, marks=pytest.mark.full)], ids=str)
def test_a_block_drafter_reads_whole_layer_outputs(gemma, tmp_path, layout):
    """As in DFlash's own code, the drafter's config gives its embedding's scale and its logits' cap."""
    oracle = Oracle(tiny_config("dflash2", {"input_embedding_scale": 7.5, "final_logit_softcapping": 2.5}), gemma)
    oracle.embedding = torch.nn.Embedding.from_pretrained(oracle.embedding.weight)
    with Traced(gemma, oracle.save(tmp_path), tmp_path / "trace", DRAFTS["dflash2"], **layout) as llm:
        plays = [oracle.play(PROMPTS[0], 5)]
        assert len({tuple(drafts) for _, drafts, _ in plays[0][1]}) > 3
        assert_plays(llm, plays)


def test_ngram_drafts_change_nothing(gemma):
    prompt = PROMPTS[1] * 3
    ngram = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
    with LLM(gemma, speculative_config=ngram, **SMALL) as llm:
        (result,) = llm.generate([prompt], greedy_params(40))
    assert result.token_ids == greedy(gemma, prompt, 40, eos_token_id=None)
    assert 0 < result.accepted_tokens < result.draft_tokens


def test_quantised_attention_mlp_and_experts(tmp_path):
    model = build_model("gemma4_moe", hidden_size=64, intermediate_size=96, moe_intermediate_size=32)
    source = save_model(model, tmp_path / "source")
    edit_weights(source, unstack_experts)
    kinds = {r".*\.experts\.": "nvfp4", r".*mlp\.up_proj": "int8", r".*mlp\.": "int4", r".*self_attn": "fp8 channel"}
    folder, twin = by_encoder(source, tmp_path, kinds)
    decoded = load_file(twin / "model.safetensors")
    with torch.no_grad():
        tensors = model.state_dict()
        unstack_experts(tensors, copy=False)
        for name, values in decoded.items():
            tensors[name].copy_(values)
    layouts = {weight.layout for weight in contents(surveyed(configure(folder)), Packed)}
    assert layouts == {Layout.NVFP4, Layout.INT8, Layout.INT4, Layout.FP8}
    assert_matches(folder, model)


def test_the_embeddings_scale_is_rounded_as_in_transformers(gemma):
    theirs = reference_model(gemma).model.embed_tokens.embed_scale
    for dtype in ("bfloat16", "float32"):
        ours = surveyed(configure(gemma, dtype=dtype)).model.embedding_scale
        assert ours == theirs.to(getattr(torch, dtype)).item()
