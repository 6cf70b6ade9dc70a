// The second half of backward: dq and dkv. A block has some columns of one query, for 128 heads.
//
//   1 warpgroup gathers     those columns of a tile of keys, and the tile's probabilities, into one of two stages
//   1 warpgroup sums        dq over the tiles
//   2 warpgroups scatter    dkv: each multiplies one stage by q and dout, and adds the result to the keys' rows
//
// Those atomic additions, with the loads, fill the link between the two halves of L2. So a row gets one for all the
// heads, and both GEMMs hide behind them. Blocks that run at once have the same columns, which keeps dkv in L2.
#include "kv_gradient.cuh"
#include "query_gradient.cuh"

// The misses land with the first stage.
__forceinline__ void wait_for_scratch(const Chunk& job, const WorkItem& item, Shared& shared) {
  wait_for_count(&job.done_with(item.query).writers, (job.number + 1) * WRITERS);
  __syncwarp();
  const float* misses = job.misses_of(item.query) + item.head_tile * TILE_HEADS;
  cp_async_16(shared_address(shared.misses + 4 * lane()), misses + 4 * lane(), true);
}

__forceinline__ void gather(const Chunk& job, const WorkItem& item, Shared& shared) {
  State state;
  for_each_tile<KEYS>(job.lists, item.query, 0, 1, lane(), [&](const Tile& tile) {
    Stage& stage = shared.stages[state.stage];
    Barrier& full = shared.full[state.stage];
    shared.empty[state.stage].wait(state.phase - 1);
    if (threadIdx.x < 32) {
      shared.targets[state.stage][lane()] = job.row_of(tile.upper.offset(job.page_rows, 1)) + item.first_column;
      shared.targets[state.stage][32 + lane()] = job.row_of(tile.lower.offset(job.page_rows, 1)) + item.first_column;
      __syncwarp();
    }
    if (threadIdx.x == 0) {
      shared.key_count += __popcll(tile.found);
      full.arrive_expecting(sizeof(stage.probs));
      const ProbsTile* probs = job.probs_of(item.query, tile.number) + item.head_tile;
      load_bulk(stage.probs, probs, sizeof(stage.probs), full, EVICT_FIRST);
    }
    copy_keys(stage.keys, job.lists, tile, item.first_column);
    full.arrive_after_copies();
    state.advance();
  });
#pragma unroll 1
  for (int end = 0; end < STAGES; ++end, state.advance()) {
    shared.empty[state.stage].wait(state.phase - 1);
    if (threadIdx.x == 0) shared.is_end[state.stage] = true, shared.full[state.stage].arrive();
    u32 first_head = (item.head_tile + state.stage) * TILE_HEADS;
    job.copy_out<128>(shared.stages[state.stage].keys, item.query, first_head, item.first_column / 64);
    shared.full[state.stage].arrive_after_copies();
  }
  commit_copies(), wait_for_copies<0>();
  // The end of this kernel must mean the end of all before it.
  if (blockIdx.x == gridDim.x - 1) wait_for_earlier_kernel();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) gradients(const __grid_constant__ Chunk job) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x == 0) {
    for (Barrier& barrier : shared.full) barrier.init(128 + 1);  // each producer's copies, and the probabilities
    for (Barrier& barrier : shared.empty) barrier.init(8);
    for (bool& is_end : shared.is_end) is_end = false;
    shared.key_count = 0;
    shared.q_dout_full.init(3 * 128);
    fence_proxy_async();
  }
  __syncthreads();
  admit_next_kernel();

  WorkItem item(job);
  int warp = from_lane<int>(threadIdx.x / 32, 0);
  if (warp < 4) {
    shrink_registers<32>();
    if (warp == 0) wait_for_scratch(job, item, shared);
    gather(job, item, shared);
  } else if (warp < 8) {
    grow_registers<224>();
    load_q_dout(job, item, shared);
    sum(job, item, shared);
  } else {
    load_q_dout(job, item, shared);
    scatter(job, item, shared, warp / 4 % 2);
  }
}
