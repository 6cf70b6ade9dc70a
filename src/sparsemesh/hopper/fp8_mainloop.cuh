// The mainloop for an FP8 B, each of whose rows has a scale for every K tile, and a quantized A whose scales
// last as long.
//
// The tensor cores sum FP8 in about 14 bits. So the MMAs of a panel and a K tile start from zero, and their sum joins
// the total in float32, times the scales of both sides. Meanwhile the other warpgroup has the tensor cores.
#pragma once
#include "fp8_fragments.cuh"
#include "fp8_swapped.cuh"

template <class Gemm>
struct Fp8Consumer : SlabConsumer<Gemm> {
  using Base = SlabConsumer<Gemm>;
  using Base::gemm, Base::shared, Base::state, Base::slab, Base::tile, Base::warp;
  static_assert(!FP8 || PANELS == 2);

  template <int COUNT>
  __forceinline__ void issue(float (&partial)[COUNT], PanelOperand& a) {
    Operand<ElementB, false> b(shared.stages[0].b);
#pragma unroll
    for (auto& fragment : a.fragments) fence_fragment(fragment);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < K_STEPS; ++step) {
      u32 of_b = b.at(state.stage * sizeof(shared.stages[0]), step);
      wgmma<ElementA, ElementB, false>(partial, a.fragments[step], of_b, step > 0);
    }
    wgmma_commit();
  }

  // Those of this thread's rows of B, times the reader's factor.
  template <int COUNT>
  __forceinline__ void load_scales(float (&scales)[COUNT], float factor) {
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      float4 four = shared.row_scales[state.stage].of_thread(at / 4);
      scales[at] = factor * (at % 4 == 0 ? four.x : at % 4 == 1 ? four.y : at % 4 == 2 ? four.z : four.w);
    }
    fence_accumulator(scales);
  }

  template <int COUNT>
  static __forceinline__ void promote(
      float (&total)[COUNT], float (&partial)[COUNT], const float (&scales)[COUNT / 2]) {
    fence_accumulator(partial);
#pragma unroll
    for (int at = 0; at < COUNT; ++at) total[at] = fmaf(partial[at], scales[at / 4 * 2 + at % 2], total[at]);
  }

  Fp8Operand reader_at(u32 k) const {
    return {shared.slabs[slab.stage], gemm.scales[0], warp,
            M_MAJOR ? tile.m : int(k / SLAB_K * SLAB_K), int(k % SLAB_K / BLOCK_K)};
  }

  // One term of the sum. Its last K tile reads a panel that nobody uses, which spares a branch.
  template <int COUNT>
  __forceinline__ void multiply(float (&total)[PANELS][COUNT]) {
    constexpr bool READS_AHEAD = COUNT <= 32;  // There is room for a panel beside the one that the MMAs read.
    this->acquire_slab();
    Fp8Operand reader = reader_at(0);
    auto first = reader.read(0), second = first;
    this->acquire_stage();
    u32 k = 0;
#pragma unroll 1
    do {
      float partial[COUNT], scales[COUNT / 2];
      issue(partial, first);
      load_scales(scales, reader.factor);
      if constexpr (READS_AHEAD) second = reader.read(1);
      wgmma_wait();
      promote(total[0], partial, scales);
      if constexpr (!READS_AHEAD) second = reader.read(1);
      issue(partial, second);
      k += BLOCK_K;
      bool goes_on = k < gemm.size_k;
      if (k % SLAB_K == 0 || !goes_on) this->release_slab();
      Barrier& empty = this->leave_stage();
      if (!this->have_landed() && goes_on) this->acquire_slab(), this->acquire_stage();
      else if constexpr (GATHERED) fence_proxy_async();
      reader = reader_at(k);
      if constexpr (READS_AHEAD) first = reader.read(0);
      this->release_stage(empty);
      promote(total[1], partial, scales);
      if constexpr (!READS_AHEAD) first = reader.read(0);
    } while (k < gemm.size_k);
  }

  template <int N>
  __forceinline__ void mainloop() {
    float total[PANELS][N / 2] = {}, bias[PANELS][2] = {};
#pragma unroll 1
    for (int term = 0; term < (M_MAJOR ? gemm.terms : 1); ++term) multiply(total);
    this->load_bias(bias);
    this->template finish<N>(total, bias);
  }

  // With few rows, A's loads set the pace, and a few widths will do.
  template <int N>
  __forceinline__ void narrowest_mainloop(int rows) {
    constexpr int NARROWER = N > 48 ? N - 8 : N - 16;
    if constexpr (NARROWER > 0) {
      if (rows <= NARROWER) return narrowest_mainloop<NARROWER>(rows);
    }
    mainloop<N>();
  }

  __forceinline__ void run() {
    constexpr bool MAY_SWAP = Gemm::BLOCK_N > MOST_FP8_N;
    constexpr int WIDEST = MAY_SWAP ? 80 : Gemm::BLOCK_N;  // Beyond it, all 128 rows take less time.
    while (this->take_tile()) {
      int rows = extent_n<Gemm>(tile);
      if (rows <= WIDEST) narrowest_mainloop<WIDEST>(rows);
      else if constexpr (MAY_SWAP) SwappedTile<Gemm>{*this}.run();
    }
  }
};
