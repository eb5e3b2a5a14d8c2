"""Hyper-connections of four streams.

A token needs some sums over its hidden state: its dot products with the rows of `fn`, and its sum of squares. One
kernel cuts the hidden columns into slices, applies the update, and stores each slice's partial sums. In a second, some
programs turn the sums into gates while the others collapse the streams.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.cuda import relay
from enfilade.kernels.layouts import HyperConnection, Update
from enfilade.kernels.triton.launching import INTERPRETED, await_inputs, cdiv, kernel, launch, on_volta, power_of_two
from enfilade.kernels.triton.relay import await_hand_overs, hand_over, leave
from enfilade.kernels.triton.sums import folded_sum, row_sum

STREAMS = tl.constexpr(4)
MAX_SLICES = 64
FEW_TOKENS = 8
"""For up to this many, Volta needs only one launch. Where kernels overlap, two are faster."""
UPPER_HALVES = tl.constexpr("prmt.b32 $0, $1, $2, 0x7632;")


class Tiles(NamedTuple):
    tokens: int
    step: int
    """Columns that a program reads at a time."""
    gated: int = 1
    """Tokens whose gates one program makes."""


def _choose_tiles(streams: Tensor) -> Tiles:
    """The largest tile multiplies in bfloat16, so Volta cannot use it."""
    if len(streams) <= 192:
        return Tiles(1 if len(streams) == 1 else 4, 64)
    return Tiles(4, 64, 4) if on_volta(streams.device) else Tiles(64, 16, 4)


@triton.jit
def _load_streams(source: tl.tensor, inside: tl.tensor, HIDDEN: tl.constexpr) -> tl.tuple:
    streams: tl.tuple = ()
    for i in tl.static_range(STREAMS):
        streams += (tl.load(source + i * HIDDEN, inside, 0.0),)
    return streams


@triton.jit
def _weigh(total: tl.tensor, left: tl.tuple, right: tl.tuple, FIRST: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Add the dot product of `left` and a row or column of `right` to `total`."""
    for i in tl.static_range(STREAMS):
        total = tl.fma(left[i], right[FIRST + i * STRIDE], total)
    return total


@triton.jit
def _interleave(x: tl.tuple) -> tl.tensor:
    return tl.reshape(tl.join(tl.join(x[0], x[1]), tl.join(x[2], x[3])), (x[0].shape[0], STREAMS * x[0].shape[1]))


@triton.jit
def _thirds(x: tl.tensor) -> tl.tuple:
    """Three bfloat16 numbers whose sum is x, largest first."""
    thirds: tl.tuple = ()
    for _ in tl.static_range(3):
        leading = (x.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)
        if INTERPRETED:
            thirds += (leading,)
        else:  # Impure, or the compiler repeats all that led to x in the tensor cores' layout.
            thirds += (tl.inline_asm_elementwise(UPPER_HALVES, "=r,r,r", [x], tl.bfloat16, is_pure=False, pack=2),)
        x -= leading
    return thirds


@triton.jit
def _multiply(x: tl.tensor, weights: tl.tensor) -> tl.tensor:
    """`x @ weights.T` on tensor cores, to float32's precision, from the six largest products of bfloat16 thirds."""
    left, right = _thirds(x), _thirds(weights)
    total = tl.zeros((x.shape[0], weights.shape[0]), tl.float32)
    for order in tl.static_range(2, -1, -1):
        for i in tl.static_range(order + 1):
            total = tl.dot(left[i], tl.trans(right[order - i]), total)
    return total


