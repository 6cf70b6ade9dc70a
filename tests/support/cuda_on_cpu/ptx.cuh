// What the kernels take from CUDA and from the real ptx.cuh, for g++. Memory is sequentially consistent here, so this
// shows that the barriers are in the right places, and not that their fences are strong enough.
#pragma once
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "fibers.h"

#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define threadIdx (Coordinate{current->thread})
#define blockIdx (Coordinate{first_block + current->block})
#define blockDim (Coordinate{block_size})
#define gridDim (Coordinate{grid_size})

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using std::max, std::min;

struct Coordinate {
  u32 x, y = 0;
};

struct uint4 {
  u32 x, y, z, w;
};

struct int2 {
  int x, y;
};

struct float4 {
  float x, y, z, w;
};
struct float2 {
  float x, y;
};

struct Warp {
  Meeting barrier{32};
  u32 values[2][32];
};

struct Phases {
  int expected, pending, bytes = 0, ended = 0;
  std::vector<Fiber*> waiting;

  void count(int arrivals, int more_bytes);
  void sleep();
};

struct SM {
  Meeting barrier, warpgroup{128}, pair{256};
  std::vector<Phases> mbarriers;
  Warp warps[32];
  u32 started = 0, exited = 0;
  std::vector<u32> shared;

  u64 new_mbarrier(int arrivals);
};

extern std::vector<SM> blocks;
extern Meeting cluster;
extern u32 first_block, grid_size, block_size;

constexpr u32 ALL_LANES = 0xffffffff;
constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }

inline int lane() { return current->thread % 32; }
inline SM& own_block() { return blocks[current->block]; }

// Every lane's value. No lane can be two exchanges ahead of another, so two sets of values are enough.
const u32* exchange(u32 value);

template <class Value>
Value from_lane(Value value, int source) { return std::bit_cast<Value>(exchange(std::bit_cast<u32>(value))[source]); }
inline i64 from_lane(i64 value, int source) {
  u64 upper = from_lane(u32(value >> 32), source);
  return upper << 32 | from_lane(u32(value), source);
}
template <u32 KEPT>
u32 from_lane_keeping(u32 value, int rest) { return exchange(value)[(lane() & KEPT) | (rest & ~KEPT)]; }
inline u32 __shfl_sync(u32, u32 value, int source, int width) {
  return exchange(value)[lane() / width * width + source];
}
inline u32 __shfl_up_sync(u32, u32 value, int by) { return exchange(value)[lane() < by ? lane() : lane() - by]; }
template <class Value>
Value __shfl_xor_sync(u32, Value value, int by) {
  return std::bit_cast<Value>(exchange(std::bit_cast<u32>(value))[lane() ^ by]);
}
inline u32 __reduce_add_sync(u32, u32 value) {
  const u32* values = exchange(value);
  return std::accumulate(values, values + 32, 0u);
}
inline u32 __reduce_min_sync(u32, u32 value) {
  const u32* values = exchange(value);
  return *std::min_element(values, values + 32);
}
inline u32 __reduce_max_sync(u32, u32 value) { return ~__reduce_min_sync(ALL_LANES, ~value); }
inline u32 __ballot_sync(u32, bool vote) { return __reduce_add_sync(ALL_LANES, u32(vote) << lane()); }
inline bool __any_sync(u32, bool vote) { return __ballot_sync(ALL_LANES, vote) != 0; }
inline bool __all_sync(u32, bool vote) { return __ballot_sync(ALL_LANES, vote) == ALL_LANES; }
inline void __syncwarp() { exchange(0); }
inline void __syncthreads() { own_block().barrier.wait(own_block().barrier.arrive()); }

inline void sync_warpgroup() { own_block().warpgroup.wait(own_block().warpgroup.arrive()); }
inline void sync_two_warpgroups() { own_block().pair.wait(own_block().pair.arrive()); }
inline bool elect_one() { return __syncwarp(), lane() == 0; }

inline int __popc(u32 bits) { return std::popcount(bits); }
inline int __popcll(u64 bits) { return std::popcount(bits); }
inline int __ffs(u32 bits) { return bits ? std::countr_zero(bits) + 1 : 0; }
inline int __ffsll(u64 bits) { return bits ? std::countr_zero(bits) + 1 : 0; }
inline int __clz(u32 bits) { return std::countl_zero(bits); }
inline u32 __funnelshift_l(u32 low, u32 high, u32 by) { return (u64(high) << 32 | low) << by % 32 >> 32; }
inline u32 __byte_perm(u32 low, u32 high, u32 places) {
  u32 word = 0;
  for (int at = 0; at < 4; ++at) word |= u32((u64(high) << 32 | low) >> 8 * (places >> 4 * at & 7) & 255) << 8 * at;
  return word;
}
inline u32 append_if_above(u32 bits, u32 value, u32 bound) { return 2 * bits + (value > bound); }

