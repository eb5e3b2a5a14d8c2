// A weight as `Packed` in formats.py describes it, and as `arguments` in packed.py passes it.
#pragma once
#include "cuda/common.cuh"

enum Layout { PLAIN, FP8, INT8, INT4, MXFP4, NVFP4 };
enum ScaleType { NO_SCALES, BFLOAT16, FLOAT16, FLOAT32 };

// A scale is shared by 2 ** group_bits columns of 2 ** block_bits rows.
struct Stored {
  const byte *codes, *scales, *zeros;
  const float* row_scales;
  int group_bits, block_bits, scale_type;
};
#define WEIGHT_PARAMETERS(w)                                                                          \
  const byte *w##_codes, const byte *w##_scales, const byte *w##_zeros, const float *w##_row_scales, \
      int w##_group_bits, int w##_block_bits, int w##_scale_type
#define WEIGHT(w) \
  Stored{w##_codes, w##_scales, w##_zeros, w##_row_scales, w##_group_bits, w##_block_bits, w##_scale_type}

DEVICE unsigned word_of(uint4 x, int i) { return i == 0 ? x.x : i == 1 ? x.y : i == 2 ? x.z : x.w; }
DEVICE half2 twice(unsigned bits) { return bits * 0x00010001; }

template <class Function> DEVICE uint4 each_word(uint4 x, Function f) { return {f(x.x), f(x.y), f(x.z), f(x.w)}; }

// One e2m1 field of each half of x, as halves that are 2 ** 14 too small. Fields j and j + 2 share the first shifts.
DEVICE half2 e2m1_in_halves(unsigned x, int j) {
  unsigned signs = j % 2 ? x : x << 4, magnitudes = j % 2 ? x >> 3 : x << 1;
  return select_bits(0x80808080, signs, magnitudes) << (j < 2 ? 8 : 0) & 0x8E008E00;
}

// The same for bfloat16, 2 ** 126 too small, and still to be masked with 0x81C081C0.
DEVICE unsigned e2m1_in_bfloat16(unsigned x, int j) {
  unsigned signs = j < 2 ? x << 8 : x, magnitudes = j < 2 ? x << 2 : x >> 6;
  return select_bits(0x88008800, signs, magnitudes) << (j % 2 ? 0 : 4);
}
