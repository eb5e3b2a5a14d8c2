// A matmul of a weight and up to eight tokens, on Ampere and later. It is bound by reading the weight.
//
// A block takes `height` channels, in TILES tiles of eight, and its WARPS take steps of 64 bytes of each in turn. A
// thread has one run of one channel of each tile. It copies those into a ring in shared memory, STAGES steps ahead, and
// reads back only its own, so the loop has no barrier. The ring fills while earlier kernels still run.
// Tensor cores do not care about the order of the columns, so a thread's inputs are simply those of its own run.
//
// With NORM, the inputs are multiplied by the gains as they are read, and the sums by the norm's factor.
// With PAIRED, the last blocks multiply a second weight, which is plain, into float32.
#include "cuda/decode.cuh"

constexpr int THREADS = 32 * WARPS, HEIGHT = 8 * TILES, TOKENS = 8;
union WarpMemory {
  uint4 ring[STAGES][TILES][32];
  float shares[TOKENS][HEIGHT + 2];  // With NORM, the sum of squares follows the channels.
};
struct Shared { WarpMemory warps[WARPS]; };
SHARED_MEMORY(Shared)

struct Inputs {
  const unsigned short *values, *gains;
  int64 stride;
  int tokens, columns;
  float eps;
};
struct Outputs {
  void* values;
  int64 stride;
  bool wide;
};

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

  DEVICE void store(const Channels& own, const Inputs& x, const Outputs& out, float shortfall) const {
    auto put = [&](int64 at, float value) {
      if (out.wide) static_cast<float*>(out.values)[at] = value;
      else static_cast<unsigned short*>(out.values)[at] = to_pair(value, 0);
    };
    if (!own.has(i) || threadIdx.x >= TOKENS_AT_ONCE * ACROSS) return;
#pragma unroll 1
    for (int token = threadIdx.x / ACROSS; token < x.tokens; token += TOKENS_AT_ONCE) {
      float2 sum = {};
      float squares = 0;
#pragma unroll
      for (auto& warp : shared().warps) {
        float2 share = load<float2>(&warp.shares[token][i]);
        sum.x += share.x, sum.y += share.y;
        if (NORM) squares += warp.shares[token][HEIGHT];
      }
      float scale = NORM ? shortfall * rsqrtf(squares / x.columns + x.eps) : shortfall;
      sum.x = fmaf(sum.x * scale, factors[0], low_value(offsets[0]));
      sum.y = fmaf(sum.y * scale, factors[1], low_value(offsets[1]));
      int64 at = token * out.stride + (own.gated ? (own.first + i) / 2 : own.number(i));
      put(at, own.gated ? activate(sum.x, sum.y, own.gated) : sum.x);
      if (!own.gated && own.has(i + 1)) put(at + 1, sum.y);
    }
  }
};

