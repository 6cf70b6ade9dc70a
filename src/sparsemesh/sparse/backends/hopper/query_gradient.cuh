// The sum of dq. Each of two warpgroups has half the columns of the value, and half those of RoPE.
#pragma once
#include "backward.cuh"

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

  // A head's gradients of the logits should sum to that of its log-sum-exp. They miss that by the rounding of `out`,
  // and whatever all keys have in common would magnify the miss. So the miss times the mean key is taken off dq. In the
  // value's columns that mean is `out` itself, which takes the place of the keys.
  __forceinline__ void correct(const Backward& job, const WorkItem& item, Shared& shared, int group) {
    auto offset = [&](u32 head) { return head < item.heads() ? head * (VALUE_DIM / 8) : NO_ROW; };
    const Element* out = job.out + item.first_row() * VALUE_DIM;
    copy_rows<QUERY_THREADS>(shared.keys, out, offset(lane()), offset(32 + lane()), TILE_HEADS, VALUE_PANELS);
    if (lane() % 4 == 0) shared.sums[group][accumulator_row()] = sums[0], shared.sums[group][accumulator_row() + 8] = sums[2];
    finish_copies();

    float misses[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int head = accumulator_row() + 8 * half;
      float due = count ? shared.softmax[head].grad_lse : 0;
      misses[half] = shared.sums[0][head] - due * job.scale * fast_exp2(job.log2_prescale);
    }
#pragma unroll
    for (int slice = 0; slice < OWN_PANELS * SLICES; ++slice) {
      u32 pairs[4];
      ldmatrix(pairs, shared.keys[OWN_PANELS * group + slice / SLICES].in_slice(slice % SLICES));
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        value[8 * slice + 2 * at] -= misses[at % 2] * Element::low(pairs[at]);
        value[8 * slice + 2 * at + 1] -= misses[at % 2] * Element::high(pairs[at]);
      }
    }
#pragma unroll
    for (int at = 0; at < 16 * HAS_ROPE; ++at) {
      float sum = shared.sums[1][32 * group + at / 4 * 8 + accumulator_column() + at % 2];
      rope[at] -= misses[at / 2 % 2] * __fdividef(sum, max(count, 1u));
    }
  }

  // A warp stages in rows of `keys` that it alone has read.
  __forceinline__ void write(const Backward& job, const WorkItem& item, Shared& shared, int group) {
    Element* to = job.grad_q + item.first_row() * DIM;
    auto& staging = reinterpret_cast<Panel<16>*>(shared.keys + OWN_PANELS * group)[threadIdx.x / 32 % 4];
    undo_prescale(value, job), undo_prescale(rope, job);
    write_rows(value, staging, to + 64 * OWN_PANELS * group, DIM, item.heads());
#pragma unroll
    for (int at = 0; at < 16 * HAS_ROPE; at += 2) {
      u32 head = accumulator_row() + at / 2 % 2 * 8, column = VALUE_DIM + 32 * group + at / 4 * 8 + accumulator_column();
      if (head < item.heads()) store_two(to + head * DIM + column, rope[at], rope[at + 1]);
    }
  }
};
