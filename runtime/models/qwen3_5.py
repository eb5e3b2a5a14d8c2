"""The text model of Qwen3.5 and Qwen3.8: Gated DeltaNet in most layers, and gated attention in the others.

Norms multiply by 1 + weight, except DeltaNet's own. For text, the multimodal RoPE is the usual one, on part of a head.
"""

import re
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from enfilade.runtime.config.engine import ModelInfo
from enfilade.runtime.config.model import DecoderConfig, HeadSize, Integer, Size
from enfilade.runtime.layers.attention import GatedAttention
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.deltanet import DeltaNetSizes, GatedDeltaNet
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.layers.moe import FusedMoE
from enfilade.runtime.layers.norm import RMSNorm
from enfilade.runtime.layers.rope import Rope
from enfilade.runtime.models.decoder import Decoder, DecoderLayer

_MTP_TENSOR = re.compile(r"(?:model\.|language_model\.)*(mtp\..*)")


class Qwen3_5Config(DecoderConfig):
    num_key_value_heads: Size | None = 4
    head_dim: HeadSize | None = 256
    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 32768
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None  # type: ignore[assignment]
    full_attention_interval: Size = 4
    """It counts only where there are no `layer_types`."""
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] | None = None
    linear_num_key_heads: Annotated[Size, Field(le=1024)] = 16
    linear_num_value_heads: Annotated[Size, Field(le=1024)] = 32
    linear_key_head_dim: Annotated[Size, Field(le=128)] = 128
    linear_value_head_dim: Annotated[Size, Field(le=128)] = 128
    linear_conv_kernel_dim: Annotated[Size, Field(le=16)] = 4

    @property
    def rope(self) -> Rope:
        return Rope.from_config(dict(self), partial_rotary_factor=0.25)

    @property
    def deltanet(self) -> DeltaNetSizes:
        return DeltaNetSizes(
            num_key_heads=self.linear_num_key_heads,
            num_value_heads=self.linear_num_value_heads,
            key_size=self.linear_key_head_dim,
            value_size=self.linear_value_head_dim,
            conv_size=self.linear_conv_kernel_dim,
        )

    def is_linear(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval != 0
        return self.layer_types[layer] == "linear_attention"

    @model_validator(mode="after")
    def _check_deltanet(self) -> Self:
        heads, key_heads = self.linear_num_value_heads, self.linear_num_key_heads
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"config.json's layer_types must name each of its {self.num_hidden_layers} layers")
        if heads % key_heads:
            raise ValueError(f"config.json's {heads} linear value heads do not divide among {key_heads} key heads")
        return self


class Qwen3_5(Decoder[Qwen3_5Config]):
    config_class: ClassVar[type[Qwen3_5Config]] = Qwen3_5Config
    body_name = "model.language_model."

    def build_layer(self, build: Builder, prefix: str, index: int) -> DecoderLayer:
        attention, mlp = self._build_attention(build, prefix, index), self.build_mlp(build, f"{prefix}.mlp")
        return DecoderLayer(self.config, build, prefix, attention, mlp, plus_one=True)

    def build_mlp(self, build: Builder, prefix: str) -> GatedMLP | FusedMoE:
        return GatedMLP(build, prefix, self.config.hidden_size, self.config.intermediate_size)

    def build_norm(self, build: Builder, prefix: str) -> RMSNorm:
        return RMSNorm(build, prefix, self.config.hidden_size, self.config.rms_norm_eps, plus_one=True)

    @classmethod
    def rename(cls, stored_name: str) -> str:
        return found[1] if (found := _MTP_TENSOR.fullmatch(stored_name)) else super().rename(stored_name)

    @classmethod
    def draft_method(cls, model: ModelInfo) -> str:
        return "mtp"

    def _build_attention(self, build: Builder, prefix: str, index: int) -> GatedAttention | GatedDeltaNet:
        config = self.config
        if not config.is_linear(index):
            return GatedAttention(config, build, f"{prefix}.self_attn", bias=config.attention_bias)
        on_this_stage = list(filter(config.is_linear, build.parallel.layers(config.num_hidden_layers)))
        place, count = on_this_stage.index(index), len(on_this_stage)
        return GatedDeltaNet(config, build, f"{prefix}.linear_attn", config.deltanet, place, count)
