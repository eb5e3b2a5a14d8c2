// Attention over pages or a ring, for rounds, prefill chunks and a drafter's blocks.
//
// The rows that share a KV head are packed token by token, and block (x, y, z) takes tile y of them for KV head x.
// With no `target_splits` it goes through all the keys of sequence z and writes `out`. Otherwise it takes split z of
// the batch's keys, and leaves `split_out`, `split_lse` and `bounds` to Triton's `_combine`. The next keys travel to
// registers while the warps work on those in shared memory. With FP8 they travel as codes, and are unpacked as they
// are stored there.
#include "sm70/fetched_keys.cuh"

union Shared { Tile tile; Outputs split_out[WARPS]; };
SHARED_MEMORY(Shared)

struct Split { int sequence, index, count; };

// Cut each sequence's key tiles into splits, none longer than 1 / `target_splits` of all of them, and find this
// block's. There are fewer splits than `target_splits + sequences`. A block that is left over gets a count of zero.
template <class KeyTiles> DEVICE Split find_split(KeyTiles key_tiles, int sequences, int target_splits) {
  int lane = lane_id(), all = 0, split = blockIdx.z;
  for (int i = lane; i < sequences; i += 32) all += key_tiles(i);
  int longest = max(cdiv(warp_sum(all), target_splits), 1);
  for (int base = 0; base < sequences; base += 32) {
    int count = base + lane < sequences ? max(cdiv(key_tiles(base + lane), longest), 1) : 0, past = count;
    for (int gap = 1; gap < 32; gap *= 2) past += shuffle(past, lane - gap) * (lane >= gap);
    int found = __popc(ballot(past <= split));
    if (found < 32) return {base + found, split - shuffle(past - count, found), shuffle(count, found)};
    split -= shuffle(past, 31);
  }
  return {};
}

// With no `page_table`, a row's keys are in a ring: the page of its own number. With `own`, the keys of the tokens
// themselves are there, in a page for each sequence. A token sees `behind` positions before its own and `ahead` after.
// If `HAS_FIRST_VALID`, it sees none before its request's position in `first_valid`, and otherwise none before
// `first_key`. Splits get no `sinks`, since `_combine` adds those.
KERNEL(THREADS, 8 / WARPS) attend(
    const half* q, const Cached* cache, const Cached* own, half* out, float* split_out, float* split_lse, int* bounds,
    const int* page_table, const int* rows, const int* offsets, const int* firsts, const int* counts, int64 page_stride,
    int page_size, int max_pages, int first_sequence, int sequences, int target_splits, int max_rows, int group,
    int size, int behind, int ahead, float scale, const int* first_valid, int first_key, const float* cache_scales,
    const float* sinks) {
  rows += first_sequence, offsets += first_sequence, firsts += first_sequence, counts += first_sequence;
  auto first_valid_of = [&](int i) { return HAS_FIRST_VALID ? first_valid[rows[i]] : first_key; };
  auto key_tiles = [&](int i) {
    return counts[i] ? cdiv(min(firsts[i] - first_valid_of(i), behind) + counts[i], KEYS) : 0;
  };
  Split split = target_splits ? find_split(key_tiles, sequences, target_splits) : Split{int(blockIdx.z), 0, 1};
  if (!split.count) return;
  int sequence = split.sequence, head = blockIdx.x, kv_heads = gridDim.x;
  if (target_splits && head + blockIdx.y + split.index + threadIdx.x == 0)
    bounds[2 * sequence] = blockIdx.z, bounds[2 * sequence + 1] = blockIdx.z + split.count;

  // The last tiles have the most keys, so they go first. A split leaves padding tokens to `_combine`.
  int row = rows[sequence], offset = offsets[sequence], first = firsts[sequence], count = counts[sequence];
  int tile_row = (gridDim.y - 1 - blockIdx.y) * BLOCK_M, warp_row = tile_row + warp_id() / TEAM_WARPS * WARP_ROWS;
  int real_rows = count * group, q_rows = target_splits ? real_rows : (offsets[sequence + 1] - offset) * group;
  if (tile_row >= q_rows) return;
  int first_token = first + tile_row / group, last_token = first + (tile_row + BLOCK_M - 1) / group;
  int oldest = max(first - behind, first_valid_of(sequence));
  auto cut = [&](int index) { return oldest + key_tiles(sequence) * index / split.count * KEYS; };
  int begin = cut(split.index), end = min(cut(split.index + 1), min(first + count, last_token + ahead + 1));
  begin = max(begin, oldest + (first_token - behind - oldest) / KEYS * KEYS);  // No row here sees the tiles before.
  if (tile_row >= real_rows) end = begin;

  // Nothing past the end is read: the last key stands in, and is masked.
  FetchedKeys fetched;
  auto fetch = [&](int start) {
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      unsigned at = min(start + held_key(i), end - 1);
      bool is_own = !FP8 && own && at >= first;
      int page = page_table && !is_own ? page_table[int64(row) * max_pages + at / page_size] : row;
      int64 head_stride = int64(is_own ? count : page_size) * size;
      const Cached* key = is_own ? own + sequence * 2 * kv_heads * head_stride : cache + page * page_stride;
      key += head * head_stride + int64(is_own ? at - first : at % page_size) * size;
      fetched.fetch(i, key, key + kv_heads * head_stride, size);
    }
  };
  if (begin < end) fetch(begin);

  if (FP8) scale *= SHORTFALL * cache_scales[head];
  OnlineSoftmax softmax;
  auto row_offset = [&](int i) { return ((int64(offset + i / group) * kv_heads + head) * group + i % group) * size; };
  int q_row = warp_row + own_row(), position = first + q_row / group, query_size = q_row < real_rows ? size : 0;
#pragma unroll
  for (int j = 0; j < 8; j++)
    softmax.query[j] = load_piece(q + row_offset(q_row), first_dim() / 8 + own_piece(j), query_size);

  for (int start = begin; start < end; start += KEYS) {
    bool masked = start < last_token - behind || start + KEYS > first_token + 1;
    fetched.put(shared().tile, masked);
    __syncthreads();
    if (start + KEYS < end) fetch(start + KEYS);
    if (TEAM_WARPS > 1 || warp_row < real_rows)
      softmax.attend_keys(shared().tile, scale, masked, position - behind - start,
          min(position + ahead, end - 1) - start);
    __syncthreads();
  }

  if (sinks) softmax.add_sink(LOG2E * sinks[head * group + q_row % group]);
  Outputs& results = shared().split_out[warp_id()];
  float lse = softmax.finish(results, FP8 ? SHORTFALL * cache_scales[kv_heads + head] : 1);
  int64 split_row = (int64(blockIdx.z) * kv_heads + head) * max_rows;
  if (target_splits && q_row < q_rows && first_dim() + own_piece(0) == 0) split_lse[split_row + q_row] = lse;
  int end_dim = TEAM_WARPS > 1 ? min(size, first_dim() + WARP_DIMS) : size;
  for (int i = warp_row; i < min(warp_row + WARP_ROWS, q_rows); i++)
    for (int dim = first_dim() + 2 * lane_id(); dim < end_dim; dim += 64) {
      float2 output = load<float2>(&results[i - warp_row][dim - first_dim()]);
      if (target_splits) store(split_out + (split_row + i) * size + dim, output);
      else store(out + row_offset(i) + dim, i < real_rows ? to_halves(output.x, output.y) : 0);
    }
}
