// What the roles of fused_gradients.cu share. A block has 64 heads of one query.
#pragma once
#include "backward.cuh"
#include "pipeline_state.cuh"

constexpr int GROUP_HEADS = TILE_HEADS / 2, QUERY_THREADS = 256;

// The lists of a last wave that would leave most SMs idle are split, each over 2^log2_splits blocks.
struct Fused : Backward {
  int *progress, *arrivals;  // zeros: one, and one for each list that is split
  float4* partials;          // of dq, from each of their blocks
  alignas(8) u32 whole_lists, log2_splits;
  alignas(8) u32 lead;  // the tiles that a block may be ahead of its wave's mean
};
static_assert(sizeof(Fused) == 8 * ARGUMENT_WORDS);

struct WorkItem {
  const Fused& job;

  u32 log2_splits() const { return blockIdx.x < job.whole_lists ? 0 : job.log2_splits; }
  u32 splits() const { return 1 << log2_splits(); }
  u32 split() const { return (blockIdx.x - job.whole_lists) & (splits() - 1); }
  u32 number() const { return job.whole_lists + ((blockIdx.x - job.whole_lists) >> log2_splits()); }
  u32 query() const { return number() / HEAD_TILES; }
  u32 first_head() const { return number() % HEAD_TILES * TILE_HEADS; }
  u32 heads() const { return min(HEADS - first_head(), u32(TILE_HEADS)); }
  u64 first_row() const { return u64(query()) * HEADS + first_head(); }  // among the heads of all queries
};

// A probability is exp2((logit - top) * scale * log2(e) - shift).
struct alignas(16) Softmax {
  float top, shift;
  float mean;  // of the probabilities' gradients
  float grad_lse;
};

// Added to a descriptor, HALF_PANEL leads 32 columns on, and WHOLE_PANEL to the next panel.
using Square = Panel<64>;
constexpr u32 HALF_PANEL = 32 * sizeof(Element) / 16, WHOLE_PANEL = sizeof(Square) / 16;

struct Shared {
  Square keys[PANELS];
  Square q_dout[2][VALUE_PANELS];  // for each query warpgroup: its heads of q, and under them those of dout
  Square q_rope;
  Square grad_logits, probs;  // keys by heads
  union {
    Panel<8> ones;
    float sums[2][64];  // at the end, over the keys: of each head's grad_logits, and of each column of RoPE
  };
  Softmax softmax[TILE_HEADS];
  float* targets[KEYS];
  bool is_end, is_last_split;
  Barrier q_dout_full, sent;
  Barrier ready;  // The KV role is ready once it has filled `softmax`, and again once it has taken each tile.
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// How the query's warpgroups hand a tile's probabilities to the KV role. They call these together.
struct Outbox {
  Shared& shared;
  int count = 0;

  void wait_until_ready() { shared.ready.wait<NoTimeout>(count); }

  // Comes after `wait_until_ready`. From here on, each of the two also sees what the other has written.
  void send() {
    fence_proxy_async();
    sync_two_warpgroups();
    arrive_as_warp(shared.sent);
    ++count;
  }

  void close() {
    wait_until_ready();
    if (threadIdx.x == 0) shared.is_end = true;
    send();
  }
};

// Returns once the copies of both query warpgroups can be multiplied.
inline void finish_copies() {
  commit_copies();
  wait_for_copies<0>();
  fence_proxy_async();
  sync_two_warpgroups();
}
