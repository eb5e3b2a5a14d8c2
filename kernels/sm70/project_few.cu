// A product for a few tokens. A block takes BATCH tokens and HEIGHT lines, and its warps share the columns. Blocks with
// the same lines start together, so that all but one find the weights in L2.
#include "sm70/projections.cuh"

constexpr int WARPS = 8;
struct Shared {
  FewTile<HEIGHT / 8, BATCH / 8, WARPS> tile;
  float scales[BATCH];
};
SHARED_MEMORY(Shared)

KERNEL(32 * WARPS, BATCH > 8 ? 1 : 2) project_few(PRODUCT_PARAMETERS) {
  Product product = PRODUCT;
  int first_token = blockIdx.x * BATCH, first_line = blockIdx.y * HEIGHT;
  if (NORM) {
    for (int t = warp_id(); t < BATCH; t += WARPS) {
      float scale = product.scale(first_token + t);
      if (lane_id() == 0) shared().scales[t] = scale;
    }
    __syncthreads();
  }
  shared().tile.multiply(
      [&](int i) { return product.line(first_line + i); },
      [&](int t) { return product.row(first_token + t, NORM ? shared().scales[t] : 1); }, columns,
      [&](int t, int i, float2 sums) { product.finish(first_token + t, first_line + i, sums); });
}
