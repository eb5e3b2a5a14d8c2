// Causal attention of a few tokens of each sequence over the paged cache, on Hopper. It is bound by reading the cache.
//
// The kernel is persistent, and `schedule_rounds` has given each block its pieces. One warp has the TMA bring each
// piece's queries, and its tiles of keys and values, into rings. It starts on the earlier steps' keys while other
// kernels still run. The other warps form teams, which take the tiles in turn, and a warp has eight query rows. At the
// end of a piece the teams merge, and `merge_rounds` completes the items that blocks share.
#include "cuda/pieces.cuh"
#include "cuda/tma.cuh"

constexpr int WARPS = 8, PITCH = SIZE + 4, MOST_SLOTS = 32, QUERY_SLOTS = 2;
constexpr int EARLY_TILES = 8;  // More would hold up the queries, which queue behind them.
constexpr int ATOM = 1024, ROW_BYTES = 2 * SIZE, TILE_BYTES = TILE * ROW_BYTES;
struct Shared { byte most[227 * 1024]; };
SHARED_MEMORY(Shared)

// As much of it as `attend_rounds.py` asks for: barriers, the pieces, the tiles, the queries and the warps' outputs.
// The queries' slots are numbered on from the tiles'.
struct Memory {
  int slots, team_bits, kept_rows;
  unsigned barriers = shared_address(&shared());
  unsigned pieces = barriers + 16 * (MOST_SLOTS + QUERY_SLOTS);
  unsigned start = (pieces + QUERY_SLOTS * sizeof(Piece) + ATOM - 1) / ATOM * ATOM;

  template <class T> DEVICE T* at(unsigned address) const {
    return reinterpret_cast<T*>(shared().most + (address - barriers));
  }
  DEVICE unsigned full(int slot) const { return barriers + 16 * slot; }
  DEVICE unsigned empty(int slot) const { return full(slot) + 8; }
  DEVICE Piece* piece(int i) const { return at<Piece>(pieces) + i; }
  DEVICE unsigned keys(int slot) const { return start + slot * 2 * TILE_BYTES; }
  DEVICE unsigned queries(int i) const { return keys(slots) + (i * 8 * ROW_BYTES << team_bits); }
  // A row has its outputs, then the maximum and the sum.
  DEVICE float* outputs(int warp, int row) const {
    return at<float>(queries(QUERY_SLOTS)) + (warp * kept_rows + row) * PITCH;
  }

  // An arrival can overtake loads. A zero that the compiler cannot foresee makes it wait for the `last` of them.
  DEVICE void release(int slot, unsigned last) const { arrive(empty(slot) + (last & slots >> 8)); }
};

// A place in a ring.
struct Turn {
  int slot = 0, lap = 0;

  DEVICE void advance(int steps, int slots) {
    if ((slot += steps) >= slots) slot -= slots, lap ^= 1;
  }
};

// A record, with a word of its piece and a page in each lane. It is read past L1, since the kernel has not waited.
struct Fetched {
  int word, page;

  DEVICE Fetched(const Record& record)
      : word(__ldcg(&record.piece.row + min(lane_id(), PIECE_WORDS - 1))), page(__ldcg(record.pages + lane_id())) {}

  DEVICE Piece piece() const {
    Piece piece;
#pragma unroll
    for (int i = 0; i < PIECE_WORDS; i++) (&piece.row)[i] = shuffle(word, i);
    return piece;
  }
};

struct Cache {
  const TensorMap& map;
  const int* page_table;
  int max_pages, page_bits, kv_heads;
};

