// From quantized weights to pairs of bfloat16, in registers.
//
// A word of eight 4-bit codes gives four pairs. Pair j has column j of the word's lower half, and column j of its upper
// half, since one mask takes both. Each half has a scale of its own.
#pragma once
#include "numbers.cuh"

using Pairs = u32[4];

struct Fp8 {
  static constexpr int BITS = 8;

  // A byte s stands for 2^(s - 127), and 255 for NaN.
  static float from_e8m0(u32 byte) { return __uint_as_float(byte << 23 | (byte == 0 || byte == 255) << 22); }

  // The lower 16 bits' two codes, times a scale.
  static float2 decode(u32 codes, float scale) {
    u32 pair = e4m3_to_float16(codes);
    return {Float16::low(pair) * scale, Float16::high(pair) * scale};
  }
};

struct Mxfp4 {
  static constexpr int BITS = 4;
  using Scale = unsigned char;

  // A code's sign, and its other three bits astride a bfloat16's exponent and fraction, make its value times 2^-126.
  // One multiplication puts a copy of the code in both places.
  static void decode(u32 word, Scale low, Scale high, Pairs& pairs) {
    u32 scales = maximum_pairs(low * 0x80u + high * 0x800000u, 0x00400040);  // 2^-127 is subnormal.
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      u32 codes = word >> at / 2 * 8 & 0x000f000f << at % 2 * 4, tiny = codes * (0x1040 >> at % 2 * 4) & 0x81c081c0;
      pairs[at] = multiply_pairs(multiply_pairs(tiny, 0x7e807e80), scales);
    }
  }
};

struct Int4 {
  static constexpr int BITS = 4;
  using Scale = unsigned short;  // a bfloat16

  // As the fraction of 128, a code is its value plus 136.
  static void decode(u32 word, Scale low, Scale high, Pairs& pairs) {
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      u32 values = subtract_pairs(mask_and_set(word >> 4 * at, 0x000f000f, 0x43004300), 0x43084308);
      pairs[at] = multiply_pairs(values, __byte_perm(low, high, 0x5410));
    }
  }
};

struct Nf4 {
  static constexpr int BITS = 4;
  using Scale = float;

  // The lower and the upper bytes of the codebook in bfloat16, for four codes each. An instruction takes one constant,
  // and ptxas loads the other anew each time unless it may differ between threads. threadIdx.y is 0.
  struct Table {
    u32 first, second, third, fourth;
  };
  Table lower{0xca063280 + threadIdx.y, 0x00ba3d92, 0xad7c25a3 + threadIdx.y, 0x803910e2};
  Table upper{0xbebfbfbf + threadIdx.y, 0x00bdbebe, 0x3e3e3e3d + threadIdx.y, 0x3f3f3f3e};

  // Four lookups at once. `sides` says for each in which half of the table.
  static u32 look_up(Table table, u32 places, u32 sides) {
    u32 early = pick_bytes(table.first, table.second, places), late = pick_bytes(table.third, table.fourth, places);
    return pick_bytes(early, late, sides);
  }

  // A byte's high nibble is its first column.
  void unpack(u32 word, Pairs& pairs) const {
    u32 codes = __byte_perm(word, 0, 0x3120), sides = mask_and_set(codes >> 1, 0x44444444, 0x32103210);
    codes &= 0x77777777;
#pragma unroll
    for (int at = 0; at < 4; at += 2) {
      u32 low = look_up(lower, codes >> 8 * at, sides >> 8 * at);
      u32 high = look_up(upper, codes >> 8 * at, sides >> 8 * at);
      pairs[at] = __byte_perm(low, high, 0x7351), pairs[at + 1] = __byte_perm(low, high, 0x6240);
    }
  }

  // A float32 scale is applied as the sum of two bfloat16.
  void decode(u32 word, Scale low, Scale high, Pairs& pairs) const {
    u32 large = Bfloat16::pack(low, high);
    u32 small = Bfloat16::pack(low - Bfloat16::low(large), high - Bfloat16::high(large));
    unpack(word, pairs);
#pragma unroll
    for (u32& pair : pairs) pair = fma_pairs(pair, large, multiply_pairs(pair, small));
  }
};
