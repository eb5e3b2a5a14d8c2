// A matmul of a packed weight and up to eight tokens, on Ampere and later. It is bound by reading the weight.
//
// A block takes `height` channels, in TILES tiles of eight, and its WARPS take steps of 64 bytes of each in turn. A
// thread has one run of one channel of each tile. It copies those into a ring in shared memory, STAGES steps ahead, and
// reads back only its own, so the loop has no barrier. The ring fills while earlier kernels still run.
// Tensor cores do not care about the order of the columns, so a thread's inputs are simply those of its own run.
#include "cuda/decode.cuh"

constexpr int THREADS = 32 * WARPS, HEIGHT = 8 * TILES, TOKENS = 8, STEP = 4 * RUN, TURN = WARPS * STEP;
union WarpMemory {
  uint4 ring[STAGES][TILES][32];
  float shares[TOKENS][HEIGHT + 2];
};
struct Shared { WarpMemory warps[WARPS]; };
SHARED_MEMORY(Shared)

// A block's channels. `channels` is one group's, and `gated` is an activation or zero.
// With one, each gate row is followed by its up row.
struct Channels {
  int first, height, channels, gated;

  DEVICE bool has(int i) const { return i < height && first + i < channels; }
  DEVICE unsigned number(int i) const {
    unsigned at = first + (has(i) ? i : 0);
    return blockIdx.y * channels + (gated ? at / 2 + at % 2 * (channels / 2) : at);
  }
};

// Adds up the warps' shares, and applies the factors, the bias and the gate. A thread has two neighbouring channels.
struct Epilogue {
  static constexpr int ACROSS = HEIGHT / 2, TOKENS_AT_ONCE = THREADS / ACROSS;
  int i = threadIdx.x % ACROSS * 2;
  float factors[2];
  unsigned offsets[2];

  DEVICE Epilogue(const Channels& own, const float* row_scales, const unsigned short* bias) {
#pragma unroll
    for (int j = 0; j < 2; j++) {
      factors[j] = row_scales ? row_scales[own.number(i + j)] : 1;
      offsets[j] = bias ? bias[own.number(i + j)] : 0;
    }
  }

  DEVICE void store(const Channels& own, void* out, int64 stride, int tokens, bool wide) const {
    auto put = [&](int64 at, float value) {
      if (wide) static_cast<float*>(out)[at] = value;
      else static_cast<unsigned short*>(out)[at] = to_pair(value, 0);
    };
    if (!own.has(i) || threadIdx.x >= TOKENS_AT_ONCE * ACROSS) return;
#pragma unroll 1
    for (int token = threadIdx.x / ACROSS; token < tokens; token += TOKENS_AT_ONCE) {
      float2 sum = {};
#pragma unroll
      for (auto& warp : shared().warps) {
        float2 share = load<float2>(&warp.shares[token][i]);
        sum.x += share.x, sum.y += share.y;
      }
      sum.x = fmaf(sum.x * SHORTFALL, factors[0], low_value(offsets[0]));
      sum.y = fmaf(sum.y * SHORTFALL, factors[1], low_value(offsets[1]));
      int64 at = token * stride + (own.gated ? (own.first + i) / 2 : own.number(i));
      put(at, own.gated ? activate(sum.x, sum.y, own.gated) : sum.x);
      if (!own.gated && own.has(i + 1)) put(at + 1, sum.y);
    }
  }
};

