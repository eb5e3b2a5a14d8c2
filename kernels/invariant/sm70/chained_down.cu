// W2 in the order of `chains.cuh`. A block makes some outputs of one tile's slots, and `partials` has a row of floats
// for each slot. One token needs no sort: each of its slots is a tile.
#define INVARIANT 1
#include "invariant/sm70/chains.cuh"
#include "sm70/experts.cuh"

constexpr int WARPS = 4;
using Matmul = ChainTile<Routed, BATCH, WARPS>::Type;
SHARED_MEMORY(Matmul)

template <class Format, class Inputs, class Finish>
DEVICE void multiply_outputs(Matrix<Format> w2, int size, Inputs row, Finish finish) {
  int first = blockIdx.x * Matmul::BLOCK_N;
  auto channel = [&](int i) { return w2.channel(min(first + i, size - 1), size, w2.width); };
  shared().multiply(channel, row, w2.width, [&](int t, int i, float2 acc) {
    if (first + i < size) finish(t, first + i, with_row_factors(acc, channel, i));
  });
}

KERNEL(32 * WARPS, BLOCKS_ON_SM<Matmul>)
chained_down(const half* hidden, float* partials, const int* order, const Tile* tiles, int size, LAYER_PARAMETERS,
             const int* topk_ids, int top_k, int choices, int first, int count) {
  Layer w2 = LAYER;
  Routing routing{topk_ids, top_k, choices, first, count};
  Tile tile = BATCH == 1 ? Tile{routing.expert(0, blockIdx.y), int(blockIdx.y), 1} : tiles[blockIdx.y];
  if (!tile.size || tile.expert == NOT_LOCAL) return;
  auto row = [&](int t) { return Row{hidden + int64(tile.begin + min(t, tile.size - 1)) * w2.stride()}; };
  auto finish = [&](int t, int output, float2 acc) {
    if (t < tile.size) store(partials + int64(BATCH == 1 ? tile.begin : tile.slot(order, t)) * size + output, acc);
  };
  WITH_MATRIX(w2, tile.expert, multiply_outputs(matrix, size, row, finish));
}
