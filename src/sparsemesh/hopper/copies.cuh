// Asynchronous copies between global and shared memory.
#pragma once
#include "barrier.cuh"

// L2's eviction policy for what a copy reads. EVICT_FIRST suits what is read once, and leaves all else in the cache.
enum CacheHint : u64 { EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12f0000000000000 };

// TMA's descriptor of a three-dimensional tensor, its element type and its box. x is the contiguous dimension, and
// counts elements. Whatever lies outside the tensor arrives as zeros, and counts as bytes.
struct alignas(64) TensorMap {
  char opaque[128];

  // Copies the box at (x, y, z) to the same place in the first BLOCKS blocks of the cluster, or to this block alone.
  template <int BLOCKS = 1>
  void load(void* to, Barrier& barrier, int x, int y, int z) const {
    if constexpr (BLOCKS == 1) {
      asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                   " [%0], [%1, {%3, %4, %5}], [%2];"
                   ::"r"(shared_address(to)), "l"(this), "r"(barrier.address()), "r"(x), "r"(y), "r"(z) : "memory");
    } else {
      constexpr unsigned short ALL_BLOCKS = (1 << BLOCKS) - 1;
      asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                   " [%0], [%1, {%3, %4, %5}], [%2], %6;"
                   ::"r"(shared_address(to)), "l"(this), "r"(barrier.address()), "r"(x), "r"(y), "r"(z), "h"(ALL_BLOCKS)
                   : "memory");
    }
  }

  void load(void* to, Barrier& barrier, int x, int y, int z, CacheHint hint) const {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 ::"r"(shared_address(to)), "l"(this), "r"(barrier.address()), "r"(x), "r"(y), "r"(z), "l"(u64(hint))
                 : "memory");
  }
};

// Starts a copy of a multiple of 16 bytes from global to shared memory.
inline void load_bulk(void* to, const void* from, int bytes, Barrier& barrier, CacheHint hint) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(barrier.address()), "l"(u64(hint)) : "memory");
}

// Starts a copy of 16 bytes from global to shared memory, or of zeros without reading anything.
inline void cp_async_16(u32 to, const void* from, bool read) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
               ::"r"(to), "l"(from), "r"((u32)read) : "memory");
}

inline void cp_async_16(u32 to, const void* from, bool read, CacheHint hint) {
  asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3; }"
               ::"r"(to), "l"(from), "r"((u32)read), "l"(u64(hint)) : "memory");
}

// The same for 8 bytes, of which the first so many are read.
inline void cp_async_8(u32 to, const void* from, u32 read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(read) : "memory");
}

// Ends a group of this thread's `cp_async` copies, which may be empty.
inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns once only so many of its last groups are still on their way.
template <int PENDING>
void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Starts a copy of a multiple of 16 bytes from shared to global memory.
inline void store_bulk(void* to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               ::"l"(to), "r"(shared_address(from)), "r"(bytes) : "memory");
}

// Returns when this thread's `store_bulk` have read all their shared memory.
inline void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
