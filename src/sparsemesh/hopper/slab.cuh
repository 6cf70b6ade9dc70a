// A quantized A in shared memory, laid out as the checkpoint has it: how a slab of it is loaded, and how it is read.
//
// A slab is TMA boxes of 64 rows and 128 bytes, and their scales. It covers a tile's BLOCK_M and SLAB_K of its K.
// A matrix's rows lie along M in forward, and along K in backward, which is M_MAJOR. Both read the same bytes.
// Consumers read a slab by K tile, and decode that in two steps of 32, which the smallest block of scales covers.
#pragma once
#include "copies.cuh"
#include "decoding.cuh"
#include "operand_sizes.cuh"
#include "wgmma.cuh"

constexpr int BOX_HEIGHT = 64, BOX_BYTES = BOX_HEIGHT * SWIZZLE_BYTES, BOXES = BLOCK_M / BOX_HEIGHT;
// Those that are used. In backward, half of a box of 4-bit codes can lie past the tile.
constexpr int BOX_COLUMNS = M_MAJOR && BLOCK_M == 128 ? 128 : 8 * SWIZZLE_BYTES / Quantized::BITS;
constexpr int ACROSS = ceil_div(BLOCK_M, BOX_COLUMNS);  // boxes along M, in backward
constexpr int SLAB_K = BOX_COLUMNS, STEP_K = 32;

// A box's first weight, in one of a GEMM's two matrices.
struct Corner {
  int part, row, column;
};

// In backward a slab's boxes go along M as far as the tile does, and then along K.
inline Corner corner_in_backward(int part, int m, int k, int box) {
  return {part, k + box / ACROSS * BOX_HEIGHT, m + box % ACROSS * BOX_COLUMNS};
}

// Starts the copies of a slab's codes.
template <class Where>
void load_boxes(const TensorMap* matrices, int expert, Where corner_of, char* codes, Barrier& full, CacheHint hint) {
#pragma unroll
  for (int box = 0; box < BOXES; ++box) {
    auto [part, row, column] = corner_of(box);
    matrices[part].load(codes + box * BOX_BYTES, full, column / (8 / Quantized::BITS), row, expert, hint);
  }
}

// One matrix's, for blocks that are SCALE_COLUMNS wide. Strides are in bytes, and each row is contiguous.
struct Scales {
  const char* base;
  i64 expert_stride;
  alignas(8) int row_stride, rows_before;  // Those of the weights, if this is a matrix's second half.
  alignas(8) int rows, columns;            // of the weights

  // The whole warp calls this. Without the shuffle, ptxas would repeat the wide multiplication at each use.
  const char* of(int expert) const { return base + from_lane(expert * expert_stride, 0); }
};

// Those of a GEMM's two matrices, for one expert.
struct ExpertScales {
  const Scales (&parts)[2];
  const char *first, *second;

  ExpertScales(const Scales (&parts)[2], int expert)
      : parts(parts), first(parts[0].of(expert)), second(parts[1].of(expert)) {}

  const char* base(int part) const { return part ? second : first; }
};

// A step's operand A, by panel and by MMA.
using Fragments = u32[PANELS][2][4];

// Where an accumulator's row lies along M. It is row `row` of eight, in `half` of a consumer warp's 16 in a panel.
// In backward two panels have 32 columns, which share their scales, in the order that a transposing `ldmatrix` gives.
// They are one warp's, or those of two neighbours. Beside an FP8 B, a warp's panels are neighbours in forward too.
inline int place_along_m(int warp, int panel, int half, int row) {
  if (!M_MAJOR && FP8) return 32 * warp + 16 * panel + 8 * half + row;
  if (!M_MAJOR) return (warp / 4 + 2 * panel) * MMA_M + warp % 4 * 16 + 8 * half + row;
  if (PANELS == 1) panel = warp % 2, warp /= 2;
  return 32 * warp + half + (Quantized::BITS == 4 ? 4 * row + 2 * panel : 16 * panel + 2 * row);
}

// Of 16 bytes in the boxes, whose rows are counted through.
inline u32 swizzled_place(u32 row, u32 vector) { return row * SWIZZLE_BYTES + 16 * (vector ^ row % 8); }

// 4-bit codes, with scales for each row.
template <class Format>
struct alignas(1024) NibbleSlab {
  using Scale = typename Format::Scale;
  // Rows of scales may begin at any byte, so TMA cannot copy them. Each gets the aligned 8 bytes that cover its window.
  static constexpr int COPIES = ceil_div(BOX_COLUMNS / SCALE_COLUMNS * sizeof(Scale), 8) + !SCALES_ALIGNED;
  static constexpr int LANES = COPIES == 3 ? 4 : COPIES, PITCH = 8 * COPIES;
  static constexpr bool SPLITS = Format::ORDER == SPLIT_PAIRS;

  char codes[BOXES * BOX_BYTES];
  char scales[BOXES * BOX_HEIGHT * PITCH];

  static u32 first_byte(u32 column) { return column / SCALE_COLUMNS * sizeof(Scale); }

