// For few tokens: the sort, the first GEMM and the activation. There is a block for each slot and range of columns.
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

// The grid's first blocks have a thread for each offset.
inline void count_rows(const Up& job, int blocks) {
  int own = blockIdx.x * THREADS + threadIdx.x, lower = 0;
  for (int at = own; at < job.counters; at += blocks * THREADS) job.arrivals[at] = 0;
  for (int first = 0; first < job.slots.count; first += 32) {
    int theirs = job.slots.expert_of(first + lane());
#pragma unroll
    for (int source = 0; source < 32; ++source) lower += from_lane(theirs, source) < own;
  }
  if (own <= job.slots.experts) job.offsets[own] = lower;
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) skinny_up(const __grid_constant__ Up job) {
  auto& shared = dynamic_shared<Shared>();
  wait_for_earlier_kernel();
  admit_next_kernel();  // Only now, since that one reads the indices and its weights before it waits.
  int counting = job.slots.experts / THREADS + 1, blocks_each = ceil_div(job.matrix.size_m, COLUMNS);
  if (blockIdx.x < counting) return count_rows(job, counting);

  int slot = (blockIdx.x - counting) / blocks_each, m = (blockIdx.x - counting) % blocks_each * COLUMNS;
  Group group = job.slots.group_from(slot, shared.members, m == 0);
  bool is_routed = group.expert < job.slots.experts;
  if (m == 0 && threadIdx.x == 0) {
    job.row_of_slot[slot] = is_routed ? group.first_row : -1;
    if (is_routed) job.slot_of_row[group.first_row] = slot;
  }
  if (!is_routed || !group.leads) return;
  auto token_of = [&](int member) { return job.x + shared.members[member] / TOP_K * job.x_stride; };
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
