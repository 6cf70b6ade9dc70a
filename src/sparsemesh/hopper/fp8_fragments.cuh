// From a slab to the 8-bit operand A of an MMA, in registers. FP8 codes stay as they are, and MXFP4's become e5m2.
//
// A consumer warp has 32 of the tile's M. A reader turns to one K tile of a slab, and gives it a panel at a time.
// What the MMAs sum must then be multiplied by the reader's `factor`.
#pragma once
#include "as_e5m2.cuh"
#include "slab.cuh"

constexpr int K_STEPS = BLOCK_K / MMA_K;

struct PanelOperand {
  // By K step. A register has four neighbours along K: of the upper row and the lower, and again 16 further along.
  u32 fragments[K_STEPS][4];

  void fence() {
#pragma unroll
    for (auto& fragment : fragments) fence_fragment(fragment);
  }
};

// Backward's codes lie along M, so `ldmatrix` transposes them, but only in pairs of bytes. Each 16 rows are two
// matrices, of which a thread gets its four rows in two halves. Half the threads get them swapped, since rows that are
// 8 apart share their banks.
struct Transposer {
  u32 picks = lane() % 4 < 2 ? 0x6420 : 0x2064;

  static int row_of_lane() {
    return lane() / 16 * 16 + lane() % 8 / 2 * 4 + (lane() / 8 ^ lane() / 4) % 2 * 2 + lane() % 2;
  }

  // The first or the second `byte` of each pair, from the first 16 rows or the last.
  u32 four_rows(const u32 (&words)[4], int sixteen, int byte) const {
    return pick_bytes(words[2 * sixteen], words[2 * sixteen + 1], picks + 0x1111 * byte);
  }
};

struct Fp8Reader : Transposer {
  u32 first_code, first_scale, codes;
  Factor factor;

  Fp8Reader(const Scales&, int warp, int) {
    int box = M_MAJOR ? warp / 4 : warp / 2;
    first_code = M_MAJOR ? swizzled_place(box * BOX_HEIGHT + row_of_lane(), warp % 4 * 2)
                         : swizzled_place(32 * warp + lane() % 16, lane() / 16);
    first_scale = 8 * box + (M_MAJOR ? warp % 4 : warp % 2 * 4);
  }

  void turn_to(const ByteSlab& slab, int) {
    codes = shared_address(slab.codes) + first_code, factor = {slab.scales[first_scale], true};
  }

  __forceinline__ PanelOperand read(int panel) const {
    PanelOperand operand;
    auto& a = operand.fragments;
#pragma unroll
    for (int step = 0; step < K_STEPS; ++step) {
      if constexpr (M_MAJOR) {
        u32 words[4];
        ldmatrix<true>(
            words, (codes ^ 16 * panel) + (step / 2 * ACROSS * BOX_HEIGHT + step % 2 * MMA_K) * SWIZZLE_BYTES);
#pragma unroll
        for (int at = 0; at < 4; ++at) a[step][at] = four_rows(words, at / 2, at % 2);
      } else {
        ldmatrix(a[step], (codes ^ 32 * step) + 16 * panel * SWIZZLE_BYTES);
      }
    }
    return operand;
  }
};

// A thread takes the 32 codes of a row that share a scale, as column_order.cuh says. It looks them up four at a time.
template <int K_TILES>
struct Mxfp4RowReader : AsE5m2 {
  static constexpr int EIGHT_ROWS = 8 * NibbleSlab<Mxfp4>::PITCH;
  u32 first_code, first_scale;
  u32 loaded[4 * K_TILES];  // this lane's scales
  bool is_ordinary;
  const char* codes;

  // Without the shuffles, ptxas would work the places out anew for each K tile.
  Mxfp4RowReader(const Scales& given, int warp, int column) {
    u32 row = place_along_m(warp, 0, 0, lane() / 4);
    first_code = from_lane(swizzled_place(row, lane() % 4), lane());
    first_scale = from_lane(NibbleSlab<Mxfp4>::place_of_scales(given, row, column) + lane() % 4, lane());
  }

  // One vote serves all K_TILES, since the warp has to wait for it.
  __forceinline__ void turn_to(const NibbleSlab<Mxfp4>& slab, int k_tile) {
    codes = slab.codes + (first_code ^ 64 * k_tile);
    if (k_tile % K_TILES == 0) {
      const unsigned char* first = slab.scale_bytes() + first_scale + 4 * k_tile;
#pragma unroll
      for (int at = 0; at < 4 * K_TILES; ++at) loaded[at] = first[at % 4 * EIGHT_ROWS + at / 4 * 4];
      is_ordinary = are_ordinary(loaded);
    }
    const u32* own = loaded + 4 * (k_tile % K_TILES);
    take_scales({own[0], own[1], own[2], own[3]}, is_ordinary);
  }

  __forceinline__ PanelOperand read(int panel) const {
    PanelOperand operand;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint4 words = *reinterpret_cast<const uint4*>(codes + (16 * panel + 8 * half) * SWIZZLE_BYTES);
      Table table(scales[2 * panel + half]);
#pragma unroll
      for (int at = 0; at < 2 * K_STEPS; ++at) {
        operand.fragments[at / 2][at % 2 * 2 + half] = table.look_up(component(words, at / 2), at % 2);
      }
    }
    return operand;
  }
};

// In backward each term has a scale of its own. So the codes are looked up without them, and then lowered bytewise.
struct Mxfp4ColumnReader : AsE5m2, Transposer {
  u32 first_code, first_scale, codes, depths;

  Mxfp4ColumnReader(const Scales& given, int warp, int column)
      : first_code(swizzled_place(row_of_lane(), warp)),
        first_scale(NibbleSlab<Mxfp4>::place_of_scales(given, lane(), column) + warp) {}

  __forceinline__ void turn_to(const NibbleSlab<Mxfp4>& slab, int k_tile) {
    constexpr int STEP = MMA_K * NibbleSlab<Mxfp4>::PITCH;
    codes = shared_address(slab.codes) + first_code + k_tile * BLOCK_K * SWIZZLE_BYTES;
    const unsigned char* own = slab.scale_bytes() + first_scale + k_tile * K_STEPS * STEP;
    take_scales({own[0], own[STEP], own[2 * STEP], own[3 * STEP]});
    depths = AsE5m2::depths();
    // Four lanes transpose their bytes, so that lane 4 q + s has the depths of rows 4 q to 4 q + 3 of K step s.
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

// It is turned to so many K_TILES in a row.
template <int K_TILES>
using Fp8Operand = Either<Quantized::BITS == 8, Fp8Reader, Either<M_MAJOR, Mxfp4ColumnReader, Mxfp4RowReader<K_TILES>>>;
