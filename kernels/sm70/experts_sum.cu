// The sorted path's last step: each token's weighted sum of its experts' outputs. A thread makes two values.
#include "sm70/routing.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 8) experts_sum(const half* parts, half* out, const float* weights, int size, const int* numbers,
                               int top_k, int places, int first, int count) {
  Routing routing{numbers, top_k, places, first, count};
  int64 token = blockIdx.x;
  int column = 2 * (blockIdx.y * THREADS + threadIdx.x);
  if (column >= size) return;
  half2 sum = routing.weighted_sum(token, weights, parts + token * places * size + column, size);
  store(out + token * size + column, sum);
}
