"""What each rank of `sparsemesh check collectives` runs, and the verdict from what they told."""

from functools import partial
from pathlib import Path

import torch.distributed as dist
import typer

from sparsemesh.checks.collectives.checker import check_collectives
from sparsemesh.checks.collectives.contracts import CONTRACTS
from sparsemesh.checks.collectives.files import row_writer
from sparsemesh.checks.collectives.rows import Report, Row, Status
from sparsemesh.checks.collectives.summary import NOT_RUN, Summary
from sparsemesh.core.launch import Outcome, Rank, RankError
from sparsemesh.core.launch.watchdog import name_ranks
from sparsemesh.tools.check.verdict import Verdict
from sparsemesh.tools.output import print_table

_MOST_NOTICES = 12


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


def _print_summary(summary: Summary, files: str) -> None:
    columns = [*Status, *[NOT_RUN] * any(counts[NOT_RUN] for counts in summary.counts.values())]
    rows = [[name, *(str(counts[column] or "") for column in columns)] for name, counts in summary.counts.items()]
    print_table([["operation", *map(str, columns)], *rows])
    for status in Status:
        notices = [notice for notice in summary.notices if notice.status == status]
        for _, contract, notes in notices[:_MOST_NOTICES]:
            typer.echo(f"{status.capitalize()}: {contract} on {name_ranks(list(notes))}: {next(iter(notes.values()))}")
        if len(notices) > _MOST_NOTICES:
            typer.echo(f"{status.capitalize()}: {len(notices) - _MOST_NOTICES} more contracts.")
    typer.echo(f"Each rank's results are in the folder {files}")


def judge_contracts(summary: Summary, is_complete: bool, folder: Path | None, nodes: int) -> Verdict:
    """Hazards, and calls that the backend refuses, do not fail it. `folder` has the ranks' files."""
    failed, hazards, refused = (
        [notice for notice in summary.notices if notice.status == status]
        for status in (Status.failed, Status.hazard, Status.unsupported)
    )
    failures = []
    if failed:
        first = f"{failed[0].contract}: {next(iter(failed[0].notes.values()))}"
        failures = [f"{len(failed)} of {len(CONTRACTS)} contracts failed. The first is {first}"]
    elif is_complete and not summary.passed:
        failures = ["the backend refused every contract"]
    passed = sum(counts[Status.passed] for counts in summary.counts.values())
    return Verdict(
        summary=f"{passed} checks of {len(CONTRACTS)} contracts; {len(hazards)} contracts are hazards on this backend",
        failures=failures,
        not_checked=[f"{len(refused)} of the contracts: the backend refuses their calls"] if refused else [],
        details={
            "output_dir": folder and str(folder),
            "counts": summary.counts,
            "notices": [notice._asdict() for notice in summary.notices],
        },
        tables=[partial(_print_summary, summary, f"{folder}{', on its own node' * (nodes > 1)}")],
    )
