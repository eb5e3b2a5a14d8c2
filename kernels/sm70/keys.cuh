// DeepSeek-V4's keys, packed as in `kernels/formats.py`, eight channels at a time. `size` is 128, 256 or 512.
#pragma once
#include "sm70/unpack.cuh"

constexpr int SPARE_ROW = 0, KEY_GROUP = 64, ROTARY = 64, LARGEST_KEY = 512;
constexpr unsigned NAN_SCALE = 255;

// Where the parts of a packed key start, in bytes. The codes come first, and the scales are padded to 16 bytes.
DEVICE int rotary_offset(int size) { return size - ROTARY; }
DEVICE int scales_offset(int size) { return size + ROTARY; }
DEVICE int key_bytes(int size, bool packed) { return packed ? scales_offset(size) + 16 : 2 * size; }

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
