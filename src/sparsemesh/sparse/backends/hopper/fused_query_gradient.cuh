// The sum of dq. Each of two warpgroups has half the columns of the value, and half those of RoPE.
#pragma once
#include "fused_storage.cuh"

struct QueryGradient {
  static constexpr int OWN_PANELS = VALUE_PANELS / 2;
  float value[32 * OWN_PANELS] = {}, rope[16] = {};
  float sums[4] = {};  // this warpgroup's row of `Shared::sums`
  u32 count = 0;       // of the keys

  __forceinline__ void add_tile(const Shared& shared, int group) {
    u32 grads = in_place(shared.grad_logits.mn_major(0)), keys = in_place(shared.keys[0].mn_major(0));
    u32 own_values = keys + group * OWN_PANELS * WHOLE_PANEL, ropes = keys + VALUE_PANELS * WHOLE_PANEL;
    u32 summed = HAS_ROPE && group ? ropes : grads, ones = in_place(shared.ones.k_major(0));
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      u32 down = Square::down(slice);
      wgmma<Element, Element, true, true>(value, grads + down, own_values + down, true);
      if (HAS_ROPE) wgmma<Element, Element, true, true>(rope, grads + down, ropes + group * HALF_PANEL + down, true);
      wgmma<Element, Element, true, false>(sums, summed + down, ones, true);
    }
    wgmma_commit();
    wgmma_wait();
    fence_accumulator(value), fence_accumulator(sums);
    if constexpr (HAS_ROPE) fence_accumulator(rope);
  }

  // `out` takes the keys' place.
  __forceinline__ void write(const Fused& job, const WorkItem& item, Shared& shared, int group) {
    job.copy_out<QUERY_THREADS>(shared.keys, item.query(), item.first_head(), 0);
    int row = accumulator_row();
    if (lane() % 4 == 0) shared.sums[group][row] = sums[0], shared.sums[group][row + 8] = sums[2];
    finish_copies();

    auto miss = [&](int head) { return job.miss(shared.sums[0][head], count ? shared.softmax[head].grad_lse : 0); };
    float misses[2] = {miss(row), miss(row + 8)};
    Element* to = job.grad_q + item.first_row() * DIM;
    if (HAS_ROPE) write_rope(job, shared, to, item.heads(), misses, 32 * group);
    job.write_grad_q(value, shared.keys + OWN_PANELS * group, misses, to + 64 * OWN_PANELS * group, item.heads());
  }

  __forceinline__ void write_rope(
      const Fused& job, const Shared& shared, Element* to, u32 heads, const float (&misses)[2], int first) {
#pragma unroll
    for (int at = 0; at < 16; at += 2) {
      u32 head = accumulator_row() + at / 2 % 2 * 8, column = first + at / 4 * 8 + accumulator_column();
      float factor = __fdividef(misses[at / 2 % 2], max(count, 1u));
      float pair[2] = {rope[at] - factor * shared.sums[1][column], rope[at + 1] - factor * shared.sums[1][column + 1]};
      job.undo_prescale(pair);
      if (head < heads) store_two(to + head * DIM + VALUE_DIM + column, pair[0], pair[1]);
    }
  }
};
