// Attention over a window and compressed entries, where one key serves every head and is its own value.
//
// A token's keys form one list: its window, then its entries. The grid is (tokens, heads / 16, parts), and a block
// takes 16 heads through one part of the list, which is every n-th tile of 16 keys. A tile is unpacked into shared
// memory once for all heads and both products, while the one after it is on its way into registers.
//
// In the products a warp has 64 channels, and if keys are short the last warps have none. Between the products a thread
// has one head and one key. Scores are in base 2.
#include "sm70/keys.cuh"

constexpr int HEADS = 16, TILE = 16, THREADS = HEADS * TILE, WARPS = THREADS / 32;
// The running maximum starts finite, so that a part with no key gives zeros and not NaN.
constexpr float LOWEST = -1e30f;

using Tile = half[TILE][LARGEST_KEY + 8];
struct Shared {
  Tile tiles[2];
  float scores[WARPS][HEADS][TILE];
  half weights[HEADS][TILE];
  float decays[HEADS], factors[HEADS];
  // The keys of the part's next tiles, one looked up by each thread. Null is no key.
  const byte* keys[THREADS / TILE][TILE];
};
SHARED_MEMORY(Shared)

// The window is the `span` positions from `oldest` on. Those before `first` are in the ring, and the others are fresh.
struct List { int row, position, first, oldest, span, length; };

// A warp's sums, by half of the heads and by half of each run of eight channels.
using Sums = float[2][2][8];

// The two halves of the heads keep their scores in different banks.
DEVICE float& partial_score(int warp, int head, int key) { return shared().scores[warp][head][key ^ head / 8 * 4]; }

// The four products of a score are the halves of the heads by the halves of the keys.
DEVICE int first_head() { return 8 * (mma_product() % 2); }

DEVICE void score(const uint4 (&query)[8], const Tile& tile) {
  int first_key = 8 * (mma_product() / 2);
  float c[8] = {};
#pragma unroll
  for (int i = 0; i < 8; i++) mma8(c, query[i], load<uint4>(&tile[first_key + mma_place()][64 * warp_id() + 8 * i]));
#pragma unroll
  for (int i = 0; i < 8; i += 2)
    store(&partial_score(warp_id(), first_head() + mma_row(i), first_key + mma_column(i)), float2{c[i], c[i + 1]});
}

// Each product of the sums has two runs of eight channels. This order keeps neighbouring lanes in different banks.
DEVICE int run_start(int run) { return 64 * warp_id() + 32 * (mma_product() % 2) + 16 * (mma_product() / 2) + 8 * run; }

DEVICE void mix(Sums& sums, const Tile& tile) {
  int place = mma_place();
#pragma unroll
  for (int h = 0; h < 2; h++)
#pragma unroll
    for (int i = 0; i < 16; i++) sums[h][i / 8][i % 8] *= shared().decays[8 * h + mma_row(i % 8)];
#pragma unroll
  for (int key = 0; key < TILE; key += 4) {
    uint4 values = load<uint4>(&tile[key + place % 4][run_start(place / 4)]);
#pragma unroll
    for (int h = 0; h < 2; h++) {
      uint2 weights = load<uint2>(&shared().weights[8 * h + place][key]);
      mma_rows(sums[h][0], weights, {values.x, values.y});
      mma_rows(sums[h][1], weights, {values.z, values.w});
    }
  }
}

// Turn the sums into means, rotate the last channels back, and leave a line of `tile` for each head.
DEVICE void stage_means(const Sums& sums, Tile& tile, const float* angles, int size) {
#pragma unroll
  for (int j = 0; j < 32; j += 2) {
    int h = j / 16, m = j / 8 % 2, i = j % 8;
    int head = 8 * h + mma_row(i), channel = run_start(i / 4) + 4 * m + mma_column(i) % 4;
    float a = sums[h][m][i] * shared().factors[head], b = sums[h][m][i + 1] * shared().factors[head];
    if (64 * warp_id() == size - ROTARY) {
      float cos = angles[channel % ROTARY / 2], sin = angles[(ROTARY + channel % ROTARY) / 2];
      float turned = a * cos + b * sin;
      b = b * cos - a * sin, a = turned;
    }
    store(&tile[head][channel], to_halves(a, b));
  }
}

