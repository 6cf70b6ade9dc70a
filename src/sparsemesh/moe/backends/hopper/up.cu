// The first GEMM: tokens times `gate_up`, then the activation.
#include "activation.cuh"
#include "column_order.cuh"
#include "row_gemm.cuh"

struct ActivationEpilogue {
  static constexpr bool REGISTER_HEAVY = false;

  Rows<ElementD> pre;  // null if backward will not need it
  Rows<ElementB> hidden;

  // A thread takes the same eight units of several rows.
  template <class Staged, class Wait>
  void finish(Tile tile, Staged& staging, int width, int thread, Wait wait) const {
    constexpr int UNITS = GATED ? BLOCK_M / 2 : BLOCK_M, LANES = UNITS / 8, COLUMNS_EACH = INTERLEAVED ? 2 : 1;
    int inside = thread % LANES * 8, unit = tile.m / COLUMNS_EACH + inside, units = width / COLUMNS_EACH;
    wait();
    // Packing needs whole warps.
    if (!FP8 && unit >= units) return;
    int rows = tile.end - tile.start, end = FP8 ? ceil_div(rows, 32 / LANES) * (32 / LANES) : rows;
#pragma unroll 2
    for (int row = thread / LANES; row < end; row += 32 * EPILOGUE_WARPS / LANES) {
      bool live = !FP8 || (row < rows && unit < units);
      Pre values = Pre::staged(staging.rows[row], inside, UNITS);
      values.store_if(pre.at(tile.start + row, 0), unit, units, live && pre.base);
      float results[8];
#pragma unroll
      for (int at = 0; at < 8; ++at) results[at] = values.activated(at).value;
      if constexpr (HIDDEN_ORDER == AS_GIVEN || FP8) {
        auto eight = Eight<ElementD>::rounded(results);
        store_input<1, ElementD, HIDDEN_ORDER>({eight}, hidden.at(tile.start + row, 0), unit, units, live);
      } else {  // as permute.cu would
        constexpr int EACH = HIDDEN_ORDER == TWO_PAIRS ? 2 : 4;
        int first = unit / (8 * EACH) * (8 * EACH) + unit % (8 * EACH) / EACH;
        u32* places = reinterpret_cast<u32*>(hidden.at(tile.start + row, first));
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          int low = HIDDEN_ORDER == SPLIT_PAIRS ? j : 2 * j, high = low + (HIDDEN_ORDER == SPLIT_PAIRS ? 4 : 1);
          places[j % EACH * 4 + j / EACH] = ElementD::pack(results[low], results[high]);
        }
      }
    }
  }
};

KERNEL(up, RowGemm<ActivationEpilogue>)
