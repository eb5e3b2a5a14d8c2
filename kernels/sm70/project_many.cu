// An FP8 product for many tokens, with no norm, bias or gate. A block takes BATCH tokens and one row of scales.
#define BITS 8
#define NORM 0
#include "sm70/projections.cuh"

using Tile = ManyTile<BATCH>;
SHARED_MEMORY(Tile)

KERNEL(Tile::THREADS, 256 / Tile::THREADS) project_many(PRODUCT_PARAMETERS) {
  Product product = PRODUCT;
  int first_token = blockIdx.x * BATCH, first_line = blockIdx.y * Tile::LINES;
  Format top = product.line(first_line);
  auto finish = [&](int t, int i, float2 sums) {
    if (first_token + t >= tokens) return;
    int64 at = product.place(first_token + t, first_line + i);
    if (wide) store(static_cast<float*>(out) + at, sums);
    else store(static_cast<half*>(out) + at, to_halves(sums.x, sums.y));
  };
  auto line = [&](int i) { return top.line(i, columns); };
  shared().multiply(line, [&](int t) { return product.row(first_token + t); }, columns, finish);
}
