// The role of gradients.cu that sums dq.
#pragma once
#include "gradient_stages.cuh"

// A head's gradients of the logits should sum to that of its log-sum-exp. They miss that by the rounding of `out`, and
// whatever all keys have in common would magnify the miss. So the miss times the mean key is taken off dq.
struct Correction {
  static constexpr int OWN_HEADS = OWN_TILES * TILE_HEADS;
  float grads = 0, keys[2] = {};  // a thread sums one head, and two columns

  static int thread() { return threadIdx.x % 128; }

  void add(Stage& stage) {
    if (thread() < OWN_HEADS) {
#pragma unroll 2
      for (int chunk = 0; chunk < 8; ++chunk) {
        uint4 eight = stage.shares[thread() / TILE_HEADS].grad_products.chunk(thread() % TILE_HEADS, chunk);
        auto both = [](u32 pair) { return Element::low(pair) + Element::high(pair); };
        grads += both(eight.x) + both(eight.y) + (both(eight.z) + both(eight.w));
      }
    }
    if (thread() < COLUMNS / 2) {
#pragma unroll 8
      for (int row = 0; row < KEYS; ++row) {
        u32 pair = reinterpret_cast<u32*>(&stage.keys[thread() / 32].chunk(row, lane() / 4))[lane() % 4];
        keys[0] += Element::low(pair), keys[1] += Element::high(pair);
      }
    }
  }

  void share(const Backward& job, const Item& item, Shared& shared) {
    u32 head = item.head_tile * TILE_HEADS + thread(), count = shared.key_count;
    if (thread() < OWN_HEADS) {
      float due = head < HEADS && count ? job.grad_lse[item.query * HEADS + head] : 0;
      shared.misses[thread()] = grads - due * job.scale * fast_exp2(job.lift);
    }
    if (thread() < COLUMNS / 2) {
#pragma unroll
      for (int at = 0; at < 2; ++at) shared.mean_key[2 * thread() + at] = __fdividef(keys[at], max(count, 1u));
    }
    sync_warpgroup();
  }

  static void apply(float (&total)[COLUMNS / 2], int tile, const Shared& shared) {
    const float* misses = shared.misses + tile * TILE_HEADS + accumulator_row();
#pragma unroll
    for (int at = 0; at < COLUMNS / 2; ++at) {
      total[at] -= misses[at / 2 % 2 * 8] * shared.mean_key[at / 4 * 8 + accumulator_column() + at % 2];
    }
  }
};

__forceinline__ void sum(const Backward& job, const Item& item, Shared& shared) {
  float total[OWN_TILES][COLUMNS / 2] = {};
  Correction correction;
  for (Ring ring; take(shared, ring.stage, ring.phase); ring.advance()) {
    Stage& stage = shared.stages[ring.stage];
    fence_proxy_async();  // The gatherers never see their copies land, so they cannot fence them.
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < OWN_TILES * SLICES; ++at) {
      int tile = at % OWN_TILES, slice = at / OWN_TILES;
      wgmma<Element, Element, false, true>(total[tile], stage.shares[tile].grad_products.along(slice), stage.keys[0].down(slice), true);
    }
    wgmma_commit();
    correction.add(stage);
    wgmma_wait();
#pragma unroll
    for (auto& part : total) fence_accumulator(part);
    give_back(shared, ring.stage);
  }
  correction.share(job, item, shared);
#pragma unroll
  for (int tile = 0; tile < OWN_TILES; ++tile) {
    int first_head = (item.head_tile + tile) * TILE_HEADS;
    Element* out = job.grad_q + (u64(item.query) * HEADS + first_head) * DIM + item.first_column;
    Correction::apply(total[tile], tile, shared);
    undo_lift(total[tile], job);
    write_rows(total[tile], shared.passages[threadIdx.x / 32 % 4], out, DIM, HEADS - first_head);
  }
}
