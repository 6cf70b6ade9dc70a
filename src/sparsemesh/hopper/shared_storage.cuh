// What the warps of one block share: their roles' sizes, and the layout of shared memory.
#pragma once
#include "barrier.cuh"
#include "operand_sizes.cuh"
#include "pipeline_state.cuh"
#include "tile_scheduler.cuh"

static_assert(sizeof(ElementD) == 2, "no mainloop for this output type: stmatrix stages only bfloat16 and float16");

constexpr int GATHER_WARPS = 2, EPILOGUE_WARPS = 4, MMA_WARPS = 8;

// The blocks of a cluster share A, and so lie along N. There is little of a quantized A, so then they share B.
constexpr int BLOCKS_N = QUANTIZED ? 1 : CLUSTER, BLOCKS_M = CLUSTER / BLOCKS_N;

// In FP8 the consumers have registers for so many rows. A larger BLOCK_N must be 128, and takes fp8_swapped.cuh.
constexpr int MOST_FP8_N = 96;

// The scales of an FP8 B's rows, for one K tile. A thread of the MMA finds those of its rows side by side.
template <int COUNT>
struct RowScales {
  float4 fours[ceil_div(COUNT, 16)][4];

  // Of the row that lies `below` this one: by 8 from the first eight of sixteen, or by any multiple of 16.
  float& of_row(u32 row, int below) {
    u32 place = row / 16 * 16 + row % 8 / 2 * 4 + row / 8 % 2 * 2 + row % 2;
    return (reinterpret_cast<float*>(fours) + place)[below == 8 ? 2 : below];
  }

  float4 of_thread(int sixteen) const { return fours[sixteen][lane() % 4]; }
};

// A rounded subtile on its way to the epilogue. The padding puts eight rows in eight different banks.
template <int HEIGHT, int WIDTH>
struct Staging {
  alignas(16) ElementD rows[HEIGHT][WIDTH + 16 / sizeof(ElementD)];
};

#ifdef Quantized
#include "slab.cuh"

// The operands, in so many BYTES. The stages hold B, and A lies in slabs, which span several K tiles.
template <int BLOCK_N, int BYTES>
struct Stages {
  // With few rows the consumers' own instructions set the pace, and a stage of two K tiles halves those on barriers.
  static constexpr int K_TILES = BLOCK_N <= 64 && !M_MAJOR && SLAB_K > BLOCK_K ? 2 : 1;
  // In FP8, slabs that span as much of K as a stage go with the stages, and share their barriers.
  static constexpr bool ONE_RING = FP8 && SLAB_K == K_TILES * BLOCK_K;
  struct alignas(1024) Stage {
    ElementB b[K_TILES * BLOCK_N * BLOCK_K];
  };
  static constexpr int at_most(int most, int count) { return count < most ? count : most; }
  static constexpr int FEWEST = BLOCK_N > (FP8 ? MOST_FP8_N : 224) ? 3 : 4;  // stages
  static constexpr int EACH = sizeof(Stage) + FP8 * K_TILES * sizeof(RowScales<BLOCK_N>);
  static constexpr int SLABS = at_most(4, (BYTES - 1024 - FEWEST * EACH) / sizeof(Slab));
  // The queue of tiles must span one block's slabs, and the stages by which the other block can lag.
  static constexpr int MOST = ONE_RING ? SLABS : CLUSTER > 1 ? 6 : 8;
  static constexpr int STAGES = at_most(MOST, (BYTES - 1024 - SLABS * sizeof(Slab)) / EACH);
  static_assert(SLABS >= 2 && STAGES >= SLABS);

  Stage stages[STAGES];
  Slab slabs[SLABS];
  RowScales<FP8 ? BLOCK_N : 1> row_scales[FP8 ? STAGES : 1][FP8 ? K_TILES : 1];
  Barrier slab_full[SLABS], slab_empty[SLABS];

