"""`sparsemesh tune`."""

import os
import time
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from sparsemesh.cli.output import (
    FORMAT_VERSION,
    JsonOption,
    TimeoutOption,
    fail,
    print_table,
    progress,
    to_json,
    user_errors,
)
from sparsemesh.core.backends import path_on
from sparsemesh.core.devices import gpu_of
from sparsemesh.tools.machine import describe
from sparsemesh.tools.moe.cases import Layer
from sparsemesh.tools.moe.layers import NAMED, check_tunable, model_layers, named_layer, parse_counts, parse_shape
from sparsemesh.tools.moe.tune import MoEJob
from sparsemesh.tools.selection.tune import SelectJob, select_jobs
from sparsemesh.tools.sparse.tune import MODELS, SIZES, SparseJob, parse_model, sparse_jobs
from sparsemesh.tools.tune.race import Times
from sparsemesh.tools.tune.ranks import Ranks, join
from sparsemesh.tools.tune.search import Search, Tuned
from sparsemesh.tools.tune.turns import Job
from sparsemesh.tuning.table import FOLDER_VARIABLE, WRONG, user_folder

_LENGTHS, _KEYS = "1024..1048576", "4096,32768,262144"
_GATES: dict[type, str] = {MoEJob: "moe", SelectJob: "select", SparseJob: "sparse"}


class Pass(StrEnum):
    """The two are tuned apart, and have a table each."""

    forward = "forward"
    backward = "backward"


def _layers(workloads: list[str], shapes: list[str], models: list[str]) -> list[Layer]:
    layers = [layer for name in workloads for layer in (NAMED.values() if name == "all" else [named_layer(name)])]
    layers += [*map(parse_shape, shapes), *(layer for name in models for layer in model_layers(name))]
    return list(dict.fromkeys(layers))


def _device(ranks: Ranks) -> torch.device:
    count = torch.cuda.device_count()
    if path_on(torch.device("cpu")).kernels:
        return torch.device("cpu")  # In the interpreter, to try the tuner itself.
    if count == 0:
        raise ValueError("tuning needs an NVIDIA GPU, and torch sees none; on a CPU there are no configs to choose")
    device = torch.device("cuda", ranks.local_rank % count)
    if not (path := path_on(device)).kernels:
        raise ValueError(f"there is nothing to tune here: the ops run on {path}")
    return device


def _runnable(jobs: list[MoEJob], device: torch.device) -> list[MoEJob]:
    if device.type == "cuda":
        return jobs
    # The interpreter is slow, and its bfloat16 is wrong.
    return [replace(job, layer=replace(job.layer, dtype=torch.float16), checked_rows=64) for job in jobs]


def _row(found: Tuned) -> dict[str, Any]:
    assert isinstance(found.job, (MoEJob, SelectJob, SparseJob))
    return {
        "op": found.job.probe.op.name,
        "problem": str(found.job),
        "tokens": found.job.tokens[found.job.shapes.index(found.shape)],
        "status": found.status,
        "config": found.config,
        "ms": found.times,
    }


def _print(result: dict[str, Any]) -> None:
    groups: dict[str, list[tuple[dict[str, Any], Times]]] = {}
    for row in result["rows"]:
        groups.setdefault(f"{row['op']}, {row['problem']}", []).append((row, row["ms"].get(row["config"], {})))
    for title, rows in groups.items():
        kinds = list(dict.fromkeys(kind for _, times in rows for kind in times))
        lines = [["tokens", "config", *(f"ms, {kind}" for kind in kinds), "row"]]
        for row, times in rows:
            cells = [f"{times[kind]:.4f}" if kind in times else "" for kind in kinds]
            lines.append([str(row["tokens"]), row["config"] or "", *cells, row["status"]])
        typer.echo(title)
        print_table(lines)
    for skip in result["skipped"]:
        typer.echo(f"Skipped {skip['config']!r} for {skip['op']}, {skip['problem']}: {skip['reason']}")
    if any(row["status"] == "kept" for row in result["rows"]):
        typer.echo("Rows that this GPU had already were kept; --again tunes them anew.")
    for table in result["tables"]:
        typer.echo(f"The rows are in {table}")


