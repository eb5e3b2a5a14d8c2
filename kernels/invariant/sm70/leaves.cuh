// `Leaves` of layouts.py, as `leaf_arguments` in leaves.py passes them.
#pragma once
#include "cuda/common.cuh"

constexpr int LEVELS = 3, MAX_LEAVES = 1 << LEVELS;

struct Leaves {
  int count, bounds[MAX_LEAVES + 1];

  // An array with a variable index would not stay in registers.
  DEVICE int bound(int leaf) const {
    int found = bounds[0];
#pragma unroll
    for (int i = 1; i <= MAX_LEAVES; i++) found = leaf >= i ? bounds[i] : found;
    return found;
  }
};
#define LEAF_PARAMETERS int leaf_count, int b0, int b1, int b2, int b3, int b4, int b5, int b6, int b7, int b8
#define LEAVES Leaves{leaf_count, {b0, b1, b2, b3, b4, b5, b6, b7, b8}}

// Adds leaves pairwise as they come. Each level keeps the sum of a subtree that waits for its right neighbour.
struct PairwiseSum {
  float2 waiting[LEVELS];
  int done = 0;

  // After the last leaf, it returns the whole tree's sum.
  DEVICE float2 add(float2 sum) {
    bool rises = true;
#pragma unroll
    for (int level = 0; level < LEVELS; level++) {
      bool is_right = done >> level & 1;
      if (rises && is_right) sum = {waiting[level].x + sum.x, waiting[level].y + sum.y};
      if (rises && !is_right) waiting[level] = sum;
      rises &= is_right;
    }
    done++;
    return sum;
  }
};

// The whole runs that hold a leaf's columns. An empty leaf has none.
template <int RUN> DEVICE int2 leaf_runs(const Leaves& leaves, int leaf) {
  int begin = leaves.bound(leaf), end = leaves.bound(leaf + 1);
  return begin < end ? int2{begin / RUN * RUN, cdiv(end, RUN) * RUN} : int2{0, 0};
}
