"""Llama."""

from enfilade.runtime.config.model import DecoderConfig
from enfilade.runtime.layers.attention import Attention
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.models.decoder import Decoder, DecoderLayer


class Llama(Decoder[DecoderConfig]):
    config_class = DecoderConfig

    def build_layer(self, build: Builder, prefix: str, index: int) -> DecoderLayer:
        config, bias = self.config, self.config.attention_bias
        attention = Attention(config, build, f"{prefix}.self_attn", qkv_bias=bias, output_bias=bias)
        mlp = GatedMLP(build, f"{prefix}.mlp", config.hidden_size, config.intermediate_size, bias=config.mlp_bias)
        return DecoderLayer(config, build, prefix, attention, mlp)
