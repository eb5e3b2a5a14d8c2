// Stands in for kernels/cuda/intrinsics.cuh, and for what the CUDA compiler declares itself.
#pragma once
#include <math.h>
#include <time.h>

#include <utility>

#include "threads.h"

#define DEVICE inline
#define __device__
#define KERNEL(threads, blocks)         \
  constexpr int kernel_threads = threads; \
  static void
#define SHARED_MEMORY(Type)                                 \
  static const bool has_shared = (shared_size = sizeof(Type)); \
  inline Type& shared() { return *static_cast<Type*>(block.shared); }

static unsigned long shared_size = 0;
#define threadIdx block.thread
#define blockIdx block.index
#define gridDim block.grid

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct half { unsigned short bits; };
using half2 = unsigned;

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline int atomicAdd(int* target, int x) { return std::exchange(*target, *target + x); }

inline unsigned __byte_perm(unsigned a, unsigned b, unsigned picks) {
  unsigned long bytes = a | (unsigned long)b << 32;
  auto pick = [&](int i) { return (unsigned)(bytes >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

inline float to_float(half x) { return __builtin_bit_cast(_Float16, x.bits); }
inline half to_half(float x) { return {__builtin_bit_cast(unsigned short, (_Float16)x)}; }
inline float2 to_floats(half2 x) { return {to_float({(unsigned short)x}), to_float({(unsigned short)(x >> 16)})}; }
inline half2 to_halves(float x, float y) { return to_half(x).bits | (unsigned)to_half(y).bits << 16; }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline half2 multiply(half2 a, half2 b) {
  float2 x = to_floats(a), y = to_floats(b);
  return to_halves(x.x * y.x, x.y * y.y);
}

inline half2 subtract(half2 a, half2 b) {
  float2 x = to_floats(a), y = to_floats(b);
  return to_halves(x.x - y.x, x.y - y.y);
}

inline unsigned mask_and_set(unsigned x, unsigned mask, unsigned bits) { return x & mask | bits; }
inline unsigned select_bits(unsigned mask, unsigned a, unsigned b) { return a & mask | b & ~mask; }

inline void __syncthreads() { meet_block(); }
inline void __syncwarp() { meet_warp({}); }
inline unsigned shuffle_bits(unsigned x, int lane) { return meet_warp({x})[lane & 31].words[0]; }
inline unsigned shuffle_xor_bits(unsigned x, int mask) { return shuffle_bits(x, block.thread.x ^ mask); }
inline unsigned ballot(bool vote) { return warp_ballot(vote); }
inline void mma(float (&c)[8], uint2 a, uint2 b) { warp_mma(c, {a.x, a.y, b.x, b.y}, false); }
inline void mma_rows(float (&c)[8], uint2 a, uint2 b) { warp_mma(c, {a.x, a.y, b.x, b.y}, true); }

inline void prefetch(const void*) {}
inline void __threadfence_system() {}
inline uint4 load_fresh(const uint4* source) { return *source; }
inline void __threadfence() {}
inline int load_fresh(const int* source) { return *source; }
inline long long nanoseconds() { return clock() * (1000000000 / CLOCKS_PER_SEC); }
