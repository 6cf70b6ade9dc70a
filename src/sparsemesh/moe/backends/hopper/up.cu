// The first GEMM: tokens times `gate_up`, then the activation.
#include "activation.cuh"
#include "row_gemm.cuh"

struct ActivationEpilogue {
  static constexpr bool REGISTER_HEAVY = false;

  Rows<ElementD> pre, hidden;  // `pre` is null if backward will not need it.

  // A thread takes the same eight units of several rows.
  template <class Staged, class Wait>
  void finish(Tile tile, Staged& staging, int width, int thread, Wait wait) const {
    constexpr int UNITS = GATED ? BLOCK_M / 2 : BLOCK_M, LANES = UNITS / 8, COLUMNS_EACH = INTERLEAVED ? 2 : 1;
    int inside = thread % LANES * 8, unit = tile.m / COLUMNS_EACH + inside, units = width / COLUMNS_EACH;
    wait();
    if (unit >= units) return;
#pragma unroll 2
    for (int row = thread / LANES; row < tile.end - tile.start; row += 32 * EPILOGUE_WARPS / LANES) {
      Pre values = Pre::staged(staging.rows[row], inside, UNITS);
      values.store_if(pre.at(tile.start + row, 0), unit, units, pre.base);
      float results[8];
#pragma unroll
      for (int at = 0; at < 8; ++at) results[at] = values.activated(at).value;
      if constexpr (PERMUTES_FOR == 4) {  // as permute.cu would for those BITS
        ElementD* first = hidden.at(tile.start + row, unit / 32 * 32 + unit % 32 / 4);
#pragma unroll
        for (int at = 0; at < 4; ++at) store_two(first + 8 * at, results[at], results[at + 4]);
      } else if constexpr (PERMUTES_FOR == 8) {
        ElementD* first = hidden.at(tile.start + row, unit / 16 * 16 + unit % 16 / 2);
#pragma unroll
        for (int at = 0; at < 4; ++at) store_two(first + at % 2 * 8 + at / 2 * 2, results[2 * at], results[2 * at + 1]);
      } else {
        Eight<ElementD>::rounded(results).store_if(hidden.at(tile.start + row, unit), true);
      }
    }
  }
};

KERNEL(up, RowGemm<ActivationEpilogue>)
