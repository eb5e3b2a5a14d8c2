"""What Gated DeltaNet's kernels share. Nothing here is a matmul, so it serves Volta too.

A program takes one head of one sequence. `make_inputs` makes the recurrence's inputs for a tile of tokens, and `gate`
turns what the recurrence read into the output.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.reference import delta
from enfilade.kernels.triton.sums import folded_sum, row_sum

L2_EPS = tl.constexpr(delta.L2_EPS)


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
def log_decay(a: tl.tensor, rate: tl.tensor) -> tl.tensor:
    return -rate * tl.where(a > 20, a, tl.log(1 + tl.exp(a)))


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
def make_inputs(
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
    tl.store(target + 1, log_decay(a, tl.load(rates + head)), t < count)


@triton.jit
def gate(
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
