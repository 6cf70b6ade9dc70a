"""`sparsemesh bench`."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from sparsemesh.cli.output import (
    JsonOption,
    check_writable,
    fail,
    print_table,
    progress_bar,
    to_json,
    user_errors,
    writing,
)
from sparsemesh.core.atomic import write_file
from sparsemesh.core.extras import require
from sparsemesh.tools.bench.report import FORMAT_VERSION, OURS, Record, Table
from sparsemesh.tools.check.gate import check_names
from sparsemesh.tools.machine import default_device, describe, version_of
from sparsemesh.tools.moe.bench import run_workload
from sparsemesh.tools.moe.peers import PEERS
from sparsemesh.tools.moe.report import model_tables, moe_tables
from sparsemesh.tools.moe.workloads import WORKLOADS

app = typer.Typer(
    help="Time our kernels beside their peers, or collectives. Example: sparsemesh bench moe", no_args_is_help=True
)

OutputOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the JSON here, as it comes in.")]
EagerOption = Annotated[bool, typer.Option("--eager", help="No CUDA graphs, so that host overhead counts.")]
NEEDS_GPU = "the benchmark needs an NVIDIA GPU, and torch sees none; `sparsemesh trial` runs on the CPU"


def names_option(usual: Collection[str], more: str = "") -> Any:
    """An option for `chosen` to read."""
    return typer.Option(metavar="NAME", help=f"Repeatable. Default: {', '.join(usual)}. {more}".strip())


def chosen(given: list[str] | None, known: Collection[str], option: str) -> list[str]:
    """The names that a repeatable option gave, or by default all."""
    with user_errors():
        check_names(given or (), known, option)
    return list(dict.fromkeys(given or known))


def runnable(given: list[str] | None, full: Collection[str], tiny: Collection[str]) -> tuple[list[str], torch.device]:
    """The workloads that were asked for, by default the full ones, and their device. A CPU takes only the tiny ones."""
    names, device = chosen(given or list(full), [*full, *tiny], "--workload"), default_device()
    if device.type != "cuda" and not set(tiny) >= set(names):
        fail(f"{NEEDS_GPU}, and so does this with --workload {next(iter(tiny))}", status=2)
    return names, device


def new_result(benchmark: str, device: torch.device, output: Path | None) -> Record:
    """A result with no figures yet. An `output` that cannot be written is refused here."""
    if output:
        check_writable(output, "--output")
    return {"format": FORMAT_VERSION, "benchmark": benchmark, "machine": describe(device)}


def save(result: Record, output: Path | None) -> None:
    """Write the result so far, if a file was asked for."""
    if output:
        with writing(output):
            write_file(output, to_json(result) + "\n")


def _finish(result: Record, tables_of: Callable[[Record], list[Table]], json: bool) -> None:
    if json:
        typer.echo(to_json(result))
    else:
        typer.echo(f"Measured on {result['machine']['device']}\n")
        for table in tables_of(result):
            typer.echo(table.title)
            print_table(table.rows)
    runs = {name: workload["implementations"] for name, workload in result["workloads"].items()}
    for name, run in runs.items():
        for peer, record in run.items():
            if "reason" in record:
                typer.echo(f"{peer} failed on {name}: {record['reason']}", err=True)
    if wrong := [name for name, run in runs.items() if run[OURS]["status"] != "ok"]:
        fail(f"sparsemesh's result is wrong on {', '.join(wrong)}, so it was not timed")


def run_all(
    names: list[str],
    run: Callable[[str, Callable[[str], None]], Record],
    result: Record,
    tables_of: Callable[[Record], list[Table]],
    output: Path | None,
    json: bool,
) -> None:
    """Add each workload to the result, and print it. `run` gets a name, and a function to tell what it is doing."""
    result["workloads"], too_large = {}, []
    with user_errors(), progress_bar() as bar:
        task = bar.add_task("", total=len(names))
        for name in names:

            def note(doing: str, name: str = name) -> None:
                bar.update(task, description=f"{name}: {doing}")

            note("preparing")
            try:
                result["workloads"][name] = run(name, note)
                save(result, output)
            except torch.OutOfMemoryError:
                too_large.append(name)
            bar.advance(task)
    if result["workloads"]:
        _finish(result, tables_of, json)
    if too_large:
        fail(f"out of memory on {', '.join(too_large)}; choose smaller ones with --workload, or fewer peers")


@app.command()
def moe(
    workload: Annotated[list[str] | None, names_option(WORKLOADS)] = None,
    peer: Annotated[list[str] | None, names_option(PEERS)] = None,
    narrow_peers: Annotated[
        bool, typer.Option("--narrow-peers", help="Let SonicMoE and Liger tune among a few configs, to save minutes.")
    ] = False,
    eager: EagerOption = False,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Time the MoE layer beside its peers and the bmm limit, after checking each against float64.

    Example: sparsemesh bench moe --workload qwen3-30b --peer compiled
    """
    names, peers, device = chosen(workload, WORKLOADS, "--workload"), chosen(peer, PEERS, "--peer"), default_device()
    if device.type != "cuda" and not (workload and eager):
        fail(f"{NEEDS_GPU}, and so does this with --eager and a --workload", status=2)
    result = new_result("moe", device, output)
    result |= {"peers": {name: version_of(PEERS[name].package) for name in peers}, "narrow_peers": narrow_peers}

    def run(name: str, note: Callable[[str], None]) -> Record:
        return run_workload(WORKLOADS[name], device, peers=peers, narrow=narrow_peers, graphs=not eager, note=note)

    run_all(names, run, result, moe_tables, output, json)


@app.command()
def model(
    model: Annotated[str, typer.Option(metavar="NAME_OR_DIR", help="As for `sparsemesh trial`.")] = "granite-1b-shape",
    batch_size: Annotated[int, typer.Option(min=1)] = 4,
    seq_len: Annotated[int, typer.Option(min=2)] = 4096,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Time forward+backward of a whole transformers model, on its default experts and on ours.

    Example: sparsemesh bench model --batch-size 2
    """
    device = default_device()
    if device.type != "cuda" and model == "granite-1b-shape":
        fail(f"{NEEDS_GPU}, and so does this with a smaller --model", status=2)
    result = new_result("model", device, output)
    with user_errors(), progress_bar() as bar:
        require("hf")
        from sparsemesh.tools.moe.model import run_model

        bar.add_task(model, total=None)
        try:
            result["workloads"] = {model: run_model(model, batch_size, seq_len, device)}
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "allocate memory" not in str(error):
                raise
            fail("out of memory; lower --batch-size or --seq-len")
    save(result, output)
    _finish(result, model_tables, json)
