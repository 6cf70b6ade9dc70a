// The mainloop for a quantized A, which the consumers decode into the registers that an MMA can take A from. A has a
// ring of slabs beside the stages, which hold only B.
//
// A tile is 256 by up to 128, or if it is tall 128 by up to 256. A warpgroup then has one panel, and uses each decoded
// fragment twice.
#pragma once
#include "mainloop.cuh"

// One warp keeps the slabs full, and asks for the next tile. LoRA's factor comes through them too.
template <class Gemm>
__forceinline__ void load_slabs(const Gemm& gemm, SharedStorage<Gemm>& shared) {
  static_assert(IS_SAME<ElementB, Bfloat16>);
  PipelineState<SharedStorage<Gemm>::SLABS> state;
  auto start = [&](auto load_boxes) {
    shared.slab_empty[state.stage].wait(state.phase - 1);
    __syncwarp();
    if (elect_one()) {
      shared.slab_full[state.stage].arrive_expecting(BOXES * BOX_BYTES);
      load_boxes(shared.slabs[state.stage].codes, shared.slab_full[state.stage]);
    }
  };
  shared.for_each_tile([&](Tile tile) {
    int each = ceil_div(gemm.size_k, SLAB_K), slabs = gemm.terms * each;
    ExpertScales scales(gemm.scales, tile.group);
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab, state.advance()) {
      int term = slab >= each, k = (slab - term * each) * SLAB_K;
      auto corner_of = [&](int box) { return gemm.corner(tile, term, k, box); };
      auto load_boxes = [&](char* codes, Barrier& full) {
#pragma unroll
        for (int box = 0; box < BOXES; ++box) {
          auto [part, row, column] = corner_of(box);
          gemm.matrices[part].load(codes + box * BOX_BYTES, full, column / (8 / Quantized::BITS), row, tile.group);
        }
        if (slab == max(slabs - 2, 0)) shared.wanted.arrive();
      };
      Barrier& full = shared.slab_full[state.stage];
      shared.slabs[state.stage].load(scales, full, corner_of, [&] { start(load_boxes); });
    }
#pragma unroll 1
    for (int k = 0; k < Gemm::TAIL_K_STEPS * MMA_K; k += BLOCK_K, state.advance()) {
      start([&](char* codes, Barrier& full) { gemm.load_factor(tile, k, reinterpret_cast<ElementA*>(codes), full); });
      shared.slab_full[state.stage].arrive();
    }
  });
}

// A warp decodes a step while the MMAs of the step before still run, so it has two sets of fragments.
template <class Gemm>
struct QuantizedConsumer {
  using Shared = SharedStorage<Gemm>;

  const Gemm& gemm;
  Shared& shared;
  int warp;
  typename Shared::State state;
  PipelineState<Shared::SLABS> slab;
  Tile tile;
  u32 tiles_taken = 0;
  Quantized format;

  void acquire_stage() {
    shared.full[state.stage].template wait<NoTimeout>(state.phase);
    if constexpr (GATHERED) fence_proxy_async();
  }

  void acquire_slab() { shared.slab_full[slab.stage].template wait<NoTimeout>(slab.phase); }
  void release_slab() { arrive_as_warp(shared.slab_empty[slab.stage]), slab.advance(); }

  Barrier& leave_stage() {
    Barrier& empty = shared.empty[state.stage];
    state.advance();
    return empty;
  }

  static void release_stage(Barrier& empty) {
    wgmma_wait();
    if (CLUSTER == 1 && lane() == 0) empty.arrive();
    if (CLUSTER > 1 && lane() < CLUSTER) empty.arrive_in_block(lane());
  }

  template <int K_STEPS = 2>
  static void fence_fragments(Fragments& a) {
#pragma unroll
    for (int at = 0; at < PANELS * K_STEPS; ++at) fence_fragment(a[at % PANELS][at / PANELS]);
  }

