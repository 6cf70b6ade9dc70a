// Back through `down` and the activation. The GEMM's result is g; triton/activation_backward.py explains the rest.
#include "activation.cuh"
#include "row_gemm.cuh"

// The routing weight's gradient has a term from each lane. Shuffles would queue behind the MMAs' reads of shared
// memory, five to a row. So the terms replace the row's g in staging, and in the end a lane adds up one row's.
template <class Staged>
float* terms_of(Staged& staging, int warp, int at) {
  return reinterpret_cast<float*>(staging.rows[warp + EPILOGUE_WARPS * at]) + at / 2 % 4 * 4;  // in banks of its own
}

// Of every STRIDE-th of the eight fours, pairwise.
template <int STRIDE = 1>
float4 sum_of(const float4* fours) {
  if constexpr (STRIDE == 8) {
    return *fours;
  } else {
    float4 one = sum_of<2 * STRIDE>(fours), other = sum_of<2 * STRIDE>(fours + STRIDE);
    return {one.x + other.x, one.y + other.y, one.z + other.z, one.w + other.w};
  }
}

struct BackwardEpilogue {
  static constexpr bool REGISTER_HEAVY = CLAMPED || CAPPED || CURVE == gelu;
  // Decoding leaves this epilogue few registers, and little of the instruction cache.
  static constexpr int BATCH = FP8 ? 1 : QUANTIZED ? 2 : 4;
  static constexpr bool STORES_LATE = FP8 && (IS_SAME<GradPre, E4m3> || !CAPPED);  // Any other order spills.

  const RoutingWeight* weights;
  const int* slot_of_row;
  Rows<const ElementD> pre;
  Rows<GradPre> grad_pre;  // Each result is null if nobody needs it.
  Rows<ElementD> weighted_hidden;
  float* routing_partials;  // [rows, column tiles]

  // Eight units of one row. Returns their part of the routing weight's gradient. It calls `replace` once it has read
  // the `values`: in FP8 that is before the packing, which takes long enough to hide a load.
  template <class Replace>
  float finish_units(
      Eight<ElementD> g, Pre values, float weight, int row, int unit, int units, bool live, Replace replace) const {
    float hidden[8], grads[16], partial = 0;
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      auto [value, by_gate, by_up] = values.activated(at);
      partial += g[at] * value;
      hidden[at] = value * weight;
      grads[Pre::gate_at(at)] = g[at] * weight * by_gate;
      grads[Pre::up_at(at)] = g[at] * weight * by_up;
    }
    Pre rounded = Pre::rounded(grads);
    auto store_grads = [&] { rounded.store_if(grad_pre.at(row, 0), unit, units, live && grad_pre.base); };
    if (!STORES_LATE) store_grads();
    if (!QUANTIZED || weighted_hidden.base) {
      Eight<ElementD>::rounded(hidden).store_if(weighted_hidden.at(row, unit), live && weighted_hidden.base);
    }
    replace();
    if (STORES_LATE) store_grads();
    return partial;
  }

  // A warp takes every fourth row, a batch at a time, and loads the next batch's pre-activation meanwhile.
  template <class Staged, class Wait>
  void finish(Tile tile, Staged& staging, int units, int thread, Wait wait) const {
    int warp = from_lane(thread / 32, 0), count = ceil_div(tile.end - tile.start - warp, EPILOGUE_WARPS);
    if (count <= 0) return wait();
    // Past the end of the tile or of the units, any row or unit will do: nothing of it is written.
    bool inside = tile.m + 8 * lane() < units;
    int unit = inside ? tile.m + 8 * lane() : 0;
    auto row = [&](int at) { return min(tile.start + warp + EPILOGUE_WARPS * at, tile.end - 1); };

    Pre ahead[BATCH];
    auto fetch = [&](int base) {
#pragma unroll
      for (int at = 0; at < BATCH; ++at) ahead[at] = Pre::streamed(pre.at(row(base + at), 0), unit, units);
    };
    int slot = nth(slot_of_row, row(lane()));
    fetch(0);
#pragma unroll 1
    for (int line = tile.m; BATCH == 1 && line < min(units, tile.m + BLOCK_M); line += 64) {
      // Only one row's packing hides the next one's load, so that has to come from L2.
      prefetch_line(pre.at(row(lane()), Pre::first_column(line)));
      if (GATED) prefetch_line(pre.at(row(lane()), INTERLEAVED ? 2 * min(line + 32, units - 1) : units + line));
    }
    float weight_of_row = nth(weights, slot);
    wait();
#pragma unroll 1
    for (int base = 0; base < count; base += BATCH) {
      Pre batch[BATCH];
#pragma unroll
      for (int at = 0; at < BATCH; ++at) batch[at] = ahead[at];
      if (!QUANTIZED && base + BATCH < count) fetch(base + BATCH);

      float partials[BATCH] = {};
#pragma unroll
      for (int at = 0; at < BATCH; ++at) {
        // A branch keeps ptxas from interleaving the rows, which would spill. The whole warp takes it alike.
        if ((REGISTER_HEAVY || QUANTIZED) && base + at >= count) break;
        auto g = Eight<ElementD>::at(&staging.rows[warp + EPILOGUE_WARPS * (base + at)][8 * lane()]);
        float weight = from_lane(weight_of_row, base + at);
        // A packed row is filled up with zeros. There are no registers to keep its places from row to row.
        int own = FP8 ? in_place(tile.m + 8 * lane()) : unit;
        bool live = inside && base + at < count;
        float partial = finish_units(g, batch[at], weight, row(base + at), own, units, live, [&] {
          // Without room for a second batch, each row is replaced once it is done.
          if (!QUANTIZED || base + BATCH + at >= count) return;
          ahead[at] = Pre::streamed(pre.at(row(base + BATCH + at), 0), unit, units);
        });
        partials[at] = inside ? partial : 0;
      }
      __syncwarp();
#pragma unroll
      for (int at = 0; at < BATCH; ++at) {
        if (at == 0 || base + at < count) terms_of(staging, warp, base + at)[lane()] = partials[at];
      }
    }
    __syncwarp();
    if (!routing_partials || lane() >= count) return;
    float4 sums = sum_of(reinterpret_cast<const float4*>(terms_of(staging, warp, lane())));
    u32 own_row = tile.start + warp + EPILOGUE_WARPS * in_place(lane());  // There is no register to keep it in.
    u32 part = own_row * ceil_div(units, BLOCK_M) + tile.m / BLOCK_M;
    nth(routing_partials, part) = (sums.x + sums.z) + (sums.y + sums.w);
  }
};

KERNEL(activation_backward, RowGemm<BackwardEpilogue>)
