"""The drafter's transformer: Qwen3 layers whose keys and values are the target's features, then the block itself.

A context position's keys and values depend on that position's features alone, so they are computed once and kept: in
pages under full attention, and in a ring for each row under a window. The block's own are thrown away.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Rows
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.drafters.block.config import BlockConfig, SelectorConfig
from enfilade.runtime.layers.linear import Weights
from enfilade.runtime.models.base import FLOORS, Pass, Spec
from enfilade.runtime.models.llama import Attention, Mlp


class Blocks(NamedTuple):
    """The rows that draft in one step."""

    rows: Rows
    row_ids: Tensor
    state: Mapping[str, Tensor]


class DynamicConv:
    """DFlash2's short convolutions before and after a sublayer. Each token adjusts the kernels for itself."""

    def __init__(self, name: str, hidden: int, size: int, selector: SelectorConfig, weights: Weights) -> None:
        self.size, self.shape = size, (2, selector.conv_taps, hidden // selector.conv_group)
        self.base = weights.read(f"{name}.base_kernel", (2, selector.conv_taps, hidden))
        outputs = 2 * selector.conv_taps * hidden // selector.conv_group
        self.projection = weights.read(f"{name}.kernel_projection.weight", (outputs, hidden))

    def around(self, sublayer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        deltas = ops.linear(x, self.projection).view(len(x), *self.shape)
        x = sublayer(ops.convolve_block(x, self.base[0], deltas[:, 0], self.size))
        return ops.convolve_block(x, self.base[1], deltas[:, 1], self.size)


class DraftLayer:
    def __init__(self, number: int, block: BlockConfig, cos_sin_cache: Tensor, mesh: Mesh, weights: Weights) -> None:
        name, g = f"drafter.layers.{number}", block.geometry
        self.eps, self.window, self.causal = g.eps, block.windows[number], block.causal[number]
        self.attention_norm = weights.read(f"{name}.input_layernorm.weight", (g.hidden,))
        self.attention = Attention(f"{name}.self_attn", g, cos_sin_cache, mesh, weights)
        self.mlp_norm = weights.read(f"{name}.post_attention_layernorm.weight", (g.hidden,))
        self.mlp = Mlp(f"{name}.mlp", g, mesh, weights)
        self.convs = [
            DynamicConv(f"{name}.{kind}_conv", g.hidden, block.block_size, block.selector, weights)
            for kind in ("attention", "mlp")
            if block.selector
        ]
        queries = len(mesh.parallel.heads(g.heads, g.kv_heads)[0]) * g.head_size
        qkv = self.attention.qkv
        self.kv_weight, self.kv_bias = qkv.weight[queries:], None if qkv.bias is None else qkv.bias[queries:]
        # Drafters are trained in bfloat16, and their updates to the stream can pass float16's range.
        self.widen = weights.dtype == torch.float16

    def store(self, context: Tensor, step: Pass) -> None:
        a, kv = self.attention, ops.linear(context, self.kv_weight, self.kv_bias)
        assert a.k_norm is not None
        ops.store_context(kv, step.state[a.name], step.batch, a.cos_sin_cache, a.k_norm, self.eps, self.window)

    def __call__(self, residual: Tensor, update: Tensor | None, blocks: Blocks) -> Tensor:
        sublayers = (self.attention_norm, lambda x: self._attend(x, blocks)), (self.mlp_norm, self._feed_forward)
        for i, (norm, sublayer) in enumerate(sublayers):
            x = ops.add_norm(residual, update, norm, self.eps)
            update = self.convs[i].around(sublayer, x) if self.convs else sublayer(x)
        assert update is not None
        return update

    def _attend(self, x: Tensor, blocks: Blocks) -> Tensor:
        a = self.attention
        assert a.q_norm is not None and a.k_norm is not None
        context = blocks.state[a.name], blocks.rows, blocks.row_ids, a.cos_sin_cache, a.q_norm, a.k_norm, self.eps
        floors = blocks.state.get(FLOORS) if self.window else None  # Pages come whole with every hit.
        mixed = ops.attend_block(a.qkv(x), *context, self.window, self.causal, floors=floors)
        return a.out(mixed, self.widen)

    def _feed_forward(self, x: Tensor) -> Tensor:
        x = self.mlp.up.gated(x)
        return self.mlp.down(x.nan_to_num_() if self.widen else x, self.widen)


class Backbone:
    def __init__(self, block: BlockConfig, config: EngineConfig, mesh: Mesh, weights: Weights) -> None:
        g = block.geometry
        self.eps = g.eps
        # The last block reaches past the end of the context.
        cos_sin_cache = block.rope.table(config.max_model_len + block.block_size, g.head_size, weights.device)
        self.context_norm = weights.read("drafter.hidden_norm.weight", (g.hidden,))
        self.layers = [DraftLayer(number, block, cos_sin_cache, mesh, weights) for number in range(g.layers)]
        self.norm = weights.read("drafter.norm.weight", (g.hidden,))

        kv_heads = len(mesh.parallel.heads(g.heads, g.kv_heads)[1])
        self.paged_state: dict[str, Spec] = {}
        self.row_state: dict[str, Spec] = {}
        for layer in self.layers:
            # A ring also has room for a round's rejected drafts, which would otherwise overwrite its oldest entries.
            ring = min(layer.window, config.max_model_len) + config.max_drafts
            state, size = (self.row_state, ring) if layer.window else (self.paged_state, config.options.block_size)
            state[layer.attention.name] = Spec((2, kv_heads, size, g.head_size), weights.dtype)

    def store(self, features: Tensor, step: Pass) -> None:
        """Keep the context of a step's tokens. That of rejected drafts lies past the row's length, and is not read."""
        context = ops.add_norm(features, None, self.context_norm, self.eps)
        for layer in self.layers:
            layer.store(context, step)

    def __call__(self, residual: Tensor, blocks: Blocks) -> Tensor:
        update = None
        for layer in self.layers:
            update = layer(residual, update, blocks)
        return ops.add_norm(residual, update, self.norm, self.eps)
