"""MiniMax-M2 and its updates: norms that span all the heads, and experts with a sigmoid router in every layer."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from enfilade.kernels.layouts import Router, Scoring
from enfilade.runtime.config.model import Count, HeadSize, Integer, MoEConfig, Size
from enfilade.runtime.layers.attention import CrossHeadNormAttention
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.moe import FusedMoE
from enfilade.runtime.layers.rope import Rope
from enfilade.runtime.models.decoder import Decoder, DecoderLayer


class MiniMaxM2Config(MoEConfig):
    unsupported: ClassVar = MoEConfig.unsupported | {
        "shared_intermediate_size": "a shared expert",
        "sliding_window": "a sliding window",
    }

    num_key_value_heads: Size | None = 8
    head_dim: HeadSize | None = 128
    rotary_dim: HeadSize | None = None
    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 196608
    attn_type_list: list[Literal[1]] | None = None
    """0 would be lightning attention."""
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_routing_bias: Literal[True] = True
    num_mtp_modules: Annotated[Count, Field(le=64)] = 0

    @property
    def rope(self) -> Rope:
        share = (self.rotary_dim or self.head_size) / self.head_size
        return Rope.from_config(dict(self), theta=5e6, partial_rotary_factor=share)

    @property
    def mlp_width(self) -> int:
        return self.num_experts_per_tok * self.intermediate_size


class MiniMaxM2(Decoder[MiniMaxM2Config]):
    config_class = MiniMaxM2Config
    overflows_float16 = True

    @classmethod
    def rename(cls, stored_name: str) -> str:
        """In memory, transformers calls the experts' block `mlp`, and some trainers save that."""
        return super().rename(stored_name).replace(".mlp.", ".block_sparse_moe.")

    def build_layer(self, build: Builder, prefix: str, index: int) -> DecoderLayer:
        config, block = self.config, f"{prefix}.block_sparse_moe"
        attention = CrossHeadNormAttention(config, build, f"{prefix}.self_attn")
        router = Router(
            build.read_decoded(f"{block}.gate", config.num_experts, config.hidden_size),
            config.num_experts_per_tok,
            Scoring.SIGMOID,
            normalise=True,
            bias=build.weights.read_float32(f"{block}.e_score_correction_bias", (config.num_experts,)),
        )
        moe = FusedMoE(build, block, router, config.intermediate_size, names=("w1", "w3", "w2"))
        return DecoderLayer(config, build, prefix, attention, moe)

    def num_mtp_layers(self) -> int:
        return self.config.num_mtp_modules
