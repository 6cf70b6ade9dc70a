// Warps, blocks and clusters, one small function to an instruction. NVRTC brings no headers, so nothing here needs any.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr u32 ALL_LANES = 0xffffffff;

constexpr int ceil_div(int count, int unit) { return (count + unit - 1) / unit; }

inline int lane() { return threadIdx.x % 32; }

template <class Value>
Value from_lane(Value value, int source) { return __shfl_sync(ALL_LANES, value, source); }

// From the lane whose number has this one's KEPT bits, and else those of `rest`. That needs no register for the source.
template <u32 KEPT>
u32 from_lane_keeping(u32 value, int rest) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, %2, 0xffffffff;" : "+r"(value) : "r"(rest), "n"(KEPT << 8 | 31));
  return value;
}

// Shifts `bits` up, and sets the lowest if `value` is above `bound`. Through the carry, that takes two instructions.
inline u32 append_if_above(u32 bits, u32 value, u32 bound) {
  asm("{ .reg .u32 sum; add.cc.u32 sum, %1, %2; addc.u32 %0, %0, %0; }" : "+r"(bits) : "r"(value), "r"(~bound));
  return bits;
}

// From bits to bits of float32, with no subnormal flushed. Both zeros give +0, and infinities and NaNs 0x7fffffff.
// That NaN is what sm_90 makes, and PTX does not promise it: the gate's `special` plane holds each GPU to it.
inline u32 negated_if_finite(u32 bits) {
  asm("{ .reg .f32 minus; neg.f32 minus, %0; fma.rn.f32 %0, %0, 0f00000000, minus; }" : "+r"(bits));
  return bits;
}

inline u32 from_float16(unsigned short half) {
  u32 bits;
  asm("cvt.f32.f16 %0, %1;" : "=r"(bits) : "h"(half));
  return bits;
}

// True in one lane. Unlike a test of the lane's number, it lets ptxas keep what follows in uniform registers.
inline bool elect_one() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

template <int COUNT>
void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// With programmatic dependent launch, a kernel may start before the one ahead of it in the stream has ended. This waits
// for that end, and its writes.
inline void wait_for_earlier_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Once all blocks have called this, the next kernel may take each SM that falls free.
inline void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Adds one, and returns the count before. Whoever comes later sees what this thread wrote, or had seen, until now.
inline int count_arrival(int* counter) {
  int before;
  asm volatile("atom.add.acq_rel.gpu.global.s32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return before;
}

inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The shared memory that the launch asked for. The whole warp must call this. Without the shuffle, ptxas works the
// address out anew at most uses, from a slow special register.
template <class Layout>
Layout& dynamic_shared() {
  extern __shared__ __align__(16) char shared_bytes[];
  return *static_cast<Layout*>(__cvta_shared_to_generic(from_lane(shared_address(shared_bytes), 0)));
}

// The same for a layout with swizzled tiles in it.
template <class Layout>
Layout& aligned_shared() {
  extern __shared__ __align__(1024) char aligned_bytes[];
  return *reinterpret_cast<Layout*>(aligned_bytes);
}

// The same place in the shared memory of another block of the cluster.
inline u32 address_in_block(const void* pointer, int rank) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

inline void store_in_block(int* pointer, int rank, int value) {
  asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(address_in_block(pointer, rank)), "r"(value) : "memory");
}

inline u32 load_from_block(const u32* pointer, int rank) {
  u32 value;
  asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(value) : "r"(address_in_block(pointer, rank)) : "memory");
  return value;
}

// Starts to bring a multiple of 16 bytes of this GPU's memory into L2.
inline void prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

inline void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// One warpgroup of a block may use this.
inline void sync_warpgroup() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

// And one pair of them this.
inline void sync_two_warpgroups() { asm volatile("bar.sync 2, 256;" ::: "memory"); }

inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// Quicker, since it waits for no earlier access to memory.
inline void sync_cluster_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// The two halves of `sync_cluster_relaxed`, for work in between.
inline void arrive_at_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
inline void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Like `sync_cluster`, but only for what each block has written to its own shared memory. That spares a trip to L2.
inline void publish_to_cluster() {
#if 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  sync_cluster_relaxed();  // Its wait acquires.
#else
  sync_cluster();
#endif
}

// Orders ordinary accesses to shared memory with those of TMA and the tensor cores.
inline void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
