// Puts rows' columns in the ORDER that the forward of a quantized matrix wants.
// A warp takes pieces of 32 columns, or of a packed row 128, and reads them before it writes,
// so `to` may be `from`.
#include "chunk_rows.cuh"
#include "column_order.cuh"

constexpr int VECTORS = ORDER == QUARTERS ? 8 : 4;  // of a piece

struct Permute {
  const uint4* from;
  uint4* to;
  u64 from_stride, pieces;  // in vectors of 16 bytes, and all the pieces
  alignas(8) u32 pieces_each, permuted_each;  // Those after them are a packed row's scales.
  ChunkRows own_rows;  // Only those are taken, or with a TOP_K their tokens.
  const int* slot_of_row;
  alignas(8) int independent;  // of the kernel ahead, which admits this one only once all before it have ended
};
static_assert(sizeof(Permute) == 8 * ARGUMENT_WORDS);

// Vector `j` of a piece. In QUARTERS, it is given every second vector of it.
inline uint4 permuted(const uint4 (&given)[4], int j) {
  if constexpr (ORDER != TWO_PAIRS) {
    auto pair = [&](uint4 eight) { return pair_of<ORDER>(eight, j % 4); };
    return {pair(given[0]), pair(given[1]), pair(given[2]), pair(given[3])};
  }
  uint4 one = j < 2 ? given[0] : given[2], other = j < 2 ? given[1] : given[3];
  return j % 2 ? uint4{one.y, one.w, other.y, other.w} : uint4{one.x, one.z, other.x, other.z};
}

// A lane writes one vector of a piece, so that each store fills whole sectors.
extern "C" __global__ void __launch_bounds__(128) permute(const __grid_constant__ Permute job) {
  u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
  // The end of this kernel must mean the end of all before it. One warp sees to that.
  if (!job.independent || thread < 32) wait_for_earlier_kernel();
  admit_next_kernel();

  uint4 *places[4], results[4];
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    u32 piece = (thread - lane()) / VECTORS * 4 + (32 * at + lane()) / VECTORS, own = lane() % VECTORS;
    u32 row = piece / job.pieces_each, column = piece % job.pieces_each;
    bool is_own = piece < job.pieces && job.own_rows.has(row);
    if constexpr (TOP_K > 0) row = is_own ? job.slot_of_row[row] / TOP_K : 0;
    const uint4* from = job.from + row * job.from_stride + VECTORS * column;
    uint4 given[4];
#pragma unroll
    for (int vector = 0; vector < 4; ++vector) given[vector] = is_own ? from[VECTORS / 4 * vector + own / 4] : uint4{};
    results[at] = ORDER == QUARTERS && is_own && column >= job.permuted_each ? from[own] : permuted(given, own);
    places[at] = is_own ? job.to + VECTORS * (u64(row) * job.pieces_each + column) + own : nullptr;
  }
  __syncwarp();
#pragma unroll
  for (int at = 0; at < 4; ++at) {
    if (places[at]) *places[at] = results[at];
  }
}
