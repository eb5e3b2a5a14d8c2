"""The Gated DeltaNet op, and what a prefill does before and after its recurrence. It serves Volta too."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from enfilade.kernels import backends
from enfilade.kernels.layouts import Batch, DeltaNet, DeltaState
from enfilade.kernels.triton.delta_parts import Scratch, find_sequence, gate, make_inputs
from enfilade.kernels.triton.delta_round import run_round
from enfilade.kernels.triton.delta_step import run_step
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two

PREFILL_TILE = 8
PREFILL_WARPS = 4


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
        make_inputs(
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
        gate(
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
        shared, room = (*net, *state, *strides, *sequences), state.pending.shape[2]
        # A step adds in another order than a round does, so it is not batch-invariant.
        if plan.width == 1 and not backends.chosen.invariant:
            run_step((heads, rounds), x, out, *shared, *shape, room)
        else:
            run_round((heads, rounds), x, out, *scratch(rounds * plan.width), *shared, plan.width, *shape, room)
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
