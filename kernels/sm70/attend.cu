// Attention over pages or a ring, for rounds, prefill chunks and a drafter's blocks.
//
// The lines that share a KV head are packed token by token, and block (x, y, z) takes tile y of them for KV head x.
// With no `shares` it goes through all the keys of sequence z and writes `out`. Otherwise it takes part z of the
// batch's keys, and leaves `means`, `masses` and `bounds` to Triton's `_combine`. The next keys travel to registers
// while the warps work on those in shared memory.
#include "sm70/running_softmax.cuh"

constexpr int THREADS = 32 * WARPS, LINES = WARPS * WARP_LINES;
// Eight threads fetch a key and its value, and a thread has a hand in so many keys of a tile.
constexpr int HELD = KEYS * 8 / THREADS;

union Shared { Tile tile; Means means[WARPS]; };
SHARED_MEMORY(Shared)

struct Part { int sequence, index, count; };

// Cut each sequence's steps into parts, none longer than 1 / `shares` of all of them, and find this block's. There are
// fewer parts than `shares + sequences`. A block that is left over gets a count of zero.
template <class Steps> DEVICE Part find_part(Steps steps, int sequences, int shares) {
  int lane = lane_id(), all = 0, part = blockIdx.z;
  for (int i = lane; i < sequences; i += 32) all += steps(i);
  int longest = max(cdiv(warp_sum(all), shares), 1);
  for (int base = 0; base < sequences; base += 32) {
    int count = base + lane < sequences ? max(cdiv(steps(base + lane), longest), 1) : 0, past = count;
    for (int gap = 1; gap < 32; gap *= 2) past += shuffle(past, lane - gap) * (lane >= gap);
    int found = __popc(ballot(past <= part));
    if (found < 32) return {base + found, part - shuffle(past - count, found), shuffle(count, found)};
    part -= shuffle(past, 31);
  }
  return {};
}

// With zeros past the head's `size`, which is even.
DEVICE uint4 load_piece(const half* head, int piece, int size) {
  if (ALIGNED) return 8 * piece < size ? load<uint4>(head + 8 * piece) : uint4{};
  auto pair = [&](int i) { return 8 * piece + i < size ? load<half2>(head + 8 * piece + i) : 0; };
  return {pair(0), pair(2), pair(4), pair(6)};
}

DEVICE bool all_finite(uint4 x) {
  auto carries = [](half2 pair) { return (pair & 0x7C007C00) + 0x04000400; };
  return !((carries(x.x) | carries(x.y) | carries(x.z) | carries(x.w)) & 0x80008000);
}

