// The first half of backward: the softmax's shares and the gradient of the products, from q and dout times the keys.
//
// A persistent kernel, whose item is 64 heads of one query. One warpgroup gathers, and two take turns to multiply, each
// with 32 heads in its registers. Rows of q and of dout alternate by eights there, so that one MMA leaves both numbers
// of a head and a key with one thread.
#include "filler.cuh"
#include "scratch.cuh"

constexpr int STAGES = 3;
constexpr float LOG2_E = 1.442695041f;

// An item's stages are q and dout for each warpgroup in turn, then `out`, then the tiles of keys. Where a
// head's log-sum-exp is over LARGE_LSE, the tiles come twice, and the first time are for taking the softmax anew.
struct Note {
  u64 found;  // a bit for each row that holds a key
  u32 tile, is_for_normalizing;
};

struct Shared {
  Panel<KEYS> stages[STAGES][PANELS];
  Note notes[STAGES];
  Barrier filled[STAGES], emptied[STAGES];
  PingPong turns;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Item {
  u32 number = blockIdx.x;

  bool is_in(const Backward& job) const { return number < job.chunk_queries * HEAD_TILES; }
  u32 query(const Backward& job) const { return job.first_query + number / HEAD_TILES; }
  u32 head_tile() const { return number % HEAD_TILES; }
};

struct Gatherer : Filler<Shared, Note, STAGES> {
  // Lane l gives the head of row l. Row 32 + l has the head `later` after it.
  void fill_heads(const Element* base, u32 chunks, int panels, u32 head, u32 later) {
    auto offset = [&](u32 head) { return head < HEADS ? head * chunks : NO_ROW; };
    fill({}, [&](auto& to) { copy_rows(to, base, offset(head), offset(head + later), KEYS, panels); });
  }

