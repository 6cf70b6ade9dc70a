// The fibers' scheduler, and all else that is the same for every kernel. It is compiled once, and linked into each.
#include <memory>
#include <queue>
#include <random>

#include "ptx.cuh"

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

struct LowerRank {
  bool operator()(const Fiber* one, const Fiber* other) const { return one->rank < other->rank; }
};

static std::priority_queue<Fiber*, std::vector<Fiber*>, LowerRank> runnable;
static void* scheduler;
static const char* fault;
Fiber* current;
std::vector<SM> blocks;
Meeting cluster;
u32 first_block, grid_size, block_size;

static void suspend() { switch_stacks(&current->stack_pointer, scheduler); }

static void wake(std::vector<Fiber*>& waiting) {
  for (Fiber* fiber : waiting) runnable.push(fiber);
  waiting.clear();
}

void fail(const char* what) {
  fault = what;
  suspend();
}

void Pending::push_back(std::function<void()> work) { queued.push_back(std::move(work)); }

void Pending::finish(size_t left) {
  for (size_t at = 0; at + left < queued.size(); ++at) queued[at]();
  queued.erase(queued.begin(), queued.end() - left);
}

unsigned Meeting::arrive() {
  if (++arrived < expected) return phase;
  wake(waiting);
  arrived = 0;
  return phase++;
}

void Meeting::wait(unsigned arrived_in) {
  phase == arrived_in ? waiting.push_back(current) : runnable.push(current);
  suspend();
}

u64 SM::new_mbarrier(int arrivals) {
  mbarriers.push_back({arrivals, arrivals});
  return mbarriers.size() - 1;
}

void Phases::count(int arrivals, int more_bytes) {
  pending -= arrivals, bytes += more_bytes;
  if (pending < 0) fail("too many arrivals in one phase");
  if (pending || bytes) return;
  pending = expected, ++ended;
  wake(waiting);
  runnable.push(current), suspend();  // Whoever was woken may overtake this thread.
}

void Phases::sleep() { waiting.push_back(current), suspend(); }

const u32* exchange(u32 value) {
  Warp& warp = own_block().warps[current->thread / 32];
  u32* values = warp.values[warp.barrier.phase % 2];
  values[lane()] = value;
  warp.barrier.wait(warp.barrier.arrive());
  return values;
}

constexpr size_t STACK_WORDS = 2056, SAVED_REGISTERS = 6;

// Runs until no fiber can. `body` must end by suspending.
static void run_fibers(std::vector<Fiber>& fibers, void** stacks, void (*body)()) {
  runnable = {};
  for (size_t at = 0; at < fibers.size(); ++at) {
    void** entry = &stacks[(at + 1) * STACK_WORDS - 2];  // aligned as after a call
    *entry = reinterpret_cast<void*>(body);
    fibers[at].stack_pointer = entry - SAVED_REGISTERS;
    stacks[at * STACK_WORDS] = stacks;  // A fiber that runs out of stack is likely to overwrite this.
    runnable.push(&fibers[at]);
  }
  while (!runnable.empty() && !fault) {
    current = runnable.top();
    runnable.pop();
    switch_stacks(&scheduler, current->stack_pointer);
  }
  for (size_t at = 0; at < fibers.size(); ++at) {
    if (stacks[at * STACK_WORDS] != stacks) fault = "the emulator's STACK_WORDS is too small";
  }
}

const char* run_clusters(void (*kernel)(), u32 block_count, u32 cluster_size, u32 threads, u32 shared_bytes, u32 seed) {
  static void (*body)();
  body = kernel, grid_size = block_count, block_size = threads, fault = nullptr;
  std::mt19937 random(seed);
  auto stacks = std::make_unique_for_overwrite<void*[]>(cluster_size * threads * STACK_WORDS);
  for (first_block = 0; first_block < block_count && !fault; first_block += cluster_size) {
    blocks.assign(cluster_size, {.barrier = {threads}});
    cluster = {block_size * cluster_size};
    std::vector<Fiber> fibers;
    for (u32 block = 0; block < cluster_size; ++block) {
      std::generate_n(std::back_inserter(blocks[block].shared), shared_bytes / 4, std::ref(random));
      u64 block_rank = random() % 0x10000, warp_rank = 0;
      for (u32 thread = 0; thread < block_size; ++thread) {
        if (thread % 32 == 0) warp_rank = random() % 0x10000;
        fibers.push_back({.rank = block_rank << 48 | warp_rank << 32 | random(), .block = block, .thread = thread});
      }
    }
    run_fibers(fibers, stacks.get(), [] {
      ++own_block().started;
      body();
      ++own_block().exited;
      suspend();
    });
    for (auto& block : blocks) {
      if (!fault && block.exited < block_size) fault = "a deadlock";
    }
  }
  return fault;
}
