// For few tokens: the second GEMM, and the sum of each token's results. The blocks are laid out as in skinny_up.cu.
// Whichever brings the last of a token's results for its columns sums them, in the order of combine.cu.
#include "skinny.cuh"

struct Down {
  Slots slots;
  Matrix matrix;
  const Element* hidden;  // by row
  Element* results;       // by slot
  int* arrivals;          // for each token and range of columns
  const RoutingWeight* weights;
  Element* out;
};
static_assert(sizeof(Down) == 8 * ARGUMENT_WORDS);

inline void sum_choices(const Down& job, i64 token, int column) {
  float total[8] = {};
#pragma unroll 10
  for (int choice = 0; choice < TOP_K; ++choice) {
    i64 slot = token * TOP_K + choice;
    // Without a branch the loads run together. "No expert" has anything for a result and a weight, NaN included.
    auto values = Eight<Element>::at(job.results + slot * job.matrix.size_m + column);
    float weight = job.weights[slot];
    bool is_routed = job.slots.expert_of(slot) < job.slots.experts;
#pragma unroll
    for (int at = 0; at < 8; ++at) total[at] = fmaf(is_routed ? weight : 1, is_routed ? values[at] : 0, total[at]);
  }
  store_eight(job.out + token * job.matrix.size_m + column, total);
}

extern "C" __global__ void __launch_bounds__(THREADS, 4) skinny_down(const __grid_constant__ Down job) {
  auto& shared = dynamic_shared<Shared>();
  int width = job.matrix.size_m, blocks_each = ceil_div(width, COLUMNS), block = blockIdx.x % blocks_each;
  shared.histogram.fill(job.slots);
  Group group = shared.histogram.find(job.slots, blockIdx.x / blocks_each);
  if (group.count == 0) return;  // The first group's blocks always stay, so this kernel ends after the one ahead.
  // In the end, eight lanes take a member.
  int member = threadIdx.x / 8, inside = threadIdx.x % 8 * 8, column = block * COLUMNS + inside;
  bool is_live = member < group.count && column < width;
  int slot = is_live ? shared.histogram.members[member] : 0, token = slot / TOP_K, before = 0;

  bool is_routed = group.expert < job.slots.experts;
  auto token_of = [&](int member) { return job.hidden + i64(group.first_row + member) * job.matrix.size_k; };
  if (is_routed) SkinnyGemm<>(job.matrix, shared, group, block * COLUMNS, token_of).template run<true>();
  else wait_for_earlier_kernel();

  if (is_live && is_routed) {
    Eight<Element>::at(&shared.results[member][inside]).store_if(job.results + i64(slot) * width + column, true);
  }
  __syncwarp();
  if (is_live && inside == 0) before = count_arrival(job.arrivals + token * blocks_each + block);
  __syncwarp();
  if (from_lane(before, lane() / 8 * 8) == TOP_K - 1 && is_live) sum_choices(job, token, column);
}
