"""Qwen3-MoE: Qwen3 with a mixture of experts in place of the MLP."""

from typing import ClassVar

from enfilade.kernels.layouts import Router, Scoring
from enfilade.runtime.config.model import Flag, Integer, MoEConfig, QwenConfig, Size
from enfilade.runtime.layers.attention import Attention
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.layers.moe import FusedMoE
from enfilade.runtime.models.decoder import Decoder, DecoderLayer


class Qwen3MoeConfig(QwenConfig, MoEConfig):
    intermediate_size: Size = 6144
    num_key_value_heads: Size | None = 4
    moe_intermediate_size: Size
    norm_topk_prob: Flag = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: list[Integer] | None = None

    def slides(self, layer: int) -> bool:
        return True

    def is_sparse(self, layer: int) -> bool:
        return (layer + 1) % self.decoder_sparse_step == 0 and layer not in (self.mlp_only_layers or ())


class Qwen3Moe(Decoder[Qwen3MoeConfig]):
    config_class: ClassVar[type[Qwen3MoeConfig]] = Qwen3MoeConfig

    def build_layer(self, build: Builder, prefix: str, index: int) -> DecoderLayer:
        config, bias = self.config, self.config.attention_bias
        attention = Attention(
            config,
            build,
            f"{prefix}.self_attn",
            qkv_bias=bias,
            output_bias=bias,
            qk_norm=True,
            window=config.window(index),
        )
        return DecoderLayer(config, build, prefix, attention, self._build_mlp(build, f"{prefix}.mlp", index))

    def _build_mlp(self, build: Builder, prefix: str, index: int) -> FusedMoE | GatedMLP:
        config = self.config
        if not config.is_sparse(index):
            return GatedMLP(build, prefix, config.hidden_size, config.intermediate_size)
        gate = build.read_decoded(f"{prefix}.gate", config.num_experts, config.hidden_size)
        router = Router(gate, config.num_experts_per_tok, scoring=Scoring.SOFTMAX, normalise=config.norm_topk_prob)
        return FusedMoE(build, prefix, router, config.moe_intermediate_size)
