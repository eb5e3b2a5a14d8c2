"""The text model of Qwen3.5 and Qwen3.8: Gated DeltaNet in most layers, and gated attention in the others.

Norms multiply by 1 + w, except DeltaNet's own. For text, the multimodal RoPE is the usual one, on part of each head.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import DeltaNet, DeltaState
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.topology import scaled
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import EngineConfig, ModelInfo
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.linear import ColumnLinear, Projection, RowLinear, Weights
from enfilade.runtime.layers.rope import Rope
from enfilade.runtime.models.base import Pass, Spec
from enfilade.runtime.models.llama import Geometry, Layer, Llama

_LINEAR, _FULL = "linear_attention", "full_attention"
_STATE = [f"delta.{name}" for name in DeltaState._fields]
_check = Checks(ConfigError)


class DeltaGeometry(NamedTuple):
    layers: list[int]
    key_heads: int
    heads: int
    key_size: int
    size: int
    taps: int

    @classmethod
    def from_config(cls, raw: Mapping[str, Any], depth: int) -> "DeltaGeometry":
        def size(name: str, default: int, high: int) -> int:
            return _check.integer(f"config.json's {name}", raw.get(name, default), 1, high)

        if (kinds := raw.get("layer_types")) is None:
            period = size("full_attention_interval", 4, 1024)
            kinds = [_LINEAR if (i + 1) % period else _FULL for i in range(depth)]
        if not isinstance(kinds, list) or len(kinds) != depth:
            _check.refuse("config.json's layer_types", f"a list of {depth} kinds", kinds)
        for kind in kinds:
            _check.choice("each of config.json's layer_types", kind, (_LINEAR, _FULL))
        _check.choice("config.json's output_gate_type", raw.get("output_gate_type") or "swish", ("swish", "silu"))
        if not raw.get("attn_output_gate", True):
            raise ConfigError("config.json turns attn_output_gate off, which is not supported")
        key_heads, heads = size("linear_num_key_heads", 16, 1024), size("linear_num_value_heads", 32, 1024)
        if heads % key_heads:
            raise ConfigError(f"config.json's {heads} linear value heads do not divide among {key_heads} key heads")
        sizes = (size(f"linear_{part}_head_dim", 128, 128) for part in ("key", "value"))
        layers = [i for i, kind in enumerate(kinds) if kind == _LINEAR]
        return cls(layers, key_heads, heads, next(sizes), next(sizes), size("linear_conv_kernel_dim", 4, 16))


class GatedDeltaNet:
    """`index` is its place among the stage's, which keep their state in common tensors."""

    def __init__(self, name: str, index: int, g: Geometry, d: DeltaGeometry, mesh: Mesh, weights: Weights) -> None:
        heads, key_heads = mesh.parallel.heads(d.heads, d.key_heads)
        keys, values = d.key_heads * d.key_size, d.heads * d.size
        k, v, channels = scaled(key_heads, d.key_size), scaled(heads, d.size), 2 * keys + values
        parts = [range(start + own.start, start + own.stop) for start, own in ((0, k), (keys, k), (2 * keys, v))]
        projections = [Projection(f"{name}.in_proj_qkv", channels, part) for part in parts]
        projections += [Projection(f"{name}.in_proj_z", values, v)]
        projections += [Projection(f"{name}.in_proj_{gate}", d.heads, heads) for gate in "ba"]
        self.index, self.project = index, ColumnLinear(weights, g.hidden, projections, bias=False)
        taps = torch.cat([weights.read(f"{name}.conv1d.weight", (channels, 1, d.taps), part) for part in parts])
        log_rates, step_bias = weights.read_stack([f"{name}.A_log", f"{name}.dt_bias"], "float32", (d.heads,), heads)
        norm = weights.read_stack([f"{name}.norm.weight"], "float32", (d.size,))[0]
        self.net = DeltaNet(taps[:, 0].T.contiguous(), log_rates.exp(), step_bias.clone(), norm, g.eps)
        self.out = RowLinear(weights, mesh, f"{name}.out_proj", (g.hidden, values), v, bias=False)

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        state = DeltaState(*(step.state[name][:, self.index] for name in _STATE))
        return self.out(ops.gated_delta(self.project(x), self.net, state, step.batch))


