// An FP8 matmul for many tokens, with no norm, bias or gate. A block takes BATCH tokens and one row of scales.
#define BITS 8
#define NORM 0
#include "sm70/projections.cuh"

using Tile = ManyTile<BATCH>;
SHARED_MEMORY(Tile)

KERNEL(Tile::THREADS, 256 / Tile::THREADS) project_many(MATMUL_PARAMETERS) {
  Matmul matmul = MATMUL;
  int first_token = blockIdx.x * BATCH, first_channel = blockIdx.y * Tile::BLOCK_N;
  Format top = matmul.channel(first_channel);
  auto finish = [&](int t, int i, float2 acc) {
    if (first_token + t >= tokens) return;
    int64 at = matmul.index(first_token + t, first_channel + i);
    if (wide) store(static_cast<float*>(out) + at, acc);
    else store(static_cast<half*>(out) + at, to_halves(acc.x, acc.y));
  };
  auto channel = [&](int i) { return top.channel(i, columns); };
  shared().multiply(channel, [&](int t) { return matmul.row(first_token + t); }, columns, finish);
}
