// How a tile's keys and values travel from the cache, through registers, to shared memory.
#pragma once
#include "sm70/running_softmax.cuh"

constexpr int THREADS = 32 * WARPS, BLOCK_M = TEAMS * WARP_ROWS;
#if FP8
using Cached = byte;
#else
using Cached = half;
#endif
// FETCHERS threads fetch a key and its value, with LOADS loads of 16 bytes for each. A thread helps to fetch HELD keys
// of a tile.
constexpr int FETCHERS = FP8 && DIMS <= 128 ? 4 : 8 * TEAM_WARPS;
constexpr int LOADS = DIMS * sizeof(Cached) / 16 / FETCHERS, HELD = KEYS * FETCHERS / THREADS;

// With zeros past the head's `size`, which is even.
DEVICE uint4 load_piece(const half* head, int piece, int size) {
  if (ALIGNED) return 8 * piece < size ? load<uint4>(head + 8 * piece) : uint4{};
  auto pair = [&](int i) { return 8 * piece + i < size ? load<half2>(head + 8 * piece + i) : 0; };
  return {pair(0), pair(2), pair(4), pair(6)};
}

// Sixteen codes, which are two pieces. The head's `size` is a multiple of 16.
DEVICE uint4 load_piece(const byte* head, int index, int size) {
  return 16 * index < size ? load<uint4>(head + 16 * index) : uint4{};
}

// The top bit of each code or half is set if it is not finite.
DEVICE unsigned carries(unsigned x) { return FP8 ? (x & 0x7F7F7F7F) + 0x01010101 : (x & 0x7C007C00) + 0x04000400; }

DEVICE bool all_finite(uint4 x) {
  return !((carries(x.x) | carries(x.y) | carries(x.z) | carries(x.w)) & (FP8 ? 0x80808080 : 0x80008000));
}

// Four codes as halves that are SHORTFALL times too small. NaN stays NaN: its carry is the top bit of the exponent.
constexpr float SHORTFALL = 256;
DEVICE uint2 unpack_codes(unsigned codes) {
  unsigned sizes = (codes & 0x7F7F7F7F) | (carries(codes) & 0x80808080);
  unsigned high = (sizes >> 1 & 0x7F7F7F7F) | (codes & 0x80808080), low = codes << 7 & 0x80808080;
  return {__byte_perm(low, high, 0x5140), __byte_perm(low, high, 0x7362)};
}

// Put what `load_piece` gave in a tile's row.
DEVICE void store_loaded(uint4* row, int index, uint4 loaded) {
  if (!FP8) return void(row[index] = loaded);
  // Half of the lanes begin with their second piece, so that a quarter of a warp writes to different banks.
#pragma unroll
  for (int turn = 0; turn < 2; turn++) {
    int second = turn ^ (threadIdx.x / 4 % 2);
    uint2 left = unpack_codes(second ? loaded.z : loaded.x), right = unpack_codes(second ? loaded.w : loaded.y);
    row[2 * index + second] = {left.x, left.y, right.x, right.y};
  }
}

// Which of a tile's keys is the i-th that this thread helps to fetch.
DEVICE int held_key(int i) { return (i * THREADS + int(threadIdx.x)) / FETCHERS; }

struct FetchedKeys {
  uint4 keys[HELD][LOADS], values[HELD][LOADS];

  DEVICE void fetch(int i, const Cached* key, const Cached* value, int size) {
#pragma unroll
    for (int j = 0; j < LOADS; j++) {
      keys[i][j] = load_piece(key, FETCHERS * j + threadIdx.x % FETCHERS, size);
      values[i][j] = load_piece(value, FETCHERS * j + threadIdx.x % FETCHERS, size);
    }
  }

  // If `masked`, some row does not see some key.
  DEVICE void put(Tile& tile, bool masked) {
    if (masked) {
      // Zero times an overflowed value is NaN. So zero the value and make its key NaN, which the mask does hide.
#pragma unroll
      for (int i = 0; i < HELD; i++)
#pragma unroll
        for (int j = 0; j < LOADS; j++)
          if (!all_finite(values[i][j])) keys[i][j].x = ~0u, values[i][j] = {};
    }
#pragma unroll
    for (int i = 0; i < HELD; i++)
#pragma unroll
      for (int j = 0; j < LOADS; j++) {
        int index = FETCHERS * j + threadIdx.x % FETCHERS;
        store_loaded(tile.keys[held_key(i)], index, keys[i][j]);
        store_loaded(tile.values[held_key(i)], index, values[i][j]);
      }
  }
};
