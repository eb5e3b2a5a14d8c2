"""Llama, and Qwen3, which is Llama with a norm on each query and key head.

The residual stream is float32. Each sublayer returns an update, and the next norm adds it to the stream as it reads.
One that is given the stream may add the update itself, and return None.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.topology import scaled
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import EngineConfig, ModelInfo
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.linear import ColumnLinear, Projection, RowLinear, VocabTable, Weights
from enfilade.runtime.layers.rope import Rope
from enfilade.runtime.models.base import Model, Pass, Spec, Taps

_TEXT_TENSOR = re.compile(r"(?:model\.|language_model\.)*((embed_tokens|layers|norm|lm_head)\..*)")
"""The prefix depends on the class that was saved: the base model, the one with a head, or a multimodal one."""


@dataclass(frozen=True)
class Geometry:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    attention_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied: bool
    plus_one: bool = False
    """Whether a norm of the stream multiplies by 1 + w."""

    @classmethod
    def from_config(cls, raw: Mapping[str, Any], head_norms: bool, head_size: int | None) -> "Geometry":
        check = Checks(ConfigError)

        def size(name: str, default: int | None = None, high: int = 2**20) -> int:
            return check.integer(f"config.json's {name}", default if raw.get(name) is None else raw[name], 1, high)

        check.choice("config.json's hidden_act", raw.get("hidden_act", "silu"), ("silu", "swish"))
        if raw.get("quantization_config"):
            raise ConfigError("config.json has a quantization_config; quantised checkpoints are not supported")
        hidden, heads = size("hidden_size"), size("num_attention_heads")
        geometry = cls(
            layers=size("num_hidden_layers", high=1024),
            hidden=hidden,
            intermediate=size("intermediate_size"),
            heads=heads,
            kv_heads=size("num_key_value_heads", heads),
            head_size=size("head_dim", head_size or hidden // heads, high=256),
            eps=check.real("config.json's rms_norm_eps", raw.get("rms_norm_eps", 1e-6), 0),
            attention_bias=bool(raw.get("attention_bias")),
            mlp_bias=bool(raw.get("mlp_bias")),
            head_norms=head_norms,
            tied=bool(raw.get("tie_word_embeddings")),
        )
        if heads % geometry.kv_heads:
            raise ConfigError(f"config.json's {heads} attention heads do not divide among {geometry.kv_heads} KV heads")
        if geometry.head_size % 2:
            check.refuse("config.json's head_dim", "even", geometry.head_size)
        return geometry


class Attention:
    def __init__(self, name: str, g: Geometry, cos_sin_cache: Tensor, mesh: Mesh, weights: Weights) -> None:
        self.name, self.cos_sin_cache, self.eps, self.scale = name, cos_sin_cache, g.eps, g.head_size**-0.5
        q, kv = (scaled(heads, g.head_size) for heads in mesh.parallel.heads(g.heads, g.kv_heads))
        projections = [Projection(f"{name}.q_proj", g.heads * g.head_size, q)]
        projections += [Projection(f"{name}.{part}_proj", g.kv_heads * g.head_size, kv) for part in "kv"]
        self.qkv = ColumnLinear(weights, g.hidden, projections, g.attention_bias)
        self.out = RowLinear(weights, mesh, f"{name}.o_proj", (g.hidden, g.heads * g.head_size), q, g.attention_bias)
        self.q_norm, self.k_norm = (
            weights.read(f"{name}.{part}_norm.weight", (g.head_size,)) if g.head_norms else None for part in "qk"
        )

    def __call__(self, x: Tensor, step: Pass, residual: Tensor | None = None) -> Tensor | None:
        cache = step.state[self.name]
        q = ops.rope_store(self.qkv(x), cache, step.batch, self.cos_sin_cache, self.q_norm, self.k_norm, self.eps)
        return self.out.update(ops.paged_attention(q, cache, step.batch, self.scale), residual)


class Mlp:
    def __init__(self, name: str, g: Geometry, mesh: Mesh, weights: Weights) -> None:
        part = mesh.parallel.columns(g.intermediate)
        projections = [Projection(f"{name}.{kind}_proj", g.intermediate, part) for kind in ("gate", "up")]
        self.up = ColumnLinear(weights, g.hidden, projections, g.mlp_bias)
        self.down = RowLinear(weights, mesh, f"{name}.down_proj", (g.hidden, g.intermediate), part, g.mlp_bias)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor | None:
        return self.down.update(self.up.gated(x), residual)


class Layer:
    def __init__(
        self,
        name: str,
        g: Geometry,
        cos_sin_cache: Tensor,
        mesh: Mesh,
        weights: Weights,
        mlp: Callable[[Tensor], Tensor] | None = None,
        *,
        attention: Callable[[Tensor, Pass], Tensor] | None = None,
    ) -> None:
        self.eps, self.plus_one = g.eps, g.plus_one
        self.attention_norm = weights.read(f"{name}.input_layernorm.weight", (g.hidden,))
        self.attention = attention or Attention(f"{name}.self_attn", g, cos_sin_cache, mesh, weights)
        self.mlp_norm = weights.read(f"{name}.post_attention_layernorm.weight", (g.hidden,))
        self.mlp = mlp or Mlp(f"{name}.mlp", g, mesh, weights)

    def __call__(self, residual: Tensor, update: Tensor | None, step: Pass) -> Tensor | None:
        x = ops.add_norm(residual, update, self.attention_norm, self.eps, plus_one=self.plus_one)
        update = self.attention(x, step, residual) if isinstance(self.attention, Attention) else self.attention(x, step)
        x = ops.add_norm(residual, update, self.mlp_norm, self.eps, plus_one=self.plus_one)
        return self.mlp(x, residual) if isinstance(self.mlp, Mlp) else self.mlp(x)


class Llama(Model):
    head_norms = False
    default_head_size: int | None = None
    prefix = "model"

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights) -> None:
        self.geometry = g = self.read_geometry(config.model)
        self.parallel = place = mesh.parallel
        self.tied = g.tied and not weights.has("lm_head.weight")  # A stored head wins, as it does in transformers.
        stores_only_head = g.tied and not self.tied and not weights.has(f"{self.prefix}.embed_tokens.weight")
        self.tied |= stores_only_head  # Of tensors that share memory, safetensors' `save_model` keeps this one.
        self.embedding_name = "lm_head" if stores_only_head else f"{self.prefix}.embed_tokens"
        if self.slides(config.model.raw):
            raise ConfigError("config.json asks for sliding-window attention, which is not supported")
        cos_sin_cache = self.read_rope(config.model).table(config.max_model_len, g.head_size, weights.device)

        def table(name: str) -> VocabTable:
            return VocabTable(weights, mesh, name, config.model.vocab_size, g.hidden)

        if place.is_first:
            self.embedding = table(self.embedding_name)
        self.layers = {i: self.layer(i, config.model, cos_sin_cache, mesh, weights) for i in place.layers(g.layers)}
        if place.is_last:
            self.norm = weights.read(f"{self.prefix}.norm.weight", (g.hidden,))
            tied_here = self.tied and place.is_first
            self.head = self.embedding if tied_here else table(self.embedding_name if self.tied else "lm_head")

        _, kv_heads = place.heads(g.heads, g.kv_heads)
        page = Spec((2, len(kv_heads), config.options.block_size, g.head_size), weights.dtype)
        self.paged_state = {f"{self.prefix}.layers.{i}.self_attn": page for i in self.layers if self.attends(i)}
        self.intermediates = {"residual": Spec((g.hidden,), torch.float32)}
        self.token_bytes = 4 * g.hidden + 3 * (g.hidden + g.intermediate // place.tp) * weights.dtype.itemsize

    @classmethod
    def rename(cls, stored_name: str) -> str:
        if not (found := _TEXT_TENSOR.fullmatch(stored_name)):
            return stored_name
        return found[1] if found[2] == "lm_head" else f"{cls.prefix}.{found[1]}"

    @classmethod
    def slides(cls, raw: Mapping[str, Any]) -> bool:
        """Whether any layer attends to a sliding window."""
        return isinstance(kinds := raw.get("layer_types"), list) and "sliding_attention" in kinds

    @classmethod
    def read_geometry(cls, model: ModelInfo) -> Geometry:
        return Geometry.from_config(model.raw, cls.head_norms, cls.default_head_size)

    @classmethod
    def read_rope(cls, model: ModelInfo) -> Rope:
        return Rope.from_config(model.raw)

    def layer(self, number: int, model: ModelInfo, cos_sin_cache: Tensor, mesh: Mesh, weights: Weights) -> Layer:
        mlp = self.experts(number, model, mesh, weights)
        return Layer(f"{self.prefix}.layers.{number}", self.geometry, cos_sin_cache, mesh, weights, mlp)

    def attends(self, layer: int) -> bool:
        """Whether a layer keeps keys and values."""
        return True

    def experts(self, layer: int, model: ModelInfo, mesh: Mesh, weights: Weights) -> Callable[[Tensor], Tensor] | None:
        """What a layer has in place of its MLP."""
        return None

    @classmethod
    def max_positions(cls, model: ModelInfo) -> int:
        return cls.read_rope(model).max_positions

    @classmethod
    def depth_and_width(cls, model: ModelInfo) -> tuple[int, int]:
        g = cls.read_geometry(model)
        return g.layers, g.hidden

    def holds(self, layer: int) -> bool:
        return self.parallel.is_first if layer == -1 else layer in self.layers

    def input_table(self, weights: Weights) -> VocabTable:
        if self.parallel.is_first or self.tied:
            return self.embedding if self.parallel.is_first else self.head
        return VocabTable(weights, self.head.mesh, self.embedding_name, self.head.vocab_size, self.geometry.hidden)

    def ignores(self, name: str) -> bool:
        """Other towers and heads, such as a vision model or a trainer's value head."""
        return not _TEXT_TENSOR.fullmatch(name)

    def forward(self, step: Pass, taps: Taps) -> Tensor | None:
        if self.parallel.is_first:
            step.intermediates["residual"] = self.embedding.embed(step.batch.ids)
            if -1 in taps:
                taps[-1](step, -1, step.intermediates["residual"])
        residual, update = step.intermediates["residual"], None
        for number, layer in self.layers.items():
            update = layer(residual, update, step)
            if number in taps:
                taps[number](step, number, residual.clone() if update is None else residual + update)
        if self.parallel.is_last:
            return ops.add_norm(residual, update, self.norm, self.geometry.eps, plus_one=self.geometry.plus_one)
        if update is not None:
            residual += update
        return None

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        return self.head.logits(hidden, out)


class Qwen3(Llama):
    head_norms = True
    default_head_size: int | None = 128
    config_defaults: Mapping[str, Any] = {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }

    @classmethod
    def slides(cls, raw: Mapping[str, Any]) -> bool:
        if isinstance(raw.get("layer_types"), list):
            return super().slides(raw)
        if not (raw.get("use_sliding_window") and raw["sliding_window"]):
            return False
        full_layers = Checks(ConfigError).integer("config.json's max_window_layers", raw["max_window_layers"], 0)
        return full_layers < raw["num_hidden_layers"]
