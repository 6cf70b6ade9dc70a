// Rounds tokens to packed rows, with the codes in ORDER. A warp takes the same two blocks of columns, of TOKENS tokens.
#include "chunk_rows.cuh"
#include "packing.cuh"

struct Pack {
  const Element* from;
  E4m3* to;
  u64 from_stride, to_stride;
  alignas(8) u32 tokens, width;
  ChunkRows own_rows;
  alignas(8) int independent;  // of the kernel ahead, which admits this one only once all before it have ended
};
static_assert(sizeof(Pack) == 8 * ARGUMENT_WORDS);

extern "C" __global__ void __launch_bounds__(128) pack(const __grid_constant__ Pack job) {
  u32 warp = blockIdx.x * 4 + threadIdx.x / 32, warps_each = ceil_div(job.width, 256);
  // The end of this kernel must mean the end of all before it. One warp sees to that.
  if (!job.independent || warp == 0) wait_for_earlier_kernel();
  admit_next_kernel();

  u32 first = warp / warps_each * TOKENS, column = warp % warps_each * 256 + 8 * lane();
  auto is_inside = [&](int at) {
    return first + at < job.tokens && column < job.width && job.own_rows.has(first + at);
  };
  Eight<Element> values[TOKENS] = {};
#pragma unroll
  for (int at = 0; at < TOKENS; ++at) {
    if (is_inside(at)) values[at] = Eight<Element>::at(job.from + (first + at) * job.from_stride + column);
  }
#pragma unroll
  for (int at = 0; at < TOKENS; ++at) {
    E4m3* row = job.to + (first + at) * job.to_stride;
    store_packed<ORDER, 1, Element>({values[at]}, row, column, job.width, is_inside(at));
  }
}
