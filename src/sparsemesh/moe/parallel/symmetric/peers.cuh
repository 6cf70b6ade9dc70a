// Every rank's pool as a kernel sees it, and waits on the peers that cannot hang.
//
// A **source** owns tokens, and a **destination** owns experts. A **packet** is what one tile of a source's tokens
// brings to one destination. A destination numbers its packets by source, from itself onwards, so no two start with
// the same peer.
//
// Ranks count their passes, forward and backward alike. A signal is the number of its pass, so none is ever reset.
#pragma once
#include "signals.cuh"

constexpr int MOST_RANKS = 32, TILE = 128;

enum Fault : u64 { REFUSED = 1, TOO_MANY_TOKENS, OVERFLOWED, TIMED_OUT, DISAGREED, OUT_OF_STEP, ABANDONED, KINDS };

// What a rank takes a pass to be. A forward has no ticket, and a backward has that of its forward.
struct Greeting {
  u64 terms;  // a digest of the call's sizes, or the Fault for which the rank refuses the call
  i64 ticket;
  i64 repeats;  // how many calls ago a reentrant checkpoint first ran this forward, or 0 if that is not known
};

// The start of a pool. Entry r of each array is written by rank r alone.
struct Control {
  u64 faults[MOST_RANKS];  // They stay until the host clears them, and end every wait.
  u64 arrivals[MOST_RANKS];
  Greeting greetings[2][MOST_RANKS];  // by the pass's parity
  u64 pass;
  u64 settled;  // the last pass whose results no later fault may spoil
};
static_assert(sizeof(Control) <= 2304);  // pool.py's `_CONTROL_BYTES`

// What 32 tokens bring to a destination.
struct Count {
  unsigned short tokens, slots;
};

// A token's destinations, and those of its choices that name an expert, as bits.
struct Reach {
  u32 dsts, choices;
};

inline int warp() { return threadIdx.x / 32; }
inline int lowest_bit(u32 bits) { return __popc(~bits & (bits - 1)); }

struct Peers {
  char* pools[MOST_RANKS];
  i64 patience;  // nanoseconds
  u64* alarm;    // the faults as the host sees them
  float* found_inf;
  u64 places[8];
  alignas(8) int rank;
  alignas(8) int ranks;
  alignas(8) int tiles;  // of the most tokens that a rank may have

  template <class Value>
  Value* in_pool(int owner, int place) const { return reinterpret_cast<Value*>(pools[owner] + places[place]); }

  Control& control(int owner) const { return *reinterpret_cast<Control*>(pools[owner]); }
  // Sources write these to a destination, by packet.
  Count* counts(int dst) const { return in_pool<Count>(dst, 0); }
  u64* staged(int dst) const { return in_pool<u64>(dst, 1); }
  // Destinations read these from a source, by token.
  int* experts(int source) const { return in_pool<int>(source, 2); }
  float* weights(int source) const { return in_pool<float>(source, 3); }
  template <class Number>
  Number* tokens(int source) const { return in_pool<Number>(source, 4); }
  // Destinations write these to a source: by packet, by slot, and by `sum_row`.
  u64* returned(int source) const { return in_pool<u64>(source, 5); }
  float* weight_gradients(int source) const { return in_pool<float>(source, 6); }
  template <class Number>
  Number* sums(int source) const { return in_pool<Number>(source, 7); }

  int distance(int dst, int source) const { return source - dst + (source < dst ? ranks : 0); }
  int packet(int dst, int source, int tile) const { return distance(dst, source) * tiles + tile; }
  int source_of(int packet) const { return (rank + packet / tiles) % ranks; }
  int sum_row(int dst, int source, int token) const { return (distance(dst, source) - 1) * tiles * TILE + token; }

  u64 pass() const { return control(rank).pass; }
  bool is_peer(int other) const { return other < ranks && other != rank; }

  // The rest is for whole warps.
  u64 fault_of_lane() const { return lane() < ranks ? observe(&control(rank).faults[lane()]) : 0; }
  bool has_failed() const { return __ballot_sync(ALL_LANES, fault_of_lane() != 0); }

  // Tells the host, and an optimizer on the device, of the faults that have got here.
  void sound_alarm() const {
    if (u64 fault = fault_of_lane()) alarm[lane()] = fault, *found_inf = 1;
  }

  // Tells every rank, this one too. Only a rank's first fault is kept.
  void fail(u64 kind, u64 culprit, u64 detail = 0) const {
    u64* there = &control(lane() < ranks ? lane() : rank).faults[rank];
    if (lane() < ranks && !observe(there)) publish(there, detail << 16 | culprit << 8 | kind);
    __syncwarp();
  }

  // Each lane names a signal and its sender, or null. False if they will never all come.
  bool await(const u64* signal, int sender, u64 pass) const {
    for (i64 waited = 0, last = 0;; back_off()) {
      u32 late = __ballot_sync(ALL_LANES, signal && observe(signal) < pass);
      __syncwarp();  // What one lane has acquired, all may read.
      if (!late) return true;
      if (has_failed()) return false;
      // A long gap between two looks is a suspended process, or a clock that was set, and not a late peer.
      i64 now = nanoseconds();
      if (u64(now - last) < 1'000'000'000) waited += now - last;
      last = now;
      if (__ballot_sync(ALL_LANES, waited > patience)) {
        fail(TIMED_OUT, from_lane(sender, lowest_bit(late)));
        return false;
      }
    }
  }

  // For what all destinations send back of one tile of this rank's tokens.
  bool await_return(int tile, u64 pass) const {
    return await(is_peer(lane()) ? returned(rank) + packet(lane(), rank, tile) : nullptr, lane(), pass);
  }
};