def tune(
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME_OR_DIR", help="A transformers model. Only its config is read.")
    ] = None,
    shape: Annotated[list[str] | None, typer.Option(metavar="H,I,E,K", help="A SwiGLU layer of these sizes.")] = None,
    workload: Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"{', '.join(NAMED)}, or all.")] = None,
    select: Annotated[list[int] | None, typer.Option(metavar="K", help="The selector, choosing this many.")] = None,
    sparse: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME_OR_SIZES", help=f"Sparse attention: {', '.join(MODELS)}, or {SIZES}."),
    ] = None,
    scores: Annotated[
        str | None,
        typer.Option(metavar="COUNTS", help=f"A row's length. Default: {_LENGTHS} for --select, {_KEYS} for --sparse."),
    ] = None,
    tokens: Annotated[str, typer.Option(metavar="COUNTS", help="Tokens in one call. A..B doubles.")] = "1..32768",
    group_size: Annotated[
        list[int] | None,
        typer.Option(min=1, metavar="P", help="Repeatable. Tune one rank's share of an ExpertParallel on P ranks."),
    ] = None,
    only: Annotated[Pass | None, typer.Option(help="Tune one pass of a layer. Default: both.")] = None,
    output_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"Default: {FOLDER_VARIABLE}, or your config folder.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Also redo the rows that the table has.")] = False,
    timeout: TimeoutOption = 120,
    json: JsonOption = False,
) -> None:
    """Find the fastest configs for your layers on this GPU, and add them to your tuning tables.

    --model, --shape, --workload, --select and --sparse can be repeated and mixed.
    If it is stopped, run it again and it goes on.

    Example: sparsemesh tune --shape 2560,1536,64,6 --tokens 1..8192
    """
    began, folder = time.monotonic(), output_dir or user_folder()
    with user_errors():
        counts, layers = parse_counts(tokens, "--tokens"), _layers(workload or [], shape or [], model or [])
        if scores is not None and not select and not sparse:
            raise ValueError("--scores needs a --select or a --sparse")
        selections = select_jobs(select or [], parse_counts(_LENGTHS if scores is None else scores, "--scores"), counts)
        passes, models = [only] if only else list(Pass), list(map(parse_model, sparse or []))
        keys, interpreting = parse_counts(scores or _KEYS, "--scores"), path_on(torch.device("cpu")).kernels
        attentions = sparse_jobs(models, keys, counts, [each == Pass.backward for each in passes], interpreting)
        if not layers and not selections and not attentions:
            raise ValueError(
                "say what to tune: --model NAME_OR_DIR, --shape H,I,E,K, --workload NAME, --select K "
                "or --sparse NAME_OR_SIZES"
            )
        for layer in layers:
            check_tunable(layer, counts)
        if group_size and not layers:
            raise ValueError("--group-size needs a --model, a --shape or a --workload")
        whole = [MoEJob(layer, chosen == Pass.backward, counts) for layer in layers for chosen in passes]
        shares = [job.in_group(size) for size in dict.fromkeys(group_size or [1]) for job in whole]
        with join() as ranks, progress() as note:
            device = _device(ranks)
            jobs: list[Job] = [*_runnable(shares, device), *selections, *attentions]
            search = Search(folder, device, timeout, note if ranks.rank == 0 else lambda *_: None, again, ranks)
            search.run(jobs)
    if ranks.rank > 0:
        return

    files = (job.probe.op.table_file(folder, gpu_of(device)).path for job in jobs)
    result = {
        "format": FORMAT_VERSION,
        "machine": describe(device),
        "ranks": ranks.size,
        "seconds": round(time.monotonic() - began, 1),
        "tables": [str(path) for path in dict.fromkeys(files) if path.exists()],
        "rows": list(map(_row, search.tuned)),
        "skipped": [
            {"op": job.probe.op.name, "problem": str(job), "config": config, "reason": reason}
            for job, config, reason in search.skipped
        ],
    }
    if json:
        typer.echo(to_json(result))
    else:
        _print(result)
    if os.path.realpath(folder) != os.path.realpath(user_folder()):
        typer.echo(f"To use these tables, set {FOLDER_VARIABLE} to {folder.resolve()}", err=True)
    if wrong := [skip for skip in search.skipped if skip.reason.startswith(WRONG)]:
        names, gate = ", ".join(sorted({skip.config for skip in wrong})), _GATES[type(wrong[0].job)]
        fail(f"wrong results on this GPU from {names}; run `sparsemesh check {gate}`, and please report it")
    if missing := [found for found in search.tuned if found.config is None]:
        fail(f"{len(missing)} shapes got no row ({missing[0].status}); the others are saved")
