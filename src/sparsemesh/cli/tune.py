"""`sparsemesh tune`."""

import os
import time
from collections.abc import Callable, Sequence
from enum import StrEnum
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, get_args

import torch
import typer

from sparsemesh.cli.options import add_options, flag_of, options_of
from sparsemesh.core.backends import path_on
from sparsemesh.core.devices import gpu_of
from sparsemesh.tools.machine import describe
from sparsemesh.tools.op import registered
from sparsemesh.tools.output import JsonOption, TimeoutOption, fail, print_result, print_table, progress, user_errors
from sparsemesh.tools.tune.race import Times
from sparsemesh.tools.tune.ranks import Ranks, join
from sparsemesh.tools.tune.search import Search, Tuned
from sparsemesh.tools.tune.sweep import Sweep, parse_counts
from sparsemesh.tools.tune.turns import Job
from sparsemesh.tuning.table import FOLDER_VARIABLE, WRONG, user_folder


class Pass(StrEnum):
    """The two are tuned apart, and have a table each."""

    forward = "forward"
    backward = "backward"


def _targets(make_jobs: Callable[..., Any]) -> list[Parameter]:
    """The options that say what to tune. The others only qualify these."""
    return [option for option in options_of(make_jobs) if option.kind != Parameter.KEYWORD_ONLY]


def _listed(words: Sequence[str], last: str) -> str:
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if words[1:] else words[0]


_MAKERS = [make for tools in registered() for make in tools.tuning_jobs]
_TARGETS = [option for make in _MAKERS for option in _targets(make)]
_QUALIFIERS = {option.name: option for make in _MAKERS for option in options_of(make) if option not in _TARGETS}
HELP = f"""Find the fastest configs for your layers on this GPU, and add them to your tuning tables.

{_listed([*map(flag_of, _TARGETS)], "and")} can be repeated and mixed.
If it is stopped, run it again and it goes on.

Example: sparsemesh tune --shape 2560,1536,64,6 --tokens 1..8192
"""


def _jobs(sweep: Sweep, given: dict[str, Any]) -> list[Job]:
    """Of each op that the options ask for."""
    for name, option in _QUALIFIERS.items():
        targets = [target for make in _MAKERS if option in options_of(make) for target in _targets(make)]
        if given[name] != option.default and not any(given[target.name] for target in targets):
            raise ValueError(f"{flag_of(option)} needs {_listed([f'a {flag_of(target)}' for target in targets], 'or')}")
    jobs: list[Job] = []
    for make in _MAKERS:
        if any(given[target.name] for target in _targets(make)):
            jobs += make(sweep, **{option.name: given[option.name] for option in options_of(make)})
    if not jobs:
        ways = [f"{flag_of(target)} {get_args(target.annotation)[1].metavar}" for target in _TARGETS]
        raise ValueError(f"say what to tune: {_listed(ways, 'or')}")
    return jobs


def _gate_of(job: Job) -> str:
    """The command that checks the job's op."""
    owner = next(tools for tools in registered() for op in tools.tunables if op.name == job.probe.op.name)
    return " ".join(["sparsemesh check", *list(owner.checks)[:1]])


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


def _row(found: Tuned) -> dict[str, Any]:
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
    tokens: Annotated[str, typer.Option(metavar="COUNTS", help="Tokens in one call. A..B doubles.")] = "1..32768",
    only: Annotated[Pass | None, typer.Option(help="Tune one pass of a layer. Default: both.")] = None,
    output_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help=f"Default: {FOLDER_VARIABLE}, or your config folder.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Also redo the rows that the table has.")] = False,
    timeout: TimeoutOption = 120,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Search with the jobs that the ops make of `options`, and print what was found."""
    began, folder = time.monotonic(), output_dir or user_folder()
    with user_errors():
        backward = tuple(each == Pass.backward for each in ([only] if only else Pass))
        jobs = _jobs(Sweep(parse_counts(tokens, "--tokens"), backward, path_on(torch.device("cpu")).kernels), options)
        with join() as ranks, progress() as note:
            device = _device(ranks)
            search = Search(folder, device, timeout, note if ranks.rank == 0 else lambda *_: None, again, ranks)
            search.run(jobs)
    if ranks.rank > 0:
        return

    files = (job.probe.op.table_file(folder, gpu_of(device)).path for job in jobs)
    result = {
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
    print_result(result, json, _print)
    if os.path.realpath(folder) != os.path.realpath(user_folder()):
        typer.echo(f"To use these tables, set {FOLDER_VARIABLE} to {folder.resolve()}", err=True)
    if wrong := [skip for skip in search.skipped if skip.reason.startswith(WRONG)]:
        names, gate = ", ".join(sorted({skip.config for skip in wrong})), _gate_of(wrong[0].job)
        fail(f"wrong results on this GPU from {names}; run `{gate}`, and please report it")
    if missing := [found for found in search.tuned if found.config is None]:
        fail(f"{len(missing)} shapes got no row ({missing[0].status}); the others are saved")


add_options(tune, [*_TARGETS, *_QUALIFIERS.values()])
