// A role's place in a ring of stages.
#pragma once

// The stage that comes next, and the parity of how often the ring has gone round.
template <int STAGES>
struct StageRing {
  int stage = 0, phase = 0;

  void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};
