// Which experts a batch's tokens go to, and the weighted sum of their outputs.
//
// A token has a *choice* for each of its top-k experts, in the router's order, and then one for the shared expert if
// there is one. The choices of all tokens are the *slots*. Local experts are numbered from zero, and the shared one is
// `count`.
#pragma once
#include "cuda/common.cuh"

constexpr int NOT_LOCAL = -1, MAX_TOP_K = 16;

struct Routing {
  const int* topk_ids;
  int top_k, choices, first, count;

  DEVICE int expert(int token, int index) const {
    if (index == top_k) return count;
    unsigned local = (unsigned)topk_ids[token * top_k + index] - first;
    return local < unsigned(count) ? int(local) : NOT_LOCAL;
  }

  DEVICE int expert(int slot) const { return expert(slot / choices, slot % choices); }

  // Whether a slot is the first to name an expert that is here. It then does the work of the later ones.
  DEVICE bool leads(int slot) const {
    int token = slot / choices, index = slot % choices, route = token * top_k + index;
    if (index == top_k) return token == 0;
    bool leading = expert(token, index) != NOT_LOCAL;
    for (int earlier = 0; earlier < route; earlier++) leading &= topk_ids[earlier] != topk_ids[route];
    return leading;
  }

  // A bit for each choice at which a token names an expert.
  DEVICE unsigned naming(int token, int wanted) const {
    unsigned bits = 0;
    for (int index = 0; index < choices; index++) bits |= unsigned(expert(token, index) == wanted) << index;
    return bits;
  }

  // An expert's `size` biases, if it has any. The shared expert has none.
  DEVICE const float* bias_of(int expert, const float* biases, int size) const {
    return biases && expert < count ? biases + expert * size : nullptr;
  }

  // Two outputs of a token. `output(index, expert)` gives those of one of its choices.
  template <class Outputs>
  DEVICE float2 weighted_sum(int token, const float* weights, float shared_weight, Outputs output) const {
    float2 sum = {0, 0};
    for (int index = 0; index < choices; index++) {
      int chosen = expert(token, index);
      if (chosen == NOT_LOCAL) continue;
      float weight = index < top_k ? weights[token * top_k + index] : shared_weight;
      float2 part = output(index, chosen);
      sum = {fmaf(weight, part.x, sum.x), fmaf(weight, part.y, sum.y)};
    }
    return sum;
  }
};

DEVICE float2 with_bias(float2 x, const float* bias, int first, int second) {
  return bias ? float2{x.x + bias[first], x.y + bias[second]} : x;
}

// Two outputs go to an array of halves, or if `wide` of floats.
DEVICE void store_outputs(void* outputs, int64 at, float2 x, bool wide) {
  if (wide) store(static_cast<float*>(outputs) + at, x);
  else store(static_cast<half*>(outputs) + at, to_halves(x.x, x.y));
}

// Some slots that name one expert: `order[begin]` and those after it. A tile that is left over has none.
struct alignas(16) Tile {
  int expert, begin, size, unused;

  // Past the end it is the last one again.
  DEVICE int slot(const int* order, int i) const { return order[begin + min(i, size - 1)]; }
};
