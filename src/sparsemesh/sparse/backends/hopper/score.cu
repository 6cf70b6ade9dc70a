// Index scores. A block holds all heads of a few queries, and streams one split of the keys past them.
//
// Keys are on the MMA's M side and (query, head) on its N side. Every 8 columns hold a few heads of each query, and a
// thread has the same two of each 8. So its weights never change, and from four queries on the sum over heads is all
// its own. Two warpgroups ping-pong: one sums while the other multiplies.
//
// In FP8, a head's scale joins its weight, and a key's multiplies the sum. The MMAs take half as long there, and no
// longer hide the other warpgroup's sums. So wide ones come in two parts, and the sums start after the first.
#include "addresses.cuh"
#include "copies.cuh"
#include "pipeline_state.cuh"
#include "wgmma.cuh"

constexpr bool SCALED = IS_SAME<Element, E4m3>;
constexpr int TILE = 64, STAGES = 8, COLUMNS = QUERIES * HEADS;
constexpr int PANEL = SWIZZLE_BYTES / sizeof(Element), PANELS = ceil_div(DIM, PANEL);
constexpr int RUN = 8 / QUERIES;  // the heads of one query in 8 columns
constexpr int OWN_QUERIES = RUN == 1 ? 2 : 1;
constexpr int PARTS = SCALED && COLUMNS > 192 && COLUMNS % 16 == 0 ? 2 : 1, PART = COLUMNS / PARTS;
static_assert(RUN * QUERIES == 8);

struct Scoring {
  TensorMap q, keys;
  const Weight* weights;
  const Position* positions;  // or none
  const Entry* table;
  const float *q_scales, *key_scales;
  float* out;
  i64 q_scale_strides[3];
  i64 weight_sequence_stride, weight_query_stride, position_stride, table_stride, first_pos;
  alignas(8) u32 scale_page_stride, scale_row_stride;
  alignas(8) int pages, length, queries, splits;
  alignas(8) float scale;

  // A key that is not there gets another's.
  const float* scale_of(int page, int key) const {
    u32 row = PAGED ? u32(key) % PAGE : min(key, length - 1);
    return after(key_scales, (PAGED ? min(page, pages - 1) : page) * scale_page_stride + row * scale_row_stride);
  }
};
static_assert(sizeof(Scoring) == ceil_div(ARGUMENT_WORDS, 8) * 64);

struct Shared {
  alignas(1024) Element q[PANELS][COLUMNS][PANEL], keys[STAGES][PANELS][TILE][PANEL];
  Barrier q_landed, full[STAGES], empty[STAGES];
  PingPong ping_pong;
  int pages[STAGES];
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
    visible_tiles = ceil_div(visible_keys(job, queries - 1), TILE);
    out = job.out + (i64(sequence) * job.queries + first_query) * job.length;
  }

  u32 steps() const { return ceil_div(visible_tiles - split, splits); }
  u32 first_key(u32 step) const { return (split + step * splits) * TILE; }
  int visible_keys(const Scoring& job, int query) const { return min(max(seen + query, 0) / POOL, job.length); }
};

// One thread's work. Past a sequence's last query come the next one's, whose scores nobody stores.
inline void load_queries(const Scoring& job, const WorkItem& work, Shared& shared) {
  int first = work.sequence * job.queries + work.first_query;
  shared.q_landed.arrive_expecting(sizeof(shared.q));
  for (int panel = 0; panel < PANELS; ++panel) {
    for (int head = 0; head < HEADS; head += RUN) {
      job.q.load(shared.q[panel][head * QUERIES], shared.q_landed, PANEL * panel, head, first);
    }
  }
}

