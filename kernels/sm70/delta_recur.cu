// Gated DeltaNet's recurrence over prefill chunks, token by token, with S in float32 registers.
//
// The grid is (value size / COLUMNS, heads, chunks). Eight lanes share two columns of S, and a lane has four keys of
// every 32. While a tile of tokens runs from shared memory, the next one is on its way into registers.
#include "cuda/common.cuh"

constexpr int THREADS = 128, LANES = 8, COLUMNS = 2 * THREADS / LANES, KEYS = THREADS / LANES, TILE = 8;
constexpr int VALUES = TILE * COLUMNS / THREADS;

struct alignas(16) Tile { float queries[TILE][THREADS], keys[TILE][THREADS], values[TILE * COLUMNS], gates[TILE * 2]; };
SHARED_MEMORY(Tile)

DEVICE int own_key(int i) { return i / 4 * 4 * LANES + lane_id() % LANES * 4 + i % 4; }

DEVICE void load_own(const float* record, float (&x)[KEYS]) {
#pragma unroll
  for (int i = 0; i < KEYS; i += 4) {
    float4 four = load<float4>(record + own_key(i));
    x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
  }
}

// The dot product of a query or a key with a column of S.
DEVICE float dot(const float (&x)[KEYS], const float (&column)[KEYS]) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < KEYS; i += 2) even += x[i] * column[i], odd += x[i + 1] * column[i + 1];
  return warp_sum<LANES>(even + odd);
}

KERNEL(THREADS, 3) delta_recur(
    const half* qkv, const float* gates, float* read, float* matrix, const int* position, const float* pending,
    const int* rows, const int* offsets, const int* firsts, const int* counts, int64 matrix_stride,
    int64 position_stride, int64 pending_stride, int widest, int channels, int key_size, int size) {
  int head = blockIdx.y, heads = gridDim.y, count = counts[blockIdx.z], thread = threadIdx.x;
  if (count == 0) return;
  int64 row = rows[blockIdx.z], offset = offsets[blockIdx.z];
  int key_channels = (channels - heads * size) / 2, key_head = head / (heads * key_size / key_channels);
  int first_column = blockIdx.x * COLUMNS, own_column = thread / LANES * 2, column = first_column + own_column;
  matrix += row * matrix_stride + head * key_size * size + column;
  auto inside = [&](int c, int i) { return column + c < size && own_key(i) < key_size; };

  float state[2][KEYS];
#pragma unroll
  for (int c = 0; c < 2; c++)
#pragma unroll
    for (int i = 0; i < KEYS; i++) state[c][i] = inside(c, i) ? matrix[own_key(i) * size + c] : 0;
  int accepted = min(firsts[blockIdx.z] - position[row * position_stride + head], widest);
  for (int t = 0; t < accepted; t++) {
    const float* record = pending + row * pending_stride + (head * widest + t) * (key_size + size + 1);
#pragma unroll
    for (int c = 0; c < 2; c++)
#pragma unroll
      for (int i = 0; i < KEYS; i++)
        if (inside(c, i))
          state[c][i] = state[c][i] * record[key_size + size] + record[own_key(i)] * record[key_size + column + c];
  }

  half queries[TILE], keys[TILE], values[VALUES], zero{0};
  float gate;
  auto fetch = [&](int start) {
    const half* tokens = qkv + (offset + start) * channels;
#pragma unroll
    for (int t = 0; t < TILE; t++) {
      bool real = start + t < count && thread < key_size;
      const half* source = tokens + t * channels + key_head * key_size + thread;
      queries[t] = real ? source[0] : zero, keys[t] = real ? source[key_channels] : zero;
    }
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
      int t = (i * THREADS + thread) / COLUMNS, c = first_column + thread % COLUMNS;
      values[i] = start + t < count && c < size ? tokens[t * channels + 2 * key_channels + head * size + c] : zero;
    }
    int t = start + thread / 2;
    gate = thread < 2 * TILE && t < count ? gates[((offset + t) * heads + head) * 2 + thread % 2] : 0;
  };

  Tile& tile = shared();
  fetch(0);
  for (int start = 0; start < count; start += TILE) {
    __syncthreads();
#pragma unroll
    for (int t = 0; t < TILE; t++)
      tile.queries[t][thread] = to_float(queries[t]), tile.keys[t][thread] = to_float(keys[t]);
#pragma unroll
    for (int i = 0; i < VALUES; i++) tile.values[i * THREADS + thread] = to_float(values[i]);
    if (thread < 2 * TILE) tile.gates[thread] = thread % 2 ? expf(gate) : gate;
    __syncthreads();
    fetch(start + TILE);
#pragma unroll 2
    for (int t = 0; t < min(TILE, count - start); t++) {
      float query[KEYS], key[KEYS], seen[2], beta = tile.gates[2 * t], decay = tile.gates[2 * t + 1];
      load_own(tile.queries[t], query), load_own(tile.keys[t], key);
#pragma unroll
      for (int c = 0; c < 2; c++) {
        float delta = beta * (tile.values[t * COLUMNS + own_column + c] - decay * dot(key, state[c]));
#pragma unroll
        for (int i = 0; i < KEYS; i++) state[c][i] = state[c][i] * decay + key[i] * delta;
        seen[c] = dot(query, state[c]);
      }
      int c = thread % LANES;
      int64 at = ((offset + start + t) * heads + head) * size + column + c;
      if (c < 2 && column + c < size) read[at] = c ? seen[1] : seen[0];
    }
  }
#pragma unroll
  for (int c = 0; c < 2; c++)
#pragma unroll
    for (int i = 0; i < KEYS; i++)
      if (inside(c, i)) matrix[own_key(i) * size + c] = state[c][i];
}
