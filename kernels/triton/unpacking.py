"""Packed weights as kernels take them, and their decoding in registers.

A float code's bits move to their places in a 16-bit float, two codes to a register. That leaves the value too small by
a power of two, for subnormal codes too, which the scale makes up. An integer code becomes the low bits of a float's
mantissa, and a subtraction removes the rest. Float32, and Triton's interpreter, decode one value at a time.
"""

from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from enfilade.kernels.formats import Layout, Matrix, Stack, as_packed
from enfilade.kernels.triton.launching import INTERPRETED, cdiv

PLAIN, FP8, INT8, INT4, MXFP4, NVFP4 = (tl.constexpr(int(layout)) for layout in Layout)


class Weight(NamedTuple):
    """One kernel argument for a matrix or a stack, whose channels are numbered through all its matrices."""

    codes: Any
    scales: Any
    zeros: Any
    row_scales: Any
    LAYOUT: Any
    BITS: Any
    COLUMNS: Any
    GROUP: Any
    """The columns of one element of `scales`. NVFP4's two scales of a run are read as one."""
    GROUPS: Any
    BLOCK_ROWS: Any


def operand(weight: Matrix | Stack) -> Weight:
    packed = as_packed(weight)
    constants = _constants(packed.layout, weight.shape[-1], packed.group, packed.block_rows)
    return Weight(packed.codes, packed.scales, packed.zeros, packed.row_scales, *constants)


@cache
def _constants(layout: Layout, columns: int, group: int, block_rows: int) -> tuple[tl.constexpr, ...]:
    """Triton finds a compiled kernel much sooner if these are the same objects each time."""
    group = max(group, layout.run)
    return tuple(map(tl.constexpr, (int(layout), layout.bits, columns, group, cdiv(columns, group), block_rows)))