  // How far into its first copy a row's window begins. That repeats every eight rows.
  static u32 lead(const Scales& given, u32 row, u32 column) {
    return ((SCALES_ALIGNED && PITCH == first_byte(BOX_COLUMNS) ? 0 : row * given.row_stride) + first_byte(column)) % 8;
  }

  static u32 place_of_scales(const Scales& given, u32 row, u32 column) {
    return row * PITCH + lead(given, row, column);
  }

  const unsigned char* scale_bytes() const { return reinterpret_cast<const unsigned char*>(scales); }

  // The whole warp calls this, and each lane arrives. Whatever lies outside the matrix gets a scale of all zero bits.
  // `start` waits until the slab is empty, and starts the copies of its codes.
  template <class Where, class Start>
  void load(const ExpertScales& expert, Barrier& full, Where corner_of, Start start) {
    start();
    int copy = lane() % LANES, row = lane() / LANES;
    // The two matrices are alike, but for where they lie.
    const Scales& given = expert.parts[0];
    int end = first_byte(given.columns + SCALE_COLUMNS - 1);
    u32 to = in_place(shared_address(scales) + row * PITCH + 8 * copy);
    auto byte_of = [&](Corner at) { return first_byte(at.column) + 8 * copy - lead(given, row, at.column); };
    auto copy_box = [&](int box, bool is_inside) {
      constexpr int AT_ONCE = 32 / LANES;  // rows
      Corner corner = corner_of(box);
      const char* from = expert.base(corner.part) + u32((corner.row + row) * given.row_stride + byte_of(corner));
      int bytes = max(min(end - int(byte_of(corner)), 8), 0);
#pragma unroll
      for (int down = 0; down < BOX_HEIGHT; down += AT_ONCE, from += u32(AT_ONCE * given.row_stride)) {
        int read = is_inside ? 8 : corner.row + row + down < given.rows ? bytes : 0;
        cp_async_8(to + (box * BOX_HEIGHT + down) * PITCH, from, read);
      }
    };
#pragma unroll
    for (int box = 0; box < BOXES && copy < COPIES; ++box) {
      Corner corner = corner_of(box);
      // A copy of variable size takes three times the instructions. One branch for all boxes would take fewer still,
      // but with their copies in one burst, int4 takes up to 7% longer.
      if (corner.row + BOX_HEIGHT <= given.rows && first_byte(corner.column) + PITCH <= end) copy_box(box, true);
      else copy_box(box, false);
    }
    full.arrive_after_copies();
  }

  // A consumer thread's part of a K tile, before it is decoded. Several lanes need each scale, and one of them prepares
  // it. In forward a lane has one row's for both steps, and in backward two neighbouring rows'.
  struct Packed {
    static constexpr int WORDS = M_MAJOR ? 4 : 2 * PANELS;  // of a step
    u32 words[WORDS / 2][4];
    u32 own, of_rows[WORDS], own_bytes;

    void decode(const Format& format, int step, Fragments& a) {
      u32 factors[WORDS];
#pragma unroll
      for (int at = 0; at < WORDS; ++at) {
        if (!M_MAJOR && step == 0) of_rows[at] = from_lane_keeping<28>(own, at);
        factors[at] = M_MAJOR ? from_lane_keeping<3>(own, 16 * step + 4 * at) : of_rows[at];
        if (!M_MAJOR && SCALE_COLUMNS == STEP_K) factors[at] = twice(factors[at], step);  // Or both halves are alike.
      }
      auto word = [&](int at) { return words[(step * WORDS + at) / 4][(step * WORDS + at) % 4]; };
#pragma unroll
      for (int at = 0; at < 2 * PANELS; ++at) {
        constexpr bool MERGES = M_MAJOR && PANELS == 1;  // The warp's bytes of two words make one.
        int first = MERGES ? 2 * at : at, second = first + MERGES;
        u32 codes = MERGES || (M_MAJOR && !SPLITS) ? pick_bytes(word(first), word(second), own_bytes) : word(at);
        Pairs pairs;
        format.decode(codes, {factors[first], factors[second]}, pairs);
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
          int of_m = M_MAJOR ? pair % (2 * PANELS) : at, of_k = !M_MAJOR ? pair : pair < 2 ? first : second;
          a[of_m / 2][of_k / 2][of_m % 2 + of_k % 2 * 2] = pairs[pair];
        }
      }
    }
  };

  struct Reader {
    u32 codes, own_bytes;
    const char* scales[2];

    Reader(const NibbleSlab& slab, const Scales& given, int warp, int column) {
      own_bytes = PANELS == 2 ? 0x3120 : (SPLITS ? 0x6240 : 0x6420) + warp % 2 * 0x1111;
      u32 row = M_MAJOR ? lane() : place_along_m(warp, lane() / 16 % PANELS, lane() / 8 % 2, lane() % 8);
      codes = shared_address(slab.codes) + swizzled_place(row, M_MAJOR ? warp * PANELS / 2 : lane() / 16 / PANELS);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        u32 own = M_MAJOR ? 2 * lane() + half : place_along_m(warp, lane() / 2 % PANELS, lane() % 2, lane() / 4);
        u32 along = first_byte(M_MAJOR ? 16 * PANELS * warp : half * STEP_K);
        scales[half] = slab.scales + (place_of_scales(given, own, column) + along);
      }
    }

    Packed read(u32 k_tile) const {
      Packed packed;
      u32 along = M_MAJOR ? k_tile * BLOCK_K * PITCH : first_byte(k_tile * BLOCK_K);
      auto scale = [&](int half) { return *reinterpret_cast<const Scale*>(scales[half] + along); };
      packed.own = Format::factors(scale(0), scale(1)), packed.own_bytes = own_bytes;
#pragma unroll
      for (u32 at = 0; at < Packed::WORDS / 2; ++at) {
        if constexpr (M_MAJOR) ldmatrix<true>(packed.words[at], codes + (2 * k_tile + at) * STEP_K * SWIZZLE_BYTES);
        else ldmatrix(packed.words[at], codes ^ 16 * (2 * k_tile + at));
      }
      return packed;
    }
  };
};

