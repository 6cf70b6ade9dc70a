// What the three roles of attend.cu share: a pipeline of stages, each of which passes through all three in turn.
#pragma once
#include "lists.cuh"
#include "pipeline_state.cuh"

// A tile is 64 heads by KEYS keys.
constexpr int KEYS = 48, STAGES = 3;
constexpr int HELD_PANELS = 6;  // of the query, in registers

// A stage holds keys, or half the heads of a query. The first half also ends the item before.
struct StageInfo {
  u64 found;       // a bit for each row that holds a key
  u32 first_head;  // of the item that ends, among the rows of the output
  unsigned short heads, is_last;
};

struct Stage {
  Panel<KEYS> keys[PANELS];
  Panel<TILE_HEADS> probs;
};

struct Shared {
  Stage stages[STAGES];
  Panel<TILE_HEADS> query[PANELS - HELD_PANELS];
  Panel<16> staging[8];                // one for each output warp
  float rescales[STAGES][TILE_HEADS];  // for each head's accumulator so far
  StageInfo infos[STAGES];
  Barrier full[STAGES], probs_ready[STAGES], empty[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using State = PipelineState<STAGES>;

struct Attention {
  Lists lists;
  Result* out;
  float* lse;
  alignas(8) u32 all_queries, splits, items;
  alignas(8) float scale;  // times log2(e)
};
static_assert(sizeof(Attention) == 8 * ARGUMENT_WORDS);
