"""The drafter's transformer: Qwen3 layers whose keys and values are the target's features, then the block itself.

A context position's keys and values depend on that position's features alone, so they are computed once and kept: in
pages under full attention, and in a ring for each row under a window. The block's own are thrown away.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import Rows
from enfilade.runtime.drafters.block.config import BlockConfig, SelectorConfig
from enfilade.runtime.layers.attention import Attention
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.linear import Linear, RowParallelLinear
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.layers.norm import RMSNorm
from enfilade.runtime.layers.partial_sum import PartialSum, PendingUpdate
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.models.base import FLOORS


class Blocks(NamedTuple):
    """The rows that draft in one step."""

    rows: Rows
    row_ids: Tensor
    state: Mapping[str, Tensor]


class DynamicConv(Layer):
    """DFlash2's short convolutions before and after a sublayer. Each token adjusts the kernels for itself."""

    def __init__(self, block: BlockConfig, selector: SelectorConfig, build: Builder, prefix: str) -> None:
        super().__init__(prefix)
        hidden_size, taps = block.backbone.hidden_size, selector.conv_taps
        groups = hidden_size // selector.conv_group
        self.block_size, self.delta_shape = block.block_size, (2, taps, groups)
        self.base_kernel = build.weights.read(f"{prefix}.base_kernel", (2, taps, hidden_size))
        self.kernel_projection = Linear(build, f"{prefix}.kernel_projection", hidden_size, 2 * taps * groups)

    def around(self, sublayer: Callable[[Tensor], PartialSum], x: Tensor) -> Tensor:
        deltas = self.kernel_projection(x).view(len(x), *self.delta_shape)
        x = sublayer(ops.convolve_block(x, self.base_kernel[0], deltas[:, 0], self.block_size)).total()
        return ops.convolve_block(x, self.base_kernel[1], deltas[:, 1], self.block_size)


class BlockAttention(Attention):
    """A block attends to the context and to itself. With a window, the context is in a ring in place of pages."""

    allows_fp8_cache = False

    def __init__(self, block: BlockConfig, build: Builder, prefix: str, index: int) -> None:
        config, bias = block.backbone, block.backbone.attention_bias
        extra = block.block_size  # The last block reaches past the end of the context.
        super().__init__(config, build, prefix, qkv_bias=bias, output_bias=bias, qk_norm=True, extra_positions=extra)
        self.window, self.causal = block.windows[index], block.causal[index]
        self.kv_proj = self.qkv_proj.select_outputs(range(self.q_size, self.q_size + 2 * self.kv_size))
        if self.window:
            # The ring also has room for a round's rejected drafts, which would otherwise overwrite its oldest entries.
            ring_size = min(self.window, build.engine.max_model_len) + build.engine.max_drafts
            ring = Spec((2, self.kv_size // config.head_size, ring_size, config.head_size), build.dtype)
            self.paged_state, self.row_state = {}, {prefix: ring}

    def store(self, context: Tensor, step: Pass) -> None:
        assert self.k_norm is not None
        kv, cache = self.kv_proj(context), step.state[self.prefix]
        ops.store_context(kv, cache, step.batch, self.cos_sin_cache, self.k_norm, self.eps, self.window)

    def attend_block(self, x: Tensor, blocks: Blocks) -> PartialSum:
        assert self.q_norm is not None and self.k_norm is not None
        first_valid = blocks.state.get(FLOORS) if self.window else None  # Pages come whole with every prefix hit.
        attended = ops.attend_block(
            self.qkv_proj(x),
            blocks.state[self.prefix],
            blocks.rows,
            blocks.row_ids,
            self.cos_sin_cache,
            self.q_norm,
            self.k_norm,
            self.eps,
            self.window,
            self.causal,
            floors=first_valid,
        )
        return _update(self.o_proj, attended)


class DraftLayer(Layer):
    def __init__(self, block: BlockConfig, build: Builder, prefix: str, index: int) -> None:
        super().__init__(prefix)
        config = block.backbone
        hidden_size, eps = config.hidden_size, config.rms_norm_eps
        self.attention_norm = RMSNorm(build, f"{prefix}.input_layernorm", hidden_size, eps)
        self.attention = BlockAttention(block, build, f"{prefix}.self_attn", index)
        self.mlp_norm = RMSNorm(build, f"{prefix}.post_attention_layernorm", hidden_size, eps)
        self.mlp = GatedMLP(build, f"{prefix}.mlp", hidden_size, config.intermediate_size, bias=config.mlp_bias)
        self.attention_conv = self.mlp_conv = None
        if block.selector:
            self.attention_conv = DynamicConv(block, block.selector, build, f"{prefix}.attention_conv")
            self.mlp_conv = DynamicConv(block, block.selector, build, f"{prefix}.mlp_conv")

    def __call__(self, residual: Tensor, update: PendingUpdate, blocks: Blocks) -> PendingUpdate:
        attention = partial(self.attention.attend_block, blocks=blocks)
        x = self.attention_norm(residual, update)
        update = self.attention_conv.around(attention, x) if self.attention_conv else attention(x)
        x = self.mlp_norm(residual, update)
        return self.mlp_conv.around(self._feed_forward, x) if self.mlp_conv else self._feed_forward(x)

    def _feed_forward(self, x: Tensor) -> PartialSum:
        x = self.mlp.gate_up_proj.gated(x)
        if x.dtype == torch.float16:
            x.nan_to_num_()
        return _update(self.mlp.down_proj, x)


def _update(projection: RowParallelLinear, x: Tensor) -> PartialSum:
    """Drafters are trained in bfloat16, and their updates can pass float16's range. So there they are float32."""
    out = x.new_empty(len(x), projection.outputs, dtype=torch.float32) if x.dtype == torch.float16 else None
    return projection.partial(x, out)


class Backbone(Layer):
    def __init__(self, block: BlockConfig, build: Builder, prefix: str) -> None:
        super().__init__(prefix)
        config = block.backbone
        self.context_norm = RMSNorm(build, f"{prefix}.hidden_norm", config.hidden_size, config.rms_norm_eps)
        self.layers = [DraftLayer(block, build, f"{prefix}.layers.{i}", i) for i in range(config.num_hidden_layers)]
        self.norm = RMSNorm(build, f"{prefix}.norm", config.hidden_size, config.rms_norm_eps)

    def store(self, features: Tensor, step: Pass) -> None:
        """Keep the context of a step's tokens. That of rejected drafts lies past the row's length, and is not read."""
        context = self.context_norm(features)
        for layer in self.layers:
            layer.attention.store(context, step)

    def __call__(self, residual: Tensor, blocks: Blocks) -> Tensor:
        update = None
        for layer in self.layers:
            update = layer(residual, update, blocks)
        return self.norm(residual, update)
