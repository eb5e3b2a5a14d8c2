// A matmul of a packed weight for many tokens, with no norm. A block takes 64 tokens and 128 channels.
#define NORM 0
#include "sm70/projections.cuh"

constexpr int BATCH = 64;
using Tile = ManyTile<BATCH>;
SHARED_MEMORY(Tile)

KERNEL(Tile::THREADS, 2) project_many(MATMUL_PARAMETERS) {
  Matmul matmul = MATMUL;
  int first_token = blockIdx.x * BATCH, first_channel = blockIdx.y * Tile::BLOCK_N;
  shared().multiply(
      [&](int i) { return matmul.channel(first_channel + i); }, [&](int t) { return matmul.row(first_token + t); },
      columns, [&](int t, int i, float2 acc) { matmul.finish(first_token + t, first_channel + i, acc); });
}
