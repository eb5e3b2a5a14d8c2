"""The text model of Gemma 4: dense, or with experts beside each MLP. Its full layers have larger and fewer KV heads."""

from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator
from torch import Tensor

from enfilade.kernels.layouts import Activation, HeadOptions, NormedUpdate, Router, Scoring
from enfilade.runtime.config.model import Depth, Flag, HeadSize, NumExperts, Size, TopK, VocabSize, Window
from enfilade.runtime.layers.attention import Attention
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.moe import FusedMoE
from enfilade.runtime.layers.norm import read_gain
from enfilade.runtime.layers.partial_sum import summed
from enfilade.runtime.models.gemma import Gemma, GemmaConfig, GemmaLayer

_DEFAULT_ROPE = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


class LayerHeads(BaseModel):
    """An entry of `per_layer_config`, which is how newer transformers saves the full layers' heads."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    head_dim: HeadSize | None = None
    num_key_value_heads: Size | None = None


class Gemma4Config(GemmaConfig):
    unsupported: ClassVar = {
        "attn_logit_softcapping": GemmaConfig.unsupported["attn_logit_softcapping"],
        "hidden_size_per_layer_input": "an embedding for each layer, as in E2B and E4B",
        "num_kv_shared_layers": "a KV cache that layers share, as in E2B and E4B",
    }
    plus_one = False

    vocab_size: VocabSize = 262144
    num_hidden_layers: Depth = 30
    sliding_window: Annotated[Window, Field(ge=1)] = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    global_head_dim: HeadSize = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: dict[int, LayerHeads] | None = None
    attention_k_eq_v: Flag = False
    """Whether the full layers take their values from the key projection."""
    enable_moe_block: Flag = False
    num_experts: NumExperts | None = None
    top_k_experts: TopK | None = None
    moe_intermediate_size: Size | None = None

    @property
    def has_experts(self) -> bool:
        return self.enable_moe_block

    @property
    def mlp_width(self) -> int:
        return self.intermediate_size + (self.top_k_experts or 0) * (self.moe_intermediate_size or 0)

    def slides(self, layer: int) -> bool:
        """As in transformers, the last layer has full attention whatever `layer_types` says."""
        return super().slides(layer) and layer < self.num_hidden_layers - 1

    def heads_of(self, layer: int) -> tuple[int, int]:
        """The layer's number of KV heads, and their size."""
        if self.per_layer_config is not None:
            own = self.per_layer_config.get(layer, LayerHeads())
            return own.num_key_value_heads or self.num_kv_heads, own.head_dim or self.head_size
        if self.slides(layer):
            return self.num_kv_heads, self.head_size
        global_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return global_heads or self.num_kv_heads, self.global_head_dim

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        for layer in range(self.num_hidden_layers):
            self.check_heads(*self.heads_of(layer))
        if self.enable_moe_block:
            if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
                needed = "num_experts, top_k_experts and moe_intermediate_size"
                raise ValueError(f"config.json's enable_moe_block needs {needed}")
            if self.top_k_experts > self.num_experts:
                raise ValueError(f"config.json's top_k_experts is more than its {self.num_experts} experts")
        return self


class Gemma4MoELayer(GemmaLayer):
    """The MLP, the experts and their router each read a norm of their own. So each branch's output has one too."""

    def __init__(self, config: Gemma4Config, build: Builder, prefix: str, attention: Attention, scale: Tensor) -> None:
        super().__init__(config, build, prefix, attention, scale)
        hidden_size, num_experts, width = config.hidden_size, config.num_experts, config.moe_intermediate_size
        assert num_experts and width and config.top_k_experts
        experts_gain = read_gain(build, f"{prefix}.pre_feedforward_layernorm_2", hidden_size)
        router_gain = build.weights.read_float32(f"{prefix}.router.scale", (hidden_size,)) * hidden_size**-0.5
        self.mlp_norm.gains = torch.stack([*self.mlp_norm.gains, experts_gain, router_gain])
        self.branch_gains = torch.stack(
            [read_gain(build, f"{prefix}.post_feedforward_layernorm_{branch}", hidden_size) for branch in (1, 2)]
        )
        router = Router(
            build.read_decoded(f"{prefix}.router.proj", num_experts, hidden_size),
            config.top_k_experts,
            Scoring.SOFTMAX,
            normalise=True,
            expert_scales=build.weights.read_float32(f"{prefix}.router.per_expert_scale", (num_experts,)),
        )
        self.moe = FusedMoE(build, prefix, router, width, activation=Activation.GELU)

    def feed_forward(self, *inputs: Tensor) -> NormedUpdate:
        for_mlp, for_experts, for_router = inputs
        dense, routed = summed(self.mlp(for_mlp)), summed(self.moe(for_experts, router_input=for_router))
        return NormedUpdate((dense, routed), self.mlp_gain, self.branch_gains, self.scale)


class Gemma4(Gemma[Gemma4Config]):
    config_class = Gemma4Config
    defaults: ClassVar[dict[str, Any]] = {"hidden_size_per_layer_input": 256}

    @classmethod
    def complete_config(cls, raw: dict[str, Any]) -> dict[str, Any]:
        rope = {"rope_parameters": raw.get("rope_parameters") or _DEFAULT_ROPE}
        return super().complete_config(cls.defaults | raw | rope)

    def build_layer(self, build: Builder, prefix: str, index: int) -> GemmaLayer:
        config = self.config
        num_kv_heads, head_size = config.heads_of(index)
        keys_are_values = config.attention_k_eq_v and not config.slides(index)
        attention = Attention(
            config,
            build,
            f"{prefix}.self_attn",
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
            window=config.window(index),
            scale=1.0,
            head_size=head_size,
            num_kv_heads=num_kv_heads,
            rope=config.rope_of(index),
            options=HeadOptions(keys_are_values=keys_are_values, norm_values=True),
        )
        scale = build.weights.read_float32(f"{prefix}.layer_scalar", (1,))
        layer_class = Gemma4MoELayer if config.enable_moe_block else GemmaLayer
        return layer_class(config, build, prefix, attention, scale)


class Gemma4Unified(Gemma4):
    """The 12B model. Its text model is the dense one, with other defaults."""

    defaults: ClassVar = {"sliding_window": 1024, "max_position_embeddings": 262144}
