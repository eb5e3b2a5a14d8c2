"""Gated DeltaNet for rounds of several tokens, in one launch."""

from typing import Any

import triton.language as tl

from enfilade.kernels.triton.delta_parts import find_sequence, gate, make_inputs, replay, run_token
from enfilade.kernels.triton.launching import await_inputs, kernel, launch

ROUND_TILE = 4
ROUND_WARPS = 4


@kernel("x", "out", "qkv", "read", "taps", "norm", "matrix", "ring", "matrix_stride", "ring_stride")
def _delta_round(
    x: tl.tensor, out: tl.tensor, qkv: tl.tensor, gates: tl.tensor, read: tl.tensor, taps: tl.tensor, rates: tl.tensor,
    step_bias: tl.tensor, norm: tl.tensor, eps: tl.tensor, matrix: tl.tensor, position: tl.tensor, pending: tl.tensor,
    ring: tl.tensor, matrix_stride: tl.tensor, position_stride: tl.tensor, pending_stride: tl.tensor,
    ring_stride: tl.tensor, rows: tl.tensor, offsets: tl.tensor, firsts: tl.tensor, counts: tl.tensor, width: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TAPS: tl.constexpr,
    RING: tl.constexpr, DIMS: tl.constexpr, PENDING: tl.constexpr, TILE: tl.constexpr, INVARIANT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A whole round, with S in registers. Phases exchange tokens through the scratch.

    Heads that share a key head write the same keys there.
    """
    head, dims, tile = tl.program_id(0), tl.arange(0, DIMS), tl.arange(0, TILE)
    await_inputs(PDL)
    row, offset, first, count = find_sequence(rows, offsets, firsts, counts, tl.program_id(1))
    ring += row * ring_stride
    if count > 0:
        cells = matrix + row * matrix_stride + (head * K + dims[:, None]) * V + dims[None, :]
        inside = (dims < K)[:, None] & (dims < V)[None, :]
        state = tl.load(cells, inside, 0.0)
        mark, records = position + row * position_stride + head, pending + row * pending_stride
        records += head * PENDING * (K + V + 1)
        accepted = tl.minimum(first - tl.load(mark), PENDING)
        for start in range(0, count, TILE):
            make_inputs(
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
        gate(
            x, ring, norm, read, out, offset, start + tile, first, count, width, head, eps, KEY_HEADS, HEADS, K, V,
            RING, DIMS, INVARIANT,
        )  # fmt: skip


def run_round(grid: tuple[int, int], *arguments: Any) -> None:
    launch(_delta_round, grid, *arguments, ROUND_TILE, num_warps=ROUND_WARPS, num_stages=1)
