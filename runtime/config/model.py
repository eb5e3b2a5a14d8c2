"""Typed forms of config.json. Each field is declared once, with transformers' name and default, and with its limits."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.rope import Rope
from enfilade.runtime.validation import validated

Integer = Annotated[int, Field(strict=True)]
Size = Annotated[Integer, Field(ge=1, le=2**20)]
Real = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Flag = Annotated[bool, BeforeValidator(bool)]
"""Null is false."""
HeadSize = Annotated[Integer, Field(ge=2, le=256)]
"""The attention kernels hold no larger head."""


class ModelConfig(BaseModel):
    """What the decoder needs to know of any family. Keys that no class declares are kept, for `rope`."""

    model_config = ConfigDict(frozen=True, extra="allow", protected_namespaces=())

    vocab_size: Annotated[Integer, Field(ge=1, lt=2**31)]
    hidden_size: Size
    num_hidden_layers: Annotated[Size, Field(le=1024)]
    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 2048
    rms_norm_eps: Annotated[Real, Field(ge=0)] = 1e-6
    tie_word_embeddings: Flag = False

    @classmethod
    def read(cls, raw: Mapping[str, Any]) -> Self:
        """Raises a `ConfigError` that names the first wrong field."""
        return validated(cls, dict(raw), ConfigError, "config.json's ")

    @property
    def rope(self) -> Rope:
        return Rope.from_config(dict(self))

    @abstractmethod
    def activation_bytes(self, tp: int, dtype: torch.dtype) -> int:
        """About the most that a prefill holds for each token on one rank. Only `launch plan` uses this estimate."""


class DecoderConfig(ModelConfig):
    """Llama's config, which most families extend: grouped-query attention and a gated MLP."""

    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: HeadSize | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: Flag = False
    mlp_bias: Flag = False
    layer_types: list[str] | None = None

    @property
    def num_kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        """A `head_dim` of null means the family's default, and with none the heads divide the hidden size."""
        default = type(self).model_fields["head_dim"].default
        return self.head_dim or default or self.hidden_size // self.num_attention_heads

    @property
    def has_sliding_window(self) -> bool:
        return "sliding_attention" in (self.layer_types or ())

    def activation_bytes(self, tp: int, dtype: torch.dtype) -> int:
        residual = 4 * self.hidden_size
        return residual + 3 * (self.hidden_size + self.intermediate_size // tp) * dtype.itemsize

    @model_validator(mode="after")
    def _check_support(self) -> Self:
        heads, kv_heads = self.num_attention_heads, self.num_kv_heads
        if heads % kv_heads:
            raise ValueError(f"config.json's {heads} attention heads do not divide among {kv_heads} KV heads")
        if self.head_size % 2 or not 0 < self.head_size <= 256:
            raise ValueError(f"config.json's head_dim must be even and at most 256, not {self.head_size}")
        if self.has_sliding_window:
            raise ValueError("config.json asks for sliding-window attention, which is not supported")
        return self


class QwenConfig(DecoderConfig):
    """Qwen2's and Qwen3's configs always name a window, and say separately whether any layer uses it."""

    num_key_value_heads: Size | None = 32
    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 32768
    use_sliding_window: Flag = False
    sliding_window: float | None = 4096
    max_window_layers: int | None = 28
    """The number of layers, from the first, that have full attention."""

    @property
    def has_sliding_window(self) -> bool:
        if self.layer_types is not None:
            return super().has_sliding_window
        has_later_layers = (self.max_window_layers or 0) < self.num_hidden_layers
        return bool(self.use_sliding_window and self.sliding_window and has_later_layers)
