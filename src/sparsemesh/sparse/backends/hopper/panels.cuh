// Matrices in shared memory. They lie in panels of 64 columns, of which one MMA takes a slice of 16.
#pragma once
#include "numbers.cuh"
#include "wgmma.cuh"

constexpr int VALUE_DIM = 512, PANELS = DIM / 64, SLICES = 4;
constexpr int TILE_HEADS = 64, HEAD_TILES = ceil_div(HEADS, TILE_HEADS);

// Swizzled as wgmma reads them: 16-byte vector v of row r is in the place of v ^ r % 8. In shared memory, a panel must
// start at a multiple of 1024 bytes, so panels come first there.
template <int ROWS>
struct Panel {
  uint4 vectors[ROWS][8];

  static u32 place(int row, int number) { return 8 * row + (number ^ row % 8); }  // in vectors
  uint4& vector(int row, int number) { return vectors[row][number ^ row % 8]; }
  u32 at(int row, int number) const { return shared_address(this) + 128 * row + 16 * (number ^ row % 8); }

  // Where this lane points, to move its warp's 16 rows of one slice as four matrices. HERE of the 64 rows are here.
  template <int HERE = ROWS>
  u32 in_slice(int slice) const { return at(threadIdx.x / 32 * 16 % HERE + lane() % 16, lane() / 16) ^ 32 * slice; }

  // The descriptor of a slice whose K runs along the rows. Slices go on into the panels behind this one.
  u32 k_major(int slice) const { return smem_descriptor(shared_address(this), 0) + along(slice); }
  static u32 along(int slices) { return (slices / SLICES * sizeof(Panel) + slices % SLICES * 32) / 16; }

  // That of one whose K runs down 16 rows, of this panel and those behind it.
  u32 mn_major(int slice) const { return smem_descriptor(shared_address(this), sizeof(Panel)) + down(slice); }
  static u32 down(int slices) { return slices * 16 * 128 / 16; }
};

// Rounds one slice of a warp's accumulator, and stores it.
inline void store_slice(u32 place, const float* eight) {
  auto pair = [&](int at) { return Element::pack(eight[2 * at], eight[2 * at + 1]); };
  stmatrix<false>(place, pair(0), pair(1), pair(2), pair(3));
}

// Writes the first `rows` rows of an accumulator. They pass through the warp's own panel, so that stores fill lines.
template <int COUNT>
void write_rows(const float (&acc)[COUNT], Panel<16>& staging, Element* out, int stride, int rows) {
#pragma unroll
  for (int panel = 0; panel < COUNT / 32; ++panel) {
    __syncwarp();
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) store_slice(staging.in_slice(slice), acc + 32 * panel + 8 * slice);
    __syncwarp();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      int row = threadIdx.x / 32 % 4 * 16 + 4 * step + lane() / 8, vector = lane() % 8;
      uint4 values = staging.vector(row % 16, vector);
      if (row < rows) __stcs(reinterpret_cast<uint4*>(out + row * stride + 64 * panel) + vector, values);
    }
  }
}
