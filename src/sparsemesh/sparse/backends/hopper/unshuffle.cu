// Puts the columns of dkv in order, and rounds them.
// Of every 16, fused_gradients.cu leaves pairs 0, 4, 1, 5, 2, 6, 3, 7.
#include "numbers.cuh"

struct Unshuffling {
  const float* values;
  Element* rounded;
  u64 vectors;  // of 16 bytes
};

extern "C" __global__ void __launch_bounds__(32 * WARPS) unshuffle(const __grid_constant__ Unshuffling job) {
  wait_for_earlier_kernel();
  uint4 found[THREAD_VECTORS];
  auto place = [](int step) { return (u64(blockIdx.x) * THREAD_VECTORS + step) * 32 * WARPS + threadIdx.x; };
#pragma unroll
  for (int step = 0; step < THREAD_VECTORS; ++step) {
    if (place(step) < job.vectors) found[step] = reinterpret_cast<const uint4*>(job.values)[place(step)];
  }
#pragma unroll
  for (int step = 0; step < THREAD_VECTORS; ++step) {
    Element* to = job.rounded + 4 * place(step) - lane() % 4 * 2;
    if (place(step) >= job.vectors) return;
    store_two(to, __uint_as_float(found[step].x), __uint_as_float(found[step].y));
    store_two(to + 8, __uint_as_float(found[step].z), __uint_as_float(found[step].w));
  }
}
