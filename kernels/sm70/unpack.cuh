// The packed formats of `kernels/formats.py`, decoded with integer operations. A code's bits are moved to where a half
// has them, which leaves its value too small by a fixed power of two. The scale makes that up.
#pragma once
#include "cuda/common.cuh"

constexpr int FP8_SHORTFALL = 8, FP4_SHORTFALL = 14;

// Four e4m3 codes as four halves in the same order, each times 2 ** -FP8_SHORTFALL. The NaN codes become numbers.
DEVICE uint2 unpack_fp8(unsigned codes) {
  unsigned low = __byte_perm(codes, 0, 0x1404), high = __byte_perm(codes, 0, 0x3424);
  return {(low & 0x80008000) | (low >> 1 & 0x3F803F80), (high & 0x80008000) | (high >> 1 & 0x3F803F80)};
}

// Eight e2m1 codes as eight halves in the order 0, 4, 1, 5, 2, 6, 3, 7, each times 2 ** -FP4_SHORTFALL.
DEVICE uint4 unpack_fp4(unsigned codes) {
  auto top = [](unsigned x) { return (x & 0x80008000) | (x >> 3 & 0x0E000E00); };
  return {top(codes << 12), top(codes << 8), top(codes << 4), top(codes)};
}

// Eight halves in the order of `unpack_fp4`.
DEVICE uint4 in_fp4_order(uint4 x) {
  return {__byte_perm(x.x, x.z, 0x5410), __byte_perm(x.x, x.z, 0x7632), __byte_perm(x.y, x.w, 0x5410),
          __byte_perm(x.y, x.w, 0x7632)};
}

// 2 ** (scale - 127) for a scale byte from 1 to 254. Zero gives zero, and 255 infinity.
DEVICE float scale_value(unsigned scale) { return __uint_as_float(scale << 23); }