// `columns` is a multiple of STEP, `height` is even, and the weight has less than 4 GiB. blockIdx.y is the group.
KERNEL(THREADS, 16 / WARPS)
stream_weight(const unsigned short* x, WEIGHT_PARAMETERS(w), const unsigned short* bias, void* out, int64 stride,
              int64 out_stride, int tokens, int channels, int columns, int height, int gated, int wide,
              int starts_next_early) {
  Stored w = WEIGHT(w);
  Channels own{int(blockIdx.x) * height, height, channels, gated};
  WarpMemory& memory = shared().warps[warp_id()];
  int quad = lane_id() / 4, first_column = warp_id() * STEP + lane_id() % 4 * RUN;
  unsigned groups = (columns - 1 >> w.group_bits) + 1, first_byte[TILES], first_group[TILES];
#pragma unroll
  for (int t = 0; t < TILES; t++) {
    unsigned number = own.number(8 * t + quad);
    first_byte[t] = number * (unsigned(columns) / RUN * 16), first_group[t] = (number >> w.block_bits) * groups;
  }
  int64 policy = evict_first();
  auto start_step = [&](int slot, unsigned k) {
    if (k < columns) {
#pragma unroll
      for (int t = 0; t < TILES; t++) {
        const byte* source = w.codes + (first_byte[t] + k / RUN * 16);
        start_copy(shared_address(&memory.ring[slot][t][lane_id()]), source, policy);
      }
    }
    close_copies();
  };
  // Scales and inputs are loaded one step ahead, from L2. Past the end, that is the last run again.
  Group next_groups[TILES];
  auto fetch_groups = [&](int k) {
#pragma unroll
    for (int t = 0; t < TILES; t++) next_groups[t] = Group(w, first_group[t] + (k >> w.group_bits));
  };
  const unsigned short* row = x + min(quad, tokens - 1) * stride + blockIdx.y * columns;
  uint4 inputs[FIELDS];

#pragma unroll 1
  for (int slot = 0; slot < STAGES; slot++) start_step(slot, first_column + slot * TURN);
  fetch_groups(min(first_column, columns - RUN));
#pragma unroll 1
  for (int at = (4 * warp_id() + lane_id() % 4) * 32; at < groups * SCALE_BYTES; at += WARPS * 128) {
#pragma unroll
    for (int t = 0; t < TILES; t++) {
      prefetch(w.scales + (first_group[t] * SCALE_BYTES + at));
      if (ZEROS && at < groups) prefetch(w.zeros + (first_group[t] + at));
    }
  }
  Epilogue epilogue(own, w.row_scales, bias);
  await_earlier_kernels();
  if (starts_next_early) let_next_kernel_start();
#pragma unroll
  for (int field = 0; field < FIELDS; field++)
    inputs[field] = load<uint4>(row + min(first_column, columns - RUN) + 8 * field);

  float acc[(TILES + 1) / 2][4] = {};
#pragma unroll 1
  for (int k = first_column, slot = 0; k < columns; k += TURN, slot = slot == STAGES - 1 ? 0 : slot + 1) {
    int next = min(k + TURN, columns - RUN);
    uint4 codes[TILES];
    Decoder decoders[TILES];
    await_copies_but<STAGES - 1>();
#pragma unroll
    for (int t = 0; t < TILES; t++) codes[t] = memory.ring[slot][t][lane_id()], decoders[t] = next_groups[t];
    fetch_groups(next);
#pragma unroll
    for (int field = 0; field < FIELDS; field++) {
      auto decode = [&](int t) { return each_word(codes[t], [&](unsigned word) { return decoders[t](word, field); }); };
#pragma unroll
      for (int t = 0; t < TILES; t += 2) {
        uint4 top = decode(t), bottom = t + 1 < TILES ? decode(t + 1) : uint4{}, b = inputs[field];
        mma16(acc[t / 2], {top.x, top.y}, {bottom.x, bottom.y}, {b.x, b.y});
        mma16(acc[t / 2], {top.z, top.w}, {bottom.z, bottom.w}, {b.z, b.w});
      }
      if (field == 0) start_step(slot, k + STAGES * TURN);
      inputs[field] = load<uint4>(row + next + 8 * field);
      if (k + field + 1 == columns) break;  // Never true. Without it, the compiler puts that load off until the end.
    }
  }
  if (!starts_next_early) let_next_kernel_start();

  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2 * TILES; i++) memory.shares[lane_id() % 4 * 2 + i % 2][i / 2 * 8 + quad] = acc[i / 4][i % 4];
  __syncthreads();
  epilogue.store(own, out, out_stride, tokens, wide);
}
