"""To and from the packed keys of `kernels/formats.py`, with no 8-bit or 4-bit float type. Sizes are powers of two."""

import triton
import triton.language as tl

from enfilade.kernels import formats
from enfilade.kernels.triton.launching import INTERPRETED

FP4_GROUP = tl.constexpr(formats.FP4_GROUP)
KEY_GROUP = tl.constexpr(formats.KEY_GROUP)
ROTARY = tl.constexpr(formats.ROTARY)
NAN_SCALE = tl.constexpr(255)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    """2 ** (exponent - 127)"""
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _scale_down(groups: tl.tensor, LARGEST: tl.constexpr, MIN_AMAX: tl.constexpr) -> tl.tuple:
    """Divide each row by the least power of two that brings it within LARGEST. Also returns the scale bytes."""
    # As integers, NaN is above every number.
    amax = tl.max(_bits(groups) & 0x7FFFFFFF, 1, keep_dims=True).to(tl.float32, bitcast=True)
    bits = _bits(tl.where(amax < MIN_AMAX, MIN_AMAX, amax) * (1 / LARGEST))
    scales = tl.minimum((bits >> 23) + (bits & 0x7FFFFF != 0).to(tl.int32), NAN_SCALE)
    return groups * _power(254 - scales), scales


@triton.jit
def _round(x: tl.tensor, MANTISSA: tl.constexpr, BIAS: tl.constexpr) -> tl.tuple:
    """The code and the value of the small float nearest to |x|: adding a large power of two does the rounding."""
    size = tl.abs(x)
    exponent = tl.maximum(_bits(size) >> 23, 128 - BIAS)
    large = _power(exponent + (23 - MANTISSA))
    total = size + large
    return (_bits(total) & 0xFF) + ((exponent - (128 - BIAS)) << MANTISSA), total - large


