// The grouped GEMM of sorted rows with their expert's weights. The weights are A, so M runs over the result's columns.
// The rows are B, up to ROWS of them in a tile. What becomes of the result is up to the Epilogue.
// With LoRA, the rows' RANK low-rank values times the expert's factor are further steps of K.
#pragma once
#include "rows.cuh"

template <class Epilogue>
struct RowGemm {
  // Up to 96 rows, four stages fit beside the whole staging tile. A REGISTER_HEAVY epilogue needs the registers more,
  // and so does decoding.
  static constexpr int BLOCK_N = ROWS, SUBTILE_ROWS = ROWS > 96 && !Epilogue::REGISTER_HEAVY && !QUANTIZED ? 64 : ROWS;
  static constexpr bool B_MN_MAJOR = false, A_MN_MAJOR = M_MAJOR, N_ON_ROWS = true, K_GROUPED = false;
  // With HALVES, a tile has the same columns of the gate and of the up half, side by side.
  static constexpr int COLUMNS = HALVES ? BLOCK_M / 2 : BLOCK_M;
  static constexpr int TAIL_K_STEPS = RANK / MMA_K;

  TensorMap sorted;  // the rows, BOX_ROWS at a time, unless they are GATHERED
  // The two HALVES, or the two `terms` of a sum of GEMMs. LoRA adds its factor, and the low-rank rows.
  TensorMap matrices[RANK ? 4 : 2];
  Groups groups;
  alignas(8) int order, terms, size_k, size_m;  // Each matrix is K by M.
  Gathered gathered;
  const Bias* bias;
  i64 bias_strides[2];
  Epilogue epilogue;
#ifdef Quantized
  Scales scales[2];

  // A slab's boxes are the panels in forward.
  Corner corner(Tile tile, int term, int k, int box) const {
    if (M_MAJOR) return corner_in_backward(term, tile.m, k, box);
    return {HALVES ? box / 2 : 0, tile.m + box * BOX_HEIGHT % COLUMNS, k};
  }

  // With few rows, the weights are read once, unless a line of L2 lies across two slabs.
  CacheHint hint() const {
    return ROWS <= 48 && scales[0].columns % (8 * SWIZZLE_BYTES / Quantized::BITS) == 0 ? EVICT_FIRST : EVICT_NORMAL;
  }
#endif

  int count_tiles(int rows) const { return ceil_div(rows, BLOCKS_N * ROWS) * ceil_div(size_m, BLOCKS_M * COLUMNS); }

  // An expert's rows are partitioned evenly, in the MMAs' steps. A short last tile would load as much of A as any.
  Tile place(int expert, int start, int end, int number, int rank) const {
    constexpr int STEP = QUANTIZED && !FP8 ? 16 : 8;
    int blocks = ceil_div(end - start, BLOCKS_N * ROWS), units = ceil_div(end - start, BLOCKS_N * STEP);
    // Of rows this long, L2 keeps only what tiles read at the same time, and those keep pace that have the same rows.
    int band = terms * size_k > 8192 ? min(BAND, 6) : BAND;
    auto [block, column] = rasterize(number, blocks, ceil_div(size_m, BLOCKS_M * COLUMNS), band);
    int each = units / blocks, spare = units % blocks, rows = STEP * (each + (block < spare));
    int first = start + BLOCKS_N * STEP * (block * each + min(block, spare)) + (BLOCKS_M > 1 ? 0 : rank * rows);
    if constexpr (FP8 && ROWS > MOST_FP8_N) {  // Such a tile takes as long with fewer rows, so only the last is short.
      first = start + block * ROWS, rows = ROWS;
    }
    return {expert, min(first, end), min(first + rows, end), 0, (BLOCKS_M * column + rank % BLOCKS_M) * COLUMNS};
  }

  int count_k_steps(Tile) const { return terms * ceil_div(size_k, BLOCK_K) * (BLOCK_K / MMA_K); }

  static int count_boxes(Tile tile) { return ceil_div(tile.end - tile.start, BOX_ROWS); }

