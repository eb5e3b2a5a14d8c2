// Merges what `attend_splits` left, exactly as that kernel does when it merges by itself. A thread makes two values of
// one row, and block (x, y, z) has some of those of KV head y and sequence z.
#include "invariant/sm70/splits.cuh"
#include "sm70/unpack.cuh"

constexpr int THREADS = 64, IN_FLIGHT = 16;

KERNEL(THREADS, 8) merge_splits(
    const float* split_sums, const float2* split_totals, half* out, const int* offsets, const int* firsts,
    const int* counts, int first_sequence, int max_rows, int group, int size, int behind, int first_key,
    const float* cache_scales, const float* sinks) {
  int sequence = first_sequence + blockIdx.z, head = blockIdx.y, kv_heads = gridDim.y;
  int value = 2 * (blockIdx.x * THREADS + threadIdx.x), row = value / size, dim = value % size, token = row / group;
  int offset = offsets[sequence], position = firsts[sequence] + token, q_head = head * group + row % group;
  if (row >= max_rows || offset + token >= offsets[sequence + 1]) return;
  half* target = out + (int64(offset + token) * kv_heads * group + q_head) * size + dim;
  if (token >= counts[sequence] || position < first_key) return store(target, half2(0));

  Totals totals;
  float2 sums = {};
  int begin = max(position - behind, 0), end = position + 1;
#pragma unroll 1
  for (int done = 0; done < SPLITS && done * SPAN < end; done += IN_FLIGHT) {
    float2 their_totals[IN_FLIGHT], their_sums[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      int at = ((blockIdx.z * kv_heads + head) * SPLITS + done + i) * max_rows + row;
      their_totals[i] = {NO_SCORE, 0}, their_sums[i] = {};
      if (has_keys(done + i, begin, end))
        their_totals[i] = split_totals[at], their_sums[i] = load<float2>(split_sums + at * size + dim);
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; i++) {
      Factors factors = totals.merge(their_totals[i].x, their_totals[i].y);
      sums = {factors.mix(sums.x, their_sums[i].x), factors.mix(sums.y, their_sums[i].y)};
    }
  }
  float value_scale = cache_scales ? (1 << FP8_SHORTFALL) * cache_scales[kv_heads + head] : 1;
  float factor = totals.last_factor(sinks, q_head, value_scale);
  store(target, to_halves(sums.x * factor, sums.y * factor));
}
