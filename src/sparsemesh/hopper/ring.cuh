// A role's place in a ring of stages, and two roles that take turns.
#pragma once
#include "barrier.cuh"

// The stage that comes next, and the parity of how often the ring has gone round.
template <int STAGES>
struct StageRing {
  int stage = 0, phase = 0;

  void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

// Two warpgroups' turns at the tensor cores, from the first on. Left to themselves, both could multiply at once, and
// then both leave the cores idle.
struct Turns {
  Barrier issued[2];

  void init() { issued[0].init(4), issued[1].init(4); }
  // `turn` counts the warpgroup's own.
  void wait(int group, int turn) { issued[1 - group].wait<WatchedByOthers>(turn + group - 1); }
  void pass(int group) {
    if (lane() == 0) issued[group].arrive();
  }
};
