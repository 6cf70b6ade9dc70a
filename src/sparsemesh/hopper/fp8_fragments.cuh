// From a slab to the 8-bit operand A of an MMA, in registers. FP8 codes stay as they are, and MXFP4's become e5m2.
//
// A consumer warp has 32 of the tile's M. A reader is made for one K tile of a slab, and gives it a panel at a time.
// What the MMAs sum must then be multiplied by the reader's `factor`, and go through the panel's `rescale`.
#pragma once
#include "slab.cuh"

constexpr int K_STEPS = BLOCK_K / MMA_K;

struct PanelOperand {
  // By K step. A register has four neighbours along K: of the upper row and the lower, and again 16 further along.
  u32 fragments[K_STEPS][4];

  template <int COUNT>
  void rescale(float (&)[COUNT]) const {}
};

// Backward's codes lie along M, so `ldmatrix` transposes them, but only in pairs of bytes. Each 16 rows are two
// matrices, of which a thread gets its four rows in two halves. Half the threads get them swapped, since rows that are
// 8 apart share their banks.
struct Transposer {
  u32 picks = lane() % 4 < 2 ? 0x6420 : 0x2064;

  static int row_of_lane() { return lane() / 16 * 16 + lane() % 8 / 2 * 4 + (lane() / 8 ^ lane() / 4) % 2 * 2 + lane() % 2; }

  // The first or the second `byte` of each pair, from the first 16 rows or the last.
  u32 four_rows(const u32 (&words)[4], int sixteen, int byte) const {
    return pick_bytes(words[2 * sixteen], words[2 * sixteen + 1], picks + 0x1111 * byte);
  }
};

struct Fp8Reader : Transposer {
  using Code = E4m3;
  u32 codes;
  float factor;

  Fp8Reader(const ByteSlab& slab, const Scales&, int warp, int, int) {
    int box = M_MAJOR ? warp / 4 : warp / 2;
    codes = M_MAJOR ? swizzled_place(box * BOX_HEIGHT + row_of_lane(), warp % 4 * 2)
                    : swizzled_place(32 * warp + lane() % 16, lane() / 16);
    codes += shared_address(slab.codes);
    factor = slab.scales[8 * box + (M_MAJOR ? warp % 4 : warp % 2 * 4)];
  }

  __forceinline__ PanelOperand read(int panel) const {
    PanelOperand operand;
    auto& a = operand.fragments;
#pragma unroll
    for (int step = 0; step < K_STEPS; ++step) {
      if constexpr (M_MAJOR) {
        u32 words[4];
        ldmatrix<true>(words, (codes ^ 16 * panel) + (step / 2 * ACROSS * BOX_HEIGHT + step % 2 * MMA_K) * SWIZZLE_BYTES);
#pragma unroll
        for (int at = 0; at < 4; ++at) a[step][at] = four_rows(words, at / 2, at % 2);
      } else {
        ldmatrix(a[step], (codes ^ 32 * step) + 16 * panel * SWIZZLE_BYTES);
      }
    }
    return operand;
  }
};

// MXFP4's scales go into the codes, relative to the largest of those that meet in a sum. e5m2 has the range for that:
// under the largest scale a code stands for 2^13 times its value, and it stays exact under one that is 2^26 smaller.
struct AsE5m2 {
  using Code = E5m2;
  static constexpr u32 LOW = 0x72706c00, HIGH = 0x7a787674;  // the eight magnitudes
  static constexpr u32 SIGNS = 0x80808080, DEEPEST = 26;

  static float factor_of(u32 largest) { return Fp8::from_e8m0(largest) * 0x1p-13f; }
  // What to take off an e5m2 for its scale, in fours. A scale further down counts as the deepest.
  static u32 depth_of(u32 scale, u32 largest) { return min(largest - scale, DEEPEST); }
};

// A thread takes the 32 codes of a row that share a scale, as column_order.cuh says. It looks them up four at a time,
// among the eight magnitudes that this scale allows.
//
// Under a scale from 2^-13 to 2^13, a weight is itself an e5m2. Only a warp that meets another scale takes each row's
// largest out of the codes, and multiplies it back into the sums.
struct Mxfp4RowReader : AsE5m2 {
  static constexpr float factor = 1;
  static constexpr u32 USUAL_LARGEST = 127 + 13;
  const char* codes;
  const unsigned char* scales;

  struct Operand : PanelOperand {
    bool is_unusual;
    u32 largest;  // if so: of the upper row, and 16 bits up of the lower

    template <int COUNT>
    __forceinline__ void rescale(float (&sums)[COUNT]) const {
      if (!is_unusual) return;
#pragma unroll
      for (int at = 0; at < COUNT; ++at) sums[at] *= factor_of(largest >> at / 2 % 2 * 16 & 255);
    }
  };

