// Copies a quantized matrix to what fp8_swapped.cuh reads: codes of 8 bits with K innermost, in whole K tiles, and a
// float32 scale for each 32 x 32 of them. MXFP4's become e5m2. Backward's matrix is M_MAJOR, and is transposed.
//
// A block loads one slab, and its warps write what they would have given the MMAs. So a copy changes no result's bits.
#include "addresses.cuh"
#include "fp8_fragments.cuh"

struct Repack {
  TensorMap matrices[2];  // The second of a pair goes below the first.
  Scales scales[2];
  char* to;
  float* to_scales;
  alignas(8) u32 parts, m_tiles, slabs;  // The last two are those of a part.
  alignas(8) u32 size_m, size_k;         // of the copy
};
static_assert(sizeof(Repack) == ceil_div(ARGUMENT_WORDS, 8) * 64);

struct RepackStorage {
  Slab slab;
  char rows[BLOCK_M * SWIZZLE_BYTES];  // of one K tile, in the order of the accumulator's
  Barrier full;
};
static_assert(sizeof(RepackStorage) <= SHARED_BYTES);

inline void load_slab(const Repack& job, RepackStorage& shared, int expert, int part, int m, int k) {
  auto corner_of = [&](int box) -> Corner {
    if (M_MAJOR) return corner_in_backward(part, m, k, box);
    return {part, m + box * BOX_HEIGHT, k};
  };
  shared.slab.load(ExpertScales(job.scales, expert), shared.full, corner_of, [&] {
    if (!elect_one()) return;
    shared.full.arrive_expecting(BOXES * BOX_BYTES);
    load_boxes(job.matrices, expert, corner_of, shared.slab.codes, shared.full, EVICT_NORMAL);
  });
}

// Writes a warp's 32 x 128 codes. `to` is where the tile's first goes.
inline void write_codes(const Fp8Operand<1>& reader, RepackStorage& shared, int warp, char* to, u32 pitch) {
#pragma unroll
  for (int panel = 0; panel < PANELS; ++panel) {
    PanelOperand operand = reader.read(panel);
#pragma unroll
    for (int step = 0; step < K_STEPS; ++step) {
      u32 place = swizzled_place(32 * warp + 16 * panel + lane() % 16, 2 * step + lane() / 16);
      const u32(&four)[4] = operand.fragments[step];
      stmatrix<false>(shared_address(shared.rows) + place, four[0], four[1], four[2], four[3]);
    }
  }
  __syncwarp();
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    int row = 4 * at + lane() / 8, m = place_along_m(warp, at / 4, at / 2 % 2, row % 8);
    uint4 codes = *reinterpret_cast<const uint4*>(shared.rows + swizzled_place(32 * warp + row, lane() % 8));
    *reinterpret_cast<uint4*>(vectors_after(to, m * (pitch / 16) + lane() % 8)) = codes;
  }
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(BLOCK_M, 3) repack(const __grid_constant__ Repack job) {
  auto& shared = aligned_shared<RepackStorage>();
  if (threadIdx.x == 0) shared.full.init(SLAB_ARRIVALS), fence_barrier_init();
  __syncthreads();
  // Neighbouring blocks write along the same rows.
  int warp = from_lane(threadIdx.x / 32, 0), k = blockIdx.x % job.slabs * SLAB_K;
  int m = blockIdx.x / job.slabs % job.m_tiles * BLOCK_M, matrix = blockIdx.x / job.slabs / job.m_tiles;
  int expert = matrix / job.parts, part = matrix % job.parts;
  wait_for_earlier_kernel();
  admit_next_kernel();
  if (warp == 0) load_slab(job, shared, expert, part, m, k);

  const Scales& given = job.scales[0];
  int size_m = M_MAJOR ? given.columns : given.rows, size_k = M_MAJOR ? given.rows : given.columns;
  if (m + 32 * warp >= size_m) return;
  u64 first_row = u64(expert) * job.size_m + m + (M_MAJOR ? 0 : part * given.rows);
  Fp8Operand<1> reader(given, warp, M_MAJOR ? m : k);
  shared.full.wait(0);
#pragma unroll
  for (int k_tile = 0; k_tile < SLAB_K / BLOCK_K && k + k_tile * BLOCK_K < size_k; ++k_tile) {
    reader.turn_to(shared.slab, k_tile);
    u32 column = k + k_tile * BLOCK_K + (M_MAJOR ? part * given.rows : 0);
    write_codes(reader, shared, warp, job.to + first_row * job.size_k + column, job.size_k);
    if (lane() < 4) job.to_scales[((first_row / 32 + warp) * job.size_k + column) / 32 + lane()] = reader.factor.value;
  }
}
