// Sparse attention's forward pass: a persistent kernel, in which each tile of keys passes through three roles.
//
//   1 producer warpgroup    gathers rows of the KV cache into one of three stages
//   1 softmax warpgroup     multiplies them by 64 heads of one query, and takes the online softmax
//   2 output warpgroups     multiply those probabilities by the values
//
// So P V can run on the tensor cores during the next tile's softmax, while a third tile arrives. Two thirds of the
// query live in the softmax warpgroup's registers, and a tile has 48 keys: that is what leaves room for three.
#include "output.cuh"
#include "gather.cuh"
#include "softmax.cuh"

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) attend(const __grid_constant__ Attention job) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(PRODUCER_ARRIVALS);
    shared.probs_ready[threadIdx.x].init(4);
    shared.empty[threadIdx.x].init(8);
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
    SoftmaxConsumer{shared}.run(job);
  } else {
    grow_registers<160>();
    OutputConsumer{shared, warp / 4 % 2 * VALUE_DIM / 2}.run(job);
  }
}
