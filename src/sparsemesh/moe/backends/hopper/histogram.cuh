// As much of a counting sort as one block of the skinny kernels needs, to find its group of slots.
#pragma once
#include "lanes.cuh"
#include "slots.cuh"

constexpr int THREADS = 128, GROUP = 8;  // A group is an MMA's N.

// Up to GROUP slots that have the same expert, and so neighbouring rows in the sorted order.
struct Group {
  int expert;  // `Slots::experts` for none
  int first_row, count;
};

// In shared memory. The limits are skinny.py's.
struct Histogram {
  int members[GROUP];
  alignas(16) u32 counts[2048 + 128];
  unsigned short chosen[16384];

  // The whole block calls this.
  void fill(const Slots& slots) {
    int expert = slots.expert_of(threadIdx.x);
#pragma unroll 1
    for (int at = threadIdx.x; at < slots.experts / 4 + 32; at += THREADS) reinterpret_cast<uint4*>(counts)[at] = {};
    __syncthreads();
#pragma unroll 1
    for (int slot = threadIdx.x; slot < slots.count; slot += THREADS, expert = slots.expert_of(slot)) {
      chosen[slot] = expert;
      atomicAdd(&counts[expert], 1);
    }
    __syncthreads();
  }

  // A whole warp calls this.
  void write_offsets(const Slots& slots, int* offsets) const {
    for (int expert = lane(), before = 0; expert - lane() <= slots.experts; expert += 32) {
      int through = before + inclusive_scan(counts[expert]);
      if (expert <= slots.experts) offsets[expert] = through - counts[expert];
      before = from_lane(through, 31);
    }
  }

  // The group with this number in the sorted order, or an empty one past the last. A whole warp calls this, and lists
  // the group's slots in `members`, to which all warps write the same.
  Group find(const Slots& slots, int number) {
    int before = 0;  // The upper half counts groups, and the lower one rows.
#pragma unroll 1
    for (int first = 0; first <= slots.experts; first += 128) {
      int expert = first + 4 * lane(), through[4];  // A lane has four experts.
      auto [a, b, c, d] = *reinterpret_cast<const uint4*>(&counts[expert]);
      u32 rows[4] = {a, b, c, d}, sum = 0;
#pragma unroll
      for (int at = 0; at < 4; ++at) through[at] = sum += (rows[at] + GROUP - 1) / GROUP << 16 | rows[at];
      int after = before + inclusive_scan(sum), start = after - sum;
      if (u32 beyond = __ballot_sync(ALL_LANES, after >> 16 > number)) {
        before = start;
#pragma unroll
        for (int at = 0; at < 3; ++at) {
          if ((start + through[at]) >> 16 <= number) before = start + through[at], ++expert;
        }
        before = from_lane(before, __ffs(beyond) - 1), expert = from_lane(expert, __ffs(beyond) - 1);
        int skipped = GROUP * (number - (before >> 16));
        list_members(slots.count, expert, skipped);
        return {expert, (before & 0xffff) + skipped, min(int(counts[expert]) - skipped, GROUP)};
      }
      before = from_lane(after, 31);
    }
    return {slots.experts, 0, 0};
  }

  // Whatever lies past the last slot can only come after the group's members.
  void list_members(int slots, int expert, int skipped) {
#pragma unroll 1
    for (int first = 0, found = -skipped; first < slots; first += 128) {
      bool joins[4];
#pragma unroll
      for (int at = 0; at < 4; ++at) joins[at] = chosen[first + 32 * at + lane()] == expert;
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        u32 joining = __ballot_sync(ALL_LANES, joins[at]), place = found + __popc(joining & ~(ALL_LANES << lane()));
        if (joins[at] && place < GROUP) members[place] = first + 32 * at + lane();
        found += __popc(joining);
      }
    }
    __syncwarp();
  }
};
