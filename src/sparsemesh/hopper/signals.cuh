// Words in global memory by which kernels on different GPUs signal each other.
#pragma once
#include "ptx.cuh"

// Whoever reads this value with `observe` also sees all that this thread has written, or has seen through a barrier.
inline void publish(u64* word, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

inline u64 observe(const u64* word) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

inline i64 nanoseconds() {
  i64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// Between two looks at a word.
inline void back_off() { __nanosleep(256); }
