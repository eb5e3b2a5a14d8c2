"""Attention over a window and compressed entries, where one key serves every head and is its own value.

A token's keys form one list: its window, then its entries. A program takes 16 heads through one *part* of that list,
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
from enfilade.kernels.triton.launching import INTERPRETED, await_inputs, card, cdiv, kernel, launch

assert KEY_GROUP == ROTARY
GROUP, SPARE, LOG2_E = tl.constexpr(KEY_GROUP), tl.constexpr(SPARE_ROW), tl.constexpr(math.log2(math.e))
# The running maximum starts finite, so that a part with no key gives zeros and not NaN.
LOWEST = tl.constexpr(-1e30)
MOST_PARTS = 64

# Four e4m3 codes, each sign-extended and shifted into the fields of a 16-bit number. One product makes up for the
# exponent's bias, and a second applies the scale.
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
    else:  # Impure, or the compiler unpacks once for each of the two products.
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
def _number(ranks: tl.tensor, chosen: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The entries of these ranks among a token's. What is no entry is negative."""
    return ranks if chosen is None else tl.load(chosen + ranks, (ranks >= 0) & (ranks < count), -1)


@triton.jit
def _page(numbers: tl.tensor, inside: tl.tensor, pages: tl.tensor, PAGE: tl.constexpr) -> tl.tensor:
    return numbers if pages is None else tl.load(pages + numbers // PAGE, (numbers >= 0) & inside, -1)


@triton.jit
def _absorb(state: tl.tuple, queries: tl.tuple, keys: tl.tuple, seen: tl.tensor, SCALE: tl.constexpr) -> tl.tuple:
    """Fold a tile of keys into a running softmax. A small tile's scores are summed in short chains, which overlap."""
    mixed, top, shares = state
    CHAIN: tl.constexpr = 2 if shares.shape[1] <= 32 else len(keys)
    scores = tl.where(seen, tl.zeros(shares.shape, tl.float32), -float("inf"))
    for first in tl.static_range(0, len(keys), CHAIN):
        chain = tl.zeros(shares.shape, tl.float32)
        for g in tl.static_range(first, first + CHAIN):
            chain = tl.dot(queries[g], tl.trans(keys[g]), chain, input_precision="ieee")
        scores += chain * SCALE
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)[:, None]
    updated: tl.tuple = ()
    for g in tl.static_range(len(keys)):
        updated += (tl.dot(weights.to(keys[g].dtype), keys[g], mixed[g] * decay, input_precision="ieee"),)
    return updated, new_top, shares * decay + weights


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
def _store_means(
    target: tl.tensor, real: tl.tensor, mixed: tl.tuple, total: tl.tensor, cos: tl.tensor, sin: tl.tensor
) -> None:
    """The plain groups go as one tile, so that they change their layout together. The last is rotated back."""
    PLAIN: tl.constexpr = (len(mixed) - 1) * GROUP
    means: tl.tuple = ()
    for g in tl.static_range(len(mixed)):
        means += (mixed[g] * (1 / total)[:, None],)
    dims = tl.arange(0, PLAIN + GROUP)[None, :]
    tl.store(target + dims, _side_by_side(means, 0, len(mixed), target.dtype.element_ty), real & (dims < PLAIN))
    a, b = tl.split(tl.reshape(means[len(mixed) - 1], (total.shape[0], GROUP // 2, 2)))
    rotated = tl.reshape(tl.join(a * cos + b * sin, b * cos - a * sin), (total.shape[0], GROUP))
    tl.store(target + PLAIN + tl.arange(0, GROUP)[None, :], rotated, real)


@kernel("q", "keys", "ring", "cache", "cos_sin_cache", "means")
def _attend_listed(
    q: tl.tensor, keys: tl.tensor, ring: tl.tensor, cache: tl.tensor, pages: tl.tensor, chosen: tl.tensor,
    sinks: tl.tensor, cos_sin_cache: tl.tensor, rows: tl.tensor, positions: tl.tensor, befores: tl.tensor,
    afters: tl.tensor, floors: tl.tensor, means: tl.tensor, masses: tl.tensor, max_pages: tl.tensor, count: tl.tensor,
    window: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, RING: tl.constexpr,
    RING_STRIDE: tl.constexpr, RATIO: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr, BLOCK: tl.constexpr,
    PAIRED: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Leave a part's mean and its log mass. The first part has the sink.

    If `PAIRED`, there is one part, and every other token of a sequence also takes the next one through its list.
    """
    GROUPS: tl.constexpr = SIZE // GROUP
    LINES: tl.constexpr = 32 if PAIRED else 16
    token, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    heads, later = tl.program_id(1) * 16 + tl.arange(0, LINES) % 16, tl.arange(0, LINES) // 16
    sink = tl.load(sinks + heads, (heads < HEADS) & (part == 0), -float("inf")) * LOG2_E
    await_inputs(PDL)
    row, position, before = tl.load(rows + token), tl.load(positions + token), tl.load(befores + token)
    first, partner = position - before, tl.minimum(tl.load(afters + token), 1) if PAIRED else 0
    floor = 0 if floors is None else tl.load(floors + row)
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
    places, stride = part * KEYS + tl.arange(0, KEYS), parts * KEYS
    numbers, upcoming = _number(places - span, chosen, count), _number(places + stride - span, chosen, count)
    page = _page(numbers, places < length, pages, PAGE)
    lines, real = ((token + later) * parts + part) * HEADS + heads, (heads < HEADS) & (later <= partner)
    if before % 2 == 0 if PAIRED else (part == 0) | (part * KEYS < length):
        source = q + ((token + later) * HEADS + heads)[:, None] * SIZE + tl.arange(0, GROUP)[None, :]
        queries: tl.tuple = ()
        mixed: tl.tuple = ()
        for g in tl.static_range(GROUPS):
            queries += (tl.load(source + g * GROUP, real[:, None], 0.0),)
            mixed += (tl.zeros((LINES, GROUP), tl.float32),)
        angles = cos_sin_cache + position.to(tl.int64) * GROUP + tl.arange(0, GROUP // 2)[None, :]
        cos, sin = tl.load(angles), tl.load(angles + GROUP // 2)
        state = (mixed, tl.maximum(sink, LOWEST), tl.zeros((LINES, KEYS), tl.float32))
        for start in range(part * KEYS, length, stride):
            at = start + tl.arange(0, KEYS)
            where = oldest + at
            starts = tl.where(where < first, ring + where % RING * WIDTH, keys + (where - first) * WIDTH)
            exist = (at < span) & (where >= floor)
            if cache is not None:
                starts = tl.where(page >= 0, cache + page.to(tl.int64) * PAGE_STRIDE + numbers % PAGE * WIDTH, starts)
                exist |= page >= 0
            starts = tl.multiple_of(starts, 16)  # Triton 3.9 loses the alignment in a choice of pointers.
            stored, seen = _fetch(starts[:, None], exist[:, None], GROUPS), exist[None, :]
            if PAIRED:
                own, complete = at[None, :] - later[:, None], (position + later[:, None] + 1) // RATIO
                seen &= tl.where(at[None, :] < span, (own >= 0) & (own < window), at[None, :] - span < complete)
            numbers, page = upcoming, _page(upcoming, at + stride < length, pages, PAGE)
            upcoming = _number(at + 2 * stride - span, chosen, count)
            state = _absorb(state, queries, _unpack(stored, GROUPS, q.dtype.element_ty), seen, LOG2_E * SIZE**-0.5)
        mixed, top, shares = state
        total = tl.maximum(tl.sum(shares, 1) + tl.exp2(sink - top), 1e-30)
        if masses is not None:
            tl.store(masses + lines, top + tl.log2(total), real)
        if PAIRED:
            cos = tl.where(later[:, None] == 0, cos, tl.load(angles + partner * GROUP))
            sin = tl.where(later[:, None] == 0, sin, tl.load(angles + partner * GROUP + GROUP // 2))
        _store_means(means + lines[:, None] * SIZE, real[:, None], mixed, total, cos, sin)
    elif masses is not None:
        tl.store(masses + lines, -float("inf"), real)


@kernel("means", "out")
def _merge(
    means: tl.tensor, masses: tl.tensor, out: tl.tensor, parts: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr,
    PARTS: tl.constexpr, DIMS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Average the parts' means by their masses. A part with no keys has left no mean."""
    token, head, part = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, PARTS)[:, None]
    lines, dims = (token * parts + part) * HEADS + head, tl.program_id(2) * DIMS + tl.arange(0, DIMS)[None, :]
    await_inputs(PDL)
    mass = tl.load(masses + lines, part < parts, -float("inf"))
    mean = tl.load(means + lines * SIZE + dims, mass != -float("inf"), 0.0)
    weights = tl.exp2(mass - tl.max(mass, 0, keep_dims=True))
    result = tl.sum(weights * mean, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
    tl.store(out + (token * HEADS + head) * SIZE + dims, result)


def merge(means: Tensor, masses: Tensor, out: Tensor) -> None:
    """`means` is [tokens, parts, heads, size], with `MOST_PARTS` at most, and `masses` their logarithms in base 2."""
    num_tokens, parts, heads, size = means.shape
    padded = 8 if parts <= 8 else 32 if parts <= 32 else MOST_PARTS
    dims = min(2048 // padded, size)
    launch(_merge, (num_tokens, heads, size // dims), means, masses, out, parts, heads, size, padded, dims, num_warps=1)


def check_size(size: int) -> None:
    if size not in (128, 256, 512):
        raise ValueError(f"keys have 128, 256 or 512 channels, not {size}")


def _choose_tiles(q: Tensor, programs: int, growing: bool) -> tuple[int, int]:
    """The keys in a tile, and the most parts. A part has `programs`, and a `growing` list has no useful bound."""
    processors, shared_bytes, _ = card(q.device)
    parts = MOST_PARTS if programs <= 4 else min(max(2 * processors // programs, 1), 32)
    if q.dtype == torch.float32 or (programs <= 2 and not growing):
        return 16, parts
    return 64 if parts == 1 and shared_bytes > 2**17 else 32, parts


def attend_sparse(
    q: Tensor, keys: Tensor, ring: Tensor, window: int, sinks: Tensor, tokens: Tokens, cos_sin_cache: Tensor,
    entries: Entries | None, chosen: Tensor | None, block: bool, *, floors: Tensor | None = None,
) -> Tensor:  # fmt: skip
    num_tokens, heads, size = q.shape
    check_size(size)
    cache, table, ratio, page, page_stride, max_pages, count = None, None, 1, 1, 0, 0, 0
    if entries:
        cache, table, ratio = entries
        page, page_stride, max_pages = cache.shape[1], cache.stride(0), table.stride(0)
        count = table.shape[1] * page
    if chosen is not None:
        chosen, count = chosen.contiguous(), chosen.shape[1]
    tile, most = _choose_tiles(q, num_tokens * cdiv(heads, 16), growing=entries is not None and chosen is None)
    parts, out = min(most, cdiv(window + block + count, tile)), q.new_empty(num_tokens, heads * size)
    paired = most == 1 and chosen is None and not block and q.dtype != torch.float32 and 2 * tokens.direct < num_tokens
    means = q.new_empty(num_tokens, parts, heads, size) if parts > 1 else out
    masses = q.new_empty(num_tokens, parts, heads, dtype=torch.float32) if parts > 1 else None
    launch(
        _attend_listed, (num_tokens, cdiv(heads, 16), parts), q.contiguous(), keys.contiguous(), ring, cache, table,
        chosen, sinks, cos_sin_cache, tokens.rows, tokens.positions, tokens.before, tokens.after, floors, means, masses,
        max_pages, count, window, heads, size, ring.shape[2], ring.shape[1], ring.stride(0), ratio, page, page_stride,
        block, paired, tile, num_warps=4, num_stages=1,
    )  # fmt: skip
    if masses is not None:
        merge(means, masses, out)
    return out
