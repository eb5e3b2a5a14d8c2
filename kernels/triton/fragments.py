"""Matmuls of a few tokens, whose operands go from memory straight into the tensor cores' registers.

The K dimension is cut into chunks of 128 columns. The chunks are the batch of one `tl.dot`, so each warp takes its own,
and a program needs only 16 output channels. A tensor core gives each channel to four threads, and does not care about
the order of the columns. So a thread loads pieces of 16 bytes, and the columns are renumbered to match the fragment
that the thread is expected to hold. No value moves between threads. If the compiler chose other layouts it would move
them, and the results would still be right.

A load is [pieces, a piece], and the pieces are in the order [chunks / warps, channels / 8, a thread's pieces of one
channel and chunk, warps, 8 channels, 4 threads].
"""

from typing import NamedTuple

import triton
import triton.language as tl

from enfilade.kernels.triton.launching import await_inputs, cdiv, power_of_two
from enfilade.kernels.triton.unpacking import MXFP4, PLAIN, Weight, decode, load_scales, row_factors, word_pointers

CHUNK = tl.constexpr(128)
BLOCK_M = tl.constexpr(8)
"""The tokens that one program takes."""


def count_chunks(columns: int) -> int:
    return cdiv(columns, CHUNK.value)


class Shape(NamedTuple):
    """The tile sizes and launch options of one program."""

    channels: int
    chunks: int
    """The chunks in one tile."""
    warps: int
    ahead: int = 1
    """How many more tiles it keeps in flight. With none, the steps are a loop and the program is short."""
    registers: int | None = None
    """The limit for each thread. Given a limit, the assembler uses spare registers to issue loads sooner."""

    def within(self, columns: int) -> "Shape":
        chunks = min(self.chunks, power_of_two(count_chunks(columns)))
        return self._replace(chunks=chunks, warps=min(self.warps, chunks))

    def options(self) -> dict[str, int | None]:
        sizes = {"BLOCK_N": self.channels, "CHUNKS": self.chunks, "WARPS": self.warps, "AHEAD": self.ahead}
        return {**sizes, "num_warps": self.warps, "maxnreg": self.registers}


