// Keeps the blocks that run at once, a wave, at about the same place in their lists.
//
// The selector's lists ascend. So blocks that are in step use the same stretch of the KV cache and of dkv, which then
// stays in L2 however long they are. Left alone they drift apart, and atomics that miss L2 take 1.4 times as long.
// No result depends on this.
#pragma once
#include "fused_storage.cuh"

constexpr int POLLS_A_TILE = 4, POLL_NANOSECONDS = 500;

// Whole warps call these, and the first acts. `progress` counts the tiles that all blocks have passed, empty ones too.
struct Pace {
  const Fused& job;
  bool is_first_warp;
  u32 position = 0;
  // Other work may hold SMs, or the others' lists may be longer. So all waits of a block share one limit.
  // A split has too few tiles to drift.
  int polls_left = WorkItem{job}.splits() > 1 ? 0 : POLLS_A_TILE * ceil_div(job.lists.k, KEYS);

  // Returns the count. It is on its way until `wait_for_others` reads it.
  u32 reach(u32 tile) {
    if (!is_first_warp) return 0;
    if (lane() == 0) atomicAdd(job.progress, int(tile - position));
    position = tile;
    return __ldcg(job.progress);
  }

  void wait_for_others(u32 progress) {
    if (!is_first_warp) return;
    u32 earlier = blockIdx.x / job.sms * job.sms;
    u32 due = earlier * ceil_div(job.lists.k, KEYS) + (position - job.lead) * min(gridDim.x - earlier, job.sms);
#pragma unroll 1
    for (; polls_left > 0 && int(due - from_lane(progress, 0)) > 0; --polls_left) {
      __nanosleep(POLL_NANOSECONDS);
      progress = __ldcg(job.progress);
    }
  }
};
