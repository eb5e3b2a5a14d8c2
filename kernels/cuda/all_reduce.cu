// A sum across ranks in one step. Each rank pushes its values into every rank's inbox, and adds up its own inbox
// pairwise, neighbours first, so all get the same bits. KIND is 0 for float32, 1 for float16 and 2 for bfloat16.
//
// Block b always takes the same 4 KiB and has its own lane of the inbox, so it waits for no other block of its GPU.
// It counts its own turns, so a replayed graph needs nothing from the host. A lane has two slots, used in turn: nobody
// can be two turns ahead, since finishing a turn takes everybody's values for it.
#include "cuda/common.cuh"

constexpr int THREADS = 256, MAX_RANKS = 8;

struct Lane {
  uint4 slots[2][MAX_RANKS][THREADS];
  unsigned arrived[MAX_RANKS], turn, broken, padding[22];
};
static_assert(sizeof(Lane) == 65664, "LANE_BYTES in all_reduce.py");

struct Shared { int late; };
SHARED_MEMORY(Shared)

DEVICE float2 widen(unsigned x) {
  if (KIND == 0) return {__uint_as_float(x), 0};
  return KIND == 1 ? to_floats(x) : float2{__uint_as_float(x << 16), __uint_as_float(x & 0xFFFF0000)};
}

DEVICE unsigned narrow(float2 x) {
  if (KIND == 0) return __float_as_uint(x.x);
  return KIND == 1 ? to_halves(x.x, x.y) : to_bfloat16(x.x) | to_bfloat16(x.y) << 16;
}

DEVICE float2 plus(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

DEVICE unsigned pairwise_sum(const unsigned (&x)[MAX_RANKS]) {
  float2 low = plus(plus(widen(x[0]), widen(x[1])), plus(widen(x[2]), widen(x[3])));
  float2 high = plus(plus(widen(x[4]), widen(x[5])), plus(widen(x[6]), widen(x[7])));
  return narrow(plus(low, high));
}

// `given_up` is in the host's memory. The host sets it to end the waits, and so does a wait that outlasts `timeout_ns`
// nanoseconds. The result is then NaN, as are all later ones.
KERNEL(THREADS, 1) all_reduce(uint4* x, int count, Lane* const* inboxes, int rank, int ranks, volatile int* given_up,
                              int64 timeout_ns) {
  int thread = threadIdx.x, i = blockIdx.x * THREADS + thread;
  Lane& own = inboxes[rank][blockIdx.x];
  unsigned turn = own.turn + 1, broken = own.broken;
  if (thread == 0) shared().late = broken;
  if (i < count && !broken) {
    uint4 values = x[i];
    for (int peer = 0; peer < ranks; peer++) inboxes[peer][blockIdx.x].slots[turn % 2][rank][thread] = values;
  }
  __syncthreads();
  if (thread < ranks && !broken) {
    __threadfence_system();
    *(volatile unsigned*)&inboxes[thread][blockIdx.x].arrived[rank] = turn;
    int64 start = nanoseconds();
    for (unsigned spins = 1; int(*(volatile unsigned*)&own.arrived[thread] - turn) < 0; spins++)
      if (spins % 1024 == 0 && (*given_up || nanoseconds() - start > timeout_ns)) {
        shared().late = *given_up = 1;
        break;
      }
    __threadfence_system();
  }
  __syncthreads();
  if (thread == 0) own.turn = turn, own.broken = shared().late;
  if (i >= count) return;
  unsigned words[4][MAX_RANKS];
#pragma unroll
  for (int peer = 0; peer < MAX_RANKS; peer++) {
    uint4 values = peer < ranks ? load_fresh(&own.slots[turn % 2][peer][thread]) : uint4{0, 0, 0, 0};
    words[0][peer] = values.x, words[1][peer] = values.y, words[2][peer] = values.z, words[3][peer] = values.w;
  }
  uint4 result = {pairwise_sum(words[0]), pairwise_sum(words[1]), pairwise_sum(words[2]), pairwise_sum(words[3])};
  x[i] = shared().late ? uint4{~0u, ~0u, ~0u, ~0u} : result;
}
