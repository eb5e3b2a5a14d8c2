// The inner loops of products, for one token, a few and many. The caller says what is multiplied:
//   line(i)  is row i of its tile of the weight, as a format of weights.cuh. Lines come in pairs, which may be a gate
//            and its up row. In a tile the even lines have the same factors, and so have the odd ones.
//   row(t)   is the input of its token t: a `Row`, or anything else that gives the eight halves from a column on.
// Each is asked once for every place of the tile, so the caller clamps those past its end and drops their sums.
// `columns` is a multiple of the format's RUN, and all rows start on 16 bytes.
#pragma once
#include "sm70/weights.cuh"

struct Row {
  const half* values;
  DEVICE uint4 operator()(int k) const { return load<uint4>(values + k); }
};

DEVICE float silu(float x) { return x / (1 + fast_exp2(-LOG2E * x)); }

// Eight inputs, ready to meet a format's weights. Past the end they are zeros.
template <class Format, class Input> DEVICE uint4 inputs_at(const Input& row, int k, int columns) {
  uint4 x = Format::arrange(row(min(k, columns - 8)));
  return k < columns ? x : uint4{};
}

// Past the end it is the last run again, so that no load waits behind a branch.
template <class Format> DEVICE typename Format::Run run_at(const Format& line, int k, int columns) {
  return line.fetch(min(k, columns - Format::RUN));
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

// One token, with no tensor cores. `sharers` threads take the runs of the same LINES lines in turn, each with DEPTH
// runs of every line in flight. This adds the share of thread `sharer` to `sums`. Whole warps call it.
template <int DEPTH, int LINES, class Lines, class Input>
DEVICE void multiply_one(float (&sums)[LINES], Lines line, Input row, int columns, int sharer, int sharers) {
  using Format = decltype(line(0));
  constexpr int RUN = Format::RUN;
  Format lines[LINES];
#pragma unroll
  for (int i = 0; i < LINES; i++) lines[i] = line(i);
#pragma unroll 1
  for (int done = 0; done < columns; done += DEPTH * sharers * RUN) {
    typename Format::Run runs[DEPTH][LINES];
    float factors[DEPTH][2];
    int first = done + sharer * RUN;
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      int k = first + d * sharers * RUN;
#pragma unroll
      for (int i = 0; i < LINES; i++) runs[d][i] = run_at(lines[i], k, columns);
#pragma unroll
      for (int i = 0; i < 2; i++) factors[d][i] = lines[i].factor(min(k, columns - RUN));
    }
    start_loads();
#pragma unroll
    for (int d = 0; d < DEPTH; d++) {
      float parts[LINES] = {};
#pragma unroll
      for (int j = 0; j < RUN / 8; j++) {
        uint4 x = inputs_at<Format>(row, first + d * sharers * RUN + 8 * j, columns);
#pragma unroll
        for (int i = 0; i < LINES; i++) parts[i] = dot8(Format::decode(runs[d][i], j), x, parts[i]);
      }
#pragma unroll
      for (int i = 0; i < LINES; i++) sums[i] = fmaf(parts[i], factors[d][i % 2], sums[i]);
    }
  }
}

// Adds up the four products of `mma`. A lane is left with what was its c[2 * product] and the one after.
DEVICE float2 add_products(const float (&c)[8]) {
  auto trade = [](float low, float high, int mask) {
    bool upper = lane_id() & mask;
    return (upper ? high : low) + shuffle_xor(upper ? low : high, mask);
  };
  return {trade(trade(c[0], c[4], 8), trade(c[2], c[6], 8), 4), trade(trade(c[1], c[5], 8), trade(c[3], c[7], 8), 4)};
}

// A few tokens: a warp multiplies 8 M lines by 8 N tokens, with the weights going from memory straight to registers.
// The four products of `mma` take neighbouring runs, so a step reads 128 bytes of each line, and `sharers` warps take
// the steps in turn. sums[m][n] becomes this warp's share for token 8 n + few_token() and two lines from
// 8 m + few_line() on.
DEVICE int few_token() { return mma_row(2 * mma_product()); }
DEVICE int few_line() { return mma_column(2 * mma_product()); }

