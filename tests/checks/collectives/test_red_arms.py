"""Planted faults are caught by the right contract, and decoded. One set of four ranks meets them all."""

from collections import defaultdict

import pytest
from faulty_collectives import every_arm

from sparsemesh.checks.collectives import Status
from sparsemesh.checks.collectives.summary import NOT_RUN, summarize
from sparsemesh.core.launch import plan_job, run_ranks


@pytest.fixture(scope="module")
def arms():
    with run_ranks(plan_job("gloo", 4), every_arm) as outcome:
        assert outcome.fault is None
    reports = defaultdict(list)
    for told in outcome.told:
        for name, report in told:
            reports[name].append(report)
    return reports


def failures(reports):
    summary = summarize(reports)
    failed = {contract: notes for status, contract, notes in summary.notices if status == Status.failed}
    assert summary.passed == (not failed)
    return failed


# The parts share one test, since a parallel run would start the ranks anew for each test.
def test_every_planted_fault(arms):
    for part in PARTS:
        part(arms)


def swapped_chunks(arms):
    failed = failures(arms["swapped chunks"])
    assert len(failed) == 9
    for contract, notes in failed.items():
        assert contract.startswith("all_to_all (equal splits")
        assert notes.keys() == {1, 2}
        assert notes[2].startswith("rank 2 got rank 3's chunk for rank 1 in place of rank 3's chunk for rank 2;")
    assert failed["all_to_all (equal splits, int64)"][2].endswith("7 of 28 values are wrong, the first at 21")
    rows = arms["swapped chunks"][2].rows
    large = next(row for row in rows if row.status == Status.failed and "3 MiB" in row.variant)
    first_wrong = 3 * int(large.shape) // 4
    assert large.actual != large.expected
    assert all(cell.startswith("sha256:") and f";[{first_wrong}]=" in cell for cell in (large.actual, large.expected))


def swapped_splits(arms):
    failed = failures(arms["swapped splits"])
    assert all(contract.startswith("all_to_all (uneven splits") for contract in failed)
    assert failed["all_to_all (uneven splits, int64)"].keys() == {0, 1, 2, 3}
    assert failed["all_to_all (uneven splits, int64)"][1].startswith("rank 1 got rank 1's chunk for rank 2 in place of")
    assert "all_to_all (uneven splits, a rank receives nothing, int64)" in failed


def dropped_term(arms):
    failed = failures(arms["dropped term"])
    assert all(contract.startswith("all_reduce (") for contract in failed)
    for dtype in ("bfloat16", "float16", "float32", "int32", "int64", "uint8"):
        for rank in range(4):
            assert f"rank {rank} got the sum without rank 1's term;" in failed[f"all_reduce (sum, {dtype})"][rank]


def stale_data(arms):
    failed = failures(arms["stale data"])
    assert all(contract.startswith("all_gather (into one tensor") for contract in failed)
    note = failed["all_gather (into one tensor, again in the same buffers, int64)"][0]
    assert note == "rank 0 got stale data: the result of all_gather (into one tensor, int64)"


def subtler_faults(arms):
    assert "reduce_scatter (sum, int64)" in failures(arms["strided chunks"])
    assert "beside a buffer" in failures(arms["overrun"])["scatter (middle root, uint8)"][1]
    early = failures(arms["early handle"])
    assert len(early) == 1
    assert all("async" in contract and "got nothing" in notes[0] for contract, notes in early.items())
    reordered = failures(arms["reordered"])
    assert all("message order" in contract for contract in reordered)
    assert "got rank 0's chunk for rank 1 from position 28 in" in reordered["send_recv (message order, int64)"][1]
    accepted = failures(arms["any root"])
    assert accepted["invalid_root (broadcast on every rank, int64)"][0].startswith("rank 0 accepted 4 as a root")


def barriers(arms):
    notes = [note for notes in failures(arms["no barrier"]).values() for note in notes.values()]
    assert any(note.endswith("left the barrier before rank 0 had entered it") for note in notes)
    assert any(note.endswith("left the barrier before rank 3 had entered it") for note in notes)


def refusals_and_errors(arms):
    refused = summarize(arms["refusal"])
    assert (refused.passed, refused.counts["gather"]["passed"]) == (True, 0)
    assert refused.counts["gather"]["unsupported"] == refused.counts["scatter"]["passed"] > 0
    assert failures(arms["error"])["gather (middle root, bfloat16)"][3] == "RuntimeError: the link is down"
    assert not any(report.complete for report in arms["error"])
    assert summarize(arms["error"]).counts["scatter"][NOT_RUN] == sum(refused.counts["scatter"].values())
    assert all("not timed" in message for message in arms["wrong bench"])
    assert len(arms["wrong bench"]) == 4


def groups_that_are_not_the_world(arms):
    assert [(report.rank, report.passed) for report in arms["mesh"]] == [(0, True), (0, True), (1, True), (1, True)]
    assert all("even and odd" in row.variant for row in arms["mesh"][0].rows if "every rank of the job" in row.note)
    assert "mesh of 2 dimensions" in arms["whole mesh"][0]
    assert ("does not include rank 0" in arms["outsider"][0], arms["outsider"][3].passed) == (True, True)
    assert "got str" in arms["not a group"][0]


PARTS = (
    swapped_chunks,
    swapped_splits,
    dropped_term,
    stale_data,
    subtler_faults,
    barriers,
    refusals_and_errors,
    groups_that_are_not_the_world,
)