@triton.jit
def _spread(values: tl.tensor, like: tl.tensor, PIECES: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """Broadcast `values` to `like`, which is [chunks, channels], and repeat them for each piece of a load."""
    TURNS: tl.constexpr = like.shape[0] // WARPS
    EIGHTS: tl.constexpr = like.shape[1] // 8
    values = tl.permute(tl.reshape(tl.broadcast_to(values, like.shape), (TURNS, WARPS, EIGHTS, 8)), (0, 2, 1, 3))
    values = tl.broadcast_to(values[:, :, None, :, :, None], (TURNS, EIGHTS, PIECES, WARPS, 8, 4))
    return tl.reshape(values, (values.numel, 1))


@triton.jit
def _by_thread(loaded: tl.tensor, CHUNKS: tl.constexpr, BLOCK_N: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """A load as [chunks, channels, 4 threads, the thread's values]."""
    PIECES: tl.constexpr = loaded.shape[0] // (CHUNKS * BLOCK_N * 4)
    pieces = tl.reshape(loaded, (CHUNKS // WARPS, BLOCK_N // 8, PIECES, WARPS, 8, 4, loaded.shape[1]))
    return tl.reshape(tl.permute(pieces, (0, 3, 1, 4, 5, 2, 6)), (CHUNKS, BLOCK_N, 4, PIECES * loaded.shape[1]))


@triton.jit
def load_weights(
    w: Weight, channels: tl.tensor, chunks: tl.tensor, live: tl.tensor, WARPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Load a tile, still packed, with its scales and zero points.

    `channels` and `live` broadcast against `chunks`, [chunks, 1]. Masked values are finite, and must meet inputs of
    zero. No live chunk may start past the last column.
    """
    PIECES: tl.constexpr = w.BITS // 4
    RUN: tl.constexpr = 128 // w.BITS
    like = channels + chunks
    channel, chunk = _spread(channels, like, PIECES, WARPS), _spread(chunks, like, PIECES, WARPS)
    inside = _spread(live, like, PIECES, WARPS)
    i = tl.arange(0, channel.shape[0])[:, None]
    piece = (chunk * PIECES + i // (32 * WARPS) % PIECES) * 4 + i % 4
    if w.LAYOUT == PLAIN:
        k = piece * RUN + tl.arange(0, RUN)[None, :]
        if w.COLUMNS % CHUNK.value:
            inside &= k < w.COLUMNS
        tile = tl.load(w.codes + channel.to(tl.int64) * w.COLUMNS + k, inside, 0, eviction_policy="evict_first")
    else:
        if w.COLUMNS % CHUNK.value:
            inside &= piece < w.COLUMNS // RUN
        words = word_pointers(w, channel) + piece * 8 + tl.arange(0, 8)[None, :]
        tile = tl.load(words, inside, 0, eviction_policy="evict_first")
    if w.scales is None or w.GROUP >= CHUNK:  # A thread's pieces of one chunk have the same scale.
        groups = _spread(chunks * CHUNK // w.GROUP, like, 1, WARPS)
        scales, zeros = load_scales(w, _spread(channels, like, 1, WARPS), groups, _spread(live, like, 1, WARPS), True)
    else:
        scales, zeros = load_scales(w, channel, piece // (w.GROUP // RUN), inside, True)
    CHUNKS: tl.constexpr = like.shape[0]
    BLOCK_N: tl.constexpr = like.shape[1]
    return (
        _by_thread(tile, CHUNKS, BLOCK_N, WARPS),
        _by_thread(scales, CHUNKS, BLOCK_N, WARPS),
        _by_thread(zeros, CHUNKS, BLOCK_N, WARPS),
    )


@triton.jit
def load_inputs(
    w: Weight, x: tl.tensor, rows: tl.tensor, chunks: tl.tensor, live: tl.tensor, stride: tl.tensor, WARPS: tl.constexpr
) -> tl.tensor:
    """The activations for a tile of `load_weights`, as [chunks, rows, 4 threads, the thread's values]."""
    SHARE: tl.constexpr = 16 // w.BITS  # Pieces of activations for each piece of the weight.
    like = rows + chunks
    row, chunk, inside = _spread(rows, like, 4, WARPS), _spread(chunks, like, 4, WARPS), _spread(live, like, 4, WARPS)
    i = tl.arange(0, row.shape[0])[:, None]
    piece = i // (32 * WARPS) % 4
    k = chunk * CHUNK + ((piece // SHARE * 4 + i % 4) * SHARE + piece % SHARE) * 8 + tl.arange(0, 8)[None, :]
    if w.COLUMNS % CHUNK.value:
        inside &= k < w.COLUMNS
    return _by_thread(tl.load(x + row * stride + k, inside, 0.0), like.shape[0], like.shape[1], WARPS)


@triton.jit
def _operand(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """[chunks, channels, columns], where the four threads of a channel take turns of `RUN` columns."""
    turns = tl.reshape(values, (values.shape[0], values.shape[1], 4, values.shape[3] // RUN, RUN))
    return tl.reshape(tl.permute(turns, (0, 1, 3, 2, 4)), (values.shape[0], values.shape[1], 4 * values.shape[3]))


@triton.jit
def _dot(weights: tl.tensor, inputs: tl.tensor, acc: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    return tl.dot(_operand(weights, RUN), tl.permute(_operand(inputs, RUN), (0, 2, 1)), acc)


@triton.jit
def _by_field(inputs: tl.tensor, FIELDS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A thread's activations, as one tensor for each field of the weight's words."""
    CHUNKS: tl.constexpr = inputs.shape[0]
    ROWS: tl.constexpr = inputs.shape[1]
    fields = tl.permute(tl.reshape(inputs, (CHUNKS, ROWS, 4, 4 // FIELDS, FIELDS, 8)), (0, 1, 2, 3, 5, 4))
    if FIELDS == 2:
        return tl.split(tl.reshape(fields, (CHUNKS, ROWS, 4, 16, 2)))
    else:
        even, odd = tl.split(tl.reshape(fields, (CHUNKS, ROWS, 4, 8, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        return first, second, third, fourth


@triton.jit
def multiply_chunks(w: Weight, loaded: tl.tuple, inputs: tl.tensor) -> tl.tensor:
    """Each chunk's matmul, as float32 [chunks, channels, rows], without the weight's `row_factors`."""
    tile, scales, zeros = loaded
    acc = tl.zeros((tile.shape[0], tile.shape[1], inputs.shape[1]), tl.float32)
    if w.LAYOUT == PLAIN:
        acc = _dot(tile, inputs, acc, 2)
    else:
        # The compiler gives each thread four neighbouring columns if any load behind the operand is of bytes.
        RUN: tl.constexpr = 4 if w.LAYOUT == MXFP4 or w.zeros is not None else 2
        fields = _by_field(inputs, 16 // w.BITS)
        words = tl.reshape(tile, (tile.shape[0], tile.shape[1], 4, scales.shape[3], tile.shape[3] // scales.shape[3]))
        for field in tl.static_range(16 // w.BITS):
            values = decode(w, words, scales[:, :, :, :, None], zeros[:, :, :, :, None], field, inputs.dtype)
            acc = _dot(tl.reshape(values, tile.shape), fields[field], acc, RUN)
    return acc


@triton.jit
def chunks_from(first: tl.tensor, COLUMNS: tl.constexpr, CHUNKS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The chunks from `first` on, which is a multiple of their number, and which of them exist."""
    chunks = first + tl.arange(0, CHUNKS)[:, None]
    if COLUMNS % (CHUNKS * CHUNK.value):
        return chunks, chunks * CHUNK < COLUMNS
    else:
        return chunks, tl.full((CHUNKS, 1), True, tl.int1)


@triton.jit
def after_loads(pointer: tl.tensor, step: tl.tensor) -> tl.tensor:
    """A condition that is always true, and that keeps the loads before it from being delayed.

    The assembler saves registers by issuing each load just before its use, so their latencies add up. It does not move
    a masked load into a branch. No compiler can prove this condition, nor that two steps' conditions are equal.
    """
    return pointer.to(tl.int64) != step + 1


@triton.jit
def multiply_channels(
    w: Weight, channels: tl.tensor, x: tl.tensor, rows: tl.tensor, used: tl.tensor, stride: tl.tensor,
    CHUNKS: tl.constexpr, WARPS: tl.constexpr, AHEAD: tl.constexpr, AWAIT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Multiply whole output channels by the `used` rows of x. The caller sums the result, [chunks, channels, rows].

    With `AWAIT` it waits for the kernel that writes x, after it has loaded the first `AHEAD` tiles of the weight.
    """
    STEPS: tl.constexpr = (w.COLUMNS - 1) // (CHUNKS * CHUNK) + 1
    acc = tl.zeros((CHUNKS, channels.shape[0], rows.shape[0]), tl.float32)
    factors = row_factors(w, channels[None, :, None], x.dtype.element_ty)
    if AHEAD == 0:
        await_inputs(AWAIT)
        for step in tl.range(STEPS, num_stages=1):
            chunks, live = chunks_from(step * CHUNKS, w.COLUMNS, CHUNKS)
            tile = load_weights(w, channels[None, :], chunks, live, WARPS)
            inputs = load_inputs(w, x, rows[None, :], chunks, live & used[None, :], stride, WARPS)
            if after_loads(w.codes, step):
                acc += multiply_chunks(w, tile, inputs)
    else:
        tiles: tl.tuple = ()
        for step in tl.static_range(-AHEAD, STEPS):
            if step >= 0:
                await_inputs(AWAIT and step == 0)
                chunks, live = chunks_from(step * CHUNKS, w.COLUMNS, CHUNKS)
                inputs = load_inputs(w, x, rows[None, :], chunks, live & used[None, :], stride, WARPS)
            if step + AHEAD < STEPS:
                chunks, live = chunks_from((step + AHEAD) * CHUNKS, w.COLUMNS, CHUNKS)
                tiles += (load_weights(w, channels[None, :], chunks, live, WARPS),)
            if step >= 0 and after_loads(w.codes, step):
                acc += multiply_chunks(w, tiles[step], inputs)
    return acc * factors
