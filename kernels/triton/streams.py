"""Hyper-connections of four streams.

One kernel cuts the hidden columns into slices, spreads the update, and leaves each slice's share of a token's *sums*:
its products with the lines of `fn`, then its sum of squares. A second adds the shares, and makes the gates in some
programs while others collapse the streams.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.layouts import Hyper, Update
from enfilade.kernels.triton.launching import await_inputs, cdiv, kernel, launch, power_of_two

STREAMS = tl.constexpr(4)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Six products of bfloat16 parts keep all of float32's precision.
PRECISION = tl.constexpr("ieee" if INTERPRETED else "bf16x6")


class Tiles(NamedTuple):
    tokens: int
    step: int
    """Columns that a program reads at a time."""
    slices: int
    warps: int
    gated: int
    """Tokens whose gates one program makes."""
    stages: int = 1


def choose_tiles(tokens: int) -> Tiles:
    if tokens <= 16:
        return Tiles(1, 64, 64, 4, 1)
    return Tiles(16, 64, 64, 4, 1) if tokens <= 256 else Tiles(64, 32, 16, 8, 8)


@triton.jit
def _load_streams(source: tl.tensor, inside: tl.tensor, HIDDEN: tl.constexpr) -> tl.tuple:
    streams: tl.tuple = ()
    for i in tl.static_range(STREAMS):
        streams += (tl.load(source + i * HIDDEN, inside, 0.0),)
    return streams


@triton.jit
def _weigh(total: tl.tensor, left: tl.tuple, right: tl.tuple, FIRST: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Add the product of `left` and a line or column of `right`."""
    for i in tl.static_range(STREAMS):
        total += left[i] * right[FIRST + i * STRIDE]
    return total


