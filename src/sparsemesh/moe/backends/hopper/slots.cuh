// The tokens' choices, for kernels that read them unsorted.
#pragma once
#include "ptx.cuh"

constexpr int GROUP = 8;  // an MMA's N

// Up to GROUP slots that have the same expert, and so neighbouring rows in the sorted order.
struct Group {
  int expert;  // `Slots::experts` for none
  int first_row, count;
  bool leads;  // Whether the slot that was asked for is the first of a group. Else another block has its work.
};

struct Slots {
  const Index* indices;
  alignas(8) int count;
  alignas(8) int experts;

  // "No expert" sorts last.
  int expert_of(int slot) const {
    Index index = slot < count ? __ldcg(indices + slot) : -1;
    return sizeof(Index) == 8 ? min(u64(index), u64(experts)) : min(u32(index), u32(experts));
  }

  // The whole warp calls this. It lists the group's slots in `members`, to which all warps write the same.
  // Most slots lead no group, and are told no more than that unless they `need_row`.
  Group group_from(int slot, int* members, bool need_row) const {
    constexpr int BATCH = 4;  // loads in flight
    int own = expert_of(slot), lower = 0, earlier = 0, found = 0;
    bool leads = true;
#pragma unroll 1
    for (int first = 0; first < count; first += 32 * BATCH) {
      int theirs[BATCH], before = 0;
#pragma unroll
      for (int at = 0; at < BATCH; ++at) theirs[at] = expert_of(first + 32 * at + lane());
#pragma unroll
      for (int at = 0; at < BATCH; ++at) before += theirs[at] == own && first + 32 * at + lane() < slot;
      earlier += __reduce_add_sync(ALL_LANES, before);
      leads = own == experts || earlier % GROUP == 0;
      if (!leads && !need_row && slot < first + 32 * BATCH) return {own, 0, 0, false};
#pragma unroll
      for (int at = 0; at < BATCH; ++at) {
        int other = first + 32 * at + lane();
        bool joins = theirs[at] == own && (own < experts ? other >= slot : other == slot);
        u32 joining = __ballot_sync(ALL_LANES, joins);
        int place = found + __popc(joining & ~(ALL_LANES << lane()));
        if (joins && place < GROUP) members[place] = other;
        found += __popc(joining), lower += theirs[at] < own;
      }
    }
    lower = __reduce_add_sync(ALL_LANES, lower);
    __syncwarp();
    return {own, lower + earlier, min(found, GROUP), leads};
  }
};
