// Causal attention of prefill chunks over the paged cache, for heads of 128 values on Hopper. Scores are in base 2.
//
// A query row is one query head of one token, and a task is 128 rows that share a KV head. The kernel is persistent,
// with one block on each SM. A producer warpgroup loads the tiles: queries, keys 0, keys 1, values 0, keys 2, values 1
// and so on. Two consumer warpgroups have 64 rows each, and take turns on the tensor cores, so that one's softmax
// overlaps the other's matmuls. With FP8 the producer unpacks the cache's codes, so the consumers see the same tiles.
// With INVARIANT it gives the bits of `invariant/triton/attention.py`.
#include "cuda/tile_softmax.cuh"

constexpr int BOX = 16, BOX_BYTES = BOX * PIECES * 16;  // The TMA loads this many keys of a page at a time.

struct Task {
  int sequence, head, offset, first;
  int q_row, end;         // Its first row, and how many keys it needs.
  int q_rows, real_rows;  // The sequence's, with and without padding.
};

struct Chunks {
  const int *offsets, *firsts, *counts;
  int sequences, kv_heads, group;

  // Each sequence has a run of numbers for its tiles of rows, of which the last may be left over.
  DEVICE int first_tile(int i) const { return (__ldg(offsets + i) - __ldg(offsets)) * group / TILE + i; }

  // Later rows have more keys. So tasks are handed out from the last to the first, zigzagging over the blocks.
  template <class Work> DEVICE void for_each_task(Work work) const {
    for (int left = first_tile(sequences) * kv_heads, back = 0; left > 0; left -= gridDim.x, back ^= 1) {
      int number = left - 1 - (back ? gridDim.x - 1 - blockIdx.x : blockIdx.x), tile = number / kv_heads, i = 0;
      if (number < 0) break;
      for (int past = sequences; past - i > 1;) {
        int middle = (i + past) / 2;
        (first_tile(middle) <= tile ? i : past) = middle;
      }
      int offset = __ldg(offsets + i), first = __ldg(firsts + i), count = __ldg(counts + i);
      int q_row = (tile - first_tile(i)) * TILE, q_rows = (__ldg(offsets + i + 1) - offset) * group;
      int end = q_row < count * group ? first + min(count, (q_row + TILE - 1) / group + 1) : 0;
      if (q_row < q_rows) work(Task{i, number % kv_heads, offset, first, q_row, end, q_rows, count * group});
    }
  }

  // Where a task's query row lies in the queries or the output, in heads.
  DEVICE int row_of(const Task& task, int q_row) const {
    return ((task.offset + q_row / group) * kv_heads + task.head) * group + q_row % group;
  }
};

// Half a warp copies a row. Each lane has found where one of its warp's rows is.
DEVICE void bring_queries(Ring& ring, const Chunks& chunks, const Task& task, const uint4* q) {
  int q_row = task.q_row + lane_id() / 2 * 8 + warp_id() * 2 + lane_id() % 2, piece = threadIdx.x % PIECES;
  int own = q_row < task.real_rows ? chunks.row_of(task, q_row) : -1, slot = ring.await_empty();
  unsigned target = ring.tile(slot) + place(threadIdx.x / PIECES, piece);
#pragma unroll 4
  for (int i = 0; i < TILE / 8; i++) {
    int row = shuffle(own, 2 * i + lane_id() / PIECES);
    copy_later(target + i * 2 * ATOM, q + int64(max(row, 0)) * PIECES + piece, row >= 0);
  }
  arrive_after_copies(ring.full(slot));
}

struct Pages {
  const TensorMap& map;
  const uint4* cache;
  const int* table;
  int64 stride;  // In pieces.
  int bits;