  // `k_tile` counts within the stage. Two accumulators are two panels, or else the two halves of one panel's N.
  template <int K_STEPS, int MMAS, int COUNT>
  __forceinline__ void issue(float (&acc)[MMAS][COUNT], Fragments& a, int k_tile, int first_k_step) {
    Operand<ElementB, false> b(shared.stages[0].b);
    fence_fragments<K_STEPS>(a);
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < MMAS * K_STEPS; ++at) {
      int row = k_tile * Gemm::BLOCK_N + at % MMAS / PANELS * 2 * COUNT;
      u32 of_b = b.at(state.stage * sizeof(shared.stages[0]) + row * SWIZZLE_BYTES, first_k_step + at / MMAS);
      wgmma<ElementA, ElementB, false>(acc[at % MMAS], a[at % PANELS][at / MMAS], of_b, true);
    }
    wgmma_commit();
  }

  Slab::Reader start_slab(int k) {
    Slab::Reader reader(shared.slabs[slab.stage], gemm.scales[0], warp, M_MAJOR ? tile.m : k);
    acquire_slab();
    return reader;
  }

  // The K tiles of the slab that begins at `k`, from the one AT on, whose first step is decoded already. They are
  // unrolled, which makes their addresses constants.
  // No MMA runs on into the next K tile, or ptxas would keep the fragments of all widths alive at once.
  // The last one decodes a step that nobody uses, since ptxas serialises the MMAs if it may be left halfway.
  template <int AT, int MMAS, int COUNT>
  __forceinline__ void multiply_slab(float (&acc)[MMAS][COUNT], int k, Slab::Reader& reader, Slab::Packed& packed,
                                     Fragments& even) {
    constexpr bool ENDS_SLAB = (AT + 1) * BLOCK_K == SLAB_K, ENDS_STAGE = (AT + 1) % Shared::K_TILES == 0;
    bool goes_on = k + (AT + 1) * BLOCK_K < gemm.size_k;
    Fragments odd;
    issue<2>(acc, even, AT % Shared::K_TILES, 0);
    packed.decode(format, 1, odd);
    if constexpr (!ENDS_SLAB) packed = reader.read(AT + 1);
    issue<2>(acc, odd, AT % Shared::K_TILES, 2);
    if constexpr (ENDS_SLAB) {
      if (goes_on) release_slab(), reader = start_slab(k + SLAB_K);
      packed = reader.read(0);
    }
    [[maybe_unused]] Barrier* empty = ENDS_STAGE ? &leave_stage() : nullptr;
    bool has_landed = ENDS_STAGE && shared.full[state.stage].is_past(state.phase);  // The answer is slow to come.
    wgmma_wait<1>();
    packed.decode(format, 0, even);
    fence_fragments(even);
    if constexpr (ENDS_STAGE) {
      // The branch keeps some of the decoding ahead of the wait for the MMAs. But with three stages, none can wait.
      if (Shared::STAGES < 4) release_stage(*empty);
      if (goes_on && !has_landed) shared.full[state.stage].template wait<NoTimeout>(state.phase);
      if constexpr (GATHERED) fence_proxy_async();
      if (Shared::STAGES >= 4) release_stage(*empty);
    } else {
      wgmma_wait();
      if (!goes_on) release_stage(leave_stage());
    }
    if constexpr (!ENDS_SLAB) {
      if (goes_on) multiply_slab<AT + 1>(acc, k, reader, packed, even);
    }
  }

  // One term of the sum.
  template <int MMAS, int COUNT>
  __forceinline__ void multiply(float (&acc)[MMAS][COUNT]) {
    Fragments even;
    Slab::Reader reader = start_slab(0);
    Slab::Packed packed = reader.read(0);
    packed.decode(format, 0, even);
    acquire_stage();
#pragma unroll 1
    for (int k = 0; k < gemm.size_k; k += SLAB_K) multiply_slab<0>(acc, k, reader, packed, even);
    release_slab();
  }

  // The factor's rows are read in the order of the accumulator's.
  template <int MMAS, int COUNT>
  __forceinline__ void add_tail(float (&acc)[MMAS][COUNT]) {
#pragma unroll 1
    for (int left = Gemm::TAIL_K_STEPS; left > 0; left -= BLOCK_K / MMA_K) {
      acquire_slab(), acquire_stage();
#pragma unroll 1
      for (int k_step = 0; k_step < min(left, BLOCK_K / MMA_K); ++k_step) {
        Fragments a;
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
          u32 row = place_along_m(warp, panel, lane() / 8 % 2, lane() % 8);
          u32 codes = shared_address(shared.slabs[slab.stage].codes);
          ldmatrix(a[panel][0], codes + swizzled_place(row, 2 * k_step + lane() / 16));
        }
        issue<1>(acc, a, 0, k_step);
        wgmma_wait();
      }
      release_slab(), release_stage(leave_stage());
    }
  }

  // Rounds the tile's `sum(panel, at)` into the staging tile.
  template <int N, class Sum>
  __forceinline__ void stage(Sum sum) {
    if constexpr (M_MAJOR) {
      ElementD* first = &shared.staging.rows[accumulator_column()][place_along_m(warp, 0, 0, lane() / 4)];
#pragma unroll
      for (int at = 0; at < N / 4; ++at) {
        ElementD* place = first + (at / 2 * 8 + at % 2) * (sizeof(shared.staging.rows[0]) / sizeof(ElementD));
        int own = at / 2 * 4 + at % 2;
        auto pair = [&](int panel) { return int(ElementD::pack(sum(panel, own), sum(panel, own + 2))); };
        // The panels' pairs are neighbours in 4 bits, and apart they would meet in the same banks.
        if constexpr (PANELS == 1) *reinterpret_cast<int*>(place) = pair(0);
        else if constexpr (Quantized::BITS == 4) *reinterpret_cast<int2*>(place) = {pair(0), pair(1)};
        else *reinterpret_cast<int*>(place) = pair(0), *reinterpret_cast<int*>(place + 16) = pair(1);
      }
    } else {
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        auto pair = [&](int at) { return ElementD::pack(sum(panel, 2 * at), sum(panel, 2 * at + 1)); };
        stage_panel<true, N / 4>(shared.staging, warp / 4 + 2 * panel, pair);
      }
    }
  }

  template <int N>
  __forceinline__ void mainloop() {
    constexpr int PARTS = BLOCK_M == 128 && 2 * N > Gemm::BLOCK_N ? 2 : 1, COUNT = N / PARTS / 2;
    constexpr bool IS_WIDE = PANELS * N > 128 && PANELS * (N - Gemm::BLOCK_N) > -64;  // No room to load anything early.
    float acc[PANELS * PARTS][COUNT] = {}, bias[PANELS][2] = {};
    auto load_bias = [&] {
#pragma unroll
      for (int at = 0; at < 2 * PANELS && BIASED; ++at) {
        bias[at / 2][at % 2] = gemm.bias_at(tile, place_along_m(warp, at / 2, at % 2, lane() / 4));
      }
    };
    if constexpr (!IS_WIDE) load_bias();
#pragma unroll
    for (auto& values : acc) fence_accumulator(values);
#pragma unroll 1
    for (int term = 0; term < (M_MAJOR ? gemm.terms : 1); ++term) multiply(acc);
    if constexpr (IS_WIDE) load_bias();
    if constexpr (Quantized::GAIN != 1) {
#pragma unroll
      for (auto& values : acc) {
        fence_accumulator(values);
#pragma unroll
        for (float& value : values) value = __fmul_rn(value, Quantized::GAIN);
        if constexpr (Gemm::TAIL_K_STEPS > 0) fence_accumulator(values);
      }
    }
    add_tail(acc);
#pragma unroll
    for (auto& values : acc) fence_accumulator(values);

    shared.drained.template wait<NoTimeout>(tiles_taken - 2);
    stage<N>([&](int panel, int at) {
      float sum = acc[panel + at / COUNT][at % COUNT];
      return BIASED ? sum + bias[panel][at / 2 % 2] : sum;
    });
    arrive_as_warp(shared.staged);
    __syncwarp();  // Or ptxas may take the warp to stay divided, and give up its uniform registers.
  }

  // Each width takes seconds to compile, and tall tiles seldom have few rows.
  template <int N>
  __forceinline__ void narrowest_mainloop(int rows) {
    constexpr int FEW = 128 / PANELS, NARROWER = N - (Gemm::BLOCK_N > FEW && N <= FEW ? FEW / 2 : 16);
    if constexpr (NARROWER > 0) {
      if (rows <= NARROWER) return narrowest_mainloop<NARROWER>(rows);
    }
    mainloop<N>();
  }

  __forceinline__ void run() {
    while ((tile = shared.template wait_for_tile<NoTimeout>(tiles_taken++)).group >= 0) {
      narrowest_mainloop<Gemm::BLOCK_N>(extent_n<Gemm>(tile));
    }
  }
};
