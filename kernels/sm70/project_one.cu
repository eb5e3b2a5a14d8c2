// A matmul for one token. A block's warps form teams of 2 ** `power`, and a team shares the columns of BLOCK_N
// channels.
#include "sm70/projections.cuh"

constexpr int WARPS = 8, BLOCK_N = 4;
struct Shared { float shares[WARPS][BLOCK_N]; };
SHARED_MEMORY(Shared)

KERNEL(32 * WARPS, Format::RUN == 32 || (NORM && LAYOUT) ? 3 : 4) project_one(MATMUL_PARAMETERS, int power) {
  Matmul matmul = MATMUL;
  auto& shares = shared().shares;
  int sharers = 1 << power, sharer = threadIdx.x & (32 * sharers - 1);
  int first = ((blockIdx.x * WARPS + warp_id()) >> power) * BLOCK_N;
  float acc[BLOCK_N] = {};
  auto channel = [&](int i) { return matmul.channel(first + i); };
  multiply_one(acc, channel, matmul.row(0, NORM ? matmul.scale(0) : 1), columns, sharer, 32 * sharers);
#pragma unroll
  for (int i = 0; i < BLOCK_N; i++) {
    float sum = warp_sum(acc[i]);
    if (lane_id() == 0) shares[warp_id()][i] = sum;
  }
  __syncthreads();
  if (int i = 2 * sharer; i < BLOCK_N) {
    float2 total = {};
#pragma unroll 1
    for (int warp = warp_id(); warp < warp_id() + sharers; warp++)
      total.x += shares[warp][i], total.y += shares[warp][i + 1];
    matmul.finish(0, first + i, total);
  }
}
