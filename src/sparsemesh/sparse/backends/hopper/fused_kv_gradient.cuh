// The role of fused_gradients.cu that adds to dkv: a tile's logit gradients times q, and its probabilities times dout.
//
// It holds the tile in registers, and multiplies 32 columns while it adds the last 32.
#pragma once
#include "fused_storage.cuh"

struct KvRole {
  const Fused& job;
  Shared& shared;
  u32 grad_logits[SLICES][4], probs[SLICES][4];
  float acc[16];

  template <bool IS_ROPE>
  __forceinline__ void start(u32 step) {
    u32 columns = IS_ROPE ? shared.q_rope.mn_major(0) : shared.q_dout[0][0].mn_major(0) + step / 2 * WHOLE_PANEL;
    columns = in_place(columns + step % 2 * HALF_PANEL);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      u32 heads = IS_ROPE ? Square::down(slice) : slice / 2 * VALUE_PANELS * WHOLE_PANEL + Square::down(slice % 2);
      wgmma<Element, Element, true>(acc, grad_logits[slice], columns + heads, slice > 0);
      if (!IS_ROPE) wgmma<Element, Element, true>(acc, probs[slice], columns + heads + Square::down(2), true);
    }
    wgmma_commit();
  }

  __forceinline__ void finish(Scatter& scatter) {
    wgmma_wait();
    fence_accumulator(acc);
    job.undo_prescale(acc);
    scatter.trade(acc);
  }

  template <bool IS_ROPE>
  __forceinline__ void take_steps(Scatter& scatter, u32 first, u32 end) {
#pragma unroll 1
    for (u32 step = first; step < end; ++step) start<IS_ROPE>(step), scatter.add(), finish(scatter);
  }

  // Only this wait has a time limit. Whenever the others wait, it is for this role or for each other.
  __forceinline__ void run() {
    for (int count = 0;; ++count) {
      shared.sent.wait(count);
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        ldmatrix(grad_logits[slice], shared.grad_logits.in_slice(slice));
        ldmatrix(probs[slice], shared.probs.in_slice(slice));
      }
      Scatter scatter(shared.targets);
      if (from_lane<u32>(shared.is_end, 0)) return;
      arrive_as_warp(shared.ready);
      start<false>(0), finish(scatter);
      take_steps<false>(scatter, 1, 2 * VALUE_PANELS);
      take_steps<true>(scatter, 0, 2 * HAS_ROPE);
      scatter.add();
    }
  }
};
