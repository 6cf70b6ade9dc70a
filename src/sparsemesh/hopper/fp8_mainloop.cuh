// The mainloop for an FP8 B, each of whose rows has a scale for every K tile, and a quantized A whose scales
// last as long.
//
// The tensor cores sum FP8 in about 14 bits. So the MMAs of a panel and a K tile start from zero, and their sum joins
// the total in float32, times the scales of both sides. Meanwhile the other warpgroup has the tensor cores.
// Every instruction here costs time, since the MMAs leave few issue slots.
#pragma once
#include "fp8_fragments.cuh"
#include "fp8_swapped.cuh"

template <class Gemm>
struct Fp8Consumer : SlabConsumer<Gemm> {
  using Base = SlabConsumer<Gemm>;
  using Base::gemm, Base::shared, Base::state, Base::tile, Base::warp;
  static_assert(!FP8 || PANELS == 2);
  static constexpr int K_TILES = Base::Shared::K_TILES;  // of a stage
  using Reader = Fp8Operand<K_TILES>;

  // So many panels' MMAs start together. With few rows, waiting for them takes longer than they do.
  template <int COUNT>
  static constexpr int TOGETHER = COUNT <= 24 && !M_MAJOR ? 2 : 1;
  template <int COUNT>
  using Operands = PanelOperand[TOGETHER<COUNT>];

  // `k_tile` counts within the stage.
  template <int MANY, int COUNT>
  __forceinline__ void issue(float (&partial)[MANY][COUNT], PanelOperand (&a)[MANY], int k_tile) {
    Operand<ElementB, false> b(shared.stages[0].b);
    for (PanelOperand& operand : a) operand.fence();
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < MANY * K_STEPS; ++at) {
      u32 of_b = b.at(state.stage * sizeof(shared.stages[0]) + k_tile * Gemm::BLOCK_N * SWIZZLE_BYTES, at / MANY);
      wgmma<ElementA, ElementB, false>(partial[at % MANY], a[at % MANY].fragments[at / MANY], of_b, at >= MANY);
    }
    wgmma_commit();
  }

  // Those of this thread's rows of B.
  template <int COUNT>
  __forceinline__ void load_scales(float (&scales)[COUNT], int k_tile) {
#pragma unroll
    for (int at = 0; at < COUNT; ++at) {
      scales[at] = component(shared.row_scales[state.stage][k_tile].of_thread(at / 4), at % 4);
    }
  }

  template <int COUNT>
  static __forceinline__ void apply(Factor factor, float (&scales)[COUNT]) {
    if (__builtin_expect(factor.may_matter, Quantized::BITS == 8)) {
#pragma unroll
      for (float& scale : scales) scale *= factor.value;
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

  template <int MANY>
  static __forceinline__ void read(const Reader& reader, PanelOperand (&a)[MANY], int first = 0) {
#pragma unroll
    for (int at = 0; at < MANY; ++at) a[at] = reader.read(first + at), a[at].fence();
  }

  // From this K tile of a stage to its last. It is given its reader and first operands, and leaves the next one's.
  // After a term's last K tile nobody uses those, but reading them spares a branch. Returns whether K goes on.
  template <int K_TILE, int COUNT>
  __forceinline__ bool multiply_stage(float (&total)[PANELS][COUNT], Reader& reader, Operands<COUNT>& a, u32& k) {
    constexpr int NEXT = (K_TILE + 1) % K_TILES, MANY = TOGETHER<COUNT>;
    float partial[MANY][COUNT], scales[COUNT / 2];
    Factor factor = reader.factor;
    issue(partial, a, K_TILE);
    load_scales(scales, K_TILE);
    if constexpr (MANY == 1) {
      apply(factor, scales);
      wgmma_wait();
      promote(total[0], partial[0], scales);
      read(reader, a, 1);
      issue(partial, a, K_TILE);
    }

    bool goes_on = (k += BLOCK_K) < gemm.size_k;
    int in_slab = Base::Shared::ONE_RING ? NEXT : k % SLAB_K / BLOCK_K;
    Barrier& empty = shared.empty[state.stage];
    if constexpr (NEXT == 0) {
      if (in_slab == 0 || !goes_on) this->release_slab();
      state.advance();
      if ((Base::Shared::ONE_RING || !this->have_landed()) && goes_on) this->acquire_slab(), this->acquire_stage();
      else if constexpr (GATHERED) fence_proxy_async();
    }
    reader.turn_to(this->current_slab(), in_slab);
    if constexpr (MANY == 2) apply(factor, scales);
    NEXT == 0 ? this->release_stage(empty) : wgmma_wait();
#pragma unroll
    for (int at = 0; at < MANY; ++at) promote(total[PANELS - MANY + at], partial[at], scales);
    read(reader, a);
    if constexpr (NEXT > 0) {
      if (goes_on) return multiply_stage<NEXT>(total, reader, a, k);
    }
    return goes_on;
  }

  // One term of the sum.
  template <int COUNT>
  __forceinline__ void multiply(float (&total)[PANELS][COUNT]) {
    Reader reader(gemm.scales[0], warp, M_MAJOR ? tile.m : 0);
    Operands<COUNT> a;
    this->acquire_slab(), this->acquire_stage();
    reader.turn_to(this->current_slab(), 0);
    read(reader, a);
    u32 k = 0;
#pragma unroll 1
    while (multiply_stage<0>(total, reader, a, k)) {}
    if (k % (K_TILES * BLOCK_K)) this->release_stage(this->leave_stage());
  }

  template <int N>
  __forceinline__ void mainloop() {
    float total[PANELS][N / 2] = {}, bias[PANELS][2] = {};
    constexpr bool HAS_ROOM = N <= 64;
    if (HAS_ROOM) this->load_bias(bias);
#pragma unroll 1
    for (int term = 0; term < (M_MAJOR ? gemm.terms : 1); ++term) multiply(total);
    if (!HAS_ROOM) this->load_bias(bias);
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