// Leaves a part's `means` and, if there are several parts, their log `masses`. The first part has the sink. `count`
// is the most entries that a token has. Strides of rings and pages are in bytes. If `FLOORED`, a window starts no
// earlier than its row's entry in `floors`.
KERNEL(THREADS, 2) attend_sparse(
    const half* q, const byte* fresh, const byte* ring, const byte* cache, const int* page_table, const int* chosen,
    const float* sinks, const float* rotation, const int* rows, const int* positions, const int* befores,
    const int* afters, half* means, float* masses, int64 ring_stride, int64 page_stride, int64 table_stride,
    int ring_size, int page_size, int ratio, int count, int window, int in_block, int heads, int size, float scale,
    const int* floors) {
  Shared& s = shared();
  int64 token = blockIdx.x;
  // A thread's `line` is its head in the softmax, and the key that it helps to unpack.
  int part = blockIdx.z, parts = gridDim.z, line = threadIdx.x / 16, lane = threadIdx.x % 16;
  int head = HEADS * blockIdx.y + line, query_head = HEADS * blockIdx.y + first_head() + mma_place();
  int result = (token * parts + part) * heads + head;
  bool has_channels = 64 * warp_id() < size;

  uint4 query[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const half* source = q + (token * heads + query_head) * size + 64 * warp_id() + 8 * i;
    query[i] = has_channels && query_head < heads ? load<uint4>(source) : uint4{};
  }

  // The list is read again where it is needed, since no register is free to keep it through the products.
  auto read_list = [&] {
    int row = rows[token], position = positions[token], first = position - befores[token], after = afters[token];
    int oldest = max(in_block ? first - window : position + 1 - window, FLOORED ? floors[row] : 0);
    int span = position + 1 + (in_block ? after : 0) - oldest;
    return List{row, position, first, oldest, span, row == SPARE_ROW ? 0 : span + min((position + 1) / ratio, count)};
  };
  int tiles = cdiv(cdiv(read_list().length, TILE) - part, parts), width = key_bytes(size, PACKED);
  if (part > 0 && tiles == 0) {
    if (lane == 0 && head < heads) masses[result] = -INF;
    return;
  }
  auto look_up = [&](int place) -> const byte* {
    auto [row, position, first, oldest, span, length] = read_list();
    if (place >= length) return nullptr;
    if (int at = oldest + place; place < span)
      return at < first ? ring + row * ring_stride + at % ring_size * width : fresh + (token + at - position) * width;
    int entry = chosen ? chosen[token * count + place - span] : place - span;
    if (entry < 0) return nullptr;
    return cache + page_table[row * table_stride + entry / page_size] * page_stride + entry % page_size * width;
  };

  Sums sums = {};
  float top = LOWEST, total = 0;
  for (int done = 0; done < tiles; done += THREADS / TILE) {
    int listed = min(tiles - done, THREADS / TILE);
    s.keys[line][lane] = look_up(((done + line) * parts + part) * TILE + lane);
    __syncthreads();
    KeyShare<PACKED> share;
    auto advance = [&](int t) {
      if (t < listed) share.unpack(s.tiles[t % 2][line], size, lane);
      if (t + 1 < listed) share.fetch(s.keys[t + 1][line], size, lane);
    };
    share.fetch(s.keys[0][line], size, lane);
    advance(0);
    __syncthreads();
    for (int t = 0; t < listed; t++) {
      if (has_channels) score(query, s.tiles[t % 2]);
      __syncthreads();
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++) sum += 64 * warp < size ? partial_score(warp, line, lane) : 0;
      float own = s.keys[t][lane] ? sum * scale : -INF, new_top = fmaxf(top, warp_max<TILE>(own));
      float weight = fast_exp2(own - new_top), decay = fast_exp2(top - new_top);
      top = new_top, total = total * decay + weight;
      s.weights[line][lane] = to_half(weight);
      if (lane == 0) s.decays[line] = decay;
      advance(t + 1);
      __syncthreads();
      if (has_channels) mix(sums, s.tiles[t % 2]);
    }
  }

  // The sink joins last, so that a large one cannot push the weights below what a half holds.
  float sink = part == 0 && head < heads ? sinks[head] * LOG2E : -INF;
  float new_top = fmaxf(top, sink), decay = fast_exp2(top - new_top);
  total = warp_sum<TILE>(total) * decay + fast_exp2(sink - new_top);
  if (lane == 0) s.factors[line] = total == 0 ? 0 : decay / total;
  if (lane == 0 && head < heads && masses) masses[result] = total == 0 ? LOWEST : new_top + log2f(total);
  __syncthreads();
  if (has_channels) stage_means(sums, s.tiles[0], rotation + int64(positions[token]) * ROTARY, size);
  __syncthreads();
  for (int channel = 8 * lane; channel < size && head < heads; channel += 128)
    store(means + int64(result) * size + channel, load<uint4>(&s.tiles[0][line][channel]));
}
