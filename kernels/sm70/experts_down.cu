// W2 and the weighted sum, in router order. A block makes a strip of every token's output. Its warps take the experts
// in turn and leave each route's output in shared memory, rounded to half unless `wide`. Those are then summed.
#include "sm70/experts.cuh"

constexpr int THREADS = 256, MAX_SLOTS = BATCH * (MAX_TOP_K + 1);
struct Job { int expert, slot, piece; };
struct Shared {
  float2 partials[MAX_SLOTS][STRIP / 2];
  int topk_ids[MAX_SLOTS];
  float weights[MAX_SLOTS], shared_weights[BATCH];
  Job jobs[MAX_SLOTS * MAX_PIECES];
  int job_count;
};
SHARED_MEMORY(Shared)

KERNEL(THREADS, 2)
experts_down(const half* hidden, void* out, const float* weights, const float* shared_weights, const float* biases,
             int tokens, int size, int wide, LAYER_PARAMETERS, const int* topk_ids, int top_k, int choices, int first,
             int count) {
  Shared& s = shared();
  Layer w2 = LAYER;
  Routing routing{s.topk_ids, top_k, choices, first, count};
  int i = threadIdx.x, first_output = blockIdx.x * STRIP;
  if (i < tokens * top_k) s.topk_ids[i] = topk_ids[i], s.weights[i] = weights[i];
  if (i < tokens) s.shared_weights[i] = shared_weights ? shared_weights[i] : 1;
  if (i == 0) s.job_count = 0;
  __syncthreads();

  // The jobs are the slots that worked in `experts_up`. No sum depends on their order.
  if (i < tokens * choices) {
    int expert = BATCH == 1 ? routing.expert(0, i) : routing.expert(i), pieces = 0;
    if (BATCH == 1 ? expert != NOT_LOCAL : routing.leads(i)) WITH_MATRIX(w2, expert, pieces = count_pieces(matrix));
    for (int at = atomicAdd(&s.job_count, pieces), piece = 0; piece < pieces; piece++)
      s.jobs[at + piece] = {expert, i, piece};
  }
  __syncthreads();

  for (int j = warp_id(); j < s.job_count; j += THREADS / 32) {
    Job job = s.jobs[j];
    auto named = [&](int t) { return BATCH == 1 ? 1u << job.slot : t < tokens ? routing.naming(t, job.expert) : 0; };
    auto row = [&](int t) {
      unsigned bits = named(t);
      return Row{hidden + (bits ? t * choices + __ffs(bits) - 1 : job.slot) * w2.stride()};
    };
    const float* bias = routing.bias_of(job.expert, biases, size);
    auto finish = [&](int t, int output, float2 acc) {
      acc = with_bias(wide ? acc : to_floats(to_halves(acc.x, acc.y)), bias, output, output + 1);
      for (unsigned bits = named(t); bits; bits &= bits - 1)
        s.partials[t * choices + __ffs(bits) - 1][(output - first_output) >> 1] = acc;
    };
    WITH_MATRIX(w2, job.expert, multiply_strip(matrix, size, first_output, job.piece, row, finish));
  }
  __syncthreads();

  int token = i / (STRIP / 2), pair = i % (STRIP / 2), column = first_output + 2 * pair;
  if (token >= tokens || column >= size) return;
  auto output = [&](int index, int) { return s.partials[token * choices + index][pair]; };
  float2 sum = routing.weighted_sum(token, s.weights, s.shared_weights[token], output);
  store_outputs(out, token * size + column, sum, wide);
}
