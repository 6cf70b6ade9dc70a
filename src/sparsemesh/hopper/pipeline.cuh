// A persistent, warp-specialised grouped GEMM: D = A B for each group, summed in float32.
//
// A block computes tiles of BLOCK_M x BLOCK_N. The blocks of a cluster have the same tile of A, or the same of B,
// so each loads a part of it and multicasts that. Each of a block's 16 warps has one role:
//
//   1 tile scheduler    claims tiles, and posts them to all blocks of the cluster
//   1 TMA producer      starts the TMA copies into the stages
//   2 gather producers  copy B row by row with cp.async instead, if it is GATHERED
//   8 consumers         run the MMAs, round the result into the staging tile, and go straight on to the next
//   4 epilogue warps    meanwhile apply the epilogue to the staging tile, and write it out
//
// ElementA, ElementB and ElementD are the types of A, of B and of the rounded result. A Gemm is the kernel's one
// argument, and says what the tiles are:
//
//   BLOCK_N, A_MN_MAJOR, B_MN_MAJOR   a tile's extent along N, and how the operands lie
//   SUBTILE_ROWS, N_ON_ROWS           the rows of the staging tile, and whether they go along N or M
//   K_GROUPED                         whether a group's rows lie along K, or along N
//   groups, count_tiles, place        for the TileScheduler
//   count_k_steps                     a tile's K, in MMA_K. Only a K_GROUPED one may have a short K tile, its first
//   count_bytes, load, Gatherer       how a stage is filled
//   TAIL_K_STEPS                      K steps of a second GEMM that is added to the first. Its B is never gathered
//   count_tail_bytes, load_tail       how its stages are filled
//   bias_at, finish                   what is added before rounding, and the epilogue
//
// If `Quantized` names a format, A is decoded from it by quantized_mainloop.cuh. The TMA producer then loads only A,
// and the next two warps only B. With an ElementB of e4m3, fp8_mainloop.cuh runs instead, and the Gemm's ScaleCopier
// brings B's scales. K then counts bytes, also in the tail, which stays in bfloat16.
#pragma once
#include "copies.cuh"
#include "mainloop.cuh"
#ifdef Quantized
#include "fp8_mainloop.cuh"
#include "quantized_mainloop.cuh"
#endif

template <class Gemm>
__forceinline__ void schedule(const Gemm& gemm, SharedStorage<Gemm>& shared) {
  TileScheduler<Gemm> scheduler{gemm};
  for (u32 iteration = 0;; ++iteration) {
    Tile tile = scheduler.find(scheduler.claim(iteration), lane() % CLUSTER);
    if (lane() < CLUSTER) shared.post(tile, iteration, lane());
    if (tile.group < 0) return;
    shared.wanted.wait(iteration);
  }
}

template <class Gemm>
__forceinline__ void load(const Gemm& gemm, SharedStorage<Gemm>& shared) {
  // The next tile is claimed this many K tiles ahead: no sooner than it must be, so that clusters finish together.
  constexpr int LOOKAHEAD = 8, EACH = SharedStorage<Gemm>::K_TILES;
  typename SharedStorage<Gemm>::State state;
  shared.for_each_tile([&](Tile tile) {
    int k_tiles = count_k_tiles(gemm, tile), bytes = gemm.count_bytes(tile);
    for (int k_tile = 0; k_tile < k_tiles; k_tile += EACH, state.advance()) {
      int count = EACH > 1 ? min(k_tiles - k_tile, EACH) : 1;
      shared.empty[state.stage].wait(state.phase - 1);
      shared.full[state.stage].arrive_expecting(count * bytes);
      for (int at = 0; at < count; ++at) {
        gemm.load(tile, k_tile + at, shared.stages[state.stage], shared.full[state.stage]);
      }
      if (!QUANTIZED && k_tile == max(k_tiles - LOOKAHEAD, 0)) shared.wanted.arrive();
    }
    if constexpr (Gemm::TAIL_K_STEPS > 0) {
#pragma unroll 1
      for (int k = 0; k < Gemm::TAIL_K_STEPS * MMA_K; k += BLOCK_K, state.advance()) {
        shared.empty[state.stage].wait(state.phase - 1);
        shared.full[state.stage].arrive_expecting(gemm.count_tail_bytes(tile));
        gemm.load_tail(tile, k, shared.stages[state.stage], shared.full[state.stage]);
      }
    }
  });
}

