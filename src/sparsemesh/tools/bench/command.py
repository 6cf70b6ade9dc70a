"""What the `bench` commands share: options, the result's file, and the loop over workloads."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from sparsemesh.core.atomic import write_file
from sparsemesh.core.launch import Job
from sparsemesh.tools.bench.report import FORMAT_VERSION, OURS, Record, Table
from sparsemesh.tools.check.gate import check_names
from sparsemesh.tools.machine import default_device, describe
from sparsemesh.tools.output import (
    check_writable,
    fail,
    print_json,
    print_table,
    progress_bar,
    to_json,
    user_errors,
    writing,
)
from sparsemesh.tools.ranks import describe_job

OutputOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the JSON here, as it comes in.")]
EagerOption = Annotated[bool, typer.Option("--eager", help="No CUDA graphs, so that host overhead counts.")]


def names_option(usual: Collection[str], more: str = "") -> Any:
    """An option for `chosen` to read."""
    return typer.Option(metavar="NAME", help=f"Repeatable. Default: {', '.join(usual)}. {more}".strip())


def chosen(given: list[str] | None, known: Collection[str], option: str) -> list[str]:
    """The names that a repeatable option gave, or by default all."""
    with user_errors():
        check_names(given or (), known, option)
    return list(dict.fromkeys(given or known))


def bench_device(suits_cpu: bool, on_cpu: str) -> torch.device:
    """The GPU, or else the CPU if the options suit one. `on_cpu` says which would."""
    if (device := default_device()).type != "cuda" and not suits_cpu:
        needs = "the benchmark needs an NVIDIA GPU, and torch sees none"
        fail(f"{needs}; `sparsemesh trial` runs on the CPU, and so does this with {on_cpu}", status=2)
    return device


def runnable(given: list[str] | None, full: Collection[str], tiny: Collection[str]) -> tuple[list[str], torch.device]:
    """The workloads that were asked for, by default the full ones, and their device. A CPU takes only the tiny ones."""
    names = chosen(given or list(full), [*full, *tiny], "--workload")
    return names, bench_device(set(tiny) >= set(names), f"--workload {next(iter(tiny))}")


def new_result(benchmark: str, device: torch.device, output: Path | None) -> Record:
    """A result with no figures yet. An `output` that cannot be written is refused here."""
    if output:
        check_writable(output, "--output")
    return {"format": FORMAT_VERSION, "benchmark": benchmark, "machine": describe(device)}


def new_group_result(benchmark: str, job: Job, output: Path | None) -> Record:
    """The same for a group of ranks. Only the process that leads the job writes `output`."""
    return new_result(benchmark, job.device(job.own_ranks[0]), output if job.leads else None) | describe_job(job)


def save(result: Record, output: Path | None) -> None:
    """Write the result so far, if a file was asked for."""
    if output:
        with writing(output):
            write_file(output, to_json(result) + "\n")


def print_tables(tables: list[Table]) -> None:
    """Each under its title."""
    for table in tables:
        typer.echo(table.title)
        print_table(table.rows)


def _finish(result: Record, tables_of: Callable[[Record], list[Table]], json: bool, own: Collection[str]) -> None:
    """Print the result, and fail if one of ours was wrong."""
    if json:
        print_json(result)
    else:
        typer.echo(f"Measured on {result['machine']['device']}\n")
        print_tables(tables_of(result))
    wrong = []
    for name, workload in result["workloads"].items():
        for who, record in workload["implementations"].items():
            if "reason" in record:
                typer.echo(f"{who} failed on {name}: {record['reason']}", err=True)
            if who in own and record["status"] not in ("ok", "absent"):
                wrong.append(name if who == OURS else f"{name} ({who})")
    if wrong:
        fail(f"sparsemesh's result is wrong on {'; '.join(wrong)}, so it was not timed")


def run_all(
    names: list[str],
    run: Callable[[str, Callable[[str], None]], Record],
    result: Record,
    tables_of: Callable[[Record], list[Table]],
    output: Path | None,
    json: bool,
    own: Collection[str] = (OURS,),
) -> None:
    """Add each workload to the result, and print it. `run` gets a name, and a function to tell what it is doing.

    `own` names the implementations that are ours, and so must be right.
    """
    result["workloads"], too_large = {}, []
    with user_errors(), progress_bar("", len(names)) as update:
        for name in names:

            def note(doing: str, name: str = name) -> None:
                update(description=f"{name}: {doing}")

            note("preparing")
            try:
                result["workloads"][name] = run(name, note)
                save(result, output)
            except torch.OutOfMemoryError:
                too_large.append(name)
            update(advance=1)
    if result["workloads"]:
        _finish(result, tables_of, json, own)
    if too_large:
        fail(f"out of memory on {', '.join(too_large)}; choose smaller ones with --workload, or fewer peers")
