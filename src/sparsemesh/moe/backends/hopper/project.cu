// Sorted rows times their expert's weights, and nothing more: `down` in forward, and `gate_up` on the way back to x.
#include "row_gemm.cuh"

struct StoreEpilogue {
  static constexpr bool REGISTER_HEAVY = false;

  Rows<ElementD> out;

  template <class Staged, class Wait>
  void finish(Tile tile, Staged& staging, int width, int thread, Wait wait) const {
    wait();
    store_staged(staging, thread, out.from(tile.start, tile.m), tile.end - tile.start, width - tile.m);
  }
};

KERNEL(project, RowGemm<StoreEpilogue>)