@triton.jit
def word_pointers(w: Weight, channels: tl.tensor) -> tl.tensor:
    """The start of each channel's codes, as 16-bit words."""
    return w.codes.to(tl.pointer_type(tl.int16)) + channels.to(tl.int64) * (w.COLUMNS * w.BITS // 16)


@triton.jit
def load_scales(
    w: Weight, channels: tl.tensor, groups: tl.tensor, mask: tl.tensor, SINGLY: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """These groups' scales and zero points, as stored. What the weight lacks comes back as zeros, for `decode`.

    `SINGLY` keeps one thread from loading its neighbours' too, and handing them over through shared memory.
    """
    at = (channels // w.BLOCK_ROWS).to(tl.int64) * w.GROUPS + groups
    if SINGLY:
        at = tl.max_contiguous(at, (1, 1))
    scales = tl.zeros(at.shape, tl.int8)
    zeros = scales
    if w.LAYOUT == NVFP4:
        scales = tl.load(w.scales.to(tl.pointer_type(tl.int16)) + at, mask, 0)
    elif w.scales is not None:
        scales = tl.load(w.scales + at, mask, 0)
    if w.zeros is not None:
        zeros = tl.load(w.zeros + at, mask, 0)
    return scales, zeros


@triton.constexpr_function
def _shortfall(layout: int, dtype: tl.dtype) -> float:
    """How much too small `decode`'s values are. A larger factor for an e2m1 code would leave the type's range."""
    if INTERPRETED or dtype == tl.float32 or layout not in (Layout.MXFP4, Layout.NVFP4):
        return 1.0
    if dtype == tl.bfloat16:
        return 2.0**32
    return 2.0**7 if layout == Layout.NVFP4 else 1.0


@triton.jit
def row_factors(w: Weight, channels: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What the float32 sums of these channels' decoded values are still to be multiplied by."""
    if w.row_scales is None:
        return tl.full(channels.shape, _shortfall(w.LAYOUT, dtype), tl.float32)
    else:
        return tl.load(w.row_scales + channels) * _shortfall(w.LAYOUT, dtype)


@triton.constexpr_function
def _field_assembly(layout: int, bfloat16: bool, field: int) -> str:
    """PTX that turns one field of each half of a register into a float."""
    mask_and_set = "lop3.b32 {}, {}, {}, {}, 0xEA;".format
    if layout == Layout.FP8:
        shift, mask = (4, 0x87F087F0) if bfloat16 else (7, 0xBF80BF80)
        widen = 0xB391 if field else 0xA280  # These selectors extend each byte's sign.
        steps = f"prmt.b32 t, $1, 0, {widen}; shl.b32 t, t, {shift}; and.b32 $0, t, {mask};"
    elif layout == Layout.INT4:  # 128 + code, or 1024 + code
        steps = f"shr.u32 t, $1, {4 * field};" + mask_and_set(
            "$0", "t", 0x000F000F, 0x43004300 if bfloat16 else 0x64006400
        )
    elif layout == Layout.INT8 and not bfloat16:  # 1024 + code
        steps = f"prmt.b32 $0, $1, 0x64, {0x4341 if field else 0x4240};"
    elif layout == Layout.INT8:  # Code - 128. The mantissa has seven bits, so the eighth chooses what to subtract.
        steps = f"shr.u32 t, $1, {8 * field}; not.b32 s, t;" + mask_and_set("s", "s", 0x00800080, 0xC300C300)
        steps += mask_and_set("t", "t", 0x007F007F, 0x43004300) + "mov.b32 u, 0x3F803F80; fma.rn.bf16x2 $0, t, u, s;"
    else:  # Two fields share the shifts that separate sign from magnitude, and the `lop3` that merges them again.
        by_byte, by_nibble = 8 * (field < 2), 4 * (field % 2 == 0)
        early, last = (by_byte, by_nibble) if bfloat16 else (by_nibble, by_byte)
        gap, signs, mask = (6, 0x88008800, 0x81C081C0) if bfloat16 else (3, 0x80808080, 0x8E008E00)
        steps = f"shl.b32 s, $1, {early};" + (f"shl.b32 t, $1, {early - gap};" if early else f"shr.u32 t, $1, {gap};")
        steps += f"lop3.b32 t, s, t, {signs}, 0xE4; shl.b32 t, t, {last}; and.b32 $0, t, {mask};"
    return f"{{.reg .b32 s, t, u; {steps}}}"


@triton.constexpr_function
def _fma_assembly(bfloat16: bool, addend: str) -> str:
    kind = "bf16x2" if bfloat16 else "f16x2"
    return f"{{.reg .b32 minus_zero; mov.b32 minus_zero, 0x80008000; fma.rn.{kind} $0, $1, $2, {addend};}}"


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Of two 16-bit values in one instruction, which the compiler does not always find."""
    return tl.inline_asm_elementwise(
        _fma_assembly(a.dtype == tl.bfloat16, "$3"), "=r,r,r,r", [a, b, c], a.dtype, True, 2
    )


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    assembly: tl.constexpr = _fma_assembly(a.dtype == tl.bfloat16, "minus_zero")
    return tl.inline_asm_elementwise(assembly, "=r,r,r", [a, b], a.dtype, True, 2)


@triton.jit
def _times_scale(values: tl.tensor, scales: tl.tensor, SHORTFALL: tl.constexpr) -> tl.tensor:
    """A scale with more digits than the values' type is applied in two parts, so that only the product is rounded."""
    exact = scales.to(tl.float32) * SHORTFALL
    high = scales if scales.dtype == values.dtype and SHORTFALL == 1.0 else exact.to(values.dtype)
    if scales.dtype == values.dtype or scales.dtype == tl.bfloat16:
        return _times(values, high)
    else:
        return _fma(values, high, _times(values, (exact - high.to(tl.float32)).to(values.dtype)))


@triton.jit
def _decode_pairs(
    w: Weight, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, FIELD: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    BFLOAT16: tl.constexpr = dtype == tl.bfloat16
    values = tl.inline_asm_elementwise(
        _field_assembly(w.LAYOUT, BFLOAT16, FIELD), "=r,r", [words], dtype.value, True, 2
    )
    if w.LAYOUT == MXFP4:
        if BFLOAT16:
            powers = tl.minimum(scales.to(tl.int32) + (126 - 32), 255) << 7
            values = _times(values, powers.to(tl.int16).to(dtype, bitcast=True))
        else:  # No one float16 holds both the shortfall and a large scale.
            powers = tl.maximum(scales.to(tl.int32) - 112, 0) << 10
            values = _times(_times(values, tl.full((), 2.0**14, dtype)), powers.to(tl.int16).to(dtype, bitcast=True))
    elif w.LAYOUT == NVFP4:
        byte = scales >> 8 * (FIELD // 2) & 0x7F
        if BFLOAT16:
            scale = _times((byte << 4).to(dtype, bitcast=True), tl.full((), 2.0**120, dtype))
            values = _times(values, _times(scale, tl.full((), 2.0 ** (126 - 32), dtype)))
        else:
            values = _times(values, _times((byte << 7).to(dtype, bitcast=True), tl.full((), 2.0**15, dtype)))
    elif w.LAYOUT == FP8:
        SHORTFALL: tl.constexpr = 2.0**120 if BFLOAT16 else 2.0**8
        if w.scales is None:
            values = _times(values, tl.full((), SHORTFALL, dtype))
        else:
            values = _times_scale(values, scales, SHORTFALL)
    else:
        one = tl.full((), 1.0, dtype)
        if w.LAYOUT == INT8 and BFLOAT16:
            if w.zeros is not None:
                values = _fma(values, one, (128.0 - zeros.to(tl.float32)).to(dtype))
        elif w.zeros is None:
            values = _fma(values, one, tl.full((), -(128 if BFLOAT16 else 1024) - (8 if w.BITS == 4 else 128), dtype))
        else:  # The same low bits give -(128 + zero), or -(1024 + zero).
            offsets = zeros.to(tl.int32) | (0xC300 if BFLOAT16 else 0xE400)
            values = _fma(values, one, offsets.to(tl.int16).to(dtype, bitcast=True))
        if w.scales is not None:
            values = _times_scale(values, scales, 1.0)
    return values


@triton.jit
def _from_e4m3(byte: tl.tensor) -> tl.tensor:
    return ((byte & 0x80) << 8 | (byte & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def _decode_singly(w: Weight, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    codes = words.to(tl.int32) >> w.BITS * FIELD & (15 if w.BITS == 4 else 255)
    if w.LAYOUT == FP8:
        values = _from_e4m3(codes)
    elif w.LAYOUT == INT4 or w.LAYOUT == INT8:
        values = (codes - ((8 if w.BITS == 4 else 128) if w.zeros is None else zeros.to(tl.int32))).to(tl.float32)
    else:
        halves = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True)
        values = halves.to(tl.float32) * 2.0**14
    if w.LAYOUT == MXFP4:
        values *= tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif w.LAYOUT == NVFP4:
        values *= _from_e4m3(scales.to(tl.int32) >> 8 * (FIELD // 2) & 0x7F)
    elif w.scales is not None:
        values *= scales.to(tl.float32)
    return values


@triton.jit
def decode(
    w: Weight, words: tl.tensor, scales: tl.tensor, zeros: tl.tensor, FIELD: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """One field of each word, less its zero point and times its scale, but without its `row_factors`.

    `scales` and `zeros` are from `load_scales`, and broadcast against the words. FP8's NaN codes give 480.
    """
    if INTERPRETED or dtype == tl.float32:
        return _decode_singly(w, words, scales, zeros, FIELD).to(dtype)
    else:
        return _decode_pairs(w, words, scales, zeros, FIELD, dtype)


@triton.jit
def load_tile(w: Weight, channels: tl.tensor, step: tl.tensor, BLOCK_K: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """These channels' columns from `step * BLOCK_K` on, decoded and in order. Past the last column they are finite."""
    BLOCK_N: tl.constexpr = channels.shape[0]
    WORDS: tl.constexpr = BLOCK_K * w.BITS // 16
    GROUPS: tl.constexpr = 1 if w.scales is None else (BLOCK_K - 1) // w.GROUP + 1
    i = step * WORDS + tl.arange(0, WORDS)[None, :]
    groups = (step * GROUPS if w.GROUP <= BLOCK_K else step * BLOCK_K // w.GROUP) + tl.arange(0, GROUPS)[None, :]
    if w.COLUMNS % BLOCK_K:
        words = tl.load(word_pointers(w, channels[:, None]) + i, i < w.COLUMNS * w.BITS // 16, 0)
        scales, zeros = load_scales(w, channels[:, None], groups, groups < w.GROUPS, False)
    else:
        words = tl.load(word_pointers(w, channels[:, None]) + i)
        scales, zeros = load_scales(w, channels[:, None], groups, tl.full((1, 1), True, tl.int1), False)
    words = tl.reshape(words, (BLOCK_N, GROUPS, WORDS // GROUPS))
    scales, zeros = scales[:, :, None], zeros[:, :, None]
    if w.BITS == 8:
        fields = tl.join(decode(w, words, scales, zeros, 0, dtype), decode(w, words, scales, zeros, 1, dtype))
    else:
        even = tl.join(decode(w, words, scales, zeros, 0, dtype), decode(w, words, scales, zeros, 2, dtype))
        odd = tl.join(decode(w, words, scales, zeros, 1, dtype), decode(w, words, scales, zeros, 3, dtype))
        fields = tl.join(even, odd)
    runs = tl.reshape(fields, (BLOCK_N, WORDS // 8, 8, 16 // w.BITS))
    return tl.reshape(tl.permute(runs, (0, 1, 3, 2)), (BLOCK_N, BLOCK_K))