// With no `page_table`, a row's keys are in a ring: the page of its own number. With `own`, the keys of the tokens
// themselves are there, in a page for each sequence. A token sees `behind` positions before its own and `ahead` after.
// If `FLOORED`, it sees none below its row's entry in `floors`.
KERNEL(THREADS, 8 / WARPS) attend(
    const half* q, const half* cache, const half* own, half* out, float* means, float* masses, int* bounds,
    const int* page_table, const int* rows, const int* offsets, const int* firsts, const int* counts, int64 page_stride,
    int page_size, int max_pages, int first_sequence, int sequences, int shares, int max_lines, int group, int size,
    int behind, int ahead, float scale, const int* floors) {
  rows += first_sequence, offsets += first_sequence, firsts += first_sequence, counts += first_sequence;
  auto floor_of = [&](int i) { return FLOORED ? floors[rows[i]] : 0; };
  auto steps = [&](int i) { return counts[i] ? cdiv(min(firsts[i] - floor_of(i), behind) + counts[i], KEYS) : 0; };
  Part part = shares ? find_part(steps, sequences, shares) : Part{int(blockIdx.z), 0, 1};
  if (!part.count) return;
  int sequence = part.sequence, head = blockIdx.x, kv_heads = gridDim.x;
  if (shares && head + blockIdx.y + part.index + threadIdx.x == 0)
    bounds[2 * sequence] = blockIdx.z, bounds[2 * sequence + 1] = blockIdx.z + part.count;

  // The last tiles have the most keys, so they go first. A part leaves padding tokens to `_combine`.
  int row = rows[sequence], offset = offsets[sequence], first = firsts[sequence], count = counts[sequence];
  int tile_line = (gridDim.y - 1 - blockIdx.y) * LINES, warp_line = tile_line + warp_id() * WARP_LINES;
  int real_lines = count * group, lines = shares ? real_lines : (offsets[sequence + 1] - offset) * group;
  if (tile_line >= lines) return;
  int first_token = first + tile_line / group, last_token = first + (tile_line + LINES - 1) / group;
  int oldest = max(first - behind, floor_of(sequence));
  auto cut = [&](int index) { return oldest + steps(sequence) * index / part.count * KEYS; };
  int begin = cut(part.index), end = min(cut(part.index + 1), min(first + count, last_token + ahead + 1));
  if (tile_line >= real_lines) end = begin;

  // Nothing past the end is read: the last key stands in, and is masked.
  uint4 keys[HELD][SIDES], values[HELD][SIDES];
  auto fetch = [&](int start) {
#pragma unroll
    for (int i = 0; i < HELD; i++) {
      unsigned at = min(start + (i * THREADS + int(threadIdx.x)) / 8, end - 1);
      bool is_own = own && at >= first;
      int page = page_table && !is_own ? page_table[int64(row) * max_pages + at / page_size] : row;
      int64 head_stride = int64(is_own ? count : page_size) * size;
      const half* key = is_own ? own + sequence * 2 * kv_heads * head_stride : cache + page * page_stride;
      key += head * head_stride + int64(is_own ? at - first : at % page_size) * size;
#pragma unroll
      for (int j = 0; j < SIDES; j++) {
        keys[i][j] = load_piece(key, 8 * j + threadIdx.x % 8, size);
        values[i][j] = load_piece(key + kv_heads * head_stride, 8 * j + threadIdx.x % 8, size);
      }
    }
  };
  if (begin < end) fetch(begin);

  RunningSoftmax softmax;
  auto place = [&](int i) { return ((int64(offset + i / group) * kv_heads + head) * group + i % group) * size; };
  int line = warp_line + own_line(), position = first + line / group, query_size = line < real_lines ? size : 0;
#pragma unroll
  for (int j = 0; j < 8; j++) softmax.query[j] = load_piece(q + place(line), own_piece(j), query_size);

  for (int start = begin; start < end; start += KEYS) {
    bool masked = start < last_token - behind || start + KEYS > first_token + 1;
    if (masked) {
      // A weight of zero does not hide a value that has overflowed. As NaN in its key, only those who see it get it.
#pragma unroll
      for (int i = 0; i < HELD; i++)
#pragma unroll
        for (int j = 0; j < SIDES; j++)
          if (!all_finite(values[i][j])) keys[i][j].x = ~0u, values[i][j] = {};
    }
#pragma unroll
    for (int i = 0; i < HELD; i++)
#pragma unroll
      for (int j = 0; j < SIDES; j++) {
        int key = (i * THREADS + threadIdx.x) / 8, piece = 8 * j + threadIdx.x % 8;
        shared().tile.keys[key][piece] = keys[i][j], shared().tile.values[key][piece] = values[i][j];
      }
    __syncthreads();
    if (start + KEYS < end) fetch(start + KEYS);
    if (warp_line < real_lines)
      softmax.absorb(shared().tile, scale, masked, position - behind - start, min(position + ahead, end - 1) - start);
    __syncthreads();
  }

  Means& results = shared().means[warp_id()];
  float mass = softmax.finish(results);
  int64 part_line = (int64(blockIdx.z) * kv_heads + head) * max_lines;
  if (shares && line < lines && own_piece(0) == 0) masses[part_line + line] = mass;
  for (int i = warp_line; i < min(warp_line + WARP_LINES, lines); i++)
    for (int dim = 2 * lane_id(); dim < size; dim += 64) {
      float2 mean = load<float2>(&results[i - warp_line][dim]);
      if (shares) store(means + (part_line + i) * size + dim, mean);
      else store(out + place(i) + dim, i < real_lines ? to_halves(mean.x, mean.y) : 0);
    }
}
