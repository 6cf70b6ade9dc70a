// Index scores. A block holds all heads of a few queries, and streams one split of the keys past them.
//
// Keys are on the MMA's M side and (query, head) on its N side, so the sum over heads is a thread's own but for two
// shuffles, and a thread's weights never change. Two warpgroups ping-pong: one sums while the other multiplies.
#include "addresses.cuh"
#include "copies.cuh"
#include "pipeline_state.cuh"
#include "wgmma.cuh"

constexpr int TILE = 64, STAGES = 8, PANELS = DIM / 64, COLUMNS = QUERIES * HEADS;

struct Scoring {
  TensorMap q, keys;
  const Weight* weights;
  const Position* positions;  // or none
  const Entry* table;
  float* out;
  i64 weight_sequence_stride, weight_query_stride, position_stride, table_stride, first_pos;
  alignas(8) int pages, length, queries, splits;
  alignas(8) float scale;
};
static_assert(sizeof(Scoring) == ceil_div(ARGUMENT_WORDS, 8) * 64);

struct Shared {
  alignas(1024) Element q[PANELS][COLUMNS][64], keys[STAGES][PANELS][TILE][64];
  Barrier q_landed, full[STAGES], empty[STAGES];
  PingPong ping_pong;
  bool is_missing[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// One block's work. Splits take tiles round-robin, so they divide what is visible evenly, wherever it ends.
struct WorkItem {
  int sequence, first_query, queries, split, splits;
  int seen;           // the tokens that the first query sees
  int visible_tiles;  // to the last query
  float* out;

  WorkItem(const Scoring& job) : split(blockIdx.x % job.splits), splits(job.splits) {
    int groups = ceil_div(job.queries, QUERIES), group = blockIdx.x / splits;
    sequence = group / groups;
    first_query = (groups - 1 - group % groups) * QUERIES;  // The last see the most, so they start first.
    queries = min(QUERIES, job.queries - first_query);
    constexpr i64 FAR = 1ll << 40;
    i64 position = job.positions ? max(-FAR, min(FAR, i64(job.positions[sequence * job.position_stride]))) : 0;
    seen = max(i64(-QUERIES), min(position + job.first_pos + first_query + 1, i64(job.length) * POOL));
    visible_tiles = ceil_div(min(max(seen + queries - 1, 0) / POOL, job.length), TILE);
    out = job.out + (i64(sequence) * job.queries + first_query) * job.length;
  }

  int steps() const { return ceil_div(visible_tiles - split, splits); }
  int first_key(int step) const { return (split + step * splits) * TILE; }
};

// One warp's work. Its lanes look up the pages of 32 steps at once.
inline void load(const Scoring& job, const WorkItem& work, Shared& shared) {
  int steps = work.steps(), pages = work.sequence;
  CacheHint hint = job.queries > QUERIES ? EVICT_NORMAL : EVICT_FIRST;
  if (steps > 0 && elect_one()) {
    shared.q_landed.arrive_expecting(sizeof(shared.q));
    for (int panel = 0; panel < PANELS; ++panel) {
      job.q.load(shared.q[panel], shared.q_landed, 64 * panel, work.first_query * HEADS, work.sequence);
    }
  }
  for (int step = 0; step < steps; ++step) {
    if constexpr (PAGED) {
      if (step % 32 == 0 && step + lane() < steps) {
        Entry entry = job.table[work.sequence * job.table_stride + work.first_key(step + lane()) / PAGE];
        pages = entry >= 0 && entry < job.pages ? entry : job.pages;  // Past the last page, TMA reads nothing.
      }
    }
    int stage = step % STAGES, page = from_lane(pages, step % 32), row = work.first_key(step) % PAGE;
    shared.empty[stage].wait(step / STAGES - 1);
    if (!elect_one()) continue;
    shared.is_missing[stage] = page == job.pages;
    shared.full[stage].arrive_expecting(sizeof(shared.keys[0]));
    for (int panel = 0; panel < PANELS; ++panel) {
      job.keys.load(shared.keys[stage][panel], shared.full[stage], 64 * panel, row, page, hint);
    }
  }
  // Only this warp's waits have a time limit, so it stays until the others have done their last.
  for (int step = max(steps - 2, 0); step < steps; ++step) shared.empty[step % STAGES].wait(step / STAGES);
}

// The work of three warps: the tiles that no query of the block sees.
inline void fill_masked(const Scoring& job, const WorkItem& work, int thread) {
  for (int query = 0; query < work.queries; ++query) {
    for (int key = work.visible_tiles * TILE + work.split * 96 + thread; key < job.length; key += work.splits * 96) {
      work.out[i64(query) * job.length + key] = -INFINITE;
    }
  }
}

inline void multiply(float (&acc)[COLUMNS / 2], const Shared& shared, int stage) {
  wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < DIM / 16; ++slice) {
    auto at = [&](const void* panel) { return smem_descriptor(shared_address(panel), 0) + slice % 4 * 32 / 16; };
    wgmma<Element, Element, false, false>(acc, at(shared.keys[stage][slice / 4]), at(shared.q[slice / 4]), slice > 0);
  }
  wgmma_commit();
}

// One warpgroup's work: every other step, from `group` on.
__forceinline__ void sum_heads(const Scoring& job, const WorkItem& work, Shared& shared, int group) {
  float weights[COLUMNS / 4], acc[COLUMNS / 2];
#pragma unroll
  for (int at = 0; at < COLUMNS / 4; ++at) {
    int query = at / (HEADS / 4), head = at % (HEADS / 4) / 2 * 8 + accumulator_column() + at % 2;
    i64 place = work.sequence * job.weight_sequence_stride + (work.first_query + query) * job.weight_query_stride;
    weights[at] = query < work.queries ? job.scale * float(job.weights[place + head]) : 0;
  }
  for (int step = group, steps = work.steps(); step < steps; step += 2) {
    int stage = step % STAGES;
    if (step == group) shared.q_landed.wait<NoTimeout>(0);
    shared.full[stage].wait<NoTimeout>(step / STAGES);
    bool is_missing = shared.is_missing[stage];
    shared.ping_pong.wait(group, step / 2);
    multiply(acc, shared, stage);
    shared.ping_pong.pass(group);
    wgmma_wait();
    fence_accumulator(acc);
    arrive_as_warp(shared.empty[stage]);

    // Each shuffle trades half of the sums, so that a lane is left with one of its two keys, for every other query.
    bool is_lower = lane() % 2, is_odd = lane() / 2 % 2;
    auto trade = [](float first, float second, bool keeps_second, int partner) {
      return (keeps_second ? second : first) + __shfl_xor_sync(ALL_LANES, keeps_second ? first : second, partner);
    };
    auto own_sum = [&](int query, int half) {
      float sum = 0;
#pragma unroll
      for (int head = 0; head < HEADS / 4; ++head) {
        int own = query * HEADS / 4 + head;
        sum = fmaf(relu(acc[own / 2 * 4 + 2 * half + own % 2]), weights[own], sum);
      }
      return sum;
    };
    auto of_query = [&](int query) { return trade(own_sum(query, 0), own_sum(query, 1), is_lower, 1); };
    int key = work.first_key(step) + accumulator_row() + 8 * is_lower;
#pragma unroll
    for (int even = 0; even < QUERIES; even += 2) {
      int query = even + is_odd;
      float sum = trade(of_query(even), even + 1 < QUERIES ? of_query(even + 1) : 0, is_odd, 2);
      bool is_seen = !is_missing && (key + 1) * POOL <= work.seen + query;
      if (query < work.queries && key < job.length) {
        nth(work.out, u32(query) * job.length + key) = is_seen ? sum : -INFINITE;
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) score(const __grid_constant__ Scoring job) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x == 0) {
    shared.q_landed.init(1);
    for (Barrier& barrier : shared.full) barrier.init(1);
    for (Barrier& barrier : shared.empty) barrier.init(4);
    shared.ping_pong.init();
    fence_proxy_async();
  }
  __syncthreads();
  admit_next_kernel();
  wait_for_earlier_kernel();

  WorkItem work(job);
  int warp = from_lane<int>(threadIdx.x / 32, 0);
  if (warp < 4) {
    shrink_registers<40>();
    warp == 0 ? load(job, work, shared) : fill_masked(job, work, threadIdx.x - 32);
  } else {
    grow_registers<232>();
    sum_heads(job, work, shared, warp / 4 - 1);
  }
}
