// Where a head's log-sum-exp is over LARGE_LSE, its softmax is taken anew, from the very logits that backward gets.
#pragma once
#include "fused_logits.cuh"

// A softmax over some of the keys.
struct PartialSoftmax {
  float top = -3e38f, sum = 0;
  float excess = 0;  // of the probabilities' gradients, over the mean that forward's output gives

  void merge(PartialSoftmax other, float scale) {
    float both = fmaxf(top, other.top);
    float own = fast_exp2((top - both) * (scale * LOG2_E)), theirs = fast_exp2((other.top - both) * (scale * LOG2_E));
    top = both, sum = own * sum + theirs * other.sum, excess = own * excess + theirs * other.excess;
  }

  // With the seven other threads of the warp that have the same heads.
  void merge_rows(float scale) {
#pragma unroll 1
    for (int bit = 4; bit < 32; bit *= 2) {
      auto other = [&](float value) { return __shfl_xor_sync(ALL_LANES, value, bit); };
      merge({other(top), other(sum), other(excess)}, scale);
    }
  }
};

inline bool has_large_lse(const Fused& job, const WorkItem& item) {
  auto is_large = [&](u32 head) {
    float lse = head < item.heads() ? job.lse[item.first_row() + head] : 0;
    return fmaxf(lse, -lse) > LARGE_LSE;
  };
  return __any_sync(ALL_LANES, is_large(lane()) | is_large(32 + lane()));
}

__forceinline__ void normalize(const Fused& job, const WorkItem& item, Shared& shared, int group) {
  // Each of those eight threads keeps one of the heads.
  auto place_of = [](int head) { return head / 2 * 4 + head % 2; };
  PartialSoftmax own;
  for_each_tile<KEYS>(job.lists, item.query(), 0, 1, lane(), [&](const Tile& tile) {
    copy_keys<QUERY_THREADS>(shared.keys, job.lists, tile);
    finish_copies();
    Logits logits;
    logits.multiply(shared, group, tile.found);
#pragma unroll
    for (int head = 0; head < 8; ++head) {
      const float* values = logits.acc + place_of(head);
      float mean = shared.softmax[Logits::head_of(place_of(head), group)].mean;
      PartialSoftmax part;
      part.merge({values[0], 1, values[Logits::COUNT] - mean}, job.scale);
      part.merge({values[2], 1, values[Logits::COUNT + 2] - mean}, job.scale);
      part.merge_rows(job.scale);
      if (head == lane() / 4) own.merge(part, job.scale);
    }
    sync_two_warpgroups();
  });

  auto& all = reinterpret_cast<PartialSoftmax(&)[4][TILE_HEADS]>(shared.keys);
  all[threadIdx.x / 32 % 4][Logits::head_of(place_of(lane() / 4), group)] = own;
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
