"""All ranks' reports as one result."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sparsemesh.checks.collectives.contracts import CONTRACTS
from sparsemesh.checks.collectives.rows import Report, Status

NOT_RUN = "not run"


class Notice(NamedTuple):
    """A contract that failed, is a hazard or is unsupported, with what each rank that found it so has to say."""

    status: Status
    contract: str
    notes: dict[int, str]


class Summary(NamedTuple):
    """The verdict on a group."""

    passed: bool
    counts: dict[str, dict[str, int]]
    """For each operation, the rows of each status and those that were not run, over all ranks."""
    notices: list[Notice]
    """Failures first."""


def summarize(reports: Sequence[Report]) -> Summary:
    """Sum up one report from each rank. A rank that was cut short gives the rows that it had."""
    rows = [row for report in reports for row in report.rows]
    found = Counter((row.operation, row.status) for row in rows)
    counts = {}
    for operation, contracts in Counter(contract.operation for contract in CONTRACTS).items():
        ran = {status.value: found[operation, status] for status in Status}
        counts[operation] = ran | {NOT_RUN: contracts * len(reports) - sum(ran.values())}
    notices = []
    for status in (Status.failed, Status.hazard, Status.unsupported):
        notes: dict[str, dict[int, str]] = {contract.name: {} for contract in CONTRACTS}
        for row in rows:
            if row.status == status:
                notes[row.contract][row.rank] = row.note
        notices += [Notice(status, contract, by_rank) for contract, by_rank in notes.items() if by_rank]
    return Summary(bool(reports) and all(report.passed for report in reports), counts, notices)
