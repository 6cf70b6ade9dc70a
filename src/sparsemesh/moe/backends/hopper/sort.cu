// A stable sort of the slots by expert, in one launch. Each expert's block reads all the slots, and a last block takes
// those of "no expert". A warp has a span of neighbouring slots, of which each lane has up to 64.
#include "slots.cuh"

struct Sort {
  Slots slots;
  int *offsets, *slot_of_row, *row_of_slot;
  int* zeros;  // the GEMMs' counters, which saves their own launch
  alignas(8) int zeros_count;
  alignas(8) int turns;  // a lane's slots
};
static_assert(sizeof(Sort) == 8 * ARGUMENT_WORDS);

// A warp's slots with a lower expert, and with the block's own.
struct Counts {
  int lower[32], own[32];
};

extern "C" __global__ void __launch_bounds__(1024, 2) sort(const __grid_constant__ Sort job) {
  constexpr int BATCH = 8;  // loads in flight. `turns` is a multiple of it.
  auto& counts = dynamic_shared<Counts>();
  int expert = blockIdx.x, warp = threadIdx.x / 32, first = warp * job.turns * 32 + lane(), lower = 0;
  wait_for_earlier_kernel();
  admit_next_kernel();

  u64 matches = 0;
#pragma unroll 1
  for (int turn = 0; turn < job.turns; turn += BATCH) {
    int theirs[BATCH];
    u32 found = 0;
#pragma unroll
    for (int at = 0; at < BATCH; ++at) theirs[at] = job.slots.expert_of(first + 32 * (turn + at));
#pragma unroll
    for (int at = 0; at < BATCH; ++at) lower += theirs[at] < expert, found |= (theirs[at] == expert) << at;
    matches |= u64(found) << turn;
  }
  counts.lower[warp] = __reduce_add_sync(ALL_LANES, lower);
  counts.own[warp] = __reduce_add_sync(ALL_LANES, __popcll(matches));
  __syncthreads();

  int offset = __reduce_add_sync(ALL_LANES, lane() < blockDim.x / 32 ? counts.lower[lane()] : 0);
  int row = offset + __reduce_add_sync(ALL_LANES, lane() < warp ? counts.own[lane()] : 0);
  if (threadIdx.x == 0) job.offsets[expert] = offset;
  if (expert == 0 && threadIdx.x < job.zeros_count) job.zeros[threadIdx.x] = 0;

  // Each round takes the earliest turn in which any lane has a match left.
  bool is_routed = expert < job.slots.experts;
  for (u32 turn; (turn = __reduce_min_sync(ALL_LANES, u32(__ffsll(matches) - 1))) < 64;) {
    bool is_own = matches >> turn & 1;
    u32 owners = __ballot_sync(ALL_LANES, is_own);
    int slot = first + 32 * turn, own_row = row + __popc(owners & ~(ALL_LANES << lane()));
    if (is_own && slot < job.slots.count) {
      job.row_of_slot[slot] = is_routed ? own_row : -1;
      if (is_routed) job.slot_of_row[own_row] = slot;
    }
    row += __popc(owners), matches &= ~(u64(1) << turn);
  }
}
