// What probabilities.cu leaves in global memory for gradients.cu, for a chunk of queries.
#pragma once
#include "backward.cuh"

// 64 heads by 64 slots, swizzled already. Those of a tile with no key are neither written nor read.
struct ProbsTile {
  Panel<TILE_HEADS> grad_logits;  // the gradient of q · key
  Panel<TILE_HEADS> probs;
};

// The arguments of both kernels.
struct Chunk : Backward {
  ProbsTile* scratch;
  float* misses;
  alignas(8) u32 first_query, chunk_queries;

  // The first of HEAD_TILES.
  ProbsTile* probs_of(u32 query, u32 tile) const {
    return scratch + (u64(query - first_query) * ceil_div(lists.k, KEYS) + tile) * HEAD_TILES;
  }

  float* misses_of(u32 query) const { return misses + (query - first_query) * (HEAD_TILES * TILE_HEADS); }
};
static_assert(sizeof(Chunk) == 8 * ARGUMENT_WORDS);
