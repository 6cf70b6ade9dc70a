// Signals between ranks, each of which is a thread or a process of its own.
#pragma once
#include <time.h>

#include "ptx.cuh"

inline void publish(u64* word, u64 value) { __atomic_store_n(word, value, __ATOMIC_RELEASE); }
inline u64 observe(const u64* word) { return __atomic_load_n(word, __ATOMIC_ACQUIRE); }

inline i64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000ll + now.tv_nsec;
}

inline void back_off() {
  timespec pause{0, 500'000};
  if (lane() == 0) nanosleep(&pause, nullptr);
}
