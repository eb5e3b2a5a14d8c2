// The indexer's scores, as the leaves of the trees of `kernels/triton/top_entries.py` and the level above them.
//
// A *task* is one token's scores for one tile of entries. Tasks are ordered by token, and a fixed number of blocks take
// equal shares of them, so the time follows the entries that are seen. The token's queries stay in shared memory, and a
// lane takes one key straight from the cache. With TENSOR_CORES each warp has its own keys. Without, they all have the
// same keys and 8 heads each, which spreads one token over more of the GPU.
#include "sm70/own_row.cuh"
#include "sm70/unpack.cuh"

constexpr int THREADS = TENSOR_CORES ? 128 : 256, TILE = TENSOR_CORES ? 128 : 32;
// So much of the queries fits at once. More heads or longer ones are fetched again for every tile.
constexpr int HEADS = 64, DIMS = 128;
constexpr int LANE_HEADS = HEADS * TILE / THREADS, FAN = 8, UNSEEN = 1 << 31;

struct Shared { uint4 queries[HEADS][DIMS / 8 + 1]; float gates[HEADS], sums[THREADS]; };
SHARED_MEMORY(Shared)

using Dots = float[LANE_HEADS / 8][8];

// The first DIMS values of up to HEADS heads, and their gates. Missing heads are zeros.
DEVICE void stage(const half* queries, const float* gates, int heads, int size) {
  __syncthreads();
#pragma unroll
  for (int i = 0; i < HEADS * DIMS / 8; i += THREADS) {
    int head = (i + threadIdx.x) / (DIMS / 8), piece = threadIdx.x % (DIMS / 8);
    uint4 x = head < heads ? load<uint4>(queries + head * size + 8 * piece) : uint4{};
    shared().queries[head][piece] = PACKED ? in_fp4_order(x) : x;
  }
  if (threadIdx.x < HEADS) shared().gates[threadIdx.x] = threadIdx.x < heads ? gates[threadIdx.x] : 0;
  __syncthreads();
}

DEVICE float add_products(float sum, half2 a, half2 b) {
  float2 x = to_floats(a), y = to_floats(b);
  return fmaf(x.y, y.y, fmaf(x.x, y.x, sum));
}

// Eight values of this lane's key, times those of each of its heads.
DEVICE void absorb(Dots& dots, uint4 key, int piece) {
#pragma unroll
  for (int n = 0; n < 8; n++) {
    uint4 query = shared().queries[TENSOR_CORES ? 8 * n + mma_index() : 8 * warp_id() + n][piece];
    if constexpr (TENSOR_CORES) {
      mma8(dots[n], key, query);
    } else {
      float sum = add_products(add_products(dots[0][n], key.x, query.x), key.y, query.y);
      dots[0][n] = add_products(add_products(sum, key.z, query.z), key.w, query.w);
    }
  }
}

// A packed key times its scales can leave float16's range. So its values are taken as if the `largest` of its scales
// were 2, and the score makes that up. That is exact for the groups within 2 ** 24 of the largest.
DEVICE void absorb_group(Dots& dots, const byte* key, int group, int size, int largest) {
  int piece = 4 * group % (DIMS / 8);
  if (PACKED) {
    uint4 codes = load<uint4>(key + 16 * group);
    half2 factor = max(30 + key[size / 2 + group] - largest, 0) * 0x04000400;
    unsigned words[] = {codes.x, codes.y, codes.z, codes.w};
#pragma unroll
    for (int i = 0; i < 4; i++) {
      uint4 x = unpack_fp4(words[i]);
      x = {multiply(x.x, factor), multiply(x.y, factor), multiply(x.z, factor), multiply(x.w, factor)};
      absorb(dots, x, piece + i);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; i++) absorb(dots, load<uint4>(key + 64 * group + 16 * i), piece + i);
  }
}

