"""The check as a whole job: each rank writes its file, and tells whoever watches it how far it has come."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from sparsemesh.checks.collectives.checker import check_collectives
from sparsemesh.checks.collectives.files import row_writer
from sparsemesh.checks.collectives.rows import Report, Row
from sparsemesh.launch import Outcome, Rank, RankError


def check_rank(
    folder: Path,
    device: torch.device | None = None,
    on_start: Callable[[str], object] | None = None,
    on_row: Callable[[Row], object] | None = None,
) -> Report:
    """Check the default group, and write this rank's file in `folder`. It is a plain rank program, for any backend."""
    with row_writer(folder, dist.get_rank()) as write:

        def keep(row: Row) -> None:
            write(row)
            if on_row:
                on_row(row)

        return check_collectives(device=device, on_start=on_start, on_row=keep)


def watched_check(folder: Path, rank: Rank) -> None:
    """`check_rank` as a body for `run_ranks`. The values stay in the file, as the summary has no use for them."""
    report = check_rank(folder, rank.device, rank.begin, lambda row: rank.tell(row._replace(actual="", expected="")))
    if not report.complete:
        raise RankError(report.rows[-1].note)


def reports_of(outcome: Outcome) -> list[Report]:
    """Each rank's report, from the rows that `watched_check` told."""
    return [Report(rank, tuple(rows), complete=outcome.fault is None) for rank, rows in enumerate(outcome.told)]