  __forceinline__ void run(const Backward& job) {
    for (Item item; item.is_in(job); item.number += gridDim.x) {
      u32 query = item.query(job), first_head = item.head_tile() * TILE_HEADS;
      u64 first_value = u64(query) * HEADS * VALUE_DIM;
      auto lse = [&](u32 head) { return head < HEADS ? job.lse[query * HEADS + head] : 0; };
      float upper = lse(first_head + lane()), lower = lse(first_head + 32 + lane());
      bool has_q = threadIdx.x < 64;  // The first two warps copy the first eight rows of every 16.
      const Element* base = has_q ? job.lists.heads_of(query) : job.grad_out + first_value;
#pragma unroll 1
      for (u32 half = 0; half < 2; ++half) {
        u32 head = first_head + 32 * half + lane() / 16 * 8 + lane() % 8;
        fill_heads(base, has_q ? job.lists.head_chunks : VALUE_DIM / 8, has_q ? PANELS : VALUE_DIM / 64, head, 16);
      }
      fill_heads(job.out + first_value, VALUE_DIM / 8, VALUE_DIM / 64, first_head + lane(), 32);
      // A thread's products are with two of every eight rows. In this order, those are eight slots in a row.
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

struct Multiplier {
  Shared& shared;
  int group;
  PipelineState<STAGES> ring;
  u32 turn = 0, held[PANELS * SLICES][4];
  float products[KEYS / 2];  // for two of every eight rows: with q, and then with dout

  int own_head() const { return 32 * group + threadIdx.x / 32 % 4 * 8 + lane() / 4; }

  Note next_note() {
    shared.filled[ring.stage].wait<NoTimeout>(ring.phase);
    return shared.notes[ring.stage];
  }

  void pass_on() {
    __syncwarp();
    if (lane() == 0) shared.emptied[ring.stage].arrive();
    ring.advance();
  }

  void take_heads() {
    if (group == 1) next_note(), pass_on();
    next_note();
#pragma unroll
    for (int slice = 0; slice < PANELS * SLICES; ++slice) {
      u32 place = shared.stages[ring.stage][0].in_slice(slice % SLICES);
      ldmatrix(held[slice], place + slice / SLICES * sizeof(Panel<KEYS>));
    }
    pass_on();
    if (group == 0) next_note(), pass_on();
  }

  void multiply() {
    fence_proxy_async();  // The gatherers never see their copies land, so they cannot fence them.
    shared.turns.wait(group, turn++);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < PANELS * SLICES; ++slice) {
      wgmma<Element, Element, false>(products, held[slice], shared.stages[ring.stage][0].along(slice), slice > 0);
    }
    wgmma_commit();
    shared.turns.pass(group);
    wgmma_wait();
    fence_accumulator(products);
    pass_on();
  }

  // dout · out, the mean of the shares' gradients: the diagonal of a product with `out` in the place of keys.
  float find_mean() {
    next_note(), multiply();
    int head = own_head();
    float mean = 0;
#pragma unroll
    for (int eight = 0; eight < KEYS / 8; ++eight) {
      float even = products[4 * eight + 2], odd = products[4 * eight + 3];
      mean = eight != head / 8 ? mean : head % 2 ? odd : even;
    }
    return from_lane(mean, lane() / 4 * 4 + head % 8 / 2);
  }

  void hide_absent(u64 found) {
    if (!~found) return;
    found >>= accumulator_column();
#pragma unroll
    for (int at = 0; at < KEYS / 4; ++at) {
      if (!(found >> (at / 2 * 8 + at % 2) & 1)) products[at / 2 * 4 + at % 2] = -INFINITE;
    }
  }

  // Takes the softmax anew, from the very products that `write` will get, and moves `mean` to match. Returns the
  // logarithm of the mass, as measured from `top`.
  __forceinline__ float normalize(float& top, float& mean, float scale) {
    float mass = 0, excess = 0;
    top = -INFINITE;
    for (Note note; (note = next_note()).is_for_normalizing;) {
      multiply();
      hide_absent(note.found);
      float before = top;
#pragma unroll
      for (int at = 0; at < KEYS / 4; ++at) top = fmaxf(top, products[at / 2 * 4 + at % 2]);
      top = reduce_row(top, [](float a, float b) { return fmaxf(a, b); });
      float kept = fast_exp2((before - top) * (scale * LOG2_E));
      mass *= kept, excess *= kept;
#pragma unroll
      for (int at = 0; at < KEYS / 4; ++at) {
        float share = fast_exp2((products[at / 2 * 4 + at % 2] - top) * (scale * LOG2_E));
        mass += share, excess += share * (products[at / 2 * 4 + at % 2 + 2] - mean);
      }
    }
    auto add = [](float a, float b) { return a + b; };
    mass = reduce_row(mass, add);
    mean += __fdividef(reduce_row(excess, add), mass);
    return __log2f(mass);
  }

  void write(Shares& to, u64 found, float top, float level, float baseline, float scale) {
    hide_absent(found);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 shares[4], grads[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const float* four = products + 16 * half + 4 * pair;
        float low = fast_exp2(fmaf(four[0] - top, scale * LOG2_E, -level));
        float high = fast_exp2(fmaf(four[1] - top, scale * LOG2_E, -level));
        shares[pair] = Element::pack(low, high);
        grads[pair] = Element::pack(low * scale * (four[2] - baseline), high * scale * (four[3] - baseline));
      }
      u32 place = Panel<TILE_HEADS>::place(own_head(), 4 * half + lane() % 4);
      __stcs(vectors_after(to.shares.chunks[0], place), uint4{shares[0], shares[1], shares[2], shares[3]});
      __stcs(vectors_after(to.grad_products.chunks[0], place), uint4{grads[0], grads[1], grads[2], grads[3]});
    }
  }

  __forceinline__ void run(const Backward& job) {
    for (Item item; item.is_in(job); item.number += gridDim.x) {
      u32 query = item.query(job), head = item.head_tile() * TILE_HEADS + own_head();
      float level = head < HEADS ? job.lse[query * HEADS + head] * LOG2_E - job.lift : INFINITE;
      float baseline = head < HEADS ? -job.grad_lse[query * HEADS + head] : 0;
      take_heads();
      float top = 0, mean = find_mean();
      if (next_note().is_for_normalizing) {
        float log_mass = normalize(top, mean, job.scale);
        if (head < HEADS) level = log_mass - job.lift;
      }
      baseline += mean;
      Shares* first = job.shares_of(query, 0) + item.head_tile();
      for (Note note; (note = next_note()).found;) {
        multiply();
        write(nth(first, note.tile * HEAD_TILES), note.found, top, level, baseline, job.scale);
      }
    }
    pass_on();
  }
};

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) shares(const __grid_constant__ Backward job) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x < STAGES) {
    shared.filled[threadIdx.x].init(FILLERS);
    shared.emptied[threadIdx.x].init(8);
  }
  if (threadIdx.x == 0) shared.turns.init();
  __syncthreads();
  admit_next_kernel();
  wait_for_earlier_kernel();

  int warp = from_lane<int>(threadIdx.x / 32, 0);
  if (warp < 4) {
    shrink_registers<56>();
    Gatherer{{shared}}.run(job);
  } else {
    grow_registers<224>();
    Multiplier{shared, warp / 4 - 1}.run(job);
  }
}
