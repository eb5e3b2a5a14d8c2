// The softmax of `attend_chunks.cu`, over tiles of 128 keys. Scores are in base 2.
#pragma once
#include "cuda/tile_ring.cuh"

// A running maximum may be this far behind, so that the sums are seldom rescaled.
constexpr float SLACK = INVARIANT ? 0 : 6;

// A thread's part of an online softmax. It has two rows, and shares each with three other lanes.
struct Softmax {
  float scale;
  int seen_by_all, last[2];  // Keys. `last` is the rows' positions, less the thread's first column.
  float m_i[2] = {-1e30f, -1e30f}, l_i[2] = {}, alpha[2];

  // Turn the scores of the keys from `start` on into weights.
  DEVICE void weigh(float (&scores)[64], int start) {
    if (start + TILE > seen_by_all) {
#pragma unroll
      for (int i = 0; i < 64; i++)
        if (i / 4 * 8 + i % 2 > last[i / 2 % 2] - start) scores[i] = -INF;
    }
#pragma unroll
    for (int j = 0; j < 2; j++) {
      float most[] = {scores[2 * j], scores[2 * j + 1]};
#pragma unroll
      for (int i = 2; i < 32; i++) most[i % 2] = fmaxf(most[i % 2], scores[i / 2 * 4 + 2 * j + i % 2]);
      float found = __fmul_rn(warp_max<4>(fmaxf(most[0], most[1])), scale);
      float next = found > m_i[j] + SLACK ? found : m_i[j];
      alpha[j] = fast_exp2(m_i[j] - next), m_i[j] = next, l_i[j] = __fmul_rn(l_i[j], alpha[j]);
    }
    unsigned units[2] = {};  // As in Triton's `_order_free_sum`. Then all four lanes have the whole row's `l_i`.
#pragma unroll
    for (int i = 0; i < 64; i++) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -m_i[i / 2 % 2]));
      if (INVARIANT) units[i / 2 % 2] += __float_as_uint(scores[i] + 2);
      else l_i[i / 2 % 2] += scores[i];
    }
#pragma unroll
    for (int j = 0; j < 2 * INVARIANT; j++) {
      units[j] += shuffle_xor_bits(units[j], 1);
      units[j] += shuffle_xor_bits(units[j], 2);
      l_i[j] = __fadd_rn(l_i[j], __fmul_rn(units[j], 0x1p-22f));
    }
  }

  DEVICE void rescale(float (&acc)[64]) const {
    if (!ballot(alpha[0] != 1 || alpha[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < 64; i++) acc[i] *= alpha[i / 2 % 2];
  }
};

// Whether one of the splits of `invariant/splits.py` starts at this position, which is not 0.
DEVICE bool is_cut(int position) {
  int lowest_bit = position & -position;
  return INVARIANT && lowest_bit >= 256 && position / 32 < lowest_bit;
}

// The merged splits that have ended. Their outputs are in the ring's spare tiles, since the registers are all taken.
struct Total {
  unsigned outputs;
  float m_i[2] = {-1e30f, -1e30f}, l_i[2] = {}, old[2], fresh[2];

  // End a split. Its outputs follow in `add`, once the tensor cores have finished them.
  DEVICE void end(Softmax& split) {
#pragma unroll
    for (int j = 0; j < 2; j++) {
      float next = fmaxf(m_i[j], split.m_i[j]);
      old[j] = fast_exp2(m_i[j] - next), fresh[j] = fast_exp2(split.m_i[j] - next);
      m_i[j] = next, l_i[j] = fmaf(split.l_i[j], fresh[j], __fmul_rn(l_i[j], old[j]));
      split.m_i[j] = -1e30f, split.l_i[j] = 0;
    }
  }

  // After the LAST split `acc` is the total. After another it is zero.
  template <bool LAST> DEVICE void add(float (&acc)[64], bool is_first) const {
#pragma unroll
    for (int i = 0; i < 16; i++) {
      unsigned address = outputs + i * 256 * 16;
      uint4 kept = is_first ? uint4{} : load_shared(address);
      unsigned sums[] = {kept.x, kept.y, kept.z, kept.w};
#pragma unroll
      for (int k = 0; k < 4; k++) {
        float sum = fmaf(acc[4 * i + k], fresh[k / 2], __fmul_rn(__uint_as_float(sums[k]), old[k / 2]));
        sums[k] = __float_as_uint(sum), acc[4 * i + k] = LAST ? sum : 0;
      }
      if (!LAST) store_shared(address, {sums[0], sums[1], sums[2], sums[3]});
    }
  }
};

// As Triton divides.
DEVICE float quotient(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
