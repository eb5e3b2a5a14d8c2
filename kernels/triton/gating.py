"""The gate of an MLP, and the sizes of a rank's experts."""

import triton
import triton.language as tl

from enfilade.kernels.layouts import Activation, Experts
from enfilade.kernels.triton.unpacking import Weight, operand

GELU, SWIGLU_OAI = tl.constexpr(Activation.GELU.value), tl.constexpr(Activation.SWIGLU_OAI.value)


def expert_operands(experts: Experts) -> tuple[tuple[Weight, Weight | None], ...]:
    """W13 and W2, each of the routed experts and of the shared one, if there is one."""
    shared = map(operand, experts.shared) if experts.shared else (None, None)
    return tuple(zip(map(operand, (experts.w13, experts.w2)), shared, strict=True))


def widths(experts: Experts) -> tuple[int, int]:
    """The intermediate sizes of the routed experts and of the shared one."""
    return experts.w13.shape[1] // 2, experts.shared[0].shape[0] // 2 if experts.shared else 0


@triton.jit
def paired(first: tl.tensor, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For each channel of a tile: its hidden index, from `first` on, and whether it belongs to the up projection.

    Eight gates are followed by their eight up projections, so that a tensor core gives both to the same thread.
    """
    i = tl.arange(0, BLOCK_N)
    return first + i // 16 * 8 + i % 8, i // 8 % 2


@triton.jit
def gate_times_up(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Each `Activation` is the gate times a sigmoid: GELU's 0.5 * (1 + tanh(x)) is the sigmoid of 2x."""
    if ACTIVATION == GELU:
        logit = gate * (1.5957691216 + 0.0713548163 * gate * gate)
    elif ACTIVATION == SWIGLU_OAI:
        logit, up = 1.702 * gate, up + 1
    else:
        logit = gate
    return tl.fdiv(gate * up, 1 + tl.exp(-logit))


@triton.jit
def activate(acc: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """The activation, clamped if there is a limit, from [paired channels, rows] to [hidden values, rows]."""
    BLOCK_N: tl.constexpr = acc.shape[0]
    BLOCK_M: tl.constexpr = acc.shape[1]
    pairs = tl.permute(tl.reshape(acc, (BLOCK_N // 16, 2, 8, BLOCK_M)), (0, 2, 3, 1))
    gate, up = tl.split(tl.reshape(pairs, (BLOCK_N // 2, BLOCK_M, 2)))
    if limit is not None:
        gate = tl.minimum(gate, limit, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, limit, tl.PropagateNan.ALL), -limit, tl.PropagateNan.ALL)
    return gate_times_up(gate, up, ACTIVATION)
