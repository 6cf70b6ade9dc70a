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

// The place along the common side of a thread's first accumulator row in this panel. Its second is 8 further on.
inline int first_of_warp(int panel) { return panel * PANEL + threadIdx.x / 32 % 4 * 16; }

// Rounds one panel's accumulator into the staging tile, 16 x 16 at a time.
template <bool OWN_ON_ROWS, int COUNT, class Staged>
__forceinline__ void stage_panel(float (&total)[COUNT], Staged& staging, int panel) {
  int common = first_of_warp(panel) + (OWN_ON_ROWS ? lane() / 8 % 2 * 8 : lane() % 16);
  int own = lane() / 16 * 8 + (OWN_ON_ROWS ? lane() % 8 : 0);
  u32 corner = shared_address(OWN_ON_ROWS ? &staging.rows[own][common] : &staging.rows[common][own]);
  constexpr int OWN_BYTES = OWN_ON_ROWS ? sizeof(staging.rows[0]) : sizeof(Element);
#pragma unroll
  for (int at = 0; at < COUNT; at += 8) {
    // If only 8 are left, the other 8 wrap round, and land past the tile's end.
    auto pair = [&](int index) { return Element::pack(total[(at + index) % COUNT], total[(at + index + 1) % COUNT]); };
    store_matrices<OWN_ON_ROWS>(corner + 2 * at * OWN_BYTES, pair(0), pair(2), pair(4), pair(6));
  }
}

template <class Product>
struct Multiplier {
  static constexpr int PANELS = COMMON / PANEL / 2, SLICES = DEPTH / SLICE;

  const Product& product;
  Block<Product>& block;
  int first_panel;
  typename Block<Product>::Ring ring;

  // Adds slices FROM up to TO of the current stage, counted from `base`, to the total, or starts it with them.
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
    if constexpr (GATHERED && X_FENCE) fence_async();
  }

  // Leaving the MMAs in flight would hold the stage for most of the next step, since issuing them blocks. The other
  // warpgroup keeps the tensor cores busy meanwhile.
  void release() {
    wait_for_products();
    if (lane() < CLUSTER) block.empty[ring.stage].arrive_in_block(lane());
    ring.advance();
  }

  template <int N>
  __forceinline__ void multiply(Tile tile, u32 turn) {
    float total[PANELS][N / 2], bias[PANELS][2];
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
    release();
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      acquire();
      issue(total, 0, SLICES, true);
      release();
    }

    block.drained.template wait<WatchedByOthers>(turn - 1);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
      pin(total[panel]);
      if constexpr (BIASED) {
#pragma unroll
        for (int at = 0; at < N / 2; ++at) total[panel][at] += bias[panel][at / 2 % 2];
      }
      stage_panel<Product::OWN_ON_ROWS>(total[panel], block.staging, first_panel + panel);
    }
    fence_async();
    __syncwarp();
    if (lane() == 0) block.staged.arrive();
  }

  // Takes the narrowest MMA that covers the rows. Below 64 the loads set the pace, so a few widths will do there.
  template <int N>
  __forceinline__ void multiply_rows(int rows, Tile tile, u32 turn) {
    constexpr int NARROWER = N > 64 ? N - 8 : N > 32 ? 32 : N - 16;
    if constexpr (NARROWER > 0) {
      if (rows <= NARROWER) return multiply_rows<NARROWER>(rows, tile, turn);
    }
    multiply<N>(tile, turn);
  }

  __forceinline__ void run() {
    block.template for_each_tile<WatchedByOthers>([&](Tile tile, u32 turn) {
      if constexpr (Product::RAGGED_SUM) multiply<Product::OWN>(tile, turn);
      else multiply_rows<Product::OWN>(from_lane(tile.end - tile.start, 0), tile, turn);
    });
  }
};
