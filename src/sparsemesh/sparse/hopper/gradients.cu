// The second half of backward: dq and dkv. A block has some columns of one query, for up to 128 heads.
//
//   1 warpgroup gathers     those columns of a tile of keys, and the tile's shares, into one of two stages
//   1 warpgroup sums        dq over the tiles
//   2 warpgroups scatter    dkv: each multiplies one stage by q and dout, and adds the result to the keys' rows
//
// Those atomic additions, with the loads, fill the link between the two halves of L2. So a row gets one for all the
// heads, and both products hide behind them. Blocks that run at once have the same columns, which keeps dkv in L2.
#include "ring.cuh"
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
  bool is_end[STAGES];
  Barrier filled[STAGES], emptied[STAGES], has_factors;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Ring = StageRing<STAGES>;

struct Item {
  u32 query, head_tile, first_column;

  Item(const Backward& job) {
    constexpr u32 GROUPS = HEAD_TILES / OWN_TILES;
    query = job.first_query + blockIdx.x / GROUPS % job.chunk_queries;
    head_tile = blockIdx.x % GROUPS * OWN_TILES;
    first_column = blockIdx.x / GROUPS / job.chunk_queries * COLUMNS;
  }
};

__forceinline__ void gather(const Backward& job, const Item& item, Shared& shared) {
  Ring ring;
  for_each_tile<KEYS>(job.lists, item.query, 0, 1, lane(), [&](const Tile& tile) {
    Stage& stage = shared.stages[ring.stage];
    Barrier& filled = shared.filled[ring.stage];
    shared.emptied[ring.stage].wait(ring.phase - 1);
    if (threadIdx.x < 32) {
      shared.targets[ring.stage][lane()] = tile.upper.offset(job.page_rows, 1);
      shared.targets[ring.stage][32 + lane()] = tile.lower.offset(job.page_rows, 1);
      __syncwarp();
    }
    if (threadIdx.x == 0) {
      filled.arrive_expecting(sizeof(stage.shares));
      const Shares* shares = job.shares_of(item.query, tile.number) + item.head_tile;
      load_bulk(stage.shares, shares, sizeof(stage.shares), filled, ONCE);
    }
    copy_keys(stage.keys, job.lists, tile, item.first_column);
    filled.arrive_after_copies();
    ring.advance();
  });
  for (int end = 0; end < STAGES; ++end, ring.advance()) {
    shared.emptied[ring.stage].wait(ring.phase - 1);
    if (threadIdx.x == 0) shared.is_end[ring.stage] = true, shared.filled[ring.stage].arrive();
    shared.filled[ring.stage].arrive_after_copies();
  }
}

// The work of all but the gatherers. Every 16 columns are reordered, so that a thread's four results are neighbours.
__forceinline__ void load_factors(const Backward& job, const Item& item, Shared& shared) {
  constexpr int PIECES = COLUMNS / 16, STEPS = OWN_TILES * TILE_HEADS / 32;
  u32 row = (threadIdx.x - 128) / PIECES, column = (threadIdx.x - 128) % PIECES * 16;
  const Element* q = job.lists.heads_of(item.query) + item.first_column + column;
  const Element* grad_out = job.grad_out + u64(item.query) * HEADS * VALUE_DIM + item.first_column + column;
  uint4 pieces[STEPS][2][2];
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    u32 head = item.head_tile * TILE_HEADS + 32 * step + row;
    bool has_q = row < 32 && head < HEADS, has_dout = has_q && item.first_column + column < VALUE_DIM;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      pieces[step][0][half] = has_q ? reinterpret_cast<const uint4*>(q)[head * job.lists.head_chunks + half] : uint4{};
      pieces[step][1][half] = has_dout ? reinterpret_cast<const uint4*>(grad_out + head * VALUE_DIM)[half] : uint4{};
    }
  }
#pragma unroll
  for (int at = 0; at < 2 * STEPS; ++at) {
    if (row >= 32) break;
    int step = at / 2, place = step % 2 * 32 + row, chunk = column % 64 / 8;
    auto [left, right] = pieces[step][at % 2];
    Panel<TILE_HEADS>& panel = shared.factors[step / 2][at % 2][column / 64];
    panel.chunk(place, chunk) = {left.x, left.z, right.x, right.z};
    panel.chunk(place, chunk + 1) = {left.y, left.w, right.y, right.w};
  }
  fence_async();
  shared.has_factors.arrive();
}

// False at the end of the list.
inline bool take(Shared& shared, int stage, int phase) {
  shared.filled[stage].wait<WatchedByOthers>(phase);
  return !shared.is_end[stage];
}

