"""Qwen3-MoE: Qwen3 with a mixture of experts in place of the MLP."""

from collections.abc import Mapping
from typing import Any

from enfilade.kernels.layouts import Router
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import ModelInfo
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.linear import Weights
from enfilade.runtime.layers.moe import ExpertLayer, ExpertNames
from enfilade.runtime.loader.formats import PackedWeights
from enfilade.runtime.models.llama import Qwen3

_check = Checks(ConfigError)


class Qwen3Moe(Qwen3):
    has_experts = True
    default_head_size = None
    config_defaults: Mapping[str, Any] = {
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    }

    @classmethod
    def slides(cls, raw: Mapping[str, Any]) -> bool:
        return bool(raw.get("use_sliding_window") and raw["sliding_window"])

    def experts(self, layer: int, model: ModelInfo, mesh: Mesh, weights: Weights) -> ExpertLayer | None:
        raw, name = model.raw, f"model.layers.{layer}.mlp"
        period = _check.integer("config.json's decoder_sparse_step", raw.get("decoder_sparse_step", 1), 1)
        if (layer + 1) % period or layer in _check.ids(
            "config.json's mlp_only_layers", raw.get("mlp_only_layers") or []
        ):
            return None
        count = _check.integer(
            "config.json's num_experts", raw.get("num_experts", raw.get("num_local_experts")), 1, 1024
        )
        top_k = _check.integer("config.json's num_experts_per_tok", raw.get("num_experts_per_tok"), 1, min(count, 16))
        width = _check.integer("config.json's moe_intermediate_size", raw.get("moe_intermediate_size"), 1, 2**20)
        gate = weights.read(f"{name}.gate.weight", (count, self.geometry.hidden))
        router = Router(gate, top_k, softmax=True, normalise=bool(raw.get("norm_topk_prob")))
        names = ExpertNames(f"{name}.experts", "gate_proj", "up_proj", "down_proj")
        return ExpertLayer(PackedWeights(weights), mesh, names, router, width)
