// Attention over a window and compressed entries, where one key serves every head and is its own value.
//
// A token's keys form one list: its window, then its entries. The grid is (tokens, heads / 16, splits), and a block
// takes 16 heads through one split of the list, which is every n-th tile of 16 keys. A tile is unpacked into shared
// memory once for all heads and both matmuls, while the one after it is on its way into registers.
//
// In the matmuls a warp has 64 channels, and if keys are short the last warps have none. Between the matmuls a thread
// has one head and one key. Scores are in base 2.
#include "cuda/relay.cuh"
#include "sm70/keys.cuh"

constexpr int HEADS = 16, TILE = 16, THREADS = HEADS * TILE, WARPS = THREADS / 32;
// The running maximum starts finite, so that a split with no key gives zeros and not NaN.
constexpr float LOWEST = -1e30f;

using Tile = half[TILE][LARGEST_KEY + 8];
struct Shared {
  Tile tiles[2];
  float scores[WARPS][HEADS][TILE];
  half weights[HEADS][TILE];
  float alphas[HEADS], factors[HEADS];
  // The keys of the split's next tiles, one looked up by each thread. Null is no key.
  const byte* keys[THREADS / TILE][TILE];
};
SHARED_MEMORY(Shared)

// The window is the `span` positions from `oldest` on. Those before `first` are in the ring, and the others are fresh.
struct List { int row, position, first, oldest, span, length; };

// A warp's sums, by half of the heads and by half of each run of eight channels.
using Acc = float[2][2][8];

// The two halves of the heads keep their scores in different banks.
DEVICE float& partial_score(int warp, int head, int key) { return shared().scores[warp][head][key ^ head / 8 * 4]; }

// The four quads of a score are the halves of the heads by the halves of the keys.
DEVICE int first_head() { return 8 * (mma_quad() % 2); }

DEVICE void score(const uint4 (&query)[8], const Tile& tile) {
  int first_key = 8 * (mma_quad() / 2);
  float c[8] = {};
#pragma unroll
  for (int i = 0; i < 8; i++) mma8(c, query[i], load<uint4>(&tile[first_key + mma_index()][64 * warp_id() + 8 * i]));
#pragma unroll
  for (int i = 0; i < 8; i += 2)
    store(&partial_score(warp_id(), first_head() + mma_row(i), first_key + mma_column(i)), float2{c[i], c[i + 1]});
}

// Each quad of `acc` has two runs of eight channels. This order keeps neighbouring lanes in different banks.
DEVICE int run_start(int run) { return 64 * warp_id() + 32 * (mma_quad() % 2) + 16 * (mma_quad() / 2) + 8 * run; }

DEVICE void add_values(Acc& acc, const Tile& tile) {
  int index = mma_index();
#pragma unroll
  for (int h = 0; h < 2; h++)
#pragma unroll
    for (int i = 0; i < 16; i++) acc[h][i / 8][i % 8] *= shared().alphas[8 * h + mma_row(i % 8)];
#pragma unroll
  for (int key = 0; key < TILE; key += 4) {
    uint4 values = load<uint4>(&tile[key + index % 4][run_start(index / 4)]);
#pragma unroll
    for (int h = 0; h < 2; h++) {
      uint2 weights = load<uint2>(&shared().weights[8 * h + index][key]);
      mma_rows(acc[h][0], weights, {values.x, values.y});
      mma_rows(acc[h][1], weights, {values.z, values.w});
    }
  }
}

// Normalise `acc`, rotate the last channels back, and leave a row of `tile` for each head.
DEVICE void stage_output(const Acc& acc, Tile& tile, const float* angles, int size) {
#pragma unroll
  for (int j = 0; j < 32; j += 2) {
    int h = j / 16, m = j / 8 % 2, i = j % 8;
    int head = 8 * h + mma_row(i), channel = run_start(i / 4) + 4 * m + mma_column(i) % 4;
    float a = acc[h][m][i] * shared().factors[head], b = acc[h][m][i + 1] * shared().factors[head];
    if (64 * warp_id() == size - ROTARY) {
      float cos = angles[channel % ROTARY / 2], sin = angles[(ROTARY + channel % ROTARY) / 2];
      float turned = a * cos + b * sin;
      b = b * cos - a * sin, a = turned;
    }
    store(&tile[head][channel], to_halves(a, b));
  }
}

