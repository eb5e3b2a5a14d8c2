// A matmul for one token. A block's warps form teams of 2 ** `power`, and a team shares the columns of BLOCK_N
// channels. With PAIRED, the first blocks multiply a second weight, which is plain, into float32.
#include "sm70/projections.cuh"

constexpr int WARPS = LAYOUT == PLAIN ? 8 : 4, BLOCK_N = LAYOUT == INT4 ? 8 : 4;
constexpr int WARPS_ON_SM = LAYOUT == INT4 ? 12 : LAYOUT == PLAIN || (LAYOUT == FP8 && !NORM) ? 32 : 24;
struct Shared { float shares[WARPS][BLOCK_N]; };
SHARED_MEMORY(Shared)

template <class Format> DEVICE void multiply_block(const MatmulOf<Format>& matmul, int number, int power) {
  auto& shares = shared().shares;
  int sharers = 1 << power, teams = WARPS >> power, first = number * teams * BLOCK_N;
  float acc[BLOCK_N] = {};
  auto channel = [&](int i) { return matmul.channel(first + (warp_id() >> power) * BLOCK_N + i); };
  auto row = matmul.row(0, NORM ? matmul.scale(0) : 1);
  multiply_one(acc, channel, row, matmul.columns, threadIdx.x & (32 * sharers - 1), 32 * sharers);
  // Each quarter of the warp takes over one channel of every four.
#pragma unroll
  for (int i = 0; i < BLOCK_N; i += 4) {
    float sum = warp_sum<8>(trade(trade(acc[i], acc[i + 2], 16), trade(acc[i + 1], acc[i + 3], 16), 8));
    if (lane_id() % 8 == 0) shares[warp_id()][i + lane_id() / 8] = sum;
  }
  __syncthreads();
  if (unsigned i = 2 * threadIdx.x, team = i / BLOCK_N; team < teams) {
    float2 total = {};
#pragma unroll 1
    for (int warp = team * sharers; warp < (team + 1) * sharers; warp++)
      total.x += shares[warp][i % BLOCK_N], total.y += shares[warp][i % BLOCK_N + 1];
    matmul.finish(0, first + i, total);
  }
}

// All of a block's warps share the second weight's channels.
KERNEL(32 * WARPS, WARPS_ON_SM / WARPS)
project_one(MATMUL_PARAMETERS, int power, const byte* second, float* second_out, int second_channels) {
  int second_blocks = PAIRED ? cdiv(second_channels, BLOCK_N) : 0;
  if (PAIRED && blockIdx.x < second_blocks) {
    MatmulOf<Fp16> plain{x, nullptr, {second}, nullptr, second_out, 0, 0, 1, second_channels, columns, 0, true};
    multiply_block(plain, blockIdx.x, WARPS == 8 ? 3 : 2);
  } else {
    multiply_block(MATMUL, blockIdx.x - second_blocks, power);
  }
}
