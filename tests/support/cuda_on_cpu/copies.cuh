// Asynchronous copies. Loads land at once, which is the worst moment for whoever still reads the old bytes. Stores read
// shared memory only once they are waited for.
#pragma once
#include "barrier.cuh"

enum Reuse { AGAIN, ONCE };

struct alignas(64) TensorMap {
  const unsigned short* values;
  i64 sizes[3], strides[2], box[2], unused[8];

  template <int BLOCKS = 1>
  void load(void* to, Barrier& barrier, int x, int y, int z, Reuse = AGAIN) const {
    u32 address = shared_address(to);
    if (address % 1024 || u64(values) % 16 || (strides[0] | strides[1]) % 8) fail("a misaligned tensor copy");
    for (i64 layer = z; layer < z + box[1]; ++layer) {
      for (i64 row = y; row < y + box[0]; ++row) {
        for (i64 column = x; column < x + 64; ++column, address += 2) {
          bool inside = u64(column) < u64(sizes[0]) && u64(row) < u64(sizes[1]) && u64(layer) < u64(sizes[2]);
          i64 place = layer * strides[1] + row * strides[0] + column;
          *in_shared<unsigned short>(swizzled(address)) = inside ? values[place] : 0;
        }
      }
    }
    int bytes = 128 * box[0] * box[1];
    if (BLOCKS == 1) return barrier.count(0, -bytes);
    for (int rank = 0; rank < BLOCKS; ++rank) std::memmove(in_block((char*)to, rank), to, bytes);
    for (int rank = 0; rank < BLOCKS; ++rank) barrier.count(0, -bytes, rank);
  }
};

inline void copy_16(u32 to, const void* from, bool read) {
  if (u64(from) % 16) fail("a misaligned copy");
  read ? std::memcpy(in_shared<char>(to, 16), from, 16) : std::memset(in_shared<char>(to, 16), 0, 16);
}

inline void load_bulk(void* to, const void* from, int bytes, Barrier& barrier, Reuse) {
  if (u64(from) % 16) fail("a misaligned copy");
  std::memcpy(in_shared<char>(shared_address(to), bytes), from, bytes);
  barrier.count(0, -bytes);
}

inline void store_bulk(void* to, const void* from, int bytes) {
  if ((u64(to) | bytes) % 16) fail("a misaligned copy");
  current->stores.push_back([=] { std::memcpy(to, in_shared<char>(shared_address(from), bytes), bytes); });
}

inline void wait_for_bulk_reads() { current->stores.finish(); }
