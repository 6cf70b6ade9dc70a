// Sums each token's rows straight into its source's pool, and signals each packet of a chunk. A warp takes tokens.
#include "token_rows.cuh"

struct SendBack {
  Peers peers;
  const int* starts;
  const int* token_of_dispatched;
  alignas(8) int first_packet;
  alignas(8) int end_packet;
  Results results;
};
static_assert(sizeof(SendBack) == 8 * ARGUMENT_WORDS);

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) send_back(const __grid_constant__ SendBack job) {
  const Peers& peers = job.peers;
  const Results& results = job.results;
  wait_for_earlier_kernel();
  // After a failure a source may still be reading the last pass's sums.
  bool is_sound = !peers.has_failed();
  for (int packet = job.first_packet + blockIdx.x; packet < job.end_packet; packet += gridDim.x) {
    int source = peers.source_of(packet), end = is_sound ? job.starts[packet + 1] : 0;
    for (int dispatched = job.starts[packet] + warp(); dispatched < end; dispatched += WARPS) {
      int token = job.token_of_dispatched[dispatched], row = results.row_of(dispatched);
      float weight = results.weight_of(dispatched);
      // On a few SMs this kernel waits for memory, and would do so for each row and span in turn.
      if (results.rows && row >= 0) prefetch(results.rows + (u64)row * results.width, results.width * sizeof(Element));
      if (results.weight_gradients && row >= 0) {
        peers.weight_gradients(source)[token * results.top_k + lane()] = results.weight_gradients[row];
      }
      Element* home = peers.sums<Element>(source) + (u64)peers.sum_row(peers.rank, source, token) * results.width;
      for (int first = 0; results.rows && first < results.width; first += Sum::SPAN) {
        Sum sum(first, results.width);
        sum.add(results.rows, row, weight);
        sum.store(home);
      }
    }
    __syncthreads();
    // Empty packets are signalled too, and spoilt ones never: a source that gets all its signals has right sums.
    if (warp() == 0 && !peers.has_failed() && lane() == 0) publish(peers.returned(source) + packet, peers.pass());
  }
}
