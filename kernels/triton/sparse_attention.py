"""Attention over a window and compressed entries, where one key serves every head and is its own value.

A token's keys form one list: its window, then its entries. A program takes 16 heads through one *split* of that list,
which is every n-th tile. Keys, queries and results are tuples of *groups* of 64 channels, so that a packed key has one
scale in each, and the last is the rotary one. Scores are in base 2.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import KEY_GROUP, ROTARY
from enfilade.kernels.layouts import SPARE_ROW, Entries, Tokens
from enfilade.kernels.triton.launching import INTERPRETED, await_inputs, cdiv, gpu_info, kernel, launch
from enfilade.kernels.triton.sums import folded_sum

assert KEY_GROUP == ROTARY
GROUP = tl.constexpr(KEY_GROUP)
SPARE = tl.constexpr(SPARE_ROW)
LOG2_E = tl.constexpr(math.log2(math.e))
# The running maximum starts finite, so that a split with no key gives zeros and not NaN.
LOWEST = tl.constexpr(-1e30)
MAX_SPLITS = 64

# Four e4m3 codes, each sign-extended and shifted into the fields of a 16-bit number. One multiplication makes up for
# the exponent's bias, and a second applies the scale.
_WIDEN = """{{
.reg .b32 low, high, bias, zero;
mov.b32 bias, {bias}; mov.b32 zero, 0x80008000;
prmt.b32 low, $2, 0, 0x9180; prmt.b32 high, $2, 0, 0xb3a2;
shl.b32 low, low, {shift}; shl.b32 high, high, {shift};
and.b32 low, low, {fields}; and.b32 high, high, {fields};
fma.rn.{pair} low, low, bias, zero; fma.rn.{pair} high, high, bias, zero;
fma.rn.{pair} low, low, $3, zero; fma.rn.{pair} high, high, $4, zero;
mov.b32 $0, low; mov.b32 $1, high;
}}"""
TO_BFLOAT16 = tl.constexpr(_WIDEN.format(pair="bf16x2", shift=4, fields="0x87f087f0", bias="0x7b807b80"))
TO_FLOAT16 = tl.constexpr(_WIDEN.format(pair="f16x2", shift=7, fields="0xbf80bf80", bias="0x5c005c00"))


@triton.jit
def _decode(codes: tl.tensor, exponents: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A group of packed keys. The codes of NaN read as 480, but only occur under a scale that is NaN."""
    bits = tl.where(exponents == 255, 0x7FC0, exponents << 7)
    scales = (bits << 16).to(tl.float32, bitcast=True)
    if INTERPRETED or dtype == tl.float32:
        halves = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)
        values = (halves.to(tl.float32) * (scales * 256)).to(dtype)
    else:  # Impure, or the compiler unpacks once for each of the two matmuls.
        ASM: tl.constexpr = TO_FLOAT16 if dtype == tl.float16 else TO_BFLOAT16
        scales = scales.to(dtype) if dtype == tl.float16 else bits.to(tl.int16).to(dtype, bitcast=True)
        values = tl.inline_asm_elementwise(ASM, "=r,=r,r,r,r", [codes, scales], scales.dtype, is_pure=False, pack=4)
    return values


@triton.jit
def _fetch(starts: tl.tensor, seen: tl.tensor, GROUPS: tl.constexpr) -> tl.tuple:
    """A tile of keys as it is stored, with zeros for those not `seen`. If it is packed, its scales come last."""
    channels, rotary = tl.arange(0, GROUP)[None, :], starts + (GROUPS - 1) * GROUP
    scales: tl.tuple = ()
    if starts.dtype.element_ty == tl.uint8:
        rotary = rotary.to(tl.pointer_type(tl.bfloat16))
        scales = (tl.load((rotary + GROUP).to(tl.pointer_type(tl.int64)), seen, 0),)
    stored: tl.tuple = ()
    for g in tl.static_range(GROUPS - 1):
        stored += (tl.load(starts + g * GROUP + channels, seen, 0),)
    stored += (tl.load(rotary + channels, seen, 0),)
    return stored + scales


@triton.jit
def _unpack(stored: tl.tuple, GROUPS: tl.constexpr, dtype: tl.constexpr) -> tl.tuple:
    if len(stored) > GROUPS:
        keys: tl.tuple = ()
        for g in tl.static_range(GROUPS - 1):
            keys += (_decode(stored[g], (stored[GROUPS] >> 8 * g).to(tl.int32) & 255, dtype),)
        rotary = stored[GROUPS - 1]
        keys += (rotary if dtype == tl.bfloat16 else rotary.to(tl.float32).to(dtype),)
    else:
        keys = stored
    return keys


