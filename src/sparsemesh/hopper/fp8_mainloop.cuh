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
  using Base::gemm, Base::shared, Base::state, Base::tile, Base::warp;
  static_assert(!FP8 || PANELS == 2);
  static constexpr int STAGE_K_TILES = Base::Shared::K_TILES;

  // There is room for a panel beside the one that the MMAs read.
  template <int COUNT>
  static constexpr bool READS_AHEAD = COUNT <= 32;
  template <int COUNT>
  using Reader = Fp8Operand<READS_AHEAD<COUNT>>;

  // `k_tile` counts within the stage.
  template <int COUNT>
  __forceinline__ void issue(float (&partial)[COUNT], PanelOperand& a, int k_tile) {
    Operand<ElementB, false> b(shared.stages[0].b);
#pragma unroll
    for (auto& fragment : a.fragments) fence_fragment(fragment);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < K_STEPS; ++step) {
      u32 of_b = b.at(state.stage * sizeof(shared.stages[0]) + k_tile * Gemm::BLOCK_N * SWIZZLE_BYTES, step);
      wgmma<ElementA, ElementB, false>(partial, a.fragments[step], of_b, step > 0);
    }
    wgmma_commit();
  }

  // Those of this thread's rows of B, times the reader's factor.
  template <int COUNT>
  __forceinline__ void load_scales(float (&scales)[COUNT], const Reader<2 * COUNT>& reader, int k_tile) {
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      scales[at] = component(shared.row_scales[state.stage][k_tile].of_thread(at / 4), at % 4);
    }
    if (reader.may_have_factor) {
#pragma unroll
      for (float& scale : scales) scale *= reader.factor;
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

  // From this K tile of a slab to its last. It is given its reader and first panel, and leaves the next one's. A term's
  // last K tile reads a panel that nobody uses, which spares a branch. Returns whether any of K is `left`.
  template <int K_TILE, int COUNT>
  __forceinline__ bool multiply_slab(float (&total)[2][COUNT], Reader<COUNT>& reader, PanelOperand& first, int& left) {
    constexpr int NEXT = (K_TILE + 1) % (SLAB_K / BLOCK_K), IN_STAGE = K_TILE % STAGE_K_TILES;
    constexpr bool ENDS_STAGE = NEXT % STAGE_K_TILES == 0;
    float partial[COUNT], scales[COUNT / 2];
    PanelOperand second;
    issue(partial, first, IN_STAGE);
    load_scales(scales, reader, IN_STAGE);
    if constexpr (READS_AHEAD<COUNT>) second = reader.read(1);
    wgmma_wait();
    promote(total[0], partial, scales);
    if constexpr (!READS_AHEAD<COUNT>) second = reader.read(1);
    issue(partial, second, IN_STAGE);

    bool goes_on = (left -= BLOCK_K) > 0;
    Barrier& empty = shared.empty[state.stage];
    if (ENDS_STAGE) state.advance();
    if constexpr (NEXT == 0) {
      this->release_slab();
      if ((Base::Shared::ONE_RING || !this->have_landed()) && goes_on) this->acquire_slab(), this->acquire_stage();
      else if constexpr (GATHERED) fence_proxy_async();
    } else if (ENDS_STAGE && goes_on) {
      this->acquire_stage();
    }
    reader.turn_to(this->current_slab(), NEXT);
    if constexpr (READS_AHEAD<COUNT>) first = reader.read(0);
    ENDS_STAGE ? this->release_stage(empty) : wgmma_wait();
    promote(total[1], partial, scales);
    if constexpr (!READS_AHEAD<COUNT>) first = reader.read(0);
    if constexpr (NEXT > 0) {
      if (goes_on) return multiply_slab<NEXT>(total, reader, first, left);
    }
    return goes_on;
  }

  // One term of the sum.
  template <int COUNT>
  __forceinline__ void multiply(float (&total)[2][COUNT]) {
    Reader<COUNT> reader(gemm.scales[0], warp, M_MAJOR ? tile.m : 0);
    this->acquire_slab(), this->acquire_stage();
    reader.turn_to(this->current_slab(), 0);
    PanelOperand first = reader.read(0);
#pragma unroll 1
    for (int left = gemm.size_k; multiply_slab<0>(total, reader, first, left);) {}
    if (ceil_div(gemm.size_k, BLOCK_K) % (SLAB_K / BLOCK_K) == 0) return;
    this->release_slab();
    if constexpr (STAGE_K_TILES > 1) this->release_stage(this->leave_stage());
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
    constexpr int NARROWER = N > 32 ? N - 8 : N - 16;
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
