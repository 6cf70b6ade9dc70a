// From quantized weights to pairs of bfloat16, in registers.
//
// A word of eight 4-bit codes gives four pairs. Except in NF4, pair j has column j of the word's lower half, and
// column j of its upper half, since one mask takes both. Each half of a pair has a scale of its own.
//
// Masks make a code into a bfloat16 near the smallest, and one multiplication by the scale's factor makes that the
// weight over the format's GAIN. Whoever sums the products multiplies by GAIN, which is exact. Without it, the factor
// of a scale over 2^-6 could overflow.
#pragma once
#include "column_order.cuh"
#include "numbers.cuh"

using Pairs = u32[4];
using Factors = const u32 (&)[2];  // of a word's first two pairs, and of its last two

// Of bits that are no NaN. A shift would take the unit of `pick_bytes`, where a multiplication by 1 takes another.
inline u32 upper_half(u32 bits) { return multiply_pairs(twice(bits, 1), 0x3f803f80); }

struct Fp8 {
  static constexpr int BITS = 8;
  static constexpr float GAIN = 1;

  // A byte s stands for 2^(s - 127), and 255 for NaN.
  static float from_e8m0(u32 byte) { return __uint_as_float(byte << 23 | (byte == 0 || byte == 255) << 22); }

  // The two codes in a half of a word, times a scale.
  static float2 decode(u32 codes, int half, float scale) {
    u32 pair = e4m3_to_float16(codes, half);
    return {Float16::low(pair) * scale, Float16::high(pair) * scale};
  }
};

struct FourBits {
  static constexpr int BITS = 4;
  static constexpr float GAIN = 0x1p32f;
  static constexpr ColumnOrder ORDER = SPLIT_PAIRS;
};

struct Mxfp4 : FourBits {
  using Scale = unsigned char;

  static u32 factors(Scale low, Scale high) {
    return multiply_pairs(low * 0x80u + high * 0x800000u, 0x6e806e80);  // 2^126 / GAIN
  }

  // A code's sign, and its other three bits astride a bfloat16's exponent and fraction, make its value times 2^-126.
  // So the sign must move six places up from the others, which the two codes of a byte can do at once.
  static void decode(u32 word, Factors factors, Pairs& pairs) {
    u32 early = pick_bits(word, word << 6, 0xfe00fe00), late = pick_bits(word >> 6, word, 0xfe00fe00);
    u32 placed[4] = {early << 6, early << 2, late << 4, late};
#pragma unroll
    for (int at = 0; at < 4; ++at) pairs[at] = multiply_pairs(placed[at] & 0x81c081c0, factors[at / 2]);
  }
};

struct Int4 : FourBits {
  using Scale = unsigned short;  // a bfloat16

  static u32 factors(Scale low, Scale high) {
    return multiply_pairs(__byte_perm(low, high, 0x5410), 0x72007200);  // 2^133 / GAIN
  }

  // A bfloat16's lower byte counts in steps of 2^-133, and a code is its value plus 8.
  static void decode(u32 word, Factors factors, Pairs& pairs) {
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      u32 factor = factors[at / 2], minus_eight = multiply_pairs(factor, 0x80088008);
      if (at % 2) factor = multiply_pairs(factor, 0x3d803d80);  // a sixteenth
      pairs[at] = fma_pairs(word >> at / 2 * 8 & 0x000f000f << at % 2 * 4, factor, minus_eight);
    }
  }
};

// The codebook is looked up in bfloat16, times STRETCH * 2^-133. Codes 2 n and 2 n + 1 then have the same upper byte,
// so each table has eight entries, which is what one instruction picks among. Of the stretches that do so, this one
// rounds least: by at most 0.19%, where the codebook itself would by 0.31%.
struct Nf4 : FourBits {
  using Scale = float;
  static constexpr float STRETCH = 1471.375f;
  static constexpr ColumnOrder ORDER = FOUR_PAIRS;

  // An instruction takes one constant, and ptxas loads the other anew each time unless it may differ between threads.
  // threadIdx.y is 0.
  struct Table {
    u32 first, second;
  };
  Table upper{0x80818182 + threadIdx.y, 0x02010100};
  Table lower_even{0x8651c138 + threadIdx.y, 0x05a23575}, lower_odd{0x00089100 + threadIdx.y, 0x38cf79ed};

  static u32 factors(Scale low, Scale high) {
    constexpr float UNDO = 0x1p101f / STRETCH;  // 2^133 / GAIN
    return Bfloat16::pack(low * UNDO, high * UNDO);
  }

  // Each half of the word gives two pairs. In forward those are its bytes, whose high nibble is the first column.
  // In backward its bytes are of two rows, so they are its high nibbles, and then its low ones.
  void decode(u32 codes, Factors factors, Pairs& pairs) const {
    u32 places = codes >> 1 & 0x77777777, sides = mask_and_set(codes << 2, 0x44444444, 0x32103210);
#pragma unroll
    for (int at = 0; at < 4; at += 2) {
      if (at > 0) places = upper_half(places), sides = upper_half(sides);
      auto look_up = [&](Table table) { return pick_bytes(table.first, table.second, places); };
      u32 low = pick_bytes(look_up(lower_even), look_up(lower_odd), sides), high = look_up(upper);
      pairs[at] = __byte_perm(low, high, M_MAJOR ? 0x7351 : 0x4051);
      pairs[at + 1] = __byte_perm(low, high, M_MAJOR ? 0x6240 : 0x6273);
    }
#pragma unroll
    for (int at = 0; at < 4; ++at) pairs[at] = multiply_pairs(pairs[at], factors[at / 2]);
  }
};
