// The first role: one warpgroup copies each item's query, and then its keys, into the stages.
#pragma once
#include "producer.cuh"
#include "stages.cuh"

struct Gatherer : Producer<Shared, StageInfo, STAGES> {
  // An item is 64 heads of one query, and one split of its list: splits take tiles round-robin. Neighbouring blocks
  // get the same keys at once.
  __forceinline__ void run(const Attention& job) {
    const Lists& lists = job.lists;
    StageInfo ended = {};
    for (u32 item = blockIdx.x; item < job.items; item += gridDim.x) {
      u32 first_head = item % HEAD_TILES * TILE_HEADS;
      u32 query = item / HEAD_TILES % job.all_queries, split = item / HEAD_TILES / job.all_queries;
      const Element* q = lists.heads_of(query);
#pragma unroll 1
      for (u32 half = 0; half < 2; ++half) {
        u32 head = first_head + 32 * half + lane();
        u32 offset = head < HEADS ? head * lists.head_vectors : NO_ROW;
        fill(ended, [&](Stage& to) { copy_rows(to.keys, q, offset, NO_ROW, 32); });
      }
      for_each_tile<KEYS>(lists, query, split, job.splits, lane(), [&](const Tile& tile) {
        fill({.found = tile.found}, [&](Stage& to) { copy_keys(to.keys, lists, tile); });
      });
      ended.first_head = item / HEAD_TILES * HEADS + first_head, ended.heads = min(HEADS - first_head, u32(TILE_HEADS));
    }
    ended.is_last = true;
    finish(ended);
  }
};
