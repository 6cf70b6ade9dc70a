// The mainloop for an FP8 B, each of whose rows has a scale for every K tile, and a quantized A.
//
// The tensor cores sum FP8 in about 14 bits. So the MMAs of a panel and a K tile start from zero, and their sum joins
// the total in float32, times the scales of both sides. Meanwhile the other warpgroup has the tensor cores.
#pragma once
#include "fp8_fragments.cuh"
#include "slab_pipeline.cuh"

template <class Gemm>
struct Fp8Consumer : SlabConsumer<Gemm> {
  using Base = SlabConsumer<Gemm>;
  using Base::gemm, Base::shared, Base::state, Base::slab, Base::tile, Base::warp;
  static_assert(!FP8 || (PANELS == 2 && SCALE_COLUMNS == (Quantized::BITS == 8 ? BLOCK_K : MMA_K)));

  template <int COUNT>
  __forceinline__ void issue(float (&partial)[COUNT], PanelFragments& a) {
    Operand<ElementB, false> b(shared.stages[0].b);
#pragma unroll
    for (auto& fragment : a) fence_fragment(fragment);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < K_STEPS; ++step) {
      u32 of_b = b.at(state.stage * sizeof(shared.stages[0]), step);
      wgmma<typename Fp8Operand::Code, ElementB, false>(partial, a[step], of_b, step > 0);
    }
    wgmma_commit();
  }

  // Those of this thread's rows of B.
  template <int COUNT, class Reader>
  __forceinline__ void load_scales(float (&scales)[COUNT], const Reader& reader) {
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      float4 four = shared.row_scales[state.stage].of_thread(at / 4);
      scales[at] = at % 4 == 0 ? four.x : at % 4 == 1 ? four.y : at % 4 == 2 ? four.z : four.w;
      if constexpr (!Reader::ROWS_DIFFER) scales[at] *= reader.factor;
    }
  }

  template <int COUNT>
  static __forceinline__ void promote(
      float (&total)[COUNT], float (&partial)[COUNT], const float (&scales)[COUNT / 2], const float (&factors)[2]) {
    fence_accumulator(partial);
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      float sum = Fp8Operand::ROWS_DIFFER ? __fmul_rn(partial[at], factors[at / 2 % 2]) : partial[at];
      total[at] = fmaf(sum, scales[at / 4 * 2 + at % 2], total[at]);
    }
  }

  // The K tile at `k`.
  template <int COUNT>
  __forceinline__ void multiply(float (&total)[PANELS][COUNT], int k) {
    constexpr bool READS_AHEAD = COUNT <= 32;  // There is room for the fragments of both panels.
    int within = k % SLAB_K;
    if (within == 0) this->acquire_slab();
    Fp8Operand reader(shared.slabs[slab.stage], gemm.scales[0], warp, M_MAJOR ? tile.m : k - within, within / BLOCK_K);
    PanelFragments a[PANELS];
    float partial[COUNT], scales[COUNT / 2], factors[PANELS][2];
    reader.read(0, a[0], factors[0]);
    this->acquire_stage();
    issue(partial, a[0]);
    load_scales(scales, reader);
    if constexpr (READS_AHEAD) reader.read(1, a[1], factors[1]);
    wgmma_wait();
    if constexpr (!READS_AHEAD && !Fp8Operand::ROWS_DIFFER) reader.read(1, a[1], factors[1]);
    promote(total[0], partial, scales, factors[0]);
    if constexpr (!READS_AHEAD && Fp8Operand::ROWS_DIFFER) reader.read(1, a[1], factors[1]);
    issue(partial, a[1]);
    if (within + BLOCK_K == SLAB_K || k + BLOCK_K >= gemm.size_k) this->release_slab();
    this->release_stage(this->leave_stage());
    promote(total[1], partial, scales, factors[1]);
  }

  template <int N>
  __forceinline__ void mainloop() {
    float total[PANELS][N / 2] = {}, bias[PANELS][2] = {};
#pragma unroll 1
    for (int term = 0; term < (M_MAJOR ? gemm.terms : 1); ++term) {
#pragma unroll 1
      for (int k = 0; k < gemm.size_k; k += BLOCK_K) multiply(total, u32(k));
    }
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
    while (this->take_tile()) narrowest_mainloop<Gemm::BLOCK_N>(extent_n<Gemm>(tile));
  }
};
