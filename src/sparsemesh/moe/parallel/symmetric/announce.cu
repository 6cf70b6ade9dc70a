// Puts a source's routing where destinations can read it, and tells each how much to expect. A thread takes a token.
#include "numbers.cuh"
#include "peers.cuh"

struct Announce {
  Peers peers;
  const Index* indices;
  const Weight* weights;
  Reach* reaches;
  alignas(8) int tokens;
  alignas(8) int top_k;
  alignas(8) int local_experts;  // experts on each rank
};
static_assert(sizeof(Announce) == 8 * ARGUMENT_WORDS);

extern "C" __global__ void __launch_bounds__(TILE) announce(const __grid_constant__ Announce job) {
  const Peers& peers = job.peers;
  wait_for_earlier_kernel();
  // After a failure this rank waits for nobody, so a destination may still be reading the last call's routing.
  if (peers.has_failed()) return;

  int token = blockIdx.x * TILE + threadIdx.x, slots = 0;
  Reach reach{};
#pragma unroll 4
  for (int choice = 0; choice < job.top_k; ++choice) {
    int slot = token * job.top_k + choice;
    Index index = token < job.tokens ? job.indices[slot] : -1;
    bool is_routed = 0 <= index && index < job.local_experts * peers.ranks;
    int dst = is_routed ? int(index) / job.local_experts : -1;
    peers.experts(peers.rank)[slot] = is_routed ? index : -1;
    peers.weights(peers.rank)[slot] = is_routed ? (float)job.weights[slot] : 0;
    if (is_routed) reach.dsts |= 1u << dst, reach.choices |= 1u << choice;
    for (int each = 0; each < peers.ranks; ++each) {
      int count = __popc(__ballot_sync(ALL_LANES, dst == each));
      if (lane() == each) slots += count;
    }
  }
  if (token < job.tokens) job.reaches[token] = reach;

  for (int dst = 0; dst < peers.ranks; ++dst) {
    // All of a rank's own tokens stay with it, in their places, whatever they choose.
    bool is_sent = dst == peers.rank ? token < job.tokens : reach.dsts >> dst & 1;
    Count count{(unsigned short)__popc(__ballot_sync(ALL_LANES, is_sent)), (unsigned short)slots};
    if (lane() == dst) peers.counts(dst)[peers.packet(dst, peers.rank, blockIdx.x) * (TILE / 32) + warp()] = count;
  }
}
