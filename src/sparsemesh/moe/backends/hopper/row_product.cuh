// Sorted rows times their expert's matrix. A block's own side is up to ROWS of the rows, and the common side is columns
// of the result. What becomes of the result is up to the Epilogue.
#pragma once
#include "rows.cuh"

template <class Epilogue>
struct RowProduct {
  // Up to 96 rows, four stages fit beside the whole staging tile. A CROWDED epilogue needs the registers more.
  static constexpr int OWN = ROWS, PART = ROWS > 96 && !Epilogue::CROWDED ? 64 : ROWS;
  static constexpr bool OWN_ACROSS = false, COMMON_ACROSS = ACROSS, OWN_ON_ROWS = true, RAGGED_SUM = false;
  // With HALVES, a tile has the same columns of the gate and of the up half, side by side.
  static constexpr int COLUMNS = HALVES ? COMMON / 2 : COMMON;

  TensorMap sorted;       // the rows, PIECE at a time, unless they are GATHERED
  TensorMap matrices[2];  // the two HALVES, or the two `terms` of a sum of products
  Groups groups;
  alignas(8) int independent, terms, depth, width;  // Each matrix is [depth, width].
  Gathered gathered;
  const Element* bias;
  i64 bias_strides[2];
  Epilogue epilogue;

  int count_tiles(int rows) const { return ceil_div(rows, CLUSTER * ROWS) * ceil_div(width, COLUMNS); }

  // An expert's rows are dealt out evenly, in eights. A short last tile would load as much of the matrix as any.
  Tile place(int expert, int start, int end, int number, int rank) const {
    int blocks = ceil_div(end - start, CLUSTER * ROWS), units = ceil_div(end - start, CLUSTER * 8);
    // Of rows this long, L2 keeps only what tiles read at the same time, and those keep pace that have the same rows.
    int band = terms * depth > 8192 ? min(BAND, 6) : BAND;
    auto [block, column] = place_in_bands(number, blocks, ceil_div(width, COLUMNS), band);
    int each = units / blocks, spare = units % blocks, rows = 8 * (each + (block < spare));
    int first = start + CLUSTER * 8 * (block * each + min(block, spare)) + rank * rows;
    return {expert, min(first, end), min(first + rows, end), 0, column * COLUMNS};
  }

  int count_slices(Tile) const { return terms * ceil_div(depth, DEPTH) * (DEPTH / SLICE); }

  int count_pieces(Tile tile) const { return GATHERED ? 0 : ceil_div(tile.end - tile.start, PIECE); }

  int count_bytes(Tile tile) const { return (COMMON + count_pieces(tile) * PIECE) * DEPTH * sizeof(Element); }

  // Rows past the tile's end may hold anything, since each row of the result depends on its own alone.
  template <class Stage>
  void load(Tile tile, int step, Stage& stage, Barrier& full) const {
    constexpr int SHARE = COMMON / PANEL / CLUSTER;
    int term = step * DEPTH >= depth, k = (step - term * ceil_div(depth, DEPTH)) * DEPTH;
#pragma unroll
    for (int at = 0; at < SHARE; ++at) {
      int panel = block_rank() * SHARE + at, column = tile.common + panel * PANEL % COLUMNS;
      matrices[HALVES ? panel / 2 : term].template load<CLUSTER>(
          stage.common + panel * PANEL * DEPTH, full, ACROSS ? column : k, ACROSS ? k : column, tile.group);
    }
#pragma unroll
    for (int row = 0; row < ROWS; row += PIECE) {
      if (row < count_pieces(tile) * PIECE) sorted.load(stage.own + row * DEPTH, full, k, term, tile.start + row);
    }
  }

  struct Gatherer : GatherShare {
    static constexpr int COUNT = ROWS / 8;
    const Element* sources[COUNT];
    int rows, columns_left;

    Gatherer(const RowProduct& product, Tile tile, int warp) : GatherShare(warp) {
      rows = from_lane(tile.end - tile.start, 0), columns_left = product.depth - 8 * chunk;
      // Past the end, the tile's last row again.
      auto slot = [&](int at) { return product.gathered.slot(min(tile.start + row + 8 * at, tile.end - 1)); };
      [[maybe_unused]] int first = slot(chunk), second = slot(8 + chunk);
      product.gathered.template locate<(COUNT < 8 ? COUNT : 8)>(sources, first, 8 * chunk);
      if constexpr (COUNT > 8) product.gathered.template locate<COUNT - 8>(sources + 8, second, 8 * chunk);
    }

    void prepare(int) {}

    void copy(int step, u32 own) {
#pragma unroll
      for (int at = 0; at < COUNT && at / 2 * 16 < rows; ++at) {
        copy_16(own + place + 1024 * at, sources[at] + step * DEPTH, step * DEPTH < columns_left);
      }
    }

    void next_round() {
      columns_left -= ROUND * DEPTH;
#pragma unroll
      for (const Element*& source : sources) source += ROUND * DEPTH;
    }
  };

  float bias_at(Tile tile, int inside) const {
    int column = tile.common + inside % COLUMNS;
    if (column >= width) return 0;
    return bias[tile.group * bias_strides[0] + (inside / COLUMNS * width + column) * bias_strides[1]];
  }

  template <class Wait>
  __forceinline__ void finish(Tile tile, int first, Staging<PART, COMMON>& staging, int thread, Wait wait) const {
    tile.start += first, tile.end = min(tile.end, tile.start + PART);
    epilogue.finish(tile, staging, width, thread, wait);
  }
};
