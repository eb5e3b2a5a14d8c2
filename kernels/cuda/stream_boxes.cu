// A matmul of a 16-bit weight and up to TOKENS tokens, on Hopper. It is bound by reading the weight.
//
// A block takes `height` channels through one split of the columns. A box is 64 columns of those channels, or of the
// tokens. One thread has the TMA bring a few boxes at a time into a ring, which it fills with the weight while earlier
// kernels still run. Each of the other warpgroups multiplies a tile of 64 channels. If the tiles are few, several
// `phases` of warpgroups take the boxes in turn.
//
// The grid is (channels, splits). In a cluster, the `sharers` along x take turns to load the tokens for all of them,
// and the splits add up their sums in a fixed order.
#include "cuda/clusters.cuh"
#include "cuda/tma.cuh"
#include "cuda/wgmma.cuh"

constexpr int MOST_WARPGROUPS = TOKENS <= 64 ? 5 : 4, MOST_STAGES = 16, ROW = 128, ATOM = 8 * ROW;
struct Shared { byte most[227 * 1024]; };  // A launch asks for less.
SHARED_MEMORY(Shared)

// As in stream_boxes.py.
struct Tiles { int height, splits, sharers, boxes, stages, phases, starts_next_early; };

// A stage has the weight's boxes, and then the tokens'. Those start on whole atoms, but have only the real tokens.
struct Ring {
  unsigned barriers, start, weight_bytes, input_box, stage_bytes;
  int stages, slot = 0, lap = 0;

  DEVICE Ring(Tiles tiles, int tokens)
      : barriers(shared_address(&shared())), start((barriers + 16 * MOST_STAGES + ATOM - 1) / ATOM * ATOM),
        weight_bytes(tiles.boxes * tiles.height * ROW), input_box(cdiv(tokens, 8) * ATOM),
        stage_bytes(weight_bytes + tiles.boxes * input_box), stages(tiles.stages) {}
  DEVICE unsigned weights(int i) const { return start + i * stage_bytes; }
  DEVICE unsigned inputs(int i) const { return weights(i) + weight_bytes; }
  DEVICE unsigned full(int i) const { return barriers + 16 * i; }
  DEVICE unsigned empty(int i) const { return full(i) + 8; }
  DEVICE void advance() {
    if (++slot == stages) slot = 0, lap ^= 1;
  }
};

// A block's share. With a gate, its first `outputs` rows are gate rows, and the others their up rows.
struct Share {
  Tiles tiles;
  int outputs, first_output, first_step, steps, sharer;

  // In the cluster.
  DEVICE int rank(int split, int of_sharers) const { return split * tiles.sharers + of_sharers; }
};

DEVICE void bring(Ring& ring, const Share& own, const TensorMap& weight, const TensorMap& x, int tokens) {
  Tiles tiles = own.tiles;
  int64 once = evict_first(), again = evict_normally();
  auto first_box = [&](int step) { return (own.first_step + step) * tiles.boxes; };
  auto bring_weights = [&](int step, int slot) {
    expect_bytes(ring.full(slot), ring.weight_bytes + tiles.boxes * tokens * ROW);
    load_box(ring.weights(slot), weight, {own.first_output, 0, first_box(step)}, ring.full(slot), once);
  };
#pragma unroll 1
  for (int step = 0; step < min(tiles.stages, own.steps); step++) bring_weights(step, step);
  prefetch_map(x);
  await_earlier_kernels();
  if (tiles.starts_next_early) let_next_kernel_start();
#pragma unroll 1
  for (int step = 0; step < own.steps; step++, ring.advance()) {
    if (step >= tiles.stages) await_phase(ring.empty(ring.slot), ring.lap ^ 1), bring_weights(step, ring.slot);
    if ((step & tiles.sharers - 1) != own.sharer) continue;
    int boxes_at_once = tokens % 8 ? 1 : tiles.boxes;  // One copy leaves no gaps between boxes.
#pragma unroll 1
    for (int box = 0; box < tiles.boxes; box += boxes_at_once) {
      unsigned target = ring.inputs(ring.slot) + box * ring.input_box, full = ring.full(ring.slot);
      Corner at{0, 0, first_box(step) + box};
      if (tiles.sharers == 1) load_box(target, x, at, full, again);
      else multicast_box(target, x, at, full, 3 << own.rank(blockIdx.y, 0));
    }
  }
  let_next_kernel_start();
}

// The tensor cores may read past the block's channels and past the tokens. That only makes sums which nobody reads.
DEVICE void multiply(Sums& acc, Ring& ring, const Share& own, int tile, int phase) {
  Tiles tiles = own.tiles;
#pragma unroll 1
  for (int step = 0; step < own.steps; step++, ring.advance()) {
    await_phase(ring.full(ring.slot), ring.lap);
#pragma unroll 1
    for (int box = phase; box < tiles.boxes; box += tiles.phases) {
      int64 a = describe_box(ring.weights(ring.slot) + (box * tiles.height + tile * 64) * ROW);
      int64 b = describe_box(ring.inputs(ring.slot) + box * ring.input_box);
      open_batch();
#pragma unroll
      for (int k = 0; k < 4; k++) start_multiply(acc, a + 2 * k, b + 2 * k);
      close_batch();
    }
    await_sums(acc);
    if (int sharer = threadIdx.x % 128; sharer < tiles.sharers) {
      if (tiles.sharers == 1) arrive(ring.empty(ring.slot));
      else arrive_in_cluster(in_block(ring.empty(ring.slot), own.rank(blockIdx.y, sharer)));
    }
  }
}

