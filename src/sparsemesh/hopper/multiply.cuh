// The main loop. Two warpgroups take half the common side each, on the MMA's M side. The block's own side is its N,
// which comes in steps of 8, so a short tile costs only the rows that it has.
#pragma once
#include "block.cuh"
#include "wgmma.cuh"

// One side of the stages, as wgmma addresses it. It lies ACROSS if the sum runs down its rows, not along them.
template <bool ACROSS>
struct Operand {
  u32 first;

  Operand(const Element* panels) : first(matrix_descriptor(shared_address(panels), PANEL_BYTES)) {}

  u32 at(u32 bytes, u32 slice) const { return first + bytes / 16 + slice * (ACROSS ? SLICE * 128 : SLICE * 2) / 16; }
};

// Where this warp's 16 accumulator rows of a panel begin, along the common side.
inline int first_of_warp(int panel) { return panel * PANEL + threadIdx.x / 32 % 4 * 16; }

// Writes rounded pairs of one panel's accumulator to the start of the staging tile, 16 x 16 values at a time.
template <bool OWN_ON_ROWS, int COUNT, class Staged, class Pair>
__forceinline__ void stage_panel(Staged& staging, int panel, Pair pair) {
  int common = first_of_warp(panel) + (OWN_ON_ROWS ? lane() / 8 % 2 * 8 : lane() % 16);
  int own = lane() / 16 * 8 + (OWN_ON_ROWS ? lane() % 8 : 0);
  u32 corner = shared_address(OWN_ON_ROWS ? &staging.rows[own][common] : &staging.rows[common][own]);
  constexpr int OWN_BYTES = OWN_ON_ROWS ? sizeof(staging.rows[0]) : sizeof(Element);
#pragma unroll
  for (int at = 0; at < COUNT; at += 4) {
    store_matrices<OWN_ON_ROWS>(corner + 4 * at * OWN_BYTES, pair(at), pair(at + 1), pair(at + 2), pair(at + 3));
  }
}

// The warpgroups take turns at the tensor cores, so each has one step of the other's to get from a tile's last MMA to
// the next tile's first. Whatever can be done earlier or later is done while its own MMAs run.
template <class Product>
struct Multiplier {
  static constexpr int PANELS = COMMON / PANEL / 2, SLICES = DEPTH / SLICE;
  using Shared = Block<Product>;

  // A thread has a pair of each panel for every 4 of the own side. So many of each, and so many panels, fit in staging.
  static constexpr int PART_PAIRS = Shared::PART_OWN / 4, PART_PANELS = Shared::PART_COMMON / PANEL / 2;
  static constexpr int HELD_PAIRS = PART_PANELS < PANELS ? PART_PAIRS : Product::OWN / 4 - PART_PAIRS;

  const Product& product;
  Shared& block;
  int warpgroup;  // It has this panel, and every second after it.
  typename Shared::Ring ring;
  Tile tile;
  int own;  // of the tile's own side, what is in use
  u32 tiles_taken = 0, parts_staged = 0;
  // A tile's second part waits here, rounded, until the finishers have done with the first.
  bool holding = false;
  u32 held[PART_PANELS][HELD_PAIRS ? HELD_PAIRS : 1] = {};

  void take_tile() {
    tile = block.template tile_on<WatchedByOthers>(tiles_taken++);
    own = count_own<Product>(tile);
  }

