// Runs a grid on one CPU thread: block after block, with a coroutine for each GPU thread.
//
// A warp runs alone up to the next __syncthreads, and a lane up to the next operation between lanes, in an order that
// changes from block to block. So a missing barrier reads stale shared memory, which starts as NaN.
#undef _FORTIFY_SOURCE  // It forbids jumps between stacks.
#include "threads.h"

#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <ucontext.h>

Block block;

namespace {
constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 15, MOST_SHARED = 96 * 1024;
enum State { READY, AT_WARP, AT_BLOCK, DONE };
struct Thread { jmp_buf resume; State state; int turn; bool started; };

Thread threads[MOST_THREADS];
Offer offers[MOST_THREADS / 32][2][32];
alignas(64) char stacks[MOST_THREADS][STACK_BYTES], shared[MOST_SHARED];
jmp_buf scheduler;
void (*body)();
const Span* spans;
int span_count;
unsigned long shared_size;
char problem[200];

void complain(const char* what) {
  if (!*problem)
    snprintf(problem, sizeof problem, "%s, in thread %u of block (%u, %u, %u)", what, block.thread.x, block.index.x,
             block.index.y, block.index.z);
}

void pause(State state) {
  Thread& thread = threads[block.thread.x];
  thread.state = state;
  if (!_setjmp(thread.resume)) _longjmp(scheduler, 1);
}

[[noreturn]] void fail(const char* what) {
  complain(what);
  threads[block.thread.x].started = false;
  _longjmp(scheduler, 1);
}

void serve() {
  for (;; pause(DONE)) body();
}

__attribute__((noinline)) void resume(int number) {
  Thread& thread = threads[block.thread.x = number];
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.resume, 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[number], 0, STACK_BYTES};
  makecontext(&context, serve, 0);
  thread.started = true;
  setcontext(&context);
}

// Until all its lanes have ended or wait for the block.
bool run_warp(int first, bool backwards) {
  for (int meeting = 32; meeting && !*problem;) {
    meeting = 0;
    for (int i = 0; i < 32 && !*problem; i++) {
      int number = first + (backwards ? 31 - i : i);
      if (threads[number].state != DONE) resume(number);
      meeting += threads[number].state == AT_WARP;
    }
    if (meeting % 32) complain("only part of a warp reached an operation between lanes");
  }
  for (int i = 0; i < 32; i++)
    if (threads[first + i].state == AT_BLOCK) return true;
  return false;
}

void run_block(int count, bool backwards) {
  memset(shared, 0xFF, shared_size);
  for (int i = 0; i < count; i++) threads[i].state = READY, threads[i].turn = 0;
  for (bool waiting = true; waiting && !*problem;) {
    waiting = false;
    for (int i = 0; i < count; i += 32) waiting |= run_warp(backwards ? count - 32 - i : i, backwards);
    for (int i = 0; i < count && waiting; i++)
      if (threads[i].state == DONE) complain("only part of a block reached __syncthreads");
  }
}

void check(const char* at, unsigned long size, unsigned long alignment) {
  auto within = [&](const char* begin, const char* end) { return begin <= at && at + size <= end; };
  if (!body || within(stacks[block.thread.x], stacks[block.thread.x] + STACK_BYTES)) return;
  bool known = within(shared, shared + shared_size);
  for (int i = 0; i < span_count && !known; i++) known = within(spans[i].begin, spans[i].end);
  if (known && (unsigned long)at % alignment) fail("a misaligned access");
  if (!known && !within((char*)&block, (char*)(&block + 1)) && !within((char*)offers, (char*)(&offers + 1)))
    fail("an access out of bounds");
}
}  // namespace

// The compiler puts these before each access of the kernel's.
#define WATCH(kind, size) \
  extern "C" void __asan_##kind##size##_noabort(const char* at) { check(at, size, size < 4 ? size : 4); }
#define WATCH_ALL(kind)                                                         \
  WATCH(kind, 1) WATCH(kind, 2) WATCH(kind, 4) WATCH(kind, 8) WATCH(kind, 16) \
  extern "C" void __asan_##kind##N_noabort(const char* at, unsigned long size) { check(at, size, 1); }
WATCH_ALL(load)
WATCH_ALL(store)
extern "C" void __asan_handle_no_return() {}
extern "C" void __asan_before_dynamic_init(const char*) {}
extern "C" void __asan_after_dynamic_init() {}
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) { fail("a misaligned access"); }

void meet_block() { pause(AT_BLOCK); }

const Offer* meet_warp(Offer offer) {
  unsigned number = block.thread.x;
  Offer* all = offers[number / 32][threads[number].turn ^= 1];
  all[number % 32] = offer;
  pause(AT_WARP);
  return all;
}

unsigned warp_ballot(bool vote) {
  const Offer* all = meet_warp({vote});
  unsigned votes = 0;
  for (int i = 0; i < 32; i++) votes |= all[i].words[0] << i;
  return votes;
}

// The fragments of mma.m8n8k4, as the PTX manual lays them out.
void warp_mma(float* c, Offer offer, bool b_by_rows) {
  const Offer* all = meet_warp(offer);
  int lane = block.thread.x % 32;
  auto element = [&](int place, int i) {
    _Float16 value;
    memcpy(&value, (const char*)&all[(lane & 12) + place % 4 + place / 4 * 16] + 2 * i, 2);
    return (float)value;
  };
  for (int i = 0; i < 8; i++) {
    int row = (lane & 1) + (i & 2) + lane / 16 * 4, column = (i & 4) + (lane & 2) + (i & 1);
    for (int k = 0; k < 4; k++)
      c[i] += element(row, k) * (b_by_rows ? element(k + column / 4 * 4, 4 + column % 4) : element(column, 4 + k));
  }
}

const char* run_grid(void (*kernel)(), Index grid, int count, unsigned long bytes, const Span* allowed, int number) {
  if (count % 32 || count > MOST_THREADS || bytes > MOST_SHARED || grid.y > 65535 || grid.z > 65535)
    return "no V100 can start this launch";
  body = kernel, spans = allowed, span_count = number, shared_size = bytes, *problem = 0;
  block.grid = grid, block.shared = shared;
  static bool backwards;
  for (unsigned long i = 0; i < (unsigned long)grid.x * grid.y * grid.z && !*problem; i++) {
    block.index = {unsigned(i % grid.x), unsigned(i / grid.x % grid.y), unsigned(i / grid.x / grid.y)};
    run_block(count, backwards ^= true);
  }
  body = nullptr;
  if (!*problem) return nullptr;
  for (Thread& thread : threads) thread.started = false;
  return problem;
}
