"""GLM-4.5 to 4.7: RoPE on half of each head, a few dense layers, and then experts with a sigmoid router."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from enfilade.kernels.layouts import Router, Scoring
from enfilade.runtime.config.model import Count, Epsilon, Flag, Integer, MoEConfig, Real, Size
from enfilade.runtime.layers.attention import Attention
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.layers.moe import FusedMoE, SharedExpert
from enfilade.runtime.layers.rope import Rope
from enfilade.runtime.models.decoder import Decoder, DecoderLayer


class Glm4MoeConfig(MoEConfig):
    unsupported: ClassVar = MoEConfig.unsupported | {"kv_lora_rank": "latent attention"}

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 131072
    rms_norm_eps: Epsilon = 1e-5
    use_qk_norm: Flag = False
    first_k_dense_replace: Count = 1
    moe_intermediate_size: Size = 1408
    n_shared_experts: Count = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    norm_topk_prob: Flag = True
    routed_scaling_factor: Annotated[Real, Field(gt=0)] = 1
    n_group: Size = 1
    topk_group: Size = 1
    num_nextn_predict_layers: Annotated[Count, Field(le=64)] = Field(
        1, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )

    @property
    def rope(self) -> Rope:
        return Rope.from_config(dict(self), partial_rotary_factor=0.5)

    @property
    def mlp_width(self) -> int:
        in_experts = (self.num_experts_per_tok + self.n_shared_experts) * self.moe_intermediate_size
        return max(self.intermediate_size, in_experts)

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        group_size, remainder = divmod(self.num_experts, self.n_group)
        if remainder or (self.n_group > 1 and group_size < 2):
            raise ValueError(f"config.json's n_group must cut its {self.num_experts} experts into groups of 2 or more")
        if self.topk_group > self.n_group or self.topk_group * group_size < self.num_experts_per_tok:
            raise ValueError("config.json's topk_group must be at most n_group, and hold num_experts_per_tok experts")
        return self


class Glm4Moe(Decoder[Glm4MoeConfig]):
    config_class = Glm4MoeConfig
    overflows_float16 = True

    def build_layer(self, build: Builder, prefix: str, index: int) -> DecoderLayer:
        config = self.config
        attention = Attention(
            config, build, f"{prefix}.self_attn", qkv_bias=config.attention_bias, qk_norm=config.use_qk_norm
        )
        return DecoderLayer(config, build, prefix, attention, self._build_mlp(build, f"{prefix}.mlp", index))

    def num_mtp_layers(self) -> int:
        return self.config.num_nextn_predict_layers

    def _build_mlp(self, build: Builder, prefix: str, index: int) -> FusedMoE | GatedMLP:
        config, width = self.config, self.config.moe_intermediate_size
        if index < config.first_k_dense_replace:
            return GatedMLP(build, prefix, config.hidden_size, config.intermediate_size)
        router = Router(
            build.read_decoded(f"{prefix}.gate", config.num_experts, config.hidden_size),
            config.num_experts_per_tok,
            Scoring.SIGMOID,
            normalise=config.norm_topk_prob,
            scale=config.routed_scaling_factor,
            bias=build.weights.read_float32(f"{prefix}.gate.e_score_correction_bias", (config.num_experts,)),
            groups=config.n_group,
            top_groups=config.topk_group,
        )
        shared = None
        if config.n_shared_experts:
            shared = SharedExpert(
                build, f"{prefix}.shared_experts", config.hidden_size, config.n_shared_experts * width
            )
        return FusedMoE(build, prefix, router, width, shared=shared)
