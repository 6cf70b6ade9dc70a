// Sparse attention's forward pass: a persistent kernel, in which each tile of keys passes through three roles.
//
//   1 warpgroup gathers     rows of the cache into one of three stages
//   1 warpgroup weighs      them against 64 heads of one query, and does the softmax
//   2 warpgroups average    the values by those shares
//
// So the averagers' product can run on the tensor cores during the weigher's softmax, while a third tile arrives. Two
// thirds of the query live in the weigher's registers, and a tile has 48 keys: that is what leaves room for three.
#include "average.cuh"
#include "gather.cuh"
#include "weigh.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) attend(const __grid_constant__ Attention job) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].init(FILLERS);
    shared.weighed[threadIdx.x].init(4);
    shared.emptied[threadIdx.x].init(8);
  }
  __syncthreads();
  admit_next_kernel();
  wait_for_earlier_kernel();

  int warp = from_lane<int>(threadIdx.x / 32, 0);
  if (warp < 4) {
    shrink_registers<40>();
    Gatherer{{shared}}.run(job);
  } else if (warp < 8) {
    grow_registers<152>();
    Weigher{shared}.run(job);
  } else {
    grow_registers<160>();
    Averager{shared, warp / 4 % 2 * VALUE_DIM / 2}.run(job);
  }
}
