// What the three roles of attend.cu share: a ring of stages, each of which passes through all three in turn.
#pragma once
#include "barrier.cuh"
#include "numbers.cuh"
#include "ring.cuh"

// A tile is 64 heads by KEYS keys. Matrices lie in panels of 64 columns, of which one MMA takes a slice of 16.
constexpr int TILE_HEADS = 64, KEYS = 48, STAGES = 3;
constexpr int VALUE_DIM = 512, PANELS = DIM / 64, SLICES = 4;
constexpr int HELD_PANELS = 6;  // of the query, in registers

// A stage holds keys, or half the heads of a query. The first half also ends the item before.
struct Note {
  u64 found;       // a bit for each row that holds a key
  u32 first_head;  // of the item that ends, among the rows of the output
  unsigned short heads, is_last;
};

// Swizzled as wgmma reads them: chunk c of row r is in the place of chunk c ^ r % 8.
template <int ROWS>
struct alignas(1024) Panel {
  char chunks[ROWS][8][16];

  u32 at(int row, int chunk) const { return shared_address(this) + 128 * row + 16 * (chunk ^ row % 8); }
};

struct Stage {
  Panel<KEYS> keys[PANELS];
  Panel<TILE_HEADS> shares;
};

struct Shared {
  Stage stages[STAGES];
  Panel<TILE_HEADS> query[PANELS - HELD_PANELS];
  float factors[STAGES][TILE_HEADS];  // for each head's total so far
  Note notes[STAGES];
  Barrier filled[STAGES], weighed[STAGES], emptied[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using Ring = StageRing<STAGES>;

struct Attention {
  const Element *q, *kv;
  const Index* indices;
  const Entry* table;
  Result* out;
  float* lse;
  i64 q_sequence_stride, q_query_stride, index_sequence_stride, index_query_stride, table_stride;
  alignas(8) u32 head_chunks, page_chunks, row_chunks;  // strides, in chunks of 16 bytes
  alignas(8) u32 pages, length, queries, rows, k, parts, items;
  alignas(8) float scale;  // times log2(e)
};
static_assert(sizeof(Attention) == 8 * ARGUMENT_WORDS);