DEVICE void bring(const Memory& memory, const Record* records, const Cache& cache, const byte* q, Heads heads) {
  Turn turn, query_turn;
  int64 policy = evict_first();
  Fetched next(records[2 * blockIdx.x]);
  for (bool is_first = true;; is_first = false, query_turn.advance(1, QUERY_SLOTS)) {
    Fetched own = next;
    Piece piece = own.piece();
    if (piece.next) next = records[piece.next];
    auto bring_queries = [&] {
      int slot = memory.slots + query_turn.slot, bytes = heads.group * ROW_BYTES;
      await_phase(memory.empty(slot), query_turn.lap ^ 1);
      if (lane_id() < PIECE_WORDS) (&memory.piece(query_turn.slot)->row)[lane_id()] = own.word;
      __syncwarp();
      await_earlier_kernels();
      if (lane_id() == 0) expect_bytes(memory.full(slot), piece.count * bytes);
      __syncwarp();
      const byte* source = q + int64(piece.first_query + lane_id() * heads.all) * ROW_BYTES;
      unsigned target = memory.queries(query_turn.slot) + lane_id() * bytes;
      if (lane_id() < piece.count) load_bytes(target, source, bytes, memory.full(slot));
    };
    // The first piece brings some tiles before it waits for its queries, but none with this step's keys.
    int settled = min(piece.first / TILE, piece.end_tile) - piece.first_tile;
    int early = piece.first_tile + (is_first ? max(min(settled, min(memory.slots, EARLY_TILES)), 0) : 0);
    const int* pages = cache.page_table + int64(piece.row) * cache.max_pages;
    int later_page = own.page;
#pragma unroll 1
    for (int tile = piece.first_tile;; tile++, turn.advance(1, memory.slots)) {
      if (tile == early) bring_queries();
      if (tile == piece.end_tile) break;
      int lane = (tile - piece.first_tile) % 32, later = tile + 32 + lane_id();
      if (lane == 0) own.page = later_page;
      if (lane == 0 && later < piece.end_tile) later_page = __ldcg(pages + (later * TILE >> cache.page_bits));
      int page = shuffle(own.page, lane);
      int row = (piece.head << cache.page_bits) + (tile * TILE & (1 << cache.page_bits) - 1);
      if (!is_first || tile >= early) await_phase(memory.empty(turn.slot), turn.lap ^ 1);
      if (elect_one()) {
        unsigned target = memory.keys(turn.slot), full = memory.full(turn.slot);
        expect_bytes(full, 2 * TILE_BYTES);
        load_rows(target, cache.map, row / 8, page, full, policy);
        load_rows(target + TILE_BYTES, cache.map, (row + (cache.kv_heads << cache.page_bits)) / 8, page, full, policy);
      }
    }
    if (!piece.next) return;
  }
}

// Of a 16-byte piece of a key or a value, in the TMA's swizzle.
DEVICE unsigned place(unsigned key, unsigned piece) {
  return (key / 8 * (SIZE / 64) + piece / 8) * ATOM + key % 8 * 128 + (piece ^ key) % 8 * 16;
}
// The key that a row of the tensor cores' scores stands for. In this order, reading the keys meets every bank once.
DEVICE int key_of(int row) { return row / 8 * 8 + row % 8 / 2 + row % 2 * 4; }

// A thread's part of a warp's online softmax. Keys and outputs are the tensor cores' rows, and query rows their
// columns, of which the thread has two.
struct Softmax {
  static constexpr float SLACK = 6;  // A maximum may be this far behind, so that the sums are seldom rescaled.
  uint4 query[SIZE / 32];
  int latest[2];  // The columns' positions.
  float acc[SIZE / 16][4] = {}, most[2] = {-1e30f, -1e30f}, sums[2] = {};

  static DEVICE float over_keys(float x, bool is_sum) {
#pragma unroll
    for (int mask = 4; mask < 32; mask *= 2) x = is_sum ? x + shuffle_xor(x, mask) : fmaxf(x, shuffle_xor(x, mask));
    return x;
  }

