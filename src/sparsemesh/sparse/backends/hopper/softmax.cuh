// The second role: one warpgroup holds the query, and turns each tile of keys into unnormalised probabilities.
#pragma once
#include "stages.cuh"

struct SoftmaxConsumer {
  static constexpr float LARGEST_PROB = 256;  // far from where float16 ends

  Shared& shared;
  State state;
  u32 query[HELD_PANELS][SLICES][4];
  float row_max[2], row_sum[2];  // of the thread's two heads; it has a quarter of each sum
  int held_back = -1;            // the stage whose softmax is done, but not yet released

  // Takes the query from this stage and the next.
  void begin_item() {
    State second = state;
    second.advance();
    shared.full[second.stage].wait<NoTimeout>(second.phase);
    const Stage& stage = shared.stages[accumulator_row() < 32 ? state.stage : second.stage];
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
    release(), release();
    row_max[0] = row_max[1] = -3.4028235e38f;  // Not -inf, from which nothing can be subtracted.
    row_sum[0] = row_sum[1] = 0;
  }

  // Left to start at once, the output warpgroups would share the tensor cores with this GEMM, and none would use
  // them during the softmax. So they get the tile before only as this one nears its end.
  void multiply(float (&logits)[KEYS / 2]) {
    const Panel<KEYS>& keys = shared.stages[state.stage].keys[0];
    fence_proxy_async();  // For the last probabilities, and for the producers, who never see their copies land.
    __syncwarp();
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < PANELS * SLICES; ++at) {
      if (at < HELD_PANELS * SLICES) {
        wgmma<Element, Element, false>(logits, query[at / SLICES][at % SLICES], keys.k_major(at), at > 0);
      } else {
        u32 rest = shared.query[0].k_major(at - HELD_PANELS * SLICES);
        wgmma<Element, Element, false, false>(logits, rest, keys.k_major(at), true);
      }
      if (at == HELD_PANELS * SLICES && held_back >= 0 && lane() == 0) shared.probs_ready[held_back].arrive();
    }
    wgmma_commit();
    wgmma_wait();
    fence_accumulator(logits);
  }

  // Stores the probabilities, as measured from `row_max`, and sums this thread's.
  void store_probs(const float (&logits)[KEYS / 2], float scale, float (&sums)[2]) {
    sums[0] = sums[1] = 0;
#pragma unroll
    for (int slice = 0; slice < KEYS / 16; ++slice) {
      float probs[8];
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        int half = at / 2 % 2;
        sums[half] += probs[at] = fast_exp2((logits[8 * slice + at] - row_max[half]) * scale);
      }
      store_slice(shared.stages[state.stage].probs.in_slice(slice), probs);
    }
  }

  // Raises a head's row_max to the tile's top. Returns the factor for what was measured from the old one.
  float update_max(const float (&logits)[KEYS / 2], int half, float scale) {
    float top = row_max[half];
#pragma unroll
    for (int at = 0; at < KEYS / 4; ++at) top = fmaxf(top, logits[at / 2 * 4 + 2 * half + at % 2]);
    top = reduce_row(top, [](float a, float b) { return fmaxf(a, b); });
    float rescale = fast_exp2((row_max[half] - top) * scale);
    row_max[half] = top;
    return rescale;
  }

  // Lazy rescaling: row_max need not be the highest logit, so it stays until the probabilities grow large. Most tiles
  // then need no maximum here, and no rescaling of the output.
  void softmax(float scale) {
    float logits[KEYS / 2], sums[2], rescale[2] = {1, 1};
    u64 absent = shared.infos[state.stage].found ^ ~0ull >> (64 - KEYS);
    multiply(logits);
    if (absent) {
      absent >>= accumulator_column();
#pragma unroll
      for (int at = 0; at < KEYS / 2; ++at) {
        if (absent >> (at / 4 * 8 + at % 2) & 1) logits[at] = -INFINITE;
      }
    }
    store_probs(logits, scale, sums);
    if (__any_sync(ALL_LANES, !(sums[0] + sums[1] <= LARGEST_PROB))) {
      rescale[0] = update_max(logits, 0, scale), rescale[1] = update_max(logits, 1, scale);
      store_probs(logits, scale, sums);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      row_sum[half] = fmaf(row_sum[half], rescale[half], sums[half]);
      if (accumulator_column() == 0) shared.rescales[state.stage][accumulator_row() + 8 * half] = rescale[half];
    }
    held_back = state.stage;
    state.advance();
  }

  void release_held() {
    fence_proxy_async();
    __syncwarp();
    if (held_back >= 0 && lane() == 0) shared.probs_ready[held_back].arrive();
    held_back = -1;
  }

  // The last factor divides by row_sum.
  void end_item(float* lse, float scale) {
    release_held();
    const StageInfo& info = shared.infos[state.stage];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float whole = reduce_row(row_sum[half], [](float a, float b) { return a + b; });
      int head = accumulator_row() + 8 * half;
      if (accumulator_column() != 0) continue;
      shared.rescales[state.stage][head] = whole == 0 ? 0 : __fdividef(1, whole);
      if (head < info.heads) lse[info.first_head + head] = (row_max[half] * scale + __log2f(whole)) * 0.6931471806f;
    }
  }

  void release() {
    arrive_as_warp(shared.probs_ready[state.stage]);
    state.advance();
  }

  // While keys are late, the tile before does not wait for them.
  const StageInfo& acquire() {
    Barrier& full = shared.full[state.stage];
    if (!__all_sync(ALL_LANES, full.is_past(state.phase))) release_held(), full.wait<NoTimeout>(state.phase);
    return shared.infos[state.stage];
  }

  __forceinline__ void run(const Attention& job) {
    acquire();
    do {
      begin_item();
      while (acquire().found) softmax(job.scale);
      end_item(job.lse, job.scale);
    } while (!shared.infos[state.stage].is_last);
    release();
  }
};
