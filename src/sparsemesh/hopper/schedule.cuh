// Handing out the tiles of a grouped product. Which cluster gets which tile changes from run to run, and no result
// depends on it.
#pragma once
#include "ptx.cuh"

// One block's work.
struct Tile {
  int group;        // -1 once no work is left
  int start, end;   // rows of the group
  int own, common;  // where the tile begins along the block's own side, and along the one that its cluster shares
};

struct Groups {
  const int* offsets;  // [count + 1]: group g has the rows from offsets[g] up to offsets[g + 1]
  int* claimed;        // [2], zero at the launch: the tiles taken from each queue
  const char* sides;   // for each multiprocessor, the half of L2 that it is wired to
  alignas(8) int count, queues;
};

// Numbers the cells of a grid so that those in work at one time share operands: down a band of rows, then along it.
inline int2 place_in_bands(int number, int rows, int columns) {
  constexpr int BAND = X_BAND;
  int top = number / (BAND * columns) * BAND, height = min(rows - top, BAND), within = number - top * columns;
  return {top + within % height, within / height};
}

// The tiles wait in two queues, one for the even groups and one for the odd. A cluster takes from the queue of its half
// of L2 until that is empty, and then from the other. An operand that both halves read must always cross the link
// between them, and one that only one reads does so half the time: with small groups, that link is the limit.
//
// A whole warp runs this. It reads 32 groups at a time, and never has to turn back within a queue.
template <class Product>
struct Scheduler {
  const Product& product;
  int queue, queues_left, groups_before = 0, tiles_before = 0;

  Scheduler(const Product& product) : product(product), queues_left(product.groups.queues) {
    queue = queues_left == 1 ? 0 : from_lane(product.groups.sides[multiprocessor()], 0);
  }

  // Claims a tile for the cluster, and gives each lane the share of the block with this `rank`.
  Tile next(int rank) {
    for (; queues_left > 0; --queues_left, queue ^= 1, groups_before = tiles_before = 0) {
      int number = from_lane(lane() == 0 ? atomicAdd(product.groups.claimed + queue, 1) : 0, 0);
      if (Tile tile = find(number, rank); tile.group >= 0) return tile;
    }
    return {-1};
  }

  Tile find(int number, int rank) {
    const Groups& groups = product.groups;
    for (; groups_before * groups.queues < groups.count; groups_before += 32) {
      int group = (groups_before + lane()) * groups.queues + queue;
      int start = groups.offsets[min(group, groups.count)], end = groups.offsets[min(group + 1, groups.count)];
      int tiles = group < groups.count ? product.count_tiles(end - start) : 0, through = tiles;
      for (int distance = 1; distance < 32; distance *= 2) {
        int below = __shfl_up_sync(ALL_LANES, through, distance);
        if (lane() >= distance) through += below;
      }
      through += tiles_before;
      if (u32 beyond = __ballot_sync(ALL_LANES, number < through)) {
        auto found = [&](int value) { return from_lane(value, __ffs(beyond) - 1); };
        return product.place(found(group), found(start), found(end), number - found(through - tiles), rank);
      }
      tiles_before = from_lane(through, 31);
    }
    return {-1};
  }
};
