// Going through a query's list a tile at a time, and copying its rows of the KV cache. A block's first warps do this.
#pragma once
#include "addresses.cuh"
#include "copies.cuh"
#include "panels.cuh"

constexpr u32 NO_ROW = 0xffffffff;

// The arguments that all kernels of attention begin with.
struct Lists {
  const Element *q, *kv;
  const Index* indices;
  const Entry* table;
  i64 q_sequence_stride, q_query_stride, index_sequence_stride, index_query_stride, table_stride;
  alignas(8) u32 head_vectors, page_vectors, row_vectors;  // strides, in vectors of 16 bytes
  alignas(8) u32 pages, length, queries, k;

  // Queries are numbered through all sequences.
  const Element* heads_of(u32 query) const {
    return q + query / queries * q_sequence_stride + query % queries * q_query_stride;
  }

  const Index* list_of(u32 query) const {
    return indices + query / queries * index_sequence_stride + query % queries * index_query_stride;
  }
};

// Where a token is in the KV cache.
struct Place {
  u32 page = NO_ROW, row = 0;

  Place(const Lists& lists, u32 sequence, const Entry* pages, Index token) {
    if (token < 0 || token >= lists.length) return;
    if constexpr (!PAGED) {
      page = sequence, row = token;
    } else {
      Entry entry = nth(pages, u32(token) / PAGE);
      if (entry >= 0 && entry < lists.pages) page = entry, row = u32(token) % PAGE;
    }
  }

  u32 offset(u32 page_stride, u32 row_stride) const {
    return page == NO_ROW ? NO_ROW : page * page_stride + row * row_stride;
  }
};

// Up to 64 slots of a list. A lane has the places of two, 32 apart.
struct Tile {
  u32 number;
  u64 found;  // a bit for each row that has a place
  Place upper, lower;
};

// Visits every `step`th tile of KEYS slots from `number` on, unless it has no key. This lane looks up `slot`.
template <int KEYS, class Visit>
void for_each_tile(const Lists& lists, u32 query, u32 number, u32 step, u32 slot, Visit visit) {
  const Index* list = lists.list_of(query);
  u32 sequence = query / lists.queries;
  const Entry* pages = lists.table + sequence * lists.table_stride;
  auto listed = [&](u32 at) {
    return at < KEYS && number * KEYS + at < lists.k ? nth(list, number * KEYS + at) : Index(-1);
  };
  for (Index upper = listed(slot), lower = listed(32 + slot); number * KEYS < lists.k;) {
    Tile tile = {number, 0, {lists, sequence, pages, upper}, {lists, sequence, pages, lower}};
    number += step;  // The next indices are asked for now, or they would queue behind the copies.
    upper = listed(slot), lower = listed(32 + slot);
    tile.found = __ballot_sync(ALL_LANES, tile.upper.page != NO_ROW);
    tile.found |= u64(__ballot_sync(ALL_LANES, tile.lower.page != NO_ROW)) << 32;
    if (tile.found) visit(tile);
  }
}

// Starts copying the rows from `begin` up to `rows`, and zeros for NO_ROW and from panel `read` on.
// Lane l says how many vectors from `base` the rows l and 32 + l begin. Eight of the THREADS copy a row.
template <int THREADS = 128, int ROWS, int COUNT>
void copy_rows(
    Panel<ROWS> (&to)[COUNT], const Element* base, u32 upper, u32 lower, int rows, int read = COUNT, int begin = 0) {
#pragma unroll 1
  for (int first = begin; first < rows; first += THREADS / 8) {
    int row = first + threadIdx.x / 8, vector = lane() % 8;
    u32 offset = from_lane(first < 32 ? upper : lower, row % 32);
    const Element* from = vectors_after(base, offset == NO_ROW ? 0 : offset + vector);
#pragma unroll
    for (int panel = 0; panel < COUNT; ++panel) {
      cp_async_16(to[0].at(row, vector) + panel * sizeof(to[0]), from + 64 * panel, offset != NO_ROW && panel < read);
    }
  }
}

template <int THREADS = 128, int ROWS, int COUNT>
void copy_keys(Panel<ROWS> (&to)[COUNT], const Lists& lists, const Tile& tile, int first_column = 0) {
  auto offset = [&](Place place) { return place.offset(lists.page_vectors, lists.row_vectors); };
  copy_rows<THREADS>(to, lists.kv + first_column, offset(tile.upper), offset(tile.lower), ROWS);
}
