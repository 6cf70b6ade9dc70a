// The second role: one warpgroup holds the query, and turns each tile of keys into softmax shares.
#pragma once
#include "stages.cuh"

struct Weigher {
  static constexpr float LARGEST_SHARE = 256;  // far from where float16 ends

  Shared& shared;
  Ring ring;
  u32 query[HELD_PANELS][SLICES][4];
  float level[2], mass[2];  // of the thread's two heads; it has a quarter of each mass
  int held_back = -1;       // the stage that is weighed, but not yet passed on

  // Takes the query from this stage and the next.
  void begin_item() {
    Ring second = ring;
    second.advance();
    shared.filled[second.stage].wait<NoTimeout>(second.phase);
    const Stage& stage = shared.stages[accumulator_row() < 32 ? ring.stage : second.stage];
    sync_warpgroup();  // All have done with the last query.
#pragma unroll
    for (int panel = PANELS - 1; panel >= 0; --panel) {
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice) {
        u32(&four)[4] = query[panel % HELD_PANELS][slice];
        ldmatrix(four, stage.keys[0].in_slice<32>(slice) + panel * sizeof(Panel<KEYS>));
        if (panel < HELD_PANELS) continue;
        u32 place = shared.query[0].in_slice(slice) + (panel - HELD_PANELS) * sizeof(shared.query[0]);
        stmatrix<false>(place, four[0], four[1], four[2], four[3]);
      }
    }
    fence_proxy_async();
    sync_warpgroup();
    pass_on(), pass_on();
    level[0] = level[1] = -3.4028235e38f;  // Not -inf, from which nothing can be subtracted.
    mass[0] = mass[1] = 0;
  }

  // Left to start at once, the averagers would share the tensor cores with this product, and none would use them
  // during the softmax. So they get the tile before only as this one nears its end.
  void multiply(float (&logits)[KEYS / 2]) {
    const Panel<KEYS>& keys = shared.stages[ring.stage].keys[0];
    fence_proxy_async();  // For the last tile's shares, and for the gatherers, who never see their copies land.
    __syncwarp();
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < PANELS * SLICES; ++at) {
      if (at < HELD_PANELS * SLICES) {
        wgmma<Element, Element, false>(logits, query[at / SLICES][at % SLICES], keys.along(at), at > 0);
      } else {
        wgmma<Element, Element, false, false>(logits, shared.query[0].along(at - HELD_PANELS * SLICES), keys.along(at), true);
      }
      if (at == HELD_PANELS * SLICES && held_back >= 0 && lane() == 0) shared.weighed[held_back].arrive();
    }
    wgmma_commit();
    wgmma_wait();
    fence_accumulator(logits);
  }

  // Stores the shares, as measured from `level`, and sums this thread's.
  void share_out(const float (&logits)[KEYS / 2], float scale, float (&sums)[2]) {
    sums[0] = sums[1] = 0;
#pragma unroll
    for (int slice = 0; slice < KEYS / 16; ++slice) {
      float shares[8];
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        int half = at / 2 % 2;
        sums[half] += shares[at] = fast_exp2((logits[8 * slice + at] - level[half]) * scale);
      }
      store_slice(shared.stages[ring.stage].shares.in_slice(slice), shares);
    }
  }

  // Raises a head's level to the tile's top. Returns the factor for what was measured from the old level.
  float raise(const float (&logits)[KEYS / 2], int half, float scale) {
    float top = level[half];
#pragma unroll
    for (int at = 0; at < KEYS / 4; ++at) top = fmaxf(top, logits[at / 2 * 4 + 2 * half + at % 2]);
    top = reduce_row(top, [](float a, float b) { return fmaxf(a, b); });
    float kept = fast_exp2((level[half] - top) * scale);
    level[half] = top;
    return kept;
  }

  // The level need not be the highest logit, so it stays until the shares grow large. Most tiles then need no maximum
  // here, and no rescaling by the averagers.
  void weigh(float scale) {
    float logits[KEYS / 2], sums[2], kept[2] = {1, 1};
    u64 absent = shared.notes[ring.stage].found ^ ~0ull >> (64 - KEYS);
    multiply(logits);
    if (absent) {
      absent >>= accumulator_column();
#pragma unroll
      for (int at = 0; at < KEYS / 2; ++at) {
        if (absent >> (at / 4 * 8 + at % 2) & 1) logits[at] = -INFINITE;
      }
    }
    share_out(logits, scale, sums);
    if (__any_sync(ALL_LANES, !(sums[0] + sums[1] <= LARGEST_SHARE))) {
      kept[0] = raise(logits, 0, scale), kept[1] = raise(logits, 1, scale);
      share_out(logits, scale, sums);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      mass[half] = fmaf(mass[half], kept[half], sums[half]);
      if (accumulator_column() == 0) shared.factors[ring.stage][accumulator_row() + 8 * half] = kept[half];
    }
    held_back = ring.stage;
    ring.advance();
  }

  void let_go() {
    fence_proxy_async();
    __syncwarp();
    if (held_back >= 0 && lane() == 0) shared.weighed[held_back].arrive();
    held_back = -1;
  }

  // The last factor divides by the mass.
  void end_item(float* lse, float scale) {
    let_go();
    const Note& note = shared.notes[ring.stage];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float whole = reduce_row(mass[half], [](float a, float b) { return a + b; });
      int head = accumulator_row() + 8 * half;
      if (accumulator_column() != 0) continue;
      shared.factors[ring.stage][head] = whole == 0 ? 0 : __fdividef(1, whole);
      if (head < note.heads) lse[note.first_head + head] = (level[half] * scale + __log2f(whole)) * 0.6931471806f;
    }
  }

  void pass_on() {
    __syncwarp();
    if (lane() == 0) shared.weighed[ring.stage].arrive();
    ring.advance();
  }

  // While keys are late, the tile before does not wait for them.
  const Note& next_note() {
    Barrier& filled = shared.filled[ring.stage];
    if (!__all_sync(ALL_LANES, filled.is_past(ring.phase))) let_go(), filled.wait<NoTimeout>(ring.phase);
    return shared.notes[ring.stage];
  }

  __forceinline__ void run(const Attention& job) {
    next_note();
    do {
      begin_item();
      while (next_note().found) weigh(job.scale);
      end_item(job.lse, job.scale);
    } while (!shared.notes[ring.stage].is_last);
    pass_on();
  }
};
