// What probabilities.cu leaves in global memory for gradients.cu, for a chunk of queries.
//
// Only a call's first kernel waits for the one before it to end. The others start on each SM as it falls free, and wait
// for one query's scratch at a time. All blocks that they wait for have started by then, so none waits for an SM.
#pragma once
#include "backward.cuh"
#include "counters.cuh"

// Of a query: the blocks of gradients.cu, and the warps of probabilities.cu that write.
constexpr u32 READERS = HEAD_TILES / 2 * (PANELS / BLOCK_PANELS), WRITERS = 8 * HEAD_TILES;

// Those that have done with one place in the scratch, over all chunks so far.
struct Done {
  u32 writers, readers;
};

// 64 heads by 64 slots, swizzled already. Those of a tile with no key are neither written nor read.
struct ProbsTile {
  Panel<TILE_HEADS> grad_logits;  // the gradient of q · key
  Panel<TILE_HEADS> probs;
};

// The arguments of both kernels.
struct Chunk : Backward {
  ProbsTile* scratch;
  float* misses;
  Done* done;  // zeros
  alignas(8) u32 number, first_query, chunk_queries;

  Done& done_with(u32 query) const { return nth(done, query - first_query); }

  // The first of HEAD_TILES.
  ProbsTile* probs_of(u32 query, u32 tile) const {
    return scratch + (u64(query - first_query) * ceil_div(lists.k, KEYS) + tile) * HEAD_TILES;
  }

  float* misses_of(u32 query) const { return misses + (query - first_query) * (HEAD_TILES * TILE_HEADS); }
};
static_assert(sizeof(Chunk) == 8 * ARGUMENT_WORDS);
