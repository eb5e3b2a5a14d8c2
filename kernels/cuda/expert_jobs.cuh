// Which experts a few tokens take. Every block lists them for itself, and all get the same list.
//
// A job is one expert and up to eight of its tokens, which are the columns of the tensor cores' tiles. The shared
// expert's jobs come first, and the others follow in the order of the experts.
#pragma once
#include "cuda/common.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, JOB_TOKENS = 8;
constexpr int MOST_EXPERTS = 2 * THREADS, MOST_ROUTES = TOKENS == 8 ? 128 : THREADS;
constexpr int MOST_JOBS = MOST_ROUTES + TOKENS / JOB_TOKENS;

struct Job {
  short expert, count;
  byte tokens[JOB_TOKENS];  // From `count` on, the last one is repeated.
};

struct Routing {
  const int* topk_ids;
  int tokens, top_k, first_expert, num_experts, shared_jobs;

  // Negative for another rank's expert. It reads past L1, so that a kernel may do so before it has waited.
  DEVICE int expert(int route) const {
    int local = route < tokens * top_k ? __ldcg(topk_ids + route) - first_expert : -1;
    return local < num_experts ? local : -1;
  }
};

struct Jobs {
  unsigned takers[MOST_EXPERTS];  // A bit for each token.
  short firsts[MOST_EXPERTS];     // Each expert's first job.
  int counts[WARPS];
  Job list[MOST_JOBS];

  // Returns the number of the next job.
  DEVICE int add(int number, int expert, unsigned tokens) {
#pragma unroll 1
    for (; tokens; number++) {
      Job& job = list[number];
      job.expert = expert, job.count = min(__popc(tokens), JOB_TOKENS);
#pragma unroll
      for (int i = 0, token = 0; i < JOB_TOKENS; i++, tokens &= tokens - 1)
        job.tokens[i] = token = tokens ? __ffs(tokens) - 1 : token;
    }
    return number;
  }

  // What needs no routes.
  DEVICE void begin(const Routing& routing) {
    takers[threadIdx.x] = takers[THREADS + threadIdx.x] = 0;
    if (threadIdx.x == 0 && routing.shared_jobs) add(0, 0, ~0u >> 32 - routing.tokens);
    __syncthreads();
  }

  // Each thread brings the expert of one route. Returns the number of all jobs.
  DEVICE int complete(const Routing& routing, int routed_to) {
    if (routed_to >= 0) atomicOr(takers + routed_to, 1u << threadIdx.x / routing.top_k);
    __syncthreads();
    int expert = 2 * threadIdx.x;
    uint2 own = load<uint2>(takers + expert);
    int count = cdiv(__popc(own.x), JOB_TOKENS) + cdiv(__popc(own.y), JOB_TOKENS);
    int earlier = 0, in_warp = 0;
#pragma unroll
    for (int bit = 0; 1 << bit <= 2 * TOKENS / JOB_TOKENS; bit++) {
      unsigned lanes = ballot(count >> bit & 1);
      earlier += __popc(lanes & (1u << lane_id()) - 1) << bit, in_warp += __popc(lanes) << bit;
    }
    counts[warp_id()] = in_warp;
    __syncthreads();
    int total = routing.shared_jobs, number = total + earlier;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) total += counts[warp], number += warp < warp_id() ? counts[warp] : 0;
    firsts[expert] = number, firsts[expert + 1] = number = add(number, expert, own.x);
    add(number, expert + 1, own.y);
    __syncthreads();
    return total;
  }
};
