"""The text models of Qwen3-VL: Qwen3 and Qwen3-MoE with other defaults. For text, its multimodal RoPE is the usual."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from enfilade.runtime.config.model import Integer, QwenConfig, Size, TopK
from enfilade.runtime.models.qwen3 import Qwen3, Qwen3Config
from enfilade.runtime.models.qwen3_moe import Qwen3Moe, Qwen3MoeConfig

_UNSUPPORTED = QwenConfig.unsupported | {"use_sliding_window": "a sliding window in Qwen3-VL"}


class Qwen3VLConfig(Qwen3Config):
    unsupported: ClassVar = _UNSUPPORTED
    default_theta = 500000

    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 128000


class Qwen3VLMoeConfig(Qwen3MoeConfig):
    unsupported: ClassVar = _UNSUPPORTED
    default_theta = 500000

    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 128000
    intermediate_size: Size = 5632
    num_key_value_heads: Size | None = 16
    num_experts_per_tok: TopK = 4
    norm_topk_prob: Literal[True] = True


class Qwen3VL(Qwen3):
    config_class = Qwen3VLConfig
    body_name = "model.language_model."


class Qwen3VLMoe(Qwen3Moe):
    config_class = Qwen3VLMoeConfig
    body_name = "model.language_model."
