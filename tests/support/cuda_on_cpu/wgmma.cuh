// The tensor cores, with the layouts of the PTX manual. An MMA reads shared memory only once it is waited for, which
// is the worst moment for whoever has given the memory away.
#pragma once
#include <array>

#include "layouts.cuh"

inline void wgmma_fence() { __syncwarp(); }
inline void wgmma_commit() {
  current->last_group = current->mmas.queued.size() - current->committed;
  current->committed = current->mmas.queued.size();
}

template <int RUNNING = 0>
void wgmma_wait() {
  static_assert(RUNNING <= 1);
  __syncwarp();
  current->committed = current->last_group *= RUNNING;
  current->mmas.finish(current->committed);
  __syncwarp();
}

inline void fence_fragment(u32 (&)[4]) {}
inline u32 in_place(u32 descriptor) { return descriptor; }

template <int COUNT>
void fence_accumulator(float (&)[COUNT]) {}

template <class Value>
using Terms = std::array<float, MMA_K_BYTES / sizeof(Value)>;

// The terms of row `side` of A, or of column `side` of B.
template <class Value, bool MN_MAJOR>
Terms<Value> terms_of(u32 lower, u32 side) {
  static_assert(sizeof(Value) == 2 || (sizeof(Value) == 1 && !MN_MAJOR), "no wgmma for these operand types");
  u64 descriptor = whole_descriptor(lower);
  u32 start = descriptor % 0x4000 * 16, panel = (descriptor >> 16) % 0x4000 * 16;
  u32 group = (descriptor >> 32) % 0x4000 * 16;
  Terms<Value> terms;
  for (u32 term = 0; term < terms.size(); ++term) {
    u32 row = MN_MAJOR ? term : side, column = MN_MAJOR ? side : term;
    u32 address = start + column / 64 * panel + row / 8 * group + row % 8 * 128 + column % 64 * sizeof(Value);
    terms[term] = *in_shared<Value>(swizzled(address));
  }
  return terms;
}

template <class B, bool B_MN_MAJOR, int COUNT>
void accumulate(float (&acc)[COUNT], const Terms<B> (&rows)[2], u32 b, bool add) {
  for (int at = 0; at < COUNT / 2; ++at) {
    Terms<B> column = terms_of<B, B_MN_MAJOR>(b, at / 2 * 8 + lane() % 4 * 2 + at % 2);
    for (int half = 0; half < 2; ++half) {
      float& sum = acc[at / 2 * 4 + 2 * half + at % 2];
      sum = std::inner_product(column.begin(), column.end(), rows[half].begin(), add ? sum : 0.0);
    }
  }
}

template <class A, class B, bool A_MN_MAJOR, bool B_MN_MAJOR, int COUNT>
void wgmma(float (&acc)[COUNT], u32 a, u32 b, bool add) {
  current->mmas.push_back([=, &acc] {
    u32 row = current->thread % 128 / 32 * 16 + lane() / 4;
    accumulate<B, B_MN_MAJOR>(acc, {terms_of<A, A_MN_MAJOR>(a, row), terms_of<A, A_MN_MAJOR>(a, row + 8)}, b, add);
  });
}

template <class A, class B, bool B_MN_MAJOR, int COUNT>
void wgmma(float (&acc)[COUNT], const u32 (&a)[4], u32 b, bool add) {
  Terms<A> rows[2];
  for (int matrix = 0; matrix < 4; ++matrix) {
    auto values = reinterpret_cast<const A*>(exchange(a[matrix]) + lane() / 4 * 4);
    std::copy_n(values, 16 / sizeof(A), rows[matrix % 2].begin() + matrix / 2 * 16 / sizeof(A));
  }
  current->mmas.push_back([=, &acc] { accumulate<B, B_MN_MAJOR>(acc, rows, b, add); });
}

template <class Number>
void mma(float (&acc)[4], const u32 (&a)[4], u32 early, u32 late) {
  Terms<Number> rows[2], columns[2];
  auto take = [](const u32* lanes, int quad, float* to) {
    std::copy_n(reinterpret_cast<const Number*>(lanes + 4 * quad), 8, to);
  };
  for (int matrix = 0; matrix < 4; ++matrix) take(exchange(a[matrix]), lane() / 4, &rows[matrix % 2][matrix / 2 * 8]);
  for (int half = 0; half < 2; ++half) {
    const u32* lanes = exchange(half ? late : early);
    for (int at = 0; at < 2; ++at) take(lanes, lane() % 4 * 2 + at, &columns[at][8 * half]);
  }
  for (int at = 0; at < 4; ++at) {
    acc[at] = std::inner_product(columns[at % 2].begin(), columns[at % 2].end(), rows[at / 2].begin(), 0.0 + acc[at]);
  }
}

template <bool TRANSPOSE = false>
void ldmatrix(u32 (&to)[4], u32 row) {
  const u32* rows = exchange(row);
  for (int matrix = 0; matrix < 4; ++matrix) {
    to[matrix] = 0;
    for (int half = 0; half < 2; ++half) {
      int down = lane() / 4, along = lane() % 4 * 2 + half;
      if (TRANSPOSE) std::swap(down, along);
      to[matrix] |= u32(in_shared<unsigned short>(rows[8 * matrix + down], 16)[along]) << 16 * half;
    }
  }
}

template <bool TRANSPOSE>
void stmatrix(u32 row, u32 a, u32 b, u32 c, u32 d) {
  const u32 *rows = exchange(row), from[] = {a, b, c, d};
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (int half = 0; half < 2; ++half) {
      int down = lane() / 4, along = lane() % 4 * 2 + half;
      if (TRANSPOSE) std::swap(down, along);
      in_shared<unsigned short>(rows[8 * matrix + down], 16)[along] = from[matrix] >> 16 * half;
    }
  }
}
