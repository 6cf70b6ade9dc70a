// What the warps of one block share: the sizes of a tile, and the layout of shared memory.
#pragma once
#include "barrier.cuh"
#include "numbers.cuh"
#include "ring.cuh"
#include "schedule.cuh"

constexpr int COMMON = 256;  // the side of a tile that all blocks of a cluster need
constexpr int DEPTH = 64;    // the terms of the sum in one stage
constexpr int SLICE = 16;    // and in one MMA
constexpr int PANEL = 64;    // Operands lie in panels of PANEL x DEPTH, in swizzled rows of 128 bytes.
constexpr int PANEL_BYTES = PANEL * DEPTH * sizeof(Element);

constexpr int GATHERERS = 2, FINISHERS = 4, MULTIPLIERS = 8;  // warps

// A finished tile, rounded. The padding puts eight rows in eight different banks.
template <int HEIGHT, int WIDTH>
struct Staging {
  alignas(16) Element rows[HEIGHT][WIDTH + 8];
};

template <class Product>
struct Block {
  struct alignas(1024) Stage {
    Element common[COMMON * DEPTH], own[Product::OWN * DEPTH];
  };
  // A tile goes through staging in one or two parts, of PART rows. Halving it makes room for a stage.
  static constexpr int PART = Product::PART;
  static constexpr int PART_OWN = Product::OWN_ON_ROWS ? PART : Product::OWN;
  static constexpr int PART_COMMON = Product::OWN_ON_ROWS ? COMMON : PART;
  using Staged = Staging<PART, Product::OWN_ON_ROWS ? COMMON : Product::OWN>;

  static constexpr int STAGES = (SHARED_BYTES - 1024 - sizeof(Staged)) / sizeof(Stage);
  // A tile is posted once the loader has a stage for the one before. The multipliers are then at most STAGES tiles
  // further back, and the finishers three behind them, so nobody has to say when a place in the queue is free.
  static constexpr int QUEUE = 16;
  static_assert(QUEUE >= STAGES + 5);

  Stage stages[STAGES];
  Staged staging;
  Tile queue[QUEUE];
  Barrier wanted, posted[QUEUE];        // from the loader to the scheduler, and from it to everyone
  Barrier full[STAGES], empty[STAGES];  // between loader and gatherers, and the multipliers of the whole cluster
  Barrier staged, drained;              // between multipliers and finishers

  using Ring = StageRing<STAGES>;

  void init() {
    wanted.init(1);
    for (Barrier& barrier : posted) barrier.init(1);
    for (Barrier& barrier : full) barrier.init(1 + (GATHERED ? 32 * GATHERERS : 0));
    for (Barrier& barrier : empty) barrier.init(MULTIPLIERS * CLUSTER);
    staged.init(MULTIPLIERS);
    drained.init(FINISHERS);
    fence_barrier_init();
  }

  void post(Tile tile, u32 turn, int rank) {
    for (int Tile::*field : {&Tile::group, &Tile::start, &Tile::end, &Tile::own, &Tile::common}) {
      store_in_block(&(queue[turn % QUEUE].*field), rank, tile.*field);
    }
    posted[turn % QUEUE].publish_in_block(rank);
  }

  template <class Watch = Patience>
  Tile tile_on(u32 turn) {
    posted[turn % QUEUE].template wait<Watch, true>(turn / QUEUE);
    return queue[turn % QUEUE];
  }

  template <class Work>
  __forceinline__ void for_each_tile(Work work) {
    for (u32 turn = 0;; ++turn) {
      Tile tile = tile_on(turn);
      if (tile.group < 0) return;
      work(tile);
    }
  }
};

inline int block_rank() { return blockIdx.x % CLUSTER; }

template <class Product>
int count_own(Tile tile) {
  return Product::RAGGED_SUM ? Product::OWN : from_lane(tile.end - tile.start, 0);
}

template <class Product>
int count_steps(const Product& product, Tile tile) {
  return ceil_div(product.count_slices(tile), DEPTH / SLICE);
}
