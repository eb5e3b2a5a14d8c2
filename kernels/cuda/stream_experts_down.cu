// W2 and the weighted sum of a few tokens' experts.
//
// A block makes 16 * TILES outputs of every token. An item is a job, and the warps divide the steps of all jobs. Each
// keeps its own sums, which are added up in a fixed order. The rings fill while the kernel before still runs.
#include "cuda/expert_stream.cuh"

constexpr int OUTPUTS = 16 * TILES, STAGES = TILES == 1 ? 3 : 2;
struct Shared {
  Slot rings[WARPS][STAGES], shared_slots[WARPS];
  float totals[WARPS][TOKENS][OUTPUTS], weights[MOST_JOBS][JOB_TOKENS], route_weights[THREADS];
  short route_experts[THREADS];
  Jobs jobs;
};
SHARED_MEMORY(Shared)

struct Down {
  static constexpr int tile_rows = 16, lower_rows = 8;
  const unsigned short* hidden;
  int size, hidden_stride;

  DEVICE int first_row(int job) const { return shared().jobs.list[job].expert * size + blockIdx.x * OUTPUTS; }
  DEVICE const unsigned short* inputs(int job, int column) const {
    return hidden + (job * JOB_TOKENS + min(column, shared().jobs.list[job].count - 1)) * hidden_stride;
  }

  DEVICE void finish(int number, const Sums& sums) const {
    const Job& job = shared().jobs.list[number];
#pragma unroll
    for (int j = 0, column = lane_id() % 4 * 2; j < 2; j++, column++) {
      if (column >= job.count) break;
      float weight = shared().weights[number][column];
      float* totals = shared().totals[warp_id()][job.tokens[column]] + lane_id() / 4;
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++) totals[8 * i] = fmaf(weight, sums[i / 2][i % 2 * 2 + j], totals[8 * i]);
    }
  }
};

// The warp's part of the jobs from `first` to `end`. With few steps, those that get the shared expert's come last.
template <class F> DEVICE Steps share_of(int first, int end, int width, int warp) {
  int boxes = count_boxes<F>(width), steps = (end - first) * boxes;
  int begin = cdiv(steps * warp, WARPS), left = cdiv(steps * (warp + 1), WARPS) - begin;
  return {first + begin / max(boxes, 1), begin % max(boxes, 1), left, 0, boxes};
}

// A token that names an expert twice has one column, with the sum of the weights.
DEVICE void place_weight(const Routing& routing, int expert) {
  Shared& s = shared();
  int token = threadIdx.x / routing.top_k, rank = __popc(s.jobs.takers[expert] & (1u << token) - 1);
  float weight = 0;
  for (int route = token * routing.top_k; route < (token + 1) * routing.top_k; route++)
    weight += s.route_experts[route] == expert ? s.route_weights[route] : 0;
  s.weights[s.jobs.firsts[expert] + rank / JOB_TOKENS][rank % JOB_TOKENS] = weight;
}

KERNEL(THREADS, 2)
stream_experts_down(const unsigned short* hidden, void* out, WEIGHT_PARAMETERS(routed), WEIGHT_PARAMETERS(common),
                    const float* topk_weights, const float* shared_weights, int size, int width, int shared_width,
                    int wide, const int* topk_ids, int tokens, int top_k, int first_expert, int num_experts,
                    int shared_jobs) {
  Routing routing{topk_ids, tokens, top_k, first_expert, num_experts, shared_jobs};
  Shared& s = shared();
  let_next_kernel_start();
  int i = threadIdx.x, expert = routing.expert(i);
  s.route_experts[i] = expert, s.route_weights[i] = expert >= 0 ? __ldcg(topk_weights + i) : 0;
  if (shared_jobs && i < tokens)
    s.weights[i / JOB_TOKENS][i % JOB_TOKENS] = shared_weights ? __ldcg(shared_weights + i) : 1;
  for (int at = lane_id(); at < tokens * OUTPUTS; at += 32) s.totals[warp_id()][at / OUTPUTS][at % OUTPUTS] = 0;
  s.jobs.begin(routing);
  int jobs = s.jobs.complete(routing, expert);

  Down work{hidden, size, max(width, shared_width)};
  Stream<SharedExpert, 1, Down> common(work, WEIGHT(common), shared_width, &s.shared_slots[warp_id()],
                                       share_of<SharedExpert>(0, shared_jobs, shared_width, warp_id() ^ 1));
  Stream<Routed, STAGES, Down> routed(work, WEIGHT(routed), width, s.rings[warp_id()],
                                      share_of<Routed>(shared_jobs, jobs, width, warp_id()));
  if (expert >= 0) place_weight(routing, expert);
  __syncthreads();
  await_earlier_kernels();
  common.run();
  routed.run();
  __syncthreads();

  for (int at = 2 * i; at < tokens * OUTPUTS; at += 2 * THREADS) {
    int token = at / OUTPUTS, output = at % OUTPUTS;
    float2 total = {};
#pragma unroll
    for (auto& of_warp : s.totals) total.x += of_warp[token][output], total.y += of_warp[token][output + 1];
    int64 target = token * size + blockIdx.x * OUTPUTS + output;
    if (wide) store(static_cast<float*>(out) + target, total);
    else store(static_cast<unsigned short*>(out) + target, to_pair(total.x, total.y));
  }
}