DEVICE void sync_warpgroups() { asm volatile("bar.sync 1, %0;" ::"r"(blockDim.x - 128) : "memory"); }

// A block's sums, as [tokens, phases, channels], in the place of its ring.
struct Partials {
  const Share& own;
  unsigned start;
  int channels = cdiv(own.tiles.height, 64) * 64, pitch = own.tiles.phases * channels + 4;

  DEVICE unsigned address(int token, int phase, int channel) const {
    return start + 4 * (token * pitch + phase * channels + channel);
  }

  // Of four channels, over all splits and phases.
  DEVICE float4 total(int token, int channel) const {
    int count = own.tiles.splits * own.tiles.phases, phase_bits = __ffs(own.tiles.phases) - 1;
    if (count == 1) return as_floats(load_shared(address(token, 0, channel)));
    float4 sum = {}, parts[4];
#pragma unroll 1
    for (int first = 0; first < count; first += 4) {
#pragma unroll
      for (int j = 0; j < 4; j++) {
        int part = min(first + j, count - 1), phase = part & own.tiles.phases - 1;
        unsigned source = in_block(address(token, phase, channel), own.rank(part >> phase_bits, own.sharer));
        parts[j] = first + j < count ? load_from_cluster(source) : float4{};
      }
#pragma unroll
      for (float4 part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    return sum;
  }

  static DEVICE float4 as_floats(uint4 x) {
    return {__uint_as_float(x.x), __uint_as_float(x.y), __uint_as_float(x.z), __uint_as_float(x.w)};
  }
};

// `columns` fill whole boxes, and four outputs make an aligned store. `gated` is an activation or zero.
KERNEL(128 * (1 + MOST_WARPGROUPS), 1)
stream_boxes(void* out, const __grid_constant__ TensorMap weight, const __grid_constant__ TensorMap x,
             const unsigned short* bias, int64 out_stride, int tokens, int outputs, int columns, int gated, int wide,
             Tiles tiles) {
  Ring ring(tiles, tokens);
  int split = blockIdx.y, steps = cdiv(columns / 64, tiles.boxes), first_step = steps * split / tiles.splits;
  int across = gated ? tiles.height / 2 : tiles.height, workers = blockDim.x - 128;
  Share own{tiles, across, int(blockIdx.x) * across, first_step, steps * (split + 1) / tiles.splits - first_step,
            int(blockIdx.x) & tiles.sharers - 1};
  if (threadIdx.x < tiles.stages) {
    make_barrier(ring.full(threadIdx.x), 1), make_barrier(ring.empty(threadIdx.x), workers / 128 * tiles.sharers);
    publish_barriers(), fence_for_engines();
  }
  __syncthreads();
  if (tiles.sharers > 1) meet_cluster();
  int warpgroup = shuffle(int(threadIdx.x / 128), 0) - 1;
  if (warpgroup < 0) {
    if (threadIdx.x == 0) bring(ring, own, weight, x, tokens);
    return;
  }

  int tile = warpgroup / tiles.phases, phase = warpgroup % tiles.phases;
  int row = tile * 64 + warp_id() % 4 * 16 + lane_id() / 4;
  float offsets[2] = {};
#pragma unroll
  for (int j = 0; j < 2; j++) {
    int i = row + 8 * j, is_up = gated && i >= across;
    int channel = is_up * outputs + min(own.first_output + i - is_up * across, outputs - 1);
    if (bias && split + phase == 0) offsets[j] = low_value(bias[channel]);
  }
  Sums acc = {};
  multiply(acc, ring, own, tile, phase);

  Partials partials{own, ring.start};
  sync_warpgroups();
#pragma unroll
  for (int i = 0; i < TOKENS / 2; i++) {
    int token = i / 4 * 8 + lane_id() % 4 * 2 + i % 2, lower = i / 2 % 2;
    store_shared(partials.address(token, phase, row + 8 * lower), acc[i] + offsets[lower]);
  }
  sync_warpgroups();
  if (tiles.splits > 1) meet_cluster();

  // The splits divide the outputs.
  int fours = max(min(across, outputs - own.first_output), 0) / 4, end = tokens * fours * (split + 1) / tiles.splits;
#pragma unroll 1
  for (int item = tokens * fours * split / tiles.splits + threadIdx.x - 128; item < end; item += workers) {
    int token = unsigned(item) / fours, i = 4 * (item - token * fours);
    float4 y = partials.total(token, i);
    if (gated) {
      float4 up = partials.total(token, across + i);
      y = {activate(y.x, up.x, gated), activate(y.y, up.y, gated), activate(y.z, up.z, gated),
           activate(y.w, up.w, gated)};
    }
    int64 at = token * out_stride + own.first_output + i;
    if (wide) store(static_cast<float*>(out) + at, y);
    else store(static_cast<unsigned short*>(out) + at, uint2{to_pair(y.x, y.y), to_pair(y.z, y.w)});
  }
  if (tiles.splits * tiles.sharers > 1) meet_cluster();  // No block may leave while another can still reach into it.
}
