// A matmul for a few tokens. A block takes BATCH tokens and HEIGHT channels, and its warps share the columns. Blocks
// with the same channels start together, so that all but one find the weights in L2.
#include "sm70/projections.cuh"

constexpr int WARPS = 8;
struct Shared {
  FewTile<HEIGHT / 8, BATCH / 8, WARPS> tile;
  float scales[BATCH];
};
SHARED_MEMORY(Shared)

KERNEL(32 * WARPS, BATCH > 8 || Format::RUN == 32 ? 1 : 2) project_few(MATMUL_PARAMETERS) {
  Matmul matmul = MATMUL;
  int first_token = blockIdx.x * BATCH, first_channel = blockIdx.y * HEIGHT;
  if (NORM) {
    for (int t = warp_id(); t < BATCH; t += WARPS) {
      float scale = matmul.scale(first_token + t);
      if (lane_id() == 0) shared().scales[t] = scale;
    }
    __syncthreads();
  }
  shared().tile.multiply(
      [&](int i) { return matmul.channel(first_channel + i); },
      [&](int t) { return matmul.row(first_token + t, NORM ? shared().scales[t] : 1); }, columns,
      [&](int t, int i, float2 acc) { matmul.finish(first_token + t, first_channel + i, acc); });
}
