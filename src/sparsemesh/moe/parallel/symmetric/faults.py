"""What the kernels can find wrong, in the order of peers.cuh's `Fault`, and what the user is told."""

from collections.abc import Mapping, Sequence
from enum import IntEnum, auto

from sparsemesh.core.agreement import Terms, as_text, refusal


class Fault(IntEnum):
    """A fault's word holds this in its lowest byte, the rank to blame in the next, and then a detail."""

    refused = auto()
    too_many_tokens = auto()
    overflowed = auto()
    timed_out = auto()
    disagreed = auto()
    out_of_step = auto()
    abandoned = auto()


def describe(words: Sequence[int], rank: int, seconds: float, calls: Mapping[int, Terms], usual_rows: int) -> str:
    """`words` has each rank's first fault, or zero. `calls` are the terms that this rank has used, by digest."""
    word = words[rank] or next(filter(None, words))
    culprit, detail = word >> 8 & 0xFF, word >> 16
    own = ", ".join(f"{name}: {as_text(value)}" for name, value in calls.get(detail, {}).items())
    causes = {
        Fault.refused: refusal("ExpertParallel", culprit),
        Fault.too_many_tokens: f"rank {culprit} of the group had more tokens than max_tokens; raise max_tokens",
        Fault.overflowed: (
            f"the experts of rank {culprit} of the group got {detail} rows, which is more than there is room for; "
            f"raise capacity_factor above {detail / usual_rows:.2f}"
        ),
        Fault.timed_out: (
            f"rank {culprit} of the group did not answer in {seconds:g} s; if it is alive and makes the same calls, "
            "raise timeout"
        ),
        Fault.disagreed: (
            f"the ranks disagree on a call's sizes or dtypes: rank {culprit} of the group differs from "
            + (f"this one ({own})" if own and words[rank] else "another")
            + "; give ExpertParallel the same on every rank"
        ),
        Fault.out_of_step: (
            f"rank {culprit} of the group was in another call, or in the backward of one that had failed; every rank "
            "must run the same forwards and backwards, in the same order"
        ),
        Fault.abandoned: f"rank {culprit} of the group raised in the middle of a call; its own error says why",
    }
    return (
        f"ExpertParallel failed, and its results since then are NaN: {causes[Fault(word & 0xFF)]}. "
        "To go on, call .clear() on every rank, and drop this step's gradients"
    )
