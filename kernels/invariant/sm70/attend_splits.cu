// Attention over pages, in the order of `splits.cuh`. Rows and tiles are those of `sm70/attend.cu`.
//
// Each sequence has `sharers` blocks along z, which take its splits in turn. They leave each split's sums and totals to
// `merge_splits`. With no `split_sums` there is one such block, of several teams, which merges them and writes `out`.
#include "invariant/sm70/splits.cuh"
#include "sm70/fetched_keys.cuh"

// The softmax takes this many keys at a time, whatever a tile holds.
constexpr int STEP = DIMS > 128 ? 8 : 16;
// Of a lane's 64 merged sums, those that its registers have no room for are in shared memory.
constexpr int IN_SHARED = TEAMS > 1 ? 56 : 1;
struct Shared {
  Tile tile;
  float merged[IN_SHARED][THREADS];
};
SHARED_MEMORY(Shared)

struct MergedSplits {
  Totals totals;
  float in_registers[64 - IN_SHARED];

  DEVICE float& sum(int i) { return i < IN_SHARED ? shared().merged[i][threadIdx.x] : in_registers[i - IN_SHARED]; }

  DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < 64; i++) sum(i) = 0;
  }

  DEVICE void add(const OnlineSoftmax& split) {
    Factors own = totals.merge(split.m_i, split.l_i);
    float2 merged = of_both_rows(own.merged), next = of_both_rows(own.next);
#pragma unroll
    for (int i = 0; i < 64; i++) {
      Factors factors = i & 2 ? Factors{merged.y, next.y} : Factors{merged.x, next.x};
      sum(i) = factors.mix(sum(i), split.acc[i / 8][i % 8]);
    }
  }
};

// Goes through the tiles from `begin` to `end` of every `stride`-th split, one split after another.
struct Walk {
  int begin, end, stride, split, start;

  DEVICE bool is_done() const { return split >= SPLITS; }

  DEVICE void enter(int first_split) {
    for (split = begin < end ? first_split : SPLITS; !is_done() && !has_keys(split, begin, end);) split += stride;
    start = max(first_span(split, begin) * SPAN, begin / KEYS * KEYS);
  }

  DEVICE void advance() {
    start += KEYS;
    if (start % SPAN == 0) start += (SPLITS - 1) * SPAN;
    if (start >= end) enter(split + stride);
  }
};

// A token sees `behind` positions before its own, and none before `first_key`.
KERNEL(THREADS, 8 / WARPS) attend_splits(
    const half* q, const Cached* cache, half* out, float* split_sums, float2* split_totals, const int* page_table,
    const int* rows, const int* offsets, const int* firsts, const int* counts, int64 page_stride, int page_size,
    int max_pages, int first_sequence, int sharers, int max_rows, int group, int size, int behind, int first_key,
    float scale, const float* cache_scales, const float* sinks) {
  bool merges = TEAMS > 1 && !split_sums;
  int sequence = first_sequence + blockIdx.z / sharers, head = blockIdx.x, kv_heads = gridDim.x;
  int offset = offsets[sequence], first = firsts[sequence], count = counts[sequence];
  page_table += int64(rows[sequence]) * max_pages;

  // The last tiles have the most keys, so they go first.
  int tile_row = (gridDim.y - 1 - blockIdx.y) * BLOCK_M, warp_row = tile_row + warp_id() / TEAM_WARPS * WARP_ROWS;
  int real_rows = count * group, q_rows = merges ? (offsets[sequence + 1] - offset) * group : real_rows;
  if (tile_row >= q_rows) return;
  int first_token = first + tile_row / group, last_token = first + (tile_row + BLOCK_M - 1) / group;
  int begin = max(first_token - behind, first_key);
  int end = tile_row < real_rows ? min(first + count, last_token + 1) : begin;
  Walk walk{begin, end, sharers};
  walk.enter(blockIdx.z % sharers);
  if (walk.is_done() && !merges) return;

  // Nothing outside the range is read: its first or last key stands in, and is masked.
  FetchedKeys fetched;
  auto fetch = [&] {
    int64 head_stride = int64(page_size) * size;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      unsigned at = max(min(walk.start + held_key(i), end - 1), begin);
      const Cached* key = cache + page_table[at / page_size] * page_stride + head * head_stride + at % page_size * size;
      fetched.fetch(i, key, key + kv_heads * head_stride, size);
    }
  };
  if (!walk.is_done()) fetch();

  if (FP8) scale *= SHORTFALL * cache_scales[head];
  OnlineSoftmax softmax;
  MergedSplits merged;
  if (merges) merged.clear();
  auto row_offset = [&](int i) { return ((int64(offset + i / group) * kv_heads + head) * group + i % group) * size; };
  int q_row = warp_row + own_row(), position = first + q_row / group, query_size = q_row < real_rows ? size : 0;
#pragma unroll
  for (int j = 0; j < 8; j++)
    softmax.query[j] = load_piece(q + row_offset(q_row), first_dim() / 8 + own_piece(j), query_size);

  auto leave = [&](int split) {
    int at = ((blockIdx.z / sharers * kv_heads + head) * SPLITS + split) * max_rows + warp_row;
    if (q_row < real_rows && first_dim() + own_piece(0) == 0) split_totals[at + own_row()] = {softmax.m_i, softmax.l_i};
    softmax.each_pair([&](int row, int dim, float2 sums) {
      if (warp_row + row < real_rows && first_dim() + dim < size)
        store(split_sums + (at + row) * size + first_dim() + dim, sums);
    });
  };

  while (!walk.is_done()) {
    int start = walk.start, split = walk.split;
    bool masked = start < max(last_token - behind, first_key) || start + KEYS > first_token + 1;
    fetched.put(shared().tile, masked);
    __syncthreads();
    walk.advance();
    if (!walk.is_done()) fetch();
    if (TEAM_WARPS > 1 || warp_row < real_rows) {
#pragma unroll 1
      for (int key = 0; key < KEYS; key += STEP) {
        int earliest = max(position - behind, first_key) - start - key, latest = position - start - key;
        softmax.attend_keys<STEP>(shared().tile, scale, masked, earliest, latest, key);
      }
      if (walk.split != split) {
        if (merges) merged.add(softmax);
        else leave(split);
        softmax.restart();
      }
    }
    __syncthreads();
  }
  if (!merges) return;

#pragma unroll
  for (int i = 0; i < 64; i++) softmax.acc[i / 8][i % 8] = merged.sum(i);
  float value_scale = FP8 ? SHORTFALL * cache_scales[kv_heads + head] : 1;
  softmax.rescale(merged.totals.last_factor(sinks, head * group + q_row % group, value_scale));
  softmax.each_pair([&](int row, int dim, float2 x) {
    if (row += warp_row, dim += first_dim(); row < q_rows && dim < size)
      store(out + row_offset(row) + dim, row < real_rows ? to_halves(x.x, x.y) : 0);
  });
}
