"""Qwen2 and Qwen2.5: Llama with a bias on the queries, keys and values, and on nothing else."""

from enfilade.runtime.config.model import QwenConfig
from enfilade.runtime.layers.attention import Attention
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.models.decoder import Decoder, DecoderLayer


class Qwen2(Decoder[QwenConfig]):
    config_class = QwenConfig

    def build_layer(self, build: Builder, prefix: str, index: int) -> DecoderLayer:
        config = self.config
        attention = Attention(config, build, f"{prefix}.self_attn", qkv_bias=True, window=config.window(index))
        mlp = GatedMLP(build, f"{prefix}.mlp", config.hidden_size, config.intermediate_size)
        return DecoderLayer(config, build, prefix, attention, mlp)
