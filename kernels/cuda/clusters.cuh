// Hopper's clusters: blocks that run at the same time, and reach each other's shared memory.
#pragma once
#include "cuda/hopper.cuh"

// Where another block of the cluster has what this one has at `address`.
DEVICE unsigned in_block(unsigned address, int rank) {
  unsigned there;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(address), "r"(rank));
  return there;
}

DEVICE float4 load_from_cluster(unsigned source) {
  float4 x;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w) : "r"(source) : "memory");
  return x;
}

DEVICE void arrive_in_cluster(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// A barrier for all threads of the cluster that have not exited. It waits for no store, which would take a fence on
// the whole GPU. A block's own barrier completes its stores to shared memory.
DEVICE void meet_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
