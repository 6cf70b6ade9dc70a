// Copies one wave's visiting tokens from their sources' pools, each parcel as soon as it is staged. A warp takes rows.
#include "token_rows.cuh"

struct Fetch {
  Peers peers;
  const int* starts;
  const int* token_of_visit;
  alignas(8) int first_parcel;
  alignas(8) int end_parcel;
  Element* inbound;
  alignas(8) int width;
};
static_assert(sizeof(Fetch) == 8 * ARGUMENT_WORDS);

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) fetch(const __grid_constant__ Fetch job) {
  const Peers& peers = job.peers;
  wait_for_earlier_kernel();
  u64 pass = peers.pass();
  for (int parcel = job.first_parcel + blockIdx.x; parcel < job.end_parcel; parcel += gridDim.x) {
    int visit = job.starts[parcel] + warp(), end = job.starts[parcel + 1], source = peers.source_of(parcel);
    if (visit >= end) continue;
    if (!peers.await(lane() == 0 ? peers.staged(peers.rank) + parcel : nullptr, source, pass)) return;
    for (; visit < end; visit += WARPS) {
      const Element* token = peers.tokens<Element>(source) + (u64)job.token_of_visit[visit] * job.width;
      copy_row(job.inbound + (u64)visit * job.width, token, job.width);
    }
  }
}
