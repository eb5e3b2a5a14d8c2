// The RMS norm that `tree_few` gives one token as it reads it, for any number of them. A warp takes a token.
#define LAYOUT PLAIN
#define NORM 1
#include "sm70/projections.cuh"

KERNEL(32, 16) norm_rows(const half* x, const half* norm, half* out, int64 stride, int columns, float eps) {
  Matmul matmul{x, norm};
  matmul.stride = stride, matmul.tokens = gridDim.x, matmul.columns = columns, matmul.eps = eps;
  NormedRow row = matmul.row(blockIdx.x, matmul.scale(blockIdx.x));
#pragma unroll 4
  for (int k = 8 * lane_id(); k < columns; k += 8 * 32) store(out + int64(blockIdx.x) * columns + k, row(k));
}