  // The tile starts at position `start`. From `end` on it may hold anything.
  DEVICE void add_tile(unsigned keys, int start, int end, float scale) {
    int quad = lane_id() / 4, in_quad = lane_id() % 4;
    float scores[4] = {}, others[4] = {};
#pragma unroll
    for (int j = 0; j < SIZE / 32; j++) {
      uint4 top = load_shared(keys + place(key_of(quad), 4 * j + in_quad));
      uint4 bottom = load_shared(keys + place(key_of(quad + 8), 4 * j + in_quad));
      mma16(scores, {top.x, top.y}, {bottom.x, bottom.y}, {query[j].x, query[j].y});
      mma16(others, {top.z, top.w}, {bottom.z, bottom.w}, {query[j].z, query[j].w});
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
      scores[i] = start + key_of(quad + i / 2 * 8) <= latest[i % 2] ? (scores[i] + others[i]) * scale : -INF;
    float highest[] = {fmaxf(scores[0], scores[2]), fmaxf(scores[1], scores[3])};
    if (ballot(highest[0] > most[0] + SLACK || highest[1] > most[1] + SLACK)) {
#pragma unroll
      for (int j = 0; j < 2; j++) {
        float next = fmaxf(most[j], over_keys(highest[j], false)), alpha = fast_exp2(most[j] - next);
        most[j] = next, sums[j] *= alpha;
#pragma unroll
        for (auto& four : acc) four[j] *= alpha, four[j + 2] *= alpha;
      }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i % 2] += scores[i] = fast_exp2(scores[i] - most[i % 2]);
    uint2 weights{transposed(to_pair(scores[0], scores[1])), transposed(to_pair(scores[2], scores[3]))};
    auto stored = [&](int row) {
      return (start + key_of(row) < end ? 0xFFFF : 0) | (start + key_of(row + 1) < end ? 0xFFFF0000 : 0);
    };
    unsigned low = stored(2 * in_quad), high = stored(2 * in_quad + 8);
#pragma unroll
    for (int j = 0; j < SIZE / 16; j++) {
      uint4 values = load_transposed(keys + TILE_BYTES + place(key_of(lane_id() % 16), 2 * j + lane_id() / 16));
      mma16(acc[j], {values.x & low, values.y & high}, {values.z & low, values.w & high}, weights);
    }
  }

  DEVICE void leave(const Memory& memory) const {
#pragma unroll
    for (int j = 0, row = lane_id() % 4 * 2; j < 2; j++, row++) {
      float sum = over_keys(sums[j], true), *target = memory.outputs(warp_id(), row);
      if (row >= memory.kept_rows) continue;
#pragma unroll
      for (int i = 0; i < SIZE / 8; i++) target[8 * i + lane_id() / 4] = acc[i / 2][i % 2 * 2 + j];
      if (lane_id() < 4) store(target + SIZE, float2{most[j], sum});
    }
  }
};

DEVICE void sync_teams() { asm volatile("bar.sync 1, %0;" ::"n"(32 * WARPS) : "memory"); }

// A team has 2 ** `team_bits` warps, and the number of `slots` is a multiple of the teams'. `max_rows` are the query
// rows of the widest sequence. `parts` and `part_sums` have that many for each `Piece::place`.
// Only one block fits an SM. Asking for two leaves registers for the kernels that overlap it.
KERNEL(32 * (WARPS + 1), SIZE == 128 ? 2 : 1)
attend_rounds(const byte* q, uint2* out, float4* parts, float2* part_sums, const Record* records, Heads heads,
              int max_rows, const __grid_constant__ TensorMap map, const int* page_table, int max_pages, int page_bits,
              int kv_heads, int team_bits, int slots, float scale) {
  Memory memory{slots, team_bits, min(max_rows, 8)};
  let_next_kernel_start();
  if (warp_id() == WARPS) {
    prefetch_map(map);
    prefetch(records + 2 * blockIdx.x), prefetch(&records[2 * blockIdx.x].pages[31]);
  }
  if (int slot = threadIdx.x; slot < slots + QUERY_SLOTS) {
    make_barrier(memory.full(slot), 1), make_barrier(memory.empty(slot), slot < slots ? 32 << team_bits : 32 * WARPS);
    fence_for_engines();
  }
  __syncthreads();
  if (shuffle(warp_id(), 0) == WARPS)
    return bring(memory, records, {map, page_table, max_pages, page_bits, kv_heads}, q, heads);

  int teams = WARPS >> team_bits, team = warp_id() >> team_bits, first_row = (warp_id() - (team << team_bits)) * 8;
  int skipped = team;  // How many of a piece's tiles come before the team's first.
  for (Turn turn{team}, query_turn;; query_turn.advance(1, QUERY_SLOTS)) {
    await_phase(memory.full(slots + query_turn.slot), query_turn.lap);
    Piece piece = *memory.piece(query_turn.slot);
    Softmax softmax;
    int real_rows = piece.count * heads.group, q_row = first_row + lane_id() / 4;
    unsigned query = memory.queries(query_turn.slot) + min(q_row, max(real_rows - 1, 0)) * ROW_BYTES;
#pragma unroll
    for (int j = 0; j < SIZE / 32; j++) softmax.query[j] = load_shared(query + (4 * j + lane_id() % 4) * 16);
    memory.release(slots + query_turn.slot, softmax.query[SIZE / 32 - 1].x);
#pragma unroll
    for (int j = 0; j < 2; j++)
      softmax.latest[j] = piece.first + min(heads.token_of(first_row + lane_id() % 4 * 2 + j), piece.count - 1);

    int tile = piece.first_tile + skipped;
#pragma unroll 1
    for (; tile < piece.end_tile; tile += teams, turn.advance(teams, slots)) {
      await_phase(memory.full(turn.slot), turn.lap);
      softmax.add_tile(memory.keys(turn.slot), tile * TILE, piece.first + piece.count, scale);
      memory.release(turn.slot, __float_as_uint(softmax.acc[SIZE / 16 - 1][0]));
    }
    skipped = tile - piece.end_tile;

    sync_teams();  // The last piece's outputs have been read.
    softmax.leave(memory);
    sync_teams();
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < piece.slots * heads.group * (SIZE / 4); i += 32 * WARPS) {
      int row = i / (SIZE / 4), four = i % (SIZE / 4);
      Partial of_teams[WARPS];
#pragma unroll
      for (int other = 0; other < WARPS; other++) {
        const float* source = memory.outputs((other << team_bits) + row / 8, row % 8);
        if (other < teams) of_teams[other] = {load<float4>(source + 4 * four), source[SIZE], source[SIZE + 1]};
      }
      Partial total = Partial::merged(of_teams);
      if (piece.blocks == 1) {
        out[int64(heads.row_of(piece, row)) * (SIZE / 4) + four] = total.normalised(row < real_rows);
      } else {
        int at = piece.place(blockIdx.x) * max_rows + row;
        parts[at * (SIZE / 4) + four] = total.values;
        if (four == 0) part_sums[at] = {total.most, total.sum};
      }
    }
    if (!piece.next) return;
  }
}
