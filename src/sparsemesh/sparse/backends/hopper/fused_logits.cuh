// The attention probabilities and the logits' gradient, from a tile of keys times q and dout.
#pragma once
#include "fused_storage.cuh"

// One MMA leaves both numbers of a key and a head with one thread, which has two keys and eight heads.
struct Logits {
  static constexpr int COUNT = GROUP_HEADS / 2;
  float acc[2 * COUNT];  // the logits, and then the probabilities' gradients

  static int head_of(int at, int group) { return GROUP_HEADS * group + at / 4 * 8 + accumulator_column() + at % 2; }

  __forceinline__ void multiply(const Shared& shared, int group, u64 found) {
    u32 keys = in_place(shared.keys[0].k_major(0)), heads = in_place(shared.q_dout[group][0].k_major(0));
    float rope[COUNT] = {};
    if constexpr (HAS_ROPE) {
      u32 q = in_place(shared.q_rope.k_major(0) + group * WHOLE_PANEL / 2);
      wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        u32 a = keys + Square::along(VALUE_PANELS * SLICES + slice);
        wgmma<Element, Element, false, false>(rope, a, q + Square::along(slice), slice > 0);
      }
      wgmma_commit();
      wgmma_wait();
      fence_accumulator(rope);
    }
    bool has_key[2] = {bool(found >> accumulator_row() & 1), bool(found >> accumulator_row() & 256)};
#pragma unroll
    for (int at = 0; at < COUNT; ++at) acc[at] = has_key[at / 2 % 2] ? rope[at] : -INFINITE, acc[COUNT + at] = 0;
    fence_accumulator(acc);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < VALUE_PANELS * SLICES; ++slice) {
      wgmma<Element, Element, false, false>(acc, keys + Square::along(slice), heads + Square::along(slice), true);
    }
    wgmma_commit();
    wgmma_wait();
    fence_accumulator(acc);
  }

  // Stores the probabilities, and the logits' gradients.
  __forceinline__ void differentiate(Shared& shared, int group, float scale) {
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
#pragma unroll
      for (int at = 8 * slice; at < 8 * slice + 8; ++at) {
        Softmax softmax = shared.softmax[head_of(at, group)];
        acc[at] = fast_exp2(fmaf(acc[at] - softmax.top, scale * LOG2_E, -softmax.shift));
        acc[COUNT + at] = acc[at] * scale * (acc[COUNT + at] - (softmax.mean - softmax.grad_lse));
      }
      store_slice(shared.probs.in_slice(2 * group + slice), acc + 8 * slice);
      store_slice(shared.grad_logits.in_slice(2 * group + slice), acc + COUNT + 8 * slice);
    }
  }
};
