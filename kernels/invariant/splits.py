"""Where attention cuts its keys, and how the splits are merged, for both GPU backends.

Cuts are at fixed positions: every 256 up to 8,192, and from there 16 for each doubling of the context. A split is an
online softmax from a fresh state, with `acc`, `m_i` and `l_i` as in `online_softmax.py`. Splits are merged one after
another, from the first. One in which a row sees no key changes none of its bits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Batch
from enfilade.kernels.triton.attention import FEW_SEQUENCES
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two
from enfilade.kernels.triton.online_softmax import LOWEST, empty_softmax, normalised, row_offsets, window_start

MIN_BITS, DOUBLING_BITS = tl.constexpr(8), tl.constexpr(4)
"""The logarithms of the shortest split's keys, and of the splits in each doubling."""
MIN_KEYS, PER_DOUBLING = tl.constexpr(2**MIN_BITS.value), tl.constexpr(2**DOUBLING_BITS.value)
MAX_SCRATCH_BYTES = 128 * 2**20
"""A batch whose splits could need more takes them in turn, as a prefill does."""


def most_splits(context: int, window: int, tokens: int) -> int:
    """The most splits that a sequence's `tokens` can see."""
    bits = max((context - 1).bit_length() - 1 - DOUBLING_BITS.value, MIN_BITS.value)
    in_context = ((bits - MIN_BITS.value) << DOUBLING_BITS.value) + ((context - 1) >> bits) + 1
    return min(in_context, cdiv(window + tokens, MIN_KEYS.value) + 1) if window else in_context


@triton.jit
def split_of(position: tl.tensor) -> tl.tensor:
    # A float's exponent is the logarithm. The shift drops the digits that a float might round.
    logarithm = ((position >> MIN_BITS).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    doublings = tl.maximum(logarithm - DOUBLING_BITS, 0)
    return (doublings << DOUBLING_BITS) + (position >> (MIN_BITS + doublings))


@triton.jit
def start_of(split: tl.tensor) -> tl.tensor:
    doublings = tl.maximum((split >> DOUBLING_BITS) - 1, 0)
    return (split - (doublings << DOUBLING_BITS)) << (MIN_BITS + doublings)


@triton.jit
def is_cut(position: tl.tensor) -> tl.tensor:
    """Whether a split other than the first starts here."""
    lowest_bit = position & -position
    return (lowest_bit >= MIN_KEYS) & (position // (2 * PER_DOUBLING) < lowest_bit)


@triton.jit
def seen_splits(first: tl.tensor, count: tl.tensor, WINDOW: tl.constexpr) -> tl.tuple:
    """The first split that a sequence's tokens see, and how many they see."""
    first_split = split_of(first * 0 + window_start(first, WINDOW))
    return first_split, tl.where(count > 0, split_of(first + count - 1) + 1 - first_split, 0)


@triton.jit
def merge(total: tl.tuple, split: tl.tuple) -> tl.tuple:
    total_acc, total_m, total_l = total
    acc, m_i, l_i = split
    m_new = tl.maximum(total_m, m_i)
    old, new = tl.exp2(total_m - m_new), tl.exp2(m_i - m_new)
    return tl.fma(acc, new[:, None], total_acc * old[:, None]), m_new, tl.fma(l_i, new, total_l * old)


@kernel("split_acc", "split_stats", "out")
def _merge_splits(
    split_acc: tl.tensor, split_stats: tl.tensor, out: tl.tensor, offsets: tl.tensor, firsts: tl.tensor,
    counts: tl.tensor, first_sequence: tl.tensor, max_splits: tl.tensor, max_rows: tl.tensor, sinks: tl.tensor,
    WINDOW: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a part of a wide head. It loads several splits at once, and then merges them in turn."""
    PARTS: tl.constexpr = (HEAD_SIZE - 1) // BLOCK_D + 1
    head, sequence = tl.program_id(0) // PARTS, first_sequence + tl.program_id(2)
    q_rows = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    dims = tl.program_id(0) % PARTS * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    first_row = (tl.program_id(2) * KV_HEADS + head) * max_splits * max_rows + q_rows
    await_inputs(PDL)
    offset, count = tl.load(offsets + sequence), tl.load(counts + sequence)
    slots = tl.load(offsets + sequence + 1) - offset
    _, num_splits = seen_splits(tl.load(firsts + sequence), count, WINDOW)
    total = empty_softmax(BLOCK_M, BLOCK_D)
    for start in range(0, num_splits, BLOCK_SPLITS):
        loaded: tl.tuple = ()
        for i in tl.static_range(BLOCK_SPLITS):
            at, valid = first_row + (start + i) * max_rows, (start + i < num_splits) & (q_rows < count * GROUP)
            acc = tl.load(split_acc + at[:, None] * HEAD_SIZE + dims, valid[:, None] & (dims < HEAD_SIZE), 0.0)
            m_i, l_i = tl.load(split_stats + 2 * at, valid, LOWEST), tl.load(split_stats + 2 * at + 1, valid, 0.0)
            loaded += ((acc, m_i, l_i),)
        for i in tl.static_range(BLOCK_SPLITS):
            total = merge(total, loaded[i])
    offs = row_offsets(offset, head, q_rows, KV_HEADS, GROUP, HEAD_SIZE) + dims
    result = normalised(total, sinks, head * GROUP + q_rows % GROUP)
    tl.store(out + offs, result, (q_rows < slots * GROUP)[:, None] & (dims < HEAD_SIZE))


def split_scratch(q: Tensor, sequences: int, kv_heads: int, splits: int, q_rows: int) -> tuple[Tensor, Tensor] | None:
    """Room for each split's `acc`, and for its `m_i` and `l_i`, unless that is too much.

    A sequence's splits are numbered from the first that it sees.
    """
    shape = sequences, kv_heads, splits, q_rows
    if sequences * kv_heads * splits * q_rows * (q.shape[2] + 2) * 4 > MAX_SCRATCH_BYTES:
        return None
    return q.new_empty(*shape, q.shape[2], dtype=torch.float32), q.new_empty(*shape, 2, dtype=torch.float32)


def _merge_tiles(sequences: int) -> tuple[int, int, int]:
    """The splits and the rows that a program loads at once, and its warps."""
    return (24, 1, 4) if sequences <= FEW_SEQUENCES else (8, 4, 4)


def merge_splits(
    scratch: tuple[Tensor, Tensor], out: Tensor, batch: Batch, first_sequence: int, window: int, sinks: Tensor | None
) -> None:
    sequences, kv_heads, splits, q_rows, size = scratch[0].shape
    block_splits, block_rows, warps = _merge_tiles(sequences)
    dims = min(max(power_of_two(size), 16), 128)
    launch(
        _merge_splits, (kv_heads * cdiv(size, dims), cdiv(q_rows, block_rows), sequences), *scratch, out,
        batch.plan.offsets, batch.first, batch.counts, first_sequence, splits, q_rows, sinks, window, kv_heads,
        out.shape[1] // (kv_heads * size), size, dims, block_splits, block_rows, num_warps=warps, num_stages=1,
    )  # fmt: skip
