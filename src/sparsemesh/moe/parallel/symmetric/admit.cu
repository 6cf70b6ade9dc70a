// Reads from the sources the routing of the tokens that are dispatched to this destination. A block takes a packet.
#include "peers.cuh"

struct Admit {
  Peers peers;
  const int* starts;
  int* token_of_dispatched;
  int* groups;  // [capacity, top_k]: expert * chunks + chunk for this destination's experts, and else -1
  float* weights;
  alignas(8) int capacity;  // dispatched tokens
  alignas(8) int top_k;
  alignas(8) int local_experts;
  alignas(8) int chunks;
  alignas(8) int packets_per_chunk;  // after chunk 0, which has this rank's own
};
static_assert(sizeof(Admit) == 8 * ARGUMENT_WORDS);

extern "C" __global__ void __launch_bounds__(TILE) admit(const __grid_constant__ Admit job) {
  const Peers& peers = job.peers;
  wait_for_earlier_kernel();
  int packet = blockIdx.x, source = peers.source_of(packet), token = packet % peers.tiles * TILE + threadIdx.x;
  int dispatched = job.starts[packet], end = job.starts[packet + 1];

  int unused = job.starts[gridDim.x] * job.top_k + packet * TILE + threadIdx.x;
  for (; unused < job.capacity * job.top_k; unused += gridDim.x * TILE) job.groups[unused] = -1;
  if (dispatched == end) return;

  const int* experts = peers.experts(source) + token * job.top_k;
  const float* weights = peers.weights(source) + token * job.top_k;
  auto own_expert = [&](int choice) { return u32(experts[choice] - peers.rank * job.local_experts); };
  bool is_sent = source == peers.rank;
#pragma unroll 8
  for (int choice = 0; choice < job.top_k; ++choice) is_sent |= own_expert(choice) < job.local_experts;
  for (int earlier = 0; earlier < warp(); ++earlier) {
    dispatched += peers.counts(peers.rank)[packet * (TILE / 32) + earlier].tokens;
  }
  dispatched += __popc(__ballot_sync(ALL_LANES, is_sent) & ((1u << lane()) - 1));
  if (!is_sent || dispatched >= end) return;

  int chunk = source == peers.rank ? 0 : min(1 + (packet - peers.tiles) / job.packets_per_chunk, job.chunks - 1);
  job.token_of_dispatched[dispatched] = token;
#pragma unroll 4
  for (int choice = 0; choice < job.top_k; ++choice) {
    u32 expert = own_expert(choice);
    job.weights[dispatched * job.top_k + choice] = weights[choice];
    job.groups[dispatched * job.top_k + choice] = expert < job.local_experts ? int(expert) * job.chunks + chunk : -1;
  }
}