@triton.jit
def _entry_ids(list_ranks: tl.tensor, chosen: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The ids of the entries at these indices of a token's list of entries. Negative where there is no entry."""
    return list_ranks if chosen is None else tl.load(chosen + list_ranks, (list_ranks >= 0) & (list_ranks < count), -1)


@triton.jit
def _page(entry_ids: tl.tensor, inside: tl.tensor, pages: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    return entry_ids if pages is None else tl.load(pages + entry_ids // PAGE, (entry_ids >= 0) & inside, -1)


@triton.jit
def _attend_keys(state: tl.tuple, queries: tl.tuple, keys: tl.tuple, seen: tl.tensor, SCALE: tl.constexpr) -> tl.tuple:
    """Fold a tile of keys into the online softmax. A small tile's scores are summed in short chains, which overlap.

    `l_tile` keeps a sum for each column of the tile, and the caller adds them up at the end.
    """
    acc, m_i, l_tile = state
    CHAIN: tl.constexpr = 2 if l_tile.shape[1] <= 32 else len(keys)
    scores = tl.where(seen, tl.zeros(l_tile.shape, tl.float32), -float("inf"))
    for first in tl.static_range(0, len(keys), CHAIN):
        chain = tl.zeros(l_tile.shape, tl.float32)
        for g in tl.static_range(first, first + CHAIN):
            chain = tl.dot(queries[g], tl.trans(keys[g]), chain, input_precision="ieee")
        scores += chain * SCALE
    m_new = tl.maximum(m_i, tl.max(scores, 1))
    p, alpha = tl.exp2(scores - m_new[:, None]), tl.exp2(m_i - m_new)[:, None]
    updated: tl.tuple = ()
    for g in tl.static_range(len(keys)):
        updated += (tl.dot(p.to(keys[g].dtype), keys[g], acc[g] * alpha, input_precision="ieee"),)
    return updated, m_new, l_tile * alpha + p


@triton.jit
def _side_by_side(groups: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    if COUNT == 1:
        whole = groups[FIRST].to(dtype)
    else:
        left = _side_by_side(groups, FIRST, COUNT // 2, dtype)
        right = _side_by_side(groups, FIRST + COUNT // 2, COUNT // 2, dtype)
        whole = tl.reshape(tl.permute(tl.join(left, right), 0, 2, 1), (left.shape[0], COUNT * GROUP))
    return whole


@triton.jit
def _store_output(
    target: tl.tensor, valid: tl.tensor, acc: tl.tuple, l_i: tl.tensor, cos: tl.tensor, sin: tl.tensor
) -> None:
    """Normalise and store. The plain groups change layout together, as one tile. The rotary one is rotated back."""
    PLAIN: tl.constexpr = (len(acc) - 1) * GROUP
    split_out: tl.tuple = ()
    for g in tl.static_range(len(acc)):
        split_out += (acc[g] * (1 / l_i)[:, None],)
    dims = tl.arange(0, PLAIN + GROUP)[None, :]
    tl.store(target + dims, _side_by_side(split_out, 0, len(acc), target.dtype.element_ty), valid & (dims < PLAIN))
    a, b = tl.split(tl.reshape(split_out[len(acc) - 1], (l_i.shape[0], GROUP // 2, 2)))
    rotated = tl.reshape(tl.join(a * cos + b * sin, b * cos - a * sin), (l_i.shape[0], GROUP))
    tl.store(target + PLAIN + tl.arange(0, GROUP)[None, :], rotated, valid)


@kernel("q", "keys", "ring", "cache", "cos_sin_cache", "split_out")
def _attend_sparse(
    q: tl.tensor, keys: tl.tensor, ring: tl.tensor, cache: tl.tensor, pages: tl.tensor, chosen: tl.tensor,
    sinks: tl.tensor, cos_sin_cache: tl.tensor, row_ids: tl.tensor, positions: tl.tensor, befores: tl.tensor,
    afters: tl.tensor, first_valid_ptr: tl.tensor, split_out: tl.tensor, split_lse: tl.tensor, max_pages: tl.tensor,
    count: tl.tensor, window: tl.tensor, HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, WIDTH: tl.constexpr,
    RING: tl.constexpr, RING_STRIDE: tl.constexpr, RATIO: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr, PAIRED: tl.constexpr, BLOCK_N: tl.constexpr, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Store one split's output and log-sum-exp. The first split includes the sink.

    If `PAIRED`, there is one split, and every second token of a sequence also does the work of the next token.
    """
    GROUPS: tl.constexpr = HEAD_SIZE // GROUP
    BLOCK_M: tl.constexpr = 32 if PAIRED else 16
    token, split, num_splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    heads, later = tl.program_id(1) * 16 + tl.arange(0, BLOCK_M) % 16, tl.arange(0, BLOCK_M) // 16
    sink = tl.load(sinks + heads, (heads < HEADS) & (split == 0), -float("inf")) * LOG2_E
    await_inputs(PDL)
    row, position, before = tl.load(row_ids + token), tl.load(positions + token), tl.load(befores + token)
    first, partner = position - before, tl.minimum(tl.load(afters + token), 1) if PAIRED else 0
    first_valid = 0 if first_valid_ptr is None else tl.load(first_valid_ptr + row)
    oldest, span = position - window + 1, window + partner
    if BLOCK:
        oldest, span = first - window, window + before + 1 + tl.load(afters + token)
    length = tl.where(row == SPARE, 0, span + tl.minimum((position + partner + 1) // RATIO, count))
    ring, keys = ring + row.to(tl.int64) * RING_STRIDE, keys + (token - before) * WIDTH
    if cache is not None:
        pages += row.to(tl.int64) * max_pages
    if chosen is not None:
        chosen += token * count
    # Entries are looked up two tiles ahead and their pages one, so that only the keys are waited for.
    list_offs, stride = split * BLOCK_N + tl.arange(0, BLOCK_N), num_splits * BLOCK_N
    entry_ids, upcoming = (
        _entry_ids(list_offs - span, chosen, count),
        _entry_ids(list_offs + stride - span, chosen, count),
    )
    page = _page(entry_ids, list_offs < length, pages, PAGE)
    q_rows, valid = ((token + later) * num_splits + split) * HEADS + heads, (heads < HEADS) & (later <= partner)
    if before % 2 == 0 if PAIRED else (split == 0) | (split * BLOCK_N < length):
        source = q + ((token + later) * HEADS + heads)[:, None] * HEAD_SIZE + tl.arange(0, GROUP)[None, :]
        queries: tl.tuple = ()
        acc: tl.tuple = ()
        for g in tl.static_range(GROUPS):
            queries += (tl.load(source + g * GROUP, valid[:, None], 0.0),)
            acc += (tl.zeros((BLOCK_M, GROUP), tl.float32),)
        angles = cos_sin_cache + position.to(tl.int64) * GROUP + tl.arange(0, GROUP // 2)[None, :]
        cos, sin = tl.load(angles), tl.load(angles + GROUP // 2)
        state = (acc, tl.maximum(sink, LOWEST), tl.zeros((BLOCK_M, BLOCK_N), tl.float32))
        for start in range(split * BLOCK_N, length, stride):
            at = start + tl.arange(0, BLOCK_N)
            where = oldest + at
            starts = tl.where(where < first, ring + where % RING * WIDTH, keys + (where - first) * WIDTH)
            exist = (at < span) & (where >= first_valid)
            if cache is not None:
                starts = tl.where(page >= 0, cache + page.to(tl.int64) * PAGE_STRIDE + entry_ids % PAGE * WIDTH, starts)
                exist |= page >= 0
            starts = tl.multiple_of(starts, 16)  # Triton 3.9 loses the alignment in a choice of pointers.
            stored, seen = _fetch(starts[:, None], exist[:, None], GROUPS), exist[None, :]
            if PAIRED:
                own, complete = at[None, :] - later[:, None], (position + later[:, None] + 1) // RATIO
                seen &= tl.where(at[None, :] < span, (own >= 0) & (own < window), at[None, :] - span < complete)
            entry_ids, page = upcoming, _page(upcoming, at + stride < length, pages, PAGE)
            upcoming = _entry_ids(at + 2 * stride - span, chosen, count)
            state = _attend_keys(
                state, queries, _unpack(stored, GROUPS, q.dtype.element_ty), seen, LOG2_E * HEAD_SIZE**-0.5
            )
        acc, m_i, l_tile = state
        l_i = tl.maximum(folded_sum(l_tile, 1, INVARIANT) + tl.exp2(sink - m_i), 1e-30)
        if split_lse is not None:
            tl.store(split_lse + q_rows, m_i + tl.log2(l_i), valid)
        if PAIRED:
            cos = tl.where(later[:, None] == 0, cos, tl.load(angles + partner * GROUP))
            sin = tl.where(later[:, None] == 0, sin, tl.load(angles + partner * GROUP + GROUP // 2))
        _store_output(split_out + q_rows[:, None] * HEAD_SIZE, valid[:, None], acc, l_i, cos, sin)
    elif split_lse is not None:
        tl.store(split_lse + q_rows, -float("inf"), valid)


@kernel("split_out", "out")
def _merge(
    split_out: tl.tensor, split_lse: tl.tensor, out: tl.tensor, num_splits: tl.tensor, HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK_D: tl.constexpr, INVARIANT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the splits' outputs, weighted by their log-sum-exp. A split with no keys has written no output."""
    token, head, split = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK_SPLITS)[:, None]
    q_rows, dims = (
        (token * num_splits + split) * HEADS + head,
        tl.program_id(2) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :],
    )
    await_inputs(PDL)
    lse = tl.load(split_lse + q_rows, split < num_splits, -float("inf"))
    partial = tl.load(split_out + q_rows * HEAD_SIZE + dims, lse != -float("inf"), 0.0)
    p = tl.exp2(lse - tl.max(lse, 0, keep_dims=True))
    result = folded_sum(p * partial, 0, INVARIANT)[None, :] / folded_sum(p, 0, INVARIANT)[None, :]
    tl.store(out + (token * HEADS + head) * HEAD_SIZE + dims, result)


def merge_splits(split_out: Tensor, split_lse: Tensor, out: Tensor) -> None:
    """`split_out` is [tokens, splits, heads, size], with `MAX_SPLITS` at most. `split_lse` is in base 2."""
    num_tokens, num_splits, heads, size = split_out.shape
    padded = next((limit for limit in (8, 32) if num_splits <= limit), MAX_SPLITS)
    dims = min(2048 // padded, size)
    grid = (num_tokens, heads, size // dims)
    launch(_merge, grid, split_out, split_lse, out, num_splits, heads, size, padded, dims, num_warps=1)


def check_size(size: int) -> None:
    if size not in (128, 256, 512):
        raise ValueError(f"keys have 128, 256 or 512 channels, not {size}")


def _choose_tiles(q: Tensor, programs: int, growing: bool) -> tuple[int, int]:
    """The keys in a tile, and the most splits.

    `programs` is the number of programs in one split. `growing` means that the list of keys grows with the context.
    """
    num_sms, shared_bytes, _ = gpu_info(q.device)
    num_splits = MAX_SPLITS if programs <= 4 else min(max(2 * num_sms // programs, 1), 32)
    if q.dtype == torch.float32 or (programs <= 2 and not growing):
        return 16, num_splits
    keys = 64 if num_splits == 1 and shared_bytes > 2**17 else 32
    return keys, num_splits


def attend_in_splits(
    q: Tensor, keys: Tensor, ring: Tensor, window: int, sinks: Tensor, tokens: Tokens, cos_sin_cache: Tensor,
    entries: Entries | None, chosen: Tensor | None, block: bool, floors: Tensor | None, max_splits: int, tile: int,
) -> Tensor:  # fmt: skip
    num_tokens, heads, size = q.shape
    check_size(size)
    cache = None
    table = None
    ratio = 1
    page = 1
    page_stride = 0
    max_pages = 0
    count = 0
    if entries:
        cache, table, ratio = entries
        page = cache.shape[1]
        page_stride = cache.stride(0)
        max_pages = table.stride(0)
        count = table.shape[1] * page
    if chosen is not None:
        chosen, count = chosen.contiguous(), chosen.shape[1]
    num_splits = min(max_splits, cdiv(window + block + count, tile))
    out = q.new_empty(num_tokens, heads * size)
    mostly_prefill = 2 * tokens.direct < num_tokens
    paired = max_splits == 1 and mostly_prefill and chosen is None and not block and q.dtype != torch.float32
    split_out = q.new_empty(num_tokens, num_splits, heads, size) if num_splits > 1 else out
    split_lse = q.new_empty(num_tokens, num_splits, heads, dtype=torch.float32) if num_splits > 1 else None
    launch(
        _attend_sparse, (num_tokens, cdiv(heads, 16), num_splits), q.contiguous(), keys.contiguous(), ring, cache,
        table, chosen, sinks, cos_sin_cache, tokens.rows, tokens.positions, tokens.before, tokens.after, floors,
        split_out, split_lse, max_pages, count, window, heads, size, ring.shape[2], ring.shape[1], ring.stride(0),
        ratio, page, page_stride, block, paired, tile, num_warps=4, num_stages=1,
    )  # fmt: skip
    if split_lse is not None:
        merge_splits(split_out, split_lse, out)
    return out


def attend_sparse(
    q: Tensor, keys: Tensor, ring: Tensor, window: int, sinks: Tensor, tokens: Tokens, cos_sin_cache: Tensor,
    entries: Entries | None, chosen: Tensor | None, block: bool, *, floors: Tensor | None = None,
) -> Tensor:  # fmt: skip
    tile, max_splits = _choose_tiles(q, len(q) * cdiv(q.shape[1], 16), growing=entries is not None and chosen is None)
    seen = entries, chosen, block, floors
    return attend_in_splits(q, keys, ring, window, sinks, tokens, cos_sin_cache, *seen, max_splits, tile)
