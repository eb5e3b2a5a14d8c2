// The matmuls of experts. Router order and the sorted path both use these, and so give the same bits.
//
// A kernel has BATCH, the most tokens that one expert takes at a time, and BITS, the format of the routed experts.
#pragma once
#include "sm70/matmul.cuh"
#include "sm70/routing.cuh"

using Routed = FormatOf<BITS>::Type;

// W13 or W2 of one expert.
template <class Format> struct Matrix {
  Format stack;
  int64 number;
  int width;

  DEVICE Format channel(int i, int channels, int columns) const {
    return stack.channel(number * channels + i, columns);
  }
};

// W13 or W2 of all experts.
struct Layer {
  const byte *codes, *scales, *shared_codes, *shared_scales;
  int width, shared_width, count;

  // Between the rows of the hidden values.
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
// inputs, and multiplies two channels at a time while the next two are on their way. The scales go into the float32
// sums. The even channels must be evenly spaced, and likewise the odd ones.
template <class Channels>
DEVICE void multiply_fp4(float (&acc)[8], Channels channel, Row row, int columns, int sharer, int sharers) {
  struct Pair { Mxfp4::Run runs[2]; };
  Mxfp4 even = channel(0), odd = channel(1);
  int apart = 2 * (channel(2).codes - even.codes), stride = sharers * Mxfp4::RUN;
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
        float sum = fmaf(part, scale_value(min(pair.runs[i].scale + FP4_SHORTFALL, 255)), acc[i]);
        // Registers take no index, so the sums go round.
        acc[i] = acc[i + 2], acc[i + 2] = acc[i + 4], acc[i + 4] = acc[i + 6], acc[i + 6] = sum;
      }
    }
  }
}

// One token times eight channels, whose columns `sharers` threads share: 16, or whole warps. Each thread gets the sums
// of its 16 or its warp, for the two channels from 2 * mma_quad() on.
template <class Channels> DEVICE float2 multiply_eight(Channels channel, Row row, int columns, int sharers) {
  float acc[8] = {};
  int sharer = threadIdx.x & (sharers - 1);
  if constexpr (decltype(channel(0))::RUN == Mxfp4::RUN) multiply_fp4(acc, channel, row, columns, sharer, sharers);
  else multiply_one<1>(acc, channel, row, columns, sharer, sharers);
  float2 pair = add_quads(acc);
  pair = {warp_sum<4>(pair.x), warp_sum<4>(pair.y)};
  if (sharers > 16) pair = {pair.x + shuffle_xor(pair.x, 16), pair.y + shuffle_xor(pair.y, 16)};
  return pair;
}

// W2 has a small K, so up to eight tokens need only a warp for a strip of them. For one token and a larger K,
// two warps take a piece of the strip each.
constexpr int STRIP = 16, MAX_PIECES = BATCH == 1 ? 2 : 1;

template <class Format> DEVICE int count_pieces(Matrix<Format> w2) {
  return w2.width > 16 * Format::RUN ? MAX_PIECES : 1;
}

// A piece of the strip from output `first` on. Calls finish(token, output, sums) for each token and even output.
template <class Format, class Inputs, class Finish>
DEVICE void multiply_strip(Matrix<Format> w2, int size, int first, int piece, Inputs row, Finish finish) {
  if constexpr (BATCH == 1) {
    int pieces = count_pieces(w2), sharers = 16 * pieces, own = first + 8 * (pieces > 1 ? piece : lane_id() / 16);
    auto channel = [&](int i) { return w2.channel(min(own, size - 8) + i, size, w2.width); };
    float2 acc = multiply_eight(channel, row(0), w2.width, sharers);
    if ((lane_id() & (sharers - 1)) == 4 * mma_quad() && own < size) finish(0, own + 2 * mma_quad(), acc);
  } else {
    float2 acc[STRIP / 8][1];
    multiply_few(acc, [&](int i) { return w2.channel(min(first + i, size - 1), size, w2.width); }, row, w2.width, 0, 1);
#pragma unroll
    for (int m = 0; m < STRIP / 8; m++)
      if (first + 8 * m < size) finish(few_token(), first + 8 * m + few_channel(), acc[m][0]);
  }
}

#if BATCH > 8
// More tokens. FP8 needs a second set of sums, for which there are only registers at 32 tokens a time.
union GroupedTile {
  static constexpr int BLOCK_N = ManyTile<BATCH>::BLOCK_N;
  ManyTile<BATCH> whole;
  ManyTile<32> part;

  template <class Channels, class Inputs, class Finish>
  DEVICE void multiply(Channels channel, Inputs row, int columns, Finish finish) {
    if constexpr (decltype(channel(0))::SCALED) {
#pragma unroll 1
      for (int first = 0; first < BATCH; first += 32)
        part.multiply(channel, [&](int t) { return row(first + t); }, columns,
                      [&](int t, int i, float2 acc) { finish(first + t, i, acc); });
    } else {
      whole.multiply(channel, row, columns, finish);
    }
  }
};
#endif
