// The producers' end of a pipeline, in which each stage comes with an info on what it holds.
#pragma once
#include "pipeline_state.cuh"

constexpr int PRODUCER_ARRIVALS = 128 + 1;  // the arrivals that fill a stage: each thread's copies, and the info

template <class Shared, class StageInfo, int STAGES>
struct Producer {
  Shared& shared;
  PipelineState<STAGES> state;

  template <class Copy>
  void fill(StageInfo info, Copy copy) {
    int stage = state.stage;
    shared.empty[stage].wait(state.phase - 1);
    if (threadIdx.x == 0) shared.infos[stage] = info, shared.full[stage].arrive();
    copy(shared.stages[stage]);
    shared.full[stage].arrive_after_copies();
    state.advance();
  }

  // Only the producers' waits have a time limit, so they stay until the others have taken the last info.
  void finish(StageInfo info) {
    PipelineState<STAGES> last = state;
    fill(info, [](auto&) {});
    shared.empty[last.stage].wait(last.phase);
  }
};
