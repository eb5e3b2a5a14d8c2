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

  // Two outputs of a token. `partials` points at those of its first choice, and each further choice is `stride` on.
  DEVICE half2 weighted_sum(int token, const float* weights, const half* partials, int stride) const {
    float2 sum = {0, 0};
    for (int index = 0; index < choices; index++) {
      if (expert(token, index) == NOT_LOCAL) continue;
      float weight = index < top_k ? weights[token * top_k + index] : 1;
      float2 part = to_floats(load<half2>(partials + index * stride));
      sum = {fmaf(weight, part.x, sum.x), fmaf(weight, part.y, sum.y)};
    }
    return to_halves(sum.x, sum.y);
  }
};

// Some slots that name one expert: `order[begin]` and those after it. A tile that is left over has none.
struct alignas(16) Tile {
  int expert, begin, size, unused;

  // Past the end it is the last one again.
  DEVICE int slot(const int* order, int i) const { return order[begin + min(i, size - 1)]; }
};
