"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped activation."""

from typing import Annotated, Any, Literal

from pydantic import Field

from enfilade.kernels.layouts import Activation, Router, Scoring
from enfilade.runtime.config.model import (
    Epsilon,
    Flag,
    HeadSize,
    Integer,
    MoEConfig,
    Real,
    Size,
    TopK,
    Window,
    WindowedConfig,
)
from enfilade.runtime.layers.attention import Attention
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.moe import FusedMoE
from enfilade.runtime.models.decoder import Decoder, DecoderLayer

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


class GptOssConfig(WindowedConfig, MoEConfig):
    default_theta = 150000

    num_key_value_heads: Size | None = 8
    head_dim: HeadSize | None = 64
    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 131072
    rms_norm_eps: Epsilon = 1e-5
    attention_bias: Flag = True
    sliding_window: Annotated[Window, Field(ge=1)] = 128
    num_experts_per_tok: TopK = 4
    swiglu_alpha: Literal[1.702] = 1.702  # type: ignore[valid-type]
    swiglu_limit: Annotated[Real, Field(gt=0)] = 7

    @property
    def mlp_width(self) -> int:
        return self.num_experts_per_tok * self.intermediate_size

    def slides_by_default(self, layer: int) -> bool:
        return layer % 2 == 0


class GptOss(Decoder[GptOssConfig]):
    config_class = GptOssConfig
    overflows_float16 = True

    @classmethod
    def complete_config(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw | {"rope_parameters": raw.get("rope_parameters") or _DEFAULT_ROPE}

    def build_layer(self, build: Builder, prefix: str, index: int) -> DecoderLayer:
        config, bias, window = self.config, self.config.attention_bias, self.config.window(index)
        attention = Attention(
            config, build, f"{prefix}.self_attn", qkv_bias=bias, output_bias=bias, window=window, sinks=True
        )
        return DecoderLayer(config, build, prefix, attention, self._build_moe(build, f"{prefix}.mlp"))

    def _build_moe(self, build: Builder, prefix: str) -> FusedMoE:
        config = self.config
        router = Router(
            build.read_decoded(f"{prefix}.router", config.num_experts, config.hidden_size),
            config.num_experts_per_tok,
            Scoring.SOFTMAX,
            normalise=True,
            logit_bias=build.weights.read_float32(f"{prefix}.router.bias", (config.num_experts,)),
        )
        width, limit = config.intermediate_size, config.swiglu_limit
        return FusedMoE(build, prefix, router, width, bias=True, activation=Activation.SWIGLU_OAI, limit=limit)