inline u32 negated_if_finite(u32 bits) {
  float value = std::bit_cast<float>(bits);
  return !std::isfinite(value) ? 0x7fffffff : 2 * bits == 0 ? 0 : bits ^ 0x80000000;
}

inline u32 from_float16(unsigned short half) {
  int exponent = half >> 10 & 31, fraction = half & 1023;
  float size = exponent == 31 ? INFINITY : std::ldexp(fraction + 1024 * (exponent > 0), max(exponent, 1) - 25);
  return std::bit_cast<u32>(half >> 15 ? -size : size);
}

inline void prefetch(const void* from, int bytes) {
  if ((u64(from) | bytes) % 16) fail("a misaligned prefetch");
}

inline void __nanosleep(u32) {}
template <class Value>
Value __ldcg(const Value* place) { return *place; }
template <int>
void grow_registers() {}
template <int>
void shrink_registers() {}
inline void fence_proxy_async() {}
inline void admit_next_kernel() {}
inline void wait_for_earlier_kernel() {}
inline void arrive_at_cluster() { current->cluster_phase = cluster.arrive(); }
inline void wait_for_cluster() { cluster.wait(current->cluster_phase); }
inline void sync_cluster_relaxed() { arrive_at_cluster(), wait_for_cluster(); }
inline void sync_cluster() { sync_cluster_relaxed(); }
inline void publish_to_cluster() { sync_cluster_relaxed(); }

template <class Layout>
Layout& dynamic_shared() { return *reinterpret_cast<Layout*>(own_block().shared.data()); }
template <class Layout>
Layout& aligned_shared() { return dynamic_shared<Layout>(); }

inline u32 shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - reinterpret_cast<char*>(own_block().shared.data());
}

template <class Value>
Value* in_shared(u32 address, u32 bytes = sizeof(Value)) {
  if (address + u64(bytes) > 4 * own_block().shared.size()) fail("an access outside shared memory");
  if (address % min(bytes, 16u)) fail("a misaligned access to shared memory");
  return reinterpret_cast<Value*>(reinterpret_cast<char*>(own_block().shared.data()) + address);
}

// The 128-byte swizzle: the address's bits 7 to 9 flip its bits 4 to 6.
inline u32 swizzled(u32 address) { return address ^ (address >> 3 & 0x70); }

inline size_t place_in_shared(const u32* pointer) {
  size_t place = pointer - own_block().shared.data();
  if (place >= own_block().shared.size()) fail("an access outside shared memory");
  return place;
}

inline void __stcs(uint4* place, uint4 value) {
  if (u64(place) % 16) fail("a misaligned store");
  *place = value;
}

inline void atomicAdd(u32* pointer, u32 value) { own_block().shared[place_in_shared(pointer)] += value; }

inline void prefetch_line(const void*) {}

inline void __builtin_assume(bool holds) {
  if (!holds) fail("a false assumption");
}

inline int atomicAdd(int* in_global, int value) { return (*in_global += value) - value; }
inline int count_arrival(int* counter) { return (*counter)++; }

// The same place in another block of the cluster.
template <class Value>
Value* in_block(Value* pointer, int rank) {
  if (blocks[rank].started == 0) fail("an access to a block that has not started");
  if (blocks[rank].exited == block_size) fail("an access to a block that has exited");
  return (Value*)&blocks[rank].shared[place_in_shared((const u32*)pointer)];
}

inline u32 load_from_block(const u32* pointer, int rank) { return *in_block(pointer, rank); }
inline void store_in_block(int* pointer, int rank, int value) { *in_block(pointer, rank) = value; }

// Runs a grid, a cluster at a time, on shared memory full of noise. Returns what went wrong, if anything.
const char* run_clusters(void (*kernel)(), u32 block_count, u32 cluster_size, u32 threads, u32 shared_bytes, u32 seed);

template <auto KERNEL, class Argument>
const char* run_grid(void (*)(Argument), const char* given, u32 blocks, u32 size, u32 threads, u32 bytes, u32 seed) {
  static Argument argument;
  std::memcpy(&argument, given, sizeof(argument));
  return run_clusters([] { KERNEL(argument); }, blocks, size, threads, bytes, seed);
}
