#include "copies.cuh"

void TensorMap::load_box(void* to, Barrier& barrier, i64 x, i64 y, i64 z, int block_count) const {
  constexpr i64 ROW_BYTES = 128;
  u32 address = shared_address(to);
  u64 offsets = u64(values) | strides[0] * element_bytes | strides[1] * element_bytes;
  if (address % 1024 || offsets % 16) fail("a misaligned tensor copy");
  if (box[0] * element_bytes != ROW_BYTES) fail("a box that is not as wide as the swizzle");
  i64 first = max(x, 0ll), end = min(x + box[0], sizes[0]);
  for (i64 layer = z; layer < z + box[2]; ++layer) {
    for (i64 row = y; row < y + box[1]; ++row) {
      char plain[ROW_BYTES] = {};
      if (first < end && u64(row) < u64(sizes[1]) && u64(layer) < u64(sizes[2])) {
        const char* from = values + (layer * strides[1] + row * strides[0] + first) * element_bytes;
        std::memcpy(plain + (first - x) * element_bytes, from, (end - first) * element_bytes);
      }
      for (int at = 0; at < ROW_BYTES; at += 16, address += 16) {
        std::memcpy(in_shared<char>(swizzled(address), 16), plain + at, 16);
      }
    }
  }
  int bytes = ROW_BYTES * box[1] * box[2];
  if (block_count == 1) return barrier.count(0, -bytes);
  for (int rank = 0; rank < block_count; ++rank) std::memmove(in_block((char*)to, rank), to, bytes);
  for (int rank = 0; rank < block_count; ++rank) barrier.count(0, -bytes, rank);
}

static void copy_async(char* to, const void* from, u32 size, u32 read) {
  auto land = [=] { std::memcpy(std::memset(to, 0, size), from, read); };
  if (current->load_groups.empty()) return land();
  std::memset(to, 0xff, size);
  current->loads.push_back(land);
}

void commit_copies() {
  current->load_groups.push_back(current->loads.queued.size() - current->grouped_loads);
  current->grouped_loads = current->loads.queued.size();
}

void land_copies(size_t pending) {
  auto& groups = current->load_groups;
  size_t ungrouped = current->loads.queued.size() - current->grouped_loads;
  current->grouped_loads = std::accumulate(groups.end() - min(pending, groups.size()), groups.end(), 0);
  current->loads.finish(current->grouped_loads + ungrouped);
}

void cp_async_16(u32 to, const void* from, bool read, CacheHint) {
  if (u64(from) % 16) fail("a misaligned copy");
  copy_async(in_shared<char>(to, 16), from, 16, 16 * read);
}

void cp_async_8(u32 to, const void* from, u32 read) {
  if (u64(from) % 8 || read > 8) fail("a misaligned copy");
  copy_async(in_shared<char>(to, 8), from, 8, read);
}

void load_bulk(void* to, const void* from, int bytes, Barrier& barrier, CacheHint) {
  if (u64(from) % 16) fail("a misaligned copy");
  std::memcpy(in_shared<char>(shared_address(to), bytes), from, bytes);
  barrier.count(0, -bytes);
}

void store_bulk(void* to, const void* from, int bytes) {
  if ((u64(to) | bytes) % 16) fail("a misaligned copy");
  current->stores.push_back([=] { std::memcpy(to, in_shared<char>(shared_address(from), bytes), bytes); });
}

void wait_for_bulk_reads() { current->stores.finish(); }
