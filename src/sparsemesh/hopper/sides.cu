// Finds out which half of L2 each multiprocessor is wired to. An atomic goes to the half that owns its address, and
// takes far longer from the other one. The method is Arun Demeure's (QuickRunCUDA, 2025).
#include "ptx.cuh"

constexpr int MOST = 1024, TRIES = 32;

extern "C" {
__device__ char found[MOST];  // A wrong entry costs speed only, so anyone may read these at any time.
__device__ int cycles[MOST], target, finished;

// One thread a block times the atomic. The last to finish splits the times halfway between the extremes.
__global__ void sides() {
  wait_for_earlier_kernel();
  int least = 1 << 30;
  for (int attempt = 0; attempt < TRIES; ++attempt) {
    __nanosleep((blockIdx.x * 97 + attempt * 613) % 2048);  // Out of step, so as not to queue behind each other.
    u32 began = clock();
    int always_zero = atomicAdd(&target, 2) % 2;
    if (always_zero == 0) least = min(least, int((u32)clock() - began));
  }
  cycles[multiprocessor()] = least;
  __threadfence();
  if (atomicAdd(&finished, 1) != gridDim.x - 1) return;
  __threadfence();
  int low = 1 << 30, high = 0;
  for (int time : cycles) {
    if (time > 0) low = min(low, time), high = max(high, time);
  }
  for (int at = 0; at < MOST; ++at) found[at] = 2 * cycles[at] > low + high;
}
}
