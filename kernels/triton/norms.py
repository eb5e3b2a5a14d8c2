"""RMS norms of whole tokens. A program takes one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import NormedUpdate
from enfilade.kernels.triton.launching import await_inputs, kernel, launch, power_of_two
from enfilade.kernels.triton.sums import row_sum


def _warps(block: int) -> int:
    return min(max(block // 512, 1), 16)


@triton.jit
def _rms(x: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr, INVARIANT: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(row_sum(x * x, INVARIANT) / HIDDEN + eps)


@kernel("residual", "update", "weight", "out", "stride")
def _add_norm(
    residual: tl.tensor, update: tl.tensor, weight: tl.tensor, out: tl.tensor, stride: tl.tensor, eps: tl.tensor,
    HIDDEN: tl.constexpr, PLUS_ONE: tl.constexpr, BLOCK: tl.constexpr, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    gain = tl.load(weight + columns, inside)
    await_inputs(PDL)
    x = tl.load(residual + token * stride + columns, inside, 0.0)
    if update is not None:
        x += tl.load(update + token * HIDDEN + columns, inside, 0.0).to(tl.float32)
        tl.store(residual + token * stride + columns, x, inside)
    gain = gain.to(tl.float32) + 1 if PLUS_ONE else gain.to(tl.float32)
    tl.store(out + token * HIDDEN + columns, _rms(x, eps, HIDDEN, INVARIANT) * gain, inside)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, *, plus_one: bool = False) -> Tensor:
    tokens, hidden = residual.shape
    out = weight.new_empty(tokens, hidden)
    update = None if update is None else update.contiguous()
    block = power_of_two(hidden)
    args = (residual, update, weight, out, residual.stride(0), eps, hidden, plus_one, block)
    launch(_add_norm, (tokens,), *args, num_warps=_warps(block))
    return out


@triton.jit
def _load_rows(rows: tl.tensor, columns: tl.tensor, COUNT: tl.constexpr, HIDDEN: tl.constexpr) -> tl.tuple:
    loaded: tl.tuple = ()
    for i in tl.static_range(COUNT):
        loaded += (tl.load(rows + i * HIDDEN + columns, columns < HIDDEN, 0.0),)
    return loaded


@kernel("residual", "first", "second", "gain", "branch_gains", "gains", "out", "stride")
def _sandwich_norm(
    residual: tl.tensor, first: tl.tensor, second: tl.tensor, gain: tl.tensor, branch_gains: tl.tensor,
    scale: tl.tensor, gains: tl.tensor, out: tl.tensor, stride: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr,
    NORMS: tl.constexpr, BLOCK: tl.constexpr, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`first` and `second` are the update's branches."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    output_gains = _load_rows(gains, columns, NORMS, HIDDEN)
    if branch_gains is not None:
        first_gain, second_gain = _load_rows(branch_gains, columns, 2, HIDDEN)
    if first is not None:
        update_gain = tl.load(gain + columns, inside, 0.0)
        factor = 1.0 if scale is None else tl.load(scale)
    await_inputs(PDL)
    x = tl.load(residual + token * stride + columns, inside, 0.0)
    if first is not None:
        update = tl.load(first + token * HIDDEN + columns, inside, 0.0).to(tl.float32)
        if second is not None:
            other = tl.load(second + token * HIDDEN + columns, inside, 0.0).to(tl.float32)
            if branch_gains is not None:
                update = _rms(update, eps, HIDDEN, INVARIANT) * first_gain
                other = _rms(other, eps, HIDDEN, INVARIANT) * second_gain
            update += other
        x = (x + _rms(update, eps, HIDDEN, INVARIANT) * update_gain) * factor
        tl.store(residual + token * stride + columns, x, inside)
    normed = _rms(x, eps, HIDDEN, INVARIANT)
    for i in tl.static_range(NORMS):
        tl.store(out + (i * tl.num_programs(0) + token) * HIDDEN + columns, normed * output_gains[i], inside)


def sandwich_norm(
    residual: Tensor, update: NormedUpdate | None, gains: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor | None:
    tokens, hidden = residual.shape
    norms = 0 if gains is None else len(gains)
    out = residual.new_empty(norms, tokens, hidden, dtype=dtype) if norms else None
    branches: list[Tensor | None] = [values.contiguous() for values in update.values] if update else []
    branches += [None] * (2 - len(branches))
    factors = (update.gain, update.branch_gains, update.scale) if update else (None, None, None)
    block = power_of_two(hidden)
    launch(
        _sandwich_norm, (tokens,), residual, *branches, *factors, gains, out, residual.stride(0), eps, hidden, norms,
        block, num_warps=_warps(block),
    )  # fmt: skip
    return out


@kernel("qkv", "stride")
def _sum_squares(
    qkv: tl.tensor, out: tl.tensor, stride: tl.tensor, q_factor: tl.tensor, k_factor: tl.tensor, Q_SIZE: tl.constexpr,
    K_SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(PDL)
    x = tl.load(qkv + token * stride + columns, columns < Q_SIZE + K_SIZE, 0.0).to(tl.float32)
    tl.store(out + 2 * token, tl.sum(tl.where(columns < Q_SIZE, x * x, 0.0)) * q_factor)
    tl.store(out + 2 * token + 1, tl.sum(tl.where(columns < Q_SIZE, 0.0, x * x)) * k_factor)


def sum_squares(qkv: Tensor, q_size: int, k_size: int, factors: tuple[float, float]) -> Tensor:
    out = qkv.new_empty(len(qkv), 2, dtype=torch.float32)
    block = power_of_two(q_size + k_size)
    args = qkv, out, qkv.stride(0), *map(float, factors), q_size, k_size, block
    launch(_sum_squares, (len(qkv),), *args, num_warps=_warps(block))
    return out
