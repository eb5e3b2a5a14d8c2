"""DeepSeek-V4's ring buffers: each token's position in its sequence, the norm and RoPE, and a prefill's writes."""

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels import layouts
from enfilade.kernels.layouts import Batch, Tokens
from enfilade.kernels.triton.launching import await_inputs, kernel, launch, power_of_two
from enfilade.kernels.triton.packing import ROTARY
from enfilade.kernels.triton.sums import row_sum

SPARE_ROW = tl.constexpr(layouts.SPARE_ROW)


@kernel()
def _locate(
    row_ids: tl.tensor, offsets: tl.tensor, counts: tl.tensor, rows: tl.tensor, before: tl.tensor, after: tl.tensor,
    num_tokens: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    i = tl.program_id(0)
    await_inputs(PDL)
    row, offset, count = tl.load(row_ids + i), tl.load(offsets + i), tl.load(counts + i)
    span = tl.where(i == tl.num_programs(0) - 1, num_tokens, tl.load(offsets + i + 1)) - offset
    for start in range(0, span, BLOCK):
        j = start + tl.arange(0, BLOCK)
        tl.store(rows + offset + j, tl.where(j < count, row, SPARE_ROW), j < span)
        tl.store(before + offset + j, tl.where(j < count, j, 0), j < span)
        tl.store(after + offset + j, tl.maximum(count - j - 1, 0), j < span)


def locate(batch: Batch) -> Tokens:
    plan = batch.plan
    rows, before, after = plan.rows.new_empty(3, plan.num_tokens).unbind()
    launch(_locate, (len(plan.rows),), plan.rows, plan.offsets, batch.counts, rows, before, after, plan.num_tokens, 512)
    return Tokens(rows, batch.positions, before, after, plan.num_rounds * plan.width)


@triton.jit
def load_angles(cos_sin_cache: tl.tensor, position: tl.tensor, ROWS: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """For each pair of channels: the cosine, the sine, and whether it turns."""
    pairs = tl.broadcast_to(tl.arange(0, SIZE // 2)[None, :] - (SIZE - ROTARY) // 2, (ROWS, SIZE // 2))
    cosines, turns = cos_sin_cache + position.to(tl.int64) * ROTARY + pairs, pairs >= 0
    return tl.load(cosines, turns, 0.0), tl.load(cosines + ROTARY // 2, turns, 0.0), turns


@triton.jit
def rotate(x: tl.tensor, angles: tl.tuple) -> tl.tensor:
    cos, sin, turns = angles
    a, b = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2))
    return tl.join(tl.where(turns, a * cos - b * sin, a), tl.where(turns, a * sin + b * cos, b)).reshape(x.shape)


@triton.jit
def rms(x: tl.tensor, eps: tl.tensor, INVARIANT: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(row_sum(x * x, INVARIANT)[:, None] / x.shape[1] + eps)


@triton.jit
def make_key(x: tl.tensor, gains: tl.tensor, eps: tl.tensor, angles: tl.tuple, INVARIANT: tl.constexpr) -> tl.tensor:
    """Norm and rotate [1, size], and round to the gains' type after each."""
    normed = (rms(x.to(tl.float32), eps, INVARIANT) * gains.to(tl.float32)).to(gains.dtype)
    return rotate(normed.to(tl.float32), angles).to(gains.dtype)


@triton.jit
def ring_slot(
    ring: tl.tensor, row: tl.tensor, position: tl.tensor, RING: tl.constexpr, STRIDE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    return ring + row.to(tl.int64) * STRIDE + position % RING * WIDTH


@kernel("values", "ring", "stride")
def _extend_ring(
    values: tl.tensor, ring: tl.tensor, rows: tl.tensor, positions: tl.tensor, after: tl.tensor, stride: tl.tensor,
    direct: tl.tensor, RING: tl.constexpr, RING_STRIDE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = direct + tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(PDL)
    row, position = tl.load(rows + token), tl.load(positions + token)
    if (row != SPARE_ROW) & (tl.load(after + token) < RING):
        entry = tl.load(values + token * stride + columns, columns < WIDTH)
        tl.store(ring_slot(ring, row, position, RING, RING_STRIDE, WIDTH) + columns, entry, columns < WIDTH)


def extend_ring(ring: Tensor, values: Tensor, tokens: Tokens) -> None:
    count, width = values.shape
    direct = tokens.direct
    if direct < count:
        launch(
            _extend_ring, (count - direct,), values, ring, tokens.rows, tokens.positions, tokens.after,
            values.stride(0), direct, ring.shape[1], ring.stride(0), width, power_of_two(width), num_warps=2,
        )  # fmt: skip
