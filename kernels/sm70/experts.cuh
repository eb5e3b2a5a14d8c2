// The products of experts. Router order and the sorted path both use these, and so give the same bits.
//
// A kernel has BATCH, the most tokens that one expert takes at a time, and BITS, the format of the routed experts.
#pragma once
#include "sm70/products.cuh"
#include "sm70/routing.cuh"

using Routed = FormatOf<BITS>::Type;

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

// `multiply_one` for MXFP4, which takes about as long to decode as to read. So the two overlap: a thread keeps a run of
// inputs, and multiplies two lines at a time while the next two are on their way. The scales go into the float32 sums.
// The even lines must be evenly spaced, and likewise the odd ones.
template <class Lines>
DEVICE void multiply_fp4(float (&sums)[8], Lines line, Row row, int columns, int sharer, int sharers) {
  struct Pair { Mxfp4::Run runs[2]; };
  Mxfp4 even = line(0), odd = line(1);
  int apart = 2 * (line(2).codes - even.codes), stride = sharers * Mxfp4::RUN;
  auto fetch = [&](int at) { return Pair{even.fetch(at), odd.fetch(at)}; };
  auto column = [&](int done) { return min(done + sharer * Mxfp4::RUN, columns - Mxfp4::RUN); };
  Pair next = fetch(column(0));
#pragma unroll 1
  for (int done = 0; done < columns; done += stride) {
    // After the last pair of all, that pair is fetched again, so that no load waits behind a branch.
    int at = column(done), afterwards = done + stride < columns ? column(done + stride) : at + 3 * apart;
    uint4 x[4];
#pragma unroll
    for (int j = 0; j < 4; j++) x[j] = inputs_at<Mxfp4>(row, done + sharer * Mxfp4::RUN + 8 * j, columns);
#pragma unroll 1
    for (int turn = 1; turn <= 4; turn++) {
      Pair pair = next;
      next = fetch(turn < 4 ? at + turn * apart : afterwards);
      start_loads();
#pragma unroll
      for (int i = 0; i < 2; i++) {
        float part = 0;
#pragma unroll
        for (int j = 0; j < 4; j++) part = dot8(unpack_fp4(word_of(pair.runs[i].codes, j)), x[j], part);
        float sum = fmaf(part, scale_value(min(pair.runs[i].scale + FP4_SHORTFALL, 255)), sums[i]);
        // Registers take no index, so the sums go round.
        sums[i] = sums[i + 2], sums[i + 2] = sums[i + 4], sums[i + 4] = sums[i + 6], sums[i + 6] = sum;
      }
    }
  }
}

// One token times eight lines, whose columns `sharers` threads share: 16, or whole warps. Each thread gets the sums of
// its 16 or its warp, for the two lines from 2 * mma_product() on.
template <class Lines> DEVICE float2 multiply_eight(Lines line, Row row, int columns, int sharers) {
  float sums[8] = {};
  int sharer = threadIdx.x & (sharers - 1);
  if constexpr (decltype(line(0))::RUN == Mxfp4::RUN) multiply_fp4(sums, line, row, columns, sharer, sharers);
  else multiply_one<1>(sums, line, row, columns, sharer, sharers);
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

#if BATCH > 8
// More tokens. FP8 needs a second set of sums, for which there are only registers at 32 tokens a time.
union GroupedTile {
  static constexpr int LINES = ManyTile<BATCH>::LINES;
  ManyTile<BATCH> whole;
  ManyTile<32> part;

  template <class Lines, class Inputs, class Finish>
  DEVICE void multiply(Lines line, Inputs row, int columns, Finish finish) {
    if constexpr (decltype(line(0))::SCALED) {
#pragma unroll 1
      for (int first = 0; first < BATCH; first += 32)
        part.multiply(line, [&](int t) { return row(first + t); }, columns,
                      [&](int t, int i, float2 sums) { finish(first + t, i, sums); });
    } else {
      whole.multiply(line, row, columns, finish);
    }
  }
};
#endif
