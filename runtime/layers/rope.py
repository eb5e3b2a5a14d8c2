"""Rotary position embeddings and their scalings, from either spelling of config.json."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator
from torch import Tensor

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.validation import validated

_Number = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=0)]
_Positive = Annotated[_Number, Field(gt=0)]
_REQUIRED = {"linear": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}


class Rope(BaseModel):
    """The fields have the names that they have in config.json's `rope_parameters`."""

    model_config = ConfigDict(frozen=True)

    rope_type: Annotated[
        Literal["default", "linear", "dynamic", "yarn", "llama3", "proportional"],
        Field(validation_alias=AliasChoices("rope_type", "type")),
    ] = "default"
    rope_theta: Annotated[_Number, Field(gt=1)] = 10000
    partial_rotary_factor: Annotated[_Positive, Field(le=1)] = 1
    """The share of each head that is rotated. `proportional` turns that share of the whole head's pairs."""
    max_position_embeddings: int
    original_max_position_embeddings: _Positive | None = None
    factor: _Positive | None = None

    # Llama 3
    low_freq_factor: _Positive = 1
    high_freq_factor: _Positive = 4

    # YaRN
    beta_fast: _Positive = 32
    beta_slow: _Positive = 1
    truncate: bool = True
    mscale: _Number = 0
    mscale_all_dim: _Number = 0
    attention_factor: _Positive | None = None

    # Ministral 3
    llama_4_scaling_beta: _Number | None = None

    @classmethod
    def from_config(
        cls, raw: Mapping[str, Any], *, theta: float | None = None, partial_rotary_factor: float | None = None
    ) -> Self:
        """The keywords are the family's defaults. Without a `partial_rotary_factor`, it must rotate whole heads."""
        newer = raw.get("rope_parameters")
        nested = raw.get("rope_scaling") or newer or {}
        if not isinstance(nested, Mapping):
            raise ConfigError(f"config.json's RoPE settings must be an object, not {type(nested).__name__}")
        # Later sources win, in transformers' order.
        sources = [
            {"rope_theta": theta, "partial_rotary_factor": partial_rotary_factor},
            {"rope_theta": newer.get("rope_theta")} if isinstance(newer, Mapping) else {},
            {name: raw.get(name) for name in ("rope_theta", "partial_rotary_factor")},
            nested,
            {name: raw.get(name) or None for name in ("max_position_embeddings", "original_max_position_embeddings")},
        ]
        settings = {name: value for source in sources for name, value in source.items() if value is not None}
        rope = validated(cls, settings, ConfigError, "config.json's RoPE ")
        if partial_rotary_factor is None and rope.partial_rotary_factor != 1:
            raise ConfigError("config.json's partial_rotary_factor is not supported for this architecture")
        return rope

    @model_validator(mode="after")
    def _check_required(self) -> Self:
        for name in _REQUIRED.get(self.rope_type, ()):
            if name not in self.model_fields_set:
                raise ValueError(f"config.json's RoPE {name} is required for {self.rope_type} scaling")
        return self

    @property
    def max_positions(self) -> int:
        """Dynamic scaling gets no more: past the trained length it would change keys that are already cached."""
        if self.rope_type == "linear":
            return int(self.max_position_embeddings * self._factor)
        if self.rope_type == "yarn":
            return max(self.max_position_embeddings, int(self._original * self._factor))
        return self.max_position_embeddings

    def table(self, positions: int, head_size: int, device: torch.device) -> Tensor:
        """For each position, the cosines and then the sines, in float32."""
        width = int(head_size * self.partial_rotary_factor)
        is_proportional = self.rope_type == "proportional"
        if is_proportional:
            width -= width % 2
        if width % 2 or not width:
            raise ConfigError(f"config.json's partial_rotary_factor turns {width} channels, which make no pairs")
        exponents = torch.arange(0, width, 2).float() / (head_size if is_proportional else width)
        frequencies = 1 / self.rope_theta**exponents
        gain = 1.0
        if self.rope_type in ("linear", "proportional"):
            frequencies = frequencies / (self.factor or 1)
        elif self.rope_type == "llama3":
            low, high = self.low_freq_factor, self.high_freq_factor
            turns = self._original * frequencies / (2 * math.pi)
            kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / self._factor, frequencies, kept)
        elif self.rope_type == "yarn":
            frequencies = torch.lerp(frequencies, frequencies / self._factor, self._yarn_ramp(width))
            gain = self._yarn_gain()
        if device.type == "meta":
            return torch.empty(positions, width, device=device)
        angles = torch.outer(torch.arange(positions, device=device).float(), frequencies.to(device))
        return torch.cat([angles.cos(), angles.sin()], dim=1) * gain

    def query_scales(self, positions: int, device: torch.device) -> Tensor:
        """For each position, a factor for its queries, which grows with each multiple of the original context."""
        if self.llama_4_scaling_beta is None:
            raise ConfigError("config.json's RoPE llama_4_scaling_beta is required for this architecture")
        multiples = (torch.arange(positions, device=device) / self._original).floor()
        return 1 + self.llama_4_scaling_beta * multiples.log1p()

    @property
    def _original(self) -> float:
        return self.original_max_position_embeddings or self.max_position_embeddings

    @property
    def _factor(self) -> float:
        """Only YaRN may leave it out."""
        return self.factor or self.max_position_embeddings / self._original

    def _yarn_ramp(self, head_size: int) -> Tensor:
        """0 for pairs that turn often within the original context, rising to 1 for those that hardly turn."""
        start, stop = (
            head_size / 2 * math.log(self._original / (2 * math.pi * turns), self.rope_theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            start, stop = math.floor(start), math.ceil(stop)
        start, stop = max(start, 0), min(stop, head_size - 1)
        return ((torch.arange(head_size // 2) - start) / (stop - start or 1e-3)).clamp(0, 1)

    def _yarn_gain(self) -> float:
        slope = 0.1 * math.log(max(self._factor, 1))
        if self.mscale and self.mscale_all_dim:
            default = (1 + slope * self.mscale) / (1 + slope * self.mscale_all_dim)
        else:
            default = 1 + slope
        return self.attention_factor or default
