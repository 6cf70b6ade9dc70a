"""`sparsemesh check collectives`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from sparsemesh.checks.collectives.contracts import CONTRACTS
from sparsemesh.checks.collectives.files import left_over, prepare_folder
from sparsemesh.checks.collectives.rows import Status
from sparsemesh.checks.collectives.run import reports_of, watched_check
from sparsemesh.checks.collectives.summary import NOT_RUN, Summary, summarize
from sparsemesh.cli.output import JsonOption, fail, print_table, to_json, user_errors
from sparsemesh.cli.ranks import BackendOption, RanksOption, RankTimeoutOption, describe_job, running, where
from sparsemesh.launch import Fault, plan_job
from sparsemesh.launch.watchdog import name_ranks

_MOST_NOTICES = 12


def _print(summary: Summary, setting: dict[str, Any], folder: Path) -> None:
    typer.echo(f"Checked {where(setting)}")
    if setting["shared_gpus"]:
        typer.echo("Ranks shared a GPU and talked through sockets, so this says nothing of the links between GPUs.")
    if setting["ranks"] == 1:
        typer.echo("With one rank nothing travels. Use --ranks or torchrun for more.")
    columns = [*Status, *[NOT_RUN] * any(counts[NOT_RUN] for counts in summary.counts.values())]
    rows = [[name, *(str(counts[column] or "") for column in columns)] for name, counts in summary.counts.items()]
    print_table([["operation", *map(str, columns)], *rows])
    for status in Status:
        notices = [notice for notice in summary.notices if notice.status == status]
        for _, contract, notes in notices[:_MOST_NOTICES]:
            typer.echo(f"{status.capitalize()}: {contract} on {name_ranks(list(notes))}: {next(iter(notes.values()))}")
        if len(notices) > _MOST_NOTICES:
            typer.echo(f"{status.capitalize()}: {len(notices) - _MOST_NOTICES} more contracts.")
    typer.echo(f"Each rank's rows are in {folder}{', on its own node' * (setting['nodes'] > 1)}")
    if summary.passed:
        totals = {status: sum(counts[status] for counts in summary.counts.values()) for status in Status}
        others = ", ".join(f"{status} {totals[status]}" for status in (Status.hazard, Status.unsupported))
        typer.echo(f"Passed: {totals[Status.passed]} checks of {len(CONTRACTS)} contracts, and none failed ({others}).")


def show(summary: Summary, setting: dict[str, Any], folder: Path, json: bool, fault: Fault | None = None) -> None:
    """Print the result. `setting` has the keys that `describe_job` gives."""
    if json:
        result = {"passed": summary.passed, **setting, "output_dir": str(folder), "counts": summary.counts}
        result |= {"notices": [notice._asdict() for notice in summary.notices], "fault": fault and fault._asdict()}
        typer.echo(to_json(result))
    else:
        _print(summary, setting, folder)
    if stale := left_over(folder, setting["ranks"]):
        typer.echo(f"Not from this run, and left as they were: {', '.join(stale)}", err=True)


def why_failed(summary: Summary, fault: Fault | None = None) -> str:
    """The error for a check that did not pass."""
    if fault:
        return fault.message
    if failed := [notice for notice in summary.notices if notice.status == Status.failed]:
        first = f"{failed[0].contract}: {next(iter(failed[0].notes.values()))}"
        return f"{len(failed)} of {len(CONTRACTS)} contracts failed. The first is {first}"
    return "the backend refused every contract"


def collectives(
    backend: BackendOption = None,
    ranks: RanksOption = None,
    output_dir: Annotated[Path, typer.Option(metavar="DIR", help="For each rank's CSV file.")] = Path("collectives"),
    timeout: RankTimeoutOption = 60,
    json: JsonOption = False,
) -> None:
    """Prove that collectives return the right values, on ranks that this starts, or on those of torchrun.

    Hazards, and calls that the backend refuses, are reported but do not fail the check.

    Example: sparsemesh check collectives --backend gloo --ranks 4
    """
    with user_errors():
        job = plan_job(backend, ranks, timeout)
        prepare_folder(output_dir, job.own_ranks)
    with running(job, partial(watched_check, output_dir.absolute()), len(CONTRACTS)) as outcome:
        summary = summarize(reports_of(outcome))
        if job.leads:
            show(summary, describe_job(job) | {"shared_gpus": outcome.shared_gpus}, output_dir, json, outcome.fault)
        if not summary.passed:
            fail(why_failed(summary, outcome.fault))
