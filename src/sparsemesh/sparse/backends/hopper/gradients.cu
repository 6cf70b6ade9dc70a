// Sparse attention's backward pass: a block takes 64 heads of one query, and holds their q and dout in shared memory.
//
//   2 query warpgroups    gather a tile of keys, find the probabilities and the logits' gradient, and sum dq
//   1 KV warpgroup        multiplies those two by dout and q, and adds the result to the keys' rows of dkv
//
// Those atomic additions set the pace, so they have a warpgroup that does nothing else. There is room for one tile of
// keys. But that warpgroup needs none, so the next tile is gathered and multiplied behind the additions of the last.
#include "heads.cuh"
#include "kv_gradient.cuh"
#include "normalizing.cuh"
#include "pace.cuh"
#include "query_gradient.cuh"

struct QueryRole {
  const Backward& job;
  Shared& shared;
  int group;
  Pace pace;
  Outbox outbox{shared};

  __forceinline__ void take_tile(const Tile& tile, QueryGradient& grad_q) {
    u32 progress = pace.reach(tile.number);
    copy_keys<QUERY_THREADS>(shared.keys, job.lists, tile);
    u32 upper = tile.upper.offset(job.page_rows, 1), lower = tile.lower.offset(job.page_rows, 1);
    u32 target = threadIdx.x < 32 ? upper : lower;
    grad_q.count += __popcll(tile.found);
    pace.wait_for_others(progress);
    shared.q_dout_full.wait<NoTimeout>(0);
    finish_copies();

    Logits logits;
    logits.multiply(shared, group, tile.found);
    outbox.wait_until_ready();
    logits.differentiate(shared, group, job.scale);
    logits.store(shared, group);
    if (threadIdx.x < KEYS) shared.targets[threadIdx.x] = target;
    outbox.send();
    grad_q.add_tile(shared, group);
    sync_two_warpgroups();
  }

  __forceinline__ void run() {
    WorkItem item;
    prefetch_line(job.lists.list_of(item.query()) + min(2 * lane(), int(job.lists.k) - 1));
    if (has_large_lse(job, item)) outbox.wait_until_ready(), normalize(job, item, shared, group);
    QueryGradient grad_q;
    for_each_tile<KEYS>(job.lists, item.query(), 0, 1, [&](const Tile& tile) { take_tile(tile, grad_q); });
    pace.reach(ceil_div(job.lists.k, KEYS));
    outbox.close();
    grad_q.correct(job, item, shared, group);
    grad_q.write(job, item, shared, group);
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) gradients(const __grid_constant__ Backward job) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x == 0) shared.is_end = false, shared.q_dout_full.init(128), shared.sent.init(8), shared.ready.init(4);
  if (threadIdx.x < sizeof(shared.ones) / 4) reinterpret_cast<u32*>(&shared.ones)[threadIdx.x] = Element::pack(1, 1);
  __syncthreads();
  wait_for_earlier_kernel();

  int warp = from_lane<int>(threadIdx.x / 32, 0);
  if (warp < QUERY_THREADS / 32) {
    grow_registers<208>();
    QueryRole{job, shared, warp / 4, {job, warp == 0}}.run();
  } else {
    shrink_registers<88>();
    Heads heads{job, shared};
    heads.copy_q_dout(), heads.fill_softmax();
    KvGradient{job, shared}.run();
  }
}