@kernel("streams", "values", "gates", "fn", "shares", "stride")
def _spread(
    streams: tl.tensor, values: tl.tensor, gates: tl.tensor, fn: tl.tensor, shares: tl.tensor, stride: tl.tensor,
    count: tl.tensor, HIDDEN: tl.constexpr, MIXES: tl.constexpr, SUMS: tl.constexpr, TOKENS: tl.constexpr,
    STEP: tl.constexpr, STEPS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one slice of a tile of tokens. With no `values` it only sums, and with no `fn` only spreads."""
    SLICES: tl.constexpr = (HIDDEN + STEP * STEPS - 1) // (STEP * STEPS)
    piece, lines = tl.program_id(0) % SLICES, tl.arange(0, SUMS)
    token = (tl.program_id(0) // SLICES * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    first = piece * STEPS * STEP + tl.arange(0, STEP)[None, :]
    if fn is not None:
        fn += lines[:, None] * STREAMS * HIDDEN
        if STEPS == 1:
            weights = _load_streams(fn + first, (lines < MIXES)[:, None] & (first < HIDDEN), HIDDEN)
    await_inputs(PDL)
    if values is not None:
        gate: tl.tuple = ()
        for i in tl.static_range((STREAMS + 1) * STREAMS):
            gate += (tl.load(gates + token * (STREAMS + 1) * STREAMS + i, token < count, 0.0),)
    sums, squares = tl.zeros((TOKENS, SUMS), tl.float32), tl.zeros((TOKENS, STEP), tl.float32)
    for step in range(STEPS):
        columns = first + step * STEP
        places, inside = streams + token * stride + columns, (token < count) & (columns < HIDDEN)
        x = _load_streams(places, inside, HIDDEN)
        if fn is not None and STEPS > 1:
            weights = _load_streams(fn + columns, (lines < MIXES)[:, None] & (columns < HIDDEN), HIDDEN)
        if values is not None:
            update = tl.load(values + token * HIDDEN + columns, inside, 0.0).to(tl.float32)
            mixed: tl.tuple = ()
            for j in tl.static_range(STREAMS):
                mixed += (_weigh(update * gate[STREAMS * STREAMS + j], x, gate, j, STREAMS),)
            x = mixed
            tl.debug_barrier()  # Several warps may read the same old values.
            for j in tl.static_range(STREAMS):
                tl.store(places + j * HIDDEN, x[j], inside)
        if fn is not None:
            if TOKENS == 1:
                products = _weigh(tl.zeros((SUMS, STEP), tl.float32), x, weights, 0, 1)
                sums += tl.sum(tl.where(lines[:, None] == MIXES, _weigh(squares, x, x, 0, 1), products), 1)[None, :]
            else:
                squares = _weigh(squares, x, x, 0, 1)
                for j in tl.static_range(STREAMS):
                    sums = tl.dot(x[j], tl.trans(weights[j]), sums, input_precision=PRECISION)
    if fn is not None:
        if TOKENS > 1:
            sums = tl.where(lines[None, :] == MIXES, tl.sum(squares, 1)[:, None], sums)
        tl.store(shares + (token * SLICES + piece) * SUMS + lines[None, :], sums, token < count)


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
    """Right to the last bit but one, in a single instruction."""
    if INTERPRETED:
        result = 1 / x
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    return result


@triton.jit
def _logits(
    shares: tl.tensor, token: tl.tensor, bases: tl.tuple, scales: tl.tuple, eps: tl.tensor, HIDDEN: tl.constexpr,
    MIXES: tl.constexpr, SUMS: tl.constexpr, SLICES: tl.constexpr, PADDED: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    pieces, lines = tl.arange(0, PADDED)[None, :, None], tl.arange(0, SUMS)[None, None, :]
    source = shares + (token[:, None, None] * SLICES + pieces) * SUMS + lines
    sums = _columns(tl.sum(tl.load(source, pieces < SLICES, 0.0), 1))
    factor = tl.rsqrt(sums[MIXES] * (1 / (STREAMS * HIDDEN)) + eps)
    logits: tl.tuple = ()
    for i in tl.static_range(MIXES):
        logits += (sums[i] * factor * scales[(i >= STREAMS) + (i >= 2 * STREAMS)] + bases[i],)
    return logits


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _softmax_lines(logits: tl.tuple, FIRST: tl.constexpr, eps: tl.tensor) -> tl.tuple:
    matrix: tl.tuple = ()
    for i in tl.static_range(FIRST, FIRST + STREAMS * STREAMS, STREAMS):
        top = tl.maximum(tl.maximum(logits[i], logits[i + 1]), tl.maximum(logits[i + 2], logits[i + 3]))
        a, b, c, d = (
            _exp(logits[i] - top),
            _exp(logits[i + 1] - top),
            _exp(logits[i + 2] - top),
            _exp(logits[i + 3] - top),
        )
        share = _reciprocal((a + b) + (c + d))
        matrix += (a * share + eps, b * share + eps, c * share + eps, d * share + eps)
    return matrix


@triton.jit
def _normalise(matrix: tl.tuple, divisors: tl.tuple, others: tl.tuple, eps: tl.tensor, LINES: tl.constexpr) -> tl.tuple:
    """New divisors and factors of the lines or the columns, given the `others`' factors. The matrix is not changed."""
    totals: tl.tuple = ()
    factors: tl.tuple = ()
    for i in tl.static_range(STREAMS):
        total = _weigh(eps * divisors[i], others, matrix, i * STREAMS if LINES else i, 1 if LINES else STREAMS)
        totals += (total,)
        factors += (_reciprocal(total),)
    return totals, factors


@triton.jit
def _store_gates(gates: tl.tensor, real: tl.tensor, logits: tl.tuple, eps: tl.tensor, iterations: tl.tensor) -> None:
    for j in tl.static_range(STREAMS):
        tl.store(gates + STREAMS * STREAMS + j, 2 * _reciprocal(1 + _exp(-logits[STREAMS + j])), real)
    matrix, one = _softmax_lines(logits, 2 * STREAMS, eps), tl.full(real.shape, 1.0, tl.float32)
    line_divisors, line_factors = (one, one, one, one), (one, one, one, one)
    column_divisors, column_factors = _normalise(matrix, line_divisors, line_factors, eps, False)
    for _ in range(1, iterations):
        line_divisors, line_factors = _normalise(matrix, line_divisors, column_factors, eps, True)
        column_divisors, column_factors = _normalise(matrix, column_divisors, line_factors, eps, False)
    for i in tl.static_range(STREAMS):
        for j in tl.static_range(STREAMS):
            tl.store(gates + i * STREAMS + j, matrix[i * STREAMS + j] * line_factors[i] * column_factors[j], real)


@kernel("streams", "shares", "norm", "normed", "extra", "stride")
def _collapse(
    streams: tl.tensor, shares: tl.tensor, base: tl.tensor, scale: tl.tensor, norm: tl.tensor, normed: tl.tensor,
    extra: tl.tensor, stride: tl.tensor, count: tl.tensor, eps: tl.tensor, gate_eps: tl.tensor, iterations: tl.tensor,
    HIDDEN: tl.constexpr, MIXES: tl.constexpr, SUMS: tl.constexpr, SLICES: tl.constexpr, PADDED: tl.constexpr,
    BLOCK: tl.constexpr, GATED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The first programs write the gates to `extra`. The rest collapse a token each, from the last: L2 has those."""
    bases: tl.tuple = ()
    for i in tl.static_range(MIXES):
        bases += (tl.load(base + i),)
    scales: tl.tuple = (tl.load(scale),)
    if MIXES > STREAMS:
        scales += (tl.load(scale + 1), tl.load(scale + 2))
    token = (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64)
    if token < count:
        columns = tl.arange(0, BLOCK)
        inside = columns < HIDDEN
        gain = tl.load(norm + columns, inside, 0.0)
        await_inputs(PDL)
        x = _load_streams(streams + token * stride + columns, inside, HIDDEN)
        logits = _logits(shares, token + tl.arange(0, 1), bases, scales, eps, HIDDEN, MIXES, SUMS, SLICES, PADDED)
        collapsed = tl.zeros((BLOCK,), tl.float32)
        for i in tl.static_range(STREAMS):
            collapsed += tl.sum(_reciprocal(1 + _exp(-logits[i])) + gate_eps) * x[i]
        if MIXES == STREAMS:
            tl.store(extra + token * HIDDEN + columns, collapsed, inside)
        factor = tl.rsqrt(tl.sum(collapsed * collapsed) * (1 / HIDDEN) + eps)
        tl.store(normed + token * HIDDEN + columns, collapsed * factor * gain.to(tl.float32), inside)
    elif MIXES > STREAMS:
        tile = (tl.program_id(0) * GATED + tl.arange(0, GATED)).to(tl.int64)
        await_inputs(PDL)
        every = _logits(shares, tl.minimum(tile, count - 1), bases, scales, eps, HIDDEN, MIXES, SUMS, SLICES, PADDED)
        _store_gates(extra + tile * (STREAMS + 1) * STREAMS, tile < count, every, gate_eps, iterations)


def _launch_spread(streams: Tensor, update: Update | None, fn: Tensor | None, tiles: Tiles) -> Tensor:
    """Returns the shares of the sums, [tokens, slices, a power of two]."""
    count, n, hidden = streams.shape
    if n != STREAMS.value or streams.stride()[1:] != (hidden, 1):
        raise ValueError(f"a token needs {STREAMS.value} contiguous streams")
    steps, mixes = cdiv(hidden, tiles.step * tiles.slices), 0 if fn is None else len(fn)
    slices, sums = cdiv(hidden, tiles.step * steps), max(power_of_two(mixes + 1), 16)
    shares = streams.new_empty(count, slices if mixes else 0, sums)
    values, gates = (update.values.contiguous(), update.gates.contiguous()) if update else (None, None)
    launch(
        _spread, (slices * cdiv(count, tiles.tokens),), streams, values, gates, fn, shares, streams.stride(0), count,
        hidden, mixes, sums, tiles.tokens, tiles.step, steps, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return shares


def spread(streams: Tensor, update: Update) -> None:
    _launch_spread(streams, update, None, Tiles(1, 512, cdiv(streams.shape[2], 512), 4, 0))


def mix_streams(streams: Tensor, update: Update | None, hyper: Hyper) -> tuple[Tensor, Tensor]:
    (count, n, hidden), mixes, tiles = streams.shape, len(hyper.base), choose_tiles(len(streams))
    shares = _launch_spread(streams, update, hyper.fn, tiles)
    (_, slices, sums), normed = shares.shape, hyper.norm.new_empty(count, hidden)
    extra = streams.new_empty((count, hidden) if mixes == n else (count, n + 1, n))
    launch(
        _collapse, (count if mixes == n else count + cdiv(count, tiles.gated),), streams, shares, hyper.base,
        hyper.scale, hyper.norm, normed, extra, streams.stride(0), count, hyper.eps, hyper.gate_eps, hyper.iterations,
        hidden, mixes, sums, slices, power_of_two(slices), power_of_two(hidden), tiles.gated, num_warps=4,
    )  # fmt: skip
    return normed, extra
