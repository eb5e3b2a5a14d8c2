// The schedule of `attend_rounds`. An item is one KV head of one sequence, and a piece is what a block has of one item.
#pragma once
#include "cuda/ampere.cuh"

constexpr int TILE = 16;  // Keys.

struct alignas(16) Piece {
  int row, head, first, count, slots;  // The sequence's tokens start at position `first`. `slots` includes the padding.
  int first_query;                     // In the queries or the output, in heads.
  int first_tile, end_tile;
  int first_block, blocks;  // Those that share the item.
  int next, unused;         // The number of the block's next record, or zero.

  // Where a block leaves its part of a shared item. It may have two: of its first item, and of its last.
  DEVICE int place(int block) const { return 2 * block + (block == first_block); }
};
constexpr int PIECE_WORDS = sizeof(Piece) / 4;

// Record 2b is block b's first piece, and record 2b + 1 its last, if that is another. Others follow. All zeros are a
// piece with nothing to do.
struct Record {
  Piece piece;
  int pages[32];  // Of the piece's first tiles.
};

// A query row is one query head of one token. Those of an item are numbered token by token.
struct Heads {
  int all, group, inverse;  // `inverse` is 2 ** 16 / group, rounded up.

  DEVICE int token_of(int q_row) const { return q_row * inverse >> 16; }
  DEVICE int row_of(const Piece& piece, int q_row) const {
    return piece.first_query + token_of(q_row) * (all - group) + q_row;
  }
};

// Four outputs of an online softmax, which are still to be divided by the sum of its weights. Scores are in base 2.
struct Partial {
  float4 values = {};
  float most = -1e30f, sum = 0;  // The maximum starts finite, so that no key gives zeros and not NaN.

  template <int COUNT> static DEVICE Partial merged(const Partial (&parts)[COUNT]) {
    Partial total;
#pragma unroll
    for (const Partial& part : parts) total.most = fmaxf(total.most, part.most);
#pragma unroll
    for (const Partial& part : parts) {
      float weight = fast_exp2(part.most - total.most);
      float4 x = total.values, y = part.values;
      total.values = {x.x + y.x * weight, x.y + y.y * weight, x.z + y.z * weight, x.w + y.w * weight};
      total.sum += part.sum * weight;
    }
    return total;
  }

  DEVICE uint2 normalised(bool is_real) const {
    float factor = __fdividef(1, sum);
    if (!is_real) return {};
    return {to_pair(values.x * factor, values.y * factor), to_pair(values.z * factor, values.w * factor)};
  }
};
