// Finding the key that parts the winners from the rest: a radix search, eleven bits a round.
//
// Each block counts its own keys, and reads all the blocks' counts. So all come to the same threshold in the same
// round, and none writes to another's memory.
#pragma once
#include "keys.cuh"
#include "lanes.cuh"

constexpr int DIGIT = 11, BINS = 1 << DIGIT, GROUP = BINS / 32, ROUNDS = ceil_div(BITS, DIGIT);

// The whole cluster's counts, EACH to a lane: those of the blocks ahead of this one, and those from this one on.
template <int EACH>
struct Merged {
  u32 before[32 * EACH], onward[32 * EACH];
};

struct alignas(16) Histogram {
  u32 bins[BINS + 4];  // The last four keep what follows aligned, and the first of them is a spare bin.
  u32 groups[32];      // sums of GROUP bins, so that a block fetches 96 counts from each of the others and not 2048
  Merged<1> merged_groups;
  Merged<GROUP / 32> merged_bins;
};

// Keys below `low` are better, and all win. Those up to `high` are tied, and the first `wanted` of them win.
struct Threshold {
  u32 low, high, wanted;
  u32 better, tied;                // in the whole row
  u32 better_before, tied_before;  // in the blocks ahead of this one
};

// One block's work. A warp fetches from one block, so that the trips overlap.
template <int EACH>
void merge(const u32* counts, Merged<EACH>& merged, int rank, int warp) {
  if (CLUSTER == 1) return;
#pragma unroll
  for (int first = 0; first < CLUSTER; first += WARPS) {
    int block = first + warp;
    if (block >= CLUSTER) break;
    u32 found[EACH], *sums = block < rank ? merged.before : merged.onward;
#pragma unroll
    for (int at = 0; at < EACH; ++at) found[at] = load_from_block(counts + 32 * at + lane(), block);
#pragma unroll
    for (int at = 0; at < EACH; ++at) atomicAdd(sums + 32 * at + lane(), found[at]);
  }
  __syncthreads();
}

// One warp's work. `counts` divides the tied keys into 32 * EACH ranges. Keeps only the range that holds the last
// winner as tied, and returns its number.
template <int EACH>
u32 narrow(Threshold& threshold, const u32* counts, const Merged<EACH>& merged) {
  u32 all[EACH], before[EACH], in_lane = 0;
#pragma unroll
  for (int at = 0; at < EACH; in_lane += all[at++]) {
    int range = EACH * lane() + at;
    before[at] = CLUSTER == 1 ? 0 : merged.before[range];
    all[at] = CLUSTER == 1 ? counts[range] : merged.onward[range] + before[at];
  }
  // With fewer candidates than k, all win. With none, range 0 is kept, and is empty.
  u32 wanted = min(threshold.wanted, warp_sum(in_lane)), ahead = inclusive_scan(in_lane) - in_lane;
  u32 kept = 0, better = 0, better_before = 0, tied = 0, tied_before = 0;
#pragma unroll
  for (int at = 0; at < EACH; ahead += all[at++]) {
    if (ahead + all[at] < wanted) {
      kept += 1, better += all[at], better_before += before[at];
    } else if (ahead < wanted) {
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

// The whole cluster's work. A segment that is held must be loaded. `histograms` must be zero, and be left alone until
// every block has returned from this.
inline Threshold find_threshold(Segment& segment, u32 k, Histogram* histograms, Threshold& agreed, int rank, int warp) {
  Threshold threshold = {.wanted = k};
#pragma unroll 1
  for (int round = 0, undecided = 32;; ++round) {
    Histogram& histogram = histograms[round];
    int shift = max(undecided - DIGIT, 32 - BITS);
    // One bin past these takes all other keys, which spares a branch: lanes that share a bin cost as one. Keys below
    // `low` wrap around into it. In the first round it is NO_KEY's own, which no finite score reaches.
    u32 bins = (1 << (undecided - shift)) - (round == 0), past = bins << shift;
#pragma unroll 1
    for (int chunk = segment.first; chunk < segment.end; chunk += CHUNK) {
      if (!segment.is_held()) segment.load(chunk);
#pragma unroll
      for (u32 key : segment.keys) atomicAdd(histogram.bins + (min(key - threshold.low, past) >> shift), 1);
    }
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < 32 / WARPS; ++turn) {
      auto count = [&](u32 bin) { return histogram.bins[bin] * (bin < bins); };
      int group = turn * WARPS + warp;
      u32 sum = warp_sum(count(GROUP * group + lane()) + count(GROUP * group + 32 + lane()));
      if (lane() == 0) histogram.groups[group] = sum;
    }

    // Ordering across blocks: each thread releases its writes to this histogram as it arrives, and acquires everyone's
    // as it leaves. Nothing writes to its bins or groups afterwards, since the next round has its own. Having met, all
    // blocks are also known to have started, which their memory needs before it may be read.
    CLUSTER == 1 ? __syncthreads() : publish_to_cluster();

    merge(histogram.groups, histogram.merged_groups, rank, warp);
    // Every warp that fetches finds the group for itself, which is quicker than being told.
    u32 first_bin = warp < CLUSTER ? GROUP * narrow(threshold, histogram.groups, histogram.merged_groups) : 0;
    merge(histogram.bins + first_bin, histogram.merged_bins, rank, warp);
    if (warp == 0) {
      u32 bin = first_bin + narrow(threshold, histogram.bins + first_bin, histogram.merged_bins);
      threshold.low += bin << shift;
      threshold.high = threshold.low + (1 << shift) - 1;
      if (lane() == 0) agreed = threshold;
    }
    __syncthreads();
    threshold = agreed;  // It is next written after the next round's barriers.
    if (threshold.tied == threshold.wanted || round == ROUNDS - 1) return threshold;
    undecided = shift;
  }
}
