// The tokens' choices, for kernels that read them unsorted.
#pragma once
#include "ptx.cuh"

struct Slots {
  const Index* indices;
  alignas(8) int count;
  alignas(8) int experts;

  // "No expert" sorts last.
  int expert_of(int slot) const {
    Index index = slot < count ? __ldcg(indices + slot) : -1;
    return sizeof(Index) == 8 ? min(u64(index), u64(experts)) : min(u32(index), u32(experts));
  }
};
