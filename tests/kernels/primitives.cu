// One warp tries what the kernels take for granted. FAULT plants a mistake for the emulator to find.
#include "sm70/unpack.cuh"

struct Shared { float lanes[32]; };
SHARED_MEMORY(Shared)

// `a` is [4, 8, 4] and `b` [4, 4, 8]. `products` is [2, 4, 8, 8], and `decoded` [256, 12].
KERNEL(32, 1) primitives(const half* a, const half* b, float* products, half* decoded, float* sums, float shift,
                         int64 big) {
  int lane = lane_id(), product = mma_quad(), place = mma_index();
  const half* own = b + 32 * product;
  auto pair = [&](int k) { return own[8 * k + place].bits | own[8 * k + 8 + place].bits << 16; };
  float by_columns[8] = {}, by_rows[8] = {};
  uint2 row = load<uint2>(a + 32 * product + 4 * place);
  mma(by_columns, row, {half2(pair(0)), half2(pair(2))});
  mma_rows(by_rows, row, load<uint2>(own + 8 * (place % 4) + 4 * (place / 4)));
  for (int i = 0; i < 8; i++) {
    float* target = products + 64 * product + 8 * mma_row(i) + mma_column(i);
    target[0] = by_columns[i], target[256] = by_rows[i];
  }
  for (unsigned code = lane; code < 256; code += 32) {
    unsigned word = code | (code ^ 0x11) << 8 | (code ^ 0x82) << 16 | (code ^ 0x47) << 24;
    uint4 fp4 = unpack_fp4(word);
    store(decoded + 12 * code, unpack_fp8(word));
    store(decoded + 12 * code + 4, uint2{fp4.x, fp4.y});
    store(decoded + 12 * code + 8, uint2{fp4.z, fp4.w});
  }
  shared().lanes[lane] = lane + shift + (big >> 40);
  if (FAULT != 1) __syncwarp();
  if (FAULT == 2) sums[32] = 0;
  if (FAULT == 3) store(sums + 1, float4{});
  if (FAULT == 4 && lane == 7) return;
  sums[lane] = warp_sum<4>(shared().lanes[31 - lane]);
}
