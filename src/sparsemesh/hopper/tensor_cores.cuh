// What goes with wgmma, and a warp's own MMA. wgmma itself is in a header that wgmma.py generates.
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

// Keeps it from working out a loop's descriptors ahead of the loop, where each would take two registers.
inline u32 in_place(u32 descriptor) {
  asm volatile("" : "+r"(descriptor));
  return descriptor;
}

// One warp's MMA of 16 x 16 by 16 x 8. Its fragments are those of a warp of wgmma with A in registers.
template <class Number>
void mma(float (&acc)[4], const u32 (&a)[4], u32 early, u32 late) {
#define MMA(TYPE)                                                                                         \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"                              \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                            \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(early), "r"(late))
  if constexpr (IS_SAME<Number, Bfloat16>) MMA("bf16");
  else MMA("f16");
#undef MMA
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
