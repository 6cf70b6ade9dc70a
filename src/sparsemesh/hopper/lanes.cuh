// What the 32 lanes of a warp work out together. All of them must call these.
#pragma once
#include "ptx.cuh"

inline u32 warp_sum(u32 value) { return __reduce_add_sync(ALL_LANES, value); }

inline u32 inclusive_scan(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    u32 earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane() >= distance) value += earlier;
  }
  return value;
}

// Bit b of lane l becomes bit l of lane b. Each turn swaps the two off-diagonal quarters of ever smaller squares.
inline u32 transposed(u32 bits) {
#pragma unroll
  for (int side = 16; side; side /= 2) {
    u32 left = ALL_LANES / ((1 << side) + 1), kept = lane() & side ? ~left : left;
    u32 other = __shfl_xor_sync(ALL_LANES, bits, side);
    bits = (bits & kept) | (__funnelshift_l(other, other, lane() & side ? 32 - side : side) & ~kept);
  }
  return bits;
}
