// A sum across ranks, each of which writes into the others' inboxes. The ranks' values are added pairwise, neighbours
// first, so every rank gets the same bits from both forms:
//   one shot:  each rank sends all its values to every rank, and adds up all of them.
//   two shots: each rank gets one part from every rank, adds that up, and sends the sum to every rank.
// With NORM the sum is added to the residual, whose RMS norm is the result, as in `add_norm`.
// KIND is the type of the values, and GAIN that of the norm's weight and result: 0 float32, 1 float16 or 2 bfloat16.
//
// Block b has its own lane of each inbox, and waits only for block b of the other ranks. A shot is a turn of that lane.
// The lane counts its turns, so a replayed graph needs nothing from the host. It has two slots, used alternately:
// nobody can be two turns ahead, since finishing a turn takes everybody's values for it.
#include "cuda/common.cuh"
#if __CUDA_ARCH__ >= 900
#include "cuda/ampere.cuh"
#endif

// A pack is 16 bytes of the message. Eight of them fill a cache line.
constexpr int VALUES = KIND == 0 ? 4 : 8, LINE_PACKS = 8, SLOT_PACKS = 16384;
constexpr int THREADS = 512, WARPS = THREADS / 32, MAX_RANKS = 8;

struct Lane {
  uint4 slots[2][SLOT_PACKS];
  unsigned arrived[MAX_RANKS], turn, broken, padding[22];
};
static_assert(sizeof(Lane) == 524416, "LANE_BYTES in all_reduce.py");

struct Shared {
  float squares[2][WARPS];
  int late;
};
SHARED_MEMORY(Shared)

// A word holds one float32, or two values of another type.
template <int K> DEVICE float2 widen(unsigned x) {
  if (K == 0) return {__uint_as_float(x), 0};
  return K == 1 ? to_floats(x) : float2{__uint_as_float(x << 16), __uint_as_float(x & 0xFFFF0000)};
}

template <int K> DEVICE unsigned narrow(float2 x) {
  if (K == 0) return __float_as_uint(x.x);
  return K == 1 ? to_halves(x.x, x.y) : to_bfloat16(x.x) | to_bfloat16(x.y) << 16;
}

