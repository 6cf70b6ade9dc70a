// The gatherers' end of a ring of stages, each of which comes with a note on what it holds.
#pragma once
#include "pipeline_state.cuh"

constexpr int FILLERS = 128 + 1;  // the arrivals that fill a stage: each gatherer's copies, and the note

template <class Shared, class Note, int STAGES>
struct Filler {
  Shared& shared;
  PipelineState<STAGES> ring;

  template <class Copy>
  void fill(Note note, Copy copy) {
    int stage = ring.stage;
    shared.emptied[stage].wait(ring.phase - 1);
    if (threadIdx.x == 0) shared.notes[stage] = note, shared.filled[stage].arrive();
    copy(shared.stages[stage]);
    shared.filled[stage].arrive_after_copies();
    ring.advance();
  }

  // Only the gatherers' waits have a time limit, so they stay until the others have taken the last note.
  void finish(Note note) {
    PipelineState<STAGES> last = ring;
    fill(note, [](auto&) {});
    shared.emptied[last.stage].wait(last.phase);
  }
};
