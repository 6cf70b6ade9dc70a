// The role of fused_gradients.cu that adds to dkv: a tile's logit gradients times q, and its probabilities times dout.
//
// It holds the tile in registers, and multiplies 32 columns while it adds the last 32.
#pragma once
#include "fused_storage.cuh"

struct KvRole {
  // In a round of steps the addresses differ by constants. Moving a pointer on must wait until its addition has left.
  static constexpr int ROUND = 5;
  static_assert((2 * VALUE_PANELS - 1) % ROUND == 0);

  const Fused& job;
  Shared& shared;
  u32 grad_logits[SLICES][4], probs[SLICES][4];
  float acc[16];

  __forceinline__ void start(u32 step, bool is_rope = false) {
    u32 columns = is_rope ? shared.q_rope.mn_major(0) : shared.q_dout[0][0].mn_major(0) + step / 2 * WHOLE_PANEL;
    columns = in_place(columns + step % 2 * HALF_PANEL);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      u32 heads = is_rope ? Square::down(slice) : slice / 2 * VALUE_PANELS * WHOLE_PANEL + Square::down(slice % 2);
      wgmma<Element, Element, true>(acc, grad_logits[slice], columns + heads, slice > 0);
      if (!is_rope) wgmma<Element, Element, true>(acc, probs[slice], columns + heads + Square::down(2), true);
    }
    wgmma_commit();
  }

  __forceinline__ void finish(Scatter& scatter) {
    wgmma_wait();
    fence_accumulator(acc);
    job.undo_prescale(acc);
    scatter.trade(acc);
  }

  // Only this wait has a time limit. Whenever the others wait, it is for this role or for each other.
  __forceinline__ void run() {
    for (int count = 0;; ++count) {
      shared.sent.wait(count);
      u32 place = in_place(shared.grad_logits.in_slice(0));
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        ldmatrix(grad_logits[slice], place ^ 32 * slice);
        ldmatrix(probs[slice], (place ^ 32 * slice) + sizeof(Square));
      }
      Scatter scatter(shared.targets);
      if (from_lane<u32>(shared.is_end, 0)) return;
      arrive_as_warp(shared.ready);
      start(0), finish(scatter);
#pragma unroll 1
      for (u32 step = 1; step < 2 * VALUE_PANELS; step += ROUND, scatter.advance(32 * ROUND)) {
#pragma unroll
        for (int at = 0; at < ROUND; ++at) scatter.add(32 * at), start(step + at), finish(scatter);
      }
#pragma unroll 1
      for (u32 step = 0; step < 2 * HAS_ROPE; ++step, scatter.advance(32)) {
        scatter.add(0), start(step, true), finish(scatter);
      }
      scatter.add(0);
    }
  }
};
