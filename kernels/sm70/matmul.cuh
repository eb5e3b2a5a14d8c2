// The inner loops of matmuls, for one token, a few and many. The caller says what is multiplied:
//   `channel(i)` is output channel i of its tile of the weight, as a format of weights.cuh. Channels come in pairs,
//     such as a gate and its up projection. The sums still lack the `row_factor`.
//   `row(t)` is the input of its token t: a `Row`, or anything else that gives the eight halves from a column on.
// Each is asked once for every index of the tile, so the caller clamps those past its end and drops their sums.
// `columns` is a multiple of the format's RUN, and all rows start on 16 bytes.
#pragma once
#include "sm70/weights.cuh"

struct Row {
  const half* values;
  DEVICE uint4 operator()(int k) const { return load<uint4>(values + k); }
};

// Eight inputs. Past the end they are zeros.
template <class Input> DEVICE uint4 inputs_at(const Input& row, int k, int columns) {
  uint4 x = row(min(k, columns - 8));
  return k < columns ? x : uint4{};
}

// The compiler might fuse a product with the next addition in one kernel and not in another. INVARIANT forbids that.
DEVICE float product(float a, float b) {
#if INVARIANT
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

// Completes the sums of the even channel i and of the next.
template <class Channels> DEVICE float2 with_row_factors(float2 acc, Channels channel, int i) {
  return {product(acc.x, channel(i).row_factor()), product(acc.y, channel(i + 1).row_factor())};
}

// Past the end it is the last run again, so that no load waits behind a branch.
template <class Format> DEVICE typename Format::Run run_at(const Format& channel, int k, int columns) {
  return channel.fetch(min(k, columns - Format::RUN));
}

// Without it the compiler saves registers by putting off some loads until others have been used.
DEVICE void start_loads() { __syncwarp(); }

DEVICE float dot8(uint4 a, uint4 b, float sum) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    float2 x = to_floats(word_of(a, i)), y = to_floats(word_of(b, i));
    sum = fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
  }
  return sum;
}

// Adds the dot product of a run with the inputs `x` to `sum`. The factors are applied in float32.
template <class Format, int COUNT>
DEVICE float dot_run(const Format& channel, const typename Format::Run& run, const uint4 (&x)[COUNT], float sum) {
#pragma unroll
  for (int first = 0; first < COUNT; first += Format::EIGHTS) {
    float part = 0, sum_of_inputs = 0;
#pragma unroll
    for (int i = 4 * first; i < 4 * (first + Format::EIGHTS); i++) {
      float2 weights = channel.floats(run, i / 4, i % 4), inputs = to_floats(word_of(x[i / 4], i % 4));
      float scale = Format::input_scale(i / 4);
      part = fmaf(weights.y, inputs.y * scale, fmaf(weights.x, inputs.x * scale, part));
      sum_of_inputs += inputs.x + inputs.y;
    }
    sum = fmaf(channel.less_zero(run, part, sum_of_inputs), channel.factor(run, first), sum);
  }
  return sum;
}

// One token, with no tensor cores. `sharers` threads take the runs of the same BLOCK_N channels in turn, each with a
// run of every channel in flight. `acc`, which starts as zeros, gets the share of thread `sharer`.
// Whole warps call it.
template <int BLOCK_N, class Channels, class Input>
DEVICE void multiply_one(float (&acc)[BLOCK_N], Channels channel, Input row, int columns, int sharer, int sharers) {
  using Format = decltype(channel(0));
  constexpr int RUN = Format::RUN;
  Format channels[BLOCK_N];
#pragma unroll
  for (int i = 0; i < BLOCK_N; i++) channels[i] = channel(i);
#pragma unroll 1
  for (int done = 0; done < columns; done += sharers * RUN) {
    typename Format::Run runs[BLOCK_N];
    uint4 x[RUN / 8];
    int first = done + sharer * RUN, later = first + sharers * RUN;
#pragma unroll
    for (int i = 0; i < BLOCK_N; i++) runs[i] = run_at(channels[i], first, columns);
#pragma unroll
    for (int j = 0; j < RUN / 8; j++) x[j] = row(min(first, columns - RUN) + 8 * j);
    if (later < columns) {
#pragma unroll
      for (int i = 0; i < BLOCK_N; i++) channels[i].prefetch_run(later);
    }
    start_loads();
    if (first >= columns) continue;
#pragma unroll
    for (int i = 0; i < BLOCK_N; i++) acc[i] = dot_run(channels[i], runs[i], x, acc[i]);
  }
  for (float& sum : acc) sum *= Format::LAST_FACTOR;
}

// Of two lanes that differ by `mask`, the lower gets the sum of their `low`, and the upper that of their `high`.
DEVICE float trade(float low, float high, int mask) {
  bool upper = lane_id() & mask;
  return (upper ? high : low) + shuffle_xor(upper ? low : high, mask);
}

