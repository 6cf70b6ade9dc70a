// The consumers' mainloop. Two warpgroups take half of BLOCK_M each. An MMA's N comes in steps of 8, so a tile that is
// short along N costs only the rows that it has.
#pragma once
#include "shared_storage.cuh"
#include "wgmma.cuh"

// A or B in the stages, as wgmma addresses it. It is K-major unless MN_MAJOR.
template <class Value, bool MN_MAJOR>
struct Operand {
  static constexpr int K_STEP_BYTES = MMA_K * (MN_MAJOR ? SWIZZLE_BYTES : sizeof(Value));
  u32 first;

  Operand(const Value* panels) : first(smem_descriptor(shared_address(panels), PANEL_BYTES<Value>)) {}

  u32 at(u32 bytes, u32 k_step) const { return first + bytes / 16 + k_step * K_STEP_BYTES / 16; }
};

// Where this warp's 16 accumulator rows of a panel begin, along M.
inline int first_of_warp(int panel) { return panel * MMA_M + threadIdx.x / 32 % 4 * 16; }

// Writes rounded pairs of a warp's accumulator to the staging tile, from `first` along M, 16 x 16 values at a time.
template <bool N_ON_ROWS, int COUNT, class Staged, class Pair>
__forceinline__ void stage_panel(Staged& staging, int first, Pair pair) {
  int m = first + (N_ON_ROWS ? lane() / 8 % 2 * 8 : lane() % 16);
  int n = lane() / 16 * 8 + (N_ON_ROWS ? lane() % 8 : 0);
  u32 corner = shared_address(N_ON_ROWS ? &staging.rows[n][m] : &staging.rows[m][n]);
  constexpr int N_BYTES = N_ON_ROWS ? sizeof(staging.rows[0]) : sizeof(ElementD);
#pragma unroll
  for (int at = 0; at < COUNT; at += 4) {
    stmatrix<N_ON_ROWS>(corner + 4 * at * N_BYTES, pair(at), pair(at + 1), pair(at + 2), pair(at + 3));
  }
}

// The warpgroups alternate at the tensor cores, so each has one K tile of the other's to get from a tile's last MMA to
// the next tile's first. Whatever can be done earlier or later is done while its own MMAs run.
template <class Gemm>
struct Consumer {
  static constexpr int K_STEPS = BLOCK_K / MMA_K;
  using Shared = SharedStorage<Gemm>;

  // A thread has a pair of each panel for every 4 along N. So many of each, and so many panels, fit in staging.
  static constexpr int SUBTILE_PAIRS = Shared::SUBTILE_N / 4, SUBTILE_PANELS = Shared::SUBTILE_M / MMA_M / 2;
  static constexpr int HELD_PAIRS = SUBTILE_PANELS < PANELS ? SUBTILE_PAIRS : Gemm::BLOCK_N / 4 - SUBTILE_PAIRS;

  const Gemm& gemm;
  Shared& shared;
  int warpgroup;
  typename Shared::State state;
  Tile tile;
  int used_n;
  u32 tiles_taken = 0, subtiles_staged = 0;
  // A tile's second subtile waits here, rounded, until the epilogue has done with the first.
  bool holding = false;
  u32 held[SUBTILE_PANELS][HELD_PAIRS ? HELD_PAIRS : 1] = {};

  void take_tile() {
    tile = shared.template wait_for_tile<NoTimeout>(tiles_taken++);
    used_n = extent_n<Gemm>(tile);
  }

