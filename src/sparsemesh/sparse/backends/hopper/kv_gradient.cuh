// The role of gradients.cu that adds to dkv: a tile's logit gradients times q, and its probabilities times dout.
//
// It holds the tile in registers, and takes 32 columns at a time: the next are multiplied while the last are added.
#pragma once
#include "backward.cuh"

struct KvGradient {
  const Backward& job;
  Shared& shared;
  u32 grad_logits[SLICES][4], probs[SLICES][4];
  float* rows[4];  // of this thread's even key and its odd one, and of the two that are 8 below

  void take_tile() {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      ldmatrix(grad_logits[slice], shared.grad_logits.in_slice(slice));
      ldmatrix(probs[slice], shared.probs.in_slice(slice));
    }
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      u32 target = shared.targets[accumulator_row() / 2 * 2 + at / 2 * 8 + at % 2];
      float* row = target == NO_ROW ? job.spare_rows + blockIdx.x % job.sms * DIM : job.grad_kv + u64(target) * DIM;
      rows[at] = row + lane() % 8 * 4;
    }
  }

  __forceinline__ void start(float (&acc)[16], int panel, int half) {
    bool is_rope = panel == VALUE_PANELS;
    u32 columns = in_place(is_rope ? shared.q_rope.mn_major(0) : shared.q_dout[0][0].mn_major(0)) + half * HALF_PANEL;
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      u32 q = is_rope ? Square::down(slice) : (slice / 2 * VALUE_PANELS + panel) * WHOLE_PANEL + Square::down(slice % 2);
      wgmma<Element, Element, true>(acc, grad_logits[slice], columns + q, slice > 0);
      if (!is_rope) wgmma<Element, Element, true>(acc, probs[slice], columns + q + Square::down(2), true);
    }
    wgmma_commit();
  }

  // The threads of two neighbouring keys trade half of what they have, so that each addition covers whole lines. Half
  // lines would take a fifth longer. A thread's four values are two pairs, 8 columns apart: unshuffle.cu parts them.
  __forceinline__ void add_tile() {
    bool is_odd = accumulator_row() % 2;
    float acc[16];
    start(acc, 0, 0);
#pragma unroll
    for (int step = 0; step < 2 * PANELS; ++step) {
      wgmma_wait();
      fence_accumulator(acc);
      float kept[8], traded[8];
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        const float* left = acc + at / 2 % 2 * 4 + at / 4 * 2 + at % 2;
        kept[at] = is_odd ? left[8] : left[0];
        traded[at] = __shfl_xor_sync(ALL_LANES, is_odd ? left[0] : left[8], 4);
      }
      fence_accumulator(kept);
      if (step + 1 < 2 * PANELS) start(acc, (step + 1) / 2, (step + 1) % 2);
#pragma unroll
      for (int key = 0; key < 4; ++key) {
        float four[4];
#pragma unroll
        for (int at = 0; at < 4; ++at) four[at] = is_odd == key % 2 ? kept[key / 2 * 4 + at] : traded[key / 2 * 4 + at];
        undo_prescale(four, job);
        add_four(rows[key] + 32 * step, four);
      }
    }
  }

  // Only this wait has a time limit. Whenever the others wait, it is for this role or for each other.
  __forceinline__ void run() {
    for (int count = 0;; ++count) {
      shared.sent.wait(count);
      if (from_lane<u32>(shared.is_end, 0)) return;
      take_tile();
      arrive_as_warp(shared.ready);
      add_tile();
    }
  }
};
