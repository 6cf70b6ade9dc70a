// What goes with wgmma. The instruction itself is in a header that wgmma.py generates.
#pragma once
#include "layouts.cuh"

inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Returns once only so many of the last committed groups still run.
template <int RUNNING = 0>
void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(RUNNING) : "memory"); }

// Keeps the compiler from reading an accumulator before the wait that comes ahead of this.
template <int COUNT>
void fence_accumulator(float (&values)[COUNT]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value)::"memory");
}

// Keeps it from computing an operand after the `wgmma_fence` that follows this.
inline void fence_fragment(u32 (&values)[4]) {
#pragma unroll
  for (u32& value : values) asm volatile("" : "+r"(value)::"memory");
}

// The reverse of `stmatrix`.
template <bool TRANSPOSE = false>
void ldmatrix(u32 (&to)[4], u32 row) {
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
  }
}

// Writes four 8 x 8 matrices of 16-bit values that a warp holds as MMA fragments.
// Lane i gives the address of row i % 8 of matrix i / 8.
template <bool TRANSPOSE>
void stmatrix(u32 row, u32 a, u32 b, u32 c, u32 d) {
  if constexpr (TRANSPOSE) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(row), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  }
}
