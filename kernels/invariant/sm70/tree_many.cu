// `tree_few` for many tokens. A block takes 64 tokens and 128 channels through the leaves in turn. There are no
// registers left for the subtrees that wait for their right neighbours, so each thread keeps its own in `waiting`.
#define NORM 0
#define INVARIANT 1
#include "invariant/sm70/chains.cuh"
#include "invariant/sm70/leaves.cuh"
#include "sm70/projections.cuh"

using Tile = ManyChains;
constexpr int BATCH = 64, FOURS = sizeof(Tile::Sums) / sizeof(float4);
using Subtree = float4[FOURS][Tile::THREADS];
SHARED_MEMORY(Tile)

DEVICE void keep(Subtree& subtree, const Tile::Sums& sums) {
#pragma unroll
  for (int i = 0; i < FOURS; i++) {
    const float* four = sums[i / 2] + i % 2 * 4;
    subtree[i][threadIdx.x] = {four[0], four[1], four[2], four[3]};
  }
}

DEVICE void add_kept(const Subtree& subtree, Tile::Sums& sums) {
#pragma unroll
  for (int i = 0; i < FOURS; i++) {
    float* four = sums[i / 2] + i % 2 * 4;
    float4 left = subtree[i][threadIdx.x];
    four[0] += left.x, four[1] += left.y, four[2] += left.z, four[3] += left.w;
  }
}

KERNEL(Tile::THREADS, 2) tree_many(MATMUL_PARAMETERS, LEAF_PARAMETERS, int leaf_shift, float* waiting) {
  Matmul matmul = MATMUL;
  int first_token = blockIdx.x * BATCH, first_channel = blockIdx.y * Tile::BLOCK_N;
  auto subtree = [&](int level) -> Subtree& {
    return reinterpret_cast<Subtree*>(waiting)[(level * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x];
  };
  Tile::Sums sums;
#pragma unroll 1
  for (int leaf = 0;; leaf++) {
    Tile::each_pair(sums, [](int, int, float& x, float& y) { x = y = 0; });
    auto channel = [&](int i) { return matmul.channel(first_channel + i); };
    auto row = [&](int t) { return Row{matmul.row(first_token + t).values.values + leaf * leaf_shift}; };
    if (int2 runs = leaf_runs<Format::RUN>(LEAVES, leaf); runs.x < runs.y)
      shared().accumulate(sums, channel, row, runs.x, runs.y);
    Tile::each_pair(sums, [&](int, int i, float& x, float& y) {
      float2 acc = matmul.completed(first_channel + i, {x, y}, leaf == 0);
      x = acc.x, y = acc.y;
    });
    int level = 0;
#pragma unroll 1
    for (; leaf >> level & 1; level++) add_kept(subtree(level), sums);
    if (leaf == leaf_count - 1) break;
    keep(subtree(level), sums);
  }
  shared().finish_in_a_loop(sums, [&](int t, int i, float2 acc) {
    if (first_token + t < tokens && first_channel + i < channels) matmul.write(first_token + t, first_channel + i, acc);
  });
}
