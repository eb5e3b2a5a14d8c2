"""Gated DeltaNet's recurrence over a prefill chunk, as matmuls on blocks of tokens.

Let G be the running sum of a block's log decays, D[i, j] = exp(G[i] - G[j]) for j <= i, and S the state before it. Each
delta depends on those before it, and together they solve a triangular system:

    deltas = inverse(I + beta * below_diagonal(D * k @ k.T)) @ (beta * (v - exp(G) * k @ S))
    read = exp(G) * q @ S + (D * q @ k.T) @ deltas

The two square matrices need no S, so one kernel makes them for all blocks at once, and a second carries S through the
blocks. S and the sums are float32, and the matmuls' operands have the activations' type. The inverse is the exception,
and is the sum of two such matrices: where a token repeats, its rows nearly cancel, and their errors would add up.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Batch, DeltaNet, DeltaState
from enfilade.kernels.triton.delta import gated_delta_with
from enfilade.kernels.triton.delta_parts import Scratch, find_sequence, replay
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two


class Tiles(NamedTuple):
    tokens: int
    columns: int
    """Of S, for one program."""
    warps: int
    stages: int


# Run any other tiles on Hopper first: with 32 columns and one stage, ptxas 12.8 gives the matmuls wrong addresses.
TILES = Tiles(64, 64, 4, 2)
FLOAT32_TILES = Tiles(16, 16, 4, 1)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return tl.dot(a.to(TYPE), b.to(TYPE), input_precision="ieee")


@triton.jit
def _rest(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The error of rounding x to `TYPE`."""
    return x - x.to(TYPE).to(tl.float32)


