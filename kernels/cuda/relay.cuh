// The steps of `relay.py`. Whole blocks take them.
#pragma once
#include "cuda/common.cuh"

DEVICE void hand_over(int* counter) {
  __syncthreads();
  if (threadIdx.x == 0) __threadfence(), atomicAdd(counter, 1);
}

DEVICE void await_hand_overs(int* counter, int count) {
  if (threadIdx.x == 0) {
    while (load_fresh(counter) < count) {}
    __threadfence();
  }
  __syncthreads();
}

DEVICE void leave(int* counter) {
  if (threadIdx.x == 0 && atomicAdd(counter, 1) == gridDim.x * gridDim.y * gridDim.z - 1) *counter = 0;
}