  void init_slabs() {
    for (Barrier& barrier : slab_full) barrier.init(SLAB_ARRIVALS);
    for (Barrier& barrier : slab_empty) barrier.init(MMA_WARPS);
  }
};
#else
template <int BLOCK_N, int BYTES>
struct Stages {
  struct alignas(1024) Stage {
    ElementA a[BLOCK_M * BLOCK_K];
    ElementB b[BLOCK_N * BLOCK_K];
  };
  static constexpr int STAGES = BYTES / sizeof(Stage), K_TILES = 1;
  static constexpr bool ONE_RING = false;

  Stage stages[STAGES];

  void init_slabs() {}
};
#endif

template <class Gemm>
using StagingOf = Staging<Gemm::SUBTILE_ROWS, Gemm::N_ON_ROWS ? BLOCK_M : Gemm::BLOCK_N>;
template <class Gemm>
using StagesOf = Stages<Gemm::BLOCK_N, SHARED_BYTES - 1024 - sizeof(StagingOf<Gemm>)>;

template <class Gemm>
struct SharedStorage : StagesOf<Gemm> {
  // A tile goes through staging as one or two subtiles. Halving it makes room for a stage.
  static constexpr int SUBTILE_N = Gemm::N_ON_ROWS ? Gemm::SUBTILE_ROWS : Gemm::BLOCK_N;
  static constexpr int SUBTILE_M = Gemm::N_ON_ROWS ? BLOCK_M : Gemm::SUBTILE_ROWS;

  static constexpr int STAGES = StagesOf<Gemm>::STAGES;
  // A tile is posted once the TMA producer has a stage for the one before. The consumers are then at most STAGES tiles
  // further back, and the epilogue three behind them, so nobody has to say when a place in the queue is free.
  static constexpr int QUEUE = 16;
  static_assert(QUEUE >= STAGES + 5);

  StagingOf<Gemm> staging;
  Tile queue[QUEUE];
  Barrier wanted, posted[QUEUE];        // from the TMA producer to the scheduler, and from it to everyone
  Barrier full[STAGES], empty[STAGES];  // between the producers and the consumers of the whole cluster
  Barrier staged, drained;              // between the consumers and the epilogue

  using State = PipelineState<STAGES>;

  void init() {
    wanted.init(1);
    for (Barrier& barrier : posted) barrier.init(1);
    constexpr int STAGE_ARRIVALS = GATHERED ? !QUANTIZED + 32 * GATHER_WARPS : 1 + 32 * FP8;
    for (Barrier& barrier : full) barrier.init(STAGE_ARRIVALS + StagesOf<Gemm>::ONE_RING * SLAB_ARRIVALS);
    for (Barrier& barrier : empty) barrier.init(MMA_WARPS * CLUSTER);
    staged.init(MMA_WARPS);
    drained.init(EPILOGUE_WARPS);
    this->init_slabs();
    fence_barrier_init();
  }

  void post(Tile tile, u32 iteration, int rank) {
    for (int Tile::*field : {&Tile::group, &Tile::start, &Tile::end, &Tile::n, &Tile::m}) {
      store_in_block(&(queue[iteration % QUEUE].*field), rank, tile.*field);
    }
    posted[iteration % QUEUE].publish_in_block(rank);
  }

  template <class Limit = Timeout>
  Tile wait_for_tile(u32 iteration) {
    posted[iteration % QUEUE].template wait<Limit, true>(iteration / QUEUE);
    return queue[iteration % QUEUE];
  }

  template <class Work>
  __forceinline__ void for_each_tile(Work work) {
    for (u32 iteration = 0;; ++iteration) {
      Tile tile = wait_for_tile(iteration);
      if (tile.group < 0) return;
      work(tile);
    }
  }
};

inline int block_rank() { return blockIdx.x % CLUSTER; }

// How much of BLOCK_N the tile uses.
template <class Gemm>
int extent_n(Tile tile) {
  return Gemm::K_GROUPED ? Gemm::BLOCK_N : from_lane(tile.end - tile.start, 0);
}

template <class Gemm>
int count_k_tiles(const Gemm& gemm, Tile tile) {
  return ceil_div(gemm.count_k_steps(tile), BLOCK_K / MMA_K);
}
