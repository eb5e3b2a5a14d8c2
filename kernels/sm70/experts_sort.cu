// A counting sort of the slots by expert, in one block. Each expert's slots are then cut into tiles of `rows`.
//
// A thread counts for one expert, so more experts than threads take several passes. The order among one expert's slots
// may change from run to run. No sum depends on it.
#include "sm70/routing.cuh"

constexpr int THREADS = 512;
struct Shared { int cursors[THREADS], warp_totals[THREADS / 32]; };
SHARED_MEMORY(Shared)

// `total` plus the x of all earlier threads. Afterwards `total` includes every thread's.
DEVICE int claim(int x, int& total) {
  int through = x;
  for (int step = 1; step < 32; step *= 2) {
    int lower = shuffle(through, lane_id() - step);
    if (lane_id() >= step) through += lower;
  }
  if (lane_id() == 31) shared().warp_totals[warp_id()] = through;
  __syncthreads();
  int before = total + through - x;
  for (int warp = 0; warp < THREADS / 32; warp++) {
    if (warp < warp_id()) before += shared().warp_totals[warp];
    total += shared().warp_totals[warp];
  }
  __syncthreads();
  return before;
}

KERNEL(THREADS, 1) experts_sort(int* order, Tile* tiles, int slots, int all_tiles, int rows, const int* topk_ids,
                                int top_k, int choices, int first, int count) {
  Routing routing{topk_ids, top_k, choices, first, count};
  int* cursors = shared().cursors;
  int sorted = 0, tiled = 0;
  for (int lowest = 0; lowest <= count; lowest += THREADS) {
    auto deal = [&](bool placing) {
      __syncthreads();
      for (int slot = threadIdx.x; slot < slots; slot += THREADS)
        if (unsigned i = routing.expert(slot) - lowest; i < THREADS)
          if (int at = atomicAdd(cursors + i, 1); placing) order[at] = slot;
      __syncthreads();
    };
    cursors[threadIdx.x] = 0;
    deal(false);
    int size = cursors[threadIdx.x], begin = claim(size, sorted), tile = claim(cdiv(size, rows), tiled);
    for (int done = 0; done < size; done += rows)
      tiles[tile++] = {lowest + (int)threadIdx.x, begin + done, min(size - done, rows)};
    cursors[threadIdx.x] = begin;
    deal(true);
  }
  for (int tile = tiled + threadIdx.x; tile < all_tiles; tile += THREADS) tiles[tile] = {};
}
