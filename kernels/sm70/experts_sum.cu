// The sorted path's last step: each token's weighted sum of its experts' outputs. A thread makes two values.
#include "sm70/routing.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 8) experts_sum(const half* partials, half* out, const float* weights, int size, const int* topk_ids,
                               int top_k, int choices, int first, int count) {
  Routing routing{topk_ids, top_k, choices, first, count};
  int64 token = blockIdx.x;
  int column = 2 * (blockIdx.y * THREADS + threadIdx.x);
  if (column >= size) return;
  half2 sum = routing.weighted_sum(token, weights, partials + token * choices * size + column, size);
  store(out + token * size + column, sum);
}
