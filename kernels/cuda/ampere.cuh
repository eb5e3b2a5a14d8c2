// The PTX that Ampere and later GPUs have. KIND is 1 for float16 and 2 for bfloat16, and a `pair` holds two of them.
#pragma once
#include "cuda/common.cuh"

#if KIND == 1
#define TYPE "f16"
#else
#define TYPE "bf16"
#endif

// From here on, an `unsigned` address is one in shared memory.
DEVICE unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE unsigned to_pair(float low, float high) {
  unsigned pair;
  asm("cvt.rn." TYPE "x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

DEVICE float low_value(unsigned pair) { return KIND == 1 ? to_floats(pair).x : __uint_as_float(pair << 16); }

DEVICE unsigned fma_pairs(unsigned a, unsigned b, unsigned c = 0x80008000) {
  unsigned d;
  asm("fma.rn." TYPE "x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// `__byte_perm`, in which a selector's highest bit also works: it fills the byte with the chosen one's sign.
DEVICE unsigned permute_bytes(unsigned x, unsigned y, unsigned selectors) {
  unsigned z;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(z) : "r"(x), "r"(y), "r"(selectors));
  return z;
}

// Tensor cores, for a warp: `c (16 x 8) += a (16 x 16) @ b (16 x 8)`. With g = lane / 4, the `top` pairs are of row g
// and the `bottom` ones of row g + 8, and b's are of column g. All cover the same places along K.
//   c[i]: row g + 8 * (i / 2), column 2 * (lane % 4) + i % 2.
DEVICE void mma16(float (&c)[4], uint2 top, uint2 bottom, uint2 b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
               "{%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(top.x), "r"(bottom.x), "r"(top.y), "r"(bottom.y), "r"(b.x), "r"(b.y));
}

// A cache policy for what is read only once, so that it does not push activations and instructions out of L2.
DEVICE int64 evict_first() {
  int64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Start to copy 16 bytes to shared memory. Copies come in batches, which finish in order.
DEVICE void start_copy(unsigned target, const void* source, int64 policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;"
               ::"r"(target), "l"(source), "l"(policy) : "memory");
}
DEVICE void start_word_copy(unsigned target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}
DEVICE void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LATER> DEVICE void await_copies_but() { asm volatile("cp.async.wait_group %0;" ::"n"(LATER) : "memory"); }

// Programmatic dependent launch, as launching.py describes it. Before Hopper, kernels never overlap.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
DEVICE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
