// W2 on the sorted path. A block makes some outputs of one tile's slots, and puts them back in the router's order:
// `partials` has a row for each slot, of halves or if WIDE of floats. The sum adds the bias.
#include "sm70/experts.cuh"

constexpr int WARPS = 4;
#if BATCH > 8
SHARED_MEMORY(ManyTile<BATCH>)
#endif

template <class Format, class Inputs, class Finish>
DEVICE void multiply_outputs(Matrix<Format> w2, int size, Inputs row, Finish finish) {
#if BATCH > 8
  int first = blockIdx.x * ManyTile<BATCH>::BLOCK_N;
  auto channel = [&](int i) { return w2.channel(min(first + i, size - 1), size, w2.width); };
  shared().multiply(channel, row, w2.width, [&](int t, int i, float2 acc) {
    if (first + i < size) finish(t, first + i, with_row_factors(acc, channel, i));
  });
#else
  int first = (blockIdx.x * WARPS + warp_id()) * STRIP;
  if (first >= size) return;
  for (int piece = 0; piece < count_pieces(w2); piece++) multiply_strip(w2, size, first, piece, row, finish);
#endif
}

KERNEL(32 * WARPS, BATCH > 8 ? 2 : 4)
experts_sorted_down(const half* hidden, void* partials, const int* order, const Tile* tiles, int size, LAYER_PARAMETERS,
                    int count) {
  Layer w2 = LAYER;
  Tile tile = tiles[blockIdx.y];
  if (!tile.size) return;
  auto row = [&](int t) { return Row{hidden + int64(tile.begin + min(t, tile.size - 1)) * w2.stride()}; };
  auto finish = [&](int t, int output, float2 acc) {
    if (t < tile.size) store_outputs(partials, int64(tile.slot(order, t)) * size + output, acc, WIDE);
  };
  WITH_MATRIX(w2, tile.expert, multiply_outputs(matrix, size, row, finish));
}
