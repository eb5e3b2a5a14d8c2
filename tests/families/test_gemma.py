"""Gemma's embedding scale, and a mix of weight formats in one of its layers."""

import pytest
import torch
from safetensors.torch import load_file

from enfilade.kernels.formats import Layout, Packed
from enfilade.runtime.inventory import contents
from tests.checkpoints import edit_weights
from tests.families.checks import assert_matches
from tests.families.tiny import build_model, save_model, unstack_experts, write_family
from tests.oracle import reference_model
from tests.quantized.helpers import configure, surveyed
from tests.quantized.writers import by_encoder


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return write_family(tmp_path_factory.mktemp("gemma"), "gemma4_moe")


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
