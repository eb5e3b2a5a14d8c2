"""Qwen3: Llama with a norm on each query and key head."""

from enfilade.runtime.config.model import HeadSize, QwenConfig
from enfilade.runtime.layers.attention import Attention
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.models.decoder import Decoder, DecoderLayer


class Qwen3Config(QwenConfig):
    head_dim: HeadSize | None = 128


class Qwen3(Decoder[Qwen3Config]):
    config_class = Qwen3Config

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
        mlp = GatedMLP(build, f"{prefix}.mlp", config.hidden_size, config.intermediate_size)
        return DecoderLayer(config, build, prefix, attention, mlp)
