"""`sparsemesh check collectives`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from sparsemesh.checks.collectives.contracts import CONTRACTS
from sparsemesh.checks.collectives.files import left_over, prepare_folder
from sparsemesh.checks.collectives.rows import Status
from sparsemesh.checks.collectives.run import check_rank, reports_of, watched_check
from sparsemesh.checks.collectives.summary import NOT_RUN, Summary, summarize
from sparsemesh.cli.output import JsonOption, fail, print_table, progress_bar, to_json, user_errors
from sparsemesh.cli.ranks import RanksOption, RankTimeoutOption, describe_job, running, where
from sparsemesh.launch import Fault, plan_job
from sparsemesh.launch.job import is_under_torchrun
from sparsemesh.launch.watchdog import name_ranks
from sparsemesh.machine import describe

_MOST_NOTICES = 12
_MOST_SIMULATED = 16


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


def _simulated(ranks: int, folder: Path, json: bool) -> None:
    """All ranks run in this process. It needs no timeout, since the simulator reports a deadlock at once."""
    from sparsemesh import sim

    if is_under_torchrun():
        fail("--backend sim holds all its ranks in one process; run it without torchrun", status=2)
    if not 1 <= ranks <= _MOST_SIMULATED:
        fail(f"--ranks must be from 1 to {_MOST_SIMULATED} on the simulator; got {ranks}", status=2)
    try:
        with user_errors(), progress_bar() as bar:
            prepare_folder(folder, range(ranks))
            task = bar.add_task("simulating", total=ranks * len(CONTRACTS))
            program = partial(check_rank, folder, on_row=lambda _: bar.advance(task))
            summary = summarize(sim.simulate(program, "h100-2x8", ranks=ranks).returns)
    except sim.SimulationError as error:
        fail(str(error))
    setting = {"machine": describe(torch.device("cpu")), "backend": "sim", "ranks": ranks, "nodes": 1}
    show(summary, setting | {"shared_gpus": False}, folder, json)
    if not summary.passed:
        fail(why_failed(summary))


def collectives(
    backend: Annotated[
        str | None, typer.Option(metavar="nccl|gloo|sim", help="Default: nccl if there is a GPU, and else gloo.")
    ] = None,
    ranks: RanksOption = None,
    output_dir: Annotated[Path, typer.Option(metavar="DIR", help="For each rank's CSV file.")] = Path("collectives"),
    timeout: RankTimeoutOption = 60,
    json: JsonOption = False,
) -> None:
    """Prove that collectives return the right values, on ranks that this starts, or on those of torchrun.

    Hazards, and calls that the backend refuses, are reported but do not fail the check.

    Example: sparsemesh check collectives --backend gloo --ranks 4
    """
    if backend == "sim":
        return _simulated(4 if ranks is None else ranks, output_dir, json)
    if backend not in (None, "nccl", "gloo"):
        fail(f"--backend must be nccl, gloo or sim; got {backend!r}", status=2)
    with user_errors():
        job = plan_job(backend, ranks, timeout)
        prepare_folder(output_dir, job.own_ranks)
    with running(job, partial(watched_check, output_dir.absolute()), len(CONTRACTS)) as outcome:
        summary = summarize(reports_of(outcome))
        if job.leads:
            show(summary, describe_job(job) | {"shared_gpus": outcome.shared_gpus}, output_dir, json, outcome.fault)
        if not summary.passed:
            fail(why_failed(summary, outcome.fault))
