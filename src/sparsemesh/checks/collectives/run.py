"""The check as a whole job: each rank writes its file, and tells whoever watches it how far it has come."""

from pathlib import Path

import torch.distributed as dist

from sparsemesh.checks.collectives.checker import check_collectives
from sparsemesh.checks.collectives.files import row_writer
from sparsemesh.checks.collectives.rows import Report, Row
from sparsemesh.core.launch import Outcome, Rank, RankError


def watched_check(folder: Path, rank: Rank) -> None:
    """A rank's body: check the default group, and write this rank's file in `folder`."""
    with row_writer(folder, dist.get_rank()) as write:

        def keep(row: Row) -> None:
            write(row)
            rank.tell(row._replace(actual="", expected=""))  # The summary has no use for the values.

        report = check_collectives(device=rank.device, on_start=rank.begin, on_row=keep)
    if not report.complete:
        raise RankError(report.rows[-1].note)


def reports_of(outcome: Outcome) -> list[Report]:
    """Each rank's report, from the rows that `watched_check` told."""
    return [Report(rank, tuple(rows), complete=outcome.fault is None) for rank, rows in enumerate(outcome.told)]
