// mbarriers. As on a GPU, a waiter knows a phase only by its parity, so one that falls two behind waits for ever.
#pragma once
#include "ptx.cuh"

struct Timeout {};
struct NoTimeout {};

struct Barrier {
  u64 number;

  Phases& phases(int rank) {
    u64 there = in_block(this, rank)->number;
    if (there >= blocks[rank].mbarriers.size()) fail("an mbarrier that is not initialised");
    return blocks[rank].mbarriers[there];
  }

  void init(int arrivals) { number = own_block().new_mbarrier(arrivals); }
  void count(int arrivals, int bytes, int rank = current->block) { phases(rank).count(arrivals, bytes); }

  void arrive() { count(1, 0); }
  void arrive_expecting(int bytes) { count(1, bytes); }
  template <bool STORES = false>
  void arrive_after_copies() { arrive(); }
  void arrive_in_block(int rank) { count(1, 0, rank); }
  void publish_in_block(int rank) { arrive_in_block(rank); }

  bool is_past(int phase) { return (phases(current->block).ended ^ phase) % 2; }

  template <class Limit = Timeout, bool PUBLISHED = false>
  void wait(int phase) {
    while (!is_past(phase)) phases(current->block).sleep();
  }
};

inline void fence_barrier_init() {}
