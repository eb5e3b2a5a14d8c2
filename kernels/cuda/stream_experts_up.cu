// W13 and the gate of a few tokens' experts. `hidden` has eight rows for each job.
//
// An item is 16 hidden values of one job. The blocks divide the items, and a block's warps the columns. The first
// blocks begin with the shared expert, whose weights they can load while the router still runs.
constexpr int TILES = 2, STAGES = 2;
#include "cuda/expert_stream.cuh"

struct Shared {
  Slot rings[WARPS][STAGES];
  float4 shares[2][WARPS][TILES][32];  // For even and odd items, so that each needs only one barrier.
  Jobs jobs;
};
SHARED_MEMORY(Shared)

struct Layer {
  const unsigned short* x;
  unsigned short* hidden;
  int size, hidden_stride, activation;
  float limit;

  // The comparisons let NaN through.
  DEVICE unsigned short value(float gate, float up) const {
    up = up > limit ? limit : up < -limit ? -limit : up;
    return to_pair(activate(gate > limit ? limit : gate, up, activation), 0);
  }
};

struct Up {
  static constexpr int tile_rows = 8, VALUES = TILES * tile_rows;
  Layer layer;
  int lower_rows, first_job;  // `lower_rows` is the width.
  unsigned inverse = ~0u / (lower_rows / VALUES) + 1;

  DEVICE int job_of(int item) const { return first_job + __umulhi(item, inverse); }
  DEVICE int first_value(int item) const { return item * VALUES - (job_of(item) - first_job) * lower_rows; }
  DEVICE const Job& job(int item) const { return shared().jobs.list[job_of(item)]; }
  DEVICE int first_row(int item) const { return job(item).expert * 2 * lower_rows + first_value(item); }
  DEVICE const unsigned short* inputs(int item, int column) const {
    return layer.x + job(item).tokens[column] * layer.size;
  }

  DEVICE void finish(int item, const Sums& sums) const {
    auto& shares = shared().shares[item & 1];
#pragma unroll
    for (int t = 0; t < TILES; t++) shares[warp_id()][t][lane_id()] = {sums[t][0], sums[t][1], sums[t][2], sums[t][3]};
    __syncthreads();
    int t = warp_id() - item * TILES & WARPS - 1, column = lane_id() % 4 * 2;  // The warps take turns.
    if (t >= TILES) return;
    float4 total = {};
#pragma unroll
    for (auto& of_warp : shares) {
      float4 share = of_warp[t][lane_id()];
      total = {total.x + share.x, total.y + share.y, total.z + share.z, total.w + share.w};
    }
    unsigned short* target = layer.hidden + (job_of(item) * JOB_TOKENS + column) * layer.hidden_stride;
    target += first_value(item) + t * tile_rows + lane_id() / 4;
    if (column < job(item).count) target[0] = layer.value(total.x, total.z);
    if (column + 1 < job(item).count) target[layer.hidden_stride] = layer.value(total.y, total.w);
  }
};

template <class F> DEVICE Stream<F, STAGES, Up> start(Up work, Stored w, int first_item, int end_item) {
  int boxes = count_boxes<F>(work.layer.size);
  int first_box = boxes * warp_id() / WARPS, end_box = boxes * (warp_id() + 1) / WARPS;
  Steps steps{first_item, first_box, (end_item - first_item) * (end_box - first_box), first_box, end_box};
  return {work, w, work.layer.size, shared().rings[warp_id()], steps};
}

// A row of W13 has a box for each warp, or more. `sharing` blocks take the shared expert, which costs each of them as
// much as `head_start` other items.
KERNEL(THREADS, 2)
stream_experts_up(const unsigned short* x, unsigned short* hidden, WEIGHT_PARAMETERS(routed), WEIGHT_PARAMETERS(common),
                  int size, int width, int shared_width, int activation, float limit, int sharing, int head_start,
                  const int* topk_ids, int tokens, int top_k, int first_expert, int num_experts, int shared_jobs) {
  Routing routing{topk_ids, tokens, top_k, first_expert, num_experts, shared_jobs};
  Layer layer{x, hidden, size, max(width, shared_width), activation, limit};
  Jobs& jobs = shared().jobs;
  int block = blockIdx.x, blocks = gridDim.x;
  jobs.begin(routing);
  // The next kernel reads the routes before it waits, so it may start only once they are known.
  auto await_routes = [] { await_earlier_kernels(), let_next_kernel_start(); };
  if (block < sharing) {
    int items = shared_jobs * shared_width / Up::VALUES;
    auto stream = start<SharedExpert>({layer, shared_width, 0}, WEIGHT(common), items * block / sharing,
                                      items * (block + 1) / sharing);
    await_routes();
    stream.run();
  }
  Up work{layer, width, shared_jobs};
  await_routes();
  int items = (jobs.complete(routing, routing.expert(threadIdx.x)) - shared_jobs) * (width / Up::VALUES);

  bool only_shared = items < (blocks - sharing) * head_start;  // Then those blocks have done enough.
  auto first_item = [&](unsigned i) {
    if (only_shared) return max(int(i) - sharing, 0) * unsigned(items) / (blocks - sharing);
    return i * (items + sharing * head_start) / blocks - min(i, sharing) * head_start;
  };
  auto stream = start<Routed>(work, WEIGHT(routed), first_item(block), first_item(block + 1));
  stream.run();
}