template <class F>
DEVICE void multiply(const Inputs& x, const Stored& w, const unsigned short* bias, const Channels& own,
                     const Outputs& out, int starts_next_early) {
  constexpr int RUN = F::RUN, FIELDS = F::FIELDS, STEP = 4 * RUN, TURN = WARPS * STEP;
  WarpMemory& memory = shared().warps[warp_id()];
  int columns = x.columns, quad = lane_id() / 4, first_column = warp_id() * STEP + lane_id() % 4 * RUN;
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
  typename F::Group next_groups[TILES];
  auto fetch_groups = [&](int k) {
#pragma unroll
    for (int t = 0; t < TILES; t++) next_groups[t] = {w, first_group[t] + (k >> w.group_bits)};
  };
  const unsigned short* row = x.values + min(quad, x.tokens - 1) * x.stride + blockIdx.y * columns;
  uint4 inputs[FIELDS], gains[FIELDS];
  auto fetch_inputs = [&](int k, int field) {
    inputs[field] = load<uint4>(row + k + 8 * field);
    if (NORM) gains[field] = load<uint4>(x.gains + k + 8 * field);
  };

#pragma unroll 1
  for (int slot = 0; slot < STAGES; slot++) start_step(slot, first_column + slot * TURN);
  fetch_groups(min(first_column, columns - RUN));
#pragma unroll 1
  for (int at = (4 * warp_id() + lane_id() % 4) * 32; at < groups * F::SCALE_BYTES; at += WARPS * 128) {
#pragma unroll
    for (int t = 0; t < TILES; t++) {
      prefetch(w.scales + (first_group[t] * F::SCALE_BYTES + at));
      if (F::HAS_ZEROS && at < groups) prefetch(w.zeros + (first_group[t] + at));
    }
  }
  if (NORM) prefetch(x.gains + min(16 * int(threadIdx.x), columns - 1));
  Epilogue epilogue(own, w.row_scales, bias);
  await_earlier_kernels();
  if (starts_next_early) let_next_kernel_start();
#pragma unroll
  for (int field = 0; field < FIELDS; field++) fetch_inputs(min(first_column, columns - RUN), field);

  float acc[(TILES + 1) / 2][4] = {}, squares[4] = {};
#pragma unroll 1
  for (int k = first_column, slot = 0; k < columns; k += TURN, slot = slot == STAGES - 1 ? 0 : slot + 1) {
    int next = min(k + TURN, columns - RUN);
    uint4 codes[TILES];
    typename F::Decoder decoders[TILES];
    await_copies_but<STAGES - 1>();
#pragma unroll
    for (int t = 0; t < TILES; t++) codes[t] = memory.ring[slot][t][lane_id()], decoders[t] = next_groups[t];
    fetch_groups(next);
#pragma unroll
    for (int field = 0; field < FIELDS; field++) {
      auto decode = [&](int t) { return each_word(codes[t], [&](unsigned word) { return decoders[t](word, field); }); };
      uint4 b = inputs[field];
      if (NORM) {  // The sums of squares are the diagonal of the inputs times themselves.
        mma16(squares, {b.x, b.y}, {}, {b.x, b.y});
        mma16(squares, {b.z, b.w}, {}, {b.z, b.w});
        uint4 gain = gains[field];
        b = {fma_pairs(b.x, gain.x), fma_pairs(b.y, gain.y), fma_pairs(b.z, gain.z), fma_pairs(b.w, gain.w)};
      }
#pragma unroll
      for (int t = 0; t < TILES; t += 2) {
        uint4 top = decode(t), bottom = t + 1 < TILES ? decode(t + 1) : uint4{};
        mma16(acc[t / 2], {top.x, top.y}, {bottom.x, bottom.y}, {b.x, b.y});
        mma16(acc[t / 2], {top.z, top.w}, {bottom.z, bottom.w}, {b.z, b.w});
      }
      if (field == 0) start_step(slot, k + STAGES * TURN);
      fetch_inputs(next, field);
      if (k + field + 1 == columns) break;  // Never true. Without it, the compiler puts that load off until the end.
    }
  }
  if (!starts_next_early) let_next_kernel_start();

  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2 * TILES; i++) memory.shares[lane_id() % 4 * 2 + i % 2][i / 2 * 8 + quad] = acc[i / 4][i % 4];
  if (NORM && lane_id() % 4 == quad / 2) memory.shares[quad][HEIGHT] = quad % 2 ? squares[1] : squares[0];
  __syncthreads();
  epilogue.store(own, x, out, F::SHORTFALL);
}

// `columns` is a multiple of 64 bytes, heights are even, and a weight has less than 4 GiB. blockIdx.y is the group.
KERNEL(THREADS, 16 / WARPS)
stream_weight(const unsigned short* x, const unsigned short* gains, WEIGHT_PARAMETERS(w), const unsigned short* bias,
              void* out, int64 stride, int64 out_stride, int tokens, int channels, int columns, int height, int gated,
              int wide, int starts_next_early, float eps, const byte* second, float* second_out,
              int second_channels) {
  Inputs inputs{x, gains, stride, tokens, columns, eps};
  int past = blockIdx.x - cdiv(channels, height);
  if (PAIRED && past >= 0) {
    Channels own{past * height, height, second_channels};
    multiply<Format<PLAIN>>(inputs, {second}, nullptr, own, {second_out, second_channels, true}, starts_next_early);
  } else {
    Channels own{int(blockIdx.x) * height, height, channels, gated};
    Outputs outputs{out, out_stride, wide != 0};
    multiply<Format<LAYOUT, SCALES, ZEROS>>(inputs, WEIGHT(w), bias, own, outputs, starts_next_early);
  }
}
