// W13 and the gate. A block makes some hidden values of one expert, for up to BATCH tokens. It reads their rows of x in
// place, so one row serves all of a token's experts.
//
// In router order (no `tiles`) there are blocks for each slot, and `hidden` has a row for each. Of several tokens, the
// first slot to name an expert works for all, and fills the row of each token's first such slot. On the sorted path
// there are blocks for each tile, and the rows of `hidden` follow `order`.
//
// A thread of a large tile makes up to 32 values, so SILU_ONLY spares it the biases and the choice of activation.
// With INVARIANT, every BATCH adds in the one order of `chains.cuh`.
#include "invariant/sm70/chains.cuh"
#include "sm70/experts.cuh"

constexpr int WARPS = BATCH == 1 && !INVARIANT ? 2 : 4;

#if INVARIANT
using Matmul = ChainTile<Routed, BATCH, WARPS>::Type;
constexpr int BLOCK_N = Matmul::BLOCK_N;
#elif BATCH == 1
constexpr int BLOCK_N = 8;
struct Matmul {
  float2 shares[WARPS][BLOCK_N / 2];

  template <class Channels, class Inputs, class Finish>
  DEVICE void multiply(Channels channel, Inputs row, int columns, Finish finish) {
    float2 share = multiply_eight(channel, row(0), columns, 32 * WARPS), total = {};
    if (mma_index() == 0) shares[warp_id()][mma_quad()] = share;
    __syncthreads();
    if (threadIdx.x >= BLOCK_N / 2) return;
    for (auto& of_warp : shares) total.x += of_warp[threadIdx.x].x, total.y += of_warp[threadIdx.x].y;
    finish(0, 2 * threadIdx.x, total);
  }
};
#elif BATCH == 8
constexpr int BLOCK_N = 16;
using Matmul = FewTile<BLOCK_N / 8, 1, WARPS>;
#else
using Matmul = ManyTile<BATCH>;
constexpr int BLOCK_N = Matmul::BLOCK_N;
#endif
SHARED_MEMORY(Matmul)

// The comparisons let NaN through.
DEVICE half clamp_and_activate(float gate, float up, float limit, int activation) {
  return to_half(activate(gate > limit ? limit : gate, up > limit ? limit : up < -limit ? -limit : up, activation));
}

// Calls put(row, value, its gate and up projection) for this block's hidden values.
template <class Format, class Inputs, class Put>
DEVICE void multiply_pairs(Matrix<Format> w13, int size, Inputs row, Put put) {
  int first = blockIdx.x * (BLOCK_N / 2), width = w13.width;
  if (first >= width) return;
  auto channel = [&](int i) {
    int value = BLOCK_N > 16 ? min(first + i / 2, width - 1) : first + i / 2;
    return w13.channel(i % 2 * width + value, 2 * width, size);
  };
  shared().multiply(channel, row, size, [&](int t, int i, float2 acc) {
    if (first + i / 2 < width) put(t, first + i / 2, with_row_factors(acc, channel, i));
  });
}

KERNEL(32 * WARPS, INVARIANT ? BLOCKS_ON_SM<Matmul> : (BATCH > 8 ? 8 : 16) / WARPS)
experts_up(const half* x, half* hidden, const int* order, const Tile* tiles, int tokens, int size, float limit,
           int activation, const float* biases, LAYER_PARAMETERS, const int* topk_ids, int top_k, int choices,
           int first, int count) {
  Layer w13 = LAYER;
  Routing routing{topk_ids, top_k, choices, first, count};
  bool sorted = INVARIANT ? BATCH > 1 : BATCH > 8 || tiles;
  int slot = blockIdx.y;
  Tile tile = sorted ? tiles[blockIdx.y] : Tile{BATCH == 1 ? routing.expert(0, slot) : routing.expert(slot)};
  if (sorted ? !tile.size : BATCH == 1 ? tile.expert == NOT_LOCAL : !routing.leads(slot)) return;

  // The row of `hidden` for the matmul's row t, or -1 if that row is idle. An idle row reads the first one's input.
  auto target = [&](int t) {
    if (sorted) return t < tile.size ? tile.begin + t : -1;
    if (BATCH == 1) return slot;
    unsigned named = t < tokens ? routing.naming(t, tile.expert) : 0;
    return named ? t * choices + __ffs(named) - 1 : -1;
  };
  auto row = [&](int t) {
    int64 token = BATCH == 1 ? 0 : sorted ? tile.slot(order, t) / choices : target(t) < 0 ? slot / choices : t;
    return Row{x + token * size};
  };
  if (SILU_ONLY) activation = SILU, biases = nullptr;
  const float* bias = routing.bias_of(tile.expert, biases, 2 * width);
  auto put = [&](int t, int value, float2 acc) {
    int64 at = target(t);
    if (at < 0) return;
    acc = with_bias(acc, bias, value, width + value);
    hidden[at * w13.stride() + value] = clamp_and_activate(acc.x, acc.y, limit, activation);
  };
  WITH_MATRIX(w13, tile.expert, multiply_pairs(matrix, size, row, put));
}
