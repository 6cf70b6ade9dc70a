// A skinny GEMM: HEIGHT rows of one expert's matrix times up to GROUP tokens. Reading the matrix sets its pace.
//
// Blocks are small, so that one token's experts fill the GPU. K is never split: a result takes the MMAs of
// pipeline.cuh in their order, with the same terms in each, and so has the same bits.
#pragma once
#include "copies.cuh"
#include "decoding.cuh"
#include "histogram.cuh"
#include "tensor_cores.cuh"

#ifndef Quantized
struct Quantized {
  static constexpr int BITS = 16;
  static constexpr float GAIN = 1;
};
constexpr int SCALE_COLUMNS = 1;
#endif

constexpr int HEIGHT = 64, BITS = Quantized::BITS;
constexpr int COLUMNS = HALVES ? HEIGHT / 2 : HEIGHT;  // of the result. With HALVES, a block has them of both.
constexpr int BLOCK_K = BITS < 16 ? 256 : 128, STEP_K = 32;
// A stage's weights lie in lines, which run along K unless the matrix is M_MAJOR.
constexpr int LINES = M_MAJOR ? BLOCK_K : HEIGHT, LINE_VECTORS = (M_MAJOR ? HEIGHT : BLOCK_K) * BITS / 128;
// A block loads all its scales at once: each row's, or in FP8 those of each warp's rows. They may begin at any byte, so
// a row gets the SCALE_COPIES aligned 8 bytes that cover them.
constexpr int SCALE_HEIGHT = BITS == 4 ? 1 : 16;

// A matrix, or one of its HALVES. Strides are in bytes.
struct Part {
  const char* values;
  i64 expert_stride, line_stride;
  const char* scales;
  i64 scales_expert_stride, scales_row_stride, rows_before;  // Those of the weights, in a second half.
};

struct alignas(128) Stage {
  uint4 weights[LINES][LINE_VECTORS];  // swizzled
  uint4 tokens[GROUP][BLOCK_K / 8 + 16 / BITS];  // padded, for each way of reading them
};

// One after the other.
union Shared {
  Histogram histogram;
  struct {
    Stage stages[STAGES];
    alignas(8) char scales[HEIGHT / SCALE_HEIGHT][SCALE_COPIES ? 8 * SCALE_COPIES : 8];
  } operands;
  alignas(16) Element results[GROUP][HEIGHT];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Matrix {
  Part parts[2];
  alignas(8) int size_m;
  alignas(8) int size_k;
  const Bias* bias;
  i64 bias_strides[2];
};

template <class Format = Quantized>
struct SkinnyGemm {
  static constexpr int COPIES = LINES * LINE_VECTORS / THREADS, LINES_APART = THREADS / LINE_VECTORS;

  const Matrix& matrix;
  Shared& shared;
  int expert, m;
  const char* sources[COPIES];
  const Element* own_token;  // null past the group's end
  const char* own_scales[2];  // in shared memory, for this thread's row in each half of its warp's
  Format format;

  const Part& part_of(int inside) const { return matrix.parts[HALVES ? inside / COLUMNS : 0]; }

  // Past the matrix's end, its last `span` rows again. Nobody reads their results.
  u32 row_of(int inside, int span = 1) const { return min(m + inside % COLUMNS, matrix.size_m - span); }

  const char* scales_of(int inside) const {
    const Part& part = part_of(inside);
    i64 row = BITS == 8 ? (part.rows_before + row_of(inside)) / SCALE_COLUMNS : row_of(inside);
    return part.scales + expert * part.scales_expert_stride + row * part.scales_row_stride;
  }

  static u32 scale_byte(u32 column) { return column / SCALE_COLUMNS * SCALE_BYTES; }

  static int accumulator_inside(int half) { return threadIdx.x / 32 * 16 + 8 * half + lane() / 4; }

  // `token_of(n)` is the group's n-th row of operand B.
  template <class Token>
  SkinnyGemm(const Matrix& matrix, Shared& shared, Group group, int m, Token token_of)
      : matrix(matrix), shared(shared), expert(group.expert), m(m) {
    __builtin_assume(threadIdx.x < THREADS);
    int vector = threadIdx.x % LINE_VECTORS, member = threadIdx.x / 16;
#pragma unroll
    for (int at = 0; at < COPIES; ++at) {
      int line = threadIdx.x / LINE_VECTORS + at * LINES_APART;
      const Part& part = part_of(M_MAJOR ? 8 * vector : line);
      i64 place = M_MAJOR ? line * part.line_stride + 2 * row_of(8 * vector, 8) : row_of(line) * part.line_stride;
      sources[at] = part.values + expert * part.expert_stride + place + (M_MAJOR ? 0 : 16 * vector);
    }
    own_token = member < group.count ? token_of(member) : nullptr;
#pragma unroll
    for (int half = 0; half < 2 && BITS < 16; ++half) {
      int inside = accumulator_inside(BITS == 4 ? half : 0);
      own_scales[half] = shared.operands.scales[inside / SCALE_HEIGHT] + u64(scales_of(inside)) % 8;
    }
  }

