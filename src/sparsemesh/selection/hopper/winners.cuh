// Writing the winners in the order of their indices. A winner's slot is the number of winners ahead of it: all the
// better keys there, and as many of the tied ones as are wanted. So there is nothing to sort, and no buffer to fill.
#pragma once
#include "threshold.cuh"

struct alignas(8) Tally {
  u32 better, tied;
};

// Lane s has the marks of a chunk's step s, one bit for each of its 32 keys.
struct Marks {
  u32 better, tied;
};

inline Marks mark(const Stretch& stretch, const Threshold& threshold) {
  u32 better = 0, reached = 0;
#pragma unroll
  for (int step = 0; step < KEYS; ++step) {
    u32 below = __ballot_sync(ALL_LANES, stretch.keys[step] < threshold.low);
    u32 within = __ballot_sync(ALL_LANES, stretch.keys[step] <= threshold.high);
    if (lane() == step) better = below, reached = within;
  }
  return {better, reached & ~better};
}

// The `count` lowest of the set bits. In a whole row, at most one lane has to take some and leave some.
inline u32 lowest_bits(u32 bits, int count) {
  if (count == 0) return 0;
  while (__popc(bits) > count) bits ^= SIGN >> __clz(bits);
  return bits;
}

struct Row {
  int* tokens;
  u32 k;
};

// One warp writes one chunk's winners, and adds its keys to `ahead`. They pass through `list` so that the stores are
// side by side, even when all of a row's winners are in this chunk.
inline void write_chunk(Row out, int chunk, Marks marks, u32 wanted, Tally& ahead, unsigned short* list) {
  auto winners_among = [&](u32 counts) {
    return ahead.better + (counts & 0xffff) + min(ahead.tied + (counts >> 16), wanted);
  };
  u32 own = __popc(marks.better) | __popc(marks.tied) << 16, through = sum_through_lane(own);
  u32 whole = from_lane(through, 31), first_slot = winners_among(0);
  u32 place = winners_among(through - own) - first_slot, end = winners_among(through) - first_slot;

  u32 winners = marks.better | lowest_bits(marks.tied, end - place - __popc(marks.better));
  for (; winners; winners &= winners - 1) list[place++] = 32 * lane() + __ffs(winners) - 1;
  __syncwarp();
  // The bound on k matters only if the scores change under the kernel. The result is then wrong, but stays in its row.
  u32 end_slot = min(winners_among(whole), out.k), tokens = (end_slot - min(first_slot, end_slot)) * POOL;
#pragma unroll 2
  for (u32 at = lane(); at < tokens; at += 32) {
    out.tokens[first_slot * POOL + at] = (chunk + list[at / POOL]) * POOL + at % POOL;
  }
  __syncwarp();
  ahead.better += whole & 0xffff, ahead.tied += whole >> 16;
}

// One block's work. The histograms have told it what the blocks ahead hold, so it waits for none of them.
inline void write_winners(
    Row out, Stretch& stretch, const Threshold& threshold, Tally* tallies, unsigned short* list, int warp) {
  Marks marks = {};
  Tally own = {};
#pragma unroll 1
  for (int chunk = stretch.first; chunk < stretch.end; chunk += CHUNK) {
    if (!stretch.is_held()) stretch.load(chunk);
    marks = mark(stretch, threshold);
    own.better += warp_sum(__popc(marks.better)), own.tied += warp_sum(__popc(marks.tied));
  }
  if (lane() == 0) tallies[warp] = own;
  __syncthreads();

  Tally earlier = lane() < warp ? tallies[lane()] : Tally{};
  Tally ahead = {threshold.better_before + warp_sum(earlier.better), threshold.tied_before + warp_sum(earlier.tied)};
  if (own.better == 0 && (own.tied == 0 || ahead.tied >= threshold.wanted)) return;
#pragma unroll 1
  for (int chunk = stretch.first; chunk < stretch.end; chunk += CHUNK) {
    if (!stretch.is_held()) stretch.load(chunk), marks = mark(stretch, threshold);
    write_chunk(out, chunk, marks, threshold.wanted, ahead, list);
  }
}
