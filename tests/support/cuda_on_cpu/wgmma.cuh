// The tensor cores, with the layouts of the PTX manual. A product reads shared memory only once it is waited for, which
// is the worst moment for whoever has given the memory away.
#pragma once
#include <array>

#include "layouts.cuh"
#include "numbers.cuh"

inline void begin_products() { __syncwarp(); }
inline void commit_products() {}

inline void wait_for_products() { __syncwarp(), current->products.finish(), __syncwarp(); }

template <int COUNT>
void pin(float (&)[COUNT]) {}

using Terms = std::array<float, 16>;

// The 16 terms of row `side` of A, or of column `side` of B.
template <bool ACROSS>
Terms terms_of(u32 lower, u32 side) {
  u64 descriptor = whole_descriptor(lower);
  u32 start = descriptor % 0x4000 * 16, panel = (descriptor >> 16) % 0x4000 * 16;
  u32 group = (descriptor >> 32) % 0x4000 * 16;
  Terms terms;
  for (u32 term = 0; term < 16; ++term) {
    u32 row = ACROSS ? term : side, column = ACROSS ? side : term;
    u32 address = start + column / 64 * panel + row / 8 * group + row % 8 * 128 + column % 64 * 2;
    terms[term] = *in_shared<Element>(swizzled(address));
  }
  return terms;
}

template <bool B_ACROSS, int COUNT>
void accumulate(float (&total)[COUNT], const Terms (&rows)[2], u32 b, bool add) {
  for (int at = 0; at < COUNT / 2; ++at) {
    Terms column = terms_of<B_ACROSS>(b, at / 2 * 8 + lane() % 4 * 2 + at % 2);
    for (int half = 0; half < 2; ++half) {
      float& sum = total[at / 2 * 4 + 2 * half + at % 2];
      sum = std::inner_product(column.begin(), column.end(), rows[half].begin(), add ? sum : 0.0);
    }
  }
}

template <bool A_ACROSS, bool B_ACROSS, int COUNT>
void wgmma(float (&total)[COUNT], u32 a, u32 b, bool add) {
  current->products.push_back([=, &total] {
    u32 row = current->thread % 128 / 32 * 16 + lane() / 4;
    accumulate<B_ACROSS>(total, {terms_of<A_ACROSS>(a, row), terms_of<A_ACROSS>(a, row + 8)}, b, add);
  });
}

template <bool B_ACROSS, int COUNT>
void wgmma(float (&total)[COUNT], const u32 (&a)[4], u32 b, bool add) {
  Terms rows[2];
  for (int matrix = 0; matrix < 4; ++matrix) {
    auto eight = reinterpret_cast<const Element*>(exchange(a[matrix]) + lane() / 4 * 4);
    std::copy_n(eight, 8, rows[matrix % 2].begin() + matrix / 2 * 8);
  }
  current->products.push_back([=, &total] { accumulate<B_ACROSS>(total, rows, b, add); });
}

inline void load_matrices(u32 (&to)[4], u32 row) {
  const u32* rows = exchange(row);
  for (int matrix = 0; matrix < 4; ++matrix) to[matrix] = in_shared<u32>(rows[8 * matrix + lane() / 4], 16)[lane() % 4];
}

template <bool TRANSPOSE>
void store_matrices(u32 row, u32 a, u32 b, u32 c, u32 d) {
  const u32 *rows = exchange(row), from[] = {a, b, c, d};
  for (int matrix = 0; matrix < 4; ++matrix) {
    for (int half = 0; half < 2; ++half) {
      int down = lane() / 4, along = lane() % 4 * 2 + half;
      if (TRANSPOSE) std::swap(down, along);
      in_shared<unsigned short>(rows[8 * matrix + down], 16)[along] = from[matrix] >> 16 * half;
    }
  }
}
