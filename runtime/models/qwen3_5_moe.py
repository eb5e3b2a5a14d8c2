"""Qwen3.5 and Qwen3.6 with experts: the dense model, with routed experts and a gated shared one in place of the MLP."""

from typing import Literal

import torch

from enfilade.kernels.layouts import Router, Scoring
from enfilade.runtime.config.model import MoEConfig, Size
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.moe import FusedMoE, SharedExpert
from enfilade.runtime.models.qwen3_5 import Qwen3_5, Qwen3_5Config


class Qwen3_5MoeConfig(Qwen3_5Config, MoEConfig):
    intermediate_size: Size = 1
    """No layer is dense."""
    num_key_value_heads: Size | None = 2
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    norm_topk_prob: Literal[True] = True

    @property
    def mlp_width(self) -> int:
        return self.num_experts_per_tok * self.moe_intermediate_size + self.shared_expert_intermediate_size


class Qwen3_5Moe(Qwen3_5):
    config_class = Qwen3_5MoeConfig
    config: Qwen3_5MoeConfig

    def build_mlp(self, build: Builder, prefix: str) -> FusedMoE:
        config, hidden_size = self.config, self.config.hidden_size
        gate = build.read_decoded(f"{prefix}.gate", config.num_experts, hidden_size)
        shared_gate = build.read_decoded(f"{prefix}.shared_expert_gate", 1, hidden_size)
        weight = torch.cat([gate, shared_gate])
        router = Router(weight, config.num_experts_per_tok, Scoring.SOFTMAX, normalise=True, gates_shared=True)
        shared = SharedExpert(build, f"{prefix}.shared_expert", hidden_size, config.shared_expert_intermediate_size)
        return FusedMoE(build, prefix, router, config.moe_intermediate_size, shared=shared)