template <int M, int N, class Lines, class Inputs>
DEVICE void multiply_few(float2 (&sums)[M][N], Lines line, Inputs row, int columns, int sharer, int sharers) {
  using Format = decltype(line(0));
  constexpr int RUN = Format::RUN, EIGHTS = RUN / 8;
  Format lines[M], pair[2] = {line(0), line(1)};
  decltype(row(0)) rows[N];
#pragma unroll
  for (int m = 0; m < M; m++) lines[m] = line(8 * m + mma_place());
#pragma unroll
  for (int n = 0; n < N; n++) rows[n] = row(8 * n + mma_place());
  float c[M][N][8] = {};
  // Where this lane's j-th eight columns lie in a step.
  auto column = [](int j) { return (j / EIGHTS * 4 + mma_product()) * RUN + j % EIGHTS * 8; };
#pragma unroll 1
  for (int first = sharer * 8 * RUN; first < columns; first += sharers * 8 * RUN) {
    typename Format::Run runs[M][2];
#pragma unroll
    for (int i = 0; i < 2 * M; i++) runs[i / 2][i % 2] = run_at(lines[i / 2], first + column(i % 2 * EIGHTS), columns);
    float factors[2] = {pair[0].factor(first), pair[1].factor(first)};
    start_loads();
    uint4 inputs[N][2 * EIGHTS];
#pragma unroll
    for (int n = 0; n < N; n++)
#pragma unroll
      for (int j = 0; j < 2 * EIGHTS; j++) inputs[n][j] = inputs_at<Format>(rows[n], first + column(j), columns);
#pragma unroll
    for (int m = 0; m < M; m++) {
      float parts[N][8] = {};
#pragma unroll
      for (int j = 0; j < 2 * EIGHTS; j++) {
        uint4 weights = Format::decode(runs[m][j / EIGHTS], j % EIGHTS);
#pragma unroll
        for (int n = 0; n < N; n++) mma8(Format::SCALED ? parts[n] : c[m][n], inputs[n][j], weights);
      }
#pragma unroll
      for (int i = 0; i < 8 * N * Format::SCALED; i++) c[m][i / 8][i % 8] += parts[i / 8][i % 8] * factors[i % 2];
    }
  }
#pragma unroll
  for (int i = 0; i < M * N; i++) sums[i / N][i % N] = add_products(c[i / N][i % N]);
}

// `multiply_few` by a block whose warps share the columns. Calls finish(token, line, sums) for each even line.
template <int M, int N, int WARPS> struct FewTile {
  float2 shares[WARPS][M * N][32];

  template <class Lines, class Inputs, class Finish>
  DEVICE void multiply(Lines line, Inputs row, int columns, Finish finish) {
    float2 sums[M][N];
    multiply_few(sums, line, row, columns, warp_id(), WARPS);
#pragma unroll
    for (int i = 0; i < M * N; i++) shares[warp_id()][i][lane_id()] = sums[i / N][i % N];
    __syncthreads();
    for (int i = warp_id(); i < M * N; i += WARPS) {
      float2 total = {};
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++) {
        float2 share = shares[warp][i][lane_id()];
        total.x += share.x, total.y += share.y;
      }
      finish(i % N * 8 + few_token(), i / N * 8 + few_line(), total);
    }
  }
};

