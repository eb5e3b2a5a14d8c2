// W13 and the gate. A block makes some hidden values of one expert, for up to BATCH tokens. It reads their rows of x in
// place, so one row serves all of a token's experts.
//
// In router order (no `tiles`) there are blocks for each slot, and `hidden` has a line for each. Of several tokens, the
// first slot to name an expert works for all, and fills the line of each token's first such slot. On the sorted path
// there are blocks for each tile, and the lines of `hidden` follow `order`.
#include "sm70/experts.cuh"

constexpr int WARPS = BATCH == 1 ? 2 : 4;

#if BATCH == 1
constexpr int LINES = 8;
struct Product {
  float2 shares[WARPS][LINES / 2];

  template <class Lines, class Inputs, class Finish>
  DEVICE void multiply(Lines line, Inputs row, int columns, Finish finish) {
    float2 share = multiply_eight(line, row(0), columns, 32 * WARPS), total = {};
    if (mma_place() == 0) shares[warp_id()][mma_product()] = share;
    __syncthreads();
    if (threadIdx.x >= LINES / 2) return;
    for (auto& of_warp : shares) total.x += of_warp[threadIdx.x].x, total.y += of_warp[threadIdx.x].y;
    finish(0, 2 * threadIdx.x, total);
  }
};
#elif BATCH == 8
constexpr int LINES = 16;
using Product = FewTile<LINES / 8, 1, WARPS>;
#else
using Product = GroupedTile;
constexpr int LINES = Product::LINES;
#endif
SHARED_MEMORY(Product)

// The comparisons let NaN through.
DEVICE half activate(float gate, float up, float limit) {
  return to_half(silu(gate > limit ? limit : gate) * (up > limit ? limit : up < -limit ? -limit : up));
}

// Calls put(row, value, its gate and up projection) for this block's hidden values.
template <class Format, class Inputs, class Put>
DEVICE void multiply_pairs(Matrix<Format> w13, int size, Inputs row, Put put) {
  int first = blockIdx.x * (LINES / 2), width = w13.width;
  if (first >= width) return;
  auto line = [&](int i) {
    int value = BATCH > 8 ? min(first + i / 2, width - 1) : first + i / 2;
    return w13.line(i % 2 * width + value, 2 * width, size);
  };
  shared().multiply(line, row, size, [&](int t, int i, float2 sums) {
    if (first + i / 2 < width) put(t, first + i / 2, sums);
  });
}

KERNEL(32 * WARPS, (BATCH > 8 ? 8 : 16) / WARPS)
experts_up(const half* x, half* hidden, const int* order, const Tile* tiles, int tokens, int size, float limit,
           const byte* codes, const byte* scales, const byte* shared_codes, const byte* shared_scales, int width,
           int shared_width, const int* numbers, int top_k, int places, int first, int count) {
  Layer w13{codes, scales, shared_codes, shared_scales, width, shared_width, count};
  Routing routing{numbers, top_k, places, first, count};
  bool sorted = BATCH > 8 || tiles;
  int slot = blockIdx.y;
  Tile tile = sorted ? tiles[blockIdx.y] : Tile{BATCH == 1 ? routing.expert(0, slot) : routing.expert(slot)};
  if (sorted ? !tile.size : BATCH == 1 ? tile.expert == ELSEWHERE : !routing.leads(slot)) return;

  // The line of `hidden` for the product's row t, or -1 if that row is idle. An idle row reads the first one's input.
  auto target = [&](int t) {
    if (sorted) return t < tile.size ? tile.begin + t : -1;
    if (BATCH == 1) return slot;
    unsigned named = t < tokens ? routing.naming(t, tile.expert) : 0;
    return named ? t * places + __ffs(named) - 1 : -1;
  };
  auto row = [&](int t) {
    int64 token = BATCH == 1 ? 0 : sorted ? tile.slot(order, t) / places : target(t) < 0 ? slot / places : t;
    return Row{x + token * size};
  };
  auto put = [&](int t, int value, float2 sums) {
    if (int64 at = target(t); at >= 0) hidden[at * w13.stride() + value] = activate(sums.x, sums.y, limit);
  };
  WITH_MATRIX(w13, tile.expert, multiply_pairs(matrix, size, row, put));
}
