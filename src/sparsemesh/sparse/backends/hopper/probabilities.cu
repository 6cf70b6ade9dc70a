// The first half of backward: the attention probabilities and the logits' gradient, from q and dout times the keys.
//
// A persistent kernel, whose item is 64 heads of one query. One warpgroup gathers, and two ping-pong on the MMAs, each
// with 32 heads in its registers. Rows of q and of dout alternate by eights there, so that one MMA leaves both numbers
// of a head and a key with one thread.
#include "producer.cuh"
#include "scratch.cuh"

constexpr int STAGES = 3;

// An item's stages are q and dout for each warpgroup in turn, then `out`, then the tiles of keys. Where a
// head's log-sum-exp is over LARGE_LSE, the tiles come twice, and the first time are for taking the softmax anew.
struct StageInfo {
  u64 found;  // a bit for each row that holds a key
  u32 tile, is_for_normalizing;
};

struct Shared {
  Panel<KEYS> stages[STAGES][PANELS];
  StageInfo infos[STAGES];
  Barrier full[STAGES], empty[STAGES];
  PingPong ping_pong;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct WorkItem {
  u32 number = blockIdx.x;

  bool is_in(const Chunk& job) const { return number < job.chunk_queries * HEAD_TILES; }
  u32 query(const Chunk& job) const { return job.first_query + number / HEAD_TILES; }
  u32 head_tile() const { return number % HEAD_TILES; }
};

struct Gatherer : Producer<Shared, StageInfo, STAGES> {
  // Lane l gives the head of row l. Row 32 + l has the head `later` after it.
  void fill_heads(const Element* base, u32 vectors, int panels, u32 head, u32 later) {
    auto offset = [&](u32 head) { return head < HEADS ? head * vectors : NO_ROW; };
    fill({}, [&](auto& to) { copy_rows(to, base, offset(head), offset(head + later), KEYS, panels); });
  }

  __forceinline__ void run(const Chunk& job) {
    for (WorkItem item; item.is_in(job); item.number += gridDim.x) {
      u32 query = item.query(job), first_head = item.head_tile() * TILE_HEADS;
      u64 first_value = u64(query) * HEADS * VALUE_DIM;
      auto lse = [&](u32 head) { return head < HEADS ? job.lse[query * HEADS + head] : 0; };
      float upper = lse(first_head + lane()), lower = lse(first_head + 32 + lane());
      bool has_q = threadIdx.x < 64;  // The first two warps copy the first eight rows of every 16.
      const Element* base = has_q ? job.lists.heads_of(query) : job.grad_out + first_value;
#pragma unroll 1
      for (u32 half = 0; half < 2; ++half) {
        u32 head = first_head + 32 * half + lane() / 16 * 8 + lane() % 8;
        fill_heads(base, has_q ? job.lists.head_vectors : VALUE_DIM / 8, has_q ? PANELS : VALUE_DIM / 64, head, 16);
      }
      fill_heads(job.out + first_value, VALUE_DIM / 8, VALUE_DIM / 64, first_head + lane(), 32);
      // The consumers write only once they have the next stage, and this thread's arrival is part of that.
      if (threadIdx.x == 0) wait_for_count(&job.done_with(query).readers, job.number * READERS);
      // A thread's logits are with two of every eight rows. In this order, those are eight slots in a row.
      u32 slot = lane() % 8 / 2 * 8 + lane() / 8 * 2 + lane() % 2;
      bool is_large = fmaxf(fmaxf(upper, -upper), fmaxf(lower, -lower)) > LARGE_LSE;
#pragma unroll 1
      for (int early = __any_sync(ALL_LANES, is_large) ? 1 : 0; early >= 0; --early) {
        for_each_tile<KEYS>(job.lists, query, 0, 1, slot, [&](const Tile& tile) {
          fill({tile.found, tile.number, u32(early)}, [&](auto& to) { copy_keys(to, job.lists, tile); });
        });
      }
    }
    finish({});
  }
};

struct Consumer {
  Shared& shared;
  int group;
  PipelineState<STAGES> state;
  u32 turn = 0, held[PANELS * SLICES][4];
  float acc[KEYS / 2];  // for two of every eight rows: with q, and then with dout

  int own_head() const { return 32 * group + threadIdx.x / 32 % 4 * 8 + lane() / 4; }

  StageInfo acquire() {
    shared.full[state.stage].wait<NoTimeout>(state.phase);
    return shared.infos[state.stage];
  }

  void release() {
    arrive_as_warp(shared.empty[state.stage]);
    state.advance();
  }

  void take_heads() {
    if (group == 1) acquire(), release();
    acquire();
#pragma unroll
    for (int slice = 0; slice < PANELS * SLICES; ++slice) {
      u32 place = shared.stages[state.stage][0].in_slice(slice % SLICES);
      ldmatrix(held[slice], place + slice / SLICES * sizeof(Panel<KEYS>));
    }
    release();
    if (group == 0) acquire(), release();
  }

  void multiply() {
    fence_proxy_async();  // The producers never see their copies land, so they cannot fence them.
    shared.ping_pong.wait(group, turn++);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < PANELS * SLICES; ++slice) {
      wgmma<Element, Element, false>(acc, held[slice], shared.stages[state.stage][0].k_major(slice), slice > 0);
    }
    wgmma_commit();
    shared.ping_pong.pass(group);
    wgmma_wait();
    fence_accumulator(acc);
    release();
  }

