// Asynchronous copies. Loads land at once, which is the worst moment for whoever still reads the old bytes. Stores read
// shared memory only once they are waited for.
#pragma once
#include "barrier.cuh"

enum CacheHint { EVICT_NORMAL, EVICT_FIRST };

struct alignas(64) TensorMap {
  const char* values;
  i64 element_bytes, sizes[3], strides[2], box[3], unused[6];

  template <int BLOCKS = 1>
  void load(void* to, Barrier& barrier, int x, int y, int z, CacheHint = EVICT_NORMAL) const {
    load_box(to, barrier, x, y, z, BLOCKS);
  }
  void load_box(void* to, Barrier& barrier, i64 x, i64 y, i64 z, int block_count) const;
};

// Once a thread commits its copies in groups, each spoils its place at once, and lands only when it is waited for.
void commit_copies();
void land_copies(size_t pending);

template <int PENDING>
void wait_for_copies() { land_copies(PENDING); }

void cp_async_16(u32 to, const void* from, bool read, CacheHint = EVICT_NORMAL);
void cp_async_8(u32 to, const void* from, u32 read);

void load_bulk(void* to, const void* from, int bytes, Barrier& barrier, CacheHint);
void store_bulk(void* to, const void* from, int bytes);
void wait_for_bulk_reads();
