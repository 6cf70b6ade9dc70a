// Puts rows' columns in the ORDER that the forward of a quantized matrix wants.
// A warp takes 32 pieces of 32 columns, and reads them before it writes, so `to` may be `from`.
#include "column_order.cuh"

struct Permute {
  const uint4* from;
  uint4* to;
  u64 from_stride, pieces;  // in vectors of 16 bytes, and all the pieces of 32 columns
  alignas(8) u32 pieces_each;
  // With several CHUNKS, only one's rows are taken, or with a TOP_K their tokens. The others' may not be there yet.
  const int* offsets;
  const int* slot_of_row;
  alignas(8) int groups, chunk;
  alignas(8) int independent;  // of the kernel ahead, which admits this one only once all before it have ended

  bool is_in_chunk(int row) const {
    int low = 0, high = groups + 1;
    while (high - low > 1) (offsets[(low + high) / 2] <= row ? low : high) = (low + high) / 2;
    return low < groups && low % CHUNKS == chunk;
  }
};
static_assert(sizeof(Permute) == 8 * ARGUMENT_WORDS);

// Vector `j` of a piece.
inline uint4 permuted(const uint4 (&given)[4], int j) {
  if constexpr (ORDER != TWO_PAIRS) {
    auto pair = [&](uint4 eight) { return pair_of<ORDER>(eight, j); };
    return {pair(given[0]), pair(given[1]), pair(given[2]), pair(given[3])};
  }
  uint4 one = j < 2 ? given[0] : given[2], other = j < 2 ? given[1] : given[3];
  return j % 2 ? uint4{one.y, one.w, other.y, other.w} : uint4{one.x, one.z, other.x, other.z};
}

// Four lanes share a piece, so that each store fills whole sectors.
extern "C" __global__ void __launch_bounds__(128) permute(const __grid_constant__ Permute job) {
  u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  // The end of this kernel must mean the end of all before it. One warp sees to that.
  if (!job.independent || thread < 32) wait_for_earlier_kernel();
  admit_next_kernel();

  uint4 *places[4], results[4];
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    u32 piece = thread - lane() + 8 * at + lane() / 4, row = piece / job.pieces_each, column = piece % job.pieces_each;
    bool is_own = piece < job.pieces && (CHUNKS == 1 || job.is_in_chunk(row));
    if constexpr (TOP_K > 0) row = is_own ? job.slot_of_row[row] / TOP_K : 0;
    const uint4* from = job.from + row * job.from_stride + 4 * column;
    uint4 given[4];
#pragma unroll
    for (int vector = 0; vector < 4; ++vector) given[vector] = is_own ? from[vector] : uint4{};
    results[at] = permuted(given, lane() % 4);
    places[at] = is_own ? job.to + 4 * (u64(row) * job.pieces_each + column) + lane() % 4 : nullptr;
  }
  __syncwarp();
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    if (places[at]) *places[at] = results[at];
  }
}
