// A matmul for one token. A block's warps form teams of 2 ** `power`, and a team shares the columns of BLOCK_N
// channels.
#include "sm70/projections.cuh"

constexpr int WARPS = Format::RUN == 32 ? 4 : 8, BLOCK_N = 4;
struct Shared { float shares[WARPS][BLOCK_N]; };
SHARED_MEMORY(Shared)

KERNEL(32 * WARPS, Format::RUN == 32 ? 5 : LAYOUT == INT8 || (NORM && LAYOUT) ? 3 : 4)
project_one(MATMUL_PARAMETERS, int power) {
  Matmul matmul = MATMUL;
  auto& shares = shared().shares;
  int sharers = 1 << power, teams = WARPS >> power, first = blockIdx.x * teams * BLOCK_N;
  float acc[BLOCK_N] = {};
  auto channel = [&](int i) { return matmul.channel(first + (warp_id() >> power) * BLOCK_N + i); };
  auto row = matmul.row(0, NORM ? matmul.scale(0) : 1);
  multiply_one(acc, channel, row, columns, threadIdx.x & (32 * sharers - 1), 32 * sharers);
  // Each quarter of the warp takes over one channel.
  float halves[] = {trade(acc[0], acc[2], 16), trade(acc[1], acc[3], 16)};
  float sum = warp_sum<8>(trade(halves[0], halves[1], 8));
  if (lane_id() % 8 == 0) shares[warp_id()][lane_id() / 8] = sum;
  __syncthreads();
  if (unsigned i = 2 * threadIdx.x, team = i / BLOCK_N; team < teams) {
    float2 total = {};
#pragma unroll 1
    for (int warp = team * sharers; warp < (team + 1) * sharers; warp++)
      total.x += shares[warp][i % BLOCK_N], total.y += shares[warp][i % BLOCK_N + 1];
    matmul.finish(0, first + i, total);
  }
}
