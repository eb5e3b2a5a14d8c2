"""Rotary position embeddings and their scalings, from either spelling of config.json."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError

_check = Checks(ConfigError)


@dataclass(frozen=True)
class Rope:
    kind: str
    theta: float
    trained_positions: int
    settings: Mapping[str, Any]
    share: float = 1
    """How much of a head turns."""

    @classmethod
    def from_config(cls, raw: Mapping[str, Any], *, share: float | None = None) -> "Rope":
        """An architecture that may turn only a part of each head gives its default `share`."""
        settings = raw.get("rope_scaling") or raw.get("rope_parameters") or {}
        if not isinstance(settings, Mapping):
            _check.refuse("config.json's RoPE settings", "an object", settings)
        settings = {name: value for name, value in settings.items() if value is not None}
        if original := raw.get("original_max_position_embeddings"):  # As in transformers, this one wins.
            settings["original_max_position_embeddings"] = original
        kind = settings.get("rope_type", settings.get("type", "default"))
        _check.choice("config.json's RoPE type", kind, ("default", "linear", "dynamic", "yarn", "llama3"))
        stated = settings.get("partial_rotary_factor", raw.get("partial_rotary_factor"))
        if share is None and stated not in (None, 1):
            raise ConfigError("config.json's partial_rotary_factor is not supported for this architecture")
        if stated is not None:
            share = _check.real("config.json's partial_rotary_factor", stated, 0, 1, above=True)
        newer = raw.get("rope_parameters")
        theta = newer.get("rope_theta") if isinstance(newer, Mapping) else None
        theta = settings.get("rope_theta", raw.get("rope_theta", theta or 10000))
        positions = _check.integer("config.json's max_position_embeddings", raw.get("max_position_embeddings", 2048), 2)
        return cls(kind, _check.real("config.json's rope_theta", theta, 1, above=True), positions, settings, share or 1)

    @property
    def max_positions(self) -> int:
        """Dynamic scaling gets no more: past the trained length it would change keys that are already cached."""
        if self.kind == "linear":
            return int(self.trained_positions * self._number("factor"))
        if self.kind == "yarn":
            return max(self.trained_positions, int(self._original * self._yarn_factor))
        return self.trained_positions

    def table(self, positions: int, head_size: int, device: torch.device) -> Tensor:
        """For each position, the cosines and then the sines, in float32."""
        head_size = int(head_size * self.share)
        if head_size % 2 or not head_size:
            raise ConfigError(f"config.json's partial_rotary_factor turns {head_size} channels, which make no pairs")
        frequencies = 1 / self.theta ** (torch.arange(0, head_size, 2).float() / head_size)
        gain = 1.0
        if self.kind == "linear":
            frequencies = frequencies / self._number("factor")
        elif self.kind == "llama3":
            low, high = self._number("low_freq_factor"), self._number("high_freq_factor")
            turns = self._original * frequencies / (2 * math.pi)
            kept = ((turns - low) / max(high - low, 1e-9)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / self._number("factor"), frequencies, kept)
        elif self.kind == "yarn":
            frequencies = torch.lerp(frequencies, frequencies / self._yarn_factor, self._yarn_ramp(head_size))
            gain = self._yarn_gain()
        if device.type == "meta":
            return torch.empty(positions, head_size, device=device)
        angles = torch.outer(torch.arange(positions, device=device).float(), frequencies.to(device))
        return torch.cat([angles.cos(), angles.sin()], dim=1) * gain

    def _number(self, name: str, default: float | None = None) -> float:
        return _check.real(f"config.json's RoPE {name}", self.settings.get(name, default), 0, above=True)

    @property
    def _original(self) -> float:
        return self._number("original_max_position_embeddings", self.trained_positions)

    @property
    def _yarn_factor(self) -> float:
        return self._number("factor", self.trained_positions / self._original)

    def _yarn_ramp(self, head_size: int) -> Tensor:
        """0 for pairs that turn often within the original context, rising to 1 for those that hardly turn."""
        start, stop = (
            head_size / 2 * math.log(self._original / (2 * math.pi * turns), self.theta)
            for turns in (self._number("beta_fast", 32), self._number("beta_slow", 1))
        )
        if self.settings.get("truncate", True):
            start, stop = math.floor(start), math.ceil(stop)
        start, stop = max(start, 0), min(stop, head_size - 1)
        return ((torch.arange(head_size // 2) - start) / (stop - start or 1e-3)).clamp(0, 1)

    def _yarn_gain(self) -> float:
        slope = 0.1 * math.log(max(self._yarn_factor, 1))
        if self.settings.get("mscale") and self.settings.get("mscale_all_dim"):
            default = (1 + slope * self._number("mscale")) / (1 + slope * self._number("mscale_all_dim"))
        else:
            default = 1 + slope
        return self._number("attention_factor", default)
