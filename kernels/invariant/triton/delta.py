"""Gated DeltaNet's prefill as the recurrence itself, with the arithmetic of a round. It serves Volta too.

Columns of S never meet, so a single warp carries a few of them through the chunk in its registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Batch, DeltaNet, DeltaState
from enfilade.kernels.triton.delta import gated_delta_with
from enfilade.kernels.triton.delta_parts import Scratch, find_sequence, replay, run_token
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two

COLUMNS = 16


@triton.jit
def _load_token(
    sources: tl.tuple, t: tl.tensor, has_key: tl.tensor, has_value: tl.tensor, CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """A token's query, key, value, beta and log decay, from the places of the first token's."""
    queries, keys, values, gates = sources
    offset = t.to(tl.int64) * CHANNELS
    query, key = tl.load(queries + offset, has_key, 0.0), tl.load(keys + offset, has_key, 0.0)
    gate = gates + t * (2 * HEADS)
    return query, key, tl.load(values + offset, has_value, 0.0), tl.load(gate), tl.load(gate + 1)


@kernel("qkv", "read", "matrix", "matrix_stride")
def _delta_recur(
    qkv: tl.tensor, gates: tl.tensor, read: tl.tensor, matrix: tl.tensor, position: tl.tensor, pending: tl.tensor,
    matrix_stride: tl.tensor, position_stride: tl.tensor, pending_stride: tl.tensor, widest: tl.tensor, rows: tl.tensor,
    offsets: tl.tensor, firsts: tl.tensor, counts: tl.tensor, CHANNELS: tl.constexpr, HEADS: tl.constexpr,
    K: tl.constexpr, V: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    KEY_CHANNELS: tl.constexpr = (CHANNELS - HEADS * V) // 2
    head, keys, values = tl.program_id(1), tl.arange(0, KEYS), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    await_inputs(PDL)
    row, offset, first, count = find_sequence(rows, offsets, firsts, counts, tl.program_id(2))
    if count > 0:
        has_key, has_value = keys < K, values < V
        cells = matrix + row * matrix_stride + (head * K + keys[:, None]) * V + values[None, :]
        state = tl.load(cells, has_key[:, None] & has_value[None, :], 0.0)
        accepted = tl.minimum(first - tl.load(position + row * position_stride + head), widest)
        records = pending + row * pending_stride + head * widest * (K + V + 1)
        state = replay(state, records, accepted, keys, values, K, V)

        token = qkv + offset * CHANNELS
        queries = token + head // (HEADS * K // KEY_CHANNELS) * K + keys
        own_values = token + 2 * KEY_CHANNELS + head * V + values
        sources = queries, queries + KEY_CHANNELS, own_values, gates + (offset * HEADS + head) * 2
        upcoming = _load_token(sources, tl.zeros_like(count), has_key, has_value, CHANNELS, HEADS)
        for t in range(count):
            query, key, value, beta, log_decay = upcoming
            upcoming = _load_token(sources, tl.minimum(t + 1, count - 1), has_key, has_value, CHANNELS, HEADS)
            state, _, seen = run_token(state, query, key.to(tl.float32), value, beta, tl.exp(log_decay), True)
            tl.store(read + ((offset + t) * HEADS + head) * V + values, seen, has_value)
        tl.store(cells, state, has_key[:, None] & has_value[None, :])


def _recur(scratch: Scratch, state: DeltaState, chunks: tuple[Tensor, ...], longest: int) -> None:
    _, heads, key_size, size = state.matrix.shape
    launch(
        _delta_recur, (cdiv(size, COLUMNS), heads, len(chunks[0])), *scratch, *state[:3],
        *(field.stride(0) for field in state[:3]), state.pending.shape[2], *chunks, scratch.qkv.shape[1], heads,
        key_size, size, power_of_two(key_size), COLUMNS, num_warps=1, num_stages=1,
    )  # fmt: skip


def gated_delta(x: Tensor, net: DeltaNet, state: DeltaState, batch: Batch) -> Tensor:
    return gated_delta_with(_recur, x, net, state, batch)
