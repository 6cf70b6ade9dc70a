// Matrices by row in global memory: gathering tokens from them, and writing finished tiles to them.
#pragma once
#include "pipeline.cuh"

// All of them lie within 64 GiB.
template <class Number>
struct Rows {
  Number* base;
  alignas(8) u32 stride;  // in vectors of 16 bytes

  Number* at(u32 row, u32 column) const { return vectors_after(after(base, column), row * stride); }
  Rows from(u32 row, u32 column) const { return {at(row, column), stride}; }
};

// Tokens, seen in expert order. They are operand B.
struct Gathered {
  Rows<const ElementB> tokens;
  const int* slot_of_row;

  u32 slot(u32 row) const { return nth(slot_of_row, row); }

  // Each of the eight lanes of a row has a slot. This is how many vectors on the token of one's begins.
  u32 offset_from(u32 slot, int source) const {
    return __shfl_sync(ALL_LANES, slot / TOP_K * tokens.stride, source, 8);
  }

  // Pointers to the same column of all their tokens.
  template <int COUNT>
  void locate(const ElementB** sources, u32 slot, int column) const {
#pragma unroll
    for (int at = 0; at < COUNT; ++at) sources[at] = vectors_after(tokens.at(0, column), offset_from(slot, at));
  }
};

// Eight lanes copy one row of a panel, so the two gather warps copy eight rows at once. A thread has every eighth
// row from `row` on, and the same 16-byte `vector` of each. `place` is where the first goes, after the swizzle.
struct GatherLane {
  static constexpr int VALUES = 16 / sizeof(ElementB), EIGHT_ROWS = 8 * SWIZZLE_BYTES;  // of a vector, and in bytes
  int row, vector, place;

  GatherLane(int warp)
      : row(4 * warp + lane() / 8), vector(lane() % 8), place(SWIZZLE_BYTES * row + 16 * (vector ^ row)) {}
};

// The plain epilogue: copies the first rows and columns of the staging tile to `out`, which autocast may make another
// type. A warp starts its bulk copies one by one, so all warps share them, and a narrow tile does without.
template <class Number, int HEIGHT, int WIDTH>
void store_staged(Staging<HEIGHT, WIDTH>& staging, int thread, Rows<Number> out, int rows, int columns) {
  rows = min(rows, HEIGHT), columns = min(columns, WIDTH);
  if constexpr (IS_SAME<Number, ElementD> && PANELS == 2) {
    if (columns <= 0) return;
    fence_proxy_async();  // For the consumers, who have no time for it.
#pragma unroll 1
    for (int row = lane() * EPILOGUE_WARPS + thread / 32; row < rows; row += 32 * EPILOGUE_WARPS) {
      store_bulk(out.at(row, 0), staging.rows[row], columns * sizeof(ElementD));
    }
    wait_for_bulk_reads();
  } else {
    constexpr int LANES = WIDTH / 8;
    int column = thread % LANES * 8;
    if (column >= columns) return;
#pragma unroll 4
    for (int row = thread / LANES; row < rows; row += 32 * EPILOGUE_WARPS / LANES) {
      auto values = Eight<ElementD>::at(&staging.rows[row][column]);
      if constexpr (IS_SAME<Number, ElementD>) {
        values.store_if(out.at(row, column), true);
      } else {
        float wide[8] = {values[0], values[1], values[2], values[3], values[4], values[5], values[6], values[7]};
        store_eight(out.at(row, column), wide);
      }
    }
  }
}
