// One warp's way through the weights of several experts, with no barrier between warps.
//
// An item is TILES tiles of 16 rows of one job's weight, and a step is a box of them: 128 bytes of each row. The warp
// copies its steps into a ring in shared memory, and loads the tokens' values one step ahead. As in stream_weight.cu, a
// thread multiplies whole runs.
#pragma once
#include "cuda/decode.cuh"
#include "cuda/expert_jobs.cuh"

using Routed = Format<LAYOUT, SCALES>;
using SharedExpert = Format<SHARED_LAYOUT, SHARED_SCALES>;
using Sums = float[TILES][4];

struct Slot {
  uint4 codes[TILES][16][8];  // Odd rows have their halves swapped, so that a read meets every bank once.
  uint2 scales[TILES][16];    // For each half of the box, the aligned word that has its scales.
};

// The steps from one box of one item on. Of each item, they cover the boxes from `first_box` to `end_box`.
struct Steps {
  int item, box, left, first_box, end_box;

  DEVICE void advance() {
    left--;
    if (++box == end_box) box = first_box, item++;
  }
};

template <class F> DEVICE int count_boxes(int columns) { return columns / (8 * F::RUN); }

// `Work` says where an item is, and takes its sums:
//   first_row(item), tile_rows, lower_rows   the row at which it starts, how far apart its tiles start, and how far
//                                            after a tile's first eight rows its other eight are
//   inputs(item, column)                     the values of one of its tokens
//   finish(item, sums)
template <class F, int DEPTH, class Work> struct Stream {
  static constexpr int HALF = 4 * F::RUN;  // The columns of half a box.
  Work work;
  Stored w;
  int columns;
  Slot* ring;
  Steps copying, steps;

  DEVICE Stream(Work work, Stored w, int columns, Slot* ring, Steps steps)
      : work(work), w(w), columns(columns), ring(ring), copying(steps), steps(steps) {
#pragma unroll 1
    for (int slot = 0; slot < DEPTH; slot++) copy(ring[slot]);
  }

  DEVICE void copy(Slot& slot) {
    if (copying.left > 0) {
      unsigned first = work.first_row(copying.item), row_bytes = columns / F::RUN * 16, lane = lane_id();
      const byte* source = w.codes + (int64(first + lane / 8) * row_bytes + (copying.box * 128 + lane % 8 * 16));
      unsigned target = shared_address(&slot.codes[0][lane / 8][lane % 8 ^ lane / 8 % 2 * 4]);
      int64 policy = evict_first();
#pragma unroll
      for (int t = 0; t < TILES; t++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
          unsigned rows_on = t * work.tile_rows + i / 2 * work.lower_rows + i % 2 * 4;
          start_copy(target + (16 * t + 4 * i) * 128, source + rows_on * row_bytes, policy);
        }
        if (F::SCALE_BYTES) {
          unsigned row = first + t * work.tile_rows + lane / 16 * work.lower_rows + lane / 2 % 8;
          unsigned group = (row >> w.block_bits) * (columns >> w.group_bits) + group_of(2 * copying.box + lane % 2);
          start_word_copy(shared_address(slot.scales[t]) + 4 * lane, w.scales + (group * F::SCALE_BYTES & ~3u));
        }
      }
      copying.advance();
    }
    close_copies();
  }

  DEVICE unsigned group_of(int half) const { return half * HALF >> (F::IS_FP4 ? 5 : w.group_bits); }

  DEVICE typename F::Decoder decoder(unsigned word, int half) const {
    typename F::Group group;
    if (F::IS_FP4) group.scale = __byte_perm(word, 0, 0x4440 + lane_id() % 4);
    else group.scale = F::SCALE_BYTES == 2 ? word >> group_of(2 * steps.box + half) % 2 * 16 & 0xFFFF : word;
    return group;
  }

  DEVICE const unsigned short* inputs_of(const Steps& at) const {
    return work.inputs(at.item, lane_id() / 4) + (2 * at.box * HALF + lane_id() % 4 * F::RUN);
  }

  DEVICE void run() {
    if (steps.left <= 0) return;
    uint4 inputs[2][F::FIELDS];
#pragma unroll
    for (int i = 0; i < 2 * F::FIELDS; i++)
      inputs[i / F::FIELDS][i % F::FIELDS] = load<uint4>(inputs_of(steps) + i / F::FIELDS * HALF + i % F::FIELDS * 8);
    Sums even = {}, odd = {};
    int quad = lane_id() / 4;
#pragma unroll 1
    for (int at = 0; steps.left > 0; at = at == DEPTH - 1 ? 0 : at + 1) {
      Steps next = steps;
      if (steps.left > 1) next.advance();
      const unsigned short* next_inputs = inputs_of(next);
      Slot& slot = ring[at];
      await_copies_but<DEPTH - 1>();
      __syncwarp();
#pragma unroll
      for (int half = 0; half < 2; half++) {
#pragma unroll
        for (int t = 0; t < TILES; t++) {
          int piece = 4 * half + lane_id() % 4 ^ quad % 2 * 4;
          uint4 upper = slot.codes[t][quad][piece], lower = slot.codes[t][quad + 8][piece];
          auto upper_decoder = decoder((&slot.scales[t][quad].x)[half], half);
          auto lower_decoder = decoder((&slot.scales[t][quad + 8].x)[half], half);
#pragma unroll
          for (int field = 0; field < F::FIELDS; field++) {
            uint4 top = each_word(upper, [&](unsigned word) { return upper_decoder(word, field); });
            uint4 bottom = each_word(lower, [&](unsigned word) { return lower_decoder(word, field); });
            uint4 b = inputs[half][field];
            mma16(even[t], {top.x, top.y}, {bottom.x, bottom.y}, {b.x, b.y});
            mma16(odd[t], {top.z, top.w}, {bottom.z, bottom.w}, {b.z, b.w});
          }
        }
#pragma unroll
        for (int field = 0; field < F::FIELDS; field++)
          inputs[half][field] = load<uint4>(next_inputs + half * HALF + 8 * field);
        if (half == 0 && columns == 1) return;  // Never true. Without it, the compiler puts those loads off.
      }
      __syncwarp();
      copy(slot);
      if (next.item != steps.item || steps.left == 1) {
        Sums sums;
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++) {
          sums[i / 4][i % 4] = (even[i / 4][i % 4] + odd[i / 4][i % 4]) * F::SHORTFALL;
          even[i / 4][i % 4] = odd[i / 4][i % 4] = 0;
        }
        work.finish(steps.item, sums);
      }
      steps.advance();
    }
  }
};
