// A warpgroup's `c (64 x TOKENS) += a (64 x 16) @ b`, where b is stored as TOKENS x 16. c is as in hopper.cuh.
#pragma once
#include "cuda/hopper.cuh"

using Sums = float[TOKENS / 2];

#define C4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define C16(i) C4(i), C4(i + 4), C4(i + 8), C4(i + 12)
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#if TOKENS == 8
#define SUMS C4(0)
#define OPERANDS "{%0, %1, %2, %3}, %4, %5"
#elif TOKENS == 16
#define SUMS C4(0), C4(4)
#define OPERANDS "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9"
#elif TOKENS == 32
#define SUMS C16(0)
#define OPERANDS "{" TEN() "%10, %11, %12, %13, %14, %15}, %16, %17"
#elif TOKENS == 64
#define SUMS C16(0), C16(16)
#define OPERANDS "{" TEN() TEN(1) TEN(2) "%30, %31}, %32, %33"
#else
#define SUMS C16(0), C16(16), C16(32), C16(48)
#define OPERANDS "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, %64, %65"
#endif
#define QUOTED(x) #x
#define SHAPE(n) "m64n" QUOTED(n) "k16"

DEVICE void start_multiply(Sums& c, int64 a, int64 b) {
  asm volatile("wgmma.mma_async.sync.aligned." SHAPE(TOKENS) ".f32." TYPE "." TYPE " " OPERANDS ", 1, 1, 1, 0, 0;"
               : SUMS : "l"(a), "l"(b));
}
DEVICE void await_sums(Sums& c) { asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS :: "memory"); }

// An operand whose rows of 128 bytes follow each other, as the TMA swizzles them. In a cluster, an address has the
// block's rank in its high bits.
DEVICE int64 describe_box(unsigned address) { return describe(address & 0x3FFFF, 16, 1024); }