  Mxfp4RowReader(const NibbleSlab<Mxfp4>& slab, const Scales& given, int warp, int column, int k_tile) {
    u32 row = 32 * warp + lane() / 4, block = 4 * k_tile + lane() % 4;
    codes = slab.codes + swizzled_place(row, block), scales = slab.scales_of(given, row, column) + block;
  }

  __forceinline__ Operand read(int panel) const {
    Operand operand;
    u32 own[2], depths[2];
    uint4 words[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int row = 16 * panel + 8 * half;
      own[half] = scales[row * NibbleSlab<Mxfp4>::PITCH], depths[half] = USUAL_LARGEST - own[half];
      words[half] = *reinterpret_cast<const uint4*>(codes + row * SWIZZLE_BYTES);
    }
    operand.is_unusual = __any_sync(ALL_LANES, max(depths[0], depths[1]) > DEEPEST), operand.largest = 0;
#pragma unroll
    for (int half = 0; half < 2 && operand.is_unusual; ++half) {
      u32 largest = own[half];
#pragma unroll
      for (int bit = 1; bit < 4; bit *= 2) largest = max(largest, __shfl_xor_sync(ALL_LANES, largest, bit));
      depths[half] = depth_of(own[half], largest), operand.largest += largest << 16 * half;
    }
    u32 ones = 0x01010101 + threadIdx.y;  // That is 0, but ptxas would load a constant anew for each use.
#pragma unroll
    for (int at = 0; at < 4 * K_STEPS; ++at) {
      u32 eight = pair_of<QUARTERS>(words[at % 2], at / 4), depth = depths[at % 2], shift = at / 2 % 2 * 16;
      u32 low = (LOW | SIGNS) - depth * 0x04040400, high = (HIGH | SIGNS) - depth * 0x04040404;
      u32 negative = pick_bytes(low, high, (eight & 0x77777777) >> shift);
      // A negative code picks a zero among the ones.
      operand.fragments[at / 4][at % 4] = negative - pick_bytes(ones, ones, eight >> shift) * 0x80;
    }
    return operand;
  }
};

// In backward each term has a scale of its own. So the codes are looked up without them, and then lowered bytewise.
struct Mxfp4ColumnReader : AsE5m2, Transposer {
  u32 codes, depths;  // Lane 4 q + s has those of rows 4 q to 4 q + 3 of K step s.
  float factor;

  Mxfp4ColumnReader(const NibbleSlab<Mxfp4>& slab, const Scales& given, int warp, int column, int k_tile) {
    codes = shared_address(slab.codes) + swizzled_place(k_tile * BLOCK_K + row_of_lane(), warp);
    const unsigned char* scales = slab.scales_of(given, k_tile * BLOCK_K + lane(), column) + warp;
    u32 own[K_STEPS], largest = 0;
#pragma unroll
    for (int step = 0; step < K_STEPS; ++step) {
      own[step] = scales[step * MMA_K * NibbleSlab<Mxfp4>::PITCH], largest = max(largest, own[step]);
    }
    largest = __reduce_max_sync(ALL_LANES, largest);
    factor = factor_of(largest), depths = 0;
#pragma unroll
    for (int step = 0; step < K_STEPS; ++step) depths += depth_of(own[step], largest) * (4 << 8 * step);
    // Four lanes transpose their bytes.
    depths = pick_bytes(depths, __shfl_xor_sync(ALL_LANES, depths, 1), lane() & 1 ? 0x3715 : 0x6240);
    depths = pick_bytes(depths, __shfl_xor_sync(ALL_LANES, depths, 2), lane() & 2 ? 0x3276 : 0x5410);
  }

  __forceinline__ PanelOperand read(int panel) const {
    PanelOperand operand;
    auto& a = operand.fragments;
#pragma unroll
    for (int step = 0; step < K_STEPS; ++step) {
      u32 words[4];
      ldmatrix<true>(words, codes + step * MMA_K * SWIZZLE_BYTES);
#pragma unroll
      for (int sixteen = 0; sixteen < 2; ++sixteen) {
        u32 eight = four_rows(words, sixteen, panel), places = eight & 0x77777777;
        // A magnitude's top bit says that it is not zero. A zero gets 0x7f, so that it lends nothing to its neighbour.
        auto look_up = [](u32 four) { return pick_bytes((LOW | SIGNS) - 1, HIGH | SIGNS, four); };
        u32 early = look_up(places), late = look_up(places >> 16);
        u32 depth = from_lane(depths, 16 * sixteen + lane() % 4 * 4 + step);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          u32 lowered = pick_bytes(early, late, 0x6420 + 0x1111 * half) - depth;
          a[step][2 * sixteen + half] = pick_bits(lowered & pick_bytes(lowered, 0, 0xba98), eight << 4 * !half, SIGNS);
        }
      }
    }
    return operand;
  }
};

using Fp8Operand = Either<Quantized::BITS == 8, Fp8Reader, Either<M_MAJOR, Mxfp4ColumnReader, Mxfp4RowReader>>;
