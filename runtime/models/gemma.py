"""What Gemma 3 and Gemma 4 share: sandwich norms, sliding and full layers with a RoPE each, and scaled embeddings."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import torch
from pydantic import Field, model_validator
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Activation, NormedUpdate
from enfilade.runtime.config.model import Flag, HeadSize, Integer, LayerType, Real, Size, Window, WindowedConfig
from enfilade.runtime.layers.attention import Attention
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.layers.norm import SandwichNorm, read_gain
from enfilade.runtime.layers.partial_sum import summed
from enfilade.runtime.layers.rope import Rope
from enfilade.runtime.layers.state import Pass
from enfilade.runtime.models.decoder import Decoder


class GemmaConfig(WindowedConfig):
    unsupported: ClassVar = WindowedConfig.unsupported | {"attn_logit_softcapping": "a cap on attention's logits"}
    plus_one: ClassVar[bool]
    """Whether norms multiply by 1 + weight."""

    hidden_size: Size = 2304
    intermediate_size: Size = 9216
    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: HeadSize | None = 256
    max_position_embeddings: Annotated[Integer, Field(ge=2)] = 131072
    tie_word_embeddings: Flag = True
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_act: Any = None
    """Gemma reads only `hidden_activation`."""
    sliding_window: Annotated[Window, Field(ge=1)]
    sliding_window_pattern: Size = 6
    """One layer in this many has full attention. It counts only where there are no `layer_types`."""
    final_logit_softcapping: Annotated[Real, Field(gt=0)] | None = None
    rope_parameters: dict[LayerType, dict[str, Any] | None] | None = None
    # The older spelling of rope_parameters.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: Real = 1e6
    rope_local_base_freq: Real = 1e4

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % self.sliding_window_pattern != 0

    @property
    def rope(self) -> Rope:
        """The sliding layers'."""
        return self._rope("sliding_attention", self.rope_local_base_freq, {})

    @property
    def full_rope(self) -> Rope:
        return self._rope("full_attention", self.rope_theta, self.rope_scaling or {})

    def rope_of(self, layer: int) -> Rope:
        return self.rope if self.slides(layer) else self.full_rope

    @property
    def max_positions(self) -> int:
        """`max_position_embeddings` already counts the full layers' linear scaling, so only YaRN adds to it."""
        return self.full_rope.max_positions if self.full_rope.rope_type == "yarn" else self.max_position_embeddings

    def _rope(self, layer_type: LayerType, theta: float, scaling: dict[str, Any]) -> Rope:
        settings = ((self.rope_parameters or {}).get(layer_type) or {}) | scaling
        raw = {"rope_parameters": settings, "max_position_embeddings": self.max_position_embeddings}
        may_be_partial = settings.get("rope_type") == "proportional"
        return Rope.from_config(raw, theta=theta, partial_rotary_factor=1 if may_be_partial else None)

    @model_validator(mode="after")
    def _check_rope_scaling(self) -> Self:
        if {"full_attention", "sliding_attention"} & set(self.rope_scaling or ()):
            raise ValueError("config.json's rope_scaling is for the full layers; name layer types in rope_parameters")
        return self


class GemmaLayer(Layer):
    """Attention and the MLP each have a norm before them, and one after. `scale` multiplies the layer's output."""

    def __init__(
        self, config: GemmaConfig, build: Builder, prefix: str, attention: Attention, scale: Tensor | None = None
    ) -> None:
        super().__init__(prefix)

        def gain(name: str) -> Tensor:
            return read_gain(build, f"{prefix}.{name}", config.hidden_size, plus_one=config.plus_one)

        self.attention_norm = SandwichNorm(
            build, f"{prefix}.attention_norm", [gain("input_layernorm")], config.rms_norm_eps
        )
        self.attention, self.attention_gain = attention, gain("post_attention_layernorm")
        self.mlp_norm = SandwichNorm(
            build, f"{prefix}.mlp_norm", [gain("pre_feedforward_layernorm")], config.rms_norm_eps
        )
        self.mlp = GatedMLP(
            build, f"{prefix}.mlp", config.hidden_size, config.intermediate_size, activation=Activation.GELU
        )
        self.mlp_gain, self.scale = gain("post_feedforward_layernorm"), scale

    def __call__(self, residual: Tensor, update: NormedUpdate | None, step: Pass) -> NormedUpdate:
        (x,) = self.attention_norm(residual, update)
        attended = summed(self.attention(x, step))
        return self.feed_forward(*self.mlp_norm(residual, NormedUpdate((attended,), self.attention_gain)))

    def feed_forward(self, *inputs: Tensor) -> NormedUpdate:
        """It gets the result of each of `mlp_norm`'s gains."""
        dense = summed(self.mlp(*inputs))
        return NormedUpdate((dense,), self.mlp_gain, scale=self.scale)


class _FinalNorm(Layer):
    def __init__(self, config: GemmaConfig, build: Builder, prefix: str) -> None:
        super().__init__(prefix)
        gain = read_gain(build, prefix, config.hidden_size, plus_one=config.plus_one)
        self.norm = SandwichNorm(build, prefix, [gain], config.rms_norm_eps)

    def __call__(self, residual: Tensor, update: NormedUpdate | None) -> Tensor:
        return self.norm(residual, update)[0]


ConfigT = TypeVar("ConfigT", bound=GemmaConfig)


class Gemma(Decoder[ConfigT]):
    """Its updates are `NormedUpdate`s, which the next norm adds to the residual."""

    body_name = "model.language_model."
    overflows_float16 = True

    def __init__(self, config: ConfigT, build: Builder, prefix: str = "") -> None:
        super().__init__(config, build, prefix)
        self.dtype = build.dtype
        # transformers rounds it to the weights' type, as the model was trained.
        self.embedding_scale = torch.tensor(config.hidden_size**0.5, device="cpu").to(build.dtype).item()

    @classmethod
    def complete_config(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Some published configs leave even the vocabulary's size to the class's default."""
        return {"vocab_size": cls.config_class.model_fields["vocab_size"].default} | raw

    def build_norm(self, build: Builder, prefix: str) -> _FinalNorm:
        return _FinalNorm(self.config, build, prefix)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        logits, cap = self.head.logits(hidden, out), self.config.final_logit_softcapping
        return ops.soft_cap(logits, cap) if cap else logits

    def add_update(self, residual: Tensor, update: NormedUpdate) -> None:
        ops.sandwich_norm(residual, update, None, self.config.rms_norm_eps, self.dtype)

    def hidden_states(self, residual: Tensor, update: NormedUpdate) -> tuple[Tensor, None]:
        self.add_update(residual, update)
        return residual.clone(), None
