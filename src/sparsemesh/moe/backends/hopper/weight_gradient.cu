// The weight gradient: for each expert, a GEMM whose K is its rows. A is hidden units, and B the gathered tokens (x, or
// the output's gradient). The result is [N, M], or TRANSPOSED. It is rounded to ElementD, and then stored as Out.
#include "rows.cuh"

struct WeightGradient {
  static constexpr int BLOCK_N = 128, SUBTILE_ROWS = (TRANSPOSED ? BLOCK_M : BLOCK_N) / 2, TAIL_K_STEPS = 0;
  static constexpr bool B_MN_MAJOR = true, A_MN_MAJOR = true, N_ON_ROWS = !TRANSPOSED, K_GROUPED = true;

  // Sliding windows: (x, y, z) is column x of row z + y. A box from a negative y on begins with rows of zeros.
  TensorMap units;
  Groups groups;
  alignas(8) int order, size_n, size_m;
  Gathered gathered;
  Rows<Out> out;
  alignas(8) u32 expert_stride;  // in vectors

  int count_tiles(int) const { return ceil_div(size_n, CLUSTER * BLOCK_N) * ceil_div(size_m, BLOCK_M); }

  Tile place(int expert, int start, int end, int number, int rank) const {
    auto [row, column] = rasterize(number, ceil_div(size_n, CLUSTER * BLOCK_N), ceil_div(size_m, BLOCK_M));
    return {expert, start, end, (row * CLUSTER + rank) * BLOCK_N, column * BLOCK_M};
  }

  // An empty expert takes one K step of no rows, and so gets zeros.
  int count_k_steps(Tile tile) const { return max(ceil_div(tile.end - tile.start, MMA_K), 1); }

  int count_bytes(Tile) const { return BLOCK_M * BLOCK_K * sizeof(ElementA); }

  // The last K tile ends with the expert's last row, so the first may begin before the expert does. Both operands get
  // zeros there: zero times another expert's NaN would be NaN.
  int first_row(Tile tile, int k_tile) const { return tile.end - (count_k_tiles(*this, tile) - k_tile) * BLOCK_K; }

  template <class Stage>
  void load(Tile tile, int k_tile, Stage& stage, Barrier& full) const {
    constexpr int PER_BLOCK = BLOCK_M / CLUSTER;
    int row = first_row(tile, k_tile), y = min(row - tile.start, 0), z = max(row, tile.start);
#pragma unroll
    for (int at = 0; at < PER_BLOCK; at += MMA_M) {
      int column = block_rank() * PER_BLOCK + at;
      units.load<CLUSTER>(stage.a + column * BLOCK_K, full, tile.m + column, y, z);
    }
  }

  // Each lane looks up one row of each K tile, a round ahead. A thread's rows up to `padding` precede the expert's.
  struct Gatherer : GatherLane {
    static constexpr int COUNT = BLOCK_K / 8;
    const Gathered& gathered;
    const ElementB* sources[COUNT];
    int slots[ROUND], ahead[ROUND], looked_up, start, end, padding, column, columns_left;

    Gatherer(const WeightGradient& gemm, Tile tile, int warp) : GatherLane(warp), gathered(gemm.gathered) {
      start = tile.start, end = tile.end, column = tile.n + VALUES * vector, columns_left = gemm.size_n - column;
      looked_up = gemm.first_row(tile, 0) + row + 8 * vector;
      look_up();
      next_round();
      padding = start - gemm.first_row(tile, 0) - row;
    }

    void look_up() {
#pragma unroll
      for (int k_tile = 0; k_tile < ROUND; ++k_tile, looked_up += BLOCK_K) {
        ahead[k_tile] = start <= looked_up && looked_up < end ? gathered.slot(looked_up) : 0;
      }
    }

    void next_round() {
#pragma unroll
      for (int k_tile = 0; k_tile < ROUND; ++k_tile) slots[k_tile] = ahead[k_tile];
      padding = 0;
    }

    void prepare(int k_tile) { gathered.locate<COUNT>(sources, slots[k_tile], column); }

    void copy(int k_tile, u32 b) {
#pragma unroll
      for (int at = 0; at < COUNT; ++at) {
        bool exists = k_tile > 0 || 8 * at >= padding;
        u32 to = b + place + EIGHT_ROWS * at;
        cp_async_16(to, sources[at], exists && columns_left > 0);
        cp_async_16(to + PANEL_BYTES<ElementB>, sources[at] + MMA_M, exists && columns_left > MMA_M);
      }
      if (k_tile == 0) look_up();
    }
  };

  template <class Staged, class Wait>
  void finish(Tile tile, int first, Staged& staging, int thread, Wait wait) const {
    int2 corner{tile.n, tile.m}, left{size_n - tile.n, size_m - tile.m};
    if (TRANSPOSED) corner = {corner.y, corner.x}, left = {left.y, left.x};
    Rows<Out> matrix{vectors_after(out.base, tile.group * expert_stride), out.stride};
    wait();
    store_staged(staging, thread, matrix.from(corner.x + first, corner.y), left.x - first, left.y);
  }
};

KERNEL(weight_gradient, WeightGradient)
