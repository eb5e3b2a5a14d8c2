// The products of experts. Router order and the sorted path both use these, and so give the same bits.
//
// A kernel has BATCH, the most tokens that one expert takes at a time, and BITS, the format of the routed experts.
#pragma once
#include "sm70/products.cuh"
#include "sm70/routing.cuh"

// MXFP4 for one token. With no tensor cores to feed, the scale can go into the float32 sums, which costs less.
struct LateMxfp4 : Mxfp4 {
  struct Eight { uint4 values; float scale; };

  DEVICE LateMxfp4 line(int64 i, int columns) const { return {Mxfp4::line(i, columns)}; }
  static DEVICE Eight decode(Run run, int i) {
    return {unpack_fp4(word_of(run.codes, i)), scale_value(min(run.scale + FP4_SHORTFALL, 255))};
  }
};

DEVICE float dot8(LateMxfp4::Eight a, uint4 b, float sum) { return fmaf(dot8(a.values, b, 0), a.scale, sum); }

#if BITS == 4 && BATCH == 1
using Routed = LateMxfp4;
#else
using Routed = FormatOf<BITS>::Type;
#endif

// W13 or W2 of one expert.
template <class Format> struct Matrix {
  Format stack;
  int64 number;
  int width;

  DEVICE Format line(int i, int lines, int columns) const { return stack.line(number * lines + i, columns); }
};

// W13 or W2 of all experts.
struct Layer {
  const byte *codes, *scales, *shared_codes, *shared_scales;
  int width, shared_width, count;

  // Between the lines of the hidden values.
  DEVICE int stride() const { return max(width, shared_width); }
};

// Runs a statement in which `matrix` is an expert's, whichever format it has. NVRTC takes no generic lambdas.
#define WITH_MATRIX(layer, expert, ...)                                                     \
  do {                                                                                      \
    if (expert < layer.count) {                                                             \
      Matrix<Routed> matrix{Routed{layer.codes, layer.scales}, expert, layer.width};        \
      __VA_ARGS__;                                                                          \
    } else if (layer.shared_scales) {                                                       \
      Matrix<Fp8> matrix{{layer.shared_codes, layer.shared_scales}, 0, layer.shared_width}; \
      __VA_ARGS__;                                                                          \
    } else {                                                                                \
      Matrix<Fp16> matrix{{layer.shared_codes}, 0, layer.shared_width};                     \
      __VA_ARGS__;                                                                          \
    }                                                                                       \
  } while (false)

// One token times eight lines, whose columns `sharers` threads share: 16, or whole warps. Each thread gets the sums of
// its 16 or its warp, for the two lines from 2 * mma_product() on.
template <class Lines> DEVICE float2 multiply_eight(Lines line, Row row, int columns, int sharers) {
  float sums[8] = {};
  multiply_one<1>(sums, line, row, columns, threadIdx.x & (sharers - 1), sharers);
  float2 pair = add_products(sums);
  pair = {warp_sum<4>(pair.x), warp_sum<4>(pair.y)};
  if (sharers > 16) pair = {pair.x + shuffle_xor(pair.x, 16), pair.y + shuffle_xor(pair.y, 16)};
  return pair;
}

// W2 has short lines, so up to eight tokens need only a warp for a strip of them. For one token and long lines, two
// warps take a piece of the strip each.
constexpr int STRIP = 16, MOST_PIECES = BATCH == 1 ? 2 : 1;

template <class Format> DEVICE int count_pieces(Matrix<Format> w2) {
  return w2.width > 16 * Format::RUN ? MOST_PIECES : 1;
}

// A piece of the strip from output `first` on. Calls finish(token, output, sums) for each token and even output.
template <class Format, class Inputs, class Finish>
DEVICE void multiply_strip(Matrix<Format> w2, int size, int first, int piece, Inputs row, Finish finish) {
  if constexpr (BATCH == 1) {
    int pieces = count_pieces(w2), sharers = 16 * pieces, own = first + 8 * (pieces > 1 ? piece : lane_id() / 16);
    auto line = [&](int i) { return w2.line(min(own, size - 8) + i, size, w2.width); };
    float2 sums = multiply_eight(line, row(0), w2.width, sharers);
    if ((lane_id() & (sharers - 1)) == 4 * mma_product() && own < size) finish(0, own + 2 * mma_product(), sums);
  } else {
    float2 sums[STRIP / 8][1];
    multiply_few(sums, [&](int i) { return w2.line(min(first + i, size - 1), size, w2.width); }, row, w2.width, 0, 1);
#pragma unroll
    for (int m = 0; m < STRIP / 8; m++)
      if (first + 8 * m < size) finish(few_token(), first + 8 * m + few_line(), sums[m][0]);
  }
}