@triton.jit
def to_fp8(x: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """The codes of an FP8 cache, from float32."""
    x, scales = tl.broadcast(x, scales)
    codes, _ = _round(tl.minimum(tl.div_rn(tl.abs(x), scales), 448.0), 3, 7)
    return tl.where(tl.abs(x) < float("inf"), codes | (_bits(x) >> 24 & 0x80), 0x7F).to(tl.uint8)


@triton.jit
def pack_key(key: tl.tensor) -> tl.tuple:
    """The parts of a float32 key, for `store_packed_key`. Each has a row for every group, the rotary one included."""
    groups = key.reshape(key.numel // KEY_GROUP, KEY_GROUP)
    scaled, scales = _scale_down(groups, 448.0, 1e-4)
    bits = _bits(groups)
    codes = tl.where(scales == NAN_SCALE, 0x7F, _round(scaled, 3, 7)[0] | (bits >> 24 & 0x80))
    halves = tl.where(groups == groups, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
    return codes.to(tl.uint8), halves.to(tl.int16), scales.to(tl.uint8)


@triton.jit
def store_packed_key(target: tl.tensor, parts: tl.tuple) -> None:
    codes, halves, scales = parts
    PLAIN: tl.constexpr = codes.numel - ROTARY
    groups = tl.arange(0, codes.shape[0])[:, None]
    channels = groups * KEY_GROUP + tl.arange(0, KEY_GROUP)[None, :]
    tl.store(target + channels, codes, channels < PLAIN)
    tl.store((target + PLAIN).to(tl.pointer_type(tl.int16)) + (channels - PLAIN), halves, channels >= PLAIN)
    tl.store(target + PLAIN + 2 * ROTARY + groups, scales, groups < PLAIN // KEY_GROUP)
    _pad(target, PLAIN + 2 * ROTARY + PLAIN // KEY_GROUP)


@triton.jit
def _pad(target: tl.tensor, USED: tl.constexpr) -> None:
    offs = USED // 16 * 16 + tl.arange(0, 16)
    if USED % 16 != 0:
        tl.store(target + offs, 0, offs >= USED)


@triton.jit
def hadamard(x: tl.tensor) -> tl.tensor:
    """The orthonormal transform of each float32 row, in Sylvester's order."""
    ROWS: tl.constexpr = x.shape[0]
    SIZE: tl.constexpr = x.shape[1]
    second = tl.arange(0, 2)[None, :, None] == 1
    for level in tl.static_range(16):
        if 1 << level < SIZE:
            bits = x.to(tl.int32, bitcast=True).reshape(ROWS * SIZE >> level + 1, 2, 1 << level)
            # Integer sums wrap, so a pair's sum less one of them is exactly the other.
            other = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
            own = bits.to(tl.float32, bitcast=True)
            x = (other + tl.where(second, -own, own)).reshape(ROWS, SIZE)
    return x * SIZE**-0.5


@triton.jit
def _round_fp4(x: tl.tensor) -> tl.tuple:
    """Codes, their values and scale bytes, with a row for each group."""
    scaled, scales = _scale_down(x.reshape(x.numel // FP4_GROUP, FP4_GROUP), 6.0, 6 * 2.0**-126)
    codes, sizes = _round(scaled, 1, 1)
    codes = tl.where(scales == NAN_SCALE, 0, tl.where(scaled < 0, codes | 8, codes))
    return codes, tl.where(scaled < 0, -sizes, sizes), scales


@triton.jit
def store_index_key(target: tl.tensor, key: tl.tensor) -> None:
    """Pack a float32 key that has been through `hadamard`."""
    SIZE: tl.constexpr = key.numel
    codes, _, scales = _round_fp4(key)
    low, high = tl.split(codes.reshape(SIZE // 2, 2))
    tl.store(target + tl.arange(0, SIZE // 2), (low | high << 4).to(tl.uint8))
    tl.store(target + SIZE // 2 + tl.arange(0, SIZE // FP4_GROUP)[:, None], scales.to(tl.uint8))
    _pad(target, SIZE // 2 + SIZE // FP4_GROUP)


@triton.jit
def round_index_queries(x: tl.tensor) -> tl.tensor:
    """Round float32 rows as packing would. The result is bfloat16, in the channel order of `unpack_index_keys`."""
    ROWS: tl.constexpr = x.shape[0]
    SIZE: tl.constexpr = x.shape[1]
    _, values, scales = _round_fp4(x)
    halves = (_bits(values * _power(scales)) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return halves.reshape(ROWS, SIZE // FP4_GROUP, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(ROWS, SIZE)


@triton.jit
def round_index_queries_to_half(x: tl.tensor) -> tl.tuple:
    """Round float32 rows as packing would. Returns float16 rows that cannot overflow, and a scale for each."""
    ROWS: tl.constexpr = x.shape[0]
    SIZE: tl.constexpr = x.shape[1]
    _, values, scales = _round_fp4(x)
    scales = scales.reshape(ROWS, SIZE // FP4_GROUP, 1)
    largest = tl.max(scales, 1, keep_dims=True)
    halves = values.reshape(ROWS, SIZE // FP4_GROUP, FP4_GROUP) * _power(tl.maximum(scales - largest + 127, 0))
    return halves.reshape(ROWS, SIZE).to(tl.float16), _power(largest.reshape(ROWS))


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Triton's interpreter has no bfloat16 arithmetic, and gets float32 in its place."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        x = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return x


@triton.jit
def _spread(words: tl.tensor) -> tl.tensor:
    """The lowest code of each half word as a bfloat16, which is 2 ** 126 times too small."""
    return (words & 0x000F000F) * 0x1040 & (0x81C081C0 - 2**32)


@triton.jit
def unpack_index_keys(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """[keys, size] in bfloat16, which is exact, from int32 words of codes [keys, groups, 4] and scales [keys, groups].

    The channels are shuffled so that two codes unpack at once, in the thread that gives them to the tensor cores.
    """
    KEYS: tl.constexpr = words.shape[0]
    GROUPS: tl.constexpr = words.shape[1]
    pairs = tl.join(tl.join(_spread(words), _spread(words >> 8)), tl.join(_spread(words >> 4), _spread(words >> 12)))
    small = widen(tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.bfloat16, bitcast=True))
    factors = widen((scales << 7).to(tl.int16).to(tl.bfloat16, bitcast=True))[:, :, None]
    values = small.reshape(KEYS, GROUPS, FP4_GROUP) * 2.0**126 * factors
    return values.reshape(KEYS, GROUPS, FP4_GROUP // 2, 2).permute(0, 2, 1, 3).reshape(KEYS, GROUPS * FP4_GROUP)