  // Adds some slices of the current stage, from `base` on, to the total, or starts it with them.
  template <int COUNT>
  __forceinline__ void issue(float (&total)[PANELS][COUNT], int base, int slices, bool add) {
    Operand<Product::OWN_ACROSS> own(block.stages[0].own);
    Operand<Product::COMMON_ACROSS> common(block.stages[0].common + warpgroup * PANEL * DEPTH);
    u32 stage = ring.stage * sizeof(block.stages[0]);
    begin_products();
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        u32 a = common.at(stage + 2 * panel * PANEL_BYTES, base + slice), b = own.at(stage, base + slice);
        wgmma<Product::COMMON_ACROSS, Product::OWN_ACROSS>(total[panel], a, b, add || slice > 0);
      }
    }
    commit_products();
  }

  void acquire() {
    block.full[ring.stage].template wait<WatchedByOthers>(ring.phase);
    if constexpr (GATHERED) fence_async();  // The gatherers never see their copies land, so they cannot fence them.
  }

  // Leaving the MMAs in flight would hold the stage for most of the next step, since issuing them blocks.
  void release() {
    wait_for_products();
    if (lane() < CLUSTER) block.empty[ring.stage].arrive_in_block(lane());
    ring.advance();
  }

  bool staging_is_free() { return __all_sync(ALL_LANES, block.drained.is_past(parts_staged - 1)); }
  void wait_for_staging() { block.drained.template wait<WatchedByOthers>(parts_staged - 1); }

  // Hands a part to the finishers: COUNT pairs of each of its panels.
  template <int COUNT, class Pair>
  __forceinline__ void stage(Pair pair) {
#pragma unroll
    for (int panel = 0; panel < PART_PANELS; ++panel) {
      auto of_panel = [&](int at) { return pair(panel, at); };
      stage_panel<Product::OWN_ON_ROWS, COUNT>(block.staging, warpgroup + 2 * panel, of_panel);
    }
    __syncwarp();
    if (lane() == 0) block.staged.arrive();
    ++parts_staged;
  }

  __forceinline__ void stage_held(bool may_wait) {
    if (HELD_PAIRS == 0 || !holding) return;
    if (may_wait) wait_for_staging();
    else if (!staging_is_free()) return;
    stage<HELD_PAIRS>([&](int panel, int at) { return held[panel][at]; });
    holding = false;
  }

  // Stages the first part of a result, and holds the second.
  template <int N, class Pair>
  __forceinline__ void hand_over(Pair pair) {
    stage<(N / 4 < PART_PAIRS ? N / 4 : PART_PAIRS)>(pair);
    constexpr int PANELS_BEFORE = PART_PANELS % PANELS, PAIRS_BEFORE = PANELS_BEFORE ? 0 : PART_PAIRS;
    holding = N / 4 > PAIRS_BEFORE;
#pragma unroll
    for (int at = 0; at < N / 4 - PAIRS_BEFORE; ++at) {
#pragma unroll
      for (int panel = 0; panel < PART_PANELS; ++panel) {
        held[panel][at] = pair(PANELS_BEFORE + panel, PAIRS_BEFORE + at);
      }
    }
  }

  template <int N>
  __forceinline__ void multiply() {
    float total[PANELS][N / 2], bias[PANELS][2] = {};
    if constexpr (BIASED) {
#pragma unroll
      for (int at = 0; at < 2 * PANELS; ++at) {
        bias[at / 2][at % 2] = product.bias_at(tile, first_of_warp(warpgroup + at / 2 * 2) + at % 2 * 8 + lane() / 4);
      }
    }

    // The first step stands apart, or ptxas would keep the accumulators of all widths alive between tiles.
    int steps = count_steps(product, tile);
    acquire();
    if constexpr (Product::RAGGED_SUM) {
      int unused = steps * SLICES - product.count_slices(tile);
      issue(total, unused, 1, false);
#pragma unroll 1
      for (int slice = unused + 1; slice < SLICES; ++slice) issue(total, slice, 1, true);
    } else {
      issue(total, 0, SLICES, false);
    }
#pragma unroll 1
    for (int left = steps - 1; left > 0; --left) {
      stage_held(false);
      release();
      acquire();
      issue(total, 0, SLICES, true);
    }
    stage_held(true);
    take_tile();
    wait_for_staging();
    release();

#pragma unroll
    for (auto& values : total) pin(values);
    // Past N, whatever is there will do, since nobody reads it.
    hand_over<N>([&](int panel, int at) {
      float low = total[panel][2 * at % (N / 2)], high = total[panel][(2 * at + 1) % (N / 2)];
      return BIASED ? Element::pack(low + bias[panel][at % 2], high + bias[panel][at % 2]) : Element::pack(low, high);
    });
  }

  // Takes the narrowest MMA that covers the rows. Below 64 the loads set the pace, so a few widths will do there.
  template <int N>
  __forceinline__ void multiply_rows() {
    constexpr int NARROWER = N > 64 ? N - 8 : N > 32 ? 32 : N - 16;
    if constexpr (NARROWER > 0) {
      if (own <= NARROWER) return multiply_rows<NARROWER>();
    }
    multiply<N>();
  }

  __forceinline__ void run() {
    for (take_tile(); tile.group >= 0;) {
      if constexpr (Product::RAGGED_SUM) multiply<Product::OWN>();
      else multiply_rows<Product::OWN>();
    }
    stage_held(true);
  }
};
