// Reads from the sources the routing of the tokens that will visit this host. A block takes a parcel.
#include "peers.cuh"

struct Admit {
  Peers peers;
  const int* starts;
  int* token_of_visit;
  int* groups;  // [room, top_k]: expert * waves + wave for this host's experts, and else -1
  float* weights;
  alignas(8) int room;  // visits
  alignas(8) int top_k;
  alignas(8) int share;
  alignas(8) int waves;
  alignas(8) int parcels_a_wave;  // after wave 0, which has this rank's own
};
static_assert(sizeof(Admit) == 8 * ARGUMENT_WORDS);

extern "C" __global__ void __launch_bounds__(TILE) admit(const __grid_constant__ Admit job) {
  const Peers& peers = job.peers;
  wait_for_earlier_kernel();
  int parcel = blockIdx.x, source = peers.source_of(parcel), token = parcel % peers.tiles * TILE + threadIdx.x;
  int visit = job.starts[parcel], end = job.starts[parcel + 1];

  int unused = job.starts[gridDim.x] * job.top_k + parcel * TILE + threadIdx.x;
  for (; unused < job.room * job.top_k; unused += gridDim.x * TILE) job.groups[unused] = -1;
  if (visit == end) return;

  const int* experts = peers.experts(source) + token * job.top_k;
  const float* weights = peers.weights(source) + token * job.top_k;
  auto own_expert = [&](int choice) { return u32(experts[choice] - peers.rank * job.share); };
  bool visits = source == peers.rank;
#pragma unroll 8
  for (int choice = 0; choice < job.top_k; ++choice) visits |= own_expert(choice) < job.share;
  for (int earlier = 0; earlier < warp(); ++earlier) {
    visit += peers.counts(peers.rank)[parcel * (TILE / 32) + earlier].visits;
  }
  visit += __popc(__ballot_sync(ALL_LANES, visits) & ((1u << lane()) - 1));
  if (!visits || visit >= end) return;

  int wave = source == peers.rank ? 0 : min(1 + (parcel - peers.tiles) / job.parcels_a_wave, job.waves - 1);
  job.token_of_visit[visit] = token;
#pragma unroll 4
  for (int choice = 0; choice < job.top_k; ++choice) {
    u32 expert = own_expert(choice);
    job.weights[visit * job.top_k + choice] = weights[choice];
    job.groups[visit * job.top_k + choice] = expert < job.share ? int(expert) * job.waves + wave : -1;
  }
}
