// What a kernel sees of the emulator.
#pragma once

struct Index { unsigned x, y, z; };
struct Block { Index thread, index, grid; void* shared; };
struct Offer { unsigned words[4]; };
struct Span { const char *begin, *end; };

extern Block block;

void meet_block();
// Returns what each lane offered.
const Offer* meet_warp(Offer offer);
unsigned warp_ballot(bool vote);
void warp_mma(float* c, Offer offer, bool b_by_rows);
// Returns what went wrong, or null. The kernel may touch `spans`, its shared memory and its stack.
const char* run_grid(void (*kernel)(), Index grid, int threads, unsigned long shared, const Span* spans, int count);
