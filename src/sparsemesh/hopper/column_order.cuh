// The orders of B's columns beside a quantized A, in forward.
//
// Thread i of four gets neighbouring codes along K, where an MMA wants pairs that are 8 apart. A sum does not mind the
// order of its terms, so B is permuted to match: place 4 j + i has the pair that thread i decodes j-th.
#pragma once
#include "addresses.cuh"

enum ColumnOrder {
  AS_GIVEN,
  TWO_PAIRS,    // A thread has four neighbours of every 16 columns.
  FOUR_PAIRS,   // It has eight of every 32.
  SPLIT_PAIRS,  // Likewise, but pair j is columns j and j + 4 of those.
  QUARTERS,     // In FP8: it has 32 of every 128, which share a scale. There a place holds four values.
};

// Of eight neighbouring 16-bit values.
template <ColumnOrder ORDER>
u32 pair_of(uint4 eight, int j) {
  if (ORDER != SPLIT_PAIRS) return component(eight, j);
  return __byte_perm(j < 2 ? eight.x : eight.y, j < 2 ? eight.z : eight.w, j % 2 ? 0x7632 : 0x5410);
}
