// What goes with wgmma. The instruction itself is in a header that wgmma.py generates.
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

inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

inline void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from reading an accumulator before the wait that comes ahead of this.
template <int COUNT>
void pin(float (&values)[COUNT]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

// Writes four 8 x 8 matrices of 16-bit values that a warp holds as MMA fragments.
// Lane i gives the address of row i % 8 of matrix i / 8.
template <bool TRANSPOSE>
void store_matrices(u32 row, u32 a, u32 b, u32 c, u32 d) {
  if constexpr (TRANSPOSE) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  }
}
