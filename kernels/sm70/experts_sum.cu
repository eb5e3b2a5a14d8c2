// The sorted path's last step: each token's weighted sum of its experts' outputs. A thread makes two values.
// `partials` and `out` hold halves, or if WIDE floats.
#include "sm70/routing.cuh"

constexpr int THREADS = 256;

KERNEL(THREADS, 8)
experts_sum(const void* partials, void* out, const float* weights, const float* shared_weights, const float* biases,
            int size, const int* topk_ids, int top_k, int choices, int first, int count) {
  Routing routing{topk_ids, top_k, choices, first, count};
  int64 token = blockIdx.x;
  int column = 2 * (blockIdx.y * THREADS + threadIdx.x);
  if (column >= size) return;
  auto output = [&](int index, int expert) {
    int64 at = token * choices * size + column + index * size;
    float2 x = WIDE ? load<float2>(static_cast<const float*>(partials) + at)
                    : to_floats(load<half2>(static_cast<const half*>(partials) + at));
    return HAS_BIAS ? with_bias(x, routing.bias_of(expert, biases, size), column, column + 1) : x;
  };
  float2 sum = routing.weighted_sum(token, weights, shared_weights ? shared_weights[token] : 1, output);
  store_outputs(out, token * size + column, sum, WIDE);
}
