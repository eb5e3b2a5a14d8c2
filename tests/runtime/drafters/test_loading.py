"""Published drafter configs build, and a drafter that would be misread is refused by name."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from enfilade import LLM, ConfigError
from enfilade.runtime.drafters.block.config import read_block_config
from tests.runtime.drafters.tiny import BODY, SELECTOR, drafter_shapes, save, save_random, tiny_config

PUBLISHED = Path(__file__).parents[4] / "shared" / "configs"
TABLES = 2 * 151936 * 2560  # DeepSpec's files also hold copies of the target's embedding and head.


@pytest.mark.parametrize(
    ("name", "target_layers", "drafts", "taps", "window", "size"),
    [
        ("qwen3-4b-dflash", 36, 15, (1, 9, 17, 25, 33), 0, (58, 537_427_200)),
        ("qwen3-4b-dflash-block7", 36, 7, (1, 9, 17, 25, 33), 0, (58, 537_427_200)),
        ("qwen3-4b-dspark", 36, 7, (1, 9, 17, 25, 33), 0, (64 - 2, 1_393_133_569 - TABLES)),
        ("qwen3-4b-dflash2-speculators", 36, 7, (0, 8, 16, 24, 32), 2048, None),
        ("qwen3.8-27b-dflash2", 64, 7, (5, 19, 33, 47, 61), 2048, (81, 1_924_404_480)),
    ],
)
def test_published_configs_build(tmp_path, name, target_layers, drafts, taps, window, size):
    if not (path := PUBLISHED / f"{name}.json").exists():
        pytest.skip(f"the published config.json is not at {path}")
    raw = json.loads(path.read_text())
    hidden, vocab_size = (raw.get("transformer_layer_config", raw)[key] for key in ("hidden_size", "vocab_size"))
    block = read_block_config(raw, target_layers, hidden, vocab_size)
    assert (block.max_drafts, block.taps, block.windows, block.causal) == (drafts, taps, (window,) * 5, (False,) * 5)
    # Of its target a drafter sees only the depth, the width and the vocabulary.
    target = BODY | {"num_hidden_layers": target_layers, "hidden_size": hidden, "vocab_size": vocab_size}
    shapes = drafter_shapes(save(tmp_path / "target", target), save(tmp_path / "drafter", raw))
    assert size is None or (len(shapes), sum(map(math.prod, shapes.values()))) == size


def speculators(**keys):
    config = {"speculators_model_type": "dspark", "transformer_layer_config": BODY, "block_size": 4}
    return config | {"mask_token_id": 1, "aux_hidden_state_layer_ids": [1]} | keys


EARLY = {"speculators_model_type": "dflash", "speculators_config": {"proposal_methods": [{"speculative_tokens": 4}]}}
UNTAPPED = {"target_layer_ids": None}


@pytest.mark.parametrize(
    ("config", "field", "value"),
    [
        (tiny_config("dspark", sample_from_anchor=False), "anchor_first", False),
        (tiny_config("dspark", dspark_bonus_anchor=True), "anchor_first", False),
        (tiny_config("dflash", {"sample_from_anchor": True}), "anchor_first", True),
        (speculators(**EARLY), "anchor_first", False),
        (tiny_config("dflash", UNTAPPED, target_layer_ids=[2, 3]), "taps", (2, 3)),
        (tiny_config("dflash", UNTAPPED, aux_hidden_state_layer_ids=[3, 4]), "taps", (2, 3)),
        (tiny_config("dflash", UNTAPPED, eagle_aux_hidden_state_layer_ids=[3, 4]), "taps", (2, 3)),
        (tiny_config("dflash", sliding_window_non_causal=True), "causal", (False, False)),
        (tiny_config("dflash", {"causal": True}), "causal", (True, True)),
    ],
    ids=range(9),
)
def test_a_key_counts_in_whichever_schema_it_stands(config, field, value):
    assert getattr(read_block_config(config, 5, 56, 301), field) == value


REFUSED = {
    "its hidden_size is 64": tiny_config("dflash", hidden_size=64),
    "its vocab_size is 300": tiny_config("dflash", vocab_size=300),
    "its num_target_layers is 36": tiny_config("dflash", num_target_layers=36),
    "target_layer_ids, for a target of 5 layers": tiny_config("dflash", {"target_layer_ids": [4]}),
    "mask_token_id": tiny_config("dflash", {"mask_token_id": 301}),
    "architecture": tiny_config("dflash", architectures=["Eagle3DraftModel"]),
    "model_type": tiny_config("dspark", model_type="deepseek_v4"),
    "use_swa": tiny_config("dflash", {"use_swa": True}),
    "attention_sink_bias": tiny_config("dflash", attention_sink_bias=True),
    "is_neox_style": tiny_config("dflash", is_neox_style=False),
    "draft_ffn_type": tiny_config("dflash", {"draft_ffn_type": "moe"}),
    "projector_type": tiny_config("dflash", {"projector_type": "domino"}),
    "new_idea": tiny_config("dflash", {"new_idea": 1}),
    "selector_rank is 24": tiny_config("dflash", SELECTOR),
    "conv_group_size": tiny_config("dflash2", {"conv_group_size": 16}),
    "markov_head_type": tiny_config("dspark", {"markov_head_type": "lstm"}),
    "use_sliding_window": tiny_config("dflash", use_sliding_window=False),
    "layer_types": tiny_config("dflash", layer_types=["full_attention"]),
    "drafter's config.json's hidden_act": tiny_config("dflash", hidden_act="gelu"),
    "name different layers": tiny_config("dflash", aux_hidden_state_layer_ids=[3, 0, 1]),
    "sliding_window is not the same": speculators(sample_from_anchor=True, sliding_window=8),
    "set sample_from_anchor": speculators(),
    "only with sample_from_anchor": speculators(
        sample_from_anchor=False, speculators_config={"proposal_methods": [{"speculative_tokens": 4}]}
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_config_that_would_be_misread_is_refused(tiny_qwen3, tmp_path, cause):
    with pytest.raises(ConfigError, match=cause):
        LLM(tiny_qwen3, speculative_config={"method": "dflash", "model": save(tmp_path, REFUSED[cause])})


DAMAGE = {
    "no tensor drafter.layers.1.mlp_conv.base_kernel": lambda t: t.pop("layers.1.mlp_conv.base_kernel"),
    r"drafter.fc.weight has the shape \[56, 56\]": lambda t: t.update({"fc.weight": torch.ones(56, 56)}),
    "drafter.aux_hidden_norms.0.weight that": lambda t: t.update({"aux_hidden_norms.0.weight": torch.ones(56)}),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_tensor_that_is_missing_misshapen_or_unknown_is_refused(tiny_qwen3, tmp_path, cause):
    config = tiny_config("dflash2")
    tensors = load_file(save_random(tmp_path / "good", config, tiny_qwen3) / "model.safetensors")
    DAMAGE[cause](tensors)
    with pytest.raises(ConfigError, match=cause):
        LLM(tiny_qwen3, speculative_config={"method": "dflash", "model": save(tmp_path / "bad", config, tensors)})


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"num_speculative_tokens": 6}, {}, "the drafter's block gives 5"),
        ({"confidence_threshold": 0.5}, {}, "no confidence head"),
        ({"model": None}, {}, "the drafter's name or folder"),
        ({"num_speculative_token": 3}, {}, "unknown speculative_config key"),
        ({}, {"load_format": "auto"}, "no .safetensors file"),
        ({}, {"trace_rounds": "/"}, "trace_rounds cannot write"),
        ({}, {"speculative_config": None, "force_single_token_verify": True}, "needs a speculative_config"),
    ],
)
def test_bad_settings_are_refused(tiny_qwen3, tmp_path, settings, options, cause):
    speculative = {"method": "dflash", "model": save(tmp_path, tiny_config("dflash"))} | settings
    with pytest.raises(ConfigError, match=cause):
        LLM(tiny_qwen3, **{"speculative_config": speculative, "load_format": "dummy"} | options)


def test_a_mask_embedding_beside_the_weights_is_refused(tiny_qwen3, tmp_path):
    (save(tmp_path, tiny_config("dflash")) / "mask_embedding.pt").touch()
    with pytest.raises(ConfigError, match=r"mask_embedding\.pt"):
        LLM(tiny_qwen3, speculative_config={"model": tmp_path})
