// Divides a batch's keys among the blocks of `attend_rounds`. Only the GPU knows the lengths.
//
// An item costs its tiles and a little more. The items lie in a line, and each block takes the same length of it, its
// quota. The grid is the same as that kernel's, and every warp works out its block's pieces for itself.
#include "cuda/pieces.cuh"

constexpr int WARPS = 8, ITEM_COST = 2, LEAST_QUOTA = 8 + ITEM_COST;

struct Line {
  const int *firsts, *counts;
  int sequences, kv_heads, quota = 0;
  bool whole_blocks = false;

  DEVICE int tiles(int i) const { return counts[i] ? cdiv(firsts[i] + counts[i], TILE) : 0; }
  DEVICE int cost(int i) const {
    int least = tiles(i) + ITEM_COST;
    return whole_blocks ? cdiv(least, quota) * quota : least;
  }

  DEVICE void choose_quota() {
    int total = 0;
    for (int i = lane_id(); i < sequences; i += 32) total += cost(i);
    quota = max(cdiv(warp_sum(total) * kv_heads, gridDim.x), LEAST_QUOTA);
    if (sequences > 32) return;
    // With few items, a block that had parts of two would finish last. Each lane tries a slightly larger quota.
    int larger = quota + cdiv((quota / 4 + ITEM_COST) * lane_id(), 31), blocks = 0;
    for (int i = 0; i < sequences; i++) blocks += cdiv(cost(i), larger) * kv_heads;
    if (unsigned fitting = ballot(blocks <= gridDim.x))
      quota = shuffle(larger, __ffs(fitting) - 1), whole_blocks = true;
  }

  // The sequence that covers a place of the line, and where it starts.
  DEVICE int2 find(int place) const {
    int start = 0;
    for (int number = 0; number < sequences; number += 32) {
      int end = number + lane_id() < sequences ? cost(number + lane_id()) * kv_heads : 0;
#pragma unroll
      for (int step = 1; step < 32; step *= 2) {
        int earlier = __shfl_up_sync(~0u, end, step);
        if (lane_id() >= step) end += earlier;
      }
      int passed = __popc(ballot(start + end <= place));
      start += passed ? shuffle(end, passed - 1) : 0;
      if (passed < 32) return {number + passed, start};
    }
    return {sequences, start};
  }
};

KERNEL(32 * WARPS, 1)
schedule_rounds(Record* records, const int* page_table, const int* rows, const int* offsets, const int* firsts,
                const int* counts, int max_pages, int page_bits, int sequences, int kv_heads, int group) {
  Line line{firsts, counts, sequences, kv_heads};
  line.choose_quota();
  int block = blockIdx.x, quota = line.quota, at = block * quota, end = at + quota, done = 0;
  auto [i, sequence_start] = line.find(at);
  for (; i < sequences && at < end; done++) {
    int length = line.cost(i), head = (at - sequence_start) / length;
    int item = sequence_start + head * length, stop = min(item + length, end);
    bool ends_sequence = stop == sequence_start + length * kv_heads;
    if (done % WARPS == warp_id()) {
      bool is_last = stop == end || (ends_sequence && i == sequences - 1);
      int number = 2 * gridDim.x + block + i * kv_heads + head, tiles = line.tiles(i), first_block = item / quota;
      int first_tile = int64(at - item) * tiles / length, end_tile = int64(stop - item) * tiles / length;
      int first_query = (offsets[i] * kv_heads + head) * group, blocks = (item + length - 1) / quota - first_block + 1;
      Piece piece{rows[i], head, firsts[i], counts[i], offsets[i + 1] - offsets[i], first_query, first_tile, end_tile,
                  first_block, blocks, is_last ? 0 : number + 1};
      Record& record = records[done ? number : 2 * block];
      int tile = piece.first_tile + lane_id();
      const int* pages = page_table + int64(piece.row) * max_pages;
      record.pages[lane_id()] = tile < piece.end_tile ? pages[tile * TILE >> page_bits] : 0;
      record.piece = piece;
      if (done && is_last) records[2 * block + 1].piece = piece;
    }
    at = stop;
    if (ends_sequence) sequence_start = at, i++;
  }
  if (threadIdx.x >= done && threadIdx.x < 2) records[2 * block + threadIdx.x].piece = {};
  __threadfence();  // The next kernels read the records before they wait.
}