  // dout · out, the mean of the probabilities' gradients: the diagonal of a GEMM with `out` in the place of keys.
  float find_mean() {
    acquire(), multiply();
    int head = own_head();
    float mean = 0;
#pragma unroll
    for (int eight = 0; eight < KEYS / 8; ++eight) {
      float even = acc[4 * eight + 2], odd = acc[4 * eight + 3];
      mean = eight != head / 8 ? mean : head % 2 ? odd : even;
    }
    return from_lane(mean, lane() / 4 * 4 + head % 8 / 2);
  }

  void mask_absent(u64 found) {
    if (!~found) return;
    found >>= accumulator_column();
#pragma unroll
    for (int at = 0; at < KEYS / 4; ++at) {
      if (!(found >> (at / 2 * 8 + at % 2) & 1)) acc[at / 2 * 4 + at % 2] = -INFINITE;
    }
  }

  // Takes the softmax anew, from the very logits that `write` will get, and moves `mean` to match. Returns the
  // logarithm of the sum, as measured from `top`.
  __forceinline__ float normalize(float& top, float& mean, float scale) {
    float row_sum = 0, excess = 0;
    top = -INFINITE;
    for (StageInfo info; (info = acquire()).is_for_normalizing;) {
      multiply();
      mask_absent(info.found);
      float before = top;
#pragma unroll
      for (int at = 0; at < KEYS / 4; ++at) top = fmaxf(top, acc[at / 2 * 4 + at % 2]);
      top = reduce_row(top, [](float a, float b) { return fmaxf(a, b); });
      float rescale = fast_exp2((before - top) * (scale * LOG2_E));
      row_sum *= rescale, excess *= rescale;
#pragma unroll
      for (int at = 0; at < KEYS / 4; ++at) {
        float prob = fast_exp2((acc[at / 2 * 4 + at % 2] - top) * (scale * LOG2_E));
        row_sum += prob, excess += prob * (acc[at / 2 * 4 + at % 2 + 2] - mean);
      }
    }
    auto add = [](float a, float b) { return a + b; };
    row_sum = reduce_row(row_sum, add);
    mean += __fdividef(reduce_row(excess, add), row_sum);
    return __log2f(row_sum);
  }

  // Returns the sum of this thread's gradients, as they were rounded.
  float write(ProbsTile& to, u64 found, float top, float shift, float delta, float scale) {
    float sum = 0;
    mask_absent(found);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 probs[4], grads[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float* four = acc + 16 * half + 4 * pair;
        float low = fast_exp2(fmaf(four[0] - top, scale * LOG2_E, -shift));
        float high = fast_exp2(fmaf(four[1] - top, scale * LOG2_E, -shift));
        probs[pair] = Element::pack(low, high);
        grads[pair] = Element::pack(low * scale * (four[2] - delta), high * scale * (four[3] - delta));
        sum += Element::low(grads[pair]) + Element::high(grads[pair]);
      }
      u32 place = Panel<TILE_HEADS>::place(own_head(), 4 * half + lane() % 4);
      __stcs(vectors_after(to.probs.vectors[0], place), uint4{probs[0], probs[1], probs[2], probs[3]});
      __stcs(vectors_after(to.grad_logits.vectors[0], place), uint4{grads[0], grads[1], grads[2], grads[3]});
    }
    return sum;
  }

  __forceinline__ void run(const Chunk& job) {
    for (WorkItem item; item.is_in(job); item.number += gridDim.x) {
      u32 query = item.query(job), head = item.head_tile() * TILE_HEADS + own_head();
      float shift = head < HEADS ? job.lse[query * HEADS + head] * LOG2_E - job.log2_prescale : INFINITE;
      float grad_lse = head < HEADS ? job.grad_lse[query * HEADS + head] : 0;
      take_heads();
      float top = 0, mean = find_mean();
      if (acquire().is_for_normalizing) {
        float log_mass = normalize(top, mean, job.scale);
        if (head < HEADS) shift = log_mass - job.log2_prescale;
      }
      float sum = 0, delta = mean - grad_lse;
      if (!acquire().found) grad_lse = 0;
      ProbsTile* first = job.probs_of(query, 0) + item.head_tile();
      for (StageInfo info; (info = acquire()).found;) {
        multiply();
        sum += write(nth(first, info.tile * HEAD_TILES), info.found, top, shift, delta, job.scale);
      }
      job.misses_of(query)[head] = job.miss(reduce_row(sum, [](float a, float b) { return a + b; }), grad_lse);
      __syncwarp();
      if (lane() == 0) add_to_count(&job.done_with(query).writers);
    }
    release();
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) probabilities(const __grid_constant__ Chunk job) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(PRODUCER_ARRIVALS);
    shared.empty[threadIdx.x].init(8);
  }
  if (threadIdx.x == 0) shared.ping_pong.init();
  __syncthreads();
  if (job.number == 0) wait_for_earlier_kernel();
  admit_next_kernel();

  int warp = from_lane<int>(threadIdx.x / 32, 0);
  if (warp < 4) {
    shrink_registers<56>();
    Gatherer{{shared}}.run(job);
    if (blockIdx.x == 0) wait_for_earlier_kernel();  // The end of this kernel must mean the end of all before it.
  } else {
    grow_registers<224>();
    Consumer{shared, warp / 4 - 1}.run(job);
  }
}
