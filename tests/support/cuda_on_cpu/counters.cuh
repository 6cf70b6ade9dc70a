// Counters between kernels. Here those run one after another, so a wait must find its count there already.
#pragma once
#include "ptx.cuh"

inline void add_to_count(u32* counter) { ++*counter; }

inline void wait_for_count(const u32* counter, u32 wanted) {
  if (*counter != wanted) fail("a wait for another count than the earlier kernels leave");
}
