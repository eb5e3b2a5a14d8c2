// From the layout of `mma`'s sums to that of its rows.
#pragma once
#include "cuda/common.cuh"

// Trade sums with the lane that shares this one's two rows, so that c[i] is column i of row `mma_index()`.
DEVICE void gather_own_row(float (&c)[8]) {
  bool second = mma_index() & 2;
#pragma unroll
  for (int n = 0; n < 4; n++) {
    int i = n % 2 + n / 2 * 4;
    float got = shuffle_xor(second ? c[i] : c[i + 2], 2);
    c[i] = second ? got : c[i], c[i + 2] = second ? c[i + 2] : got;
  }
}
