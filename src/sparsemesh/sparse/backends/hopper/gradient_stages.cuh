// What the roles of gradients.cu share.
#pragma once
#include "pipeline_state.cuh"
#include "scratch.cuh"

// The columns' panels must divide evenly, and three are as many as a thread has registers for.
constexpr int BLOCK_TILES = 2, COLUMNS = 64 * BLOCK_PANELS, STAGES = 2;
static_assert(BLOCK_TILES == STAGES && HEAD_TILES % BLOCK_TILES == 0 && PANELS % BLOCK_PANELS == 0);

// After the last tile, stage s gets the s-th tile of heads of `out`, in the place of keys.
struct Stage {
  ProbsTile probs[BLOCK_TILES];
  Panel<KEYS> keys[BLOCK_PANELS];
};

struct Shared {
  Stage stages[STAGES];
  Panel<TILE_HEADS> q_dout[BLOCK_TILES][2][BLOCK_PANELS];
  float* targets[STAGES][KEYS];  // in dkv
  alignas(16) float misses[BLOCK_TILES * TILE_HEADS];
  float2 rope_sums[4][32];
  u32 key_count;
  bool is_end[STAGES];
  Barrier full[STAGES], empty[STAGES], q_dout_full;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using State = PipelineState<STAGES>;

struct WorkItem {
  u32 query, head_tile, first_column;

  WorkItem(const Chunk& job) {
    constexpr u32 GROUPS = HEAD_TILES / BLOCK_TILES;
    query = job.first_query + blockIdx.x / GROUPS % job.chunk_queries;
    head_tile = blockIdx.x % GROUPS * BLOCK_TILES;
    first_column = blockIdx.x / GROUPS / job.chunk_queries * COLUMNS;
  }
};

// False at the end of the list.
inline bool acquire(Shared& shared, int stage, int phase) {
  shared.full[stage].wait<NoTimeout>(phase);
  return !shared.is_end[stage];
}

inline void release(Shared& shared, int stage) { arrive_as_warp(shared.empty[stage]); }
