// All of backward in one kernel. A block takes 64 heads of one query, and holds their q and dout in shared memory.
//
//   2 query warpgroups    gather a tile of keys, find the probabilities and the logits' gradient, and sum dq
//   1 KV warpgroup        multiplies those two by dout and q, and adds the result to the keys' rows of dkv
//
// Those atomic additions set the pace, so they have a warpgroup of their own. There is room for one tile of keys. But
// that warpgroup needs none, so the next tile is gathered and multiplied behind the additions of the last.
#include "fused_heads.cuh"
#include "fused_kv_gradient.cuh"
#include "fused_normalizing.cuh"
#include "fused_pace.cuh"
#include "fused_query_gradient.cuh"

struct QueryRole {
  const Fused& job;
  Shared& shared;
  int group;
  Pace pace;
  Outbox outbox{shared};

  // Adds the tile before to dq, and gathers each half of this one as soon as its rows are free.
  __forceinline__ void replace_keys(const Tile& tile, QueryGradient& grad_q) {
    auto offset = [&](Place place) { return place.offset(job.lists.page_vectors, job.lists.row_vectors); };
    u32 upper = offset(tile.upper), lower = offset(tile.lower);
    auto copy = [&](int first) {
      copy_rows<QUERY_THREADS>(shared.keys, job.lists.kv, upper, lower, first + 32, PANELS, first);
    };
    if (outbox.count > 0) {
      grad_q.add_tile(shared, group, [&] { sync_two_warpgroups(), copy(0); });
      sync_two_warpgroups();  // The keys are free.
    } else {
      copy(0);
    }
    copy(32);
  }

  __forceinline__ void take_tile(const Tile& tile, QueryGradient& grad_q) {
    u32 progress = pace.reach(tile.number);
    replace_keys(tile, grad_q);
    u32 upper = tile.upper.offset(job.page_rows, 1), lower = tile.lower.offset(job.page_rows, 1);
    u32 target = threadIdx.x < 32 ? upper : lower;
    grad_q.count += __popcll(tile.found);
    if (outbox.count == 0) shared.q_dout_full.wait<NoTimeout>(0);
    pace.wait_for_others(progress);
    finish_copies();

    Logits logits;
    logits.multiply(shared, group, tile.found);
    outbox.wait_until_ready();
    float* row = job.row_of(target);
    if (threadIdx.x < KEYS) shared.targets[threadIdx.x] = row;
    logits.differentiate(shared, group, job.scale);
    outbox.send();
  }

  __forceinline__ void run() {
    WorkItem item{job};
    prefetch_line(job.lists.list_of(item.query()) + min(2u * lane(), job.lists.k - 1));
    if (has_large_lse(job, item)) outbox.wait_until_ready(), normalize(job, item, shared, group);
    QueryGradient grad_q;
    auto take = [&](const Tile& tile) { take_tile(tile, grad_q); };
    for_each_tile<KEYS>(job.lists, item.query(), item.split(), item.splits(), lane(), take);
    if (outbox.count > 0) grad_q.add_tile(shared, group, [] {});
    pace.reach(ceil_div(job.lists.k, KEYS));
    outbox.close();
    if (item.splits() == 1 || grad_q.merge_splits(job, item, shared)) grad_q.write(job, item, shared, group);
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) fused_gradients(const __grid_constant__ Fused job) {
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
    KvRole{job, shared}.run();
  }
}
