// For few tokens: the sort, the first GEMM and the activation.
// A block takes a range of one group's columns. The grid is for as many groups as there can be, so its last blocks
// mostly find none, while the GPU has room for them.
#include "activation.cuh"
#include "skinny.cuh"

struct Up {
  Slots slots;
  Matrix matrix;
  const Element* x;
  i64 x_stride;
  Element *pre, *hidden;  // contiguous, by row. `pre` is null if backward will not need it.
  int *offsets, *slot_of_row, *row_of_slot;
  int* arrivals;  // skinny_down.cu's counters, which get their zeros here
  alignas(8) int counters;
};
static_assert(sizeof(Up) == 8 * ARGUMENT_WORDS);

extern "C" __global__ void __launch_bounds__(THREADS, 4) skinny_up(const __grid_constant__ Up job) {
  auto& shared = dynamic_shared<Shared>();
  wait_for_earlier_kernel();
  admit_next_kernel();  // Only now, since that one reads the indices and its weights before it waits.
  Histogram& histogram = shared.histogram;
  histogram.fill(job.slots);
  if (blockIdx.x == 0) {  // This one has no group.
    if (threadIdx.x < 32) histogram.write_offsets(job.slots, job.offsets);
    for (int at = threadIdx.x; at < job.counters; at += THREADS) job.arrivals[at] = 0;
    return;
  }
  u32 blocks_each = ceil_div(job.matrix.size_m, COLUMNS), m = (blockIdx.x - 1) % blocks_each * COLUMNS;
  Group group = histogram.find(job.slots, (blockIdx.x - 1) / blocks_each);
  bool is_routed = group.expert < job.slots.experts;
  if (m == 0 && threadIdx.x < group.count) {
    int slot = histogram.members[threadIdx.x], row = group.first_row + threadIdx.x;
    job.row_of_slot[slot] = is_routed ? row : -1;
    if (is_routed) job.slot_of_row[row] = slot;
  }
  if (!is_routed) return;
  auto token_of = [&](int member) { return job.x + u32(histogram.members[member]) / TOP_K * job.x_stride; };
  SkinnyGemm<>(job.matrix, shared, group, m, token_of).template run<false>();

  constexpr int UNITS = GATED ? HEIGHT / 2 : HEIGHT, LANES = UNITS / 8, COLUMNS_EACH = INTERLEAVED ? 2 : 1;
  int member = threadIdx.x / LANES, inside = threadIdx.x % LANES * 8;
  int unit = m / COLUMNS_EACH + inside, units = job.matrix.size_m / COLUMNS_EACH;
  if (member >= group.count || unit >= units) return;
  i64 row = group.first_row + member;
  Pre values = Pre::staged(shared.results[member], inside, UNITS);
  values.store_if(job.pre + row * (1 + GATED) * units, unit, units, job.pre);
  float results[8];
#pragma unroll
  for (int at = 0; at < 8; ++at) results[at] = values.activated(at).value;
  store_eight(job.hidden + row * units + unit, results);
}
