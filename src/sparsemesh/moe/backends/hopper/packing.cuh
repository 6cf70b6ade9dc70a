// Rounding activations to FP8. The bytes are those of moe/quantized/activations.py.
#pragma once
#include "addresses.cuh"

constexpr int SCALE_BLOCK = 128;

// Neighbouring lanes have a block's values, VECTORS of eight each. The whole warp calls this. A lane that is not
// `wanted` counts as zeros, and so must all later ones of its block.
template <int VECTORS, class Number>
__forceinline__ void store_packed(
    const Eight<Number> (&values)[VECTORS], E4m3* row, u32 column, u32 width, bool wanted) {
  static_assert(IS_SAME<Number, Bfloat16>);
  constexpr int LANES = SCALE_BLOCK / 8 / VECTORS;
  constexpr u32 INFINITY_BITS = 0x7f800000;
  u32 largest = 0;
#pragma unroll
  for (const Eight<Number>& eight : values) largest = max(largest, eight.largest());
  if (!wanted) largest = 0;
#pragma unroll
  for (int bit = 1; bit < LANES; bit *= 2) largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, bit));
  // 448 is 1.75 * 2^8, so the addition carries into the exponent where the mantissa is over 1.75.
  u32 scale = max((largest + 0x1fffff) & INFINITY_BITS, 9u << 23) - (8 << 23);
  float inverse = __uint_as_float((254 << 23) - scale);
  bool is_finite = largest < INFINITY_BITS;
#pragma unroll
  for (int vector = 0; vector < VECTORS; ++vector) {
    auto value = [&](int at) { return values[vector][at] * inverse; };
    auto four = [&](int at) { return is_finite ? E4m3::pack(value(at), value(at + 1), value(at + 2), value(at + 3)) : 0; };
    int2 codes = {int(four(0)), int(four(4))};
    if (wanted) *reinterpret_cast<int2*>(after(row, column + 8 * vector)) = codes;
  }
  u32* scales = reinterpret_cast<u32*>(after(row, width + column / SCALE_BLOCK * 4));
  if (wanted && lane() % LANES == 0) *scales = is_finite ? scale : 0x7fc00000;
}

// Writes values that another GEMM takes as its B: packed if that is in FP8, and else as they are.
template <int VECTORS, class Number, class Input>
__forceinline__ void store_input(const Eight<Number> (&values)[VECTORS], Input* row, u32 column, u32 width, bool wanted) {
  if constexpr (IS_SAME<Input, E4m3>) {
    store_packed(values, row, column, width, wanted);
  } else {
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) values[vector].store_if(after(row, column + 8 * vector), wanted);
  }
}
