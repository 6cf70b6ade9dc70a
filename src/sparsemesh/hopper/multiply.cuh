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

template <class Product>
struct Multiplier {
  static constexpr int PANELS = COMMON / PANEL / 2, SLICES = DEPTH / SLICE;
  static constexpr int PART = Product::PART, HELD = (Product::OWN - PART) / 4;  // A thread has a pair for every 4.

  const Product& product;
  Block<Product>& block;
  int first_panel;
  typename Block<Product>::Ring ring;
  u32 parts_staged = 0;
  // A tile's second part waits here, rounded, until a quarter of the way through the next tile.
  bool holding = false;
  u32 held[PANELS][HELD ? HELD : 1] = {};

  // Adds some slices of the current stage, from `base` on, to the total, or starts it with them.
  template <int COUNT>
  __forceinline__ void issue(float (&total)[PANELS][COUNT], int base, int slices, bool add) {
    Operand<Product::OWN_ACROSS> own(block.stages[0].own);
    Operand<Product::COMMON_ACROSS> common(block.stages[0].common + first_panel * PANEL * DEPTH);
    u32 stage = ring.stage * sizeof(block.stages[0]);
    begin_products();
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        u32 a = common.at(stage + panel * PANEL_BYTES, base + slice), b = own.at(stage, base + slice);
        wgmma<Product::COMMON_ACROSS, Product::OWN_ACROSS>(total[panel], a, b, add || slice > 0);
      }
    }
    commit_products();
  }

  void acquire() {
    block.full[ring.stage].template wait<WatchedByOthers>(ring.phase);
    if constexpr (GATHERED) fence_async();  // The gatherers never see their copies land, so they cannot fence them.
  }

  // Leaving the MMAs in flight would hold the stage for most of the next step, since issuing them blocks. The other
  // warpgroup keeps the tensor cores busy meanwhile.
  void release() {
    wait_for_products();
    if (lane() < CLUSTER) block.empty[ring.stage].arrive_in_block(lane());
    ring.advance();
  }

  // Hands COUNT pairs of each panel to the finishers.
  template <int COUNT, class Pair>
  __forceinline__ void stage(Pair pair) {
    block.drained.template wait<WatchedByOthers>(parts_staged++ - 1);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      auto of_panel = [&](int at) { return pair(panel, at); };
      stage_panel<Product::OWN_ON_ROWS, COUNT>(block.staging, first_panel + panel, of_panel);
    }
    fence_async();
    __syncwarp();
    if (lane() == 0) block.staged.arrive();
  }

  __forceinline__ void stage_held() {
    if (HELD > 0 && holding) stage<HELD>([&](int panel, int at) { return held[panel][at]; });
    holding = false;
  }

  template <int N>
  __forceinline__ void multiply(Tile tile) {
    float total[PANELS][N / 2], bias[PANELS][2] = {};
    if constexpr (BIASED) {
#pragma unroll
      for (int at = 0; at < 2 * PANELS; ++at) {
        bias[at / 2][at % 2] = product.bias_at(tile, first_of_warp(first_panel + at / 2) + at % 2 * 8 + lane() / 4);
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
    if (steps == 1) stage_held();
    release();
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      acquire();
      issue(total, 0, SLICES, true);
      if (step == ceil_div(steps, 4)) stage_held();
      release();
    }

#pragma unroll
    for (auto& values : total) pin(values);
    // Past N, whatever is there will do, since nobody reads it.
    auto pair = [&](int panel, int at) {
      float low = total[panel][2 * at % (N / 2)], high = total[panel][(2 * at + 1) % (N / 2)];
      return BIASED ? Element::pack(low + bias[panel][at % 2], high + bias[panel][at % 2]) : Element::pack(low, high);
    };
    stage<(N < PART ? N : PART) / 4>(pair);
    if constexpr (N > PART) {
      holding = true;
#pragma unroll
      for (int at = 0; at < (N - PART) / 4; ++at) {
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) held[panel][at] = pair(panel, PART / 4 + at);
      }
    }
  }

  // Takes the narrowest MMA that covers the rows. Below 64 the loads set the pace, so a few widths will do there.
  template <int N>
  __forceinline__ void multiply_rows(int rows, Tile tile) {
    constexpr int NARROWER = N > 64 ? N - 8 : N > 32 ? 32 : N - 16;
    if constexpr (NARROWER > 0) {
      if (rows <= NARROWER) return multiply_rows<NARROWER>(rows, tile);
    }
    multiply<N>(tile);
  }

  __forceinline__ void run() {
    block.template for_each_tile<WatchedByOthers>([&](Tile tile) {
      if constexpr (Product::RAGGED_SUM) multiply<Product::OWN>(tile);
      else multiply_rows<Product::OWN>(count_own<Product>(tile), tile);
    });
    stage_held();
  }
};
