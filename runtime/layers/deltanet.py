"""Gated DeltaNet: linear attention with a recurrent state for each request, in place of a KV cache."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.layouts import DELTA_LAG, DeltaNet, DeltaState
from enfilade.parallel.leaves import halve_heads
from enfilade.parallel.topology import scaled
from enfilade.runtime.config.model import ModelConfig
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from enfilade.runtime.layers.partial_sum import PartialSum
from enfilade.runtime.layers.state import Pass, Spec


class DeltaNetSizes(NamedTuple):
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_size: int


class GatedDeltaNet(Layer):
    """Ranks divide the heads.

    The `count` such layers of a stage keep their state in shared tensors, so that a snapshot takes few copies. This
    layer's place in them is `index`.
    """

    def __init__(
        self, config: ModelConfig, build: Builder, prefix: str, sizes: DeltaNetSizes, index: int, count: int
    ) -> None:
        super().__init__(prefix)
        self.index, self.conv_size = index, sizes.conv_size
        weights, num_heads = build.weights, sizes.num_value_heads
        own_heads, own_key_heads = build.parallel.heads(num_heads, sizes.num_key_heads)
        own_keys, own_values = scaled(own_key_heads, sizes.key_size), scaled(own_heads, sizes.value_size)

        # The convolution's channels are all queries, then all keys, then all values.
        all_keys, all_values = sizes.num_key_heads * sizes.key_size, num_heads * sizes.value_size
        channels = 2 * all_keys + all_values
        own_channels = [own_keys, _shifted(own_keys, all_keys), _shifted(own_values, 2 * all_keys)]
        projections = [
            *(Projection(f"{prefix}.in_proj_qkv", channels, part) for part in own_channels),
            Projection(f"{prefix}.in_proj_z", all_values, own_values),
            Projection(f"{prefix}.in_proj_b", num_heads, own_heads),
            Projection(f"{prefix}.in_proj_a", num_heads, own_heads),
        ]
        self.in_proj = ColumnParallelLinear(build, f"{prefix}.in_proj", config.hidden_size, projections)

        conv_shape = channels, 1, sizes.conv_size
        conv = torch.cat([weights.read(f"{prefix}.conv1d.weight", conv_shape, part) for part in own_channels])
        decay_rates = weights.read_float32(f"{prefix}.A_log", (num_heads,), own_heads).exp()
        dt_bias = weights.read_float32(f"{prefix}.dt_bias", (num_heads,), own_heads)
        norm = weights.read_float32(f"{prefix}.norm.weight", (sizes.value_size,))
        self.net = DeltaNet(conv[:, 0].T.contiguous(), decay_rates, dt_bias, norm, config.rms_norm_eps)
        leaves = halve_heads(num_heads, sizes.num_key_heads, sizes.value_size)
        self.out_proj = RowParallelLinear(
            build, f"{prefix}.out_proj", all_values, config.hidden_size, own_values, leaves=leaves
        )

        specs = _state_specs(build, sizes, count, len(own_heads), len(conv))
        self.row_state = {f"delta.{name}": spec for name, spec in zip(DeltaState._fields, specs, strict=True)}

    def __call__(self, x: Tensor, step: Pass, residual: Tensor | None = None) -> PartialSum:
        state = DeltaState(*(step.state[name][:, self.index] for name in self.row_state))
        return self.out_proj.partial(ops.gated_delta(self.in_proj(x), self.net, state, step.batch))

    def state_bytes_read(self, context: float, page_size: int) -> float:
        """A step reads the recurrent state, and the inputs that the convolution reaches back to."""
        recurrent, _, _, conv_inputs = self.row_state.values()
        count, ring_size, _ = conv_inputs.shape
        return (recurrent.bytes + conv_inputs.bytes / ring_size * (self.conv_size - 1)) / count


def _shifted(part: range, offset: int) -> range:
    return range(part.start + offset, part.stop + offset)


def _state_specs(build: Builder, sizes: DeltaNetSizes, count: int, heads: int, channels: int) -> Sequence[Spec]:
    """In the order of `DeltaState`'s fields. Those after the first let a round's rejected drafts be undone."""
    round_size = build.engine.max_drafts + 1
    return (
        Spec((count, heads, sizes.key_size, sizes.value_size), torch.float32),
        Spec((count, heads), torch.int32),
        Spec((count, heads, max(round_size, DELTA_LAG), sizes.key_size + sizes.value_size + 1), torch.float32),
        Spec((count, sizes.conv_size - 1 + round_size, channels), build.dtype),
    )