inline void give_back(Shared& shared, int stage) {
  __syncwarp();
  if (lane() == 0) shared.emptied[stage].arrive();
}

template <int COUNT>
void undo_lift(float (&total)[COUNT], const Backward& job) {
  if (job.lift == 0) return;
  float factor = power_of_two(-job.lift);
#pragma unroll
  for (float& value : total) value *= factor;
}

__forceinline__ void sum(const Backward& job, const Item& item, Shared& shared) {
  float total[OWN_TILES][COLUMNS / 2] = {};
  for (Ring ring; take(shared, ring.stage, ring.phase); ring.advance()) {
    const Stage& stage = shared.stages[ring.stage];
    fence_async();  // The gatherers never see their copies land, so they cannot fence them.
    begin_products();
#pragma unroll
    for (int at = 0; at < OWN_TILES * SLICES; ++at) {
      int tile = at % OWN_TILES, slice = at / OWN_TILES;
      wgmma<false, true>(total[tile], stage.shares[tile].grad_products.along(slice), stage.keys[0].down(slice), true);
    }
    commit_products();
    wait_for_products();
#pragma unroll
    for (auto& part : total) pin(part);
    give_back(shared, ring.stage);
  }
#pragma unroll
  for (int tile = 0; tile < OWN_TILES; ++tile) {
    int first_head = (item.head_tile + tile) * TILE_HEADS;
    Element* out = job.grad_q + (u64(item.query) * HEADS + first_head) * DIM + item.first_column;
    undo_lift(total[tile], job);
    write_rows(total[tile], shared.passages[threadIdx.x / 32 % 4], out, DIM, HEADS - first_head);
  }
}

__forceinline__ void scatter(const Backward& job, const Item& item, Shared& shared, int own) {
  const Stage& stage = shared.stages[own];
  shared.has_factors.wait<WatchedByOthers>(0);
  for (int phase = 0; take(shared, own, phase); ++phase) {
    float total[COLUMNS / 2];
    begin_products();
#pragma unroll
    for (int at = 0; at < OWN_TILES * 2 * SLICES; ++at) {
      int tile = at / SLICES / 2, is_dout = at / SLICES % 2, slice = at % SLICES;
      const Panel<TILE_HEADS>& left = is_dout ? stage.shares[tile].shares : stage.shares[tile].grad_products;
      wgmma<true, true>(total, left.down(slice), shared.factors[tile][is_dout][0].down(slice), at > 0);
    }
    commit_products();
    const u32* own_targets = shared.targets[own] + own_row() / 2 * 2;
    u32 targets[2][2] = {{own_targets[0], own_targets[1]}, {own_targets[8], own_targets[9]}};
    wait_for_products();
    pin(total);
    give_back(shared, own);
    undo_lift(total, job);

    // The threads of two neighbouring rows trade half of what they have, so that each addition covers whole lines.
    bool is_odd = own_row() % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* even = job.grad_kv + u64(targets[half][0]) * DIM + item.first_column + lane() % 8 * 4;
      float* odd = job.grad_kv + u64(targets[half][1]) * DIM + item.first_column + lane() % 8 * 4;
#pragma unroll
      for (int column = 0; column < COLUMNS; column += 32) {
        float for_even[4], for_odd[4];
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          const float* left = total + column / 2 + at / 2 * 4 + 2 * half + at % 2;
          float traded = __shfl_xor_sync(ALL_LANES, is_odd ? left[0] : left[8], 4);
          for_even[at] = is_odd ? traded : left[0], for_odd[at] = is_odd ? left[8] : traded;
        }
        add_four(even + column, for_even, targets[half][0] != NO_ROW);
        add_four(odd + column, for_odd, targets[half][1] != NO_ROW);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) gradients(const __grid_constant__ Backward job) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x == 0) {
    for (Barrier& barrier : shared.filled) barrier.init(128 + 1);  // each gatherer's copies, and the shares
    for (Barrier& barrier : shared.emptied) barrier.init(8);
    for (bool& is_end : shared.is_end) is_end = false;
    shared.has_factors.init(3 * 128);
    fence_async();
  }
  __syncthreads();
  admit_next_kernel();
  wait_for_earlier_kernel();

  Item item(job);
  int warp = from_lane<int>(threadIdx.x / 32, 0);
  if (warp < 4) {
    shrink_registers<32>();
    gather(job, item, shared);
  } else if (warp < 8) {
    grow_registers<224>();
    load_factors(job, item, shared);
    sum(job, item, shared);
  } else {
    load_factors(job, item, shared);
    scatter(job, item, shared, warp / 4 % 2);
  }
}
