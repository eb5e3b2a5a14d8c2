"""Gated DeltaNet for rounds of one token, which read the state S but seldom write it.

One token needs only `k @ S` and `q @ S`. The recurrence is linear in S, so the tokens that the stored S lacks can be
applied to those two vectors. A head stores S once in `DELTA_LAG` steps. Heads take turns, so all steps cost the same.

A program takes one head of one sequence. Its time is mostly waits for memory, so it asks for all that it needs at once.
"""

from typing import Any

import triton
import triton.language as tl

from enfilade.kernels.layouts import DELTA_LAG
from enfilade.kernels.triton.delta_parts import L2_EPS, find_sequence, log_decay, replay
from enfilade.kernels.triton.launching import await_inputs, kernel, launch

WARPS = 4


@triton.jit
def _convolve(
    x: tl.tensor, ring: tl.tensor, taps: tl.tensor, channels: tl.tensor, real: tl.tensor, first: tl.tensor,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The token's own inputs, and their convolution with the ring's after SiLU."""
    own, total = tl.load(x + channels, real, 0.0), tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        at = first - (TAPS - 1 - tap)
        inputs = own if tap == TAPS - 1 else tl.load(ring + at % RING * CHANNELS + channels, real & (at >= 0), 0.0)
        total += inputs.to(tl.float32) * tl.load(taps + tap * CHANNELS + channels, real, 0.0).to(tl.float32)
    return own, total * tl.sigmoid(total)


@triton.jit
def _load_pending(
    records: tl.tensor, count: tl.tensor, dims: tl.tensor, K: tl.constexpr, V: tl.constexpr, LAG: tl.constexpr
) -> tl.tuple:
    """Up to `LAG` tokens turn S into `decay * S + keys.T @ changes`."""
    i = tl.arange(0, LAG)
    own, real = records + i[:, None] * (K + V + 1), (i < count)[:, None]
    keys = tl.load(own + dims[None, :], real & (dims < K)[None, :], 0.0)
    changes = tl.load(own + K + dims[None, :], real & (dims < V)[None, :], 0.0)
    decay = 1.0
    for t in tl.static_range(LAG):
        own_decay = tl.load(records + t * (K + V + 1) + K + V, t < count, 1.0)
        changes *= tl.where(i < t, own_decay, 1.0)[:, None]
        decay *= own_decay
    return decay, keys, changes


@kernel("x", "out", "taps", "norm", "matrix", "ring", "matrix_stride", "ring_stride")
def _delta_step(
    x: tl.tensor, out: tl.tensor, taps: tl.tensor, rates: tl.tensor, step_bias: tl.tensor, norm: tl.tensor,
    eps: tl.tensor, matrix: tl.tensor, position: tl.tensor, pending: tl.tensor, ring: tl.tensor,
    matrix_stride: tl.tensor, position_stride: tl.tensor, pending_stride: tl.tensor, ring_stride: tl.tensor,
    rows: tl.tensor, offsets: tl.tensor, firsts: tl.tensor, counts: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    RING: tl.constexpr, DIMS: tl.constexpr, PENDING: tl.constexpr, LAG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    TYPE: tl.constexpr = x.dtype.element_ty
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    head, dims = tl.program_id(0), tl.arange(0, DIMS)
    has_key, has_value = dims < K, dims < V
    q_start = head // (HEADS // KEY_HEADS) * K
    k_start, v_start = q_start + KEY_HEADS * K, 2 * KEY_HEADS * K + head * V
    gain, rate, bias = tl.load(norm + dims, has_value, 0.0), tl.load(rates + head), tl.load(step_bias + head)
    await_inputs(PDL)
    row, offset, first, count = find_sequence(rows, offsets, firsts, counts, tl.program_id(1))
    result = tl.zeros((DIMS,), tl.float32)
    if count > 0:
        x += offset * (CHANNELS + HEADS * (V + 2))
        ring += row * ring_stride
        cells = matrix + row * matrix_stride + (head * K + dims[:, None]) * V + dims[None, :]
        inside = has_key[:, None] & has_value[None, :]
        mark = position + row * position_stride + head
        records = pending + row * pending_stride + head * PENDING * (K + V + 1)

        behind = tl.minimum(first - tl.load(mark), PENDING)
        state = tl.load(cells, inside, 0.0)
        z = tl.load(x + CHANNELS + head * V + dims, has_value, 0.0).to(tl.float32)
        b = x + CHANNELS + HEADS * V + head
        beta = tl.sigmoid(tl.load(b).to(tl.float32))
        decay = tl.exp(log_decay(tl.load(b + HEADS).to(tl.float32) + bias, rate))
        raw_query, query = _convolve(x, ring, taps, q_start + dims, has_key, first, CHANNELS, TAPS, RING)
        raw_key, key = _convolve(x, ring, taps, k_start + dims, has_key, first, CHANNELS, TAPS, RING)
        raw_value, value = _convolve(x, ring, taps, v_start + dims, has_value, first, CHANNELS, TAPS, RING)
        old_decay, old_keys, old_changes = _load_pending(records, behind, dims, K, V, LAG)

        # Heads that share a key head write the same queries and keys.
        newest = ring + first % RING * CHANNELS + dims
        tl.store(newest + q_start, raw_query, has_key)
        tl.store(newest + k_start, raw_key, has_key)
        tl.store(newest + v_start, raw_value, has_value)
        query = (query * tl.rsqrt(tl.sum(query * query) + L2_EPS)).to(TYPE).to(tl.float32)
        key = (key * tl.rsqrt(tl.sum(key * key) + L2_EPS)).to(TYPE).to(tl.float32)
        old_by_key = tl.sum(tl.sum(old_keys * key[None, :], 1)[:, None] * old_changes, 0)
        old_by_query = tl.sum(tl.sum(old_keys * query[None, :], 1)[:, None] * old_changes, 0)

        stores = (behind >= tl.minimum(LAG, PENDING)) | ((first + head) % LAG == 0)
        if stores:
            tl.debug_barrier()  # Of a small head, several warps load the same cells.
            state = replay(state, records, behind, dims, dims, K, V)
            tl.store(cells, state, inside)
        by_key, by_query = tl.sum(state * key[:, None], 0), tl.sum(state * query[:, None], 0)
        by_key = tl.where(stores, by_key, by_key * old_decay + old_by_key)
        by_query = tl.where(stores, by_query, by_query * old_decay + old_by_query)

        change = beta * (value.to(TYPE).to(tl.float32) - decay * by_key)
        y = (by_query * decay + tl.sum(query * key) * change) * K**-0.5
        result = y * tl.rsqrt(tl.sum(y * y) / V + eps) * gain * z * tl.sigmoid(z)

        tl.debug_barrier()  # Every warp has read the records that this one may replace.
        behind = tl.where(stores, 0, behind)
        record = records + behind * (K + V + 1)
        tl.store(record + dims, key, has_key)
        tl.store(record + K + dims, change, has_value)
        tl.store(record + K + V, decay)
        tl.store(mark, first - behind)
    tl.store(out + (offset * HEADS + head) * V + dims, result, has_value)


def run_step(grid: tuple[int, int], *arguments: Any) -> None:
    launch(_delta_step, grid, *arguments, DELTA_LAG, num_warps=WARPS, num_stages=1)
