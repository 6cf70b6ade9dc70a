// A quantized A in shared memory, laid out as the checkpoint has it: how a slab of it is loaded, and how it is read.
//
// A slab is four TMA boxes of 64 rows and 128 bytes, and their scales. It covers a tile's BLOCK_M and SLAB_K of its K.
// A matrix's rows lie along M in forward, and along K in backward, which is M_MAJOR. Both read the same bytes.
// Consumers take a slab in steps of 32 along K, which is what the smallest block of scales covers.
#pragma once
#include "copies.cuh"
#include "decoding.cuh"
#include "wgmma.cuh"

constexpr int BOX_HEIGHT = 64, BOX_BYTES = BOX_HEIGHT * SWIZZLE_BYTES, BOXES = 4;
constexpr int BOX_COLUMNS = 8 * SWIZZLE_BYTES / Quantized::BITS, SLAB_K = BOX_COLUMNS, STEP_K = 32;

// A box's first weight, in one of a GEMM's two matrices.
struct Corner {
  int part, row, column;
};

// One matrix's, for blocks that are SCALE_COLUMNS wide. Strides are in bytes, and each row is contiguous.
struct Scales {
  const char* base;
  i64 expert_stride;
  alignas(8) int row_stride, rows_before;  // Those of the weights, if this is a matrix's second half.
  alignas(8) int rows, columns;            // of the weights

  const char* of(int expert) const { return base + expert * expert_stride; }
};

// A step's operand A, by panel and by MMA.
using Fragments = u32[2][2][4];

// Where an accumulator's row lies along M. It is row `row` of eight, in `half` of a consumer warp's 16 in a panel.
// In backward a warp has 32 columns, which share their scales, in the order that a transposing `ldmatrix` gives.
inline int place_along_m(int warp, int panel, int half, int row) {
  if (!M_MAJOR) return (warp / 4 + 2 * panel) * MMA_M + warp % 4 * 16 + 8 * half + row;
  return 32 * warp + half + (Quantized::BITS == 4 ? 4 * row + 2 * panel : 16 * panel + 2 * row);
}

// Of 16 bytes in the boxes, whose rows are counted through.
inline u32 swizzled_place(u32 row, u32 vector) { return row * SWIZZLE_BYTES + 16 * (vector ^ row % 8); }

// 4-bit codes, with scales for each row. In forward a thread gets eight neighbours along K, where an MMA wants four
// pairs that are 8 apart. So B comes permuted: of every 32 columns, place 8 j + i has column 4 i + j.
template <class Format>
struct alignas(1024) NibbleSlab {
  using Scale = typename Format::Scale;
  // Rows of scales may begin at any byte, so TMA cannot copy them. Each gets the aligned 8 bytes that cover its window.
  static constexpr int COPIES = ceil_div(BOX_COLUMNS / SCALE_COLUMNS * sizeof(Scale), 8) + !SCALES_ALIGNED;
  static constexpr int LANES = COPIES == 3 ? 4 : COPIES, PITCH = 8 * COPIES;

  char codes[BOXES * BOX_BYTES];
  char scales[BOXES * BOX_HEIGHT * PITCH];

  static u32 first_byte(u32 column) { return column / SCALE_COLUMNS * sizeof(Scale); }

  // How far into its first copy a row's window begins. That repeats every eight rows.
  static u32 lead(const Scales& given, u32 row, u32 column) {
    return ((SCALES_ALIGNED && PITCH == first_byte(BOX_COLUMNS) ? 0 : row * given.row_stride) + first_byte(column)) % 8;
  }

  // The whole warp calls this, and each lane arrives. Whatever lies outside the matrix gets a scale of all zero bits.
  // `start` waits until the slab is empty, and starts the copies of its codes.
  template <class Where, class Start>
  void load(const Scales (&parts)[2], int expert, Barrier& full, Where corner_of, Start start) {
    start();
    int copy = lane() % LANES, row = lane() / LANES;
#pragma unroll
    for (int box = 0; box < BOXES && copy < COPIES; ++box) {
      Corner corner = corner_of(box);
      const Scales& given = parts[corner.part];
      int byte = first_byte(corner.column) + 8 * copy - lead(given, row, corner.column);
      int bytes = max(min(int(first_byte(given.columns + SCALE_COLUMNS - 1)) - byte, 8), 0);
      const char* from = given.of(expert) + ((corner.row + row) * given.row_stride + byte);
      u32 to = shared_address(scales) + (box * BOX_HEIGHT + row) * PITCH + 8 * copy;
#pragma unroll
      for (int down = 0; down < BOX_HEIGHT; down += 32 / LANES) {
        cp_async_8(to + down * PITCH, from + down * given.row_stride, corner.row + row + down < given.rows ? bytes : 0);
      }
    }
    full.arrive_after_copies();
  }

  // A consumer thread's part of a step, before it is decoded.
  struct Packed {
    u32 words[4];
    Scale scales[4][2];

    void decode(const Format& format, Fragments& a) const {
      Pairs pairs[4];
#pragma unroll
      for (int at = 0; at < 4; ++at) format.decode(words[at], scales[at][0], scales[at][1], pairs[at]);
#pragma unroll
      for (int at = 0; at < 16; ++at) {
        int of_m = M_MAJOR ? at % 4 : at / 4, of_k = M_MAJOR ? at / 4 : at % 4;
        a[of_m / 2][of_k / 2][of_m % 2 + of_k % 2 * 2] = pairs[at / 4][at % 4];
      }
    }
  };

