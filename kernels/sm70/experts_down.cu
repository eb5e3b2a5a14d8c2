// W2 and the weighted sum, in router order. A block makes a strip of every token's output. Its warps take the experts
// in turn and leave each route's output in shared memory, rounded to half. Those are then summed.
#include "sm70/experts.cuh"

constexpr int THREADS = 256, MAX_SLOTS = BATCH * (MAX_TOP_K + 1);
struct Job { int expert, slot, piece; };
struct Shared {
  half partials[MAX_SLOTS][STRIP];
  int topk_ids[MAX_SLOTS];
  float weights[MAX_SLOTS];
  Job jobs[MAX_SLOTS * MAX_PIECES];
  int job_count;
};
SHARED_MEMORY(Shared)

KERNEL(THREADS, 2)
experts_down(const half* hidden, half* out, const float* weights, int tokens, int size, LAYER_PARAMETERS,
             const int* topk_ids, int top_k, int choices, int first, int count) {
  Shared& s = shared();
  Layer w2 = LAYER;
  Routing routing{s.topk_ids, top_k, choices, first, count};
  int i = threadIdx.x, first_output = blockIdx.x * STRIP;
  if (i < tokens * top_k) s.topk_ids[i] = topk_ids[i], s.weights[i] = weights[i];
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
    auto finish = [&](int t, int output, float2 acc) {
      for (unsigned bits = named(t); bits; bits &= bits - 1)
        store(&s.partials[t * choices + __ffs(bits) - 1][output - first_output], to_halves(acc.x, acc.y));
    };
    WITH_MATRIX(w2, job.expert, multiply_strip(matrix, size, first_output, job.piece, row, finish));
  }
  __syncthreads();

  int token = i / (STRIP / 2), column = i % (STRIP / 2) * 2;
  if (token < tokens && first_output + column < size)
    store(out + token * size + first_output + column,
          routing.weighted_sum(token, s.weights, &s.partials[token * choices][column], STRIP));
}
