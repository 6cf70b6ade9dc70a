// What the roles of gradients.cu share.
#pragma once
#include "pipeline_state.cuh"
#include "scratch.cuh"

constexpr int STAGES = 2, COLUMNS = 64 * OWN_PANELS;

struct Stage {
  Shares shares[OWN_TILES];
  Panel<KEYS> keys[OWN_PANELS];
};

struct Shared {
  Stage stages[STAGES];
  Panel<TILE_HEADS> factors[OWN_TILES][2][OWN_PANELS];  // q and dout
  Panel<16> passages[4];                                // one for each warp that sums
  u32 targets[STAGES][KEYS];                            // rows of dkv
  float misses[OWN_TILES * TILE_HEADS], mean_key[COLUMNS];
  u32 key_count;
  bool is_end[STAGES];
  Barrier filled[STAGES], emptied[STAGES], has_factors;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Ring = PipelineState<STAGES>;

struct Item {
  u32 query, head_tile, first_column;

  Item(const Backward& job) {
    constexpr u32 GROUPS = HEAD_TILES / OWN_TILES;
    query = job.first_query + blockIdx.x / GROUPS % job.chunk_queries;
    head_tile = blockIdx.x % GROUPS * OWN_TILES;
    first_column = blockIdx.x / GROUPS / job.chunk_queries * COLUMNS;
  }
};

// False at the end of the list.
inline bool take(Shared& shared, int stage, int phase) {
  shared.filled[stage].wait<NoTimeout>(phase);
  return !shared.is_end[stage];
}

inline void give_back(Shared& shared, int stage) {
  __syncwarp();
  if (lane() == 0) shared.emptied[stage].arrive();
}

template <int COUNT>
void undo_lift(float (&total)[COUNT], const Backward& job) {
  if (job.lift == 0) return;
  float factor = fast_exp2(-job.lift);
#pragma unroll
  for (float& value : total) value *= factor;
}