  // Adds some K steps of the current stage, from `base` on, to the accumulator, or starts it with them.
  template <int COUNT>
  __forceinline__ void issue(float (&acc)[PANELS][COUNT], int base, int k_steps, bool accumulate) {
    Operand<ElementB, Gemm::B_MN_MAJOR> b(shared.stages[0].b);
    Operand<ElementA, Gemm::A_MN_MAJOR> a(shared.stages[0].a + warpgroup * MMA_M * BLOCK_K);
    u32 stage = state.stage * sizeof(shared.stages[0]);
    wgmma_fence();
#pragma unroll
    for (int k_step = 0; k_step < k_steps; ++k_step) {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        u32 of_a = a.at(stage + 2 * panel * PANEL_BYTES<ElementA>, base + k_step), of_b = b.at(stage, base + k_step);
        wgmma<ElementA, ElementB, Gemm::A_MN_MAJOR, Gemm::B_MN_MAJOR>(acc[panel], of_a, of_b, accumulate || k_step > 0);
      }
    }
    wgmma_commit();
  }

  void acquire() {
    shared.full[state.stage].template wait<NoTimeout>(state.phase);
    if constexpr (GATHERED) fence_proxy_async();  // The gather warps never see their copies land, so they cannot.
  }

  // Leaving the MMAs in flight would hold the stage for most of the next K tile, since issuing them blocks.
  void release() {
    wgmma_wait();
    if (lane() < CLUSTER) shared.empty[state.stage].arrive_in_block(lane());
    state.advance();
  }

  bool staging_is_free() { return __all_sync(ALL_LANES, shared.drained.is_past(subtiles_staged - 1)); }
  void wait_for_staging() { shared.drained.template wait<NoTimeout>(subtiles_staged - 1); }

  // Hands a subtile to the epilogue: COUNT pairs of each of its panels.
  template <int COUNT, class Pair>
  __forceinline__ void stage(Pair pair) {
#pragma unroll
    for (int panel = 0; panel < SUBTILE_PANELS; ++panel) {
      auto of_panel = [&](int at) { return pair(panel, at); };
      stage_panel<Gemm::N_ON_ROWS, COUNT>(shared.staging, first_of_warp(warpgroup + 2 * panel), of_panel);
    }
    arrive_as_warp(shared.staged);
    ++subtiles_staged;
  }

  __forceinline__ void stage_held(bool may_wait) {
    if (HELD_PAIRS == 0 || !holding) return;
    if (may_wait) wait_for_staging();
    else if (!staging_is_free()) return;
    stage<HELD_PAIRS>([&](int panel, int at) { return held[panel][at]; });
    holding = false;
  }

  // Stages the first subtile of a result, and holds the second.
  template <int N, class Pair>
  __forceinline__ void hand_over(Pair pair) {
    stage<(N / 4 < SUBTILE_PAIRS ? N / 4 : SUBTILE_PAIRS)>(pair);
    constexpr int PANELS_BEFORE = SUBTILE_PANELS % PANELS, PAIRS_BEFORE = PANELS_BEFORE ? 0 : SUBTILE_PAIRS;
    holding = N / 4 > PAIRS_BEFORE;
#pragma unroll
    for (int at = 0; at < N / 4 - PAIRS_BEFORE; ++at) {
#pragma unroll
      for (int panel = 0; panel < SUBTILE_PANELS; ++panel) {
        held[panel][at] = pair(PANELS_BEFORE + panel, PAIRS_BEFORE + at);
      }
    }
  }

  template <int N>
  __forceinline__ void mainloop() {
    float acc[PANELS][N / 2], bias[PANELS][2] = {};
    if constexpr (BIASED) {
#pragma unroll
      for (int at = 0; at < 2 * PANELS; ++at) {
        bias[at / 2][at % 2] = gemm.bias_at(tile, first_of_warp(warpgroup + at / 2 * 2) + at % 2 * 8 + lane() / 4);
      }
    }

    // The first K tile is peeled off, or ptxas would keep the accumulators of all widths alive between tiles.
    int k_tiles = count_k_tiles(gemm, tile) + Gemm::TAIL_K_STEPS / K_STEPS;
    acquire();
    if constexpr (Gemm::K_GROUPED) {
      int unused = k_tiles * K_STEPS - gemm.count_k_steps(tile);
      issue(acc, unused, 1, false);
#pragma unroll 1
      for (int k_step = unused + 1; k_step < K_STEPS; ++k_step) issue(acc, k_step, 1, true);
    } else {
      issue(acc, 0, K_STEPS, false);
    }
#pragma unroll 1
    for (int left = k_tiles - 1; left > 0; --left) {
      stage_held(false);
      release();
      acquire();
      issue(acc, 0, K_STEPS, true);
    }
    if constexpr (Gemm::TAIL_K_STEPS % K_STEPS > 0) {
      stage_held(false);
      release();
      acquire();
      issue(acc, 0, Gemm::TAIL_K_STEPS % K_STEPS, true);
    }
    stage_held(true);
    take_tile();
    wait_for_staging();
    release();

#pragma unroll
    for (auto& values : acc) fence_accumulator(values);
    // Past N, whatever is there will do, since nobody reads it.
    hand_over<N>([&](int panel, int at) {
      float low = acc[panel][2 * at % (N / 2)], high = acc[panel][(2 * at + 1) % (N / 2)];
      return BIASED ? ElementD::pack(low + bias[panel][at % 2], high + bias[panel][at % 2]) : ElementD::pack(low, high);
    });
  }

  // Takes the narrowest MMA that covers the rows. Below 64 the loads set the pace, so a few widths will do there.
  template <int N>
  __forceinline__ void narrowest_mainloop() {
    constexpr int NARROWER = N > 64 ? N - 8 : N > 32 ? 32 : N - 16;
    if constexpr (NARROWER > 0) {
      if (used_n <= NARROWER) return narrowest_mainloop<NARROWER>();
    }
    mainloop<N>();
  }

  __forceinline__ void run() {
    for (take_tile(); tile.group >= 0;) {
      if constexpr (Gemm::K_GROUPED) mainloop<Gemm::BLOCK_N>();
      else narrowest_mainloop<Gemm::BLOCK_N>();
    }
    stage_held(true);
  }
};
