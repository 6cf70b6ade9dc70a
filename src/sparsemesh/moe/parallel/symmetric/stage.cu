// Copies a source's tokens into its pool, and signals each tile to all peers. A block takes tiles, and a warp rows.
#include "token_rows.cuh"

struct Stage {
  Peers peers;
  const Element* own;
  alignas(8) int tokens;
  alignas(8) int width;
};
static_assert(sizeof(Stage) == 8 * ARGUMENT_WORDS);

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) stage(const __grid_constant__ Stage job) {
  const Peers& peers = job.peers;
  wait_for_earlier_kernel();
  // After a failure a destination may still be reading the last pass's tokens. It must not be given this one's.
  int tokens = peers.has_failed() ? 0 : job.tokens;
  for (int tile = blockIdx.x; tile * TILE < job.tokens; tile += gridDim.x) {
    for (int token = tile * TILE + warp(); token < min((tile + 1) * TILE, tokens); token += WARPS) {
      u64 place = (u64)token * job.width;
      copy_row(peers.tokens<Element>(peers.rank) + place, job.own + place, job.width);
    }
    __syncthreads();
    if (warp() == 0 && !peers.has_failed() && peers.is_peer(lane())) {
      publish(peers.staged(lane()) + peers.packet(lane(), peers.rank, tile), peers.pass());
    }
  }
}
