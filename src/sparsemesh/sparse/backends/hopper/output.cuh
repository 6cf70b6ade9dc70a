// The third role: two warpgroups accumulate P V, each for half the columns, and write the result.
#pragma once
#include "stages.cuh"

struct OutputConsumer {
  // A kernel of 512 threads may not name more than 128 registers in one instruction, so the half is two strips.
  static constexpr int STRIP = 128, STRIPS = VALUE_DIM / 2 / STRIP;

  Shared& shared;
  int first_column;
  State state;
  float acc[STRIPS][STRIP / 2];

  void rescale() {
    float rescales[2] = {shared.rescales[state.stage][accumulator_row()],
                         shared.rescales[state.stage][accumulator_row() + 8]};
    if (__all_sync(ALL_LANES, rescales[0] == 1 && rescales[1] == 1)) return;
#pragma unroll
    for (auto& strip : acc) {
#pragma unroll
      for (int at = 0; at < STRIP / 2; ++at) strip[at] *= rescales[at / 2 % 2];
      fence_accumulator(strip);
    }
  }

  void add() {
    const Stage& stage = shared.stages[state.stage];
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < KEYS / 16; ++slice) {
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        u32 values = stage.keys[first_column / 64].mn_major(slice) + strip * STRIP / 64 * sizeof(Panel<KEYS>) / 16;
        wgmma<Element, Element, false, true>(acc[strip], stage.probs.k_major(slice), values, true);
      }
    }
    wgmma_commit();
    wgmma_wait();
#pragma unroll
    for (auto& strip : acc) fence_accumulator(strip);
  }

  void write(Element* out, int heads) {
    Panel<16>& staging = shared.staging[threadIdx.x / 32 % 8];
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      write_rows(acc[strip], staging, out + first_column + strip * STRIP, VALUE_DIM, heads);
    }
  }

  // One split of a list.
  void write(float* out, int heads) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (accumulator_row() + 8 * half >= heads) continue;
      float* row = out + (accumulator_row() + 8 * half) * VALUE_DIM + first_column + accumulator_column();
#pragma unroll
      for (int column = 0; column < STRIPS * STRIP; column += 8) {
        const float* two = acc[column / STRIP] + column % STRIP / 2 + 2 * half;
        store_two(row + column, two[0], two[1]);
      }
    }
  }

  void clear() {
#pragma unroll
    for (auto& strip : acc) {
#pragma unroll
      for (float& value : strip) value = 0;
    }
  }

  void release() {
    arrive_as_warp(shared.empty[state.stage]);
    state.advance();
  }

  const StageInfo& acquire() {
    shared.probs_ready[state.stage].wait<NoTimeout>(state.phase);
    return shared.infos[state.stage];
  }

  __forceinline__ void run(const Attention& job) {
    acquire(), release();
    acquire(), release();
    for (StageInfo ended = {}; !ended.is_last;) {
      clear();
      for (; acquire().found; release()) rescale(), add();
      rescale();
      ended = shared.infos[state.stage];
      release();  // The next query's stages go back first, so that its keys arrive during the writing.
      if (!ended.is_last) acquire(), release();
      write(job.out + u64(ended.first_head) * VALUE_DIM, ended.heads);
    }
  }
};
