// Opens a pass. One warp waits until every rank has come to the same call, and in forward lays out what will arrive.
//
// A rank comes here only after its last pass has ended. So once all have, the pools' tokens and sums are free again.
#include "peers.cuh"

struct Meet {
  Peers peers;
  u64 terms;
  i64* ticket;  // Forward writes it, and backward shows it. It is negative after a failure, and null in a refusal.
  int* starts;  // [packets + 1]: where each packet's dispatched tokens go. It is null but in forward.
  i64 rows;     // the slots that there is room for
  i64 repeats;
};
static_assert(sizeof(Meet) == 8 * ARGUMENT_WORDS);

inline bool greet(const Peers& peers, Greeting own, u64 pass) {
  bool is_rank = lane() < peers.ranks;
  if (is_rank) peers.control(lane()).greetings[pass % 2][peers.rank] = own;
  if (peers.is_peer(lane())) publish(&peers.control(lane()).arrivals[peers.rank], pass);
  Control& control = peers.control(peers.rank);
  if (!peers.await(peers.is_peer(lane()) ? &control.arrivals[lane()] : nullptr, lane(), pass)) return false;

  Greeting other = is_rank ? control.greetings[pass % 2][lane()] : own;
  u32 refusing = __ballot_sync(ALL_LANES, other.terms < KINDS);
  bool repeats_another = own.repeats && other.repeats && other.repeats != own.repeats;
  u32 astray = __ballot_sync(ALL_LANES, other.ticket != own.ticket || other.ticket < 0 || repeats_another);
  u32 disagreeing = __ballot_sync(ALL_LANES, other.terms != own.terms);
  if (refusing == ALL_LANES) return false;  // Each rank has raised an error of its own, and they are still in step.
  if (refusing) peers.fail(from_lane(u32(other.terms), lowest_bit(refusing)), lowest_bit(refusing));
  else if (astray) peers.fail(OUT_OF_STEP, lowest_bit(astray));
  else if (disagreeing) peers.fail(DISAGREED, lowest_bit(disagreeing), own.terms);
  return !(refusing | astray | disagreeing);
}

// Each lane takes a run of packets. Whatever has gone wrong, no dispatched token is laid out that there is no room for.
inline bool lay_out(const Meet& job, bool is_sound) {
  const Peers& peers = job.peers;
  int packets = peers.ranks * peers.tiles, each = ceil_div(packets, 32);
  int first = min(lane() * each, packets), end = min(first + each, packets);
  const Count* counts = peers.counts(peers.rank);
  u32 tokens = 0, slots = 0;
#pragma unroll 16
  for (int at = first * (TILE / 32); at < end * (TILE / 32); ++at) {
    tokens += counts[at].tokens, slots += counts[at].slots;
  }
  slots = __reduce_add_sync(ALL_LANES, slots);
  if (is_sound && slots > job.rows) peers.fail(OVERFLOWED, peers.rank, slots), is_sound = false;

  u32 through = tokens;
  for (int distance = 1; distance < 32; distance *= 2) {
    u32 below = __shfl_up_sync(ALL_LANES, through, distance);
    if (lane() >= distance) through += below;
  }
  if (lane() == 0) job.starts[0] = 0;
  tokens = through - tokens;
#pragma unroll 4
  for (int packet = first; packet < end; ++packet) {
    for (int at = 0; at < TILE / 32; ++at) tokens += counts[packet * (TILE / 32) + at].tokens;
    job.starts[packet + 1] = is_sound ? tokens : 0;
  }
  return is_sound;
}

extern "C" __global__ void __launch_bounds__(32) meet(const __grid_constant__ Meet job) {
  const Peers& peers = job.peers;
  wait_for_earlier_kernel();
  if (job.terms == ABANDONED) return peers.fail(ABANDONED, peers.rank);  // The peers may be past their `meet`.
  u64 pass = peers.pass() + 1;
  Greeting own{job.terms, job.ticket && !job.starts ? *job.ticket : 0, job.repeats};
  bool is_sound = !peers.has_failed() && greet(peers, own, pass);
  if (job.starts) is_sound = lay_out(job, is_sound);
  if (!is_sound) peers.sound_alarm();
  __syncwarp();
  if (lane() == 0) peers.control(peers.rank).pass = pass;
  if (lane() == 0 && job.starts) *job.ticket = is_sound ? i64(pass) : -1;
}