  // A tile of keys or values, whose heads are numbered on from the keys'.
  DEVICE void bring(Ring& ring, int head, int start, int end) const {
    auto row_in_page = [&](int key) { return (head << bits) + key - (key >> bits << bits); };
#if FP8
    // Half a warp loads a key, and a thread's piece is eight bytes. Each lane has found where one of the boxes is.
    int own = start + lane_id() % (TILE / BOX) * BOX, keys_left = end - start - threadIdx.x / PIECES;
    int64 own_box = own < end ? __ldg(table + (own >> bits)) * stride + row_in_page(own) * PIECES : 0;
    uint2 codes[TILE / 8];
#pragma unroll
    for (int i = 0; i < TILE / 8; i += 2) {
      const uint2* source = reinterpret_cast<const uint2*>(cache) + __shfl_sync(~0u, own_box, i / 2) + threadIdx.x;
      codes[i] = 8 * i < keys_left ? __ldg(source) : uint2{};
      codes[i + 1] = 8 * i + 8 < keys_left ? __ldg(source + 8 * PIECES) : uint2{};
    }
    int slot = ring.await_empty();
    unsigned target = ring.tile(slot) + place(threadIdx.x / PIECES, threadIdx.x % PIECES);
#pragma unroll
    for (int i = 0; i < TILE / 8; i++) {
      auto [low, high] = codes[i];
      uint4 piece{fp8_to_pair(low), fp8_to_pair(low >> 16), fp8_to_pair(high), fp8_to_pair(high >> 16)};
      store_shared(target + i * 2 * ATOM, piece);
    }
    fence_for_engines();
    arrive(ring.full(slot));
#else
    int own = start + threadIdx.x * BOX, ragged = end / BOX * BOX;
    int page = threadIdx.x < TILE / BOX && own < end ? __ldg(table + (own >> bits)) : -1, slot = ring.await_empty();
    bool without_tma = ragged < end && ragged < start + TILE;  // The rest of that box may hold anything, even NaN.
    if (without_tma) {
      const uint4* source = cache + __ldg(table + (ragged >> bits)) * stride + row_in_page(ragged) * PIECES;
#pragma unroll 1
      for (int i = threadIdx.x; i < BOX * PIECES; i += 128) {
        int key = ragged + i / PIECES;
        store_shared(ring.tile(slot) + place(key - start, i % PIECES), key < end ? source[i] : uint4{});
      }
      fence_for_engines();
    }
    if (threadIdx.x >= TILE / BOX || (without_tma && own == ragged)) return arrive(ring.full(slot));
    unsigned target = ring.tile(slot) + threadIdx.x * BOX_BYTES;
    copy_box(target, map, row_in_page(own) / 8, page, BOX_BYTES, ring.full(slot));
#endif
  }
};

DEVICE void start_scores(float (&scores)[64], const unsigned (&queries)[32], unsigned keys) {
  int64 b = describe(keys, 16, 2 * ATOM);
  open_batch();
#pragma unroll
  for (int i = 0; i < 8; i++) start_wgmma<false>(scores, queries + 4 * i, b + (i / 4 * ATOM + i % 4 * 32) / 16, i);
  close_batch();
}

DEVICE void start_values(float (&acc)[64], const unsigned (&weights)[32], unsigned values) {
  int64 b = describe(values, ATOM, 2 * ATOM);
  open_batch();
#pragma unroll
  for (int i = 0; i < 8; i++) start_wgmma<true>(acc, weights + 4 * i, b + i * 4 * ATOM / 16, true);
  close_batch();
}

DEVICE void narrow(unsigned (&pairs)[32], const float (&values)[64]) {
#pragma unroll
  for (int i = 0; i < 32; i++) pairs[i] = to_pair(values[2 * i], values[2 * i + 1]);
}

// One of a thread's two rows. Neighbours swap, so that four lanes write a whole sector.
DEVICE void store_row(uint4* row, const float* acc, float inverse_sum, bool real, bool inside) {
  int odd = lane_id() % 2;
  uint2* target = reinterpret_cast<uint2*>(row) + 2 * odd + lane_id() / 2 % 2;
  auto pair = [&](int piece) {
    return real ? to_pair(acc[4 * piece] * inverse_sum, acc[4 * piece + 1] * inverse_sum) : 0;
  };
#pragma unroll
  for (int i = 0; i < PIECES; i += 2) {
    unsigned left = pair(i), right = pair(i + 1), got = shuffle_xor_bits(odd ? left : right, 1);
    if (inside) target[2 * i] = odd ? uint2{got, right} : uint2{left, got};
  }
}

