"""The text model of Gemma 3."""

from typing import Annotated, ClassVar

from pydantic import Field

from enfilade.runtime.config.model import Depth, Real, VocabSize, Window
from enfilade.runtime.layers.attention import Attention
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.models.gemma import Gemma, GemmaConfig, GemmaLayer


class Gemma3Config(GemmaConfig):
    unsupported: ClassVar = GemmaConfig.unsupported | {"use_bidirectional_attention": "bidirectional attention"}
    plus_one = True

    vocab_size: VocabSize = 262208
    num_hidden_layers: Depth = 26
    sliding_window: Annotated[Window, Field(ge=1)] = 4096
    query_pre_attn_scalar: Annotated[Real, Field(gt=0)] = 256


class Gemma3(Gemma[Gemma3Config]):
    config_class = Gemma3Config

    def build_layer(self, build: Builder, prefix: str, index: int) -> GemmaLayer:
        config = self.config
        attention = Attention(
            config,
            build,
            f"{prefix}.self_attn",
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=True,
            plus_one=True,
            window=config.window(index),
            scale=config.query_pre_attn_scalar**-0.5,
            rope=config.rope_of(index),
        )
        return GemmaLayer(config, build, prefix, attention)
