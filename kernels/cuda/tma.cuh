// Hopper's tensor memory accelerator, for boxes of four dimensions that start at the first one's zero.
#pragma once
#include "cuda/hopper.cuh"

struct Corner { int y, z, w; };

// Arrive, and hold the phase open until so many bytes have landed.
DEVICE void expect_bytes(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE int64 evict_normally() {
  int64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// What lies outside the tensor lands as zeros.
DEVICE void load_box(unsigned target, const TensorMap& map, Corner at, unsigned barrier, int64 policy) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
               ::"r"(target), "l"(&map), "r"(0), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "l"(policy) : "memory");
}

// The same for each block of the cluster whose bit is set in `ranks`.
DEVICE void multicast_box(unsigned target, const TensorMap& map, Corner at, unsigned barrier, unsigned short ranks) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
               "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
               ::"r"(target), "l"(&map), "r"(0), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(ranks) : "memory");
}

// Sixteen rows of a page of the KV cache, as `paged_boxes.py` describes it. `eights` counts rows in eights.
DEVICE void load_rows(unsigned target, const TensorMap& map, int eights, int page, unsigned barrier, int64 policy) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1, {%2, %2, %2, %3, %4}], [%5], %6;"
               ::"r"(target), "l"(&map), "r"(0), "r"(eights), "r"(page), "r"(barrier), "l"(policy) : "memory");
}

// Bytes that follow each other. Both addresses and their number are multiples of 16.
DEVICE void load_bytes(unsigned target, const void* source, int bytes, unsigned barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(target), "l"(source), "r"(bytes), "r"(barrier) : "memory");
}

// True in one lane of the warp. The compiler then knows that a single thread talks to the TMA.
DEVICE bool elect_one() {
  int is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.b32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}