// One warp's work. Its lanes look up the pages of 32 steps at once, and bring those keys' scales into L2.
inline void load_keys(const Scoring& job, const WorkItem& work, Shared& shared) {
  int steps = work.steps(), pages = work.sequence;
  CacheHint hint = job.queries > QUERIES ? EVICT_NORMAL : EVICT_FIRST;
  for (u32 step = 0; step < steps; ++step) {
    if ((PAGED || SCALED) && step % 32 == 0 && step + lane() < steps) {
      u32 first = work.first_key(step + lane());
      if constexpr (PAGED) {
        Entry entry = job.table[work.sequence * job.table_stride + first / PAGE];
        pages = entry >= 0 && entry < job.pages ? entry : job.pages;  // Past the last page, TMA reads nothing.
      }
      if constexpr (SCALED) {
        for (int key = 0; key <= TILE; key += TILE / 2) prefetch_line(job.scale_of(pages, first + min(key, TILE - 1)));
      }
    }
    int stage = step % STAGES, page = from_lane(pages, step % 32), row = work.first_key(step) % PAGE;
    shared.empty[stage].wait(step / STAGES - 1);
    if (!elect_one()) continue;
    if constexpr (PAGED) shared.pages[stage] = page;
    shared.full[stage].arrive_expecting(sizeof(shared.keys[0]));
    for (int panel = 0; panel < PANELS; ++panel) {
      job.keys.load(shared.keys[stage][panel], shared.full[stage], PANEL * panel, row, page, hint);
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

inline void multiply(float (&acc)[PARTS][PART / 2], const Shared& shared, u32 stage) {
  constexpr int SLICES = DIM * sizeof(Element) / MMA_K_BYTES, IN_PANEL = SWIZZLE_BYTES / MMA_K_BYTES;
  u32 q = smem_descriptor(shared_address(shared.q), 0);
  u32 keys = smem_descriptor(shared_address(shared.keys), 0) + stage * (sizeof(shared.keys[0]) / 16);
  wgmma_fence();
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      auto at = [&](int row) { return (row * SWIZZLE_BYTES + slice % IN_PANEL * MMA_K_BYTES) / 16; };
      u32 a = keys + at(slice / IN_PANEL * TILE), b = q + at(slice / IN_PANEL * COLUMNS + part * PART);
      wgmma<Element, Element, false, false>(acc[part], a, b, slice > 0);
    }
    wgmma_commit();
  }
}

// FMNMX issues every second cycle, and FADD every cycle. A sum of FP8 products is far from overflow, so this is exact.
constexpr float RECTIFIED_GAIN = SCALED ? 2 : 1;
inline float rectified(float value) { return SCALED ? value + fabsf(value) : relu(value); }

// The weights of this thread's columns.
inline void load_weights(float (&weights)[COLUMNS / 4], const Scoring& job, const WorkItem& work) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    int column = accumulator_column() + side, query = work.first_query + min(column / RUN, work.queries - 1);
    const Weight* given = job.weights + work.sequence * job.weight_sequence_stride + query * job.weight_query_stride;
    const float* scales = job.q_scales + work.sequence * job.q_scale_strides[0] + query * job.q_scale_strides[1];
#pragma unroll
    for (int at = 0; at < COLUMNS / 8; ++at) {
      int head = at * RUN + column % RUN;
      float weight = job.scale / RECTIFIED_GAIN * float(given[head]);
      weights[2 * at + side] = SCALED ? weight * scales[head * job.q_scale_strides[2]] : weight;
    }
  }
}

// Adds a part's columns to the sums, by the thread's two keys and its two of each 8 columns.
inline void weigh(float (&sums)[2][2], float (&acc)[PART / 2], const float (&weights)[COLUMNS / 4], int part) {
  part + 1 < PARTS ? wgmma_wait<1>() : wgmma_wait<0>();
  fence_accumulator(acc);
#pragma unroll
  for (int at = 0; at < PART / 2; ++at) {
    float& sum = sums[at / 2 % 2][at % 2];
    sum = fmaf(rectified(acc[at]), weights[part * PART / 4 + at / 4 * 2 + at % 2], sum);
  }
  fence_accumulator(sums[0]), fence_accumulator(sums[1]);
}

// One key's sum over all heads of one of the thread's queries.
inline float total(const float (&sums)[2], int own) {
  float sum = RUN == 1 ? sums[own] : sums[0] + sums[1];
#pragma unroll
  for (int partner = 1; partner < RUN / 2; partner *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, partner);
  return sum;
}

// One warpgroup's work: every other step, from `group` on.
__forceinline__ void sum_heads(const Scoring& job, const WorkItem& work, Shared& shared, int group) {
  float weights[COLUMNS / 4], acc[PARTS][PART / 2];
  load_weights(weights, job, work);
  int query = accumulator_column() / RUN, visible[OWN_QUERIES], stored[OWN_QUERIES];
#pragma unroll
  for (int own = 0; own < OWN_QUERIES; ++own) {
    visible[own] = work.visible_keys(job, query + own);
    stored[own] = query + own < work.queries && accumulator_column() % RUN == 0 ? job.length : 0;
  }
  u32 steps = work.steps();
  int key = work.first_key(group) + accumulator_row();
  if (group < steps) shared.q_landed.wait<NoTimeout>(0);
  for (u32 step = group; step < steps; step += 2, key += 2 * TILE * work.splits) {
    u32 stage = step % STAGES;
    shared.full[stage].wait<NoTimeout>(step / STAGES);
    int page = PAGED ? shared.pages[stage] : work.sequence;
    shared.ping_pong.wait(group, step / 2);
    multiply(acc, shared, stage);
    shared.ping_pong.pass(group);

    float scales[2], sums[2][2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) scales[half] = SCALED ? *job.scale_of(page, key + 8 * half) : 1;
#pragma unroll
    for (int part = 0; part < PARTS; ++part) weigh(sums, acc[part], weights, part);
    arrive_as_warp(shared.empty[stage]);

#pragma unroll
    for (int own = 0; own < OWN_QUERIES; ++own) {
      float* out = after(work.out, u32(query + own) * job.length + key);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        bool is_seen = (!PAGED || page < job.pages) && key + 8 * half < visible[own];
        float score = total(sums[half], own) * scales[half];
        if (key + 8 * half < stored[own]) out[8 * half] = is_seen ? score : -INFINITE;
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
    if (warp == 1 && work.steps() > 0 && elect_one()) load_queries(job, work, shared);
    warp == 0 ? load_keys(job, work, shared) : fill_masked(job, work, threadIdx.x - 32);
  } else {
    grow_registers<232>();
    sum_heads(job, work, shared, warp / 4 - 1);
  }
}
