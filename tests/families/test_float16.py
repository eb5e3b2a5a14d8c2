"""Families whose updates pass float16's range still run in it."""

import pytest
import torch

from enfilade import LLM, GenerationError
from enfilade.runtime.models.gemma3 import Gemma3
from tests.families.checks import PROMPTS, SMALL, largest_error
from tests.families.tiny import build_model, save_model

# Every token takes all the experts, so that rounding cannot change their choice.
SETTINGS = {
    "gemma3": {},
    "gemma4_moe": {"top_k_experts": 7},
    "glm4_moe": {"num_experts_per_tok": 12, "topk_group": 4},
    "gpt_oss": {"num_experts_per_tok": 7, "swiglu_limit": 7.0},
    "minimax_m2": {"num_experts_per_tok": 7},
}


@torch.no_grad()
def with_huge_updates(name):
    """The model, once it is shown that attention and the MLP or experts each give values over 65,504."""
    model = build_model(name, **SETTINGS[name])
    for key, tensor in model.state_dict().items():
        if key.endswith(("o_proj.weight", "down_proj.weight", "down_proj")):
            tensor *= 6e4 / tensor.abs().max()
    largest = {}

    def note(module, inputs, output):
        largest[module] = (output[0] if isinstance(output, tuple) else output).abs().max()

    last = model.model.layers[-1]
    for sublayer in (last.self_attn, last.mlp, getattr(last, "experts", last.mlp)):
        sublayer.register_forward_hook(note)
    model(torch.tensor(PROMPTS[:1]))
    assert min(largest.values()) > 65504
    return model


@pytest.mark.parametrize(
    ("name", "tp"), [*((name, 1) for name in SETTINGS), pytest.param("gemma4_moe", 2, marks=pytest.mark.full)]
)
def test_updates_over_65504(tmp_path, name, tp):
    model = with_huge_updates(name)
    with LLM(save_model(model, tmp_path), dtype="float16", tp=tp, **SMALL) as llm:
        assert largest_error(llm, model) < 0.1


def test_without_float32_updates_it_is_an_error(tmp_path, monkeypatch):
    """The logit cap must not turn the overflow into plausible logits."""
    monkeypatch.setattr(Gemma3, "overflows_float16", False)
    model = with_huge_updates("gemma3")
    with (
        LLM(save_model(model, tmp_path), dtype="float16", **SMALL) as llm,
        pytest.raises(GenerationError, match="finite"),
    ):
        largest_error(llm, model)