  static int bytes_with(int boxes) {
    return (!QUANTIZED * BLOCK_M * sizeof(ElementA) + boxes * BOX_ROWS * sizeof(ElementB)) * BLOCK_K;
  }

  int count_bytes(Tile tile) const { return bytes_with(GATHERED ? 0 : count_boxes(tile)); }
  int count_tail_bytes(Tile tile) const { return bytes_with(count_boxes(tile)); }

  // This block's panels of A. `from(half)` is a half's map, in which the second begins at `second_half`.
  template <class From>
  static void load_panels(Tile tile, int k, ElementA* a, Barrier& full, int second_half, From from) {
    constexpr int PER_BLOCK = BLOCK_M / MMA_M / BLOCKS_N;
    constexpr bool ALONG_M = M_MAJOR && !QUANTIZED;  // Beside a quantized matrix, LoRA's factor is always K-major.
#pragma unroll
    for (int at = 0; at < PER_BLOCK; ++at) {
      int panel = block_rank() % BLOCKS_N * PER_BLOCK + at, half = HALVES ? panel / 2 : 0;
      int column = tile.m + panel * MMA_M % COLUMNS + half * second_half;
      from(half)->template load<BLOCKS_N>(
          a + panel * MMA_M * BLOCK_K, full, ALONG_M ? column : k, ALONG_M ? k : column, tile.group);
    }
  }

  // Rows past the tile's end may hold anything, since each row of the result depends on its own alone.
  static void load_rows(const TensorMap& rows, Tile tile, int k, int term, ElementB* b, Barrier& full) {
#pragma unroll
    for (int first = 0; first < ROWS; first += BLOCKS_M * BOX_ROWS) {
      int row = first + block_rank() % BLOCKS_M * BOX_ROWS;
      if (row < count_boxes(tile) * BOX_ROWS) rows.load<BLOCKS_M>(b + row * BLOCK_K, full, k, term, tile.start + row);
    }
  }

  template <class Stage>
  void load(Tile tile, int k_tile, Stage& stage, Barrier& full) const {
    int term = k_tile * BLOCK_K >= size_k, k = (k_tile - term * ceil_div(size_k, BLOCK_K)) * BLOCK_K;
    auto matrix = [&](int half) { return &matrices[HALVES ? half : term]; };
    if constexpr (!QUANTIZED) load_panels(tile, k, stage.a, full, 0, matrix);
    constexpr int TILE_VALUES = ROWS * BLOCK_K, EACH = sizeof(stage.b) / sizeof(ElementB) / TILE_VALUES;
    if (!GATHERED) load_rows(sorted, tile, k, term, stage.b + k_tile % EACH * TILE_VALUES, full);
  }

  // The factor has both halves. Past the gate's last column a tile gets some of up's, and nobody reads those results.
  void load_factor(Tile tile, int k, ElementA* a, Barrier& full) const {
    load_panels(tile, k, a, full, size_m, [&](int) { return &matrices[RANK ? 2 : 0]; });
  }

  template <class Stage>
  void load_tail(Tile tile, int k, Stage& stage, Barrier& full) const {
    if constexpr (!QUANTIZED) load_factor(tile, k, stage.a, full);
    load_rows(matrices[RANK ? 3 : 0], tile, k, 0, stage.b, full);
  }

  // A packed row's scales follow its codes. Each lane of so many warps copies those of a few rows. It loads a ROUND's
  // at once, since every lane's access keeps shared memory busy for a cycle, however few its bytes.
  template <int WARPS>
  struct ScaleCopier {
    static constexpr int COUNT = ceil_div(ROWS, 32 * WARPS);
    const float4* sources[COUNT];
    float4 loaded[COUNT];
    int first;

