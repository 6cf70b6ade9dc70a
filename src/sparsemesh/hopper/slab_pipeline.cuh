// What the two mainloops for a quantized A share. A has a ring of slabs beside the stages, which hold only B.
#pragma once
#include "mainloop.cuh"

// One warp keeps the slabs full, and asks for the next tile. LoRA's factor comes through them too.
template <class Gemm>
__forceinline__ void load_slabs(const Gemm& gemm, SharedStorage<Gemm>& shared) {
  PipelineState<SharedStorage<Gemm>::SLABS> state;
  constexpr bool ONE_RING = SharedStorage<Gemm>::ONE_RING;
  Barrier *slab_full = ONE_RING ? shared.full : shared.slab_full;
  Barrier *slab_empty = ONE_RING ? shared.empty : shared.slab_empty;
  auto start = [&](auto load_codes) {
    slab_empty[state.stage].wait(state.phase - 1);
    __syncwarp();
    if (elect_one()) {
      slab_full[state.stage].arrive_expecting(BOXES * BOX_BYTES);
      load_codes(shared.slabs[state.stage].codes, slab_full[state.stage]);
    }
  };
  shared.for_each_tile([&](Tile tile) {
    int each = ceil_div(gemm.size_k, SLAB_K), slabs = gemm.terms * each;
    ExpertScales scales(gemm.scales, tile.group);
    // The consumers of a full tile have registers for its bias only after their last MMA.
    if constexpr (BIASED) prefetch_line(gemm.find_bias(tile, BLOCK_M / 32 * lane()));
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab, state.advance()) {
      int term = slab >= each, k = (slab - term * each) * SLAB_K;
      auto corner_of = [&](int box) { return gemm.corner(tile, term, k, box); };
      auto load_codes = [&](char* codes, Barrier& full) {
        load_boxes(gemm.matrices, tile.group, corner_of, codes, full, gemm.hint());
        if (slab == max(slabs - 2, 0)) shared.wanted.arrive();
      };
      Barrier& full = slab_full[state.stage];
      shared.slabs[state.stage].load(scales, full, corner_of, [&] { start(load_codes); });
    }
#pragma unroll 1
    for (int k = 0; k < Gemm::TAIL_K_STEPS * MMA_K; k += BLOCK_K, state.advance()) {
      start([&](char* codes, Barrier& full) { gemm.load_factor(tile, k, reinterpret_cast<ElementA*>(codes), full); });
      slab_full[state.stage].arrive();
    }
  });
}

// A consumer warp's place in both rings, and the end of a tile.
template <class Gemm>
struct SlabConsumer {
  using Shared = SharedStorage<Gemm>;
  static_assert(IS_SAME<ElementB, Bfloat16> || FP8);

  const Gemm& gemm;
  Shared& shared;
  int warp;
  typename Shared::State state;
  PipelineState<Shared::SLABS> slab;  // unless it is ONE_RING
  Tile tile;
  u32 tiles_taken = 0;

  // False once no work is left.
  bool take_tile() { return (tile = shared.template wait_for_tile<NoTimeout>(tiles_taken++)).group >= 0; }

  void acquire_stage() {
    shared.full[state.stage].template wait<NoTimeout>(state.phase);
    if constexpr (GATHERED) fence_proxy_async();
  }

  template <int BLOCKS>
  static void arrive_in(Barrier& barrier) {
    static_assert(!FP8 || BLOCKS == 1);
    if constexpr (FP8) {  // There is no register for the lane's number.
      if (elect_one()) barrier.arrive();
    } else if (lane() < BLOCKS) {
      BLOCKS == 1 ? barrier.arrive() : barrier.arrive_in_block(lane());
    }
  }

  Slab& current_slab() const { return shared.slabs[Shared::ONE_RING ? state.stage : slab.stage]; }

  void acquire_slab() {
    if (!Shared::ONE_RING) shared.slab_full[slab.stage].template wait<NoTimeout>(slab.phase);
  }

  // Whether acquiring both would return at once.
  bool have_landed() {
    bool has_slab = Shared::ONE_RING || shared.slab_full[slab.stage].is_past(slab.phase);
    return has_slab & shared.full[state.stage].is_past(state.phase);
  }

  void release_slab() {
    if (Shared::ONE_RING) return;
    Barrier& empty = shared.slab_empty[slab.stage];
    slab.advance();
    __syncwarp(), arrive_in<1>(empty);
  }

  Barrier& leave_stage() {
    Barrier& empty = shared.empty[state.stage];
    state.advance();
    return empty;
  }

  static void release_stage(Barrier& empty) {
    if (Shared::ONE_RING) __syncwarp();
    wgmma_wait(), arrive_in<CLUSTER>(empty);
  }

  template <int K_STEPS = 2>
  static void fence_fragments(Fragments& a) {
#pragma unroll
    for (int at = 0; at < PANELS * K_STEPS; ++at) fence_fragment(a[at % PANELS][at / PANELS]);
  }

