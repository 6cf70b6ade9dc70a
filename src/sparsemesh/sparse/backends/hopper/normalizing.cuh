// Where a head's log-sum-exp is over LARGE_LSE, its softmax is taken anew, from the very logits that backward gets.
#pragma once
#include "probabilities.cuh"

// A softmax over some of the keys.
struct PartialSoftmax {
  float top = -3e38f, sum = 0;
  float excess = 0;  // of the probabilities' gradients, over the mean that forward's output gives

  void merge(PartialSoftmax other, float scale) {
    float both = fmaxf(top, other.top);
    float own = fast_exp2((top - both) * (scale * LOG2_E)), theirs = fast_exp2((other.top - both) * (scale * LOG2_E));
    top = both, sum = own * sum + theirs * other.sum, excess = own * excess + theirs * other.excess;
  }
};

inline bool has_large_lse(const Backward& job, const WorkItem& item) {
  auto is_large = [&](u32 head) {
    float lse = head < item.heads() ? job.lse[item.first_row() + head] : 0;
    return fmaxf(lse, -lse) > LARGE_LSE;
  };
  return __any_sync(ALL_LANES, is_large(lane()) | is_large(32 + lane()));
}

__forceinline__ void normalize(const Backward& job, const WorkItem& item, Shared& shared, int group) {
  PartialSoftmax parts[Logits::COUNT / 2];
  for_each_tile<KEYS>(job.lists, item.query(), 0, 1, [&](const Tile& tile) {
    copy_keys<QUERY_THREADS>(shared.keys, job.lists, tile);
    finish_copies();
    Logits logits;
    logits.multiply(shared, group, tile.found);
#pragma unroll
    for (int at = 0; at < Logits::COUNT; ++at) {
      float excess = logits.acc[Logits::COUNT + at] - shared.softmax[Logits::head_of(at, group)].mean;
      parts[at / 4 * 2 + at % 2].merge({logits.acc[at], 1, excess}, job.scale);
    }
    sync_two_warpgroups();
  });

  // 32 threads have a part of each head.
  auto& all = reinterpret_cast<PartialSoftmax(&)[32][TILE_HEADS]>(shared.keys);
#pragma unroll
  for (int at = 0; at < Logits::COUNT / 2; ++at) {
    all[threadIdx.x % 128 / 4][Logits::head_of(at / 2 * 4 + at % 2, group)] = parts[at];
  }
  sync_two_warpgroups();
  if (threadIdx.x < item.heads()) {
    PartialSoftmax whole;
#pragma unroll 1
    for (auto& each : all) whole.merge(each[threadIdx.x], job.scale);
    Softmax& softmax = shared.softmax[threadIdx.x];
    softmax.top = whole.top, softmax.shift = __log2f(whole.sum) - job.log2_prescale;
    softmax.mean += __fdividef(whole.excess, whole.sum);
  }
  sync_two_warpgroups();
}
