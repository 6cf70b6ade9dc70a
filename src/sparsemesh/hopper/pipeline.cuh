// A persistent, warp-specialised kernel for grouped matrix products.
//
// A block computes tiles of OWN x COMMON. The blocks of a cluster work on the same COMMON side, so each loads its share
// of that operand for all. Each of a block's 16 warps has one role:
//
//   1 scheduler    claims tiles, and posts them to all blocks of the cluster
//   1 loader       starts the TMA copies into the stages
//   2 gatherers    copy the own side row by row instead, if it is GATHERED
//   8 multipliers  run the MMAs, round the result into the staging tile, and go straight on to the next
//   4 finishers    meanwhile apply the epilogue to the staging tile, and write it out
//
// A Product is the kernel's one argument, and says what the tiles are:
//
//   OWN, OWN_ACROSS, COMMON_ACROSS    the own side's length, and how the operands lie
//   PART, OWN_ON_ROWS                 the staging tile has PART rows, which go along the own side or the common one
//   RAGGED_SUM                        whether a group's rows are the terms of the sum, or the own side
//   groups, count_tiles, place        for the Scheduler
//   count_slices                      a tile's terms, in SLICEs. Only a RAGGED_SUM may have a short step, its first
//   count_bytes, load, Gatherer       how a stage is filled
//   bias_at, finish                   what is added before rounding, and the epilogue
#pragma once
#include "copies.cuh"
#include "multiply.cuh"

template <class Product>
__forceinline__ void schedule(const Product& product, Block<Product>& block) {
  Scheduler<Product> scheduler{product};
  for (u32 turn = 0;; ++turn) {
    Tile tile = scheduler.find(scheduler.claim(turn), lane() % CLUSTER);
    if (lane() < CLUSTER) block.post(tile, turn, lane());
    if (tile.group < 0) return;
    block.wanted.wait(turn);
  }
}

template <class Product>
__forceinline__ void load(const Product& product, Block<Product>& block) {
  // The next tile is claimed this many steps ahead: no sooner than it must be, so that clusters finish together.
  constexpr int NOTICE = 8;
  typename Block<Product>::Ring ring;
  block.for_each_tile([&](Tile tile) {
    int steps = count_steps(product, tile), bytes = product.count_bytes(tile);
    for (int step = 0; step < steps; ++step, ring.advance()) {
      block.empty[ring.stage].wait(ring.phase - 1);
      block.full[ring.stage].arrive_expecting(bytes);
      product.load(tile, step, block.stages[ring.stage], block.full[ring.stage]);
      if (step == max(steps - NOTICE, 0)) block.wanted.arrive();
    }
  });
}

// Beside the MMAs every instruction is slow, and these warps can set the pace. So they go in unrolled rounds of steps,
// and work out their addresses before they wait for a stage.
constexpr int ROUND = 4;

template <class Product>
__forceinline__ void gather(const Product& product, Block<Product>& block, int warp) {
  typename Block<Product>::Ring ring;
  block.for_each_tile([&](Tile tile) {
    typename Product::Gatherer gatherer(product, tile, warp);
#pragma unroll 1
    for (int left = count_steps(product, tile); left > 0; left -= ROUND, gatherer.next_round()) {
#pragma unroll
      for (int step = 0; step < ROUND && step < left; ++step, ring.advance()) {
        gatherer.prepare(step);
        block.empty[ring.stage].wait(ring.phase - 1);
        gatherer.copy(step, shared_address(block.stages[ring.stage].own));
        block.full[ring.stage].arrive_after_copies();
      }
    }
  });
}

// The epilogue takes a tile's part from row `first` on. It may load what it needs before it calls its last argument,
// once, to wait for that part. One that reads the part with `store_bulk` must `fence_async` first.
template <class Product>
__forceinline__ void finish(const Product& product, Block<Product>& block, int thread) {
  u32 parts = 0;
  block.for_each_tile([&](Tile tile) {
    int rows = Product::OWN_ON_ROWS ? max(count_own<Product>(tile), 1) : COMMON;
#pragma unroll 1
    for (int first = 0; first < rows; first += Product::PART, ++parts) {
      product.finish(tile, first, block.staging, thread, [&] { block.staged.wait(parts); });
      __syncwarp();
      if (lane() == 0) block.drained.arrive();
    }
  });
}

// An `independent` product shares no memory with the kernel ahead of it, which must be one of these too. It starts in
// the gaps that that one leaves at its end.
template <class Product>
__forceinline__ void run(const Product& product) {
  static_assert(sizeof(Block<Product>) <= SHARED_BYTES && sizeof(Product) == ceil_div(ARGUMENT_WORDS, 8) * 64);
  auto& block = aligned_shared<Block<Product>>();
  if (threadIdx.x == 0) block.init();
  meet_cluster();
  if (!product.independent) wait_for_earlier_kernel();
  admit_next_kernel();

  int warp = from_lane(threadIdx.x / 32, 0);
  // The 512 registers of a thread's place in the four warpgroups. Holding half a tile takes 16 more, and a bias 8.
  constexpr bool HOLDS = Multiplier<Product>::HELD_PAIRS > 0;
  constexpr int MULTIPLYING = !HOLDS ? 160 : BIASED ? 184 : 176, LOADING = HOLDS ? 56 : 64;
  if (warp < 4) {
    shrink_registers<LOADING>();
    if (warp == 0) {
      if (block_rank() == 0) schedule(product, block);
    } else if (warp == 1) {
      if (elected()) load(product, block);
    } else if constexpr (GATHERED) {
      gather(product, block, warp - 2);
    }
  } else if (warp < 8) {
    shrink_registers<512 - LOADING - 2 * MULTIPLYING>();
    finish(product, block, threadIdx.x - 128);
  } else {
    grow_registers<MULTIPLYING>();
    Multiplier<Product>{product, block, warp / 4 % 2}.run();
  }
  __syncwarp();
  sync_cluster();  // No block may leave while another can still signal it.
  // The end of this kernel must mean the end of all before it. One block sees to that, and the others make room.
  if (blockIdx.x == 0) wait_for_earlier_kernel();
}

#define KERNEL(NAME, PRODUCT)                                                          \
  extern "C" __global__ void __launch_bounds__(512, 1) __cluster_dims__(CLUSTER, 1, 1) \
      NAME(const __grid_constant__ PRODUCT product) {                                  \
    run(product);                                                                      \
  }
