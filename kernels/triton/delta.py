"""Gated DeltaNet: all of a round in one kernel, and what a prefill does before and after its recurrence.

A program takes one head of one sequence. `_make_inputs` makes the recurrence's inputs for a tile of tokens, and `_gate`
turns what the recurrence read into the output. Nothing here is a matmul, so it serves Volta too.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Batch, DeltaNet, DeltaState
from enfilade.kernels.reference import delta
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two
from enfilade.kernels.triton.sums import folded_sum, row_sum

L2_EPS = tl.constexpr(delta.L2_EPS)
ROUND_TILE = 4
ROUND_WARPS = 4
PREFILL_TILE = 8
PREFILL_WARPS = 4


class Scratch(NamedTuple):
    """The recurrence's inputs and output, for each token."""

    qkv: Tensor
    """[tokens, channels]: queries and keys of length 1, and values."""
    gates: Tensor
    """float32 [tokens, heads, 2]: beta, and the logarithm of the decay."""
    read: Tensor
    """float32 [tokens, heads, value size]: `q @ S`."""


@triton.jit
def find_sequence(
    rows: tl.tensor, offsets: tl.tensor, firsts: tl.tensor, counts: tl.tensor, sequence: tl.tensor
) -> tl.tuple:
    """A sequence's row, first token slot, first position and real tokens."""
    row, offset = tl.load(rows + sequence).to(tl.int64), tl.load(offsets + sequence).to(tl.int64)
    return row, offset, tl.load(firsts + sequence), tl.load(counts + sequence)


@triton.jit
def _advance(state: tl.tensor, key: tl.tensor, change: tl.tensor, decay: tl.tensor) -> tl.tensor:
    return tl.fma(key[:, None], change[None, :], state * decay)


