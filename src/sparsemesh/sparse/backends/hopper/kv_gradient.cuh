// The role of gradients.cu that adds to dkv.
#pragma once
#include "gradient_stages.cuh"

// The work of all but the producers. Every 16 columns are reordered, so that a thread's four results are neighbours.
__forceinline__ void load_q_dout(const Chunk& job, const WorkItem& item, Shared& shared) {
  constexpr int PIECES = COLUMNS / 16, STEPS = BLOCK_TILES * TILE_HEADS / 32;
  u32 row = (threadIdx.x - 128) / PIECES, column = (threadIdx.x - 128) % PIECES * 16;
  const Element* q = job.lists.heads_of(item.query) + item.first_column + column;
  const Element* grad_out = job.grad_out + u64(item.query) * HEADS * VALUE_DIM + item.first_column + column;
  uint4 pieces[STEPS][2][2];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    u32 head = item.head_tile * TILE_HEADS + 32 * step + row;
    bool has_q = row < 32 && head < HEADS, has_dout = has_q && item.first_column + column < VALUE_DIM;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      pieces[step][0][half] = has_q ? reinterpret_cast<const uint4*>(q)[head * job.lists.head_vectors + half] : uint4{};
      pieces[step][1][half] = has_dout ? reinterpret_cast<const uint4*>(grad_out + head * VALUE_DIM)[half] : uint4{};
    }
  }
#pragma unroll
  for (int at = 0; at < 2 * STEPS; ++at) {
    if (row >= 32) break;
    int step = at / 2, place = step % 2 * 32 + row, vector = column % 64 / 8;
    auto [left, right] = pieces[step][at % 2];
    Panel<TILE_HEADS>& panel = shared.q_dout[step / 2][at % 2][column / 64];
    panel.vector(place, vector) = {left.x, left.z, right.x, right.z};
    panel.vector(place, vector + 1) = {left.y, left.w, right.y, right.w};
  }
  fence_proxy_async();
  shared.q_dout_full.arrive();
}

__forceinline__ void scatter(const Chunk& job, const WorkItem& item, Shared& shared, int own) {
  const Stage& stage = shared.stages[own];
  shared.q_dout_full.wait<NoTimeout>(0);
  for (int phase = 0; acquire(shared, own, phase); ++phase) {
    float acc[COLUMNS / 2];
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < BLOCK_TILES * 2 * SLICES; ++at) {
      int tile = at / SLICES / 2, is_dout = at / SLICES % 2, slice = at % SLICES;
      const Panel<TILE_HEADS>& left = is_dout ? stage.probs[tile].probs : stage.probs[tile].grad_logits;
      u32 a = left.mn_major(slice), b = shared.q_dout[tile][is_dout][0].mn_major(slice);
      wgmma<Element, Element, true, true>(acc, a, b, at > 0);
    }
    wgmma_commit();
    Scatter scatter(shared.targets[own]);
    wgmma_wait();
    fence_accumulator(acc);
    release(shared, own);
    job.undo_prescale(acc);
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 32) scatter.trade(acc + column / 2), scatter.add(column);
  }
}
