// The role of gradients.cu that sums dq.
#pragma once
#include "gradient_stages.cuh"

// A head's gradients of the logits should sum to that of its log-sum-exp. They miss that by the rounding of `out`, and
// whatever all keys have in common would magnify the miss. So the miss times the mean key is taken off dq.
struct Correction {
  static constexpr int BLOCK_HEADS = BLOCK_TILES * TILE_HEADS;
  float grads = 0, keys[2] = {};  // a thread sums one head, and two columns

  static int thread() { return threadIdx.x % 128; }

  void add(Stage& stage) {
    if (thread() < BLOCK_HEADS) {
#pragma unroll 2
      for (int vector = 0; vector < 8; ++vector) {
        uint4 eight = stage.probs[thread() / TILE_HEADS].grad_logits.vector(thread() % TILE_HEADS, vector);
        auto both = [](u32 pair) { return Element::low(pair) + Element::high(pair); };
        grads += both(eight.x) + both(eight.y) + (both(eight.z) + both(eight.w));
      }
    }
    if (thread() < COLUMNS / 2) {
#pragma unroll 8
      for (int row = 0; row < KEYS; ++row) {
        u32 pair = reinterpret_cast<u32*>(&stage.keys[thread() / 32].vector(row, lane() / 4))[lane() % 4];
        keys[0] += Element::low(pair), keys[1] += Element::high(pair);
      }
    }
  }

  void publish(const Backward& job, const WorkItem& item, Shared& shared) {
    u32 head = item.head_tile * TILE_HEADS + thread(), count = shared.key_count;
    if (thread() < BLOCK_HEADS) {
      float due = head < HEADS && count ? job.grad_lse[item.query * HEADS + head] : 0;
      shared.misses[thread()] = grads - due * job.scale * fast_exp2(job.log2_prescale);
    }
    if (thread() < COLUMNS / 2) {
#pragma unroll
      for (int at = 0; at < 2; ++at) shared.mean_key[2 * thread() + at] = __fdividef(keys[at], max(count, 1u));
    }
    sync_warpgroup();
  }

  static void apply(float (&acc)[COLUMNS / 2], int tile, const Shared& shared) {
    const float* misses = shared.misses + tile * TILE_HEADS + accumulator_row();
#pragma unroll
    for (int at = 0; at < COLUMNS / 2; ++at) {
      acc[at] -= misses[at / 2 % 2 * 8] * shared.mean_key[at / 4 * 8 + accumulator_column() + at % 2];
    }
  }
};

__forceinline__ void sum(const Backward& job, const WorkItem& item, Shared& shared) {
  float acc[BLOCK_TILES][COLUMNS / 2] = {};
  Correction correction;
  for (State state; acquire(shared, state.stage, state.phase); state.advance()) {
    Stage& stage = shared.stages[state.stage];
    fence_proxy_async();  // The producers never see their copies land, so they cannot fence them.
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < BLOCK_TILES * SLICES; ++at) {
      int tile = at % BLOCK_TILES, slice = at / BLOCK_TILES;
      u32 a = stage.probs[tile].grad_logits.k_major(slice), b = stage.keys[0].mn_major(slice);
      wgmma<Element, Element, false, true>(acc[tile], a, b, true);
    }
    wgmma_commit();
    correction.add(stage);
    wgmma_wait();
#pragma unroll
    for (auto& part : acc) fence_accumulator(part);
    release(shared, state.stage);
  }
  correction.publish(job, item, shared);
#pragma unroll
  for (int tile = 0; tile < BLOCK_TILES; ++tile) {
    int first_head = (item.head_tile + tile) * TILE_HEADS;
    Element* out = job.grad_q + (u64(item.query) * HEADS + first_head) * DIM + item.first_column;
    Correction::apply(acc[tile], tile, shared);
    undo_prescale(acc[tile], job);
    write_rows(acc[tile], shared.staging[threadIdx.x / 32 % 4], out, DIM, HEADS - first_head);
  }
}
