// The mainloop for a quantized A beside a B in bfloat16. The consumers decode A into the registers that an MMA can
// take.
//
// A tile is 256 by up to 128, or if it is tall 128 by up to 256. A warpgroup then has one panel, and uses each decoded
// fragment twice.
#pragma once
#include "slab_pipeline.cuh"

// A warp decodes a step while the MMAs of the step before still run, so it has two sets of fragments.
template <class Gemm>
struct QuantizedConsumer : SlabConsumer<Gemm> {
  using Shared = SharedStorage<Gemm>;
  using Base = SlabConsumer<Gemm>;
  using Base::acquire_slab, Base::acquire_stage, Base::leave_stage, Base::release_slab, Base::release_stage;
  using Base::gemm, Base::shared, Base::state, Base::slab, Base::tile, Base::warp;

  Quantized format;

  Slab::Reader start_slab(int k) {
    Slab::Reader reader(shared.slabs[slab.stage], gemm.scales[0], warp, M_MAJOR ? tile.m : k);
    acquire_slab();
    return reader;
  }

  // The K tiles of the slab that begins at `k`, from the one AT on, whose first step is decoded already. They are
  // unrolled, which makes their addresses constants.
  // No MMA runs on into the next K tile, or ptxas would keep the fragments of all widths alive at once.
  // The last one decodes a step that nobody uses, since ptxas serialises the MMAs if it may be left halfway.
  template <int AT, int MMAS, int COUNT>
  __forceinline__ void multiply_slab(float (&acc)[MMAS][COUNT], int k, Slab::Reader& reader, Slab::Packed& packed,
                                     Fragments& even) {
    constexpr bool ENDS_SLAB = (AT + 1) * BLOCK_K == SLAB_K, ENDS_STAGE = (AT + 1) % Shared::K_TILES == 0;
    bool goes_on = k + (AT + 1) * BLOCK_K < gemm.size_k;
    Fragments odd;
    this->template issue<2>(acc, even, AT % Shared::K_TILES, 0);
    packed.decode(format, 1, odd);
    if constexpr (!ENDS_SLAB) packed = reader.read(AT + 1);
    this->template issue<2>(acc, odd, AT % Shared::K_TILES, 2);
    if constexpr (ENDS_SLAB) {
      if (goes_on) release_slab(), reader = start_slab(k + SLAB_K);
      packed = reader.read(0);
    }
    [[maybe_unused]] Barrier* empty = ENDS_STAGE ? &leave_stage() : nullptr;
    bool has_landed = ENDS_STAGE && shared.full[state.stage].is_past(state.phase);  // The answer is slow to come.
    wgmma_wait<1>();
    packed.decode(format, 0, even);
    Base::fence_fragments(even);
    if constexpr (ENDS_STAGE) {
      // The branch keeps some of the decoding ahead of the wait for the MMAs. But with three stages, none can wait.
      if (Shared::STAGES < 4) release_stage(*empty);
      if (goes_on && !has_landed) shared.full[state.stage].template wait<NoTimeout>(state.phase);
      if constexpr (GATHERED) fence_proxy_async();
      if (Shared::STAGES >= 4) release_stage(*empty);
    } else {
      wgmma_wait();
      if (!goes_on) release_stage(leave_stage());
    }
    if constexpr (!ENDS_SLAB) {
      if (goes_on) multiply_slab<AT + 1>(acc, k, reader, packed, even);
    }
  }

  // One term of the sum.
  template <int MMAS, int COUNT>
  __forceinline__ void multiply(float (&acc)[MMAS][COUNT]) {
    Fragments even;
    Slab::Reader reader = start_slab(0);
    Slab::Packed packed = reader.read(0);
    packed.decode(format, 0, even);
    acquire_stage();
#pragma unroll 1
    for (int k = 0; k < gemm.size_k; k += SLAB_K) multiply_slab<0>(acc, k, reader, packed, even);
    release_slab();
  }

  template <int N>
  __forceinline__ void mainloop() {
    constexpr int PARTS = BLOCK_M == 128 && 2 * N > Gemm::BLOCK_N ? 2 : 1, COUNT = N / PARTS / 2;
    constexpr bool IS_WIDE = PANELS * N > 128 && PANELS * (N - Gemm::BLOCK_N) > -64;  // No room to load anything early.
    float acc[PANELS * PARTS][COUNT] = {}, bias[PANELS][2] = {};
    if constexpr (!IS_WIDE) this->load_bias(bias);
#pragma unroll
    for (auto& values : acc) fence_accumulator(values);
#pragma unroll 1
    for (int term = 0; term < (M_MAJOR ? gemm.terms : 1); ++term) multiply(acc);
    if constexpr (IS_WIDE) this->load_bias(bias);
    if constexpr (Quantized::GAIN != 1) {
#pragma unroll
      for (auto& values : acc) {
        fence_accumulator(values);
#pragma unroll
        for (float& value : values) value = __fmul_rn(value, Quantized::GAIN);
        if constexpr (Gemm::TAIL_K_STEPS > 0) fence_accumulator(values);
      }
    }
    this->template finish<N>(acc, bias);
  }

  // Each width takes seconds to compile, and tall tiles seldom have few rows.
  template <int N>
  __forceinline__ void narrowest_mainloop(int rows) {
    constexpr int FEW = 128 / PANELS, NARROWER = N - (Gemm::BLOCK_N > FEW && N <= FEW ? FEW / 2 : 16);
    if constexpr (NARROWER > 0) {
      if (rows <= NARROWER) return narrowest_mainloop<NARROWER>(rows);
    }
    mainloop<N>();
  }

  __forceinline__ void run() {
    while (this->take_tile()) narrowest_mainloop<Gemm::BLOCK_N>(extent_n<Gemm>(tile));
  }
};
