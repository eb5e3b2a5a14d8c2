"""Attention over a window and compressed entries, where one key serves every head and is its own value.

A token's keys form one list: its window, then its entries. A program takes up to 16 heads of one token through every
n-th tile of that list. Keys, queries and results are held as tuples of *groups* of 64 channels, so that a packed key
has one scale in each and the last is the rotary part. Scores are in base 2.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import KEY_GROUP, ROTARY
from enfilade.kernels.layouts import SPARE_ROW, Entries, Tokens
from enfilade.kernels.triton.launching import await_inputs, card, cdiv, kernel, launch, power_of_two

assert KEY_GROUP == ROTARY
GROUP, SPARE, LOG2_E = tl.constexpr(KEY_GROUP), tl.constexpr(SPARE_ROW), tl.constexpr(math.log2(math.e))
# The running maximum starts finite, so that a part with no key gives zeros and not NaN.
LOWEST = tl.constexpr(-1e30)

# Four e4m3 codes, each sign-extended and shifted into the fields of a bfloat16, times 2 ** 120 and then their scale.
WIDEN = tl.constexpr("""{
.reg .b32 low, high, bias, zero;
mov.b32 bias, 0x7b807b80; mov.b32 zero, 0x80008000;
prmt.b32 low, $2, 0, 0x9180; prmt.b32 high, $2, 0, 0xb3a2;
shl.b32 low, low, 4; shl.b32 high, high, 4;
and.b32 low, low, 0x87f087f0; and.b32 high, high, 0x87f087f0;
fma.rn.bf16x2 low, low, bias, zero; fma.rn.bf16x2 high, high, bias, zero;
fma.rn.bf16x2 low, low, $3, zero; fma.rn.bf16x2 high, high, $4, zero;
mov.b32 $0, low; mov.b32 $1, high;
}""")


class Tiles(NamedTuple):
    keys: int
    warps: int
    parts: int
    tall: bool = False
    ahead: int = 0
    heads: int = 16
    cdims: int = 256
    cwarps: int = 4
    regs: int | None = None


def choose_tiles(q: Tensor, programs: int) -> Tiles:
    processors = card(q.device).processors
    return Tiles(16 if q.dtype == torch.float32 else 32, 4, min(max(2 * processors // programs, 1), 32))


@triton.jit
def _decode(codes: tl.tensor, exponents: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A group of packed keys. The codes of NaN read as 480, but only occur under a scale that is NaN."""
    bits = tl.where(exponents == 255, 0x7FC0, exponents << 7)
    if dtype == tl.bfloat16:
        scales = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)[:, None]
        values = tl.inline_asm_elementwise(WIDEN, "=r,=r,r,r,r", [codes, scales], tl.bfloat16, is_pure=False, pack=4)
    else:
        halves = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True)
        values = (halves.to(tl.float32) * ((bits << 16).to(tl.float32, bitcast=True) * 256)[:, None]).to(dtype)
    return values


