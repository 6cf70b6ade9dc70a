// The second role: one warpgroup holds the query, and turns each tile of keys into softmax shares.
#pragma once
#include "stages.cuh"
#include "wgmma.cuh"

// Where this lane points, to move its warp's 16 rows of one slice as four matrices. A panel has HEADS_HERE of the 64.
template <int HEADS_HERE, int ROWS>
u32 in_slice(const Panel<ROWS>& panel, int slice) {
  return panel.at(threadIdx.x / 32 * 16 % HEADS_HERE + lane() % 16, lane() / 16) ^ 32 * slice;
}

struct Weigher {
  Shared& shared;
  Ring ring;
  u32 query[HELD_PANELS][SLICES][4];
  float highest[2], mass[2];  // of the thread's two heads; it has a quarter of each mass

  // Takes the query from this stage and the next.
  void begin_item() {
    Ring second = ring;
    second.advance();
    shared.filled[second.stage].wait<WatchedByOthers>(second.phase);
    const Stage& stage = shared.stages[own_row() < 32 ? ring.stage : second.stage];
    sync_warpgroup();  // All have done with the last query.
#pragma unroll
    for (int panel = PANELS - 1; panel >= 0; --panel) {
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        u32(&four)[4] = query[panel % HELD_PANELS][slice];
        load_matrices(four, in_slice<32>(stage.keys[0], slice) + panel * sizeof(Panel<KEYS>));
        if (panel < HELD_PANELS) continue;
        u32 place = in_slice<64>(shared.query[0], slice) + (panel - HELD_PANELS) * sizeof(shared.query[0]);
        store_matrices<false>(place, four[0], four[1], four[2], four[3]);
      }
    }
    fence_async();
    sync_warpgroup();
    pass_on(), pass_on();
    highest[0] = highest[1] = -3.4028235e38f;  // Not -inf, from which nothing can be subtracted.
    mass[0] = mass[1] = 0;
  }

  void multiply(float (&logits)[KEYS / 2]) {
    u32 keys = matrix_descriptor(shared_address(shared.stages[ring.stage].keys), 0);
    u32 others = matrix_descriptor(shared_address(shared.query), 0);
    fence_async();  // The gatherers never see their copies land, so they cannot fence them.
    begin_products();
#pragma unroll
    for (int at = 0; at < PANELS * SLICES; ++at) {
      int panel = at / SLICES, slice = at % SLICES;
      u32 key = keys + (panel * sizeof(Panel<KEYS>) + 32 * slice) / 16;
      if (panel < HELD_PANELS) {
        wgmma<false>(logits, query[panel][slice], key, at > 0);
      } else {
        u32 bytes = (panel - HELD_PANELS) * sizeof(shared.query[0]) + 32 * slice;
        wgmma<false, false>(logits, others + bytes / 16, key, true);
      }
    }
    commit_products();
    wait_for_products();
    pin(logits);
  }

  void weigh(float scale) {
    float logits[KEYS / 2];
    multiply(logits);
#pragma unroll
    for (float& logit : logits) logit = __fmul_rn(logit, scale);  // In an FMA, the top less itself would not be 0.
    if (u64 absent = shared.notes[ring.stage].found ^ ~0ull >> (64 - KEYS)) {
      absent >>= own_column();
#pragma unroll
      for (int at = 0; at < KEYS / 2; ++at) {
        if (absent >> (at / 4 * 8 + at % 2) & 1) logits[at] = -INFINITE;
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto own = [&](int at) -> float& { return logits[at / 2 * 4 + 2 * half + at % 2]; };
      float top = own(0);
#pragma unroll
      for (int at = 1; at < KEYS / 4; ++at) top = fmaxf(top, own(at));
      top = fmaxf(highest[half], over_row(top, [](float a, float b) { return fmaxf(a, b); }));
      float kept = power_of_two(highest[half] - top);
      highest[half] = top, mass[half] *= kept;
      if (own_column() == 0) shared.factors[ring.stage][own_row() + 8 * half] = kept;
#pragma unroll
      for (int at = 0; at < KEYS / 4; ++at) mass[half] += own(at) = power_of_two(own(at) - top);
    }
#pragma unroll
    for (int slice = 0; slice < KEYS / 16; ++slice) {
      auto pair = [&](int at) { return Element::pack(logits[8 * slice + 2 * at], logits[8 * slice + 2 * at + 1]); };
      store_matrices<false>(in_slice<64>(shared.stages[ring.stage].shares, slice), pair(0), pair(1), pair(2), pair(3));
    }
    fence_async();
  }

  // The last factor divides by the mass.
  void end_item(float* lse) {
    const Note& note = shared.notes[ring.stage];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float whole = over_row(mass[half], [](float a, float b) { return a + b; });
      int head = own_row() + 8 * half;
      if (own_column() != 0) continue;
      shared.factors[ring.stage][head] = whole == 0 ? 0 : __fdividef(1, whole);
      if (head < note.heads) lse[note.first_head + head] = (highest[half] + __log2f(whole)) * 0.6931471806f;
    }
  }

  void pass_on() {
    __syncwarp();
    if (lane() == 0) shared.weighed[ring.stage].arrive();
    ring.advance();
  }

  const Note& next_note() {
    shared.filled[ring.stage].wait<WatchedByOthers>(ring.phase);
    return shared.notes[ring.stage];
  }

  __forceinline__ void run(const Attention& job) {
    next_note();
    do {
      begin_item();
      for (; next_note().found; pass_on()) weigh(job.scale);
      end_item(job.lse);
    } while (!shared.notes[ring.stage].is_last);
    pass_on();
  }
};
