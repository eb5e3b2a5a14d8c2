"""Decoding packed weights in registers.

A code's bits move to their places in a 16-bit float, two codes to a register, and a multiplication by a power of two
corrects the exponent's bias, for subnormal codes too. Float32, and Triton's interpreter, take the same steps one value
at a time.
"""

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import Fp8, Matrix, Mxfp4, Stack
from enfilade.kernels.triton.launching import INTERPRETED

PLAIN, FP8, MXFP4 = 16, 8, 4
"""The weight formats that the kernels decode.

Host code compares these by name. A kernel gets the value as `BITS`, and also takes it for the width of a code. So
another format of one of these widths needs a value of its own, and its own branch in each kernel.
"""


def operands(weight: Matrix | Stack) -> tuple[Tensor, Tensor | None, int]:
    """A weight as kernels take it: its codes or values, its scales, and its format."""
    scales: Tensor | None
    if isinstance(weight, Fp8):
        codes, scales = weight
        weight_format = FP8
    elif isinstance(weight, Mxfp4):
        codes, scales = weight
        weight_format = MXFP4
    else:
        codes, scales = weight, None
        weight_format = PLAIN
    if not (codes.is_contiguous() and (scales is None or scales.is_contiguous())):
        raise ValueError("the weight of a matmul must be contiguous")
    return codes, scales, weight_format


@triton.constexpr_function
def _fp8_assembly(bfloat16: bool, pairs: int) -> str:
    kind, shift, mask, bias = (
        ("bf16x2", 4, 0x87F087F0, 0x7B807B80) if bfloat16 else ("f16x2", 7, 0xBF80BF80, 0x5C005C00)
    )
    steps = " ".join(
        f"prmt.b32 t, c, 0, {widen}; shl.b32 t, t, {shift}; and.b32 t, t, {mask}; fma.rn.{kind} ${pair}, t, b, z;"
        for pair, widen in enumerate((0x9180, 0xB3A2)[:pairs])  # These selectors extend each byte's sign.
    )
    return f"{{.reg .b32 c, t, b, z; mov.b32 c, ${pairs}; mov.b32 b, {bias}; mov.b32 z, 0x80008000; {steps}}}"


@triton.constexpr_function
def _fp4_assembly(bfloat16: bool, nibble: int) -> str:
    """PTX that decodes one nibble of each half of a register, and scales it.

    The two codes share the shifts that separate sign from magnitude, and the `lop3` that merges them again.
    """
    if bfloat16:
        early, last, gap, signs, mask = 8 * (nibble < 2), 4 * (nibble % 2 == 0), 6, 0x88008800, 0x81C081C0
        scale = "fma.rn.bf16x2 $0, t, $2, z;"
    else:
        early, last, gap, signs, mask = 4 * (nibble % 2 == 0), 8 * (nibble < 2), 3, 0x80808080, 0x8E008E00
        scale = "mov.b32 s, 0x74007400; fma.rn.f16x2 t, t, s, z; fma.rn.f16x2 $0, t, $2, z;"
    magnitudes = f"shl.b32 t, $1, {early - gap};" if early else f"shr.u32 t, $1, {gap};"
    return (
        f"{{.reg .b32 s, t, z; shl.b32 s, $1, {early}; {magnitudes} lop3.b32 t, s, t, {signs}, 0xE4; "
        f"shl.b32 t, t, {last}; and.b32 t, t, {mask}; mov.b32 z, 0x80008000; {scale}}}"
    )


@triton.jit
def powers(scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The powers of two that E8M0 scale bytes stand for. Float16 holds those of the bytes from 103 to 142."""
    if dtype == tl.bfloat16:
        return tl.maximum(scales.to(tl.int32) << 7, 1 << 6).to(tl.int16).to(dtype, bitcast=True)
    else:
        return tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True).to(dtype)


@triton.jit
def decode_fp8(codes: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The values of e4m3 bytes, in the type of `like`. The NaN codes give 480."""
    dtype: tl.constexpr = like.dtype
    if INTERPRETED or dtype == tl.float32:
        bits = codes.to(tl.int32)
        halves = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        return (halves.to(tl.float32) * 256.0).to(dtype)
    else:
        assembly: tl.constexpr = _fp8_assembly(dtype == tl.bfloat16, 2)
        return tl.inline_asm_elementwise(assembly, "=r,=r,r", [codes], like.dtype, True, 4)


@triton.jit
def decode_fp8_pairs(words: tl.tensor, like: tl.tensor) -> tl.tensor:
    """`decode_fp8` of both bytes of each int16, on a new last axis, for threads with only two adjacent codes."""
    dtype: tl.constexpr = like.dtype
    if INTERPRETED or dtype == tl.float32:
        return tl.join(decode_fp8(words, like), decode_fp8(words >> 8, like))
    else:
        assembly: tl.constexpr = _fp8_assembly(dtype == tl.bfloat16, 1)
        pair = tl.inline_asm_elementwise(assembly, "=r,r", [words.to(tl.uint16).to(tl.int32)], tl.int32, True, 1)
        return tl.join(pair.to(tl.int16), (pair >> 16).to(tl.int16)).to(dtype, bitcast=True)


@triton.jit
def fp4_factors(scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What `decode_fp4` takes for scale bytes.

    In bfloat16 one multiplication both corrects the bias and scales. For its factor to stay finite up to the byte 160,
    the values come out 2 ** 32 too small, which `restore_fp4` undoes in the sums.
    """
    return powers(tl.minimum(scales.to(tl.int32) + (126 - 32), 255) if dtype == tl.bfloat16 else scales, dtype)


@triton.jit
def restore_fp4(acc: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return acc * 2.0**32 if dtype == tl.bfloat16 else acc


@triton.jit
def decode_fp4(words: tl.tensor, factors: tl.tensor, NIBBLE: tl.constexpr) -> tl.tensor:
    """One of the four e2m1 codes of each int16, scaled, in the factors' type."""
    dtype: tl.constexpr = factors.dtype
    if INTERPRETED or dtype == tl.float32:
        bits = words.to(tl.int32) >> 4 * NIBBLE
        halves = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True)
        return (halves.to(tl.float32) * 16384.0 * factors).to(dtype)
    else:
        assembly: tl.constexpr = _fp4_assembly(dtype == tl.bfloat16, NIBBLE)
        return tl.inline_asm_elementwise(assembly, "=r,r,r", [words, factors], factors.dtype, True, 2)
