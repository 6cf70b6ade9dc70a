// The role of gradients.cu that adds to dkv.
#pragma once
#include "gradient_stages.cuh"

// The work of all but the producers. Every 16 columns are reordered, so that a thread's four results are neighbours.
__forceinline__ void load_q_dout(const Backward& job, const WorkItem& item, Shared& shared) {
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

__forceinline__ void scatter(const Backward& job, const WorkItem& item, Shared& shared, int own) {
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
    const u32* own_targets = shared.targets[own] + accumulator_row() / 2 * 2;
    u32 targets[2][2] = {{own_targets[0], own_targets[1]}, {own_targets[8], own_targets[9]}};
    wgmma_wait();
    fence_accumulator(acc);
    release(shared, own);
    undo_prescale(acc, job);

    // The threads of two neighbouring rows trade half of what they have, so that each addition covers whole lines.
    bool is_odd = accumulator_row() % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* even = job.grad_kv + u64(targets[half][0]) * DIM + item.first_column + lane() % 8 * 4;
      float* odd = job.grad_kv + u64(targets[half][1]) * DIM + item.first_column + lane() % 8 * 4;
#pragma unroll
      for (int column = 0; column < COLUMNS; column += 32) {
        float for_even[4], for_odd[4];
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          const float* left = acc + column / 2 + at / 2 * 4 + 2 * half + at % 2;
          float traded = __shfl_xor_sync(ALL_LANES, is_odd ? left[0] : left[8], 4);
          for_even[at] = is_odd ? traded : left[0], for_odd[at] = is_odd ? left[8] : traded;
        }
        add_four(even + column, for_even, targets[half][0] != NO_ROW);
        add_four(odd + column, for_odd, targets[half][1] != NO_ROW);
      }
    }
  }
}
