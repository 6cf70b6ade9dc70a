// What all kernels of backward share: their first arguments, the end of dq, and the additions to dkv.
#pragma once
#include "lists.cuh"

constexpr int KEYS = 64, VALUE_PANELS = VALUE_DIM / 64;  // KEYS of a tile
constexpr bool HAS_ROPE = DIM > VALUE_DIM;  // the columns of a key that are no part of its value
constexpr float LOG2_E = 1.442695041f;

// All but q and the KV cache are contiguous.
struct Backward {
  Lists lists;
  const Element *out, *grad_out;
  const float *lse, *grad_lse;
  Element* grad_q;
  float *spare_rows, *grad_kv;
  alignas(8) u32 page_rows, sms;
  alignas(8) float scale;
  alignas(8) float log2_prescale;  // Probabilities are scaled up by this power of 2, so `scale` costs float16 no range.
  alignas(8) float unscale;        // This undoes it.

  // ptxas would branch around each addition that has a condition. So a slot without a key adds to a spare row.
  float* row_of(u32 row) const {
    return row == NO_ROW ? spare_rows + blockIdx.x % SPARE_ROWS * DIM : grad_kv + u64(row) * DIM;
  }

  template <int COUNT>
  void undo_prescale(float (&acc)[COUNT]) const {
    if constexpr (IS_SAME<Element, Float16>) {
#pragma unroll
      for (float& value : acc) value *= unscale;
    }
  }

  // A head's gradients of the logits should sum to that of its log-sum-exp. They miss that by the rounding of `out`,
  // and whatever all keys have in common would magnify the miss. So the miss times the mean key is taken off dq.
  // In the value's columns that mean is `out` itself.
  float miss(float sum, float grad_lse) const { return sum - grad_lse * scale * fast_exp2(log2_prescale); }

  // Corrects an accumulator of dq, and writes its first `heads` rows. Each warp stages in its own rows of `means`.
  template <int COUNT>
  __forceinline__ void write_grad_q(
      float (&acc)[COUNT], Panel<TILE_HEADS>* means, const float (&misses)[2], Element* to, int heads) const {
#pragma unroll
    for (int panel = 0; panel < COUNT / 32; ++panel) {
      auto& part = reinterpret_cast<float(&)[32]>(acc[32 * panel]);
      correct(part, means[panel], misses);
      undo_prescale(part);
      write_rows(part, reinterpret_cast<Panel<16>*>(means + panel)[threadIdx.x / 32 % 4], to + 64 * panel, DIM, heads);
    }
  }

  static __forceinline__ void correct(float (&part)[32], const Panel<TILE_HEADS>& means, const float (&misses)[2]) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      u32 pairs[4];
      ldmatrix(pairs, means.in_slice(slice));
#pragma unroll
      for (int at = 0; at < 4; ++at) {
        part[8 * slice + 2 * at] -= misses[at % 2] * Element::low(pairs[at]);
        part[8 * slice + 2 * at + 1] -= misses[at % 2] * Element::high(pairs[at]);
      }
    }
  }

  // Starts copying 64 heads of `out`, from this panel on. Heads and panels that it lacks become zeros.
  template <int THREADS, int COUNT>
  void copy_out(Panel<TILE_HEADS> (&to)[COUNT], u32 query, u32 first_head, int first_panel) const {
    auto offset = [&](u32 row) { return first_head + row < HEADS ? (first_head + row) * (VALUE_DIM / 8) : NO_ROW; };
    const Element* from = out + u64(query) * HEADS * VALUE_DIM + 64 * first_panel;
    copy_rows<THREADS>(to, from, offset(lane()), offset(32 + lane()), TILE_HEADS, VALUE_PANELS - first_panel);
  }
};

// Adds an accumulator to its keys' rows, 32 columns at a time. Of every 16, a thread's two pairs go side by side.
//
// The threads of two neighbouring keys trade half of what they have, so that each addition covers whole lines. Half
// lines would take a fifth longer.
struct Scatter {
  float* rows[4];  // of this thread's even key and its odd one, and of the two that are 8 below
  float fours[4][4];

  Scatter(float* const (&targets)[KEYS]) {
#pragma unroll
    for (int at = 0; at < 4; ++at) rows[at] = targets[accumulator_row() / 2 * 2 + at / 2 * 8 + at % 2] + lane() % 8 * 4;
  }

  static bool is_odd() { return accumulator_row() % 2; }

  __forceinline__ void trade(const float* sixteen) {
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      const float* left = sixteen + at / 2 % 2 * 4 + at / 4 * 2 + at % 2;
      float traded = __shfl_xor_sync(ALL_LANES, is_odd() ? left[0] : left[8], 4);
      fours[at / 4 * 2][at % 4] = is_odd() ? traded : left[0];
      fours[at / 4 * 2 + 1][at % 4] = is_odd() ? left[8] : traded;
    }
  }

  __forceinline__ void add(int column) const {
#pragma unroll
    for (int key = 0; key < 4; ++key) add_four(rows[key] + column, fours[key]);
  }

  __forceinline__ void advance(int columns) {
#pragma unroll
    for (float*& row : rows) row += columns;
  }
};
