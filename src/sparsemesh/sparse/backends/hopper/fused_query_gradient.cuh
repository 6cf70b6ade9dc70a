// The sum of dq. Each of two warpgroups has half the columns of the value, and half those of RoPE.
#pragma once
#include "fused_storage.cuh"

struct QueryGradient {
  static constexpr int OWN_PANELS = VALUE_PANELS / 2, VECTORS = 8 * OWN_PANELS + 5;
  static_assert(4 * VECTORS * QUERY_THREADS == PARTIAL_FLOATS);
  float value[32 * OWN_PANELS] = {}, rope[16] = {};
  float sums[4] = {};  // this warpgroup's row of `Shared::sums`
  u32 count = 0;       // of the keys

  // Calls `halfway` once it has done with the first 32 keys.
  template <class Halfway>
  __forceinline__ void add_tile(const Shared& shared, int group, Halfway halfway) {
    u32 grads = in_place(shared.grad_logits.mn_major(0)), keys = in_place(shared.keys[0].mn_major(0));
    u32 own_values = keys + group * OWN_PANELS * WHOLE_PANEL, ropes = keys + VALUE_PANELS * WHOLE_PANEL;
    u32 summed = HAS_ROPE && group ? ropes : grads, ones = in_place(shared.ones.k_major(0));
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      u32 down = Square::down(slice);
      wgmma<Element, Element, true, true>(value, grads + down, own_values + down, true);
      if (HAS_ROPE) wgmma<Element, Element, true, true>(rope, grads + down, ropes + group * HALF_PANEL + down, true);
      wgmma<Element, Element, true, false>(sums, summed + down, ones, true);
      if (slice % 2) wgmma_commit();
    }
    wgmma_wait<1>();
    halfway();
    wgmma_wait();
    fence_accumulator(value), fence_accumulator(sums);
    if constexpr (HAS_ROPE) fence_accumulator(rope);
  }

  template <class Visit>
  __forceinline__ void for_each_four(Visit visit) {
#pragma unroll
    for (int at = 0; at < VECTORS; ++at) {
      visit(at * QUERY_THREADS, at < 8 * OWN_PANELS ? value + 4 * at : at + 1 < VECTORS ? rope + at % 4 * 4 : sums);
    }
  }

  // The block that ends last gets the sums of all, added in the splits' order, and returns true.
  __forceinline__ bool merge_splits(const Fused& job, const WorkItem& item, Shared& shared) {
    constexpr u32 OF_BLOCK = VECTORS * QUERY_THREADS;
    float4* first = job.partials + (blockIdx.x - item.split() - job.whole_lists) * OF_BLOCK + threadIdx.x;
    sums[1] = count;  // It only repeats the first.
    float4* own = first + item.split() * OF_BLOCK;
    for_each_four([&](u32 at, float* four) { own[at] = {four[0], four[1], four[2], four[3]}; });
    sync_two_warpgroups();
    int* arrivals = job.arrivals + (item.number() - job.whole_lists);
    if (threadIdx.x == 0) shared.is_last_split = count_arrival(arrivals) + 1 == item.splits();
    sync_two_warpgroups();
    if (!shared.is_last_split) return false;
#pragma unroll 2
    for (u32 at = 0; at < OF_BLOCK; at += QUERY_THREADS) {
      float4 sum = {};
#pragma unroll
      for (u32 split = 0; split < MOST_SPLITS; ++split) {
        float4 more = split < item.splits() ? __ldcg(first + split * OF_BLOCK + at) : float4{};
        sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
      }
      own[at] = sum;
    }
    for_each_four([&](u32 at, float* four) {
      float4 sum = own[at];
      four[0] = sum.x, four[1] = sum.y, four[2] = sum.z, four[3] = sum.w;
    });
    count = sums[1];
    return true;
  }

  // `out` takes the keys' place.
  __forceinline__ void write(const Fused& job, const WorkItem& item, Shared& shared, int group) {
    job.copy_out<QUERY_THREADS>(shared.keys, item.query(), item.first_head(), 0);
    int row = accumulator_row();
    if (lane() % 4 == 0) shared.sums[group][row] = sums[0], shared.sums[group][row + 8] = sums[2];
    finish_copies();

    auto miss = [&](int head) { return job.miss(shared.sums[0][head], count ? shared.softmax[head].grad_lse : 0); };
    float misses[2] = {miss(row), miss(row + 8)};
    Element* to = job.grad_q + item.first_row() * DIM;
    if (HAS_ROPE) write_rope(job, shared, to, item.heads(), misses, 32 * group);
    job.write_grad_q(value, shared.keys + OWN_PANELS * group, misses, to + 64 * OWN_PANELS * group, item.heads());
  }

  __forceinline__ void write_rope(
      const Fused& job, const Shared& shared, Element* to, u32 heads, const float (&misses)[2], int first) {
#pragma unroll
    for (int at = 0; at < 16; at += 2) {
      u32 head = accumulator_row() + at / 2 % 2 * 8, column = first + at / 4 * 8 + accumulator_column();
      float factor = __fdividef(misses[at / 2 % 2], max(count, 1u));
      float pair[2] = {rope[at] - factor * shared.sums[1][column], rope[at + 1] - factor * shared.sums[1][column + 1]};
      job.undo_prescale(pair);
      if (head < heads) store_two(to + head * DIM + VALUE_DIM + column, pair[0], pair[1]);
    }
  }
};