// Beside the MMAs every instruction is slow, and these warps can set the pace. So they go in unrolled rounds of K
// tiles, and work out their addresses before they wait for a stage.
constexpr int ROUND = 4;

template <class Gemm>
__forceinline__ void gather(const Gemm& gemm, SharedStorage<Gemm>& shared, int warp) {
  constexpr int EACH = SharedStorage<Gemm>::K_TILES;
  typename SharedStorage<Gemm>::State state;
  shared.for_each_tile([&](Tile tile) {
    typename Gemm::Gatherer gatherer(gemm, tile, warp);
#pragma unroll 1
    for (int left = count_k_tiles(gemm, tile); left > 0; left -= ROUND, gatherer.next_round()) {
#pragma unroll
      for (int k_tile = 0; k_tile < ROUND && k_tile < left; ++k_tile) {
        gatherer.prepare(k_tile);
        if constexpr (FP8) {
          if (k_tile == 0) gatherer.scales.load_round();
        }
        if (k_tile % EACH == 0) shared.empty[state.stage].wait(state.phase - 1);
        gatherer.copy(k_tile, shared_address(shared.stages[state.stage].b + k_tile % EACH * Gemm::BLOCK_N * BLOCK_K));
        if constexpr (FP8) gatherer.scales.store(k_tile, shared.row_scales[state.stage][k_tile % EACH]);
        if ((k_tile + 1) % EACH && k_tile + 1 < left) continue;
        shared.full[state.stage].template arrive_after_copies<FP8>();
        state.advance();
      }
    }
    if constexpr (Gemm::TAIL_K_STEPS > 0) {
#pragma unroll 1
      for (int k = 0; k < Gemm::TAIL_K_STEPS * MMA_K; k += BLOCK_K, state.advance()) {
        shared.empty[state.stage].wait(state.phase - 1);  // Or this arrival would count for the stage's previous use.
        if (QUANTIZED && warp == 0 && lane() == 0) {
          shared.full[state.stage].arrive_expecting(gemm.count_tail_bytes(tile));
          gemm.load_tail(tile, k, shared.stages[state.stage], shared.full[state.stage]);
        } else {
          shared.full[state.stage].arrive();
        }
      }
    }
  });
}

// Beside an FP8 B that TMA loads, one warp copies its scales.
template <class Gemm>
__forceinline__ void copy_scales(const Gemm& gemm, SharedStorage<Gemm>& shared) {
  constexpr int EACH = SharedStorage<Gemm>::K_TILES;
  typename SharedStorage<Gemm>::State state;
  shared.for_each_tile([&](Tile tile) {
    typename Gemm::template ScaleCopier<1> scales(gemm, tile, 0);
    auto fill_stage = [&](auto store) {
      shared.empty[state.stage].wait(state.phase - 1);
      store(shared.row_scales[state.stage]);
      shared.full[state.stage].arrive();
      state.advance();
    };
#pragma unroll 1
    for (int left = count_k_tiles(gemm, tile); left > 0; left -= ROUND) {
      scales.load_round();
#pragma unroll
      for (int k_tile = 0; k_tile < ROUND && k_tile < left; k_tile += EACH) {
        fill_stage([&](auto& to) {
#pragma unroll
          for (int at = 0; at < EACH; ++at) scales.store(k_tile + at, to[at]);
        });
      }
    }
#pragma unroll 1
    for (int k = 0; k < Gemm::TAIL_K_STEPS * MMA_K; k += BLOCK_K) fill_stage([](auto&) {});
  });
}

// The epilogue takes the subtile from row `first` on. It may load what it needs before it calls its last argument,
// once, to wait for that subtile. One that reads the subtile with `store_bulk` must `fence_proxy_async` first.
template <class Gemm>
__forceinline__ void run_epilogue(const Gemm& gemm, SharedStorage<Gemm>& shared, int thread) {
  u32 subtiles = 0;
  shared.for_each_tile([&](Tile tile) {
    int rows = Gemm::N_ON_ROWS ? max(extent_n<Gemm>(tile), 1) : BLOCK_M;
#pragma unroll 1
    for (int first = 0; first < rows; first += Gemm::SUBTILE_ROWS, ++subtiles) {
      gemm.finish(tile, first, shared.staging, thread, [&] { shared.staged.wait(subtiles); });
      arrive_as_warp(shared.drained);
    }
  });
}

