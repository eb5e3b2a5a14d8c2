"""Attention's two matmuls over an FP8 cache.

The cache is loaded as 16-bit *pairs* of codes, an even channel's and the next one's. Triton brings 16-bit values from
shared memory to the tensor cores with `ldmatrix`, also transposed, but would fetch 8-bit ones byte by byte. So each
matmul is done in two halves, for the even and the odd channels.

Codes become float16 also in a bfloat16 model, as that takes far fewer instructions.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from enfilade.kernels.triton.launching import INTERPRETED

SHORTFALL = tl.constexpr(256.0)
"""Before Ada, a code's bits are only moved to where float16 has them. That leaves its value this much too small."""

# Each of these turns a register of two pairs into two float16 values.
_CONVERT = "{{ .reg .b16 even, odd; .reg .b32 x; prmt.b32 x, $1, 0, 0x3120; mov.b32 {{even, odd}}, x; {} }}"
_CONVERT_EVEN = tl.constexpr(_CONVERT.format("cvt.rn.f16x2.e4m3x2 $0, even;"))
_CONVERT_ODD = tl.constexpr(_CONVERT.format("cvt.rn.f16x2.e4m3x2 $0, odd;"))
# Adding one to a code's low seven bits carries only if it is NaN. The carry becomes the exponent's top bit.
_MOVE = """{{ .reg .b32 size, carry, sign;
    and.b32 size, $1, 0x7F7F7F7F; add.u32 carry, size, 0x01010101; lop3.b32 size, carry, 0x80808080, size, 0xEA;
    {} and.b32 size, size, 0x7F807F80; lop3.b32 $0, sign, 0x80008000, size, 0xEA; }}"""
_MOVE_EVEN = tl.constexpr(_MOVE.format("shl.b32 size, size, 7; shl.b32 sign, $1, 8;"))
_MOVE_ODD = tl.constexpr(_MOVE.format("shr.u32 size, size, 1; mov.b32 sign, $1;"))


@triton.constexpr_function
def _gpu_converts() -> bool:
    return not INTERPRETED.value and cuda_capability_geq(8, 9)


@triton.jit
def _move_bits(codes: tl.tensor) -> tl.tensor:
    """`_MOVE` for the interpreter, of the low byte."""
    size = codes & 0x7F
    return ((size | (size + 1) & 0x80) << 7 | (codes & 0x80) << 8).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def unpack_pairs(pairs: tl.tensor, CONVERT: tl.constexpr, PURE: tl.constexpr) -> tl.tuple:
    """The even and the odd channels in float16. Without `CONVERT` they are short by `SHORTFALL`.

    Triton moves `PURE` assembly to the warps that feed its results to the tensor cores. That saves a trip through
    shared memory, but in a tile of many query rows every warp would unpack every key.
    """
    if INTERPRETED:
        return _move_bits(pairs.to(tl.int32)), _move_bits(pairs.to(tl.int32) >> 8)
    else:
        EVEN: tl.constexpr = _CONVERT_EVEN if CONVERT else _MOVE_EVEN
        ODD: tl.constexpr = _CONVERT_ODD if CONVERT else _MOVE_ODD
        even = tl.inline_asm_elementwise(EVEN, "=r,r", [pairs], tl.float16, PURE, 2)
        odd = tl.inline_asm_elementwise(ODD, "=r,r", [pairs], tl.float16, PURE, 2)
        return even, odd


@triton.jit
def _load_scale(scale: tl.tensor) -> tl.tensor:
    """What unpacked codes must be multiplied by."""
    return tl.load(scale) * (1.0 if _gpu_converts() else SHORTFALL)


@triton.jit
def split_queries(queries: tl.tensor, scale: tl.tensor, key_scale: tl.tensor) -> tl.tuple:
    """The queries' even and odd channels, and each row's softmax scale, which includes the keys' scale."""
    ROWS: tl.constexpr = queries.shape[0]
    row_scales = tl.zeros((ROWS,), tl.float32) + scale * _load_scale(key_scale)
    if queries.dtype == tl.bfloat16:
        # A power of two brings each row's largest value to between 2 ** 14 and 2 ** 15, so that float16 holds the row.
        wide = queries.to(tl.float32)
        exponents = tl.maximum(tl.max(tl.abs(wide), 1).to(tl.int32, bitcast=True) >> 23, 64) - 14
        queries = (wide * ((254 - exponents) << 23).to(tl.float32, bitcast=True)[:, None]).to(tl.float16)
        row_scales *= (exponents << 23).to(tl.float32, bitcast=True)
    return tl.split(queries.reshape(ROWS, queries.shape[1] // 2, 2)), row_scales


@triton.jit
def score_keys(queries: tl.tuple, pairs: tl.tensor) -> tl.tensor:
    even_queries, odd_queries = queries
    even, odd = unpack_pairs(tl.trans(pairs), _gpu_converts(), even_queries.shape[0] <= 16)
    scores = tl.dot(even_queries, even.to(even_queries.dtype), input_precision="ieee")
    return tl.dot(odd_queries, odd.to(odd_queries.dtype), scores, input_precision="ieee")


@triton.jit
def add_values(acc: tl.tuple, alpha: tl.tensor, weights: tl.tensor, pairs: tl.tensor) -> tl.tuple:
    """`acc * alpha + weights @ values`, for the even and the odd channels."""
    even, odd = unpack_pairs(pairs, _gpu_converts(), weights.shape[0] <= 16)
    return (
        tl.dot(weights, even.to(weights.dtype), acc[0] * alpha[:, None], input_precision="ieee"),
        tl.dot(weights, odd.to(weights.dtype), acc[1] * alpha[:, None], input_precision="ieee"),
    )


@triton.jit
def join_outputs(acc: tl.tuple, value_scale: tl.tensor) -> tl.tensor:
    return tl.interleave(acc[0], acc[1]) * _load_scale(value_scale)
