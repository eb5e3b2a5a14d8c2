// The formats of a weight, all with one interface. `Format{codes, scales}.channel(i, columns)` is row i of a matrix, or
// of a stack whose matrices follow each other. Of that row:
//   fetch(k)        reads a run: 16 bytes that hold the RUN values from column k on. k is a multiple of RUN.
//                   It is an ordinary load: the compiler would move a read-only one past a barrier, too late.
//   decode(run, i)  gives the i-th eight of them as halves, in the order into which `arrange` puts eight inputs.
//   factor(k)       is what the float32 dot products with them are still to be multiplied by: 1, unless SCALED.
#pragma once
#include "sm70/unpack.cuh"

DEVICE unsigned word_of(uint4 x, int i) { return i == 0 ? x.x : i == 1 ? x.y : i == 2 ? x.z : x.w; }

struct Fp16 {
  static constexpr int RUN = 8;
  static constexpr bool SCALED = false;
  using Run = uint4;
  const byte *codes, *scales;

  DEVICE Fp16 channel(int64 i, int columns) const { return {codes + i * columns * 2, nullptr}; }
  DEVICE Run fetch(int k) const { return load<uint4>(codes + 2 * k); }
  DEVICE float factor(int) const { return 1; }
  static DEVICE uint4 decode(Run run, int) { return run; }
  static DEVICE uint4 arrange(uint4 x) { return x; }
};

// Exact for every scale byte up to 246. Past that the larger codes leave float32's range, and the factor is infinite.
struct Fp8 {
  static constexpr int RUN = 16, BLOCK = 128;
  static constexpr bool SCALED = true;
  using Run = uint4;
  const byte *codes, *scales;

  DEVICE Fp8 channel(int64 i, int columns) const { return {codes + i * columns, scales + (i >> 7) * (columns >> 7)}; }
  DEVICE Run fetch(int k) const { return load<uint4>(codes + k); }
  DEVICE float factor(int k) const { return scale_value(min(scales[k >> 7] + FP8_SHORTFALL, 255)); }
  static DEVICE uint4 decode(Run run, int i) {
    uint2 low = unpack_fp8(word_of(run, 2 * i)), high = unpack_fp8(word_of(run, 2 * i + 1));
    return {low.x, low.y, high.x, high.y};
  }
  static DEVICE uint4 arrange(uint4 x) { return x; }
};

// A run has one scale, which goes into the halves. That is exact for bytes from 113 to 140. Smaller ones give zeros.
struct Mxfp4 {
  static constexpr int RUN = 32;
  static constexpr bool SCALED = false;
  struct Run { uint4 codes; int scale; };
  const byte *codes, *scales;

  DEVICE Mxfp4 channel(int64 i, int columns) const { return {codes + i * (columns >> 1), scales + i * (columns >> 5)}; }
  DEVICE Run fetch(int k) const { return {load<uint4>(codes + (k >> 1)), scales[k >> 5]}; }
  DEVICE float factor(int) const { return 1; }
  static DEVICE uint4 decode(Run run, int i) {
    // Two steps, since no one half holds both the shortfall and a large scale.
    half2 restore = (15 + FP4_SHORTFALL) * 0x04000400, scale = min(max(run.scale - 112, 0), 31) * 0x04000400;
    auto scaled = [&](half2 x) { return multiply(multiply(x, restore), scale); };
    uint4 x = unpack_fp4(word_of(run.codes, i));
    return {scaled(x.x), scaled(x.y), scaled(x.z), scaled(x.w)};
  }
  static DEVICE uint4 arrange(uint4 x) { return in_fp4_order(x); }
};

// The format whose values have this many bits.
template <int WIDTH> struct FormatOf { using Type = Fp16; };
template <> struct FormatOf<8> { using Type = Fp8; };
template <> struct FormatOf<4> { using Type = Mxfp4; };
