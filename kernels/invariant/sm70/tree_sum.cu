// Each token's weighted sum of its experts' outputs, in the order of `Experts.leaves`. A thread makes two values.
// A shared expert's outputs follow the routed ones in `partials`, or if it ran apart they are in `apart`.
#include "invariant/sm70/leaves.cuh"
#include "sm70/routing.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 4)
tree_sum(const float* partials, const float* apart, void* out, const float* weights, const float* shared_weights,
         const float* biases, int size, int wide, LEAF_PARAMETERS, const int* topk_ids, int top_k, int choices,
         int first, int count) {
  Routing routing{topk_ids, top_k, choices, first, count};
  Leaves leaves = LEAVES;
  int64 token = blockIdx.x;
  int column = 2 * (blockIdx.y * THREADS + threadIdx.x);
  if (column >= size) return;
  float2 sums[MAX_LEAVES] = {};
  auto add = [](float2& sum, float weight, float2 x) { sum = {fmaf(weight, x.x, sum.x), fmaf(weight, x.y, sum.y)}; };
  const float* outputs = partials + token * choices * size + column;
  for (int index = 0; index < top_k; index++) {
    int expert = routing.expert(token, index);
    if (expert == NOT_LOCAL) continue;
    float weight = weights[token * top_k + index];
    const float* bias = routing.bias_of(expert, biases, size);
    float2 x = with_bias(load<float2>(outputs + index * size), bias, column, column + 1);
#pragma unroll
    for (int leaf = 0; leaf < MAX_LEAVES; leaf++)
      if (leaves.bounds[leaf] <= expert && expert < leaves.bounds[leaf + 1]) add(sums[leaf], weight, x);
  }
  if (apart || choices > top_k) {
    float2 x = load<float2>(apart ? apart + token * size + column : outputs + top_k * size);
    add(sums[0], shared_weights ? shared_weights[token] : 1, x);
  }
  PairwiseSum tree;
  float2 total;
#pragma unroll
  for (int leaf = 0; leaf < MAX_LEAVES; leaf++)
    if (leaf < leaves.count) total = tree.add(sums[leaf]);
  store_outputs(out, token * size + column, total, wide);
}
