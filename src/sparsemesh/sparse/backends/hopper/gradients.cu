// The second half of backward: dq and dkv. A block has some columns of one query, for up to 128 heads.
//
//   1 warpgroup gathers     those columns of a tile of keys, and the tile's shares, into one of two stages
//   1 warpgroup sums        dq over the tiles
//   2 warpgroups scatter    dkv: each multiplies one stage by q and dout, and adds the result to the keys' rows
//
// Those atomic additions, with the loads, fill the link between the two halves of L2. So a row gets one for all the
// heads, and both products hide behind them. Blocks that run at once have the same columns, which keeps dkv in L2.
#include "cache_gradient.cuh"
#include "query_gradient.cuh"

__forceinline__ void gather(const Backward& job, const Item& item, Shared& shared) {
  Ring ring;
  for_each_tile<KEYS>(job.lists, item.query, 0, 1, lane(), [&](const Tile& tile) {
    Stage& stage = shared.stages[ring.stage];
    Barrier& filled = shared.filled[ring.stage];
    shared.emptied[ring.stage].wait(ring.phase - 1);
    if (threadIdx.x < 32) {
      shared.targets[ring.stage][lane()] = tile.upper.offset(job.page_rows, 1);
      shared.targets[ring.stage][32 + lane()] = tile.lower.offset(job.page_rows, 1);
      __syncwarp();
    }
    if (threadIdx.x == 0) {
      shared.key_count += __popcll(tile.found);
      filled.arrive_expecting(sizeof(stage.shares));
      const Shares* shares = job.shares_of(item.query, tile.number) + item.head_tile;
      load_bulk(stage.shares, shares, sizeof(stage.shares), filled, EVICT_FIRST);
    }
    copy_keys(stage.keys, job.lists, tile, item.first_column);
    filled.arrive_after_copies();
    ring.advance();
  });
  for (int end = 0; end < STAGES; ++end, ring.advance()) {
    shared.emptied[ring.stage].wait(ring.phase - 1);
    if (threadIdx.x == 0) shared.is_end[ring.stage] = true, shared.filled[ring.stage].arrive();
    shared.filled[ring.stage].arrive_after_copies();
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) gradients(const __grid_constant__ Backward job) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x == 0) {
    for (Barrier& barrier : shared.filled) barrier.init(128 + 1);  // each gatherer's copies, and the shares
    for (Barrier& barrier : shared.emptied) barrier.init(8);
    for (bool& is_end : shared.is_end) is_end = false;
    shared.key_count = 0;
    shared.has_factors.init(3 * 128);
    fence_proxy_async();
  }
  __syncthreads();
  admit_next_kernel();
  wait_for_earlier_kernel();

  Item item(job);
  int warp = from_lane<int>(threadIdx.x / 32, 0);
  if (warp < 4) {
    shrink_registers<32>();
    gather(job, item, shared);
  } else if (warp < 8) {
    grow_registers<224>();
    load_factors(job, item, shared);
    sum(job, item, shared);
  } else {
    load_factors(job, item, shared);
    scatter(job, item, shared, warp / 4 % 2);
  }
}
