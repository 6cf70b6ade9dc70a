// Scores as integer keys, and the segment of a row that one warp keeps in its registers.
#pragma once
#include "ptx.cuh"

constexpr int BITS = IS_FLOAT16 ? 19 : 8 * sizeof(Score);  // that tell keys apart, from the top
constexpr int CHUNK = 32 * KEYS;
constexpr u32 SIGN = 0x80000000, NO_KEY = 0xffffffff;

// A lower key is a higher score. Both zeros get the same one, and what is not finite gets NO_KEY.
inline u32 key_of(u32 score) {
  u32 bits = negated_if_finite(IS_FLOAT16 ? from_float16(score) : score << (32 - 8 * sizeof(Score)));
  return bits ^ (int(bits) >> 31 | SIGN);
}

// The cluster's warps divide a row in order. A warp takes its segment a chunk at a time, in steps of 32 scores.
struct Segment {
  const Score* row;
  int first, end;
  u32 keys[KEYS];

  Segment(const Score* row, int length, int warp_in_cluster) : row(row) {
    int each = 32 * ceil_div(length, 32 * WARPS * CLUSTER);
    first = warp_in_cluster * each;
    end = min(first + each, length);
  }

  // If so, the keys stay from one pass to the next, and the row is read once.
  bool is_held() const { return end - first <= CHUNK; }

  void load(int chunk) {
    const Score* scores = row + chunk + lane();
    if (end - chunk >= CHUNK) {
#pragma unroll
      for (int step = 0; step < KEYS; ++step) keys[step] = scores[32 * step];
    } else {
      int left = end - chunk - lane();
#pragma unroll
      for (int step = 0; step < KEYS; ++step) keys[step] = 32 * step < left ? scores[32 * step] : NO_KEY;
    }
#pragma unroll
    for (u32& key : keys) key = key_of(key);
  }
};
