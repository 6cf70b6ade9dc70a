// The threads of one cluster, as fibers of one x86-64 thread.
//
// The runnable fiber of the highest rank runs until it has to wait. Ranks are drawn at random for blocks, then warps,
// then lanes. So some block, warp and lane always gets as far ahead of the others as the barriers allow.
#pragma once
#include <cstdint>
#include <functional>
#include <vector>

// What a thread has started, and is only done once it waits for it.
struct Pending {
  std::vector<std::function<void()>> queued;

  void push_back(std::function<void()> work);
  void finish(size_t left = 0);
};

struct Fiber {
  void* stack_pointer;
  uint64_t rank;
  unsigned block, thread, cluster_phase;
  Pending mmas, stores;
  size_t committed, last_group;  // of the MMAs
  Pending loads;
  std::vector<size_t> load_groups;  // how many of them each group has
  size_t grouped_loads;
};

extern Fiber* current;

void fail(const char* what);

struct Meeting {
  unsigned expected, arrived = 0, phase = 0;
  std::vector<Fiber*> waiting;

  unsigned arrive();
  void wait(unsigned arrived_in);
};
