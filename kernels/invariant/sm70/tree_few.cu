// A matmul over leaves for a few tokens. A block takes BATCH tokens and 32 channels, and its warps take the chains of
// all leaves in turn. Each leaf finds its inputs `leaf_shift` columns further on in x than the one before.
// Only one token may have a NORM.
#define INVARIANT 1
#include "invariant/sm70/chains.cuh"
#include "invariant/sm70/leaves.cuh"
#include "sm70/projections.cuh"

constexpr int WARPS = 8, CHAIN_COLUMNS = CHAIN_RUNS * Format::RUN;
using Tile = FewChains<Format, BATCH, WARPS>;
struct Shared {
  Tile tile;
  PairwiseSum trees[Tile::PAIRS];  // For one token, so that two blocks fit an SM's registers.
};
SHARED_MEMORY(Shared)

// Lane i knows leaf i, and how many chains there are up to its end. An empty leaf has one chain, of no columns.
struct LeafChains {
  int2 columns;
  int through, leaf_shift;

  DEVICE LeafChains(const Leaves& leaves, int leaf_shift)
      : columns(leaf_runs<Format::RUN>(leaves, lane_id())), leaf_shift(leaf_shift) {
    through = lane_id() < leaves.count ? in_leaf() : 0;
#pragma unroll
    for (int gap = 1; gap < MAX_LEAVES; gap *= 2) through += shuffle(through, lane_id() - gap) * (lane_id() >= gap);
  }

  DEVICE int in_leaf() const { return max(cdiv(columns.y - columns.x, CHAIN_COLUMNS), 1); }
  DEVICE int count() const { return shuffle(through, MAX_LEAVES - 1); }

  DEVICE Chain at(int i) const {
    int leaf = __popc(ballot(lane_id() < MAX_LEAVES && through <= i));
    int first = shuffle(columns.x + (i - through + in_leaf()) * CHAIN_COLUMNS, leaf), end = shuffle(columns.y, leaf);
    return {first, end, leaf * leaf_shift, first + CHAIN_COLUMNS >= end};
  }
};

KERNEL(32 * WARPS, BATCH == 1 ? 2 : 1) tree_few(MATMUL_PARAMETERS, LEAF_PARAMETERS, int leaf_shift) {
  Matmul matmul = MATMUL;
  int first_token = blockIdx.x * BATCH, first_channel = blockIdx.y * Tile::BLOCK_N;
  float scale = NORM ? matmul.scale(0) : 1;
  PairwiseSum in_registers;
  PairwiseSum& tree = BATCH == 1 ? shared().trees[threadIdx.x % Tile::PAIRS] : in_registers;
  if (threadIdx.x < BATCH * Tile::PAIRS) tree.done = 0;
  auto finish_leaf = [&](int t, int i, float2 acc) {
    if (first_token + t >= tokens || first_channel + i >= channels) return;
    acc = tree.add(matmul.completed(first_channel + i, acc, tree.done == 0));
    if (tree.done == leaf_count) matmul.write(first_token + t, first_channel + i, acc);
  };
  shared().tile.multiply_leaves(
      [&](int i) { return matmul.channel(first_channel + i); },
      [&](int t) { return matmul.row(first_token + t, scale); }, LeafChains(LEAVES, leaf_shift), finish_leaf);
}
