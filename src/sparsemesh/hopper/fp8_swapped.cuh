// The mainloop for a full tile of FP8 rows and 8-bit weights. It swaps the MMA's operands: a warpgroup has 64
// rows on M, and the weights on N, in two halves.
//
// With the rows on N, each thread loads a scale for every fourth of them, and shared memory sets the pace. Here it
// needs two. The sums and their order are the same, and so are the bits. An MMA takes 8-bit operands from shared memory
// only with K innermost, so MXFP4, and any weights in backward, must first be repacked.
#pragma once
#include "slab_pipeline.cuh"

template <class Gemm>
struct SwappedTile {
  static_assert(SharedStorage<Gemm>::ONE_RING);
  static constexpr int HALF = BLOCK_M / 2, COUNT = HALF / 2;
  // So many rows of the weights share a scale.
  static constexpr int SPAN = IS_SAME<ElementA, E5m2> ? 32 : BOX_HEIGHT;
  SlabConsumer<Gemm>& consumer;
  SharedStorage<Gemm>& shared = consumer.shared;
  float total[2][COUNT] = {};

  int first_row() const { return 16 * consumer.warp; }

  // Of this warpgroup's rows in the current stage, and of the current slab.
  struct Descriptors {
    u32 rows, weights;
  };

  Descriptors descriptors() const {
    Operand<ElementB, false> rows(shared.stages[0].b), weights(reinterpret_cast<ElementB*>(shared.slabs[0].codes));
    return {rows.at(consumer.state.stage * sizeof(shared.stages[0]) + consumer.warp / 4 * PANEL_BYTES<ElementB>, 0),
            weights.at(consumer.state.stage * sizeof(Slab), 0)};
  }

  template <class Row, class Weight>
  static __forceinline__ void issue(float (&acc)[COUNT], Descriptors first, int half, int k_step, bool accumulate) {
    u32 along = k_step * MMA_K_BYTES / 16, down = half * HALF * SWIZZLE_BYTES / 16;
    wgmma<Row, Weight, false, false>(acc, first.rows + along, first.weights + down + along, accumulate);
  }

  static __forceinline__ void start(float (&partial)[COUNT], Descriptors first, int half) {
    wgmma_fence();
#pragma unroll
    for (int k_step = 0; k_step < BLOCK_K / MMA_K; ++k_step) {
      issue<ElementB, ElementA>(partial, first, half, k_step, k_step > 0);
    }
    wgmma_commit();
  }

  struct TileScales {
    float of_rows[2], of_weights[HALF / SPAN];
  };

  __forceinline__ void load_weights_scales(TileScales& scales, int half) const {
#pragma unroll
    for (int at = 0; at < HALF / SPAN; ++at) {
      scales.of_weights[at] = consumer.current_slab().of_row(half * HALF + at * SPAN);
    }
  }

  __forceinline__ void promote(int half, float (&partial)[COUNT], const TileScales& scales) {
    fence_accumulator(partial);
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      float scale = scales.of_weights[2 * at / SPAN] * scales.of_rows[at / 2 % 2];
      total[half][at] = fmaf(partial[at], scale, total[half][at]);
    }
  }

  // What can be done for the next K tile is done while the last MMAs of this one run.
  __forceinline__ void multiply() {
    Descriptors current = descriptors();
    bool has_landed = false;
    int left = consumer.gemm.size_k;
#pragma unroll 1
    do {
      if (!has_landed) consumer.acquire_stage();
      float partial[COUNT];
      TileScales scales;
      start(partial, current, 0);
#pragma unroll
      for (int at = 0; at < 2; ++at) {
        scales.of_rows[at] = shared.row_scales[consumer.state.stage][0].of_row(first_row() + lane() / 4, 8 * at);
      }
      load_weights_scales(scales, 0);
      wgmma_wait();
      promote(0, partial, scales);
      start(partial, current, 1);
      load_weights_scales(scales, 1);
      Barrier& empty = consumer.leave_stage();
      current = descriptors(), has_landed = consumer.have_landed();
      if constexpr (GATHERED) fence_proxy_async();
      consumer.release_stage(empty);
      promote(1, partial, scales);
    } while ((left -= BLOCK_K) > 0);
  }

  // The totals cannot lie where an MMA wants its accumulator, beside the partial sums. So each half moves there.
  // Adding zero keeps ptxas from sparing the moves.
  __forceinline__ void add_tail() {
#pragma unroll 1
    for (int left = Gemm::TAIL_K_STEPS; left > 0; left -= BLOCK_K / MMA_K) {
      consumer.acquire_stage();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float acc[COUNT];
#pragma unroll
        for (int at = 0; at < COUNT; ++at) acc[at] = total[half][at] + 0;
        fence_accumulator(acc);
#pragma unroll 1
        for (int k_step = 0; k_step < min(left, BLOCK_K / MMA_K); ++k_step) {
          wgmma_fence();
          issue<Bfloat16, Bfloat16>(acc, descriptors(), half, k_step, true);
          wgmma_commit();
          wgmma_wait();
        }
        fence_accumulator(acc);
#pragma unroll
        for (int at = 0; at < COUNT; ++at) total[half][at] = acc[at] + 0;
      }
      consumer.release_stage(consumer.leave_stage());
    }
  }

  // Each lane loads one of every 32 columns' biases.
  __forceinline__ void add_bias() {
    float own[BLOCK_M / 32];
#pragma unroll
    for (int at = 0; at < BLOCK_M / 32; ++at) own[at] = consumer.gemm.bias_at(consumer.tile, 32 * at + lane());
#pragma unroll
    for (int at = 0; at < BLOCK_M / 4; ++at) {
      float bias = from_lane(own[at / 8], at / 2 % 4 * 8 + accumulator_column() + at % 2);
      float* four = total[at / 32] + at % 32 / 2 * 4;
      four[at % 2] += bias, four[at % 2 + 2] += bias;
    }
  }

  __forceinline__ void run() {
    multiply();
    add_tail();
    if constexpr (BIASED) add_bias();
    consumer.hand_over([&] {
      stage_panel<false, COUNT>(shared.staging, first_row(), [&](int at) {
        const float* pair = total[2 * at / COUNT] + 2 * at % COUNT;
        return ElementD::pack(pair[0], pair[1]);
      });
    });
  }
};
