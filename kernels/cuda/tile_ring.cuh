// A ring of tiles in shared memory, which one warpgroup fills and two others read. All go round in the same order.
#pragma once
#include "cuda/hopper.cuh"

constexpr int TILE = 128, PIECES = 16;  // A tile's rows, and the 16-byte pieces of each.
constexpr int TILE_BYTES = TILE * PIECES * 16, ATOM = 1024;
constexpr int SLOTS = INVARIANT ? 5 : 7, SPARE_TILES = 7 - SLOTS;

struct Shared { byte tiles[SLOTS + SPARE_TILES][TILE_BYTES], barriers[SLOTS][16], for_alignment[ATOM]; };
SHARED_MEMORY(Shared)

// Eight rows are two atoms, as `describe` has them.
DEVICE unsigned place(unsigned row, unsigned piece) {
  return (row / 8 * 2 + piece / 8) * ATOM + row % 8 * 128 + (piece ^ row) % 8 * 16;
}

struct Ring {
  unsigned start = (shared_address(&shared()) + ATOM - 1) / ATOM * ATOM;
  int slot = 0, lap = 0;

  DEVICE Ring() {
    if (threadIdx.x < SLOTS) make_barrier(full(threadIdx.x), 128), make_barrier(empty(threadIdx.x), 256);
    fence_for_engines();
    __syncthreads();
  }
  DEVICE unsigned tile(int i) const { return start + i * TILE_BYTES; }
  // Every filling thread arrives at the first, and every reading thread at the second.
  DEVICE unsigned full(int i) const { return tile(SLOTS + SPARE_TILES) + 16 * i; }
  DEVICE unsigned empty(int i) const { return full(i) + 8; }

  DEVICE int next() {
    int i = slot;
    if (++slot == SLOTS) slot = 0, lap ^= 1;
    return i;
  }
  DEVICE int await_empty() { return await_phase(empty(slot), lap ^ 1), next(); }
  DEVICE int await_full() { return await_phase(full(slot), lap), next(); }
  // An arrival orders only the reads of its own thread, so one lane cannot free a tile for its warp.
  DEVICE void release(int i) const { arrive(empty(i)); }
};
