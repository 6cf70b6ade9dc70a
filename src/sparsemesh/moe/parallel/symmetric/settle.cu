// Decides whether a backward has succeeded on this rank, while its weight gradients are still being computed.
//
// So the host can wait for the outcome and still have work queued. A warp takes tiles.
#include "peers.cuh"

struct Settle {
  Peers peers;
};
static_assert(sizeof(Settle) == 8 * ARGUMENT_WORDS);

extern "C" __global__ void __launch_bounds__(32 * WARPS) settle(const __grid_constant__ Settle job) {
  const Peers& peers = job.peers;
  wait_for_earlier_kernel();
  u64 pass = peers.pass();
  for (int tile = warp(); tile < peers.tiles; tile += WARPS) {
    if (!peers.await_return(tile, pass)) break;
  }
  __syncthreads();
  if (warp() != 0) return;
  if (peers.has_failed()) return peers.sound_alarm();
  if (lane() == 0) peers.control(peers.rank).settled = pass;
}
