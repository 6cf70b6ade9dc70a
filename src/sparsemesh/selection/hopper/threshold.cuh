// Finding the key that parts the winners from the rest: a radix search, eleven bits a round.
//
// Each block counts its own keys, and reads all the blocks' counts. So all come to the same threshold in the same
// round, and none writes to another's memory.
#pragma once
#include "keys.cuh"

constexpr int DIGIT = 11, BINS = 1 << DIGIT, GROUP = BINS / 32, ROUNDS = ceil_div(BITS, DIGIT);

struct alignas(16) Histogram {
  u32 bins[BINS + 1];
  u32 groups[32];  // sums of GROUP bins, so that a block fetches 96 counts from each of the others and not 2048
};

// Keys below `low` are better, and all win. Those up to `high` are tied, and the first `wanted` of them win.
struct Threshold {
  u32 low, high, wanted;
  u32 better, tied;                // in the whole row
  u32 better_before, tied_before;  // in the blocks ahead of this one
};

inline u32 warp_sum(u32 value) { return __reduce_add_sync(ALL_LANES, value); }

inline u32 sum_through_lane(u32 value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    u32 earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane() >= distance) value += earlier;
  }
  return value;
}

// One warp's work. `counts` divides the tied keys into 32 * EACH ranges. Keeps only the range that holds the last
// winner as tied, and returns its number.
template <int EACH>
u32 narrow(Threshold& threshold, const u32* counts, int rank) {
  u32 all[EACH] = {}, before[EACH] = {}, through[EACH], total = 0;
#pragma unroll
  for (int block = 0; block < CLUSTER; ++block) {
#pragma unroll
    for (int at = 0; at < EACH; ++at) {
      const u32* place = counts + 32 * at + lane();
      u32 count = CLUSTER == 1 ? *place : load_from_block(place, block);
      all[at] += count;
      if (block < rank) before[at] += count;
    }
  }
#pragma unroll
  for (int at = 0; at < EACH; ++at) {
    through[at] = total + sum_through_lane(all[at]);
    total += warp_sum(all[at]);
  }
  // With fewer candidates than k, all win. With none, range 0 is kept, and is empty.
  u32 wanted = min(threshold.wanted, total), kept = 0, better = 0, better_before = 0, tied = 0, tied_before = 0;
#pragma unroll
  for (int at = 0; at < EACH; ++at) {
    if (through[at] < wanted) {
      kept += 1, better += all[at], better_before += before[at];
    } else if (through[at] - all[at] < wanted) {
      tied = all[at], tied_before = before[at];
    }
  }
  better = warp_sum(better);
  threshold.wanted = wanted - better;
  threshold.better += better;
  threshold.better_before += warp_sum(better_before);
  threshold.tied = warp_sum(tied);
  threshold.tied_before = warp_sum(tied_before);
  return warp_sum(kept);
}

// The whole cluster's work. `histograms` must be zero, and be left alone until every block has returned from this.
inline Threshold find_threshold(Stretch& stretch, u32 k, Histogram* histograms, Threshold& agreed, int rank, int warp) {
  Threshold threshold = {.wanted = k};
#pragma unroll 1
  for (int round = 0, undecided = 32;; ++round) {
    Histogram& histogram = histograms[round];
    int shift = max(undecided - DIGIT, 32 - BITS);
    // One bin past these takes all other keys, which spares a branch: lanes that share a bin cost as one. Keys below
    // `low` wrap around into it. In the first round it is NO_KEY's own, which no finite score reaches.
    u32 bins = (1 << (undecided - shift)) - (round == 0);
#pragma unroll 1
    for (int chunk = stretch.first; chunk < stretch.end; chunk += CHUNK) {
      if (round == 0 || !stretch.is_held()) stretch.load(chunk);
#pragma unroll
      for (u32 key : stretch.keys) atomicAdd(histogram.bins + min((key - threshold.low) >> shift, bins), 1);
    }
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < 32 / WARPS; ++turn) {
      auto count = [&](u32 bin) { return bin < bins ? histogram.bins[bin] : 0; };
      int group = turn * WARPS + warp;
      u32 sum = warp_sum(count(GROUP * group + lane()) + count(GROUP * group + 32 + lane()));
      if (lane() == 0) histogram.groups[group] = sum;
    }

    // Ordering across blocks: each thread releases its writes to this histogram as it arrives, and acquires everyone's
    // as it leaves. Nothing writes to it afterwards, since the next round has its own. Having met, all blocks are also
    // known to have started, which their memory needs before it may be read.
    CLUSTER == 1 ? __syncthreads() : publish_to_cluster();

    if (warp == 0) {
      u32 group = narrow<1>(threshold, histogram.groups, rank);
      u32 bin = GROUP * group + narrow<GROUP / 32>(threshold, histogram.bins + GROUP * group, rank);
      threshold.low += bin << shift;
      threshold.high = threshold.low + (1 << shift) - 1;
      if (lane() == 0) agreed = threshold;
    }
    __syncthreads();
    threshold = agreed;  // It is next written two barriers on.
    if (threshold.tied == threshold.wanted || round == ROUNDS - 1) return threshold;
    undecided = shift;
  }
}