class GatedAttention:
    """In the checkpoint each head's gate follows its query. Here the gates come last, after the keys and values."""

    def __init__(self, name: str, g: Geometry, cos_sin_cache: Tensor, mesh: Mesh, weights: Weights) -> None:
        self.name, self.cos_sin_cache, self.eps, self.scale = name, cos_sin_cache, g.eps, g.head_size**-0.5
        q, kv = (scaled(heads, g.head_size) for heads in mesh.parallel.heads(g.heads, g.kv_heads))
        projections = [Projection(f"{name}.q_proj", 2 * g.heads * g.head_size, scaled(q, 2))]
        projections += [Projection(f"{name}.{part}_proj", g.kv_heads * g.head_size, kv) for part in "kv"]
        self.project = ColumnLinear(weights, g.hidden, projections, g.attention_bias)
        paired, rest = torch.arange(2 * len(q) + 2 * len(kv), device=weights.device).split([2 * len(q), 2 * len(kv)])
        queries, gates = paired.view(-1, 2, g.head_size).unbind(1)
        self.project.reorder(torch.cat([queries.flatten(), rest, gates.flatten()]))
        self.widths = [len(q) + 2 * len(kv), len(q)]
        self.out = RowLinear(weights, mesh, f"{name}.o_proj", (g.hidden, g.heads * g.head_size), q, g.attention_bias)
        names = [f"{name}.{part}_norm.weight" for part in "qk"]
        self.q_norm, self.k_norm = 1 + weights.read_stack(names, "float32", (g.head_size,))

    def __call__(self, x: Tensor, step: Pass) -> Tensor:
        cache, (qkv, gates) = step.state[self.name], self.project(x).split(self.widths, dim=1)
        q = ops.rope_store(qkv, cache, step.batch, self.cos_sin_cache, self.q_norm, self.k_norm, self.eps)
        return self.out(ops.sigmoid_gate(ops.paged_attention(q, cache, step.batch, self.scale), gates))


class Qwen3_5(Llama):
    prefix = "model.language_model"
    config_defaults: Mapping[str, Any] = {"num_key_value_heads": 4, "max_position_embeddings": 32768}

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights) -> None:
        g = self.read_geometry(config.model)
        self.delta = d = DeltaGeometry.from_config(config.model.raw, g.layers)
        self.recurrent = [i for i in mesh.parallel.layers(g.layers) if i in d.layers]
        super().__init__(config, mesh, weights)
        if self.recurrent:
            heads, key_heads = map(len, mesh.parallel.heads(d.heads, d.key_heads))
            count, width = len(self.recurrent), config.max_drafts + 1
            channels = 2 * key_heads * d.key_size + heads * d.size
            specs = (
                Spec((count, heads, d.key_size, d.size), torch.float32),
                Spec((count, heads), torch.int32),
                Spec((count, heads, width, d.key_size + d.size + 1), torch.float32),
                Spec((count, d.taps - 1 + width, channels), weights.dtype),
            )
            self.row_state = dict(zip(_STATE, specs, strict=True))

    @classmethod
    def read_geometry(cls, model: ModelInfo) -> Geometry:
        return replace(Geometry.from_config(model.raw, head_norms=True, head_size=256), plus_one=True)

    @classmethod
    def read_rope(cls, model: ModelInfo) -> Rope:
        return Rope.from_config(model.raw, share=0.25)

    def layer(self, number: int, model: ModelInfo, cos_sin_cache: Tensor, mesh: Mesh, weights: Weights) -> Layer:
        name, g = f"{self.prefix}.layers.{number}", self.geometry
        if number not in self.recurrent:
            attention = GatedAttention(f"{name}.self_attn", g, cos_sin_cache, mesh, weights)
            return Layer(name, g, cos_sin_cache, mesh, weights, attention=attention)
        net = GatedDeltaNet(f"{name}.linear_attn", self.recurrent.index(number), g, self.delta, mesh, weights)
        return Layer(name, g, cos_sin_cache, mesh, weights, attention=net)

    def attends(self, layer: int) -> bool:
        return layer not in self.recurrent

    def cache_bytes(self, context: float, page_size: int) -> float:
        """Of a row's state, a step must read the matrices and what the convolution reaches back to."""
        total = sum(spec.bytes for spec in self.paged_state.values()) * context / page_size
        if self.recurrent:
            matrix, _, _, ring = self.row_state.values()
            total += matrix.bytes + ring.bytes / ring.shape[1] * (self.delta.taps - 1)
        return total
