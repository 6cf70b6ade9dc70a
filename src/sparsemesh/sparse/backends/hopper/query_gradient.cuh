// The role of gradients.cu that sums dq.
#pragma once
#include "gradient_stages.cuh"

// The sums over the keys that `Backward::miss` needs, in one narrow accumulator. Its first columns are for the panels
// of keys, and the next for the tiles of heads. Each of those is multiplied by ones in its column, and zeros elsewhere.
struct Correction {
  float sums[4] = {};

  static void fill_selectors(Shared& shared) {
    u32 thread = threadIdx.x % 128, one = Element::pack(1, 1);
    u32 column = thread % 8, vector = thread / 8, pair = column == vector / 2 ? one : 0;
    shared.selectors[vector / 8].vector(column, vector % 8) = {pair, pair, pair, pair};
    fence_proxy_async();
    sync_warpgroup();
  }

  __forceinline__ void add(const Stage& stage, const Shared& shared, int slice) {
    auto selector = [&](int column) { return in_place(shared.selectors[0].k_major(0)) + Panel<8>::along(column); };
#pragma unroll
    for (int panel = 0; panel < BLOCK_PANELS; ++panel) {
      u32 a = in_place(stage.keys[0].mn_major(0)) + panel * sizeof(stage.keys[0]) / 16 + Panel<KEYS>::down(slice);
      wgmma<Element, Element, true, false>(sums, a, selector(panel), true);
    }
#pragma unroll
    for (int tile = 0; tile < BLOCK_TILES; ++tile) {
      u32 a = stage.probs[tile].grad_logits.k_major(slice);
      wgmma<Element, Element, false, false>(sums, a, selector(BLOCK_PANELS + tile), true);
    }
  }

  // Leaves each head's miss, over the count of keys, in the place of its sum.
  void publish(const Chunk& job, const WorkItem& item, Shared& shared) {
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      shared.sums[accumulator_column() + at % 2][accumulator_row() + at / 2 * 8] = sums[at];
    }
    sync_warpgroup();
    u32 thread = threadIdx.x % 128, head = item.head_tile * TILE_HEADS + thread, count = shared.key_count;
    float& sum = shared.sums[BLOCK_PANELS + thread / TILE_HEADS][thread % TILE_HEADS];
    float grad_lse = head < HEADS && count ? job.grad_lse[item.query * HEADS + head] : 0;
    sum = __fdividef(job.miss(sum, grad_lse), max(count, 1u));
    sync_warpgroup();
  }

  static void apply(float (&acc)[COLUMNS / 2], int tile, const Shared& shared) {
    const float* misses = shared.sums[BLOCK_PANELS + tile] + accumulator_row();
#pragma unroll
    for (int at = 0; at < COLUMNS / 2; ++at) {
      acc[at] -= misses[at / 2 % 2 * 8] * shared.sums[at / 32][at % 32 / 4 * 8 + accumulator_column() + at % 2];
    }
  }
};

__forceinline__ void sum(const Chunk& job, const WorkItem& item, Shared& shared) {
  float acc[BLOCK_TILES][COLUMNS / 2] = {};
  Correction correction;
  Correction::fill_selectors(shared);
  for (State state; acquire(shared, state.stage, state.phase); state.advance()) {
    Stage& stage = shared.stages[state.stage];
    fence_proxy_async();  // The producers never see their copies land, so they cannot fence them.
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
#pragma unroll
      for (int tile = 0; tile < BLOCK_TILES; ++tile) {
        u32 a = stage.probs[tile].grad_logits.k_major(slice), b = stage.keys[0].mn_major(slice);
        wgmma<Element, Element, false, true>(acc[tile], a, b, true);
      }
      correction.add(stage, shared, slice);
    }
    wgmma_commit();
    wgmma_wait();
#pragma unroll
    for (auto& part : acc) fence_accumulator(part);
    fence_accumulator(correction.sums);
    release(shared, state.stage);
  }
  correction.publish(job, item, shared);
#pragma unroll
  for (int tile = 0; tile < BLOCK_TILES; ++tile) {
    int first_head = (item.head_tile + tile) * TILE_HEADS;
    Element* out = job.grad_q + (u64(item.query) * HEADS + first_head) * DIM + item.first_column;
    Correction::apply(acc[tile], tile, shared);
    job.undo_prescale(acc[tile]);
    write_rows(acc[tile], shared.staging[threadIdx.x / 32 % 4], out, DIM, HEADS - first_head);
  }
}
