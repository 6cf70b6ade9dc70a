// Counters in global memory, by which kernels that overlap on one GPU hand memory to each other.
#pragma once
#include "barrier.cuh"

// Whoever sees this in `wait_for_count` comes after all that this thread has done, or has seen through a barrier.
inline void add_to_count(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// The count must stay there until this thread is done. TMA's reads come after the wait too.
inline void wait_for_count(const u32* counter, u32 wanted) {
  for (Timeout limit;; limit.poll()) {
    u32 count;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    if (count == wanted) break;
  }
  asm volatile("fence.proxy.async.global;" ::: "memory");
}
