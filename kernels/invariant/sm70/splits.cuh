// The one order of addition of attention.
//
// Positions are cut into *spans* of 64, which are dealt to 64 splits in turn: so there are many splits from a short
// context on, and they stay equal in a long one. A split is an online softmax over its spans from a fresh state. The
// splits are merged in rising order. Keys, and splits, that a row does not see change none of its bits.
#pragma once
#include "cuda/common.cuh"

constexpr int SPAN = 64, SPLITS = 64;
constexpr float NO_SCORE = -1e30f;

// A split's first span from position `begin` on. It may start before `begin`.
DEVICE int first_span(int split, int begin) { return begin / SPAN + ((split - begin / SPAN) & (SPLITS - 1)); }

// Whether a split has any of the positions from `begin` to `end`, of which there are some.
DEVICE bool has_keys(int split, int begin, int end) { return first_span(split, begin) * SPAN < end; }

// The factors of what has been merged so far, and of the next split.
struct Factors {
  float merged, next;

  DEVICE float mix(float so_far, float split) const { return fmaf(split, next, __fmul_rn(so_far, merged)); }
};

// A row's greatest score and total weight, over the splits merged so far.
struct Totals {
  float m_i = NO_SCORE, l_i = 0;

  DEVICE Factors merge(float split_m, float split_l) {
    float m_new = fmaxf(m_i, split_m);
    Factors factors = {fast_exp2(m_i - m_new), fast_exp2(split_m - m_new)};
    m_i = m_new, l_i = factors.mix(l_i, split_l);
    return factors;
  }

  // What turns the merged sums into outputs. A sink is one more score, which has no value.
  DEVICE float last_factor(const float* sinks, int head, float value_scale) const {
    float total = sinks ? l_i + fast_exp2(fmaf(LOG2E, sinks[head], -m_i)) : l_i;
    return value_scale / fmaxf(total, 1e-30f);  // If the total is NaN, so are the sums.
  }
};
