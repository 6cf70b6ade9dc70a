// Writing the winners in the order of their indices. A winner's slot is the number of winners ahead of it: all the
// better keys there, and as many of the tied ones as are wanted. So there is nothing to sort, and no buffer to fill.
#pragma once
#include "threshold.cuh"

struct alignas(8) Counts {
  u32 better, tied;
};

// Bit s is about a thread's key of step s.
struct Marks {
  u32 better, tied;
};

inline Marks mark(const Segment& segment, const Threshold& threshold) {
  u32 not_better = ALL_LANES, worse = ALL_LANES;  // So the steps that a chunk does not have are neither.
#pragma unroll
  for (int step = KEYS - 1; step >= 0; --step) {
    not_better = append_if_above(not_better, segment.keys[step], max(threshold.low, 1u) - 1);  // No key is 0.
    worse = append_if_above(worse, segment.keys[step], threshold.high);
  }
  return {~not_better, not_better & ~worse};
}

// The first `count` of a warp's `total` marks. In a whole row, at most one chunk has to keep some and leave some.
inline u32 first_marks(u32 marks, int total, int count) {
  if (count >= total) return marks;
  u32 kept = 0, lanes_ahead = (1u << lane()) - 1;
  for (u32 step = 1; count > 0; step *= 2) {
    u32 lanes = __ballot_sync(ALL_LANES, marks & step);
    if (__popc(lanes & lanes_ahead) < count) kept |= marks & step;
    count -= __popc(lanes);
  }
  return kept;
}

struct Row {
  int* tokens;
  u32 k;
};

// One warp writes one chunk's winners, and adds its keys to `ahead`. They pass through `list` so that the stores are
// side by side, even when all of a row's winners are in this chunk.
inline void write_chunk(Row out, int chunk, Marks marks, u32 wanted, Counts& ahead, unsigned short* list) {
  u32 tied = warp_sum(__popc(marks.tied)), first_slot = ahead.better + min(ahead.tied, wanted);
  // Lane s gets step s, so that the bits are in the row's order.
  u32 winners = transposed(marks.better | first_marks(marks.tied, tied, wanted - ahead.tied));
  ahead.better += warp_sum(__popc(marks.better)), ahead.tied += tied;

  u32 place = inclusive_scan(__popc(winners)), count = from_lane(place, 31);
  for (; winners; winners ^= SIGN >> __clz(winners)) list[--place] = 32 * lane() + 31 - __clz(winners);
  __syncwarp();
  // The bound on k matters only if the scores change under the kernel. The result is then wrong, but stays in its row.
  u32 tokens = min(count, out.k - min(first_slot, out.k)) * POOL;
  int* slots = out.tokens + first_slot * POOL;
  constexpr int RUN = POOL <= 4 ? POOL : 1;  // A lane writes a small pool whole. Larger ones would scatter the stores.
#pragma unroll 1
  for (u32 at = RUN * lane(); at < tokens; at += RUN * 32) {
    int token = (chunk + list[at / POOL]) * POOL + at % POOL;
#pragma unroll
    for (int next = 0; next < RUN; ++next) slots[at + next] = token + next;
  }
  __syncwarp();
}

// One block's work. The histograms have told it what the blocks ahead hold, so it waits for none of them.
inline void write_winners(
    Row out, Segment& segment, const Threshold& threshold, Counts* counts, unsigned short* list, int warp) {
  Marks marks = {};
  Counts own = {};
#pragma unroll 1
  for (int chunk = segment.first; chunk < segment.end; chunk += CHUNK) {
    if (!segment.is_held()) segment.load(chunk);
    marks = mark(segment, threshold);
    own.better += warp_sum(__popc(marks.better)), own.tied += warp_sum(__popc(marks.tied));
  }
  if (lane() == 0) counts[warp] = own;
  __syncthreads();

  Counts earlier = lane() < warp ? counts[lane()] : Counts{};
  Counts ahead = {threshold.better_before + warp_sum(earlier.better), threshold.tied_before + warp_sum(earlier.tied)};
  if (own.better == 0 && (own.tied == 0 || ahead.tied >= threshold.wanted)) return;
#pragma unroll 1
  for (int chunk = segment.first; chunk < segment.end; chunk += CHUNK) {
    if (!segment.is_held()) segment.load(chunk), marks = mark(segment, threshold);
    write_chunk(out, chunk, marks, threshold.wanted, ahead, list);
  }
}
