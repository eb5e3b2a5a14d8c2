// A product for one token. A block's warps form teams of 2 ** `power`, and a team shares the columns of LINES lines.
#include "sm70/projections.cuh"

constexpr int WARPS = 8, LINES = 4;
struct Shared { float shares[WARPS][LINES]; };
SHARED_MEMORY(Shared)

KERNEL(32 * WARPS, 4) project_one(PRODUCT_PARAMETERS, int power) {
  Product product = PRODUCT;
  auto& shares = shared().shares;
  int sharers = 1 << power, sharer = threadIdx.x & (32 * sharers - 1);
  int first = ((blockIdx.x * WARPS + warp_id()) >> power) * LINES;
  float sums[LINES] = {};
  auto line = [&](int i) { return product.line(first + i); };
  multiply_one<1>(sums, line, product.row(0, NORM ? product.scale(0) : 1), columns, sharer, 32 * sharers);
#pragma unroll
  for (int i = 0; i < LINES; i++) {
    float sum = warp_sum(sums[i]);
    if (lane_id() == 0) shares[warp_id()][i] = sum;
  }
  __syncthreads();
  if (int i = 2 * sharer; i < LINES) {
    float2 total = {};
#pragma unroll 1
    for (int warp = warp_id(); warp < warp_id() + sharers; warp++)
      total.x += shares[warp][i], total.y += shares[warp][i + 1];
    product.finish(0, first + i, total);
  }
}