  // Each warp takes those of its own rows.
  void load_scales() const {
    constexpr int LANES = BITS == 4 ? 4 : 32;
    int end = scale_byte(matrix.size_k + SCALE_COLUMNS - 1);
#pragma unroll
    for (int half = 0; half < 8 / BITS; ++half) {
      const char* from = scales_of(accumulator_inside(half));
      int lead = u64(from) % 8, first = 8 * (lane() % LANES) - lead;
#pragma unroll
      for (int at = 0; at < SCALE_COPIES; at += LANES, first += 8 * LANES) {
        u32 to = shared_address(own_scales[half] + first);
        // A copy of variable size takes three times the instructions.
        if (at + LANES <= SCALE_COPIES - 3) cp_async_8(to, from + first, 8);
        else if (at + lane() % LANES < SCALE_COPIES) cp_async_8(to, from + first, max(min(end - first, 8), 0));
      }
    }
  }

  // Past K's end come zeros, for the weights, the scales and the tokens alike.
  void load_weights(int k, Stage& stage) const {
    if (k >= matrix.size_k) return;
    int vector = threadIdx.x % LINE_VECTORS;
    i64 along = M_MAJOR ? k * part_of(8 * vector).line_stride : k / 8 * BITS;
#pragma unroll
    for (int at = 0; at < COPIES; ++at) {
      int line = threadIdx.x / LINE_VECTORS + at * LINES_APART;
      bool inside = k + (M_MAJOR ? line : vector * 128 / BITS) < matrix.size_k;
      cp_async_16(shared_address(&stage.weights[line][vector ^ line % 8]), sources[at] + along, inside, EVICT_FIRST);
    }
  }

  void load_tokens(int k, Stage& stage) const {
    if (k >= matrix.size_k || !own_token) return;
#pragma unroll
    for (int at = 0; at < BLOCK_K / 8; at += 16) {
      int vector = at + threadIdx.x % 16, column = k + 8 * vector;
      cp_async_16(shared_address(&stage.tokens[threadIdx.x / 16][vector]), own_token + column, column < matrix.size_k);
    }
  }

  template <class Scale>
  Scale scale(u32 k, u32 step, int half) const {
    const char* of_stage = own_scales[half] + k / BLOCK_K * scale_byte(BLOCK_K);
    return *reinterpret_cast<const Scale*>(of_stage + scale_byte(step * STEP_K));
  }

  // Two neighbouring vectors of the warp's 16 lines.
  static void read_lines(u32 (&to)[4], const Stage& stage, int vector) {
    int line = threadIdx.x / 32 * 16 + lane() % 16;
    ldmatrix(to, shared_address(&stage.weights[line][(vector + lane() / 16) ^ line % 8]));
  }

  // As in column_order.cuh, an MMA's places have other columns than their own, for the weights and so for the tokens.
  __forceinline__ void multiply_nibbles(float (&acc)[4], const Stage& stage, int k, int steps) const {
    // Four lanes share a row, and each prepares the factors of two steps.
    auto prepare = [&](int half) {
      auto of_step = [&](int step) { return scale<typename Format::Scale>(k, lane() % 4 * 2 + step, half); };
      return Format::factors(of_step(0), of_step(1));
    };
    u32 own[2] = {prepare(0), prepare(1)}, factors[2];
#pragma unroll
    for (int both = 0; both < BLOCK_K / STEP_K && both < steps; both += 2) {
      u32 words[4];
      read_lines(words, stage, both);
#pragma unroll
      for (int half = 0; half < 2; ++half) factors[half] = from_lane_keeping<28>(own[half], both / 2);
#pragma unroll
      for (int step = both; step < both + 2; ++step) {
        Pairs rows[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          u32 factor = twice(factors[half], step % 2);
          format.decode(words[step % 2 * 2 + half], {factor, factor}, rows[half]);
        }
        uint4 eight = stage.tokens[lane() / 4][4 * step + lane() % 4];
#pragma unroll
        for (int j = 0; j < 4; j += 2) {
          u32 a[4] = {rows[0][j], rows[1][j], rows[0][j + 1], rows[1][j + 1]};
          mma<Element>(acc, a, pair_of<Format::ORDER>(eight, j), pair_of<Format::ORDER>(eight, j + 1));
        }
      }
    }
  }