@triton.jit
def _fine_dot(a: tl.tensor, b: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return _dot(_rest(a, TYPE), b, TYPE) + _dot(a, _rest(b, TYPE), TYPE) + _dot(a, b, TYPE)


@triton.jit
def _invert(below: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The inverse of I + `below`, built from diagonal blocks that double in size. A power series would overflow."""
    i, j = tl.arange(0, below.shape[0])[:, None], tl.arange(0, below.shape[0])[None, :]
    inverse, size = tl.where(i == j, 1.0, tl.where(i // 2 == j // 2, -below, 0.0)), 2
    while size < below.shape[0]:
        between = tl.where(((i ^ j) >= size) & ((i ^ j) < 2 * size), below, 0.0)
        inverse -= _fine_dot(_fine_dot(inverse, between, TYPE), inverse, TYPE)
        size *= 2
    return inverse


@triton.jit
def _queries_and_keys(
    qkv: tl.tensor, tokens: tl.tensor, real: tl.tensor, head: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, KEYS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    keys = tl.arange(0, KEYS)[None, :]
    q = qkv + tokens[:, None] * (2 * KEY_HEADS * K + HEADS * V) + head // (HEADS // KEY_HEADS) * K + keys
    inside = real[:, None] & (keys < K)
    return tl.load(q, inside, 0.0), tl.load(q + KEY_HEADS * K, inside, 0.0)


@kernel("qkv", "squares")
def _delta_solve(
    qkv: tl.tensor, gates: tl.tensor, squares: tl.tensor, totals: tl.tensor, rows: tl.tensor, offsets: tl.tensor,
    firsts: tl.tensor, counts: tl.tensor, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr,
    V: tl.constexpr, KEYS: tl.constexpr, TOKENS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Store each token's G in `totals`. `squares` gets its rows of the inverse, its rounding error, and the scores."""
    TYPE: tl.constexpr = qkv.dtype.element_ty
    head, start, i = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * TOKENS, tl.arange(0, TOKENS)
    await_inputs(PDL)
    _, offset, _, count = find_sequence(rows, offsets, firsts, counts, tl.program_id(1))
    if start < count:
        tokens, real = offset + start + i, start + i < count
        q, k = _queries_and_keys(qkv, tokens, real, head, KEY_HEADS, HEADS, K, V, KEYS)
        at = tokens * HEADS + head
        beta, total = tl.load(gates + 2 * at, real, 0.0), tl.cumsum(tl.load(gates + 2 * at + 1, real, 0.0))
        tl.store(totals + at, total, real)
        decays = tl.exp(tl.where(i[:, None] >= i[None, :], total[:, None] - total[None, :], -float("inf")))
        target = squares + at[:, None] * 3 * TOKENS + i[None, :]
        tl.store(target + 2 * TOKENS, decays * _dot(q, tl.trans(k), TYPE), real[:, None])
        below = tl.where(i[:, None] > i[None, :], beta[:, None] * decays * _dot(k, tl.trans(k), TYPE), 0.0)
        inverse = _invert(below, TYPE) * beta[None, :]
        tl.store(target, inverse, real[:, None])
        tl.store(target + TOKENS, _rest(inverse, TYPE), real[:, None])


@kernel("qkv", "squares", "read", "matrix", "matrix_stride")
def _delta_scan(
    qkv: tl.tensor, squares: tl.tensor, totals: tl.tensor, read: tl.tensor, matrix: tl.tensor, position: tl.tensor,
    pending: tl.tensor, matrix_stride: tl.tensor, position_stride: tl.tensor, pending_stride: tl.tensor,
    widest: tl.tensor, rows: tl.tensor, offsets: tl.tensor, firsts: tl.tensor, counts: tl.tensor,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, KEYS: tl.constexpr,
    TOKENS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program carries some columns of one head's S."""
    TYPE: tl.constexpr = qkv.dtype.element_ty
    head, values = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    i, keys = tl.arange(0, TOKENS), tl.arange(0, KEYS)
    await_inputs(PDL)
    row, offset, first, count = find_sequence(rows, offsets, firsts, counts, tl.program_id(2))
    if count > 0:
        cells = matrix + row * matrix_stride + (head * K + keys[:, None]) * V + values[None, :]
        inside = (keys < K)[:, None] & (values < V)[None, :]
        accepted = tl.minimum(first - tl.load(position + row * position_stride + head), widest)
        records = pending + row * pending_stride + head * widest * (K + V + 1)
        state = replay(tl.load(cells, inside, 0.0), records, accepted, keys, values, K, V)
        for start in range(0, count, TOKENS):
            tokens, real = offset + start + i, start + i < count
            at, own = tokens * HEADS + head, real[:, None] & (values < V)[None, :]
            q, k = _queries_and_keys(qkv, tokens, real, head, KEY_HEADS, HEADS, K, V, KEYS)
            source = qkv + tokens[:, None] * (2 * KEY_HEADS * K + HEADS * V) + 2 * KEY_HEADS * K + head * V
            v, total = tl.load(source + values[None, :], own, 0.0), tl.load(totals + at, real, 0.0)[:, None]
            last = tl.load(totals + (offset + tl.minimum(start + TOKENS, count) - 1) * HEADS + head)
            square = squares + at[:, None] * 3 * TOKENS + i[None, :]
            inverse, rest = tl.load(square, real[:, None], 0.0), tl.load(square + TOKENS, real[:, None], 0.0)
            scores = tl.load(square + 2 * TOKENS, real[:, None], 0.0)
            residual = v - tl.exp(total) * _dot(k, state, TYPE)
            deltas = _dot(rest, residual, TYPE) + _dot(inverse, residual, TYPE)
            seen = tl.exp(total) * _dot(q, state, TYPE) + _dot(scores, deltas, TYPE)
            tl.store(read + at[:, None] * V + values[None, :], seen, own)
            state = state * tl.exp(last) + _dot(tl.trans(k), deltas * tl.exp(last - total), TYPE)
        tl.store(cells, state, inside)


def _recur(scratch: Scratch, state: DeltaState, chunks: tuple[Tensor, ...], longest: int) -> None:
    qkv, gates, read = scratch
    _, heads, key_size, size = state.matrix.shape
    count = chunks[0].shape[0]
    tiles = FLOAT32_TILES if qkv.dtype == torch.float32 else TILES
    tokens, channels = qkv.shape
    key_heads = (channels - heads * size) // (2 * key_size)
    shape = key_heads, heads, key_size, size, max(power_of_two(key_size), 16), tiles.tokens
    squares = qkv.new_empty(tokens, heads, 3, tiles.tokens)
    totals = gates.new_empty(tokens, heads)
    launch(_delta_solve, (cdiv(longest, tiles.tokens) * heads, count), qkv, gates, squares, totals, *chunks, *shape)
    launch(
        _delta_scan, (cdiv(size, tiles.columns), heads, count), qkv, squares, totals, read, *state[:3],
        *(field.stride(0) for field in state[:3]), state.pending.shape[2], *chunks, *shape, tiles.columns,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


def gated_delta(x: Tensor, net: DeltaNet, state: DeltaState, batch: Batch) -> Tensor:
    return gated_delta_with(_recur, x, net, state, batch)
