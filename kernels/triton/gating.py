"""An expert's gate, and the sizes of a rank's experts as its kernels take them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Experts
from enfilade.kernels.triton.unpacking import operands


class Layer(NamedTuple):
    """W13 or W2 of all experts. Without a shared one, its fields are None and zero."""

    codes: Tensor
    scales: Tensor | None
    shared_codes: Tensor | None
    shared_scales: Tensor | None
    bits: int
    shared_bits: int


def layers(experts: Experts) -> tuple[Layer, Layer]:
    def layer(i: int) -> Layer:
        codes, scales, bits = operands(experts.w2 if i else experts.w13)
        shared_codes, shared_scales, shared_bits = operands(experts.shared[i]) if experts.shared else (None, None, 0)
        return Layer(codes, scales, shared_codes, shared_scales, bits, shared_bits)

    return layer(0), layer(1)


def widths(w13: Layer) -> tuple[int, int]:
    """Of the routed experts, and of the shared one."""
    return w13.codes.shape[1] // 2, 0 if w13.shared_codes is None else len(w13.shared_codes) // 2


@triton.jit
def paired(first: tl.tensor, LINES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each line of a tile, its hidden value, from `first` on, and whether it is of the up projection.

    Eight gates are followed by their eight up projections, so that a tensor core gives both to the same thread.
    """
    i = tl.arange(0, LINES)
    return first + i // 16 * 8 + i % 8, i // 8 % 2


@triton.jit
def activate(sums: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """From [paired lines, rows] to [hidden values, rows]."""
    LINES: tl.constexpr = sums.shape[0]
    ROWS: tl.constexpr = sums.shape[1]
    pairs = tl.permute(tl.reshape(sums, (LINES // 16, 2, 8, ROWS)), (0, 2, 3, 1))
    gate, up = tl.split(tl.reshape(pairs, (LINES // 2, ROWS, 2)))
    gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
    up = tl.maximum(tl.minimum(up, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL)
    return gate * tl.sigmoid(gate) * up
