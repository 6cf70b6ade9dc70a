// Where wgmma expects its operands, and where it leaves its result.
#pragma once
#include "numbers.cuh"

constexpr int SWIZZLE_BYTES = 128;  // one row of an operand in shared memory, and of a TMA box
constexpr int MMA_M = 64, MMA_K_BYTES = 32;

// Where wgmma finds an operand that lies in rows of SWIZZLE_BYTES, swizzled as TMA does it. Groups of eight rows follow
// each other. `panel_bytes` leads to the next SWIZZLE_BYTES of columns, and counts only for an MN-major operand.
// This is the lower word, which counts in units of 16 bytes. The upper one is always the same.
inline u32 smem_descriptor(u32 address, u32 panel_bytes) { return panel_bytes / 16 << 16 | (address & 0x3ffff) / 16; }

inline u64 whole_descriptor(u32 lower) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, GROUP_STRIDE = u64{8 * SWIZZLE_BYTES / 16} << 32;
  return SWIZZLE_128 | GROUP_STRIDE | lower;
}

// In a warpgroup's accumulator, a thread has this row and the one 8 below, and two of every 8 columns.
inline int accumulator_row() { return threadIdx.x / 32 % 4 * 16 + lane() / 4; }
inline int accumulator_column() { return lane() % 4 * 2; }

// Reduces the values of the four threads that share a row.
template <class Op>
float reduce_row(float value, Op op) {
  value = op(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return op(value, __shfl_xor_sync(ALL_LANES, value, 2));
}
