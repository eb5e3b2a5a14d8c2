// All that is not portable C++: all inline PTX, and the declarations of a kernel. No CUDA header is needed.
// Nothing here is newer than Volta. Whole warps take part in every operation between lanes.
#pragma once

#define DEVICE __device__ __forceinline__
// At least `blocks` of it fit on an SM, as far as registers go.
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
// Declares `shared()`, a block's shared memory. The loader reads its size from `shared_bytes`.
#define SHARED_MEMORY(Type)                                  \
  extern "C" { __device__ int shared_bytes = sizeof(Type); } \
  extern __shared__ uint4 shared_words[];                    \
  DEVICE Type& shared() { return *reinterpret_cast<Type*>(shared_words); }

struct half { unsigned short bits; };
// Two halves, with the first in the low bits. A uint2 holds four of them, and a uint4 eight.
using half2 = unsigned;

DEVICE float to_float(half x) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
}

// To the nearest, and to infinity past 65,504.
DEVICE half to_half(float x) {
  half y;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
  return y;
}

DEVICE float2 to_floats(half2 x) {
  float2 y;
  asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }" : "=f"(y.x), "=f"(y.y) : "r"(x));
  return y;
}

DEVICE half2 to_halves(float x, float y) {
  half2 z;
  asm("{ .reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }" : "=r"(z) : "f"(x), "f"(y));
  return z;
}

DEVICE half2 multiply(half2 a, half2 b) {
  half2 c;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(c) : "r"(a), "r"(b));
  return c;
}

DEVICE half2 subtract(half2 a, half2 b) {
  half2 c;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(c) : "r"(a), "r"(b));
  return c;
}

// `x & mask | bits`, and `a & mask | b & ~mask`. With constants, the compiler would take two instructions for each.
DEVICE unsigned mask_and_set(unsigned x, unsigned mask, unsigned bits) {
  unsigned y;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(y) : "r"(x), "r"(mask), "r"(bits));
  return y;
}
DEVICE unsigned select_bits(unsigned mask, unsigned a, unsigned b) {
  unsigned y;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(y) : "r"(a), "r"(b), "r"(mask));
  return y;
}

DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Tensor cores. A warp makes four matmuls at once, each `c (8 x 8) += a (8 x 4) @ b (4 x 8)`. Each belongs to
// a *quad* (NVIDIA's quad pair) of eight lanes. A lane is in quad (lane / 4) % 4, and its index there is
// p = lane % 4 + 4 * (lane / 16).
//   a: its four halves are row p.
//   b: its four halves are column p. In `mma_rows` they are the columns from 4 * (p / 4) on, of row p % 4.
//   c[i]: row (p & 5) + (i & 2), column (p & 2) + (i & 5).
#define MMA(layout)                                                                                         \
  asm volatile("mma.sync.aligned.m8n8k4.row." layout ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, "  \
               "{%8, %9}, {%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"                                    \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7]) \
               : "r"(a.x), "r"(a.y), "r"(b.x), "r"(b.y))
DEVICE void mma(float (&c)[8], uint2 a, uint2 b) { MMA("col"); }
DEVICE void mma_rows(float (&c)[8], uint2 a, uint2 b) { MMA("row"); }
#undef MMA

// The `x` of another lane.
DEVICE unsigned shuffle_bits(unsigned x, int lane) { return __shfl_sync(~0u, x, lane); }
DEVICE unsigned shuffle_xor_bits(unsigned x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
DEVICE unsigned ballot(bool vote) { return __ballot_sync(~0u, vote); }

DEVICE void prefetch(const void* source) { asm volatile("prefetch.global.L2 [%0];" ::"l"(source)); }

// For what another GPU writes while the kernel runs.
DEVICE uint4 load_fresh(const uint4* source) {
  uint4 x;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(source) : "memory");
  return x;
}

DEVICE int load_fresh(const int* source) { return *static_cast<const volatile int*>(source); }

DEVICE long long nanoseconds() {
  long long now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}
