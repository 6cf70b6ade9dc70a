// Copies one chunk's tokens from their sources' pools, each packet as soon as it is staged. A warp takes rows.
#include "token_rows.cuh"

struct Fetch {
  Peers peers;
  const int* starts;
  const int* token_of_dispatched;
  alignas(8) int first_packet;
  alignas(8) int end_packet;
  Element* inbound;
  alignas(8) int width;
};
static_assert(sizeof(Fetch) == 8 * ARGUMENT_WORDS);

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) fetch(const __grid_constant__ Fetch job) {
  const Peers& peers = job.peers;
  wait_for_earlier_kernel();
  u64 pass = peers.pass();
  for (int packet = job.first_packet + blockIdx.x; packet < job.end_packet; packet += gridDim.x) {
    int dispatched = job.starts[packet] + warp(), end = job.starts[packet + 1], source = peers.source_of(packet);
    if (dispatched >= end) continue;
    if (!peers.await(lane() == 0 ? peers.staged(peers.rank) + packet : nullptr, source, pass)) return;
    for (; dispatched < end; dispatched += WARPS) {
      const Element* token = peers.tokens<Element>(source) + (u64)job.token_of_dispatched[dispatched] * job.width;
      copy_row(job.inbound + (u64)dispatched * job.width, token, job.width);
    }
  }
}
