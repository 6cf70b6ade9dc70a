// Sorted rows times their expert's matrix, and nothing more: `down` in forward, and `gate_up` on the way back to x.
#include "row_product.cuh"

struct Store {
  static constexpr bool CROWDED = false;

  Rows<Element> out;

  template <class Staged, class Wait>
  void finish(Tile tile, Staged& staging, int width, int thread, Wait wait) const {
    wait();
    store_staged(staging, thread, out.from(tile.start, tile.common), tile.end - tile.start, width - tile.common);
  }
};

KERNEL(project, RowProduct<Store>)
