// The one order of addition of matmuls, for any number of tokens.
//
// A leaf's columns are cut, from its start, into *chains* of 128 bytes of the weight: 64, 128 or 256 columns. A chain
// is a series of `mma`s from zero, in rising columns. The chains' sums are added in rising order. With many tokens a
// block makes the chains in turn, and with few its warps make one each. `sm70/matmul.cuh` explains `channel` and `row`.
#pragma once
#include "sm70/matmul.cuh"

constexpr int CHAIN_RUNS = 8;

// Its columns start at `first`, and stop at its leaf's `end` at the latest. x has them `shift` columns further on.
struct Chain {
  int first, end, shift;
  bool ends_leaf;
};

// The chains of a matmul that has one leaf.
struct AllColumns {
  int columns, chain_columns;

  DEVICE int count() const { return cdiv(columns, chain_columns); }
  DEVICE Chain at(int i) const { return {i * chain_columns, columns, 0, i == count() - 1}; }
};

// Up to 16 tokens by 32 channels. A warp reads a chain of every channel in whole cache lines, and passes it through
// shared memory, so that each lane has one channel's. The next chain travels meanwhile. `Widest` is the format with
// the longest runs that it will meet.
template <class Widest, int TOKENS, int WARPS> struct FewChains {
  static constexpr int BLOCK_N = 32, PAIRS = BLOCK_N / 2, N = (TOKENS + 7) / 8;
  static_assert(TOKENS * PAIRS <= 32 * WARPS);

  // One warp's chain. Each index is swizzled, so that neither writing nor reading meets a bank twice.
  struct Stage {
    uint4 codes[BLOCK_N][CHAIN_RUNS], inputs[TOKENS][CHAIN_RUNS * Widest::RUN / 8];
    unsigned scales[BLOCK_N][CHAIN_RUNS];
    byte zeros[BLOCK_N][CHAIN_RUNS];

    DEVICE uint4& input(int t, int j) { return inputs[t][j ^ t % 8]; }

    // Calls visit(a field of `run`, its place as run j of channel i) for each field.
    template <class Format, class Visit> DEVICE void each_field(typename Format::Run& run, int i, int j, Visit visit) {
      if constexpr (Format::HAS_ZEROS) {
        auto& [own_codes, scale, zero] = run;
        visit(own_codes, codes[i][j ^ i % 8]), visit(scale, scales[i][j ^ i / 4]), visit(zero, zeros[i][j]);
      } else if constexpr (Format::RUN > 8) {
        auto& [own_codes, scale] = run;
        visit(own_codes, codes[i][j ^ i % 8]), visit(scale, scales[i][j ^ i / 4]);
      } else {
        visit(run, codes[i][j ^ i % 8]);
      }
    }
  };
  struct Put {
    template <class A, class B> DEVICE void operator()(const A& field, B& place) const { place = field; }
  };
  struct Get {
    template <class A, class B> DEVICE void operator()(A& field, const B& place) const { field = place; }
  };

  Stage stages[WARPS];
  float2 shares[WARPS][TOKENS][PAIRS];
  bool ends_leaf[WARPS];

  template <class Channels, class Inputs, class Finish>
  DEVICE void multiply(Channels channel, Inputs row, int columns, Finish finish) {
    multiply_leaves(channel, row, AllColumns{columns, CHAIN_RUNS * decltype(channel(0))::RUN}, finish);
  }

  // Calls finish(token, even channel, sums) for each leaf in turn. A thread has the same token and channel each time.
  template <class Channels, class Inputs, class Chains, class Finish>
  DEVICE void multiply_leaves(Channels channel, Inputs row, const Chains& chains, Finish finish) {
    using Format = decltype(channel(0));
    constexpr int RUN = Format::RUN, EIGHTS = CHAIN_RUNS * RUN / 8, HELD = (TOKENS * EIGHTS + 31) / 32;
    // What this lane carries from memory to the stage.
    auto own_channel = [](int i) { return 4 * i + lane_id() / CHAIN_RUNS; };
    auto own_token = [](int i) { return (32 * i + lane_id()) / EIGHTS % TOKENS; };
    int own_run = lane_id() % CHAIN_RUNS, own_eight = lane_id() % EIGHTS, count = chains.count();
    Format channels[BLOCK_N / 4];
    decltype(row(0)) rows[HELD];
    typename Format::Run runs[BLOCK_N / 4];
    uint4 inputs[HELD];
#pragma unroll
    for (int i = 0; i < BLOCK_N / 4; i++) channels[i] = channel(own_channel(i));
#pragma unroll
    for (int i = 0; i < HELD; i++) rows[i] = row(own_token(i));

    Chain next = {};
    auto fetch = [&](int index) {
      if (index >= count) return;
      next = chains.at(index);
      int end = max(next.end, RUN);  // Even an empty leaf reads something.
#pragma unroll
      for (int i = 0; i < BLOCK_N / 4; i++) runs[i] = run_at(channels[i], next.first + own_run * RUN, end);
#pragma unroll
      for (int i = 0; i < HELD; i++) inputs[i] = rows[i](next.shift + min(next.first + 8 * own_eight, end - 8));
    };

    Stage& stage = stages[warp_id()];
    float2 sum = {};
    fetch(warp_id());
#pragma unroll 1
    for (int done = 0; done < count; done += WARPS) {
      float c[N][8] = {};
      Chain chain = next;
      if (done + warp_id() < count) {
#pragma unroll
        for (int i = 0; i < BLOCK_N / 4; i++)
          stage.template each_field<Format>(runs[i], own_channel(i), own_run, Put{});
        bool inside = chain.first + 8 * own_eight < chain.end;
#pragma unroll
        for (int i = 0; i < HELD; i++)
          if (32 * i + lane_id() < TOKENS * EIGHTS) stage.input(own_token(i), own_eight) = inside ? inputs[i] : uint4{};
        fetch(done + WARPS + warp_id());
        __syncwarp();
        multiply_chain(c, stage, channels[0], chain.end - chain.first);
      }
      __syncthreads();
      share(c, chain.ends_leaf);
      __syncthreads();
      if (threadIdx.x >= TOKENS * PAIRS) continue;
      int token = threadIdx.x / PAIRS, pair = threadIdx.x % PAIRS;
#pragma unroll 1
      for (int warp = 0; warp < min(WARPS, count - done); warp++) {
        float2 part = shares[warp][token][pair];
        sum.x += part.x, sum.y += part.y;
        if (ends_leaf[warp]) finish(token, 2 * pair, sum), sum = {};
      }
    }
  }

  // The same `mma`s as ManyTile's, which takes 64 columns at a step.
  template <class Format>
  static DEVICE void multiply_chain(float (&c)[N][8], Stage& stage, Format format, int columns) {
    constexpr int RUN = Format::RUN, ACROSS = 64 / RUN;
#pragma unroll 1
    for (int first = 0; first < CHAIN_RUNS && first * RUN < columns; first += ACROSS) {
#pragma unroll
      for (int i = 0; i < ACROSS; i++) {
        typename Format::Run run;
        stage.template each_field<Format>(run, lane_id(), first + i, Get{});
#pragma unroll
        for (int j = 0; j < RUN / 8; j++) {
          uint4 weights = format.decode(run, j);
#pragma unroll
          for (int n = 0; n < N; n++)
            mma8(c[n], stage.input((8 * n + mma_index()) % TOKENS, (first + i) * RUN / 8 + j), weights);
        }
      }
    }
  }

  DEVICE void share(const float (&c)[N][8], bool is_last) {
#pragma unroll
    for (int i = 0; i < 8 * N; i += 2) {
      int token = i / 8 * 8 + mma_row(i % 8), column = mma_column(i % 8);
      int lane = 4 * mma_quad() + column % 4 + column / 4 * 16;  // The one that had this channel.
      if (token < TOKENS) shares[warp_id()][token][lane / 2] = {c[i / 8][i % 8], c[i / 8][i % 8 + 1]};
    }
    if (lane_id() == 0) ends_leaf[warp_id()] = is_last;
  }
};

// The blocks of four warps that share an SM. Its shared memory holds no more.
template <class Tile> constexpr int BLOCKS_ON_SM = sizeof(Tile) > 32 * 1024 ? 2 : 3;

using ManyChains = ManyTile<64, CHAIN_RUNS>;

template <class Widest, int TOKENS, int WARPS> struct ChainTile { using Type = FewChains<Widest, TOKENS, WARPS>; };
template <class Widest> struct ChainTile<Widest, 64, ManyChains::THREADS / 32> { using Type = ManyChains; };
