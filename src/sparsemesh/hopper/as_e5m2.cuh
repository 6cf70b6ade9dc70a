// MXFP4 as the 8-bit operand of an MMA.
//
// The scales go into the codes. e5m2 holds a weight as it is under any scale from 2^-13 to 2^13, and a checkpoint has
// few others. Where 32 x 128 weights (M by K) have one, all their scales move until the largest is 2^13, and a `factor`
// on the sum makes up for that. A scale that is then under 2^-13 counts as that.
#pragma once
#include "decoding.cuh"

// What the MMAs' sum must be multiplied by.
struct Factor {
  float value;
  bool may_matter;  // It is the same in the whole warp, and if not set, the value is 1.
};

struct AsE5m2 {
  static constexpr u32 LOW = 0x72706c00, HIGH = 0x7a787674;  // the eight magnitudes, under the LARGEST scale
  static constexpr u32 SIGNS = 0x80808080, SMALLEST = 127 - 13, LARGEST = 127 + 13;
  Factor factor;
  u32 scales[4];  // this lane's, from SMALLEST to LARGEST

  // Whether all the warp's are from SMALLEST to LARGEST.
  template <int COUNT>
  static __forceinline__ bool are_ordinary(const u32 (&own)[COUNT]) {
    u32 furthest = 0;
#pragma unroll
    for (u32 scale : own) furthest = max(scale - SMALLEST, furthest);
    return __all_sync(ALL_LANES, furthest <= LARGEST - SMALLEST);
  }

  // The whole warp calls this, each lane with four of the 128 scales.
  __forceinline__ void take_scales(const u32 (&own)[4], bool known_ordinary = false) {
#pragma unroll
    for (int at = 0; at < 4; ++at) scales[at] = own[at];
    factor = {1, !known_ordinary};
    if (__builtin_expect(known_ordinary, true) || are_ordinary(own)) return;
    u32 largest = __reduce_max_sync(ALL_LANES, max(max(own[0], own[1]), max(own[2], own[3])));
    factor.value = Fp8::from_e8m0(largest) * 0x1p-13f;
#pragma unroll
    for (u32& scale : scales) scale = LARGEST - min(largest - scale, LARGEST - SMALLEST);
  }

  // A byte for each of the `scales`: what it takes off an e5m2 under the LARGEST.
  u32 depths() const {
    return 4 * (LARGEST * 0x01010101 - scales[0] - (scales[1] << 8) - (scales[2] << 16) - (scales[3] << 24));
  }

  // The magnitudes that one of the `scales` allows.
  struct Table {
    u32 low, high;
    u32 ones = 0x01010101 + threadIdx.y;  // That is 0, but ptxas would load a constant anew for each use.

    Table(u32 scale) : low((LOW | SIGNS) + (scale - LARGEST) * 0x04040400),
                       high((HIGH | SIGNS) + (scale - LARGEST) * 0x04040404) {}

    // The four codes in a half of a word. A negative one picks a zero among the ones.
    u32 look_up(u32 eight, int half) const {
      u32 places = eight & 0x77777777;
      return pick_bytes(low, high, half ? upper_half(places) : places) -
             pick_bytes(ones, ones, eight >> 16 * half) * 0x80;
    }
  };
};
