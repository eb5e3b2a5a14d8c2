"""Mistral, Ministral and the text model of Mistral 3: Llama with an optional sliding window.

Ministral 3 also scales its queries up as the position grows.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from enfilade.kernels.layouts import HeadOptions
from enfilade.runtime.config.model import Integer, Size, Window, WindowedConfig
from enfilade.runtime.layers.attention import Attention
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.models.decoder import Decoder, DecoderLayer

_MINISTRAL3_DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class MistralConfig(WindowedConfig):
    unsupported: ClassVar = WindowedConfig.unsupported | {
        "kv_lora_rank": "latent attention, as in mistral4",
        "llama_4_scaling": "a query scale outside rope_parameters",
    }

    model_type: Literal["mistral", "ministral", "ministral3", "mistral3"] = "mistral"
    """Of the text model, unless `text_config` leaves it out."""
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 131072
    sliding_window: Window | None = 4096


class Mistral(Decoder[MistralConfig]):
    config_class = MistralConfig

    @classmethod
    def complete_config(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Ministral 3 has other defaults."""
        if raw.get("model_type") != "ministral3":
            return raw
        has_rope = raw.get("rope_parameters") or raw.get("rope_scaling")
        return _MINISTRAL3_DEFAULTS | raw | ({} if has_rope else {"rope_parameters": _MINISTRAL3_ROPE})

    def build_layer(self, build: Builder, prefix: str, index: int) -> DecoderLayer:
        config = self.config
        scales_queries = config.model_type == "ministral3"
        options = HeadOptions(query_scales=build.query_scales(config.rope) if scales_queries else None)
        attention = Attention(config, build, f"{prefix}.self_attn", window=config.window(index), options=options)
        mlp = GatedMLP(build, f"{prefix}.mlp", config.hidden_size, config.intermediate_size)
        return DecoderLayer(config, build, prefix, attention, mlp)


class Mistral3(Mistral):
    """The multimodal wrapper. Its head is tied unless the config says otherwise, or the checkpoint holds one."""

    body_name = "model.language_model."

    @classmethod
    def complete_config(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return super().complete_config({"tie_word_embeddings": True} | raw)