  // MMAs in bfloat16. `k_tile` counts within the stage.
  // Two accumulators are two panels, or else the two halves of one panel's N.
  template <int K_STEPS, int MMAS, int COUNT>
  __forceinline__ void issue(float (&acc)[MMAS][COUNT], Fragments& a, int k_tile, int first_k_step) {
    Operand<ElementB, false> b(shared.stages[0].b);
    fence_fragments<K_STEPS>(a);
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < MMAS * K_STEPS; ++at) {
      int row = k_tile * Gemm::BLOCK_N + at % MMAS / PANELS * 2 * COUNT;
      u32 of_b = b.at(state.stage * sizeof(shared.stages[0]) + row * SWIZZLE_BYTES, first_k_step + at / MMAS);
      wgmma<Bfloat16, Bfloat16, false>(acc[at % MMAS], a[at % PANELS][at / MMAS], of_b, true);
    }
    wgmma_commit();
  }

  // The factor's rows are read in the order of the accumulator's.
  template <int MMAS, int COUNT>
  __forceinline__ void add_tail(float (&acc)[MMAS][COUNT]) {
#pragma unroll 1
    for (int left = Gemm::TAIL_K_STEPS; left > 0; left -= BLOCK_K / MMA_K) {
      acquire_slab(), acquire_stage();
#pragma unroll 1
      for (int k_step = 0; k_step < min(left, BLOCK_K / MMA_K); ++k_step) {
        Fragments a;
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
          u32 row = place_along_m(warp, panel, lane() / 8 % 2, lane() % 8);
          u32 codes = shared_address(current_slab().codes);
          ldmatrix(a[panel][0], codes + swizzled_place(row, 2 * k_step + lane() / 16));
        }
        issue<1>(acc, a, 0, k_step);
        wgmma_wait();
      }
      release_slab(), release_stage(leave_stage());
    }
  }

  // Rounds the tile's `sum(panel, at)` into the staging tile.
  template <int N, class Sum>
  __forceinline__ void stage(Sum sum) {
    if constexpr (M_MAJOR) {
      ElementD* first = &shared.staging.rows[accumulator_column()][place_along_m(warp, 0, 0, lane() / 4)];
#pragma unroll
      for (int at = 0; at < N / 4; ++at) {
        ElementD* place = first + (at / 2 * 8 + at % 2) * (sizeof(shared.staging.rows[0]) / sizeof(ElementD));
        int own = at / 2 * 4 + at % 2;
        auto pair = [&](int panel) { return int(ElementD::pack(sum(panel, own), sum(panel, own + 2))); };
        // The panels' pairs are neighbours in 4 bits, and apart they would meet in the same banks.
        if constexpr (PANELS == 1) *reinterpret_cast<int*>(place) = pair(0);
        else if constexpr (Quantized::BITS == 4) *reinterpret_cast<int2*>(place) = {pair(0), pair(1)};
        else *reinterpret_cast<int*>(place) = pair(0), *reinterpret_cast<int*>(place + 16) = pair(1);
      }
    } else {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        auto pair = [&](int at) { return ElementD::pack(sum(panel, 2 * at), sum(panel, 2 * at + 1)); };
        stage_panel<true, N / 4>(
            shared.staging, FP8 ? place_along_m(warp, panel, 0, 0) : first_of_warp(warp / 4 + 2 * panel), pair);
      }
    }
  }

  __forceinline__ void load_bias(float (&bias)[PANELS][2]) {
#pragma unroll
    for (int at = 0; at < 2 * PANELS && BIASED; ++at) {
      bias[at / 2][at % 2] = gemm.bias_at(tile, place_along_m(warp, at / 2, at % 2, lane() / 4));
    }
  }

  template <class Fill>
  __forceinline__ void hand_over(Fill fill_staging) {
    shared.drained.template wait<NoTimeout>(tiles_taken - 2);
    fill_staging();
    arrive_as_warp(shared.staged);
    __syncwarp();  // Or ptxas may take the warp to stay divided, and give up its uniform registers.
  }

  // Adds LoRA's term and the bias, and hands the tile to the epilogue.
  template <int N, int MMAS, int COUNT>
  __forceinline__ void finish(float (&acc)[MMAS][COUNT], const float (&bias)[PANELS][2]) {
    if constexpr (FP8 && Gemm::TAIL_K_STEPS > 0) {
#pragma unroll
      for (auto& values : acc) fence_accumulator(values);
    }
    add_tail(acc);
#pragma unroll
    for (auto& values : acc) fence_accumulator(values);

    hand_over([&] {
      stage<N>([&](int panel, int at) {
        float sum = acc[panel + at / COUNT][at % COUNT];
        return BIASED ? sum + bias[panel][at / 2 % 2] : sum;
      });
    });
  }
};
