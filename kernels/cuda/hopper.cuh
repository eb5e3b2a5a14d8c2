// The PTX that only Hopper has. A warpgroup is four warps.
#pragma once
#include "cuda/ampere.cuh"

// Two e4m3 codes, exactly.
DEVICE unsigned fp8_to_pair(unsigned short codes) {
  half2 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  float2 wide = to_floats(pair);
  return KIND == 1 ? pair : __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
}

// A warpgroup gives registers to the block's pool, or takes them from it, until each thread has COUNT.
template <int COUNT> DEVICE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// One warpgroup waits at a numbered barrier until another has opened it.
DEVICE void await_turn(int number) { asm volatile("bar.sync %0, 256;" ::"r"(number) : "memory"); }
DEVICE void give_turn(int number) { asm volatile("bar.arrive %0, 256;" ::"r"(number) : "memory"); }

// A barrier in shared memory. Each phase ends with `count` arrivals.
DEVICE void make_barrier(unsigned barrier, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
DEVICE void arrive(unsigned barrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory"); }
DEVICE void await_phase(unsigned barrier, int parity) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

// Start to copy 16 bytes, or to write zeros in their place.
DEVICE void copy_later(unsigned target, const void* source, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(16 * real) : "memory");
}
DEVICE void arrive_after_copies(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// What `describe_tensor` in driver.py makes.
struct alignas(64) TensorMap { byte opaque[128]; };
// Arrive, and hold the phase open until the TMA has brought the box at (0, 0, 0, y, z). Outside are zeros.
DEVICE void copy_box(unsigned target, const TensorMap& map, int y, int z, int bytes, unsigned barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%5], %4;"
               "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1, {%6, %6, %6, %2, %3}], [%5];"
               ::"r"(target), "l"(&map), "r"(y), "r"(z), "r"(bytes), "r"(barrier), "r"(0) : "memory");
}

DEVICE void store_shared(unsigned target, uint4 x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"r"(target), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}
DEVICE void store_shared(unsigned target, float x) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(target), "f"(x) : "memory");
}
DEVICE uint4 load_shared(unsigned source) {
  uint4 x;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(source) : "memory");
  return x;
}
// Barriers alone do not order a thread's own accesses before those of the TMA and the tensor cores.
DEVICE void fence_for_engines() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// 16 x 16 values as a left operand. Lane l names the 8 that start at column 8 * (l / 16) of row l % 16.
DEVICE void load_operand(unsigned* a, unsigned source) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]) : "r"(source) : "memory");
}

// The same four tiles of 8 x 8, each transposed.
DEVICE uint4 load_transposed(unsigned source) {
  uint4 x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(source) : "memory");
  return x;
}

// A warp's 8 x 8 values, of which lane l has the pair from column 2 * (l % 4) on of row l / 4.
DEVICE unsigned transposed(unsigned pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A right operand, in atoms of 8 rows of 128 bytes, in which 16-byte piece p of row r lies at place p ^ r. The next
// atom along the rows is `across` bytes on, and the one with the next rows `down` bytes.
DEVICE int64 describe(unsigned address, int across, int down) {
  return 1ll << 62 | int64(down / 16) << 32 | across / 16 << 16 | address / 16;
}

// Tensor cores, for a warpgroup: start `c (64 x 128) = a (64 x 16) @ b`, or add that to c. A warp has 16 rows of a and
// c. With BY_ROWS, b is stored as 16 x 128, and otherwise as 128 x 16.
//   c[i]: row lane / 4 + 8 * (i / 2 % 2), column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
//   a[i]: the pair at the places of c[2 * i] and c[2 * i + 1].
#define C4(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define C16(i) C4(i), C4(i + 4), C4(i + 8), C4(i + 12)
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
template <bool BY_ROWS> DEVICE void start_wgmma(float (&c)[64], const unsigned* a, int64 b, bool add) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %69, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32." TYPE "." TYPE
               " {" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, "
               "{%64, %65, %66, %67}, %68, p, 1, 1, %70; }"
               : C16(0), C16(16), C16(32), C16(48)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(add)), "n"(int(BY_ROWS)));
}

// Matmuls come in batches, which finish in order.
DEVICE void open_batch() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void close_batch() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Wait until at most LATER batches are running. `c` holds the sums of the last that has to finish.
template <int LATER> DEVICE void await_batch(float (&c)[64]) {
  asm volatile("wgmma.wait_group.sync.aligned %64;" : C16(0), C16(16), C16(32), C16(48) : "n"(LATER) : "memory");
}
#undef C4
#undef C16
#undef TEN