// Merge the splits of one head of one token. `lse` and `outputs` are its first split's, and a split with no keys has no
// output. A thread takes eight channels of every WAYS-th split.
DEVICE void merge_head(const half* outputs, const float* lse, half* out, int num_splits, int heads, int size) {
  constexpr int EIGHTS = LARGEST_KEY / 8, WAYS = THREADS / EIGHTS, EACH = 64 / WAYS;
  int channel = threadIdx.x % EIGHTS * 8, way = threadIdx.x / EIGHTS;
  uint4 parts[EACH];
#pragma unroll
  for (int i = 0, split = way; i < EACH; i++, split += WAYS)
    parts[i] = split < num_splits && channel < size ? load<uint4>(outputs + split * heads * size + channel) : uint4{};
  float weights[2], sums[8] = {};
#pragma unroll
  for (int i = 0, split = lane_id(); i < 2; i++, split += 32)
    weights[i] = split < num_splits ? lse[split * heads] : -INF;
  float most = warp_max(fmaxf(weights[0], weights[1]));
  for (float& weight : weights) weight = fast_exp2(weight - most);
  float factor = 1 / warp_sum(weights[0] + weights[1]);
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    float weight = shuffle(weights[i * WAYS / 32], i * WAYS % 32 + way);
    half2 pairs[] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w};
#pragma unroll
    for (int j = 0; j < 4 && weight != 0; j++)
      sums[2 * j] += weight * to_floats(pairs[j]).x, sums[2 * j + 1] += weight * to_floats(pairs[j]).y;
  }
  auto& by_way = reinterpret_cast<float(&)[WAYS][LARGEST_KEY]>(shared().scores);
  for (int j = 0; j < 8; j++) by_way[way][channel + j] = sums[j];
  __syncthreads();
  float2 total = {};
  for (auto& row : by_way) total.x += row[2 * threadIdx.x], total.y += row[2 * threadIdx.x + 1];
  if (2 * threadIdx.x < size) store(out + 2 * threadIdx.x, to_halves(total.x * factor, total.y * factor));
}

