// What the roles of gradients.cu share. A block has 64 heads of one query.
#pragma once
#include "lists.cuh"
#include "pipeline_state.cuh"

constexpr int KEYS = 64, VALUE_PANELS = VALUE_DIM / 64, GROUP_HEADS = TILE_HEADS / 2;
constexpr bool HAS_ROPE = DIM > VALUE_DIM;  // the columns of a key that are no part of its value
constexpr int QUERY_THREADS = 256;
constexpr float LOG2_E = 1.442695041f;

// All but q and the KV cache are contiguous.
struct Backward {
  Lists lists;
  const Element *out, *grad_out;
  const float *lse, *grad_lse;
  Element* grad_q;
  float* spare_rows;  // one for each SM, to which slots without a key add
  int* progress;
  float* grad_kv;
  alignas(8) u32 page_rows, sms;
  alignas(8) float scale;
  alignas(8) float log2_prescale;  // Probabilities are scaled up by this power of 2, so `scale` costs float16 no range.
};
static_assert(sizeof(Backward) == 8 * ARGUMENT_WORDS);

struct WorkItem {
  u32 query() const { return blockIdx.x / HEAD_TILES; }
  u32 first_head() const { return blockIdx.x % HEAD_TILES * TILE_HEADS; }
  u32 heads() const { return min(HEADS - first_head(), u32(TILE_HEADS)); }
  u64 first_row() const { return u64(query()) * HEADS + first_head(); }  // among the heads of all queries
};

// A probability is exp2((logit - top) * scale * log2(e) - shift).
struct alignas(16) Softmax {
  float top, shift;
  float mean;  // of the probabilities' gradients
  float grad_lse;
};

struct Shared {
  Panel<KEYS> keys[PANELS];
  Panel<2 * GROUP_HEADS> q_dout[2][VALUE_PANELS];  // for each warpgroup: its heads of q, and under them those of dout
  Panel<TILE_HEADS> q_rope;
  Panel<KEYS> grad_logits, probs;  // keys by heads
  Panel<8> ones;
  Softmax softmax[TILE_HEADS];
  u32 targets[KEYS];  // rows of dkv
  float sums[2][64];  // over the keys: of each head's grad_logits, and of each column of RoPE
  bool is_end;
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

template <int COUNT>
void undo_prescale(float (&acc)[COUNT], const Backward& job) {
  if constexpr (IS_SAME<Element, Float16>) {
    float factor = fast_exp2(-job.log2_prescale);
#pragma unroll
    for (float& value : acc) value *= factor;
  }
}

// All of this kernel's operands lie in such panels. Added to a descriptor, HALF_PANEL leads 32 columns on.
using Square = Panel<64>;
constexpr u32 HALF_PANEL = 32 * sizeof(Element) / 16, WHOLE_PANEL = sizeof(Square) / 16;

inline void finish_copies() {
  commit_copies();
  wait_for_copies<0>();
  fence_proxy_async();
  sync_two_warpgroups();
}