// Adds up the four quads of `mma`. A lane is left with what was its c[2 * quad] and the one after.
DEVICE float2 add_quads(const float (&c)[8]) {
  return {trade(trade(c[0], c[4], 8), trade(c[2], c[6], 8), 4), trade(trade(c[1], c[5], 8), trade(c[3], c[7], 8), 4)};
}

// A few tokens: a warp multiplies 8 M channels by 8 N tokens, with the weights going from memory straight to registers.
// The four quads of `mma` take neighbouring runs, so a step reads 128 bytes of each channel, and `sharers` warps take
// the steps in turn. acc[m][n] becomes this warp's share for token 8 n + few_token() and two channels from
// 8 m + few_channel() on.
DEVICE int few_token() { return mma_row(2 * mma_quad()); }
DEVICE int few_channel() { return mma_column(2 * mma_quad()); }

template <int M, int N, class Channels, class Inputs>
DEVICE void multiply_few(float2 (&acc)[M][N], Channels channel, Inputs row, int columns, int sharer, int sharers) {
  using Format = decltype(channel(0));
  constexpr int RUN = Format::RUN, EIGHTS = RUN / 8;
  Format channels[M];
  decltype(row(0)) rows[N];
#pragma unroll
  for (int m = 0; m < M; m++) channels[m] = channel(8 * m + mma_index());
#pragma unroll
  for (int n = 0; n < N; n++) rows[n] = row(8 * n + mma_index());
  float c[M][N][8] = {};
  // Where this lane's j-th eight columns lie in a step.
  auto column = [](int j) { return (j / EIGHTS * 4 + mma_quad()) * RUN + j % EIGHTS * 8; };
#pragma unroll 1
  for (int first = sharer * 8 * RUN; first < columns; first += sharers * 8 * RUN) {
    typename Format::Run runs[M][2];
#pragma unroll
    for (int i = 0; i < 2 * M; i++)
      runs[i / 2][i % 2] = run_at(channels[i / 2], first + column(i % 2 * EIGHTS), columns);
    start_loads();
    uint4 inputs[N][2 * EIGHTS];
#pragma unroll
    for (int n = 0; n < N; n++)
#pragma unroll
      for (int j = 0; j < 2 * EIGHTS; j++) inputs[n][j] = inputs_at(rows[n], first + column(j), columns);
#pragma unroll
    for (int m = 0; m < M; m++) {
#pragma unroll
      for (int j = 0; j < 2 * EIGHTS; j++) {
        uint4 weights = channels[m].decode(runs[m][j / EIGHTS], j % EIGHTS);
#pragma unroll
        for (int n = 0; n < N; n++) mma8(c[m][n], inputs[n][j], weights);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < M * N; i++) acc[i / N][i % N] = add_quads(c[i / N][i % N]);
}

// `multiply_few` by a block whose warps share the columns. Calls finish(token, channel, sums) for each even channel.
template <int M, int N, int WARPS> struct FewTile {
  float2 shares[WARPS][M * N][32];

  template <class Channels, class Inputs, class Finish>
  DEVICE void multiply(Channels channel, Inputs row, int columns, Finish finish) {
    float2 acc[M][N];
    multiply_few(acc, channel, row, columns, warp_id(), WARPS);
#pragma unroll
    for (int i = 0; i < M * N; i++) shares[warp_id()][i][lane_id()] = acc[i / N][i % N];
    __syncthreads();
    for (int i = warp_id(); i < M * N; i += WARPS) {
      float2 total = {};
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++) {
        float2 share = shares[warp][i][lane_id()];
        total.x += share.x, total.y += share.y;
      }
      finish(i % N * 8 + few_token(), i / N * 8 + few_channel(), total);
    }
  }
};

// Many tokens: a block of THREADS multiplies 128 channels by 32 or 64 tokens, 64 columns at a step. While one
// step is multiplied from shared memory the next waits in registers, and its weights are decoded as they are put down.
// A warp takes 32 channels and all the tokens, 16 x 16 to an `mma`. Calls `finish` as FewTile does.
// With CHAIN_RUNS, the `mma`s start from zero again after that many runs, and these chains are added in rising order.
template <int TOKENS, int CHAIN_RUNS = 0> struct ManyTile {
  static constexpr int BLOCK_N = 128, STEP = 64, THREADS = 128, N = TOKENS / 16, UNROLLED = CHAIN_RUNS ? 2 : 4;
  union {
    uint4 steps[2][BLOCK_N + TOKENS][8];
    float2 results[TOKENS][BLOCK_N / 2 + 1];
  };

  // The j-th eight halves of a channel, or of token `i - BLOCK_N`. Eight rows in a row have them in different banks.
  DEVICE uint4& at(int step, int i, int j) { return steps[step % 2][i][j ^ i % 8]; }
  // Which of 16 rows an index of `mma` has. Each quarter of a warp then reads within eight rows.
  static DEVICE int among16(int index, int side) { return index % 4 + 4 * side + index / 4 * 8; }
  static DEVICE int channel_at(int m, int index) { return 32 * warp_id() + 16 * m + among16(index, mma_quad() % 2); }
  static DEVICE int token_at(int n, int index) { return 16 * n + among16(index, mma_quad() / 2); }

  using Sums = float[2 * N][8];

  template <class Channels, class Inputs, class Finish>
  DEVICE void multiply(Channels channel, Inputs row, int columns, Finish finish) {
    Sums sums = {};
    accumulate(sums, channel, row, 0, columns);
    if constexpr (CHAIN_RUNS > 0) finish_in_a_loop(sums, finish);
    else each_pair(sums, [&](int t, int i, float x, float y) { finish(t, i, float2{x, y}); });
  }

  // Through shared memory, so that `finish` is compiled once. A thread gets one pair of channels of many tokens.
  template <class Finish> DEVICE void finish_in_a_loop(Sums& sums, Finish finish) {
    constexpr int PAIRS = BLOCK_N / 2;
    each_pair(sums, [&](int t, int i, float x, float y) { results[t][i / 2] = {x, y}; });
    __syncthreads();
#pragma unroll 2
    for (int t = threadIdx.x / PAIRS, pair = threadIdx.x % PAIRS; t < TOKENS; t += THREADS / PAIRS)
      finish(t, 2 * pair, results[t][pair]);
  }

  // Calls visit(token, even channel, its sum, the next channel's sum) for all that this thread holds.
  template <class Visit> static DEVICE void each_pair(Sums& sums, Visit visit) {
#pragma unroll
    for (int i = 0; i < 16 * N; i += 2)
      visit(token_at(i / 16, mma_row(i % 8)), channel_at(i / 8 % 2, mma_column(i % 8)), sums[i / 8][i % 8],
            sums[i / 8][i % 8 + 1]);
  }

  // Adds the columns from `begin` to `end`, of which there are some.
  template <class Channels, class Inputs>
  DEVICE void accumulate(Sums& sums, Channels channel, Inputs row, int begin, int end) {
    using Format = decltype(channel(0));
    constexpr int RUN = Format::RUN, ACROSS = STEP / RUN, RUNS = BLOCK_N * ACROSS / THREADS,
        ROWS = TOKENS * 8 / THREADS;
    // What this thread carries from memory to the tile.
    auto own_channel = [](int i) { return int(threadIdx.x / ACROSS) + i * (THREADS / ACROSS); };
    auto own_token = [](int i) { return int(threadIdx.x / 8) + i * (THREADS / 8); };
    int own_run = threadIdx.x % ACROSS, own_eight = threadIdx.x % 8;
    Format channels[RUNS];
    decltype(row(0)) rows[ROWS];
    typename Format::Run runs[RUNS];
    uint4 inputs[ROWS];
#pragma unroll
    for (int i = 0; i < RUNS; i++) channels[i] = channel(own_channel(i));
#pragma unroll
    for (int i = 0; i < ROWS; i++) rows[i] = row(own_token(i));
    auto fetch = [&](int step) {
#pragma unroll
      for (int i = 0; i < RUNS; i++) runs[i] = run_at(channels[i], begin + step * STEP + own_run * RUN, end);
#pragma unroll
      for (int i = 0; i < ROWS; i++) inputs[i] = rows[i](min(begin + step * STEP + own_eight * 8, end - 8));
    };
    auto put = [&](int step) {
#pragma unroll
      for (int i = 0; i < RUNS; i++)
#pragma unroll
        for (int j = 0; j < RUN / 8; j++)
          at(step, own_channel(i), own_run * RUN / 8 + j) = channels[i].decode(runs[i], j);
      bool inside = begin + step * STEP + own_eight * 8 < end;
#pragma unroll
      for (int i = 0; i < ROWS; i++) at(step, BLOCK_N + own_token(i), own_eight) = inside ? inputs[i] : uint4{};
      fetch(step + 1);  // After the barrier, the compiler would put it off until its values are needed.
      __syncthreads();
    };

    Sums chain = {};
    Sums& c = CHAIN_RUNS ? chain : sums;
    fetch(0);
    put(0);
#pragma unroll 1
    for (int step = 0; begin + step * STEP < end; step++) {
#pragma unroll UNROLLED
      for (int j = 0; j < 8; j++) {
        uint4 weights[2] = {at(step, channel_at(0, mma_index()), j), at(step, channel_at(1, mma_index()), j)};
#pragma unroll
        for (int n = 0; n < N; n++) {
          uint4 x = at(step, BLOCK_N + token_at(n, mma_index()), j);
          mma8(c[2 * n], x, weights[0]);
          mma8(c[2 * n + 1], x, weights[1]);
        }
      }
      if constexpr (CHAIN_RUNS > 0) {
        if ((step + 1) * STEP % (CHAIN_RUNS * RUN) == 0 || begin + (step + 1) * STEP >= end) {
#pragma unroll
          for (int i = 0; i < 16 * N; i++) sums[i / 8][i % 8] += chain[i / 8][i % 8], chain[i / 8][i % 8] = 0;
        }
      }
      put(step + 1);
    }
  }
};