@triton.jit
def _fetch(starts: tl.tensor, seen: tl.tensor, GROUPS: tl.constexpr) -> tl.tuple:
    """A tile of keys as it is stored, with zeros for those not `seen`. If it is packed, its scales come last."""
    channels, starts = tl.arange(0, GROUP)[None, :], tl.multiple_of(starts, 16)
    stored: tl.tuple = ()
    for g in tl.static_range(GROUPS - 1):
        stored += (tl.load(starts[:, None] + g * GROUP + channels, seen[:, None], 0),)
    rotary = starts + (GROUPS - 1) * GROUP
    if starts.dtype.element_ty == tl.uint8:
        rotary = tl.multiple_of(rotary.to(tl.pointer_type(tl.bfloat16)), 16)
        stored += (tl.load(rotary[:, None] + channels, seen[:, None], 0),)
        stored += (tl.load((rotary + GROUP).to(tl.pointer_type(tl.int64)), seen, 0),)
    else:
        stored += (tl.load(rotary[:, None] + channels, seen[:, None], 0),)
    return stored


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
def _find(
    places: tl.tensor, view: tl.tuple, ring: tl.tensor, fresh: tl.tensor, cache: tl.tensor, pages: tl.tensor,
    chosen: tl.tensor, count: tl.tensor, RING: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Where the keys at some places of a token's list start, and which of them exist."""
    oldest, first, span, length = view
    positions = oldest + places
    starts = tl.where(positions < first, ring + positions % RING * WIDTH, fresh + (positions - first) * WIDTH)
    seen = (places < span) & (positions >= 0)
    if cache is not None:
        numbers = places - span
        if chosen is not None:
            numbers = tl.load(chosen + numbers, (numbers >= 0) & (numbers < count), -1)
        listed = (numbers >= 0) & (places < length)
        page = tl.load(pages + numbers // PAGE, listed, 0).to(tl.int64)
        starts = tl.where(listed, cache + page * PAGE_STRIDE + numbers % PAGE * WIDTH, starts)
        seen |= listed
    return starts, seen


@triton.jit
def _absorb(
    state: tl.tuple, queries: tl.tuple, keys: tl.tuple, seen: tl.tensor, SCALE: tl.constexpr, TALL: tl.constexpr
) -> tl.tuple:
    """Fold a tile of keys into a running softmax."""
    mixed, top, total = state
    updated: tl.tuple = ()
    if TALL:
        scores = tl.zeros((seen.shape[0], top.shape[0]), tl.float32)
        for g in tl.static_range(len(keys)):
            scores = tl.dot(keys[g], tl.trans(queries[g]), scores, input_precision="ieee")
        scores = tl.where(seen[:, None], scores * SCALE, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights, decay = tl.exp2(scores - new_top[None, :]), tl.exp2(top - new_top)
        total = total * decay[None, :] + weights
        weights = weights.to(keys[0].dtype)
        for g in tl.static_range(len(keys)):
            updated += (tl.dot(tl.trans(keys[g]), weights, mixed[g] * decay[None, :], input_precision="ieee"),)
    else:
        scores = tl.zeros((top.shape[0], seen.shape[0]), tl.float32)
        for g in tl.static_range(len(keys)):
            scores = tl.dot(queries[g], tl.trans(keys[g]), scores, input_precision="ieee")
        scores = tl.where(seen[None, :], scores * SCALE, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay[:, None] + weights
        weights = weights.to(keys[0].dtype)
        for g in tl.static_range(len(keys)):
            updated += (tl.dot(weights, keys[g], mixed[g] * decay[:, None], input_precision="ieee"),)
    return updated, new_top, total


@triton.jit
def _rotate_back(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    a, b = tl.split(tl.reshape(x, (x.shape[0], GROUP // 2, 2)))
    return tl.reshape(tl.join(a * cos + b * sin, b * cos - a * sin), x.shape)


@kernel("q", "keys", "ring", "cache", "rotation", "means")
def _attend_listed(
    q: tl.tensor, keys: tl.tensor, ring: tl.tensor, cache: tl.tensor, page_table: tl.tensor, chosen: tl.tensor,
    sinks: tl.tensor, rotation: tl.tensor, rows: tl.tensor, positions: tl.tensor, befores: tl.tensor,
    afters: tl.tensor, means: tl.tensor, masses: tl.tensor, max_pages: tl.tensor, count: tl.tensor,
    window: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, RING: tl.constexpr,
    RING_STRIDE: tl.constexpr, RATIO: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    LINES: tl.constexpr, KEYS: tl.constexpr, TALL: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Leave the mean of one part of a token's keys, rotated back, and its log mass. The first part has the sink."""
    GROUPS: tl.constexpr = SIZE // GROUP
    token, part, parts = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    heads, channels = tl.program_id(1) * LINES + tl.arange(0, LINES), tl.arange(0, GROUP)[None, :]
    sink = tl.load(sinks + heads, (heads < HEADS) & (part == 0), -float("inf")) * LOG2_E
    await_inputs(PDL)
    row, position, before = tl.load(rows + token), tl.load(positions + token), tl.load(befores + token)
    first = position - before
    oldest, span = position - window + 1, window
    if afters is not None:
        oldest, span = first - window, window + before + 1 + tl.load(afters + token)
    length = span
    if cache is not None:
        page_table += row.to(tl.int64) * max_pages
        length += tl.minimum((position + 1) // RATIO, count)
    if chosen is not None:
        chosen += token * count
    length = tl.where(row == SPARE, 0, length)
    view = (oldest, first, span, length)
    ring, fresh = ring + row.to(tl.int64) * RING_STRIDE, keys + (token - before) * WIDTH
    places = part * KEYS + tl.arange(0, KEYS)
    starts, seen = _find(places, view, ring, fresh, cache, page_table, chosen, count, RING, WIDTH, PAGE, PAGE_STRIDE)
    lines, real = (token * parts + part) * HEADS + heads, heads < HEADS
    if (part == 0) | (part * KEYS < length):
        if AHEAD:
            stored, later = _fetch(starts, seen, GROUPS), seen
            places += parts * KEYS
            starts, seen = _find(
                places, view, ring, fresh, cache, page_table, chosen, count, RING, WIDTH, PAGE, PAGE_STRIDE
            )
        queries: tl.tuple = ()
        mixed: tl.tuple = ()
        for g in tl.static_range(GROUPS):
            queries += (
                tl.load(q + (token * HEADS + heads)[:, None] * SIZE + g * GROUP + channels, real[:, None], 0.0),
            )
            mixed += (tl.zeros((GROUP, LINES) if TALL else (LINES, GROUP), tl.float32),)
        angles = rotation + position.to(tl.int64) * GROUP + tl.arange(0, GROUP // 2)[None, :]
        cos, sin = tl.load(angles), tl.load(angles + GROUP // 2)
        state = (mixed, tl.maximum(sink, LOWEST), tl.zeros((KEYS, LINES) if TALL else (LINES, KEYS), tl.float32))
        for _ in range(part * KEYS, length, parts * KEYS):
            if AHEAD:
                tile, present = _unpack(stored, GROUPS, q.dtype.element_ty), later
                stored, later = _fetch(starts, seen, GROUPS), seen
            else:
                stored, present = _fetch(starts, seen, GROUPS), seen
            places += parts * KEYS
            starts, seen = _find(
                places, view, ring, fresh, cache, page_table, chosen, count, RING, WIDTH, PAGE, PAGE_STRIDE
            )
            if not AHEAD:
                tile = _unpack(stored, GROUPS, q.dtype.element_ty)
            state = _absorb(state, queries, tile, present, LOG2_E * SIZE**-0.5, TALL)
        mixed, top, weights = state
        total = tl.maximum(tl.sum(weights, 0 if TALL else 1) + tl.exp2(sink - top), 1e-30)
        if masses is not None:
            tl.store(masses + lines, top + tl.log2(total), real)
        for g in tl.static_range(GROUPS):
            mean = tl.trans(mixed[g] * (1 / total)[None, :]) if TALL else mixed[g] * (1 / total)[:, None]
            if g == GROUPS - 1:
                mean = _rotate_back(mean, cos, sin)
            tl.store(means + lines[:, None] * SIZE + g * GROUP + channels, mean, real[:, None])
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


def attend_sparse(
    q: Tensor,
    keys: Tensor,
    ring: Tensor,
    window: int,
    sinks: Tensor,
    tokens: Tokens,
    rotation: Tensor,
    entries: Entries | None,
    chosen: Tensor | None,
    block: bool,
) -> Tensor:
    q, keys, (num_tokens, heads, size) = q.contiguous(), keys.contiguous(), q.shape
    cache, table, ratio = entries or (None, None, 1)
    page, page_stride, max_pages, count = 1, 0, 0, 0
    if cache is not None and table is not None:
        page, page_stride, max_pages = cache.shape[1], cache.stride(0), table.stride(0)
        count = table.shape[1] * page
    if chosen is not None:
        chosen, count = chosen.contiguous(), chosen.shape[1]
    tiles = choose_tiles(q, num_tokens * cdiv(heads, 16))
    parts = min(tiles.parts, cdiv(window + block + count, tiles.keys))
    out = q.new_empty(num_tokens, heads * size)
    means = q.new_empty(num_tokens, parts, heads, size) if parts > 1 else out
    masses = q.new_empty(num_tokens, parts, heads, dtype=torch.float32) if parts > 1 else None
    launch(
        _attend_listed, (num_tokens, cdiv(heads, tiles.heads), parts), q, keys, ring, cache, table, chosen, sinks,
        rotation, tokens.rows, tokens.positions, tokens.before, tokens.after if block else None, means, masses,
        max_pages, count, window, heads, size, ring.shape[2], ring.shape[1], ring.stride(0), ratio, page, page_stride,
        tiles.heads, tiles.keys, tiles.tall, tiles.ahead, num_warps=tiles.warps, num_stages=1, maxnreg=tiles.regs,
    )  # fmt: skip
    if parts > 1:
        dims = min(tiles.cdims, size)
        launch(
            _merge, (num_tokens, heads, size // dims), means, masses, out, parts, heads, size, power_of_two(parts), dims,
            num_warps=tiles.cwarps,
        )  # fmt: skip
    return out
