// The gradient of a matrix: for each expert, a product summed over its own rows. A block's own side is columns of the
// tokens (x, or the output's gradient), and the common side is units. The result is [own, common], or TRANSPOSED.
#include "rows.cuh"

struct MatrixGradient {
  static constexpr int OWN = 128, PART = (TRANSPOSED ? COMMON : OWN) / 2;
  static constexpr bool OWN_ACROSS = true, COMMON_ACROSS = true, OWN_ON_ROWS = !TRANSPOSED, RAGGED_SUM = true;

  // Sliding windows: (x, y, z) is column x of row z + y. A box from a negative y on begins with rows of zeros.
  TensorMap units;
  Groups groups;
  alignas(8) int independent, own_width, common_width;
  Gathered gathered;
  Rows<Out> out;
  alignas(8) u32 expert_stride;  // in chunks

  int count_tiles(int) const { return ceil_div(own_width, CLUSTER * OWN) * ceil_div(common_width, COMMON); }

  Tile place(int expert, int start, int end, int number, int rank) const {
    auto [row, column] = place_in_bands(number, ceil_div(own_width, CLUSTER * OWN), ceil_div(common_width, COMMON));
    return {expert, start, end, (row * CLUSTER + rank) * OWN, column * COMMON};
  }

  // An empty expert takes one slice of no rows, and so gets zeros.
  int count_slices(Tile tile) const { return max(ceil_div(tile.end - tile.start, SLICE), 1); }

  int count_bytes(Tile) const { return COMMON * DEPTH * sizeof(Element); }

  // The last step ends with the expert's last row, so the first may begin before the expert does. Both operands get
  // zeros there: zero times another expert's NaN would be NaN.
  int first_row(Tile tile, int step) const { return tile.end - (count_steps(*this, tile) - step) * DEPTH; }

  template <class Stage>
  void load(Tile tile, int step, Stage& stage, Barrier& full) const {
    constexpr int SHARE = COMMON / CLUSTER;
    int row = first_row(tile, step), y = min(row - tile.start, 0), z = max(row, tile.start);
#pragma unroll
    for (int at = 0; at < SHARE; at += PANEL) {
      int column = block_rank() * SHARE + at;
      units.load<CLUSTER>(stage.common + column * DEPTH, full, tile.common + column, y, z);
    }
  }

  // Each lane looks up one row of each step, a round ahead. A thread's rows before `padding` come before the expert's.
  struct Gatherer : GatherShare {
    static constexpr int COUNT = DEPTH / 8;
    const Gathered& gathered;
    const Element* sources[COUNT];
    int slots[ROUND], ahead[ROUND], looked_up, start, end, padding, column, columns_left;

    Gatherer(const MatrixGradient& product, Tile tile, int warp) : GatherShare(warp), gathered(product.gathered) {
      start = tile.start, end = tile.end, column = tile.own + 8 * chunk, columns_left = product.own_width - column;
      looked_up = product.first_row(tile, 0) + row + 8 * chunk;
      look_up();
      next_round();
      padding = start - product.first_row(tile, 0) - row;
    }

    void look_up() {
#pragma unroll
      for (int step = 0; step < ROUND; ++step, looked_up += DEPTH) {
        ahead[step] = start <= looked_up && looked_up < end ? gathered.slot(looked_up) : 0;
      }
    }

    void next_round() {
#pragma unroll
      for (int step = 0; step < ROUND; ++step) slots[step] = ahead[step];
      padding = 0;
    }

    void prepare(int step) { gathered.locate<COUNT>(sources, slots[step], column); }

    void copy(int step, u32 own) {
#pragma unroll
      for (int at = 0; at < COUNT; ++at) {
        bool exists = step > 0 || 8 * at >= padding;
        copy_16(own + place + 1024 * at, sources[at], exists && columns_left > 0);
        copy_16(own + place + 1024 * at + PANEL_BYTES, sources[at] + PANEL, exists && columns_left > PANEL);
      }
      if (step == 0) look_up();
    }
  };

  template <class Staged, class Wait>
  void finish(Tile tile, int first, Staged& staging, int thread, Wait wait) const {
    int2 corner{tile.own, tile.common}, left{own_width - tile.own, common_width - tile.common};
    if (TRANSPOSED) corner = {corner.y, corner.x}, left = {left.y, left.x};
    Rows<Out> matrix{chunks_after(out.base, tile.group * expert_stride), out.stride};
    wait();
    store_staged(staging, thread, matrix.from(corner.x + first, corner.y), left.x - first, left.y);
  }
};

KERNEL(matrix_gradient, MatrixGradient)