// FP8 codes, with scales for square blocks.
struct alignas(1024) ByteSlab {
  char codes[BOXES * BOX_BYTES];
  float scales[32];  // for each 32 x 32 weights of four boxes

  float of_row(int row) const { return scales[row / 32 * 4]; }  // that of its first weight, counted through the boxes

  // A lane's scale is on its way during the wait for the slab.
  template <class Where, class Start>
  void load(const ExpertScales& expert, Barrier& full, Where corner_of, Start start) {
    Corner corner = corner_of(lane() / 8 % BOXES);
    const Scales& given = expert.parts[corner.part];
    int row = corner.row + lane() / 4 % 2 * 32, column = corner.column + lane() % 4 * 32;
    const char* from = expert.base(corner.part) + (given.rows_before + row) / SCALE_COLUMNS * given.row_stride;
    u32 bits = 0;
    if (row < given.rows && column < given.columns) {
      u32 at = column / SCALE_COLUMNS;
      bits = SCALES_E8M0 ? reinterpret_cast<const unsigned char*>(from)[at] : reinterpret_cast<const u32*>(from)[at];
    }
    start();
    scales[lane()] = SCALES_E8M0 ? Fp8::from_e8m0(bits) : __uint_as_float(bits);
    full.arrive();
  }

  // Two panels' codes of a whole K tile would take too many registers, so their second step's are read late.
  struct Packed {
    struct Step {
      u32 words[4];  // A word has four columns of a row, or in backward two columns of two rows.
      float scale;
    };
    Step early[2];  // by panel, or by step
    u32 second_places[PANELS];
    const float* scales;

    Step read(u32 place, int step, int panel) const {
      Step found;
      ldmatrix<M_MAJOR>(found.words, place);
      found.scale = scales[M_MAJOR ? 4 * step : 16 * panel + step];
      return found;
    }

    void decode(Fp8, int step, Fragments& a) const {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        auto [words, scale] = PANELS * step < 2 ? early[step + panel] : read(second_places[panel], step, panel);
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          float2 one = Fp8::decode(words[at], 0, scale), other = Fp8::decode(words[at], 1, scale);
          u32* to = &a[panel][at / 2][M_MAJOR ? at % 2 * 2 : at % 2];
          to[0] = Bfloat16::pack(one.x, M_MAJOR ? other.x : one.y);
          to[M_MAJOR ? 1 : 2] = Bfloat16::pack(M_MAJOR ? one.y : other.x, other.y);
        }
      }
    }
  };

  struct Reader {
    u32 codes;
    const float* scales;

    Reader(const ByteSlab& slab, const Scales&, int warp, int) {
      int m = place_along_m(warp, 0, 0, 0), box = m / (M_MAJOR ? BOX_COLUMNS : BOX_HEIGHT);
      u32 row = M_MAJOR ? box * BOX_HEIGHT + lane() : m + lane() % 16;
      codes = shared_address(slab.codes) + swizzled_place(row, M_MAJOR ? m % BOX_COLUMNS / 16 : lane() / 16);
      scales = slab.scales + 8 * box + (M_MAJOR ? m % BOX_COLUMNS / 32 : m % BOX_HEIGHT / 32 * 4);
    }

    u32 place(u32 step, int panel) const {
      if (M_MAJOR) return (codes ^ 16 * panel) + (step / 2 * ACROSS * BOX_HEIGHT + step % 2 * STEP_K) * SWIZZLE_BYTES;
      return (codes ^ 32 * step) + place_along_m(0, panel, 0, 0) * SWIZZLE_BYTES;
    }

    Packed read(u32 k_tile) const {
      Packed packed;
      packed.scales = scales + k_tile * (M_MAJOR ? 8 * ACROSS : 2);
#pragma unroll
      for (int at = 0; at < 2; ++at) {
        packed.early[at] = packed.read(place(2 * k_tile + at / PANELS, at % PANELS), at / PANELS, at % PANELS);
        packed.second_places[at % PANELS] = place(2 * k_tile + 1, at % PANELS);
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
