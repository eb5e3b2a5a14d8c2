// Small portable helpers.
#pragma once
#include "cuda/intrinsics.cuh"

using byte = unsigned char;
using int64 = long long;

#define INF __uint_as_float(0x7F800000u)
constexpr float LOG2E = 1.4426950408889634f;

DEVICE constexpr int cdiv(int a, int b) { return (a + b - 1) / b; }
DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }

// A wide access. The address must be a multiple of the type's size.
template <class T> DEVICE T load(const void* source) { return *static_cast<const T*>(source); }
template <class T> DEVICE void store(void* target, T value) { *static_cast<T*>(target) = value; }

// `Activation` in layouts.py. Each is the gate times a sigmoid: 0.5 * (1 + tanh(x)) is the sigmoid of 2x.
constexpr int SILU = 1, GELU = 2, SWIGLU_OAI = 3;
DEVICE float activate(float gate, float up, int activation) {
  float slope = activation == GELU ? fmaf(0.0713548163f * gate, gate, 1.5957691216f)
                : activation == SILU ? 1 : 1.702f;
  return gate / (1 + fast_exp2(-LOG2E * slope * gate)) * (activation == SWIGLU_OAI ? up + 1 : up);
}

DEVICE unsigned to_bfloat16(float x) {
  unsigned bits = __float_as_uint(x);
  return x == x ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : 0x7FC0;
}

DEVICE int shuffle(int x, int lane) { return shuffle_bits(x, lane); }
DEVICE float shuffle(float x, int lane) { return __uint_as_float(shuffle_bits(__float_as_uint(x), lane)); }
DEVICE int shuffle_xor(int x, int mask) { return shuffle_xor_bits(x, mask); }
DEVICE float shuffle_xor(float x, int mask) { return __uint_as_float(shuffle_xor_bits(__float_as_uint(x), mask)); }

// Over each run of LANES lanes, all of which get the same bits.
template <int LANES = 32, class T> DEVICE T warp_sum(T x) {
#pragma unroll
  for (int mask = LANES / 2; mask; mask /= 2) x += shuffle_xor(x, mask);
  return x;
}

// NaN is passed over.
template <int LANES = 32> DEVICE float warp_max(float x) {
#pragma unroll
  for (int mask = LANES / 2; mask; mask /= 2) x = fmaxf(x, shuffle_xor(x, mask));
  return x;
}

// The layout of `mma`: this lane's quad and its index there, and where its sum i lies in that quad's 8 x 8.
DEVICE int mma_quad() { return lane_id() / 4 % 4; }
DEVICE int mma_index() { return lane_id() % 4 + 4 * (lane_id() / 16); }
DEVICE int mma_row(int i) { return (mma_index() & 5) + (i & 2); }
DEVICE int mma_column(int i) { return (mma_index() & 2) + (i & 5); }

// Eight columns at once: two steps of `mma`.
DEVICE void mma8(float (&c)[8], uint4 a, uint4 b) {
  mma(c, {a.x, a.y}, {b.x, b.y});
  mma(c, {a.z, a.w}, {b.z, b.w});
}
