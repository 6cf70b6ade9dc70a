// Rounding activations to FP8. The bytes are those of moe/quantized/activations.py.
#pragma once
#include "addresses.cuh"
#include "column_order.cuh"
#include "tensor_cores.cuh"

constexpr int SCALE_BLOCK = 128;

// Where the scales start, in a packed row of so many values.
inline u32 code_bytes(u32 width) { return (width + SCALE_BLOCK - 1) / SCALE_BLOCK * SCALE_BLOCK; }

// Of each so many neighbouring lanes. Shuffles would each queue behind the MMAs' reads of shared memory.
template <int LANES>
__forceinline__ u32 largest_among(u32 own) {
  u32 found = 0;
#pragma unroll
  for (int first = 0; first < 32; first += LANES) {
    bool is_among = lane() / LANES == first / LANES;
    u32 largest = __reduce_max_sync(ALL_LANES, is_among ? own : 0);
    found = is_among ? largest : found;
  }
  return found;
}

// Neighbouring lanes have a block's values, VECTORS of eight each. The whole warp calls this. A lane that is not
// `wanted` counts as zeros, and a block without a lane that is, is not written.
template <ColumnOrder ORDER, int VECTORS, class Number>
__forceinline__ void store_packed(
    const Eight<Number> (&values)[VECTORS], E4m3* row, u32 column, u32 width, bool wanted) {
  static_assert(IS_SAME<Number, Bfloat16>);
  constexpr int LANES = SCALE_BLOCK / 8 / VECTORS;
  constexpr u32 INFINITY_BITS = 0x7f800000;
  u32 largest = 0;
#pragma unroll
  for (const Eight<Number>& eight : values) largest = max(largest, eight.largest());
  largest = wanted ? largest + 1 : 0;  // So even a block of zeros shows that it is wanted.
  largest = largest_among<LANES>(largest);
  // 448 is 1.75 * 2^8, so the addition carries into the exponent where the mantissa is over 1.75.
  u32 scale = max((largest + 0x1ffffe) & INFINITY_BITS, 9u << 23) - (8 << 23);
  float inverse = __uint_as_float((254 << 23) - scale);
  bool is_finite = largest < INFINITY_BITS;
  u32 kept = in_place(wanted && is_finite ? ~0u : 0);  // A choice of the codes would become a branch.
#pragma unroll
  for (int vector = 0; vector < VECTORS; ++vector) {
    auto value = [&](int at) { return values[vector][at] * inverse; };
    auto four = [&](int at) { return E4m3::pack(value(at), value(at + 1), value(at + 2), value(at + 3)); };
    int2 codes = {int(four(0) & kept), int(four(4) & kept)};
    u32 first = column + 8 * vector;
    if constexpr (ORDER == QUARTERS) first = first / 128 * 128 + first % 32 * 4 + first % 128 / 32 * 4;
    int* place = reinterpret_cast<int*>(after(row, first));
    if (largest > 0 && ORDER == QUARTERS) place[0] = codes.x, place[4] = codes.y;
    if (largest > 0 && ORDER == AS_GIVEN) *reinterpret_cast<int2*>(place) = codes;
  }
  u32* scales = reinterpret_cast<u32*>(after(row, code_bytes(width) + column / SCALE_BLOCK * 4));
  if (wanted && lane() % LANES == 0) *scales = is_finite ? scale : 0x7fc00000;
}

// Writes values that another GEMM takes as its B: packed if that is in FP8, and else as they are.
template <int VECTORS, class Number, ColumnOrder ORDER = AS_GIVEN, class Input>
__forceinline__ void store_input(
    const Eight<Number> (&values)[VECTORS], Input* row, u32 column, u32 width, bool wanted) {
  if constexpr (IS_SAME<Input, E4m3>) {
    store_packed<ORDER>(values, row, column, width, wanted);
  } else {
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) values[vector].store_if(after(row, column + 8 * vector), wanted);
  }
}
