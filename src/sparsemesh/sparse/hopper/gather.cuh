// The first role: one warpgroup copies each item's query, and then its keys, into the stages.
#pragma once
#include "copies.cuh"
#include "stages.cuh"

constexpr u32 NO_ROW = 0xffffffff;
constexpr int HEAD_TILES = ceil_div(HEADS, TILE_HEADS);

// Where a token's row begins, in chunks from the cache's start.
inline u32 locate(const Attention& job, u32 sequence, Index token) {
  if (token < 0 || token >= job.length) return NO_ROW;
  if constexpr (!PAGED) {
    return sequence * job.page_chunks + u32(token) * job.row_chunks;
  } else {
    Entry page = job.table[sequence * job.table_stride + u32(token) / PAGE];
    return page < 0 || page >= job.pages ? NO_ROW : u32(page) * job.page_chunks + u32(token) % PAGE * job.row_chunks;
  }
}

struct Gatherer {
  Shared& shared;
  Ring ring;

  // Lane l gives the places of rows l and 32 + l. A warp copies every fourth four rows, and zeros for absent ones.
  void fill(const Element* base, u32 upper, u32 lower, int rows, Note note) {
    shared.emptied[ring.stage].wait(ring.phase - 1);
    if (threadIdx.x == 0) shared.notes[ring.stage] = note, shared.filled[ring.stage].arrive();
#pragma unroll 1
    for (int first = 0; first < rows; first += 16) {
      int row = first + threadIdx.x / 8, chunk = lane() % 8;
      u32 place = from_lane(first < 32 ? upper : lower, row % 32);
      u32 to = shared.stages[ring.stage].keys[0].at(row, chunk);
      const Element* from = base + (place == NO_ROW ? 0 : 8 * u64(place + chunk));
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
        copy_16(to + panel * sizeof(Panel<KEYS>), from + 64 * panel, place != NO_ROW);
      }
    }
    shared.filled[ring.stage].arrive_after_copies();
    ring.advance();
  }

  // The parts of a list take tiles in turn. A tile with no key is left out.
  void fill_keys(const Attention& job, u32 sequence, const Index* list, u32 first) {
    auto listed = [&](u32 row) { return row < KEYS && first + row < job.k ? list[first + row] : Index(-1); };
    for (Index upper = listed(lane()), lower = listed(32 + lane()); first < job.k;) {
      u32 upper_place = locate(job, sequence, upper), lower_place = locate(job, sequence, lower);
      first += job.parts * KEYS;  // The next indices are asked for now, or they would queue behind the copies.
      upper = listed(lane()), lower = listed(32 + lane());
      u64 found = __ballot_sync(ALL_LANES, upper_place != NO_ROW);
      found |= u64(__ballot_sync(ALL_LANES, lower_place != NO_ROW)) << 32;
      if (found) fill(job.kv, upper_place, lower_place, KEYS, {.found = found});
    }
  }

  // An item is 64 heads of one query, and one part of its list. Neighbouring blocks get the same keys at once.
  __forceinline__ void run(const Attention& job) {
    Note ended = {};
    for (u32 item = blockIdx.x; item < job.items; item += gridDim.x) {
      u32 first_head = item % HEAD_TILES * TILE_HEADS, part = item / HEAD_TILES / job.rows;
      u32 row = item / HEAD_TILES % job.rows, sequence = row / job.queries, query = row % job.queries;
      const Element* q = job.q + sequence * job.q_sequence_stride + query * job.q_query_stride;
#pragma unroll 1
      for (u32 half = 0; half < 2; ++half) {
        u32 head = first_head + 32 * half + lane();
        fill(q, head < HEADS ? head * job.head_chunks : NO_ROW, NO_ROW, 32, ended);
      }
      const Index* list = job.indices + sequence * job.index_sequence_stride + query * job.index_query_stride;
      fill_keys(job, sequence, list, part * KEYS);
      ended.first_head = item / HEAD_TILES * HEADS + first_head, ended.heads = min(HEADS - first_head, u32(TILE_HEADS));
    }
    Ring last = ring;
    ended.is_last = true;
    fill(nullptr, NO_ROW, NO_ROW, 0, ended);
    shared.emptied[last.stage].wait(last.phase);  // Only this role's waits have a time limit, so it waits last.
  }
};