  // Likewise.
  __forceinline__ void multiply_bytes(float (&acc)[4], const Stage& stage, int k, int steps) const {
#pragma unroll
    for (int step = 0; step < BLOCK_K / STEP_K && step < steps; ++step) {
      u32 words[4], a[4];
      read_lines(words, stage, 2 * step);
      float factor = SCALE_BYTES == 1 ? Fp8::from_e8m0(scale<unsigned char>(k, step, 0)) : scale<float>(k, step, 0);
#pragma unroll
      for (int at = 0; at < 4; ++at) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float2 two = Fp8::decode(words[at], half, factor);
          a[at % 2 + 2 * half] = Bfloat16::pack(two.x, two.y);
        }
        if (at % 2 == 0) continue;
        int2 four = reinterpret_cast<const int2*>(&stage.tokens[lane() / 4][4 * step + at / 2 * 2])[lane() % 4];
        mma<Element>(acc, a, four.x, four.y);
      }
    }
  }

  void multiply_plain(float (&acc)[4], const Stage& stage) const {
#pragma unroll
    for (int number = 0; number < BLOCK_K / 16; number += 2) {
      u32 a[4], b[4];
      ldmatrix(b, shared_address(&stage.tokens[lane() % 8][2 * number + lane() / 8]));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (M_MAJOR) {
          int line = 16 * (number + half) + lane() / 16 * 8 + lane() % 8;
          int vector = threadIdx.x / 32 * 2 + lane() / 8 % 2;
          ldmatrix<true>(a, shared_address(&stage.weights[line][vector ^ line % 8]));
        } else {
          read_lines(a, stage, 2 * (number + half));
        }
        mma<Element>(acc, a, b[2 * half], b[2 * half + 1]);
      }
    }
  }

  // At least so many steps. The MMA's columns past the group's end get whatever is there.
  __forceinline__ void multiply(float (&acc)[4], const Stage& stage, int k, int steps) const {
    if constexpr (Format::BITS == 4) multiply_nibbles(acc, stage, k, steps);
    else if constexpr (Format::BITS == 8) multiply_bytes(acc, stage, k, steps);
    else multiply_plain(acc, stage);
  }

  // Fills `shared.results`. If the tokens are LATE, the kernel ahead still writes them while the first weights load.
  template <bool LATE>
  __forceinline__ void run() const {
    __syncthreads();  // All have done with the histogram.
    load_scales();
    if constexpr (LATE) {
#pragma unroll
      for (int at = 0; at < STAGES - 1; ++at) load_weights(at * BLOCK_K, shared.operands.stages[at]);
      wait_for_earlier_kernel();
    }
#pragma unroll
    for (int at = 0; at < STAGES - 1; ++at) {
      if constexpr (!LATE) load_weights(at * BLOCK_K, shared.operands.stages[at]);
      load_tokens(at * BLOCK_K, shared.operands.stages[at]);
      commit_copies();
    }
    float acc[4] = {}, bias[2] = {};
#pragma unroll
    for (int half = 0; half < 2 && BIASED; ++half) {
      int inside = accumulator_inside(half);
      i64 column = inside / COLUMNS * matrix.size_m + row_of(inside);
      bias[half] = matrix.bias[expert * matrix.bias_strides[0] + column * matrix.bias_strides[1]];
    }
#pragma unroll 1
    for (int k = 0, now = 0, before = STAGES - 1; k < matrix.size_k; k += BLOCK_K) {
      wait_for_copies<STAGES - 2>();
      __syncthreads();  // This stage has landed, and all have done with the one before.
      load_weights(k + (STAGES - 1) * BLOCK_K, shared.operands.stages[before]);
      load_tokens(k + (STAGES - 1) * BLOCK_K, shared.operands.stages[before]);
      commit_copies();
      // Decoding sets the pace, so a short last stage has code of its own, which stops at K's end.
      if (BITS == 16 || k + BLOCK_K <= matrix.size_k) multiply(acc, shared.operands.stages[now], k, BLOCK_K / STEP_K);
      else multiply(acc, shared.operands.stages[now], k, (matrix.size_k - k) / STEP_K);
      before = now, now = now + 1 < STAGES ? now + 1 : 0;
    }
    __syncthreads();  // All have done with the stages.
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      float sum = BIASED ? fmaf(acc[at], Format::GAIN, bias[at / 2]) : acc[at] * Format::GAIN;
      shared.results[lane() % 4 * 2 + at % 2][accumulator_inside(at / 2)] = rounded<Element>(sum);
    }
    __syncthreads();
  }
};
