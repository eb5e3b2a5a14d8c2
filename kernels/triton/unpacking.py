"""Decoding packed weights in registers.

A code's bits move to their places in a 16-bit float, two codes to a register, and a multiplication by a power of two
corrects the exponent's bias, for subnormal codes too. Float32, and Triton's interpreter, take the same steps one value
at a time.
"""

import triton
import triton.language as tl
from torch import Tensor

from enfilade.kernels.formats import Fp8, Matrix, Mxfp4, Stack

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def operands(weight: Matrix | Stack) -> tuple[Tensor, Tensor | None, int]:
    """A weight as kernels take it: its codes or values, its scales, and `BITS`, which is 16 for any plain type."""
    codes, scales = weight if isinstance(weight, Fp8 | Mxfp4) else (weight, None)
    if not (codes.is_contiguous() and (scales is None or scales.is_contiguous())):
        raise ValueError("the weight of a product must be contiguous")
    return codes, scales, 16 if scales is None else 8 if isinstance(weight, Fp8) else 4


@triton.constexpr_function
def _fp8_assembly(brain: bool) -> str:
    kind, shift, mask, bias = ("bf16x2", 4, 0x87F087F0, 0x7B807B80) if brain else ("f16x2", 7, 0xBF80BF80, 0x5C005C00)
    pairs = [
        f"prmt.b32 t, $2, 0, {widen}; shl.b32 t, t, {shift}; and.b32 t, t, {mask}; fma.rn.{kind} {out}, t, b, z;"
        for out, widen in (("low", 0x9180), ("$1", 0xB3A2))  # The selectors extend each byte's sign.
    ]
    return f"{{.reg .b32 t, b, z, low; mov.b32 b, {bias}; mov.b32 z, 0x80008000; {' '.join(pairs)} mov.b32 $0, low;}}"


@triton.constexpr_function
def _fp4_assembly(brain: bool, place: int) -> str:
    up = 4 * (place % 2)
    # In bfloat16 the sign's copy of the code and the magnitude's do not overlap, so one multiplication makes both.
    spread = (
        f"mul.lo.u32 t, t, {0x1040 >> up}; and.b32 t, t, 0x81C081C0;"
        if brain
        else f"shl.b32 b, t, {12 - up}; shl.b32 t, t, {9 - up}; and.b32 t, t, 0x0E000E00; "
        "lop3.b32 t, b, 0x80008000, t, 0xEA;"
    )
    kind, bias = ("bf16x2", 0x7E807E80) if brain else ("f16x2", 0x74007400)
    return (
        f"{{.reg .b32 t, b, z; shr.u32 t, $1, {8 * (place // 2)}; and.b32 t, t, {0x000F000F << up}; {spread} "
        f"mov.b32 b, {bias}; mov.b32 z, 0x80008000; fma.rn.{kind} t, t, b, z; fma.rn.{kind} $0, t, $2, z;}}"
    )


@triton.jit
def powers(scales: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What scale bytes stand for. Float16 holds those from 103 to 142."""
    if dtype == tl.bfloat16:
        return tl.maximum(scales.to(tl.int32) << 7, 1 << 6).to(tl.int16).to(dtype, bitcast=True)
    else:
        return tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True).to(dtype)


@triton.jit
def decode_fp8(codes: tl.tensor, like: tl.tensor) -> tl.tensor:
    """The values of e4m3 bytes, in the type of `like`. The NaN codes give 480."""
    dtype: tl.constexpr = like.dtype
    if _INTERPRETED or dtype == tl.float32:
        bits = codes.to(tl.int32)
        halves = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.int16).to(tl.float16, bitcast=True)
        return (halves.to(tl.float32) * 256.0).to(dtype)
    else:
        assembly: tl.constexpr = _fp8_assembly(dtype == tl.bfloat16)
        return tl.inline_asm_elementwise(assembly, "=r,=r,r", [codes], like.dtype, True, 4)


@triton.jit
def decode_fp4(words: tl.tensor, factors: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """One of the four e2m1 codes of each int16, times its factor, in the factors' type."""
    dtype: tl.constexpr = factors.dtype
    if _INTERPRETED or dtype == tl.float32:
        bits = words.to(tl.int32) >> 4 * PLACE
        halves = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.int16).to(tl.float16, bitcast=True)
        return (halves.to(tl.float32) * 16384.0 * factors).to(dtype)
    else:
        assembly: tl.constexpr = _fp4_assembly(dtype == tl.bfloat16, PLACE)
        return tl.inline_asm_elementwise(assembly, "=r,r,r", [words, factors], factors.dtype, True, 2)