// Many tokens: a block of THREADS multiplies 128 lines by 16, 32, 64 or 128 tokens, 64 columns at a step. While one
// step is multiplied from shared memory the next waits in registers, and its weights are decoded as they are put down.
// A warp takes 32 lines and up to 64 tokens, 16 x 16 to an `mma`. Calls `finish` as FewTile does.
template <int TOKENS> struct ManyTile {
  static constexpr int LINES = 128, STEP = 64, THREADS = TOKENS > 64 ? 256 : 128, N = TOKENS > 64 ? 4 : TOKENS / 16;
  uint4 steps[2][LINES + TOKENS][8];

  // The j-th eight halves of a line, or of token `i - LINES`. Eight rows in a row have them in different banks.
  DEVICE uint4& at(int step, int i, int j) { return steps[step % 2][i][j ^ i % 8]; }
  // Which of 16 rows a place of `mma` has. Each quarter of a warp then reads within eight rows.
  static DEVICE int among16(int place, int side) { return place % 4 + 4 * side + place / 4 * 8; }

  template <class Lines, class Inputs, class Finish>
  DEVICE void multiply(Lines line, Inputs row, int columns, Finish finish) {
    using Format = decltype(line(0));
    constexpr int RUN = Format::RUN, ACROSS = STEP / RUN, RUNS = LINES * ACROSS / THREADS, ROWS = TOKENS * 8 / THREADS;
    // What this thread carries from memory to the tile.
    auto own_line = [](int i) { return int(threadIdx.x / ACROSS) + i * (THREADS / ACROSS); };
    auto own_token = [](int i) { return int(threadIdx.x / 8) + i * (THREADS / 8); };
    int own_run = threadIdx.x % ACROSS, own_eight = threadIdx.x % 8;
    Format lines[RUNS], pair[2] = {line(0), line(1)};
    decltype(row(0)) rows[ROWS];
    typename Format::Run runs[RUNS];
    uint4 inputs[ROWS];
#pragma unroll
    for (int i = 0; i < RUNS; i++) lines[i] = line(own_line(i));
#pragma unroll
    for (int i = 0; i < ROWS; i++) rows[i] = row(own_token(i));
    auto fetch = [&](int step) {
#pragma unroll
      for (int i = 0; i < RUNS; i++) runs[i] = run_at(lines[i], step * STEP + own_run * RUN, columns);
#pragma unroll
      for (int i = 0; i < ROWS; i++) inputs[i] = rows[i](min(step * STEP + own_eight * 8, columns - 8));
    };
    auto put = [&](int step) {
#pragma unroll
      for (int i = 0; i < RUNS; i++)
#pragma unroll
        for (int j = 0; j < RUN / 8; j++) at(step, own_line(i), own_run * RUN / 8 + j) = Format::decode(runs[i], j);
      bool inside = step * STEP + own_eight * 8 < columns;
#pragma unroll
      for (int i = 0; i < ROWS; i++)
        at(step, LINES + own_token(i), own_eight) = inside ? Format::arrange(inputs[i]) : uint4{};
      fetch(step + 1);  // After the barrier, the compiler would put it off until its values are needed.
      __syncthreads();
    };

    int first_line = warp_id() % 4 * 32, first_token = warp_id() / 4 * 64;
    auto line_at = [&](int m, int place) { return first_line + 16 * m + among16(place, mma_product() % 2); };
    auto token_at = [&](int n, int place) { return first_token + 16 * n + among16(place, mma_product() / 2); };
    auto advance = [&](float (&c)[2 * N][8], int step) {
#pragma unroll
      for (int j = 0; j < 8; j++) {
        uint4 weights[2] = {at(step, line_at(0, mma_place()), j), at(step, line_at(1, mma_place()), j)};
#pragma unroll
        for (int n = 0; n < N; n++) {
          uint4 x = at(step, LINES + token_at(n, mma_place()), j);
          mma8(c[2 * n], x, weights[0]);
          mma8(c[2 * n + 1], x, weights[1]);
        }
      }
      put(step + 1);
    };

    float c[2 * N][8] = {};
    fetch(0);
    put(0);
#pragma unroll 1
    for (int step = 0; step * STEP < columns; step += 1 + Format::SCALED) {
      if constexpr (Format::SCALED) {  // Two steps have one factor.
        float parts[2 * N][8] = {}, factors[2] = {pair[0].factor(step * STEP), pair[1].factor(step * STEP)};
        advance(parts, step);
        advance(parts, step + 1);
#pragma unroll
        for (int i = 0; i < 16 * N; i++) c[i / 8][i % 8] += parts[i / 8][i % 8] * factors[i % 2];
      } else {
        advance(c, step);
      }
    }
#pragma unroll
    for (int i = 0; i < 16 * N; i += 2) {
      float2 sums = {c[i / 8][i % 8], c[i / 8][i % 8 + 1]};
      finish(token_at(i / 16, mma_row(i % 8)), line_at(i / 8 % 2, mma_column(i % 8)), sums);
    }
  }
};