  struct Reader {
    u32 codes;
    const char* scales[2];  // In backward, those of the rows of a pair's two halves.

    Reader(const NibbleSlab& slab, const Scales& given, int warp, int column) {
      u32 row = M_MAJOR ? lane() : place_along_m(warp, lane() / 16, lane() / 8 % 2, lane() % 8);
      codes = shared_address(slab.codes) + swizzled_place(row, M_MAJOR ? warp : 0);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 own = M_MAJOR ? lane() % 4 * 2 + half : place_along_m(warp, 0, 0, lane() / 4);
        scales[half] = slab.scales + (own * PITCH + lead(given, own, column) + (M_MAJOR ? first_byte(32 * warp) : 0));
      }
    }

    Packed read(u32 step) const {
      Packed packed;
      if constexpr (M_MAJOR) ldmatrix<true>(packed.words, codes + step * STEP_K * SWIZZLE_BYTES);
      else ldmatrix(packed.words, codes ^ 16 * step);
      u32 along = M_MAJOR ? step * STEP_K * PITCH : first_byte(step * STEP_K);
#pragma unroll
      for (int at = 0; at < 8; ++at) {
        int word = at / 2, down = M_MAJOR ? 8 * word : place_along_m(0, word / 2, word % 2, 0);
        packed.scales[word][at % 2] = *reinterpret_cast<const Scale*>(scales[M_MAJOR && at % 2] + along + down * PITCH);
      }
      return packed;
    }
  };
};

// FP8 codes, with scales for square blocks. B is in its own order.
struct alignas(1024) ByteSlab {
  char codes[BOXES * BOX_BYTES];
  float scales[BOXES][2][4];  // for each 32 x 32 weights

  // A lane's scale is on its way during the wait for the slab.
  template <class Where, class Start>
  void load(const Scales (&parts)[2], int expert, Barrier& full, Where corner_of, Start start) {
    Corner corner = corner_of(lane() / 8);
    const Scales& given = parts[corner.part];
    int row = corner.row + lane() / 4 % 2 * 32, column = corner.column + lane() % 4 * 32;
    const char* from = given.of(expert) + (given.rows_before + row) / SCALE_COLUMNS * given.row_stride;
    u32 bits = 0;
    if (row < given.rows && column < given.columns) {
      u32 at = column / SCALE_COLUMNS;
      bits = SCALES_E8M0 ? reinterpret_cast<const unsigned char*>(from)[at] : reinterpret_cast<const u32*>(from)[at];
    }
    start();
    scales[lane() / 8][lane() / 4 % 2][lane() % 4] = SCALES_E8M0 ? Fp8::from_e8m0(bits) : __uint_as_float(bits);
    full.arrive();
  }

  struct Packed {
    u32 codes[2][M_MAJOR ? 4 : 8];  // By panel. In backward, two columns of two rows each; in forward, two columns.
    float scales[2];

    void decode(Fp8, Fragments& a) const {
#pragma unroll
      for (int at = 0; at < 16; at += 2) {
        int panel = at / 8;
        u32 *to = &a[panel][at / 4 % 2][at % 4], word = codes[panel][M_MAJOR ? at % 8 / 2 : at % 8];
        float2 one = Fp8::decode(word, scales[panel]);
        float2 other = Fp8::decode(M_MAJOR ? word >> 16 : codes[panel][M_MAJOR ? 0 : at % 8 + 1], scales[panel]);
        to[0] = Bfloat16::pack(one.x, M_MAJOR ? other.x : one.y);
        to[1] = Bfloat16::pack(M_MAJOR ? one.y : other.x, other.y);
      }
    }
  };

  struct Reader {
    const ByteSlab* slab;
    int warp;

    Reader(const ByteSlab& slab, const Scales&, int warp, int) : slab(&slab), warp(warp) {}

    Packed read(u32 step) const {
      Packed packed;
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        if constexpr (M_MAJOR) {
          u32 box = step / 2 * 2 + warp / 4, row = box * BOX_HEIGHT + step % 2 * STEP_K;
          u32 place = row * SWIZZLE_BYTES + swizzled_place(lane(), warp % 4 * 2 + panel);
          ldmatrix<true>(reinterpret_cast<u32(&)[4]>(packed.codes[panel]), shared_address(slab->codes) + place);
          packed.scales[panel] = slab->scales[box][step % 2][warp % 4];
        } else {
          u32 first = swizzled_place(place_along_m(warp, 0, 0, lane() / 4), 0) + lane() % 4 * 2;
#pragma unroll
          for (int at = 0; at < 8; ++at) {
            const char* place = slab->codes + (first ^ 16 * (2 * step + at / 4));
            place += place_along_m(0, panel, at % 2, 0) * SWIZZLE_BYTES + at / 2 % 2 * 8;
            packed.codes[panel][M_MAJOR ? 0 : at] = *reinterpret_cast<const unsigned short*>(place);
          }
          packed.scales[panel] = slab->scales[warp / 4 + 2 * panel][warp % 4 / 2][step];
        }
      }
      return packed;
    }
  };
};

template <class Format>
struct SlabOf {
  using Type = NibbleSlab<Format>;
};

template <>
struct SlabOf<Fp8> {
  using Type = ByteSlab;
};

using Slab = SlabOf<Quantized>::Type;
