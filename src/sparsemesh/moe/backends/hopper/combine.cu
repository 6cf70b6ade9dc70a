// Sums each token's rows in float32, always in the order of its choices. A thread takes eight columns of one token.
// It is triton/permute.py's combine again, since launching a Triton kernel takes the host as long as three of these.
#include "numbers.cuh"

constexpr int BATCH = TOP_K < 10 ? TOP_K : 10;  // rows in flight

struct Combine {
  const Element* rows;
  const int* row_of_slot;
  Out* out;
  alignas(8) u32 width, blocks_each;
  const RoutingWeight* weights;  // null for a plain sum
  // If these are given, a token's first block also sums its routing weights' gradient from [rows, parts] partial sums.
  const float* routing_partials;
  RoutingWeight* routing_gradients;
  alignas(8) u32 parts;
};
static_assert(sizeof(Combine) == 8 * ARGUMENT_WORDS);

extern "C" __global__ void __launch_bounds__(128, 6) combine(const __grid_constant__ Combine job) {
  u32 token = blockIdx.x / job.blocks_each, thread = blockIdx.x % job.blocks_each * blockDim.x + threadIdx.x;
  if (threadIdx.x == 0) prefetch_line(job.row_of_slot + token * TOP_K);  // The GEMMs may have pushed them out of L2.
  if (threadIdx.x == 0 && job.weights) prefetch_line(job.weights + token * TOP_K);
  wait_for_earlier_kernel();

  if (8 * thread < job.width) {
    const Element* columns = job.rows + 8 * thread;
    float total[8] = {};
#pragma unroll 1
    for (int first = 0; first < TOP_K; first += BATCH) {
      int rows[BATCH], slot = token * TOP_K + first;
      Eight<Element> values[BATCH];
#pragma unroll
      for (int at = 0; at < BATCH; ++at) rows[at] = first + at < TOP_K ? job.row_of_slot[slot + at] : -1;
#pragma unroll
      for (int at = 0; at < BATCH; ++at) {
        values[at] = rows[at] < 0 ? Eight<Element>{} : Eight<Element>::streamed(columns + (u64)rows[at] * job.width);
      }
#pragma unroll
      for (int at = 0; at < BATCH; ++at) {
        // The weight of "no expert" may be anything, NaN included.
        float weight = job.weights && rows[at] >= 0 ? (float)job.weights[slot + at] : 1;
#pragma unroll
        for (int column = 0; column < 8; ++column) total[column] = fmaf(weight, values[at][column], total[column]);
      }
    }
    store_eight(job.out + (u64)token * job.width + 8 * thread, total);
  }

  if (!job.routing_gradients || thread >= blockDim.x) return;
  for (int slot = token * TOP_K + thread; slot < (token + 1) * TOP_K; slot += blockDim.x) {
    float total = 0;
    if (int row = job.row_of_slot[slot]; row >= 0) {
#pragma unroll 4
      for (int part = 0; part < job.parts; ++part) total += job.routing_partials[(u64)row * job.parts + part];
    }
    job.routing_gradients[slot] = rounded<RoutingWeight>(total);
  }
}
