"""Typed forms of config.json. Each field is declared once, with transformers' name and default, and with its limits."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.rope import Rope
from enfilade.runtime.validation import validated

Integer = Annotated[int, Field(strict=True)]
Size = Annotated[Integer, Field(ge=1, le=2**20)]
Count = Annotated[Integer, Field(ge=0, le=2**20)]
VocabSize = Annotated[Integer, Field(ge=1, lt=2**31)]
Depth = Annotated[Size, Field(le=1024)]
Real = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Epsilon = Annotated[Real, Field(ge=0)]
Flag = Annotated[bool, BeforeValidator(bool)]
"""Null is false."""
HeadSize = Annotated[Integer, Field(ge=2, le=512)]
"""The attention kernels hold no larger head."""
Window = Annotated[int, Field(ge=0, le=2**30)]
"""Zero is none."""
LayerType = Literal["full_attention", "sliding_attention"]
NumExperts = Annotated[Size, Field(le=1024)]
TopK = Annotated[Size, Field(le=16)]


class ModelConfig(BaseModel):
    """What the decoder needs to know of any family. Keys that no class declares are kept, for `rope`."""

    model_config = ConfigDict(frozen=True, extra="allow", protected_namespaces=())
    unsupported: ClassVar[dict[str, str]] = {}
    """Keys that would change the maths, each with what it asks for. A config that sets one is refused."""
    default_theta: ClassVar[float] = 10000
    """RoPE's base, where the config names none."""

    vocab_size: VocabSize
    hidden_size: Size
    num_hidden_layers: Depth
    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 2048
    rms_norm_eps: Epsilon = 1e-6
    tie_word_embeddings: Flag = False

    @classmethod
    def read(cls, raw: Mapping[str, Any]) -> Self:
        """Raises a `ConfigError` that names the first wrong field."""
        return validated(cls, dict(raw), ConfigError, "config.json's ")

    @property
    def rope(self) -> Rope:
        return Rope.from_config(dict(self), theta=self.default_theta)

    @property
    def max_positions(self) -> int:
        return self.rope.max_positions

    @property
    def has_experts(self) -> bool:
        return False

    @abstractmethod
    def activation_bytes(self, tp: int, dtype: torch.dtype) -> int:
        """About the most that a prefill holds for each token on one rank. Only `launch plan` uses this estimate."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """This comes first, since such a config may also lack the family's usual fields."""
        for key, feature in cls.unsupported.items():
            if raw.get(key):
                raise ValueError(f"config.json's {key} asks for {feature}, which is not supported")
        return raw


class DecoderConfig(ModelConfig):
    """Llama's config, which most families extend: grouped-query attention and a gated MLP."""

    unsupported: ClassVar = {"per_layer_config": "layers with settings of their own"}
    largest_head: ClassVar[int] = 512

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
    def mlp_width(self) -> int:
        """How many hidden values a token has in a layer's MLP, or in all its experts."""
        return self.intermediate_size

    def activation_bytes(self, tp: int, dtype: torch.dtype) -> int:
        residual = 4 * self.hidden_size
        return residual + 3 * (self.hidden_size + self.mlp_width // tp) * dtype.itemsize

    def window(self, layer: int) -> int:
        """How many tokens the layer's attention sees. Zero is all of them."""
        return 0

    def check_heads(self, kv_heads: int, head_size: int) -> None:
        heads = self.num_attention_heads
        if heads % kv_heads:
            raise ValueError(f"config.json's {heads} attention heads do not divide among {kv_heads} KV heads")
        if head_size % 2 or not 0 < head_size <= self.largest_head:
            raise ValueError(f"config.json's head_dim must be even and at most {self.largest_head}, not {head_size}")

    def check_masks(self) -> None:
        if getattr(self, "is_causal", None) is False:
            raise ValueError("config.json's is_causal asks for bidirectional attention, which is not supported")
        if "sliding_attention" not in (self.layer_types or ()):
            return
        if len(self.layer_types or ()) < self.num_hidden_layers:
            raise ValueError(f"config.json's layer_types must name each of its {self.num_hidden_layers} layers")
        if not self.has_window:
            raise ValueError("config.json's layer_types asks for sliding-window attention, but the model has no window")

    @property
    def has_window(self) -> bool:
        return False

    @model_validator(mode="after")
    def _check_attention(self) -> Self:
        self.check_heads(self.num_kv_heads, self.head_size)
        self.check_masks()
        return self


class WindowedConfig(DecoderConfig):
    """For a family whose layers may have a sliding window."""

    sliding_window: Window | None = None
    layer_types: list[LayerType] | None = None  # type: ignore[assignment]

    @property
    def has_window(self) -> bool:
        return bool(self.sliding_window)

    def window(self, layer: int) -> int:
        return (self.sliding_window or 0) if self.slides(layer) else 0

    def slides(self, layer: int) -> bool:
        if self.layer_types is None:
            return self.slides_by_default(layer)
        return "sliding_attention" in self.layer_types and self.layer_types[layer] == "sliding_attention"

    def slides_by_default(self, layer: int) -> bool:
        """For a config with no `layer_types`."""
        return True


class QwenConfig(WindowedConfig):
    """Qwen2's and Qwen3's configs always name a window, and say separately whether any layer uses it."""

    num_key_value_heads: Size | None = 32
    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 32768
    sliding_window: Window | None = 4096
    max_window_layers: int | None = 28
    """The number of layers, from the first, that have full attention."""

    def slides_by_default(self, layer: int) -> bool:
        return layer >= (self.max_window_layers or 0)

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_window(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw if raw.get("use_sliding_window") else raw | {"sliding_window": None}


class MoEConfig(DecoderConfig):
    """For a family with a mixture of experts."""

    num_experts: Annotated[
        NumExperts, Field(validation_alias=AliasChoices("num_experts", "num_local_experts", "n_routed_experts"))
    ]
    num_experts_per_tok: TopK = 8

    @property
    def has_experts(self) -> bool:
        return True

    @model_validator(mode="after")
    def _check_top_k(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(f"config.json's num_experts_per_tok is more than its {self.num_experts} experts")
        return self