// The sum of `gate * relu(dot)` over this lane's heads. NaN stays.
DEVICE float weigh(Dots& dots) {
  float sum = 0;
#pragma unroll
  for (int n = 0; n < LANE_HEADS / 8; n++) {
    if (TENSOR_CORES) gather_own_row(dots[n]);
    const float* gates = shared().gates + 8 * (TENSOR_CORES ? n : warp_id());
#pragma unroll
    for (int i = 0; i < 8; i++) sum = fmaf(dots[n][i] + fabsf(dots[n][i]), gates[i], sum);
  }
  return sum / 2;
}

// Over the threads that share a key.
DEVICE float sum_over_heads(float sum) {
  if (TILE == THREADS) return sum;
  shared().sums[threadIdx.x] = sum, sum = 0;
  __syncthreads();
  for (int i = threadIdx.x % TILE; i < THREADS; i += TILE) sum += shared().sums[i];
  __syncthreads();
  return sum;
}

// A leaf is an integer in the order of the scores. NaN counts as -inf, and both zeros are one.
DEVICE void store_score(int* tree, int leaf, float score, bool seen) {
  int bits = __float_as_int(score == 0 ? 0 : score > -INF ? score : -INF);
  int node = tree[leaf] = seen ? bits ^ (bits >> 31 & 0x7FFFFFFF) : UNSEEN;
  for (int mask = 1; mask < FAN; mask *= 2) node = max(node, shuffle_xor(node, mask));
  if (leaf % FAN == 0) tree[leaf / FAN] = node;
}

// `page_stride` and `key_stride` are in bytes. Tokens that see at most `count` entries need no scores.
KERNEL(THREADS, TENSOR_CORES ? 3 : 2) score_entries(
    const half* queries, const float* gates, const byte* cache, int* trees, const int* page_table, const int* rows,
    const int* positions, int64 page_stride, int key_stride, int page_size, int max_pages, int first, int tokens,
    int bound, int base, int length, int count, int ratio, int heads, int size) {
  auto seen_by = [&](int slot) { return min((positions[first + slot] + 1) / ratio, bound); };
  auto tasks_of = [&](int slot) { return slot < tokens && seen_by(slot) > count ? cdiv(seen_by(slot), TILE) : 0; };
  int total = 0, slot = 0;
  for (int i = lane_id(); i < tokens; i += 32) total += tasks_of(i);
  total = warp_sum(total);
  // This block's share, counted from the first task of the token in `slot`.
  int from = int64(total) * blockIdx.x / gridDim.x, to = int64(total) * (blockIdx.x + 1) / gridDim.x;
  if (from == to) return;
  for (int tasks; (tasks = warp_sum(tasks_of(slot + lane_id()))) <= from; slot += 32) from -= tasks, to -= tasks;

  for (; to > 0; slot++) {
    int tasks = tasks_of(slot), seen = seen_by(slot);
    const int* pages = page_table + int64(rows[first + slot]) * max_pages;
    for (int tile = from; tile < min(to, tasks); tile++) {
      int entry = tile * TILE + threadIdx.x % TILE, at = min(entry, seen - 1), largest = 0;
      const byte* key = cache + pages[at / page_size] * page_stride + at % page_size * key_stride;
      for (int group = 0; PACKED && group < size / 32; group++) largest = max(largest, int(key[size / 2 + group]));
      float score = 0;
      for (int head = 0; head < heads; head += HEADS) {
        Dots dots = {};
        int q_row = slot * heads + head;
        for (int dim = 0; dim < size; dim += DIMS) {
          if (tile == from || heads > HEADS || size > DIMS)
            stage(queries + q_row * size + dim, gates + q_row, heads - head, size);
#pragma unroll(TENSOR_CORES ? 1 : 4)
          for (int group = 0; group < DIMS / 32; group++) absorb_group(dots, key, dim / 32 + group, size, largest);
        }
        score += weigh(dots);
      }
      score = sum_over_heads(score);
      if (PACKED) score = largest == 255 ? -INF : score / 2 * scale_value(largest);
      if (threadIdx.x < TILE) store_score(trees + int64(slot) * length, base + entry, score, entry < seen);
    }
    from = max(from - tasks, 0), to -= tasks;
  }
}
