// The tensor cores, with the layouts of the PTX manual. An MMA reads shared memory only once it is waited for, which
// is the worst moment for whoever has given the memory away.
#pragma once
#include "layouts.cuh"
#include "mma.h"

inline void wgmma_fence() { __syncwarp(); }

template <int RUNNING = 0>
void wgmma_wait() {
  static_assert(RUNNING <= 1);
  finish_mmas(RUNNING);
}

inline void fence_fragment(u32 (&)[4]) {}
inline u32 in_place(u32 descriptor) { return descriptor; }

template <int COUNT>
void fence_accumulator(float (&)[COUNT]) {}

template <class Value, bool MN_MAJOR>
MmaOperand operand_at(u32 lower) {
  static_assert(sizeof(Value) == 2 || (sizeof(Value) == 1 && !MN_MAJOR), "no wgmma for these operand types");
  return {&table_of<Value>(), whole_descriptor(lower), MN_MAJOR};
}

template <class A, class B, bool A_MN_MAJOR, bool B_MN_MAJOR, int COUNT>
void wgmma(float (&acc)[COUNT], u32 a, u32 b, bool add) {
  start_mma(acc, COUNT, operand_at<A, A_MN_MAJOR>(a), operand_at<B, B_MN_MAJOR>(b), add);
}

template <class A, class B, bool B_MN_MAJOR, int COUNT>
void wgmma(float (&acc)[COUNT], const u32 (&a)[4], u32 b, bool add) {
  start_mma(acc, COUNT, table_of<A>(), a, operand_at<B, B_MN_MAJOR>(b), add);
}

template <class Number>
void mma(float (&acc)[4], const u32 (&a)[4], u32 early, u32 late) {
  static_assert(sizeof(Number) == 2);
  warp_mma(acc, table_of<Number>(), a, early, late);
}

template <bool TRANSPOSE = false>
void ldmatrix(u32 (&to)[4], u32 row) { load_matrices(to, row, TRANSPOSE); }

template <bool TRANSPOSE>
void stmatrix(u32 row, u32 a, u32 b, u32 c, u32 d) { store_matrices(row, {a, b, c, d}, TRANSPOSE); }