// A GEMM that is not the FIRST follows another of these, and starts in the gaps that that one leaves at its end.
// An INDEPENDENT one shares no memory with it. Of a LATER one, only the scheduler and the slabs go ahead.
enum Order { FIRST, LATER, INDEPENDENT };

template <class Gemm>
__forceinline__ void run(const Gemm& gemm) {
  static_assert(sizeof(SharedStorage<Gemm>) <= SHARED_BYTES && sizeof(Gemm) == ceil_div(ARGUMENT_WORDS, 8) * 64);
  auto& shared = aligned_shared<SharedStorage<Gemm>>();
  if (threadIdx.x == 0) shared.init();
  sync_cluster_relaxed();
  int warp = from_lane(threadIdx.x / 32, 0);
  if (gemm.order == FIRST || !QUANTIZED || warp > 1) {
    if (gemm.order != INDEPENDENT) wait_for_earlier_kernel();
    admit_next_kernel();
  }

  // The 512 registers of a thread's place in the four warpgroups. Holding half a tile takes 16 more, and a bias 8.
  constexpr bool HOLDS = !QUANTIZED && Consumer<Gemm>::HELD_PAIRS > 0;
  // Decoding takes 64 beside the accumulators.
  constexpr int ACCUMULATORS = PANELS * Gemm::BLOCK_N / 2;
  constexpr bool DECODES_WIDE = QUANTIZED && ACCUMULATORS > 96;
  // FP8 takes a panel's partial sums and the rows' scales too.
  constexpr int FP8_REGISTERS = ACCUMULATORS > MOST_FP8_N ? 208 : ACCUMULATORS > 80 ? 200 : 184;
  constexpr int SIXTEEN_REGISTERS = DECODES_WIDE ? ACCUMULATORS + 64 : !HOLDS ? 160 : BIASED ? 184 : 176;
  constexpr int CONSUMER_REGISTERS = FP8 ? FP8_REGISTERS : SIXTEEN_REGISTERS;
  constexpr int PRODUCER_REGISTERS = CONSUMER_REGISTERS >= 200 ? 48 : HOLDS || DECODES_WIDE || FP8 ? 56 : 64;
  if (warp < 4) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp == 0) {
      if (block_rank() == 0) schedule(gemm, shared);
    } else if (warp == 1) {
      if constexpr (QUANTIZED) load_slabs(gemm, shared);
      else if (elect_one()) load(gemm, shared);
    } else if constexpr (GATHERED) {
      gather(gemm, shared, warp - 2);
    } else if constexpr (QUANTIZED) {
      if (warp == 2 && elect_one()) load(gemm, shared);
      if constexpr (FP8) {
        if (warp == 3) copy_scales(gemm, shared);
      }
    }
  } else if (warp < 8) {
    shrink_registers<512 - PRODUCER_REGISTERS - 2 * CONSUMER_REGISTERS>();
    run_epilogue(gemm, shared, threadIdx.x - 128);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
#ifdef Quantized
    Either<FP8, Fp8Consumer<Gemm>, QuantizedConsumer<Gemm>>{{gemm, shared, warp & 7}}.run();
#else
    Consumer<Gemm>{gemm, shared, warp / 4 % 2}.run();
#endif
  }
  __syncwarp();
  sync_cluster();  // No block may leave while another can still signal it.
  // The end of this kernel must mean the end of all before it. One block sees to that, and the others make room.
  if (blockIdx.x == 0) wait_for_earlier_kernel();
}

#define KERNEL(NAME, GEMM)                                                             \
  extern "C" __global__ void __launch_bounds__(512, 1) __cluster_dims__(CLUSTER, 1, 1) \
      NAME(const __grid_constant__ GEMM gemm) {                                        \
    run(gemm);                                                                         \
  }
