// Ends a pass. For each token, adds what the destinations have sent back to its rows on this rank. A warp takes tokens.
//
// It waits for every packet, even past the last token. Once it ends, no destination reads this rank's routing.
#include "token_rows.cuh"

struct Collect {
  Peers peers;
  Results results;
  const Reach* reaches;
  alignas(8) int tokens;
  Out* out;                  // null with the results' rows
  Weight* weight_gradients;  // null with the results'
  // These hear of a failure: forward's ticket, and the parameters' gradients.
  i64* ticket;
  u32* gradients[GRADIENTS];
};
static_assert(sizeof(Collect) == 8 * ARGUMENT_WORDS && GRADIENTS <= 32);

inline void add_up(const Collect& job, int token) {
  const Peers& peers = job.peers;
  const Results& results = job.results;
  Reach reach = job.reaches[token];
  int row = results.row_of(token), slot = token * results.top_k + lane();
  float weight = results.weight_of(token);
  if (job.weight_gradients && lane() < results.top_k) {
    const float* found = row >= 0 ? results.weight_gradients + row : peers.weight_gradients(peers.rank) + slot;
    job.weight_gradients[slot] = rounded<Weight>(reach.choices >> lane() & 1 ? *found : 0);
  }
  int sum_row = lane() != peers.rank && reach.dsts >> lane() & 1 ? peers.sum_row(lane(), peers.rank, token) : -1;
  for (int first = 0; job.out && first < results.width; first += Sum::SPAN) {
    Sum sum(first, results.width);
    sum.add(results.rows, row, weight);
    sum.add(peers.sums<Element>(peers.rank), sum_row, 1);
    sum.store(job.out + (u64)token * results.width);
  }
}

// All ones are a NaN in every format.
template <class Number>
void spoil(Number* values, int count) {
  auto halves = reinterpret_cast<unsigned short*>(values);
  for (int at = lane(); at < count * sizeof(Number) / 2; at += 32) halves[at] = 0xffff;
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, 1) collect(const __grid_constant__ Collect job) {
  const Peers& peers = job.peers;
  wait_for_earlier_kernel();
  u64 pass = peers.pass();
  int token = blockIdx.x * WARPS + warp(), step = gridDim.x * WARPS, end = peers.tiles * TILE;
  bool is_sound = !peers.has_failed() || peers.control(peers.rank).settled == pass;
  for (; is_sound && token < end; token += step) {
    if (!peers.await_return(token / TILE, pass)) break;
    if (token < job.tokens) add_up(job, token);
  }
  if (token >= end) return;

  for (; token < job.tokens; token += step) {
    if (job.out) spoil(job.out + (u64)token * job.results.width, job.results.width);
    if (job.weight_gradients) spoil(job.weight_gradients + token * job.results.top_k, job.results.top_k);
  }
  peers.sound_alarm();
  if (job.ticket) *job.ticket = -1;
  if (lane() < GRADIENTS && job.gradients[lane()]) *job.gradients[lane()] = 0xffffffff;
}
