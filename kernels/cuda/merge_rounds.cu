// Completes the items that several blocks of `attend_rounds` share. There is a block for the first and for the last
// piece of each of those, which merges an equal part of the item's outputs.
#include "cuda/pieces.cuh"

constexpr int THREADS = 64, AT_ONCE = 4;

KERNEL(THREADS, 16)
merge_rounds(uint2* out, const float4* parts, const float2* part_sums, const Record* records, Heads heads,
             int max_rows) {
  let_next_kernel_start();
  Piece piece;
#pragma unroll
  for (int i = 0; i < PIECE_WORDS / 4; i++)  // Past L1, since the kernel has not waited.
    reinterpret_cast<int4*>(&piece)[i] = __ldcg(reinterpret_cast<const int4*>(records + blockIdx.x) + i);
  if (piece.blocks <= 1) {
    if (blockIdx.x == 0) await_earlier_kernels();  // The next kernel waits only for this one.
    return;
  }
  int fours = piece.slots * heads.group * (SIZE / 4), own = blockIdx.x / 2 - piece.first_block;
  int begin = fours * own / piece.blocks, end = fours * (own + 1) / piece.blocks;
  // Where there are few outputs, neighbouring lanes share the parts of each.
  int ways = 1;
  while (ways < min(cdiv(piece.blocks, AT_ONCE), 32) && 2 * ways * (end - begin) <= THREADS) ways *= 2;
  int way = threadIdx.x & ways - 1, stride = THREADS / ways, offset = threadIdx.x / ways;
  await_earlier_kernels();
#pragma unroll 1
  for (int first = begin; first < end; first += stride) {
    int i = min(first + offset, end - 1), q_row = i / (SIZE / 4), four = i % (SIZE / 4);
    Partial total;
#pragma unroll 1
    for (int part = way; part < piece.blocks; part += AT_ONCE * ways) {
      Partial loaded[AT_ONCE + 1] = {total};
#pragma unroll
      for (int j = 0; j < AT_ONCE; j++) {
        int at = piece.place(piece.first_block + part + j * ways) * max_rows + q_row;
        if (part + j * ways < piece.blocks)
          loaded[j + 1] = {parts[at * (SIZE / 4) + four], part_sums[at].x, part_sums[at].y};
      }
      total = Partial::merged(loaded);
    }
#pragma unroll 1
    for (int mask = 1; mask < ways; mask *= 2) {
      auto other = [&](float x) { return shuffle_xor(x, mask); };
      float4 x = total.values;
      Partial both[] = {total, {{other(x.x), other(x.y), other(x.z), other(x.w)}, other(total.most), other(total.sum)}};
      total = Partial::merged(both);
    }
    if (way == 0 && first + offset < end)
      out[int64(heads.row_of(piece, q_row)) * (SIZE / 4) + four] = total.normalised(q_row < piece.count * heads.group);
  }
}
