// The tile scheduler of a grouped GEMM. Which cluster gets which tile varies between runs, and changes no result.
#pragma once
#include "addresses.cuh"

// One block's work.
struct Tile {
  int group;       // -1 once no work is left
  int start, end;  // rows of the group
  int n, m;        // where the tile begins
};

struct Groups {
  const int* offsets;  // Group g has the rows from offsets[g * CHUNKS] up to the next entry.
  int* claimed;        // zero at the launch, and then the tiles taken. If null, tiles are assigned round-robin.
  alignas(8) int count;
};

// Orders a grid of tiles so that those in flight share operands in L2: down a band of up to `tallest` rows, then along.
inline int2 rasterize(int number, int rows, int columns, int tallest = BAND) {
  int band = ceil_div(rows, ceil_div(rows, tallest));  // Of equal height, since each reads all the columns' operands.
  int top = number / (band * columns) * band, height = min(rows - top, band), within = number - top * columns;
  return {top + within % height, within / height};
}

// A whole warp runs this. It looks at 32 groups at a time, and never has to turn back, since tile numbers only grow.
template <class Gemm>
struct TileScheduler {
  const Gemm& gemm;
  int groups_before = 0, tiles_before = 0;

  // The number of the cluster's tile in this iteration. The first needs no claim.
  int claim(u32 iteration) const {
    int cluster = blockIdx.x / CLUSTER, clusters = gridDim.x / CLUSTER;
    if (iteration == 0 || !gemm.groups.claimed) return cluster + iteration * clusters;
    return clusters + from_lane(lane() == 0 ? atomicAdd(gemm.groups.claimed, 1) : 0, 0);
  }

  // Gives each lane the part of that tile for the block with its `rank`.
  Tile find(int number, int rank) {
    const Groups& groups = gemm.groups;
    for (; groups_before < groups.count; groups_before += 32) {
      int group = groups_before + lane(), last = (groups.count - 1) * CHUNKS + 1;
      auto offset = [&](int at) { return nth(groups.offsets, min(group * CHUNKS + at, last)); };
      int start = offset(0), end = offset(1);
      int tiles = group < groups.count ? gemm.count_tiles(end - start) : 0, through = tiles;
      for (int distance = 1; distance < 32; distance *= 2) {
        int below = __shfl_up_sync(ALL_LANES, through, distance);
        if (lane() >= distance) through += below;
      }
      through += tiles_before;
      if (u32 beyond = __ballot_sync(ALL_LANES, number < through)) {
        auto found = [&](int value) { return from_lane(value, __ffs(beyond) - 1); };
        return gemm.place(found(group), found(start), found(end), number - found(through - tiles), rank);
      }
      tiles_before = from_lane(through, 31);
    }
    return {-1};
  }
};
