// A producer's or consumer's place in a pipeline of stages, and the order of two consumers.
#pragma once
#include "barrier.cuh"

// The stage that comes next, and the parity of how often all stages have been used.
template <int STAGES>
struct PipelineState {
  int stage = 0, phase = 0;

  void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

// One arrival for the whole warp, once all its lanes are here.
inline void arrive_as_warp(Barrier& barrier) {
  __syncwarp();
  if (lane() == 0) barrier.arrive();
}

// Makes two warpgroups alternate at the tensor cores, from the first on. Left to themselves, both could issue MMAs at
// once, and then both leave the cores idle.
struct PingPong {
  Barrier issued[2];

  void init() { issued[0].init(4), issued[1].init(4); }
  // `turn` counts the warpgroup's own.
  void wait(int group, int turn) { issued[1 - group].wait<NoTimeout>(turn + group - 1); }
  void pass(int group) {
    if (lane() == 0) issued[group].arrive();
  }
};
