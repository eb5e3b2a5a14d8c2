"""Each family against transformers in float32: in every way that it is saved, and across ranks."""

import pytest
import torch

from enfilade import ConfigError
from tests.checkpoints import edit_json, edit_weights
from tests.families.checks import assert_matches, by_default
from tests.families.tiny import (
    FAMILIES,
    FULL,
    ONLY_MULTIMODAL,
    SLIDING,
    build_model,
    save_model,
    unstack_experts,
    write_mxfp4,
)
from tests.oracle import reference_model
from tests.quantized.helpers import configure, surveyed

WITH_EXPERTS = [name for name, family in FAMILIES.items() if family.has_experts]
MULTIMODAL = [name for name, family in FAMILIES.items() if family.wrapper]


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in ONLY_MULTIMODAL])
def test_the_text_model(tmp_path, name):
    model = build_model(name)
    assert_matches(save_model(model, tmp_path), model)


@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_multimodal_model(tmp_path, name):
    model = build_model(name, multimodal=True)
    assert_matches(save_model(model, tmp_path), model)


@pytest.mark.parametrize("name", by_default(WITH_EXPERTS, ["minimax_m2", "qwen3_5_moe"]))
def test_stacked_experts(tmp_path, name):
    model = build_model(name, multimodal=name in MULTIMODAL)
    assert_matches(save_model(model, tmp_path, as_in_memory=True), model)


@pytest.mark.parametrize("name", by_default(["gemma4_moe", "qwen3_5_moe", "qwen3_vl_moe"], ["gemma4_moe"]))
def test_separate_experts_where_stacks_are_published(tmp_path, name):
    model = build_model(name, multimodal=True)
    edit_weights(save_model(model, tmp_path, as_in_memory=True), unstack_experts)
    assert_matches(tmp_path, model)


@pytest.mark.full
@pytest.mark.parametrize("name", FAMILIES)
def test_two_stages_of_two_shards(tmp_path, name):
    """Experts are in two groups."""
    model = build_model(name, multimodal=name in MULTIMODAL)
    assert_matches(save_model(model, tmp_path), model, pp=2, tp=2, ep=2 if name in WITH_EXPERTS else 1)


@pytest.mark.full
@pytest.mark.parametrize("name", ["gemma4_moe", "gpt_oss", "qwen3_5_moe"])
def test_shards_that_split_each_expert(tmp_path, name):
    model = build_model(name)
    assert_matches(save_model(model, tmp_path), model, tp=2)


@pytest.mark.full
def test_a_norm_across_heads_counts_a_copied_kv_head_once(tmp_path):
    """Two shards copy the first KV head, and split its three query heads unevenly. The third has the other."""
    model = build_model("minimax_m2", num_key_value_heads=2)
    assert_matches(save_model(model, tmp_path), model, tp=3)


@pytest.mark.parametrize("layout", [{}, pytest.param({"pp": 2, "tp": 2}, marks=pytest.mark.full)], ids=str)
def test_gpt_oss_in_mxfp4(tmp_path, layout):
    model = build_model("gpt_oss", hidden_size=64, intermediate_size=96)
    assert_matches(write_mxfp4(model, tmp_path), model, **layout)


def test_mistral_3_with_a_null_window_has_none(tmp_path):
    """Left out, it would be 4,096."""
    save_model(build_model("mistral", multimodal=True, sliding_window=None), tmp_path)
    assert [spec.window for spec in surveyed(configure(tmp_path)).paged_state.values()] == [0] * 5


OLDER_SPELLINGS = {
    "gemma3": (
        ["rope_parameters", "layer_types", "tie_word_embeddings"],
        {"rope_theta": 700.0, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}
        | {"sliding_window_pattern": 2},
    ),
    "gemma4": (
        ["per_layer_config"],
        {"global_head_dim": 32, "num_global_key_value_heads": 1}
        | {"layer_types": [SLIDING, FULL, SLIDING, SLIDING, SLIDING]},  # The last layer is full all the same.
    ),
    "minimax_m2": (["rope_parameters", "partial_rotary_factor"], {"rope_theta": 700, "rotary_dim": 4}),
    "ministral": ([], {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}),
}


@pytest.mark.parametrize("name", OLDER_SPELLINGS)
def test_a_config_as_it_was_first_published(tmp_path, name):
    dropped, added = OLDER_SPELLINGS[name]
    edit_json(save_model(build_model(name), tmp_path) / "config.json", dropped, **added)
    assert_matches(tmp_path, reference_model(tmp_path))


@pytest.mark.parametrize(
    ("name", "settings", "ignored", "refused"),
    [
        ("glm4_moe", {}, "model.layers.5.eh_proj.weight", "model.layers.6.eh_proj.weight"),
        ("minimax_m2", {"num_mtp_modules": 3}, "model.layers.7.enorm.weight", "model.layers.8.enorm.weight"),
        ("qwen3_5_moe", {}, "mtp.layers.0.mlp.gate.weight", "model.layers.5.mlp.gate.weight"),
        ("gemma4", {}, "model.audio_tower.layers.0.norm.weight", "model.layers.1.self_attn.v_proj.weight"),
    ],
)
def test_only_mtp_layers_and_towers_may_go_unread(tmp_path, name, settings, ignored, refused):
    save_model(build_model(name, **settings), tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.update({ignored: torch.ones(3)}))
    configure(tmp_path)
    edit_weights(tmp_path, lambda tensors: tensors.update({refused: torch.ones(3)}))
    with pytest.raises(ConfigError, match=refused.removeprefix("model.")):
        configure(tmp_path)
