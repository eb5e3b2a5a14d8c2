// Norm and rotate each token's key and query heads. The key is rounded after each step, packed, and put in the ring.
//
// The grid is (tokens, rows / WARPS). A warp takes one row: the key first, then the heads. A lane holds eight
// channels of every 256, and is the only one to write them.
#include "sm70/keys.cuh"

constexpr int WARPS = 4, RUNS = LARGEST_KEY / 256;

DEVICE void widen(uint4 halves, float (&x)[8]) {
  half2 pairs[] = {halves.x, halves.y, halves.z, halves.w};
#pragma unroll
  for (int i = 0; i < 4; i++) x[2 * i] = to_floats(pairs[i]).x, x[2 * i + 1] = to_floats(pairs[i]).y;
}

DEVICE uint4 narrow(const float (&x)[8]) {
  return {to_halves(x[0], x[1]), to_halves(x[2], x[3]), to_halves(x[4], x[5]), to_halves(x[6], x[7])};
}

// With no fused multiply-add, so that a key rounds as the reference's does.
DEVICE void rotate(float& a, float& b, float cos, float sin) {
  float turned = __fmul_rn(a, cos) - __fmul_rn(b, sin);
  b = __fmul_rn(a, sin) + __fmul_rn(b, cos), a = turned;
}

KERNEL(32 * WARPS, 8) store_window(
    const half* kv, const half* q, const half* norm, const float* cos_sin_cache, const int* rows, const int* positions,
    const int* afters, byte* keys, half* queries, byte* ring, int64 kv_stride, int64 q_stride, int64 ring_stride,
    int ring_size, int heads, int size, int direct, float eps) {
  int64 token = blockIdx.x;
  int head = WARPS * blockIdx.y + warp_id() - 1, position = positions[token], row = rows[token], after = afters[token];
  if (head >= heads) return;
  bool is_key = head < 0;
  const half* source = is_key ? kv + token * kv_stride : q + token * q_stride + head * size;

  float x[RUNS][8], gains[RUNS][8], squares = 0;
#pragma unroll
  for (int run = 0, channel = 8 * lane_id(); run < RUNS; run++, channel += 256) {
    widen(channel < size ? load<uint4>(source + channel) : uint4{}, x[run]);
    widen(channel < size && is_key ? load<uint4>(norm + channel) : uint4{}, gains[run]);
#pragma unroll
    for (int i = 0; i < 8; i++) squares += x[run][i] * x[run][i];
  }
  const float* angles = cos_sin_cache + int64(position) * ROTARY + 4 * (lane_id() % 8);
  float4 cos = load<float4>(angles), sin = load<float4>(angles + ROTARY / 2);
  float factor = rsqrtf(warp_sum(squares) / size + eps);

  // Tokens that later ones would overwrite stay out of the ring, as blocks run in no order.
  bool kept = token < direct && row != SPARE_ROW && after < ring_size;
  int width = key_bytes(size, PACKED);
  byte *key = keys + token * width, *ring_slot = ring + row * ring_stride + position % ring_size * width;
#pragma unroll
  for (int run = 0, channel = 8 * lane_id(); run < RUNS; run++, channel += 256) {
    float(&y)[8] = x[run];
#pragma unroll
    for (int i = 0; i < 8; i++) y[i] = is_key ? to_float(to_half(y[i] * factor * gains[run][i])) : y[i] * factor;
    if (channel >= size - ROTARY) {
      rotate(y[0], y[1], cos.x, sin.x), rotate(y[2], y[3], cos.y, sin.y);
      rotate(y[4], y[5], cos.z, sin.z), rotate(y[6], y[7], cos.w, sin.w);
    }
    uint4 rounded = narrow(y);
    if (!is_key) {
      if (channel < size) store(queries + (token * heads + head) * size + channel, rounded);
    } else if (PACKED) {
      widen(rounded, y);
      unsigned scale = choose_scale(y);
      if (channel < size) store_packed(key, size, channel, y, scale);
      if (channel < size && kept) store_packed(ring_slot, size, channel, y, scale);
    } else {
      if (channel < size) store(key + 2 * channel, rounded);
      if (channel < size && kept) store(ring_slot + 2 * channel, rounded);
    }
  }
}
