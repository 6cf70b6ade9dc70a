// The threads of one cluster, as fibers of one x86-64 thread.
//
// The runnable fiber of the highest rank runs until it has to wait. Ranks are drawn at random for blocks, then warps,
// then lanes. So some block, warp and lane always gets as far ahead of the others as the barriers allow.
#pragma once
#include <cstdint>
#include <functional>
#include <memory>
#include <queue>
#include <vector>

extern "C" void switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
  switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
  .popsection
)");

// What a thread has started, and is only done once it waits for it.
struct Pending : std::vector<std::function<void()>> {
  void finish(size_t left = 0) {
    for (size_t at = 0; at + left < size(); ++at) (*this)[at]();
    erase(begin(), end() - left);
  }
};

struct Fiber {
  void* stack_pointer;
  uint64_t rank;
  unsigned block, thread, cluster_phase;
  Pending mmas, stores;
  size_t committed, last_group;  // of the MMAs
};

struct LowerRank {
  bool operator()(const Fiber* one, const Fiber* other) const { return one->rank < other->rank; }
};

static std::priority_queue<Fiber*, std::vector<Fiber*>, LowerRank> runnable;
static Fiber* current;
static void* scheduler;
static const char* fault;

inline void suspend() { switch_stacks(&current->stack_pointer, scheduler); }

inline void fail(const char* what) {
  fault = what;
  suspend();
}

struct Meeting {
  unsigned expected, arrived = 0, phase = 0;
  std::vector<Fiber*> waiting;

  unsigned arrive() {
    if (++arrived < expected) return phase;
    for (Fiber* fiber : waiting) runnable.push(fiber);
    waiting.clear();
    arrived = 0;
    return phase++;
  }

  void wait(unsigned arrived_in) {
    phase == arrived_in ? waiting.push_back(current) : runnable.push(current);
    suspend();
  }
};

// Runs until no fiber can. `body` must end by suspending.
inline void run_fibers(std::vector<Fiber>& fibers, void (*body)()) {
  constexpr size_t STACK_WORDS = 2056, SAVED_REGISTERS = 6;
  auto stacks = std::make_unique_for_overwrite<void*[]>(fibers.size() * STACK_WORDS);
  runnable = {};
  for (size_t at = 0; at < fibers.size(); ++at) {
    void** entry = &stacks[(at + 1) * STACK_WORDS - 2];  // aligned as after a call
    *entry = reinterpret_cast<void*>(body);
    fibers[at].stack_pointer = entry - SAVED_REGISTERS;
    runnable.push(&fibers[at]);
  }
  while (!runnable.empty() && !fault) {
    current = runnable.top();
    runnable.pop();
    switch_stacks(&scheduler, current->stack_pointer);
  }
}
