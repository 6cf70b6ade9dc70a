"""`sparsemesh check collectives`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from sparsemesh.checks.collectives.contracts import CONTRACTS
from sparsemesh.checks.collectives.files import left_over, prepare_folder
from sparsemesh.checks.collectives.rows import Status
from sparsemesh.checks.collectives.run import reports_of, watched_check
from sparsemesh.checks.collectives.summary import NOT_RUN, Summary, summarize
from sparsemesh.cli.check_group import AnyBackendOption, GroupOption, placed, plan_group, run_group
from sparsemesh.cli.check_verdict import Verdict, conclude
from sparsemesh.cli.output import JsonOption, print_table
from sparsemesh.cli.ranks import RankTimeoutOption
from sparsemesh.core.launch.watchdog import name_ranks

_SECONDS = 60
_MOST_NOTICES = 12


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
    typer.echo(f"Each rank's rows are in {files}")


def _judge(summary: Summary, is_complete: bool, folder: Path | None, nodes: int) -> Verdict:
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


@contextmanager
def gate(
    backend: str | None = None, ranks: int | None = None, folder: Path | None = None, timeout: float = _SECONDS
) -> Iterator[Verdict]:
    """The contracts on a group. Without a `folder`, the ranks' files are not kept."""
    job = plan_group(backend, ranks, timeout, most_simulated=16)
    with nullcontext(str(folder)) if folder else TemporaryDirectory() as name:
        prepare_folder(Path(name), job.own_ranks)
        if job.leads and (stale := left_over(Path(name), job.size)):
            typer.echo(f"Not from this run, and left as they were: {', '.join(stale)}", err=True)
        with run_group(job, partial(watched_check, Path(name).absolute()), len(CONTRACTS)) as outcome:
            yield placed(_judge(summarize(reports_of(outcome)), not outcome.fault, folder, job.nodes), job, outcome)


def collectives(
    backend: AnyBackendOption = None,
    ranks: GroupOption = None,
    output_dir: Annotated[Path, typer.Option(metavar="DIR", help="For each rank's CSV file.")] = Path("collectives"),
    timeout: RankTimeoutOption = _SECONDS,
    json: JsonOption = False,
) -> None:
    """Prove that collectives return the right values, on ranks that this starts, or on those of torchrun.

    Hazards, and calls that the backend refuses, are reported but do not fail the check.

    Example: sparsemesh check collectives --backend gloo --ranks 4
    """
    conclude(gate(backend, ranks, output_dir, timeout), json)
