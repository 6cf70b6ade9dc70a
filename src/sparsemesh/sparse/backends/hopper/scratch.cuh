// What probabilities.cu leaves in global memory for gradients.cu, for a chunk of queries.
#pragma once
#include "lists.cuh"

constexpr int KEYS = 64;

// 64 heads by 64 slots, swizzled already. Those of a tile with no key are neither written nor read.
struct ProbsTile {
  Panel<TILE_HEADS> grad_logits;  // the gradient of q · key
  Panel<TILE_HEADS> probs;
};

// The arguments of both kernels. All but q and the KV cache are contiguous.
struct Backward {
  Lists lists;
  const Element *out, *grad_out;
  const float *lse, *grad_lse;
  Element* grad_q;
  float* grad_kv;
  ProbsTile* scratch;
  alignas(8) u32 page_rows, first_query, chunk_queries;
  alignas(8) float scale;
  alignas(8) float log2_prescale;  // Scratch is scaled up by this power of 2, so `scale` costs float16 no range.

  // The first of HEAD_TILES.
  ProbsTile* probs_of(u32 query, u32 tile) const {
    return scratch + (u64(query - first_query) * ceil_div(lists.k, KEYS) + tile) * HEAD_TILES;
  }
};
static_assert(sizeof(Backward) == 8 * ARGUMENT_WORDS);
