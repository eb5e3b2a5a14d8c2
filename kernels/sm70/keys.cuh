// DeepSeek-V4's keys, packed as in `kernels/formats.py`, eight channels at a time. `size` is 128, 256 or 512.
#pragma once
#include "sm70/unpack.cuh"

constexpr int SPARE_ROW = 0, KEY_GROUP = 64, ROTARY = 64, LARGEST_KEY = 512;
constexpr unsigned NAN_SCALE = 255;

// Where the parts of a packed key start, in bytes. The codes come first, and the scales are padded to 16 bytes.
DEVICE int rotary_offset(int size) { return size - ROTARY; }
DEVICE int scales_offset(int size) { return size + ROTARY; }
DEVICE int key_bytes(int size, bool packed) { return packed ? scales_offset(size) + 16 : 2 * size; }

// The exponent of the least power of two that brings a group within 448. Eight neighbouring lanes hold the group.
DEVICE unsigned choose_scale(const float (&x)[8]) {
  int top = __float_as_int(1e-4f);  // As integers, NaN is above every number.
#pragma unroll
  for (int i = 0; i < 8; i++) top = max(top, __float_as_int(x[i]) & 0x7FFFFFFF);
#pragma unroll
  for (int mask = 4; mask; mask /= 2) top = max(top, shuffle_xor(top, mask));
  int bits = __float_as_int(__int_as_float(top) * float(1.0 / 448));
  return min((bits >> 23) + (bits % 0x800000 != 0), int(NAN_SCALE));
}

// Adding a power of two whose last place is e4m3's does the rounding.
DEVICE unsigned to_fp8(float x, unsigned scale) {
  float size = __fmul_rn(fabsf(x), scale_value(254 - scale));
  int exponent = max(__float_as_int(size) >> 23, 127 - 6);
  unsigned code = (__float_as_uint(size + scale_value(exponent + 20)) & 255) + 8 * (exponent - (127 - 6));
  return scale == NAN_SCALE ? 0x7F : code | (__float_as_uint(x) >> 24 & 0x80);
}

// Store the channels from `channel` on. A group's first lane adds its scale, and the rotary lanes the padding.
DEVICE void store_packed(byte* key, int size, int channel, const float (&x)[8], unsigned scale) {
  int plain = rotary_offset(size);
  byte* scales = key + scales_offset(size);
  if (channel < plain) {
    auto pair = [&](int i) { return to_fp8(x[i], scale) | to_fp8(x[i + 1], scale) << 8; };
    store(key + channel, uint2{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16});
    if (channel % KEY_GROUP == 0) scales[channel / KEY_GROUP] = scale;
  } else {
    auto pair = [&](int i) { return to_bfloat16(x[i]) | to_bfloat16(x[i + 1]) << 16; };
    store(key + plain + 2 * (channel - plain), uint4{pair(0), pair(2), pair(4), pair(6)});
    for (int i = plain / KEY_GROUP + (channel - plain) / 8; i < 16; i += 8) scales[i] = 0;
  }
}

// Halves pack with scales from 2 ** -22 to 2 ** 8. Each is a half itself, but not once it is joined with the shortfall.
DEVICE uint4 from_fp8(uint2 codes, unsigned scale) {
  constexpr half2 SHORTFALL = (15 + FP8_SHORTFALL) * 0x04000400;
  half2 factor = scale == NAN_SCALE ? 0x7E007E00 : to_half(scale_value(scale)).bits * 0x10001u;
  auto scaled = [&](half2 x) { return multiply(multiply(x, SHORTFALL), factor); };
  uint2 low = unpack_fp8(codes.x), high = unpack_fp8(codes.y);
  return {scaled(low.x), scaled(low.y), scaled(high.x), scaled(high.y)};
}

DEVICE half2 from_bfloat16(unsigned pair) {
  return to_halves(__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000));
}

// What one of 16 lanes holds of a key on its way from memory: eight channels of every 128. A null key gives zeros.
template <bool IS_PACKED> struct KeyShare {
  uint4 values[LARGEST_KEY / 128];

  DEVICE void fetch(const byte* key, int size, int lane) {
#pragma unroll
    for (int i = 0, channel = 8 * lane; i < LARGEST_KEY / 128; i++, channel += 128)
      values[i] = key && channel < size ? load<uint4>(key + 2 * channel) : uint4{};
  }

  DEVICE void unpack(half* target, int size, int lane) const {
#pragma unroll
    for (int i = 0; i < LARGEST_KEY / 128; i++) store(target + 128 * i + 8 * lane, values[i]);
  }
};

// Of a packed key it holds four of the rotary channels instead, so that all lanes do the same work.
template <> struct KeyShare<true> {
  uint2 codes[LARGEST_KEY / 128], rotary, scales;

  DEVICE void fetch(const byte* key, int size, int lane) {
#pragma unroll
    for (int i = 0, channel = 8 * lane; i < LARGEST_KEY / 128; i++, channel += 128)
      codes[i] = key && channel < size - ROTARY ? load<uint2>(key + channel) : uint2{};
    rotary = key ? load<uint2>(key + rotary_offset(size) + 8 * lane) : uint2{};
    scales = key ? load<uint2>(key + scales_offset(size)) : uint2{};
  }

  DEVICE void unpack(half* target, int size, int lane) const {
#pragma unroll
    for (int i = 0, channel = 8 * lane; i < LARGEST_KEY / 128; i++, channel += 128) {
      unsigned scale = __byte_perm(scales.x, scales.y, channel / KEY_GROUP) & 255;
      if (channel < size - ROTARY) store(target + channel, from_fp8(codes[i], scale));
    }
    store(target + size - ROTARY + 4 * lane, uint2{from_bfloat16(rotary.x), from_bfloat16(rotary.y)});
  }
};