@triton.jit
def run_token(
    state: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor, beta: tl.tensor, decay: tl.tensor,
    INVARIANT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """One step of the recurrence, for some columns of S. Returns them, the token's delta, and what its query reads."""
    change = beta * (value - decay * folded_sum(state * key[:, None], 0, INVARIANT))
    state = _advance(state, key, change, decay)
    return state, change, folded_sum(state * query[:, None], 0, INVARIANT)


@triton.jit
def replay(
    state: tl.tensor, records: tl.tensor, count: tl.tensor, keys: tl.tensor, values: tl.tensor, K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Apply a head's first `count` pending tokens to the columns `values` of its state."""
    for t in range(count):
        record = records + t * (K + V + 1)
        key, change = tl.load(record + keys, keys < K, 0.0), tl.load(record + K + values, values < V, 0.0)
        state = _advance(state, key, change, tl.load(record + K + V))
    return state


@triton.jit
def _convolve(
    x: tl.tensor, ring: tl.tensor, taps: tl.tensor, qkv: tl.tensor, t: tl.tensor, first: tl.tensor, count: tl.tensor,
    start: tl.tensor, SIZE: tl.constexpr, UNIT: tl.constexpr, STRIDE: tl.constexpr, CHANNELS: tl.constexpr,
    TAPS: tl.constexpr, RING: tl.constexpr, DIMS: tl.constexpr, INVARIANT: tl.constexpr,
) -> None:  # fmt: skip
    """The convolution and SiLU of `SIZE` channels, for the tokens `t` of the sequence that starts at `x`."""
    dims = tl.broadcast_to(tl.arange(0, DIMS)[None, :], (t.shape[0], DIMS))  # The taps then need no other layout.
    channels, real = start + dims, (t < count) & (dims < SIZE)
    total = tl.zeros((t.shape[0], DIMS), tl.float32)
    for tap in tl.static_range(TAPS):
        at = t - (TAPS - 1 - tap)
        source = tl.where(at >= 0, x + at.to(tl.int64) * STRIDE, ring + (first + at) % RING * CHANNELS)
        inputs = tl.load(source + channels, real & (first + at >= 0), 0.0).to(tl.float32)
        total += inputs * tl.load(taps + tap * CHANNELS + channels, dims < SIZE, 0.0).to(tl.float32)
    total *= tl.sigmoid(total)
    if UNIT:
        total *= tl.rsqrt(row_sum(total * total, INVARIANT)[:, None] + L2_EPS)
    tl.store(qkv + t.to(tl.int64) * CHANNELS + channels, total, real)


@triton.jit
def _make_inputs(
    x: tl.tensor, ring: tl.tensor, taps: tl.tensor, rates: tl.tensor, step_bias: tl.tensor, qkv: tl.tensor,
    gates: tl.tensor, offset: tl.tensor, t: tl.tensor, first: tl.tensor, count: tl.tensor, head: tl.tensor,
    with_keys: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    TAPS: tl.constexpr, RING: tl.constexpr, DIMS: tl.constexpr, INVARIANT: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    STRIDE: tl.constexpr = CHANNELS + HEADS * (V + 2)
    where = (x + offset * STRIDE, ring, taps, qkv + offset * CHANNELS, t[:, None], first, count)
    key_head = head // (HEADS // KEY_HEADS)
    if with_keys:
        _convolve(*where, key_head * K, K, True, STRIDE, CHANNELS, TAPS, RING, DIMS, INVARIANT)
        _convolve(*where, (KEY_HEADS + key_head) * K, K, True, STRIDE, CHANNELS, TAPS, RING, DIMS, INVARIANT)
    _convolve(*where, 2 * KEY_HEADS * K + head * V, V, False, STRIDE, CHANNELS, TAPS, RING, DIMS, INVARIANT)
    b = x + (offset + t) * STRIDE + CHANNELS + HEADS * V + head
    a = tl.load(b + HEADS, t < count, 0.0).to(tl.float32) + tl.load(step_bias + head)
    target = gates + ((offset + t) * HEADS + head) * 2
    tl.store(target, tl.sigmoid(tl.load(b, t < count, 0.0).to(tl.float32)), t < count)
    tl.store(target + 1, -tl.load(rates + head) * tl.where(a > 20, a, tl.log(1 + tl.exp(a))), t < count)


@triton.jit
def _gate(
    x: tl.tensor, ring: tl.tensor, norm: tl.tensor, read: tl.tensor, out: tl.tensor, offset: tl.tensor, t: tl.tensor,
    first: tl.tensor, count: tl.tensor, slots: tl.tensor, head: tl.tensor, eps: tl.tensor, KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, RING: tl.constexpr, DIMS: tl.constexpr,
    INVARIANT: tl.constexpr,
) -> None:  # fmt: skip
    """The gated norm. Each head also writes the sequence's last values to the ring, and the first heads q and k."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + HEADS * V
    t, dims = t[:, None], tl.arange(0, DIMS)[None, :]
    source, offs = x + (offset + t) * (CHANNELS + HEADS * (V + 2)) + dims, ((offset + t) * HEADS + head) * V + dims
    y = tl.load(read + offs, (t < count) & (dims < V), 0.0) * K**-0.5
    z = tl.load(source + CHANNELS + head * V, (t < count) & (dims < V), 0.0).to(tl.float32)
    y *= tl.rsqrt(row_sum(y * y, INVARIANT)[:, None] / V + eps) * tl.load(norm + dims, dims < V, 0.0)
    tl.store(out + offs, tl.where(t < count, y * z * tl.sigmoid(z), 0.0), (t < slots) & (dims < V))

    target, kept = ring + (first + t) % RING * CHANNELS + dims, (t < count) & (t >= count - RING)
    for part in tl.static_range(3):
        start = (part * KEY_HEADS + head) * K if part < 2 else 2 * KEY_HEADS * K + head * V
        own = kept & (dims < K) & (head < KEY_HEADS) if part < 2 else kept & (dims < V)
        tl.store(target + start, tl.load(source + start, own), own)


@kernel("x", "out", "qkv", "read", "taps", "norm", "matrix", "ring", "matrix_stride", "ring_stride")
def _delta_round(
    x: tl.tensor, out: tl.tensor, qkv: tl.tensor, gates: tl.tensor, read: tl.tensor, taps: tl.tensor, rates: tl.tensor,
    step_bias: tl.tensor, norm: tl.tensor, eps: tl.tensor, matrix: tl.tensor, position: tl.tensor, pending: tl.tensor,
    ring: tl.tensor, matrix_stride: tl.tensor, position_stride: tl.tensor, pending_stride: tl.tensor,
    ring_stride: tl.tensor, rows: tl.tensor, offsets: tl.tensor, firsts: tl.tensor, counts: tl.tensor, width: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    RING: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A whole round, with S in registers. Phases exchange tokens through the scratch.

    Heads that share a key head write the same keys there.
    """
    WIDEST: tl.constexpr = RING - TAPS + 1
    head, dims, tile = tl.program_id(0), tl.arange(0, DIMS), tl.arange(0, TILE)
    await_inputs(PDL)
    row, offset, first, count = find_sequence(rows, offsets, firsts, counts, tl.program_id(1))
    ring += row * ring_stride
    if count > 0:
        cells = matrix + row * matrix_stride + (head * K + dims[:, None]) * V + dims[None, :]
        inside = (dims < K)[:, None] & (dims < V)[None, :]
        state = tl.load(cells, inside, 0.0)
        mark, records = position + row * position_stride + head, pending + row * pending_stride
        records += head * WIDEST * (K + V + 1)
        accepted = tl.minimum(first - tl.load(mark), WIDEST)
        for start in range(0, count, TILE):
            _make_inputs(
                x, ring, taps, rates, step_bias, qkv, gates, offset, start + tile, first, count, head, True, KEY_HEADS,
                HEADS, K, V, TAPS, RING, DIMS, INVARIANT,
            )  # fmt: skip
        state = replay(state, records, accepted, dims, dims, K, V)
        tl.store(cells, state, inside)
        tl.debug_barrier()
        tl.store(mark, first)
        for t in range(count):
            token = qkv + (offset + t) * (2 * KEY_HEADS * K + HEADS * V)
            q = token + head // (HEADS // KEY_HEADS) * K + dims
            query, key = tl.load(q, dims < K, 0.0), tl.load(q + KEY_HEADS * K, dims < K, 0.0).to(tl.float32)
            value = tl.load(token + 2 * KEY_HEADS * K + head * V + dims, dims < V, 0.0)
            at, record = (offset + t) * HEADS + head, records + t * (K + V + 1)
            beta, decay = tl.load(gates + 2 * at), tl.exp(tl.load(gates + 2 * at + 1))
            state, change, seen = run_token(state, query, key, value, beta, decay, INVARIANT)
            tl.store(read + at * V + dims, seen, dims < V)
            tl.store(record + dims, key, dims < K)
            tl.store(record + K + dims, change, dims < V)
            tl.store(record + K + V, decay)
        tl.debug_barrier()
    for start in range(0, width, TILE):
        _gate(
            x, ring, norm, read, out, offset, start + tile, first, count, width, head, eps, KEY_HEADS, HEADS, K, V,
            RING, DIMS, INVARIANT,
        )  # fmt: skip


@kernel("x", "qkv", "taps", "ring", "ring_stride")
def _delta_mix(
    x: tl.tensor, qkv: tl.tensor, gates: tl.tensor, taps: tl.tensor, rates: tl.tensor, step_bias: tl.tensor,
    ring: tl.tensor, ring_stride: tl.tensor, rows: tl.tensor, offsets: tl.tensor, firsts: tl.tensor, counts: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    RING: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    head, start = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * TILE
    await_inputs(PDL)
    row, offset, first, count = find_sequence(rows, offsets, firsts, counts, tl.program_id(1))
    if start < count:
        _make_inputs(
            x, ring + row * ring_stride, taps, rates, step_bias, qkv, gates, offset, start + tl.arange(0, TILE), first,
            count, head, head % (HEADS // KEY_HEADS) == 0, KEY_HEADS, HEADS, K, V, TAPS, RING, DIMS, INVARIANT,
        )  # fmt: skip


@kernel("x", "out", "read", "norm", "ring", "ring_stride")
def _delta_gate(
    x: tl.tensor, out: tl.tensor, read: tl.tensor, norm: tl.tensor, eps: tl.tensor, position: tl.tensor,
    ring: tl.tensor, position_stride: tl.tensor, ring_stride: tl.tensor, rows: tl.tensor, offsets: tl.tensor,
    firsts: tl.tensor, counts: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, TAPS: tl.constexpr, RING: tl.constexpr, DIMS: tl.constexpr, TILE: tl.constexpr,
    INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    head, start, sequence = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * TILE, tl.program_id(1)
    await_inputs(PDL)
    row, offset, first, count = find_sequence(rows, offsets, firsts, counts, sequence)
    slots = tl.load(offsets + sequence + 1) - offset
    if start < slots:
        _gate(
            x, ring + row * ring_stride, norm, read, out, offset, start + tl.arange(0, TILE), first, count, slots, head,
            eps, KEY_HEADS, HEADS, K, V, RING, DIMS, INVARIANT,
        )  # fmt: skip
        tl.store(position + row * position_stride + head, first + count, (start == 0) & (count > 0))


Recurrence = Callable[[Scratch, DeltaState, tuple[Tensor, ...], int], None]
"""Takes the chunks' rows, offsets, first positions and counts, and the longest chunk. Replays pending tokens first."""


def gated_delta_with(recur: Recurrence, x: Tensor, net: DeltaNet, state: DeltaState, batch: Batch) -> Tensor:
    """The op, with a backend's own recurrence for prefill chunks."""
    _, heads, key_size, size = state.matrix.shape
    taps, channels = net.taps.shape
    plan = batch.plan
    key_heads = (channels - heads * size) // (2 * key_size)
    dims = power_of_two(max(key_size, size))
    shape = key_heads, heads, key_size, size, taps, state.ring.shape[1], dims
    x, out = x.contiguous(), x.new_empty(x.shape[0], heads * size)
    strides = [field.stride(0) for field in state]
    sequences = (plan.rows, plan.offsets, batch.first, batch.counts)

    def scratch(tokens: int) -> Scratch:
        gates, read = (x.new_empty(tokens, heads, width, dtype=torch.float32) for width in (2, size))
        return Scratch(x.new_empty(tokens, channels), gates, read)

    if rounds := plan.num_rounds:
        launch(
            _delta_round, (heads, rounds), x, out, *scratch(rounds * plan.width), *net, *state, *strides, *sequences,
            plan.width, *shape, ROUND_TILE, num_warps=ROUND_WARPS, num_stages=1,
        )  # fmt: skip
    if plan.max_chunk:
        chunks = tuple(column[rounds:] for column in sequences)
        own = scratch(x.shape[0])
        grid = cdiv(plan.max_chunk, PREFILL_TILE) * heads, chunks[0].shape[0]
        launch(
            _delta_mix, grid, x, own.qkv, own.gates, net.taps, net.rates, net.step_bias, state.ring, strides[3],
            *chunks, *shape, PREFILL_TILE, num_warps=PREFILL_WARPS,
        )  # fmt: skip
        recur(own, state, chunks, plan.max_chunk)
        launch(
            _delta_gate, grid, x, out, own.read, net.norm, net.eps, state.position, state.ring, *strides[1::2], *chunks,
            *shape, PREFILL_TILE, num_warps=PREFILL_WARPS,
        )  # fmt: skip
    return out
