// Puts rows in the order that a 4-bit matrix's forward wants: of every 32 columns, place 8 j + i gets column 4 i + j.
// A thread takes 32 columns, so `to` may be `from`.
#include "numbers.cuh"

struct Permute {
  const uint4* from;
  uint4* to;
  u64 from_stride, groups;  // in vectors of 16 bytes, and all the groups of 32 columns
  alignas(8) u32 groups_each;
};
static_assert(sizeof(Permute) == 8 * ARGUMENT_WORDS);

extern "C" __global__ void __launch_bounds__(128) permute(const __grid_constant__ Permute job) {
  u32 group = blockIdx.x * blockDim.x + threadIdx.x;
  wait_for_earlier_kernel();
  admit_next_kernel();
  if (group >= job.groups) return;

  const uint4* from = job.from + group / job.groups_each * job.from_stride + group % job.groups_each * 4;
  uint4 given[4] = {from[0], from[1], from[2], from[3]};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    auto pair = [&](uint4 v) { return __byte_perm(j < 2 ? v.x : v.y, j < 2 ? v.z : v.w, j % 2 ? 0x7632 : 0x5410); };
    job.to[4 * u64(group) + j] = {pair(given[0]), pair(given[1]), pair(given[2]), pair(given[3])};
  }
}