// Stores a split's output and, if there are several splits, its log-sum-exp. The first split has the sink. `count`
// is the most entries that a token has. Strides of rings and pages are in bytes. If `HAS_FIRST_VALID`, a window starts
// no earlier than its request's position in `first_valid`. With a `counter`, HEADS more blocks along z merge the splits
// into `out`.
KERNEL(THREADS, 2) attend_sparse(
    const half* q, const byte* fresh, const byte* ring, const byte* cache, const int* page_table, const int* chosen,
    const float* sinks, const float* cos_sin_cache, const int* rows, const int* positions, const int* befores,
    const int* afters, half* split_out, float* split_lse, int64 ring_stride, int64 page_stride, int64 table_stride,
    int ring_size, int page_size, int ratio, int count, int window, int in_block, int heads, int size, float scale,
    const int* first_valid, int* counter, half* out) {
  Shared& s = shared();
  int64 token = blockIdx.x;
  // A thread's `tile_row` is its head in the softmax, and the key that it helps to unpack.
  int split = blockIdx.z, num_splits = gridDim.z - (counter ? HEADS : 0);
  int tile_row = threadIdx.x / 16, lane = threadIdx.x % 16;
  if (split >= num_splits) {
    int merged = HEADS * blockIdx.y + split - num_splits, first = token * num_splits * heads + merged;
    half* target = out + (token * heads + merged) * size;
    await_hand_overs(counter, gridDim.x * gridDim.y * num_splits);
    if (merged < heads) merge_head(split_out + first * size, split_lse + first, target, num_splits, heads, size);
    return leave(counter);
  }
  int head = HEADS * blockIdx.y + tile_row, query_head = HEADS * blockIdx.y + first_head() + mma_index();
  int result = (token * num_splits + split) * heads + head;
  bool has_channels = 64 * warp_id() < size;

  uint4 query[8];
#pragma unroll
  for (int i = 0; i < 8; i++) {
    const half* source = q + (token * heads + query_head) * size + 64 * warp_id() + 8 * i;
    query[i] = has_channels && query_head < heads ? load<uint4>(source) : uint4{};
  }

  // The list is read again where it is needed, since no register is free to keep it through the matmuls.
  auto read_list = [&] {
    int row = rows[token], position = positions[token], first = position - befores[token], after = afters[token];
    int oldest = max(in_block ? first - window : position + 1 - window, HAS_FIRST_VALID ? first_valid[row] : 0);
    int span = position + 1 + (in_block ? after : 0) - oldest;
    return List{row, position, first, oldest, span, row == SPARE_ROW ? 0 : span + min((position + 1) / ratio, count)};
  };
  int tiles = cdiv(cdiv(read_list().length, TILE) - split, num_splits), width = key_bytes(size, PACKED);
  if (split > 0 && tiles == 0) {
    if (lane == 0 && head < heads) split_lse[result] = -INF;
    if (counter) hand_over(counter);
    return;
  }
  auto look_up = [&](int index) -> const byte* {
    auto [row, position, first, oldest, span, length] = read_list();
    if (index >= length) return nullptr;
    if (int at = oldest + index; index < span)
      return at < first ? ring + row * ring_stride + at % ring_size * width : fresh + (token + at - position) * width;
    int entry = chosen ? chosen[token * count + index - span] : index - span;
    if (entry < 0) return nullptr;
    return cache + page_table[row * table_stride + entry / page_size] * page_stride + entry % page_size * width;
  };

  Acc acc = {};
  float m_i = LOWEST, l_i = 0;
  for (int done = 0; done < tiles; done += THREADS / TILE) {
    int listed = min(tiles - done, THREADS / TILE);
    s.keys[tile_row][lane] = look_up(((done + tile_row) * num_splits + split) * TILE + lane);
    __syncthreads();
    KeyShare<PACKED> share;
    auto advance = [&](int t) {
      if (t < listed) share.unpack(s.tiles[t % 2][tile_row], size, lane);
      if (t + 1 < listed) share.fetch(s.keys[t + 1][tile_row], size, lane);
    };
    share.fetch(s.keys[0][tile_row], size, lane);
    advance(0);
    __syncthreads();
    for (int t = 0; t < listed; t++) {
      if (has_channels) score(query, s.tiles[t % 2]);
      __syncthreads();
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++) sum += 64 * warp < size ? partial_score(warp, tile_row, lane) : 0;
      float own = s.keys[t][lane] ? sum * scale : -INF, m_new = fmaxf(m_i, warp_max<TILE>(own));
      float weight = fast_exp2(own - m_new), alpha = fast_exp2(m_i - m_new);
      m_i = m_new, l_i = l_i * alpha + weight;
      s.weights[tile_row][lane] = to_half(weight);
      if (lane == 0) s.alphas[tile_row] = alpha;
      advance(t + 1);
      __syncthreads();
      if (has_channels) add_values(acc, s.tiles[t % 2]);
    }
  }

  // The sink joins last, so that a large one cannot push the weights below what a half holds.
  float sink = split == 0 && head < heads ? sinks[head] * LOG2E : -INF;
  float m_new = fmaxf(m_i, sink), alpha = fast_exp2(m_i - m_new);
  l_i = warp_sum<TILE>(l_i) * alpha + fast_exp2(sink - m_new);
  if (lane == 0) s.factors[tile_row] = l_i == 0 ? 0 : alpha / l_i;
  if (lane == 0 && head < heads && split_lse) split_lse[result] = l_i == 0 ? LOWEST : m_new + log2f(l_i);
  __syncthreads();
  if (has_channels) stage_output(acc, s.tiles[0], cos_sin_cache + int64(positions[token]) * ROTARY, size);
  __syncthreads();
  for (int channel = 8 * lane; channel < size && head < heads; channel += 128)
    store(split_out + int64(result) * size + channel, load<uint4>(&s.tiles[0][tile_row][channel]));
  if (counter) hand_over(counter);
}