    ScaleCopier(const RowGemm& gemm, Tile tile, int warp) : first(32 * warp + lane()) {
#pragma unroll
      for (int at = 0; at < COUNT && FP8; ++at) {
        u32 row = min(tile.start + first + 32 * WARPS * at, tile.end - 1);
        if (GATHERED) row = gemm.gathered.slot(row) / TOP_K;
        const ElementB* first_scale = gemm.gathered.tokens.at(row, count_k_tiles(gemm, tile) * BLOCK_K);
        sources[at] = reinterpret_cast<const float4*>(first_scale);
      }
    }

    void load_round() {
#pragma unroll
      for (int at = 0; at < COUNT; ++at) loaded[at] = *sources[at]++;
    }

    // `k_tile` counts within the round.
    void store(int k_tile, RowScales<ROWS>& to) const {
#pragma unroll
      for (int at = 0; at < COUNT; ++at) {
        if (first + 32 * WARPS * at < ROWS) to.of_row(first, 32 * WARPS * at) = component(loaded[at], k_tile);
      }
    }
  };

  struct Gatherer : GatherLane {
    // A branch among the copies costs as much as five of them.
    static constexpr int COUNT = ROWS / 8, AT_ONCE = ROWS > 64 && QUANTIZED && !FP8 ? 64 : 16;
    // Beside the widest FP8 mainloop, there are registers only for the rows' offsets.
    static constexpr bool HAS_POINTERS = !FP8 || ROWS <= 80;
    const ElementB* sources[HAS_POINTERS ? COUNT : 1];
    u32 offsets[COUNT];
    int rows, columns_left;
    ScaleCopier<GATHER_WARPS> scales;

    Gatherer(const RowGemm& gemm, Tile tile, int warp) : GatherLane(warp), scales(gemm, tile, warp) {
      rows = from_lane(tile.end - tile.start, 0), columns_left = gemm.size_k - VALUES * vector;
      // Past the end, the tile's last row again.
      auto slot = [&](int at) { return gemm.gathered.slot(min(tile.start + row + 8 * at, tile.end - 1)); };
      [[maybe_unused]] int first = slot(vector), second = slot(8 + vector);
      if constexpr (HAS_POINTERS) {
        gemm.gathered.template locate<(COUNT < 8 ? COUNT : 8)>(sources, first, VALUES * vector);
        if constexpr (COUNT > 8) gemm.gathered.template locate<COUNT - 8>(sources + 8, second, VALUES * vector);
      } else {
        sources[0] = gemm.gathered.tokens.at(0, VALUES * vector);
#pragma unroll
        for (int at = 0; at < COUNT; ++at) offsets[at] = gemm.gathered.offset_from(at < 8 ? first : second, at % 8);
      }
    }

    void prepare(int) {}

    void copy(int k_tile, u32 b) {
#pragma unroll
      for (int at = 0; at < COUNT && at * 8 / AT_ONCE * AT_ONCE < rows; ++at) {
        const ElementB* source = HAS_POINTERS ? sources[at] : vectors_after(sources[0], in_place(offsets[at]));
        cp_async_16(b + place + EIGHT_ROWS * at, source + k_tile * BLOCK_K, FP8 || k_tile * BLOCK_K < columns_left);
      }
    }

    void next_round() {
      columns_left -= ROUND * BLOCK_K;
#pragma unroll
      for (const ElementB*& source : sources) source += ROUND * BLOCK_K;
    }
  };

  // Past the last column, that one's again. Under a predicate, each load would work out its whole address, and wait.
  const Bias* find_bias(Tile tile, int inside) const {
    u32 column = inside / COLUMNS * size_m + min(tile.m + inside % COLUMNS, size_m - 1);
    return bias + (tile.group * bias_strides[0] + column * bias_strides[1]);
  }

  float bias_at(Tile tile, int inside) const { return float(*find_bias(tile, inside)); }

  template <class Staged, class Wait>
  __forceinline__ void finish(Tile tile, int first, Staged& staging, int thread, Wait wait) const {
    tile.start += first, tile.end = min(tile.end, tile.start + SUBTILE_ROWS);
    epilogue.finish(tile, staging, size_m, thread, wait);
  }
};
