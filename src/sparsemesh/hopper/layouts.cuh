// Where wgmma expects its operands, and where it leaves its result.
#pragma once
#include "ptx.cuh"

// Where wgmma finds an operand that lies in rows of 128 bytes, swizzled as TMA does it. Groups of eight rows follow
// each other. `panel_bytes` leads to the next 64 columns, and counts only where the sum runs down the rows.
// This is the lower word, which counts in units of 16 bytes. The upper one is always the same.
inline u32 matrix_descriptor(u32 address, u32 panel_bytes) { return panel_bytes / 16 << 16 | (address & 0x3ffff) / 16; }

inline u64 whole_descriptor(u32 lower) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, GROUP_STRIDE = u64{1024 / 16} << 32;
  return SWIZZLE_128 | GROUP_STRIDE | lower;
}

// In a warpgroup's accumulator, a thread has this row and the one 8 below, and two of every 8 columns.
inline int own_row() { return threadIdx.x / 32 % 4 * 16 + lane() / 4; }
inline int own_column() { return lane() % 4 * 2; }

// Joins the values of the four threads that share a row.
template <class Join>
float over_row(float value, Join join) {
  value = join(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return join(value, __shfl_xor_sync(ALL_LANES, value, 2));
}
