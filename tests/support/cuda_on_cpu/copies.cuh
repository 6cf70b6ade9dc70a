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
    u32 address = shared_address(to);
    u64 offsets = u64(values) | strides[0] * element_bytes | strides[1] * element_bytes;
    if (address % 1024 || offsets % 16) fail("a misaligned tensor copy");
    for (i64 layer = z; layer < z + box[2]; ++layer) {
      for (i64 row = y; row < y + box[1]; ++row) {
        for (i64 column = x; column < x + box[0]; ++column, address += element_bytes) {
          bool inside = u64(column) < u64(sizes[0]) && u64(row) < u64(sizes[1]) && u64(layer) < u64(sizes[2]);
          i64 place = layer * strides[1] + row * strides[0] + column;
          char* element = in_shared<char>(swizzled(address), element_bytes);
          for (i64 at = 0; at < element_bytes; ++at) element[at] = inside ? values[place * element_bytes + at] : 0;
        }
      }
    }
    int bytes = element_bytes * box[0] * box[1] * box[2];
    if (BLOCKS == 1) return barrier.count(0, -bytes);
    for (int rank = 0; rank < BLOCKS; ++rank) std::memmove(in_block((char*)to, rank), to, bytes);
    for (int rank = 0; rank < BLOCKS; ++rank) barrier.count(0, -bytes, rank);
  }
};

// Once a thread commits its copies in groups, each spoils its place at once, and lands only when it is waited for.
inline void copy_async(char* to, const void* from, u32 size, u32 read) {
  auto land = [=] { std::memcpy(std::memset(to, 0, size), from, read); };
  if (current->load_groups.empty()) return land();
  std::memset(to, 0xff, size);
  current->loads.push_back(land);
}

inline void commit_copies() {
  current->load_groups.push_back(current->loads.queued.size() - current->grouped_loads);
  current->grouped_loads = current->loads.queued.size();
}

template <int PENDING>
void wait_for_copies() {
  auto& groups = current->load_groups;
  size_t ungrouped = current->loads.queued.size() - current->grouped_loads;
  current->grouped_loads = std::accumulate(groups.end() - min<size_t>(PENDING, groups.size()), groups.end(), 0);
  current->loads.finish(current->grouped_loads + ungrouped);
}

inline void cp_async_16(u32 to, const void* from, bool read, CacheHint = EVICT_NORMAL) {
  if (u64(from) % 16) fail("a misaligned copy");
  copy_async(in_shared<char>(to, 16), from, 16, 16 * read);
}

inline void cp_async_8(u32 to, const void* from, u32 read) {
  if (u64(from) % 8 || read > 8) fail("a misaligned copy");
  copy_async(in_shared<char>(to, 8), from, 8, read);
}

inline void cp_async_4(u32 to, const void* from) {
  if (u64(from) % 4) fail("a misaligned copy");
  copy_async(in_shared<char>(to, 4), from, 4, 4);
}

inline void load_bulk(void* to, const void* from, int bytes, Barrier& barrier, CacheHint) {
  if (u64(from) % 16) fail("a misaligned copy");
  std::memcpy(in_shared<char>(shared_address(to), bytes), from, bytes);
  barrier.count(0, -bytes);
}

inline void store_bulk(void* to, const void* from, int bytes) {
  if ((u64(to) | bytes) % 16) fail("a misaligned copy");
  current->stores.push_back([=] { std::memcpy(to, in_shared<char>(shared_address(from), bytes), bytes); });
}

inline void wait_for_bulk_reads() { current->stores.finish(); }
