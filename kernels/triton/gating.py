"""An expert's gate, and the sizes of a rank's experts as its kernels take them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import Matrix, Stack
from enfilade.kernels.layouts import Experts
from enfilade.kernels.triton.unpacking import operands


class Layer(NamedTuple):
    """W13 or W2 of all experts. Without a shared one, its fields are None and zero."""

    codes: Tensor
    scales: Tensor | None
    shared_codes: Tensor | None
    shared_scales: Tensor | None
    weight_format: int
    shared_format: int


def layers(experts: Experts) -> tuple[Layer, Layer]:
    """W13 and W2."""
    shared_w13, shared_w2 = experts.shared or (None, None)
    return _layer(experts.w13, shared_w13), _layer(experts.w2, shared_w2)


def _layer(routed: Stack, shared: Matrix | None) -> Layer:
    codes, scales, weight_format = operands(routed)
    if shared is None:
        return Layer(codes, scales, None, None, weight_format, 0)
    shared_codes, shared_scales, shared_format = operands(shared)
    return Layer(codes, scales, shared_codes, shared_scales, weight_format, shared_format)


def widths(w13: Layer) -> tuple[int, int]:
    """The intermediate sizes of the routed experts and of the shared one."""
    return w13.codes.shape[1] // 2, 0 if w13.shared_codes is None else len(w13.shared_codes) // 2


@triton.jit
def paired(first: tl.tensor, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each channel of a tile: its hidden index, from `first` on, and whether it belongs to the up projection.

    Eight gates are followed by their eight up projections, so that a tensor core gives both to the same thread.
    """
    i = tl.arange(0, BLOCK_N)
    return first + i // 16 * 8 + i % 8, i // 8 % 2


@triton.jit
def activate(acc: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """The clamped SwiGLU, from [paired channels, rows] to [hidden values, rows]."""
    BLOCK_N: tl.constexpr = acc.shape[0]
    BLOCK_M: tl.constexpr = acc.shape[1]
    pairs = tl.permute(tl.reshape(acc, (BLOCK_N // 16, 2, 8, BLOCK_M)), (0, 2, 3, 1))
    gate, up = tl.split(tl.reshape(pairs, (BLOCK_N // 2, BLOCK_M, 2)))
    gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
    up = tl.maximum(tl.minimum(up, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL)
    return gate * tl.sigmoid(gate) * up
