// Barriers in shared memory, and waits that cannot hang.
#pragma once
#include "ptx.cuh"

// Ends the kernel with a launch failure once a wait has lasted about a minute. It counts the changes of a slow clock,
// not their size, so that neither a suspended process nor a clock that was set looks like a hang.
struct Timeout {
  u32 tries = 0, last = 0, ticks = 0;

  void poll() {
    if (++tries % 1024) return;
    u32 now;  // One tick is 4.3 seconds.
    asm volatile("mov.u32 %0, %%globaltimer_hi;" : "=r"(now));
    ticks += now != last;
    last = now;
    if (ticks > 15) __trap();
  }
};

// For a wait that cannot last unless one with a Timeout lasts too. To a warp that can trap, ptxas gives no more
// registers than the kernel started with.
struct NoTimeout {
  void poll() {}
};

// An mbarrier. A phase ends when all arrivals, and all bytes that were announced, are in.
struct Barrier {
  u64 state;

  u32 address() const { return shared_address(this); }

  void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Arrives once this thread's `cp_async` copies so far have landed. That alone would not publish its STORES.
  template <bool STORES = false>
  void arrive_after_copies() {
    if constexpr (STORES) {
      asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
      arrive();
    } else {
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
    }
  }

  void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank)) : "memory");
  }

  // The same, and whoever then returns from a PUBLISHED wait sees this thread's `store_in_block`.
  void publish_in_block(int rank) {
    u32 there = address_in_block(this, rank);
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(there) : "memory");
  }

  // Waits for the end of the phase with this number, of which only the parity counts. Phase -1 ended at the start.
  template <class Limit = Timeout, bool PUBLISHED = false>
  void wait(int phase) {
    if (has_ended<PUBLISHED>(phase)) return;
    for (Limit limit; !has_ended<PUBLISHED>(phase);) limit.poll();
  }

  // Whether `wait` would return at once.
  bool is_past(int phase) {
    u32 ended;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended) : "r"(address()), "r"(phase & 1) : "memory");
    return ended;
  }

  template <bool PUBLISHED>
  bool has_ended(int phase) {
    u32 ended;
    if constexpr (PUBLISHED) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
                   "  selp.u32 %0, 1, 0, p; }"
                   : "=r"(ended) : "r"(address()), "r"(phase & 1) : "memory");
    } else {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(ended) : "r"(address()), "r"(phase & 1) : "memory");
    }
    return ended;
  }
};

// Makes this thread's `init` visible to all that pass the next `sync_cluster_relaxed`.
inline void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
