// A warp's attention over tiles of keys in shared memory, for heads of at most DIMS values. Scores are in base 2.
//
// A *query row* is one query head of one token, and a *piece* is eight values. Each of `mma`'s four quads takes 8 rows
// and 8 pieces of a head, so registers do not grow with DIMS. A longer head is divided piece by piece among 2 or 4
// quads, its *sides*, which add up their scores. A *team* is the warps that have the same rows: one, or for a head of
// 512 values two, which take half of it each. A block has TEAMS of them.
#pragma once
#include "sm70/own_row.cuh"

constexpr int TEAM_WARPS = DIMS > 256 ? 2 : 1, WARPS = TEAMS * TEAM_WARPS, WARP_DIMS = DIMS / TEAM_WARPS;
constexpr int SIDES = WARP_DIMS / 64, WARP_ROWS = 32 / SIDES;
constexpr int KEYS = (TEAMS > 1 ? 32 : 16) / (DIMS > 128 ? 2 : 1);

// With two spare pieces, the four keys that a quarter of a warp reads lie in different banks.
struct Tile {
  uint4 keys[KEYS][DIMS / 8 + 2], values[KEYS][DIMS / 8 + 2];
#if DIMS > 256
  float4 partial_scores[WARPS][KEYS / 4][WARP_ROWS];
#endif
};
using Outputs = float[WARP_ROWS][WARP_DIMS + 4];

// Where this warp's part of a head starts.
DEVICE int first_dim() { return warp_id() % TEAM_WARPS * WARP_DIMS; }

// This lane's row among the warp's, and where its piece j lies in the warp's part of a head.
DEVICE int own_row() { return mma_quad() / SIDES * 8 + mma_index(); }
DEVICE int own_piece(int j) { return j * SIDES + mma_quad() % SIDES; }

// Turns the scores of half a head into those of the whole head. Both warps of a team get the same bits.
template <int COUNT> DEVICE void add_team_scores(Tile& tile, float (&scores)[COUNT / 8][8], int first) {
#if DIMS > 256
#pragma unroll
  for (int i = 0; i < COUNT / 4; i++) {
    const float* four = scores[i / 2] + i % 2 * 4;
    if (mma_quad() == 0)
      tile.partial_scores[warp_id()][first / 4 + i][own_row()] = {four[0], four[1], four[2], four[3]};
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < COUNT / 4; i++) {
    float* four = scores[i / 2] + i % 2 * 4;
    float4 other = tile.partial_scores[warp_id() ^ 1][first / 4 + i][own_row()];
    four[0] += other.x, four[1] += other.y, four[2] += other.z, four[3] += other.w;
  }
#endif
}

// A lane has sums of two rows: its own, and that of the lane whose index differs by two. This gives the value that
// each of those two lanes has. The sums c[i] with `i & 2` belong to the second.
DEVICE float2 of_both_rows(float own) {
  float other = shuffle_xor(own, 2);
  return mma_index() & 2 ? float2{other, own} : float2{own, other};
}

struct OnlineSoftmax {
  uint4 query[8];
  // mixed[n] holds half n % 2 of this lane's pieces n / 2 * 2 and n / 2 * 2 + 1.
  float acc[8][8] = {};
  // The maximum starts finite, so that a row which has seen no key gives zeros and not NaN.
  float m_i = -1e30f, l_i = 0;

  // Takes COUNT of the tile's keys, from `first` on. If `masked`, the row sees only those of them from `earliest` to
  // `latest`. If a team has two warps, the whole block must call it.
  template <int COUNT = KEYS>
  DEVICE void attend_keys(Tile& tile, float scale, bool masked, int earliest, int latest, int first = 0) {
    auto piece = [](int j) { return first_dim() / 8 + own_piece(j); };
    float scores[COUNT / 8][8] = {}, m_old = m_i;
#pragma unroll
    for (int j = 0; j < 8; j++)
#pragma unroll
      for (int n = 0; n < COUNT / 8; n++) mma8(scores[n], query[j], tile.keys[first + 8 * n + mma_index()][piece(j)]);
#pragma unroll
    for (int n = 0; n < COUNT / 8; n++) {
      gather_own_row(scores[n]);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        float x = scores[n][i];
        if (SIDES > 1) x += shuffle_xor(x, 4);
        if (SIDES > 2) x += shuffle_xor(x, 8);
        scores[n][i] = fmaf(x, 0, x * scale);  // An overflow to -inf becomes NaN, and cannot pass for a mask.
      }
    }
    add_team_scores<COUNT>(tile, scores, first);
    if (masked) {
#pragma unroll
      for (int k = 0; k < COUNT; k++)
        if (k < earliest || k > latest) scores[k / 8][k % 8] = -INF;
    }
#pragma unroll
    for (int k = 0; k < COUNT; k++) m_i = fmaxf(m_i, scores[k / 8][k % 8]);
    rescale(fast_exp2(m_old - m_i));
#pragma unroll
    for (int k = 0; k < COUNT; k += 4) {
      float weights[4];
#pragma unroll
      for (int i = 0; i < 4; i++) l_i += weights[i] = fast_exp2(scores[k / 8][k % 8 + i] - m_i);
      uint2 row = {to_halves(weights[0], weights[1]), to_halves(weights[2], weights[3])};
#pragma unroll
      for (int n = 0; n < 8; n += 2) {
        uint4 value = tile.values[first + k + mma_index() % 4][piece(n + mma_index() / 4)];
        mma_rows(acc[n], row, {value.x, value.y});
        mma_rows(acc[n + 1], row, {value.z, value.w});
      }
    }
  }

  DEVICE void restart() {
    m_i = -1e30f, l_i = 0;
#pragma unroll
    for (int i = 0; i < 64; i++) acc[i / 8][i % 8] = 0;
  }

  // One more score, which has no value. It comes last, so that a large one costs the float16 weights no precision.
  DEVICE void add_sink(float score) { l_i += fast_exp2(score - m_i); }

  DEVICE void rescale(float own) {
    float2 both = of_both_rows(own);
    l_i = __fmul_rn(l_i, own);  // So that no variant fuses it with the next addition.
#pragma unroll
    for (int i = 0; i < 64; i++) acc[i / 8][i % 8] *= i & 2 ? both.y : both.x;
  }

  // Calls visit(row of the warp, even dimension of its part of a head, the sums there) for all that this lane holds.
  template <class Visit> DEVICE void each_pair(Visit visit) const {
#pragma unroll
    for (int n = 0; n < 8; n++)
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        int dim = 8 * own_piece(n / 2 * 2 + i / 4) + n % 2 * 4 + mma_column(i) % 4;
        visit(own_row() / 8 * 8 + mma_row(i), dim, float2{acc[n][i], acc[n][i + 1]});
      }
  }

  // Store the warp's normalised outputs times `value_scale`, and return the log-sum-exp of this lane's row.
  DEVICE float finish(Outputs& split_out, float value_scale = 1) {
    float sum = fmaxf(l_i, 1e-30f);  // If the total is NaN, so is `acc`.
    rescale(value_scale / sum);
    each_pair([&](int row, int dim, float2 sums) { store(&split_out[row][dim], sums); });
    __syncwarp();
    return m_i + log2f(sum);
  }
};
