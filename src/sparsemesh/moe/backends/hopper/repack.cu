// Copies a quantized matrix to what fp8_swapped.cuh reads: codes of 8 bits with K innermost, in whole K tiles, and a
// float32 scale for each 32 x 32 of them. MXFP4's become e5m2. Backward's matrix is M_MAJOR, and is transposed.
//
// Codes, scales and their order are those that fp8_fragments.cuh gives the MMAs, so a copy changes no bit of a result.
#include "addresses.cuh"
#include "as_e5m2.cuh"

// A warp takes so many weights: 32 along M, and one K tile.
constexpr u32 HEIGHT = M_MAJOR ? 128 : 32, WIDTH = M_MAJOR ? 32 : 128;

struct Strided {
  const unsigned char* base;
  u64 expert_stride, row_stride;  // in bytes

  const unsigned char* at(u32 expert, u32 row) const { return base + expert * expert_stride + row * row_stride; }
};

struct Repack {
  Strided codes[2], scales[2];  // The second of a pair goes below the first.
  char* to;
  float* to_scales;
  alignas(8) u32 experts;
  alignas(8) u32 rows_each;  // of a pair
  alignas(8) u32 rows;
  alignas(8) u32 columns;
};
static_assert(sizeof(Repack) == 8 * ARGUMENT_WORDS);

// A lane has 4 x 4 pieces of eight weights. Four lanes cover a row's block of 32.
inline u32 row_of(int major, int minor) {
  return M_MAJOR ? lane() / 4 * 16 + 4 * major + minor : lane() / 4 + 8 * minor;
}
inline u32 block_of(int major) { return M_MAJOR ? 0 : major; }

extern "C" __global__ void __launch_bounds__(128) repack(const __grid_constant__ Repack job) {
  wait_for_earlier_kernel();
  admit_next_kernel();
  u32 warp = blockIdx.x * 4 + threadIdx.x / 32;
  u32 across = ceil_div(job.columns, WIDTH), down = ceil_div(job.rows, HEIGHT);
  u32 left = warp % across * WIDTH, top = warp / across % down * HEIGHT, expert = warp / across / down;
  if (expert >= job.experts) return;
  u32 part = top >= job.rows_each, first = top - part * job.rows_each;
  const Strided &codes = job.codes[part], &scales = job.scales[part];
  auto is_inside = [&](int major, int minor) {
    return top + row_of(major, minor) < job.rows && left + 32 * block_of(major) < job.columns;
  };

  u32 pieces[4][4][2] = {};
#pragma unroll
  for (int at = 0; at < 16; ++at) {
    int major = at / 4, minor = at % 4;
    if (!is_inside(major, minor)) continue;
    const unsigned char* from = codes.at(expert, first + row_of(major, minor));
    from += (left / 8 + 4 * block_of(major) + (lane() & (M_MAJOR ? 3 : 2))) * BITS;
    int2 found = BITS == 4 && M_MAJOR ? int2{*reinterpret_cast<const int*>(from), 0}
                                      : *reinterpret_cast<const int2*>(from);
    // Two lanes share 16 codes by fours in turn, so that their stores fill a sector together.
    pieces[major][minor][0] = M_MAJOR ? found.x : pick_bytes(found.x, found.y, lane() % 2 ? 0x7632 : 0x5410);
    pieces[major][minor][1] = found.y;
  }

  AsE5m2 scaled;
  if constexpr (BITS == 8) {
    const unsigned char* row = scales.at(expert, first / 128);
    scaled.factor = SCALES_E8M0 ? Fp8::from_e8m0(row[left / 128]) : reinterpret_cast<const float*>(row)[left / 128];
  } else {
    u32 own[4] = {}, own_major = lane() % 4;
#pragma unroll
    for (int minor = 0; minor < 4; ++minor) {
      const unsigned char* row = scales.at(expert, first + row_of(own_major, minor));
      if (is_inside(own_major, minor)) own[minor] = row[left / 32 + block_of(own_major)];
    }
    scaled.take_scales(own);
#pragma unroll
    for (int major = 0; major < 4; ++major) {
      u32 depths = __shfl_sync(ALL_LANES, scaled.depths, major, 4);
#pragma unroll
      for (int minor = 0; minor < 4; ++minor) {
        AsE5m2::Table table(depths, minor);
        u32(&piece)[2] = pieces[major][minor];
        piece[1] = table.look_up(piece[0], 1), piece[0] = table.look_up(piece[0], 0);
      }
    }
  }

  u32 k = M_MAJOR ? top : left, size_k = 128 * (M_MAJOR ? down : across);
  u64 m = M_MAJOR ? u64(expert) * job.columns + left : u64(expert) * job.rows + top;
  if (lane() < 4) job.to_scales[(m / 32 * size_k + k) / 32 + lane()] = scaled.factor;
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    // Transposed, a vector has one of the lane's columns. Else it has four of each block, which is the order QUARTERS.
    auto word = [&](int major) {
      const auto& of = pieces[major];
      if (!M_MAJOR) return of[at / 2][at % 2];
      auto two_rows = [&](int minor) {
        return pick_bytes(of[minor][at / 4], of[minor + 1][at / 4], at % 4 < 2 ? 0x5140 : 0x7362);
      };
      return pick_bytes(two_rows(0), two_rows(2), at % 2 ? 0x7632 : 0x5410);
    };
    u32 row = M_MAJOR ? lane() % 4 * 8 + at : row_of(0, at / 2);
    u32 vector = M_MAJOR ? lane() / 4 : (lane() & 2) * 2 + at % 2 * 2 + lane() % 2;
    reinterpret_cast<uint4*>(job.to + (m + row) * size_k + k)[vector] = {word(0), word(1), word(2), word(3)};
  }
}
