// The matmuls of experts. Router order and the sorted path both use these, and so give the same bits.
//
// A kernel has BATCH, the most tokens that one expert takes at a time, and LAYOUT, that of the routed experts. A shared
// expert has the same layout, or beside MXFP4 experts it is FP8.
#pragma once
#include "sm70/matmul.cuh"
#include "sm70/routing.cuh"

using Routed = FormatOf<LAYOUT>::Type;

// W13 or W2 of one expert.
template <class Format> struct Matrix {
  Stored stack;
  int number, width;

  DEVICE Format channel(int i, int channels, int columns) const { return {stack, number * channels + i, columns}; }
};

// W13 or W2 of all experts.
struct Layer {
  Stored routed, shared;
  int width, shared_width, count;

  // Between the rows of the hidden values.
  DEVICE int stride() const { return max(width, shared_width); }
};
#define LAYER_PARAMETERS WEIGHT_PARAMETERS(routed), WEIGHT_PARAMETERS(shared), int width, int shared_width
#define LAYER Layer{WEIGHT(routed), WEIGHT(shared), width, shared_width, count}

// Runs a statement in which `matrix` is an expert's, whichever format it has. NVRTC takes no generic lambdas.
#define WITH_MATRIX(layer, expert, ...)                                                       \
  do {                                                                                        \
    if (expert < layer.count || LAYOUT != MXFP4) {                                            \
      Matrix<Routed> matrix{layer.routed, expert, layer.width};                               \
      if (expert == layer.count) matrix = {layer.shared, 0, layer.shared_width};              \
      __VA_ARGS__;                                                                            \
    } else {                                                                                  \
      Matrix<FormatOf<LAYOUT == MXFP4 ? FP8 : LAYOUT>::Type> matrix{layer.shared, 0, layer.shared_width}; \
      __VA_ARGS__;                                                                            \
    }                                                                                         \
  } while (false)

// `multiply_one` for four bits, which take about as long to decode as to read. So the two overlap: a thread keeps a run
// of inputs, and multiplies two channels at a time while the next two are on their way.
template <class Channels>
DEVICE void multiply_four_bits(float (&acc)[8], Channels channel, Row row, int columns, int sharer, int sharers) {
  using Format = decltype(channel(0));
  struct Pair { typename Format::Run runs[2]; };
  // A warp stops where its first thread has no run left, so 2,880 columns cost two warps three steps and not four.
  int stride = sharers * Format::RUN, end = columns - (sharer & ~31) * Format::RUN;
  auto fetch = [&](int i, int done) {
    int k = done + sharer * Format::RUN;
    return Pair{run_at(channel(i), k, columns), run_at(channel(i + 1), k, columns)};
  };
  Pair next = fetch(0, 0);
#pragma unroll 1
  for (int done = 0; done < end; done += stride) {
    uint4 x[4];
#pragma unroll
    for (int j = 0; j < 4; j++) x[j] = inputs_at(row, done + sharer * Format::RUN + 8 * j, columns);
#pragma unroll 1
    for (int turn = 1; turn <= 4; turn++) {
      // After the last pair of all, that pair is fetched again, so that no load waits behind a branch.
      bool wraps = turn == 4 && done + stride < end;
      Pair pair = next;
      next = fetch(wraps ? 0 : min(2 * turn, 6), wraps ? done + stride : done);
      start_loads();
#pragma unroll
      for (int i = 0; i < 2; i++) {
        float sum = dot_run(channel(0), pair.runs[i], x, acc[i]);
        // Registers take no index, so the sums go round.
        acc[i] = acc[i + 2], acc[i + 2] = acc[i + 4], acc[i + 4] = acc[i + 6], acc[i + 6] = sum;
      }
    }
  }
  for (float& sum : acc) sum *= Format::LAST_FACTOR;
}

// One token times eight channels, whose columns `sharers` threads share: 16, or whole warps. Each thread gets the sums
// of its 16 or its warp, for the two channels from 2 * mma_quad() on.
template <class Channels> DEVICE float2 multiply_eight(Channels channel, Row row, int columns, int sharers) {
  float acc[8] = {};
  int sharer = threadIdx.x & (sharers - 1);
  if constexpr (decltype(channel(0))::RUN == 32) multiply_four_bits(acc, channel, row, columns, sharer, sharers);
  else multiply_one(acc, channel, row, columns, sharer, sharers);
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
    if ((lane_id() & (sharers - 1)) == 4 * mma_quad() && own < size)
      finish(0, own + 2 * mma_quad(), with_row_factors(acc, channel, 2 * mma_quad()));
  } else {
    float2 acc[STRIP / 8][1];
    auto channel = [&](int i) { return w2.channel(min(first + i, size - 1), size, w2.width); };
    multiply_few(acc, channel, row, w2.width, 0, 1);
#pragma unroll
    for (int m = 0, i = few_channel(); m < STRIP / 8; m++, i += 8)
      if (first + 8 * m < size) finish(few_token(), first + i, with_row_factors(acc[m][0], channel, i));
  }
}
