"""Ops that make one pass over each token: the lookup, the residual norm, attention's gate and DFlash2's convolution."""

import torch
import triton.language as tl
from torch import Tensor

from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two


@kernel("weight", "out")
def _embed(
    ids: tl.tensor, weight: tl.tensor, out: tl.tensor, first_id: tl.tensor, num_ids: tl.tensor, HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    local = tl.load(ids + token).to(tl.int64) - first_id
    values = tl.load(weight + local * HIDDEN + columns, (columns < HIDDEN) & (local >= 0) & (local < num_ids), 0.0)
    tl.store(out + token * HIDDEN + columns, values.to(tl.float32), columns < HIDDEN)


def embed(ids: Tensor, weight: Tensor, first_id: int) -> Tensor:
    num_ids, hidden = weight.shape
    out = weight.new_empty(len(ids), hidden, dtype=torch.float32)
    grid = (len(ids), cdiv(hidden, 1024))
    launch(_embed, grid, ids.contiguous(), weight.contiguous(), out, first_id, num_ids, hidden, 1024)
    return out


@kernel("residual", "update", "weight", "out", "stride")
def _add_norm(
    residual: tl.tensor, update: tl.tensor, weight: tl.tensor, out: tl.tensor, stride: tl.tensor, eps: tl.tensor,
    HIDDEN: tl.constexpr, PLUS_ONE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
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
    tl.store(out + token * HIDDEN + columns, x * tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * gain, inside)


def add_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, *, plus_one: bool = False) -> Tensor:
    tokens, hidden = residual.shape
    out = weight.new_empty(tokens, hidden)
    update = None if update is None else update.contiguous()
    block = power_of_two(hidden)
    args = (residual, update, weight, out, residual.stride(0), eps, hidden, plus_one, block)
    launch(_add_norm, (tokens,), *args, num_warps=min(max(block // 512, 1), 16))
    return out


@kernel("x", "gates", "out", "stride")
def _sigmoid_gate(
    x: tl.tensor, gates: tl.tensor, out: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    values = tl.load(x + token * WIDTH + columns, columns < WIDTH).to(tl.float32)
    gate = tl.sigmoid(tl.load(gates + token * stride + columns, columns < WIDTH).to(tl.float32))
    tl.store(out + token * WIDTH + columns, values * gate, columns < WIDTH)


def sigmoid_gate(x: Tensor, gates: Tensor) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(x.shape)
    launch(_sigmoid_gate, (tokens, cdiv(width, 1024)), x.contiguous(), gates, out, gates.stride(0), width, 1024)
    return out


@kernel("x", "base", "out")
def _convolve_block(
    x: tl.tensor, base: tl.tensor, deltas: tl.tensor, out: tl.tensor, stride: tl.tensor, size: tl.tensor,
    CHANNELS: tl.constexpr, GROUPS: tl.constexpr, TAPS: tl.constexpr, BLOCK_TAPS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, taps = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_TAPS)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (taps < TAPS) & (columns < CHANNELS)
    weights = tl.load(base + taps * CHANNELS + columns, inside, 0.0).to(tl.float32)
    await_inputs(PDL)
    weights += tl.load(deltas + token * stride + taps * GROUPS + columns // (CHANNELS // GROUPS), inside, 0.0)
    earlier = tl.load(x + (token - taps) * CHANNELS + columns, inside & (taps <= tl.program_id(0) % size), 0.0)
    tl.store(out + token * CHANNELS + columns, tl.sum(weights * earlier, 0, keep_dims=True), columns < CHANNELS)


def convolve_block(x: Tensor, base: Tensor, deltas: Tensor, size: int) -> Tensor:
    tokens, channels = x.shape
    _, taps, groups = deltas.shape
    out = x.new_empty(tokens, channels)
    launch(
        _convolve_block, (tokens, cdiv(channels, 512)), x.contiguous(), base, deltas, out, deltas.stride(0), size,
        channels, groups, taps, power_of_two(taps), 512, num_warps=2,
    )  # fmt: skip
    return out
