// MXFP4 as the 8-bit operand of an MMA.
//
// The scales go into the codes, relative to the largest of 32 x 128 weights (M by K), whose `factor` multiplies the
// sum. e5m2 has the range for that: under the largest scale a code stands for 2^13 times its value, and it stays exact
// under one that is 2^26 smaller. A scale further down counts as that one.
#pragma once
#include "decoding.cuh"

struct AsE5m2 {
  static constexpr u32 LOW = 0x72706c00, HIGH = 0x7a787674;  // the eight magnitudes
  static constexpr u32 SIGNS = 0x80808080, DEEPEST = 26;
  float factor;
  u32 depths = 0;  // A byte for each of this lane's scales: what to take off an e5m2 for it.

  // The whole warp calls this, each lane with four of the 128 scales.
  __forceinline__ void take_scales(const u32 (&own)[4]) {
    u32 largest = __reduce_max_sync(ALL_LANES, max(max(own[0], own[1]), max(own[2], own[3])));
    factor = Fp8::from_e8m0(largest) * 0x1p-13f;
#pragma unroll
    for (int at = 0; at < 4; ++at) depths += min(largest - own[at], DEEPEST) * (4 << 8 * at);
  }

  // The magnitudes that one scale allows, which is that of a `byte` of some lane's depths.
  struct Table {
    u32 low, high;
    u32 ones = 0x01010101 + threadIdx.y;  // That is 0, but ptxas would load a constant anew for each use.

    Table(u32 depths, int byte) {
      u32 depth = pick_bytes(depths, 0, 0x4440 + byte);
      low = (LOW | SIGNS) - depth * 0x01010100, high = (HIGH | SIGNS) - depth * 0x01010101;
    }

    // The four codes in a half of a word. A negative one picks a zero among the ones.
    u32 look_up(u32 eight, int half) const {
      return pick_bytes(low, high, (eight & 0x77777777) >> 16 * half) -
             pick_bytes(ones, ones, eight >> 16 * half) * 0x80;
    }
  };
};
