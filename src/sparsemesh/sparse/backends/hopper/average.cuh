// The third role: two warpgroups sum the values by their shares, each for half the columns, and write the result.
#pragma once
#include "stages.cuh"

struct Averager {
  // A kernel of 512 threads may not name more than 128 registers in one instruction, so the half is two strips.
  static constexpr int STRIP = 128, STRIPS = VALUE_DIM / 2 / STRIP;

  Shared& shared;
  int first_column;
  Ring ring;
  float total[STRIPS][STRIP / 2];

  void rescale() {
    float factors[2] = {shared.factors[ring.stage][accumulator_row()], shared.factors[ring.stage][accumulator_row() + 8]};
    if (__all_sync(ALL_LANES, factors[0] == 1 && factors[1] == 1)) return;
#pragma unroll
    for (auto& strip : total) {
#pragma unroll
      for (int at = 0; at < STRIP / 2; ++at) strip[at] *= factors[at / 2 % 2];
      fence_accumulator(strip);
    }
  }

  void add() {
    const Stage& stage = shared.stages[ring.stage];
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < KEYS / 16; ++slice) {
#pragma unroll
      for (int strip = 0; strip < STRIPS; ++strip) {
        u32 values = stage.keys[first_column / 64].down(slice) + strip * STRIP / 64 * sizeof(Panel<KEYS>) / 16;
        wgmma<Element, Element, false, true>(total[strip], stage.shares.along(slice), values, true);
      }
    }
    wgmma_commit();
    wgmma_wait();
#pragma unroll
    for (auto& strip : total) fence_accumulator(strip);
  }

  void write(Element* out, int heads) {
    Panel<16>& passage = shared.passages[threadIdx.x / 32 % 8];
#pragma unroll
    for (int strip = 0; strip < STRIPS; ++strip) {
      write_rows(total[strip], passage, out + first_column + strip * STRIP, VALUE_DIM, heads);
    }
  }

  // A part of a split list.
  void write(float* out, int heads) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (accumulator_row() + 8 * half >= heads) continue;
      float* row = out + (accumulator_row() + 8 * half) * VALUE_DIM + first_column + accumulator_column();
#pragma unroll
      for (int column = 0; column < STRIPS * STRIP; column += 8) {
        const float* two = total[column / STRIP] + column % STRIP / 2 + 2 * half;
        store_two(row + column, two[0], two[1]);
      }
    }
  }

  void clear() {
#pragma unroll
    for (auto& strip : total) {
#pragma unroll
      for (float& value : strip) value = 0;
    }
  }

  void pass_on() {
    __syncwarp();
    if (lane() == 0) shared.emptied[ring.stage].arrive();
    ring.advance();
  }

  const Note& next_note() {
    shared.weighed[ring.stage].wait<NoTimeout>(ring.phase);
    return shared.notes[ring.stage];
  }

  __forceinline__ void run(const Attention& job) {
    next_note(), pass_on();
    next_note(), pass_on();
    for (Note ended = {}; !ended.is_last;) {
      clear();
      for (; next_note().found; pass_on()) rescale(), add();
      rescale();
      ended = shared.notes[ring.stage];
      pass_on();  // The next query's stages go back first, so that its keys arrive during the writing.
      if (!ended.is_last) next_note(), pass_on();
      write(job.out + u64(ended.first_head) * VALUE_DIM, ended.heads);
    }
  }
};
