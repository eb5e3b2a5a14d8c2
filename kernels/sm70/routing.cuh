// Where a batch's tokens go, and the weighted sum of what comes back.
//
// A token has a place for each of its routes, in the router's order, and then one for the shared expert if there is
// one. The places of all tokens are the slots. Experts here are numbered from zero, and the shared one is `count`.
#pragma once
#include "cuda/common.cuh"

constexpr int ELSEWHERE = -1, MOST_TOP_K = 16;

struct Routing {
  const int* numbers;
  int top_k, places, first, count;

  DEVICE int expert(int token, int place) const {
    if (place == top_k) return count;
    unsigned local = (unsigned)numbers[token * top_k + place] - first;
    return local < unsigned(count) ? int(local) : ELSEWHERE;
  }

  DEVICE int expert(int slot) const { return expert(slot / places, slot % places); }

  // Whether a slot is the first to name an expert that is here. It then does the work of the later ones.
  DEVICE bool leads(int slot) const {
    int token = slot / places, place = slot % places, route = token * top_k + place;
    if (place == top_k) return token == 0;
    bool leading = expert(token, place) != ELSEWHERE;
    for (int earlier = 0; earlier < route; earlier++) leading &= numbers[earlier] != numbers[route];
    return leading;
  }

  // A bit for each place at which a token names an expert.
  DEVICE unsigned naming(int token, int wanted) const {
    unsigned bits = 0;
    for (int place = 0; place < places; place++) bits |= unsigned(expert(token, place) == wanted) << place;
    return bits;
  }

  // Two outputs of a token. `parts` points at those of its first place, and each further place is `stride` on.
  DEVICE half2 weighted_sum(int token, const float* weights, const half* parts, int stride) const {
    float2 sum = {0, 0};
    for (int place = 0; place < places; place++) {
      if (expert(token, place) == ELSEWHERE) continue;
      float weight = place < top_k ? weights[token * top_k + place] : 1;
      float2 part = to_floats(load<half2>(parts + place * stride));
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