DEVICE float2 plus(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

DEVICE unsigned pairwise_sum(const unsigned (&x)[MAX_RANKS]) {
  float2 low = plus(plus(widen<KIND>(x[0]), widen<KIND>(x[1])), plus(widen<KIND>(x[2]), widen<KIND>(x[3])));
  float2 high = plus(plus(widen<KIND>(x[4]), widen<KIND>(x[5])), plus(widen<KIND>(x[6]), widen<KIND>(x[7])));
  return narrow<KIND>(plus(low, high));
}

// Of one pack from each rank. They lie `stride` apart.
DEVICE uint4 sum_of_ranks(const uint4* first, int stride, int ranks) {
  unsigned words[4][MAX_RANKS];
#pragma unroll
  for (int peer = 0; peer < MAX_RANKS; peer++) {
    uint4 values = peer < ranks ? load_fresh(first + peer * stride) : uint4{0, 0, 0, 0};
    words[0][peer] = values.x, words[1][peer] = values.y, words[2][peer] = values.z, words[3][peer] = values.w;
  }
  return {pairwise_sum(words[0]), pairwise_sum(words[1]), pairwise_sum(words[2]), pairwise_sum(words[3])};
}

// This block's dealings with the same block of the other ranks. All its threads hold the same state.
struct Exchange {
  Lane* const* inboxes;
  int rank, ranks;
  volatile int* given_up;
  int64 timeout_ns;
  unsigned turn;
  bool late;

  DEVICE Lane& lane(int peer) const { return inboxes[peer][blockIdx.x]; }

  DEVICE void begin() {
    turn = lane(rank).turn, late = lane(rank).broken;
    if (threadIdx.x == 0) shared().late = late;
  }

  DEVICE void send(int peer, int place, uint4 values) const { lane(peer).slots[(turn + 1) % 2][place] = values; }

  // Each rank starts with another peer, so that no link has all the traffic at once.
  DEVICE void send_to_all(int place, uint4 values) const {
    for (int peer = rank; peer < rank + ranks; peer++) send(peer < ranks ? peer : peer - ranks, place, values);
  }

  // Tell the peers that all is sent, and wait until they have said the same. Returns the slot that they wrote.
  DEVICE const uint4* finish_turn() {
    Lane& own = lane(rank);
    turn++;
    __syncthreads();
    if (int peer = threadIdx.x; peer < ranks && !late) {
      __threadfence_system();
      *(volatile unsigned*)&lane(peer).arrived[rank] = turn;
      int64 start = nanoseconds();
      for (unsigned spins = 1; int(*(volatile unsigned*)&own.arrived[peer] - turn) < 0; spins++)
        if (spins % 1024 == 0 && (*given_up || nanoseconds() - start > timeout_ns)) {
          *given_up = 1;
          shared().late = 1;
          break;
        }
      __threadfence_system();
    }
    __syncthreads();
    late = shared().late;
    if (threadIdx.x == 0) own.turn = turn, own.broken = late;
    return own.slots[turn % 2];
  }
};

// The block's share of the sum. After one shot, the ranks' values are still to be added.
struct Sum {
  const uint4* received;
  int count, ranks;
  bool is_added, late;

  DEVICE uint4 operator[](int i) const {
    if (late) return {~0u, ~0u, ~0u, ~0u};
    return is_added ? load_fresh(received + i) : sum_of_ranks(received + i, count, ranks);
  }
};

DEVICE const uint4* one_shot(Exchange& exchange, const uint4* x, int count) {
  for (int i = threadIdx.x; i < count && !exchange.late; i += THREADS)
    exchange.send_to_all(exchange.rank * count + i, x[i]);
  return exchange.finish_turn();
}

// Rank r adds up the packs from r * part on. The last ranks' parts may be short, or empty.
DEVICE const uint4* two_shots(Exchange& exchange, const uint4* x, int count) {
  int ranks = exchange.ranks, part = cdiv(count, ranks * LINE_PACKS) * LINE_PACKS, own_first = exchange.rank * part;
  for (int step = threadIdx.x; step < ranks * part && !exchange.late; step += THREADS) {
    int peer = (exchange.rank + step / part) % ranks, i = step % part;
    if (peer * part + i < count) exchange.send(peer, own_first + i, x[peer * part + i]);
  }
  const uint4* parts = exchange.finish_turn();
  for (int i = threadIdx.x; i < min(part, count - own_first) && !exchange.late; i += THREADS)
    exchange.send_to_all(own_first + i, sum_of_ranks(parts + i, part, ranks));
  return exchange.finish_turn();
}

// As many values as a pack has, in the type K.
template <int K> struct alignas(K != 0 && VALUES == 4 ? 8 : 16) Stored {
  static constexpr int PER_WORD = K == 0 ? 1 : 2;
  unsigned words[VALUES / PER_WORD];

  DEVICE float operator[](int i) const {
    float2 pair = widen<K>(words[i / PER_WORD]);
    return i % PER_WORD ? pair.y : pair.x;
  }
};

template <int K> DEVICE Stored<K> rounded(const float (&x)[VALUES]) {
  constexpr int PER_WORD = Stored<K>::PER_WORD;
  Stored<K> stored;
#pragma unroll
  for (int i = 0; i < VALUES; i += PER_WORD) stored.words[i / PER_WORD] = narrow<K>({x[i], x[i + PER_WORD - 1]});
  return stored;
}

// Rows use the two buffers alternately, so that one barrier for each is enough.
DEVICE float block_sum(float x, int row) {
  float(&sums)[WARPS] = shared().squares[row % 2];
  x = warp_sum(x);
  if (lane_id() == 0) sums[warp_id()] = x;
  __syncthreads();
  return warp_sum<WARPS>(sums[lane_id() % WARPS]);
}

// The block's rows, each of `width` packs. A thread reads back only what it has added itself.
DEVICE void add_norm(const Sum& sum, Stored<0>* residual, const Stored<GAIN>* weight, Stored<GAIN>* out, int width,
                     float eps, int plus_one) {
  for (int row = 0, first = 0; first < sum.count; row++, first += width) {
    float squares = 0, x[VALUES];
    for (int i = first + threadIdx.x; i < first + width; i += THREADS) {
      Stored<0> before = residual[i];
      uint4 pack = sum[i];
      Stored<KIND> update = {{pack.x, pack.y, pack.z, pack.w}};
#pragma unroll
      for (int j = 0; j < VALUES; j++) x[j] = before[j] + update[j], squares += x[j] * x[j];
      residual[i] = rounded<0>(x);
    }
    float factor = rsqrtf(block_sum(squares, row) / (width * VALUES) + eps);
    for (int i = threadIdx.x; i < width; i += THREADS) {
      Stored<0> added = residual[first + i];
      Stored<GAIN> gain = weight[i];
#pragma unroll
      for (int j = 0; j < VALUES; j++) x[j] = added[j] * factor * (plus_one ? gain[j] + 1 : gain[j]);
      out[first + i] = rounded<GAIN>(x);
    }
  }
}

// x has `packs` packs, and each block takes `share` of them: with NORM, whole rows. Without NORM, x gets the sum.
// `given_up` is in the host's memory. The host sets it to end the waits, and so does a wait that outlasts `timeout_ns`
// nanoseconds. The result is then NaN, as are all later ones.
KERNEL(THREADS, 2) all_reduce(uint4* x, int packs, int share, int shots, Lane* const* inboxes, int rank, int ranks,
                              volatile int* given_up, int64 timeout_ns, Stored<0>* residual, const Stored<GAIN>* weight,
                              Stored<GAIN>* out, int width, float eps, int plus_one) {
#if __CUDA_ARCH__ >= 900
  await_earlier_kernels();
  let_next_kernel_start();  // It starts only once all these blocks have, so it cannot take their place.
#endif
  int first = blockIdx.x * share, count = min(share, packs - first);
  Exchange exchange = {inboxes, rank, ranks, given_up, timeout_ns};
  exchange.begin();
  const uint4* received = shots == 1 ? one_shot(exchange, x + first, count) : two_shots(exchange, x + first, count);
  Sum sum = {received, count, ranks, shots == 2, exchange.late};
  if (NORM) add_norm(sum, residual + first, weight, out + first, width, eps, plus_one);
  else
    for (int i = threadIdx.x; i < count; i += THREADS) x[first + i] = sum[i];
}
