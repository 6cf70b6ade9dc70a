// The role of gradients.cu that sums dq.
#pragma once
#include "gradient_stages.cuh"

// The mean of the keys' columns of RoPE, which `out` lacks. A thread sums two columns over its warp's rows.
struct RopeMean {
  float sums[2] = {};

  static u32& own_pair(Stage& stage, int row) {
    uint4& vector = stage.keys[BLOCK_PANELS - 1].vector(threadIdx.x / 32 % 4 * 16 + row, lane() / 4);
    return reinterpret_cast<u32*>(&vector)[lane() % 4];
  }

  void add(Stage& stage) {
#pragma unroll 8
    for (int row = 0; row < 16; ++row) {
      u32 pair = own_pair(stage, row);
      sums[0] += Element::low(pair), sums[1] += Element::high(pair);
    }
  }

  // Puts it beside each row of `out`.
  void publish(Shared& shared) {
    shared.rope_sums[threadIdx.x / 32 % 4][lane()] = {sums[0], sums[1]};
    sync_warpgroup();
    float low = 0, high = 0, count = max(shared.key_count, 1u);
    for (auto& of_warp : shared.rope_sums) low += of_warp[lane()].x, high += of_warp[lane()].y;
    u32 mean = Element::pack(__fdividef(low, count), __fdividef(high, count));
#pragma unroll 1
    for (int at = 0; at < 16 * STAGES; ++at) own_pair(shared.stages[at / 16], at % 16) = mean;
    __syncwarp();
  }
};

__forceinline__ void sum(const Chunk& job, const WorkItem& item, Shared& shared) {
  float acc[BLOCK_TILES][COLUMNS / 2] = {};
  bool has_rope = HAS_ROPE && item.first_column + COLUMNS == DIM;
  RopeMean rope;
  State state;
  for (; acquire(shared, state.stage, state.phase); state.advance()) {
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
    if (has_rope) rope.add(stage);
    wgmma_wait();
#pragma unroll
    for (auto& part : acc) fence_accumulator(part);
    release(shared, state.stage);
  }
  state.advance();
  acquire(shared, state.stage, state.phase);
  if (threadIdx.x % 128 == 0) add_to_count(&job.done_with(item.query).readers);  // All the block's loads have landed.
  __syncwarp();
  if (has_rope) rope.publish(shared);
#pragma unroll
  for (int tile = 0; tile < BLOCK_TILES; ++tile) {
    int first_head = (item.head_tile + tile) * TILE_HEADS;
    const float* own = shared.misses + tile * TILE_HEADS + accumulator_row();
    Element* to = job.grad_q + (u64(item.query) * HEADS + first_head) * DIM + item.first_column;
    job.write_grad_q(acc[tile], shared.stages[tile].keys, {own[0], own[8]}, to, HEADS - first_head);
  }
}
