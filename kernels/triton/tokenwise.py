"""Ops that make one pass over each token: the lookup, the logits' cap, attention's gate and DFlash2's convolution."""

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


@kernel("logits")
def _soft_cap(
    logits: tl.tensor, stride: tl.tensor, width: tl.tensor, cap: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at = logits + tl.program_id(0).to(tl.int64) * stride + columns
    await_inputs(PDL)
    x = tl.load(at, columns < width, 0.0) / cap
    decay, square = tl.exp(-2 * tl.abs(x)), x * x
    far = tl.where(x < 0, -1.0, 1.0) * (1 - decay) / (1 + decay)
    near = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))  # There, `1 - decay` loses its digits.
    tanh = tl.where(square < 1 / 25, near, far)
    tl.store(at, tl.where(tl.abs(x) < float("inf"), cap * tanh, float("nan")), columns < width)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    rows, width = logits.shape
    launch(_soft_cap, (rows, cdiv(width, 1024)), logits, logits.stride(0), width, float(cap), 1024)
    return logits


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