DEVICE void compute(Ring& ring, const Chunks& chunks, const Task& task, int side, uint4* out, float scale,
                    const float* cache_scales) {
  if (FP8) scale *= __ldg(cache_scales + task.head);
  unsigned queries[32], weights[32];
  float scores[64], acc[64] = {};
  int lane = lane_id(), row = (warp_id() - 4) * 16, q_row = task.q_row + row + lane / 4, slot = ring.await_full();
#pragma unroll
  for (int i = 0; i < 8; i++)
    load_operand(queries + 4 * i, ring.tile(slot) + place(row + lane % 16, 2 * i + lane / 16));
  int keys = ring.await_full();
  start_scores(scores, queries, ring.tile(keys));
  auto position = [&](int q_row) { return task.first + q_row / chunks.group; };
  Softmax softmax{scale, position(task.q_row) + 1,
      {position(q_row) - lane % 4 * 2, position(q_row + 8) - lane % 4 * 2}};
  Total total{ring.tile(SLOTS) + (threadIdx.x - 128) * 16};
  await_batch<0>(scores);
  ring.release(slot);  // No sooner: an arrival can overtake the loads of the queries, and so can the next copy.
  ring.release(keys);
  softmax.weigh(scores, 0);
  narrow(weights, scores);

  slot = ring.await_full();
  for (int start = TILE; start < task.end; start += TILE) {
    await_turn(side);
    start_scores(scores, queries, ring.tile(keys = slot));
    int values = ring.await_full();
    start_values(acc, weights, ring.tile(values));
    give_turn(3 - side);
    await_batch<1>(scores);
    ring.release(keys);
    if (is_cut(start)) total.end(softmax);
    softmax.weigh(scores, start);
    slot = ring.await_full();  // Here, its loop keeps the compiler from moving the next wait above the softmax.
    await_batch<0>(acc);
    ring.release(values);
    narrow(weights, scores);
    if (is_cut(start)) total.add<false>(acc, start == 256);
    else softmax.rescale(acc);
  }
  start_values(acc, weights, ring.tile(slot));
  float value_scale = FP8 ? __ldg(cache_scales + chunks.kv_heads + task.head) : 1;
  float inverse_sums[2];
  if (INVARIANT) total.end(softmax);
#pragma unroll
  for (int j = 0; j < 2; j++)
    inverse_sums[j] = INVARIANT ? quotient(1, total.l_i[j]) : __fdividef(value_scale, warp_sum<4>(softmax.l_i[j]));
  await_batch<0>(acc);
  ring.release(slot);
  if (INVARIANT) total.add<true>(acc, task.end <= 256);
#pragma unroll
  for (int j = 0; j < 2; j++, q_row += 8) {
    uint4* target = out + int64(chunks.row_of(task, q_row)) * PIECES;
    store_row(target, acc + 2 * j, inverse_sums[j], q_row < task.real_rows, q_row < task.q_rows);
  }
}

KERNEL(384, 1) attend_chunks(const uint4* q, const uint4* cache, uint4* out, const int* page_table, const int* rows,
                             const int* offsets, const int* firsts, const int* counts,
                             const __grid_constant__ TensorMap map, int64 page_stride, int page_bits, int max_pages,
                             int begin, int sequences, int kv_heads, int group, float scale,
                             const float* cache_scales) {
  Ring ring;
  Chunks chunks{offsets + begin, firsts + begin, counts + begin, sequences, kv_heads, group};
  if (int side = shuffle(int(threadIdx.x / 128), 0)) {
    take_registers<224>();
    if (side == 2) give_turn(1);
    chunks.for_each_task([&](const Task& task) { compute(ring, chunks, task, side, out, scale, cache_scales); });
    if (side == 1) await_turn(1);
  } else {
    give_registers<56>();
    chunks.for_each_task([&](const Task& task) {
      Pages pages{map, cache, page_table + int64(rows[begin + task.sequence]) * max_pages, page_stride / 8, page_bits};
      bring_queries(ring, chunks, task, q);
      for (int start = 0, end = max(task.end, 1); start < end + TILE; start += TILE) {  // Padding gets zeros.
        if (start < end) pages.bring(ring, task.head, start, task.end);
        if (start) pages.bring(ring, kv_heads + task.head, start - TILE, task.end);
      }
    });
    await_copies();
  }
}