@triton.jit
def _multiply_stored(
    source: tl.tensor, stride: tl.tensor, count: tl.tensor, inside: tl.tensor, weights: tl.tuple, HIDDEN: tl.constexpr,
    TOKENS: tl.constexpr, INVARIANT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The same for a few tokens that this program has stored. Reading them back puts each in the weights' layout."""
    total = tl.zeros((weights[0].shape[0], TOKENS), tl.float32)
    tl.debug_barrier()
    for t in tl.static_range(TOKENS):
        x = _load_streams(source + tl.minimum(t, count - 1) * stride, inside, HIDDEN)
        dots = row_sum(_weigh(tl.zeros_like(weights[0]), x, weights, 0, 1), INVARIANT)[:, None]
        total = tl.where(tl.arange(0, TOKENS)[None, :] == t, dots, total)
    return tl.trans(total)


@triton.jit
def _spread_slice(
    streams: tl.tensor, values: tl.tensor, gates: tl.tensor, fn: tl.tensor, partials: tl.tensor, stride: tl.tensor,
    count: tl.tensor, HIDDEN: tl.constexpr, MIXES: tl.constexpr, SUMS: tl.constexpr, TOKENS: tl.constexpr,
    STEP: tl.constexpr, STEPS: tl.constexpr, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one slice of a tile of tokens. With no `values` it only sums, and with no `fn` only spreads."""
    SLICES: tl.constexpr = (HIDDEN + STEP * STEPS - 1) // (STEP * STEPS)
    slice_id, start = tl.program_id(0) % SLICES, (tl.program_id(0) // SLICES).to(tl.int64) * TOKENS
    token, sum_ids = start + tl.arange(0, TOKENS)[:, None], tl.arange(0, SUMS)
    # Four columns to a thread, whatever the update's type, so that all tiles share a layout.
    first = tl.max_contiguous(slice_id * STEPS * STEP + tl.arange(0, STEP), 4)[None, :]
    if fn is not None:
        fn += sum_ids[:, None] * STREAMS * HIDDEN
        if STEPS == 1:
            weights = _load_streams(fn + first, (sum_ids < MIXES)[:, None] & (first < HIDDEN), HIDDEN)
    await_inputs(PDL)
    if values is not None:
        gate: tl.tuple = ()
        for i in tl.static_range((STREAMS + 1) * STREAMS):
            gate += (tl.load(gates + token * (STREAMS + 1) * STREAMS + i, token < count, 0.0),)
    sums, squares = tl.zeros((TOKENS, SUMS), tl.float32), tl.zeros((TOKENS, STEP), tl.float32)
    for step in range(STEPS):
        columns = first + step * STEP
        pointers, inside = streams + token * stride + columns, (token < count) & (columns < HIDDEN)
        x = _load_streams(pointers, inside, HIDDEN)
        if fn is not None and STEPS > 1:
            weights = _load_streams(fn + columns, (sum_ids < MIXES)[:, None] & (columns < HIDDEN), HIDDEN)
        if values is not None:
            update = tl.load(values + token * HIDDEN + columns, inside, 0.0).to(tl.float32)
            mixed: tl.tuple = ()
            for j in tl.static_range(STREAMS):
                mixed += (_weigh(update * gate[STREAMS * STREAMS + j], x, gate, j, STREAMS),)
            x = mixed
            tl.debug_barrier()  # Several warps may read the same old values.
            for j in tl.static_range(STREAMS):
                tl.store(pointers + j * HIDDEN, x[j], inside)
        if fn is not None:
            squares = _weigh(squares, x, x, 0, 1)
            if TOKENS == 1:
                dots = _weigh(tl.zeros_like(weights[0]), x, weights, 0, 1)
                if STEPS == 1:  # One reduction serves both.
                    dots = tl.where(sum_ids[:, None] == MIXES, squares, dots)
                sums += row_sum(dots, INVARIANT)[None, :]
            elif TOKENS < 16:
                source, left = streams + start * stride + columns, count - start
                sums += _multiply_stored(source, stride, left, columns < HIDDEN, weights, HIDDEN, TOKENS, INVARIANT)
            else:
                sums += _multiply(_interleave(x), _interleave(weights))
    if fn is not None:
        if TOKENS > 1 or STEPS > 1:
            sums = tl.where(sum_ids[None, :] == MIXES, row_sum(squares, INVARIANT)[:, None], sums)
        tl.store(partials + (token * SLICES + slice_id) * SUMS + sum_ids[None, :], sums, token < count)


@triton.jit
def _columns(x: tl.tensor) -> tl.tuple:
    """The columns of [tokens, a power of two], so that one thread holds all of a token's."""
    if x.shape[1] == 1:
        columns: tl.tuple = (tl.reshape(x, (x.shape[0],)),)
    else:
        even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
        evens, odds = _columns(even), _columns(odd)
        columns = ()
        for i in tl.static_range(x.shape[1] // 2):
            columns += (evens[i], odds[i])
    return columns


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x in a single instruction, with an error of one unit in the last place."""
    if INTERPRETED:
        result = 1 / x
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def _logits(
    partials: tl.tensor, token: tl.tensor, bases: tl.tuple, scales: tl.tuple, eps: tl.tensor, HIDDEN: tl.constexpr,
    MIXES: tl.constexpr, SUMS: tl.constexpr, SLICES: tl.constexpr, PADDED: tl.constexpr, INVARIANT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    slice_ids, sum_ids = tl.arange(0, PADDED)[None, :, None], tl.arange(0, SUMS)[None, None, :]
    source = partials + (token[:, None, None] * SLICES + slice_ids) * SUMS + sum_ids
    sums = _columns(folded_sum(tl.load(source, slice_ids < SLICES, 0.0), 1, INVARIANT))
    factor = tl.rsqrt(sums[MIXES] * (1 / (STREAMS * HIDDEN)) + eps)
    logits: tl.tuple = ()
    for i in tl.static_range(MIXES):
        logits += (sums[i] * factor * scales[(i >= STREAMS) + (i >= 2 * STREAMS)] + bases[i],)
    return logits


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _softmax(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, eps: tl.tensor) -> tl.tuple:
    top = tl.maximum(tl.maximum(a, b), tl.maximum(c, d))
    a, b, c, d = _exp(a - top), _exp(b - top), _exp(c - top), _exp(d - top)
    inverse_sum = _reciprocal((a + b) + (c + d))
    return a * inverse_sum + eps, b * inverse_sum + eps, c * inverse_sum + eps, d * inverse_sum + eps


@triton.jit
def _normalise(
    matrix: tl.tuple, divisors: tl.tuple, others: tl.tuple, eps: tl.tensor, BY_ROWS: tl.constexpr
) -> tl.tuple:
    """One Sinkhorn step: new divisors of the rows or the columns, and their reciprocals, given those of the `others`.

    The matrix stays as it is. Dividing by `sum / divisor + eps` as well makes the divisor `sum + eps * divisor`.
    """
    totals: tl.tuple = ()
    factors: tl.tuple = ()
    for i in tl.static_range(STREAMS):
        total = _weigh(eps * divisors[i], others, matrix, i * STREAMS if BY_ROWS else i, 1 if BY_ROWS else STREAMS)
        totals += (total,)
        factors += (_reciprocal(total),)
    return totals, factors


@triton.jit
def _store_gates(gates: tl.tensor, real: tl.tensor, logits: tl.tuple, eps: tl.tensor, iterations: tl.tensor) -> None:
    for j in tl.static_range(STREAMS):
        tl.store(gates + STREAMS * STREAMS + j, 2 * _reciprocal(1 + _exp(-logits[STREAMS + j])), real)
    matrix: tl.tuple = ()
    for i in tl.static_range(2 * STREAMS, len(logits), STREAMS):
        matrix += _softmax(logits[i], logits[i + 1], logits[i + 2], logits[i + 3], eps)
    one = tl.full(real.shape, 1.0, tl.float32)
    row_divisors, row_factors = (one, one, one, one), (one, one, one, one)
    column_divisors, column_factors = _normalise(matrix, row_divisors, row_factors, eps, False)
    for _ in range(1, iterations):
        row_divisors, row_factors = _normalise(matrix, row_divisors, column_factors, eps, True)
        column_divisors, column_factors = _normalise(matrix, column_divisors, row_factors, eps, False)
    for i in tl.static_range(STREAMS):
        for j in tl.static_range(STREAMS):
            tl.store(gates + i * STREAMS + j, matrix[i * STREAMS + j] * row_factors[i] * column_factors[j], real)


@triton.jit
def _await_sums(counter: tl.tensor, earlier: tl.tensor, PDL: tl.constexpr) -> None:
    await_inputs(PDL)
    if counter is not None:
        await_hand_overs(counter, earlier)


@triton.jit
def _collapse_or_gate(
    streams: tl.tensor, partials: tl.tensor, base: tl.tensor, scale: tl.tensor, norm: tl.tensor, normed: tl.tensor,
    extra: tl.tensor, stride: tl.tensor, count: tl.tensor, eps: tl.tensor, gate_eps: tl.tensor, iterations: tl.tensor,
    counter: tl.tensor, earlier: tl.tensor, HIDDEN: tl.constexpr, MIXES: tl.constexpr, SUMS: tl.constexpr,
    SLICES: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, GATED: tl.constexpr, INVARIANT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs write the gates to `extra`. The others collapse a token each.

    They start from the last token, since the latest tokens are still in L2. With a `counter`, so many `earlier`
    programs of the same launch make the sums.
    """
    bases: tl.tuple = ()
    for i in tl.static_range(MIXES):
        bases += (tl.load(base + i),)
    scales: tl.tuple = (tl.load(scale),)
    if MIXES > STREAMS:
        scales += (tl.load(scale + 1), tl.load(scale + 2))
    token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    if token < count:
        columns = tl.max_contiguous(tl.arange(0, BLOCK), 4)
        inside = columns < HIDDEN
        gain = tl.load(norm + columns, inside, 0.0)
        _await_sums(counter, earlier, PDL)
        x = _load_streams(streams + token * stride + columns, inside, HIDDEN)
        own = token + tl.arange(0, 1)
        logits = _logits(partials, own, bases, scales, eps, HIDDEN, MIXES, SUMS, SLICES, PADDED, INVARIANT)
        collapsed = tl.zeros((BLOCK,), tl.float32)
        for i in tl.static_range(STREAMS):
            collapsed += tl.sum(_reciprocal(1 + _exp(-logits[i])) + gate_eps) * x[i]
        if MIXES == STREAMS:
            tl.store(extra + token * HIDDEN + columns, collapsed, inside)
        factor = tl.rsqrt(row_sum(collapsed * collapsed, INVARIANT) * (1 / HIDDEN) + eps)
        tl.store(normed + token * HIDDEN + columns, collapsed * factor * gain.to(tl.float32), inside)
    elif MIXES > STREAMS:
        tile = ((tl.program_id(0) - earlier) * GATED + tl.arange(0, GATED)).to(tl.int64)
        _await_sums(counter, earlier, PDL)
        clamped = tl.minimum(tile, count - 1)
        every = _logits(partials, clamped, bases, scales, eps, HIDDEN, MIXES, SUMS, SLICES, PADDED, INVARIANT)
        _store_gates(extra + tile * (STREAMS + 1) * STREAMS, tile < count, every, gate_eps, iterations)


@kernel("streams", "values", "gates", "fn", "partials", "stride")
def _spread(
    streams: tl.tensor, values: tl.tensor, gates: tl.tensor, fn: tl.tensor, partials: tl.tensor, stride: tl.tensor,
    count: tl.tensor, HIDDEN: tl.constexpr, MIXES: tl.constexpr, SUMS: tl.constexpr, TOKENS: tl.constexpr,
    STEP: tl.constexpr, STEPS: tl.constexpr, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    _spread_slice(
        streams, values, gates, fn, partials, stride, count, HIDDEN, MIXES, SUMS, TOKENS, STEP, STEPS, INVARIANT, PDL
    )


@kernel("streams", "partials", "norm", "normed", "extra", "stride")
def _collapse(
    streams: tl.tensor, partials: tl.tensor, stride: tl.tensor, count: tl.tensor, base: tl.tensor, scale: tl.tensor,
    norm: tl.tensor, normed: tl.tensor, extra: tl.tensor, eps: tl.tensor, gate_eps: tl.tensor, iterations: tl.tensor,
    HIDDEN: tl.constexpr, MIXES: tl.constexpr, SUMS: tl.constexpr, SLICES: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, GATED: tl.constexpr, INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    _collapse_or_gate(
        streams, partials, base, scale, norm, normed, extra, stride, count, eps, gate_eps, iterations, None, 0, HIDDEN,
        MIXES, SUMS, SLICES, PADDED, BLOCK, GATED, INVARIANT, PDL,
    )  # fmt: skip


@kernel("streams", "values", "gates", "fn", "partials", "norm", "normed", "extra", "stride")
def _spread_and_collapse(
    streams: tl.tensor, values: tl.tensor, gates: tl.tensor, fn: tl.tensor, partials: tl.tensor, stride: tl.tensor,
    count: tl.tensor, base: tl.tensor, scale: tl.tensor, norm: tl.tensor, normed: tl.tensor, extra: tl.tensor,
    eps: tl.tensor, gate_eps: tl.tensor, iterations: tl.tensor, counter: tl.tensor, spreading: tl.tensor,
    HIDDEN: tl.constexpr, MIXES: tl.constexpr, SUMS: tl.constexpr, TOKENS: tl.constexpr, STEP: tl.constexpr,
    STEPS: tl.constexpr, SLICES: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, GATED: tl.constexpr,
    INVARIANT: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(0) < spreading:
        _spread_slice(
            streams, values, gates, fn, partials, stride, count, HIDDEN, MIXES, SUMS, TOKENS, STEP, STEPS, INVARIANT,
            PDL,
        )  # fmt: skip
        hand_over(counter)
    else:
        _collapse_or_gate(
            streams, partials, base, scale, norm, normed, extra, stride, count, eps, gate_eps, iterations, counter,
            spreading, HIDDEN, MIXES, SUMS, SLICES, PADDED, BLOCK, GATED, INVARIANT, PDL,
        )  # fmt: skip
        leave(counter)


class _Spreading:
    """The first kernel's work. Its partial sums are [tokens, slices, a power of two]."""

    def __init__(self, streams: Tensor, update: Update | None, fn: Tensor | None, tiles: Tiles) -> None:
        count, n, hidden = streams.shape
        if STREAMS.value != n or streams.stride()[1:] != (hidden, 1):
            raise ValueError(f"a token needs {STREAMS.value} contiguous streams")
        steps = cdiv(hidden, tiles.step * MAX_SLICES)
        mixes = 0 if fn is None else len(fn)
        slices = cdiv(hidden, tiles.step * steps)
        sums = max(power_of_two(mixes + 1), 16)
        self.partials = streams.new_empty(count, slices if mixes else 0, sums)
        values, gates = (update.values.contiguous(), update.gates.contiguous()) if update else (None, None)
        self.programs = slices * cdiv(count, tiles.tokens)
        self.operands = streams, values, gates, fn, self.partials, streams.stride(0), count
        self.sizes = hidden, mixes, sums, tiles.tokens, tiles.step, steps

    def launch(self) -> None:
        launch(_spread, (self.programs,), *self.operands, *self.sizes, num_stages=1)


def spread(streams: Tensor, update: Update) -> None:
    _Spreading(streams, update, None, Tiles(1, 512)).launch()


def hyper_connection_with(
    tiles: Tiles, streams: Tensor, update: Update | None, hyper: HyperConnection
) -> tuple[Tensor, Tensor]:
    count, n, hidden = streams.shape
    mixes = len(hyper.base)
    first = _Spreading(streams, update, hyper.fn, tiles)
    _, slices, sums = first.partials.shape
    normed = hyper.norm.new_empty(count, hidden)
    extra = streams.new_empty((count, hidden) if mixes == n else (count, n + 1, n))
    programs = count if mixes == n else count + cdiv(count, tiles.gated)
    operands = hyper.base, hyper.scale, hyper.norm, normed, extra, hyper.eps, hyper.gate_eps, hyper.iterations
    sizes = slices, power_of_two(slices), power_of_two(hidden), tiles.gated
    if count <= FEW_TOKENS and on_volta(streams.device):
        launch(
            _spread_and_collapse, (first.programs + programs,), *first.operands, *operands,
            relay.counter(streams.device), first.programs, *first.sizes, *sizes, num_stages=1,
        )  # fmt: skip
    else:
        first.launch()
        sources = streams, first.partials, streams.stride(0), count
        launch(_collapse, (programs,), *sources, *operands, hidden, mixes, sums, *sizes)
    return normed, extra


def hyper_connection(streams: Tensor, update: Update | None, hyper: HyperConnection) -> tuple[Tensor, Tensor]:
    return hyper_connection_with(_choose_tiles(streams), streams, update, hyper)
