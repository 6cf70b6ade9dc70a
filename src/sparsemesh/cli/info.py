"""`sparsemesh info`."""

import os
import re
from dataclasses import asdict
from typing import Annotated, Any

import torch
import typer

from sparsemesh.cli.options import add_options, flag_of, options_of
from sparsemesh.core.backends import path_for, path_on
from sparsemesh.core.devices import GPU, TYPICAL_GPUS, gpu_of
from sparsemesh.tools.check.gate import check_names
from sparsemesh.tools.machine import default_device, describe, version_of
from sparsemesh.tools.op import NamedProblem, registered, tunables
from sparsemesh.tools.output import JsonOption, fail, print_json, print_table, user_errors, warn
from sparsemesh.tuning.table import SHIPPED, user_folder

_OPS = tunables()
_PROBLEMS = {name: tools for tools in registered() for name in tools.problems}
_OPTIONS = {each.name: each for tools in registered() if tools.vary_problem for each in options_of(tools.vary_problem)}
_USUAL_TOKENS = 8192
_DTYPES = ("bfloat16", "float16", "float32", "float64")


def _tables(gpus: list[GPU]) -> dict[str, int]:
    """The number of rows in each table that these GPUs read. Raise TableError for one that cannot be used."""
    files = [op.table_file(folder, gpu) for gpu in gpus for folder in (user_folder(), SHIPPED) for op in _OPS]
    tables = {str(file.path): file.read() for file in files if os.path.exists(file.path)}
    return {path: len(table.rows()) + len(table.rows(multi_rank=True)) for path, table in tables.items()}


def _warn_of_misnamed_tables() -> None:
    """Such as the `... (1).json` of a download, or the `.json.txt` of an editor."""
    proper = rf"({'|'.join(op.name for op in _OPS)})-(sm_\d+|interpreter)\.json"
    for path in sorted(user_folder().glob("[!.]*.[jJ][sS][oO][nN]*")):
        if not re.fullmatch(proper, path.name):
            warn(f"{path} is never read; a table's name is its op and its arch, as in moe_forward-sm_90.json")


def _backends(devices: list[torch.device]) -> dict[str, dict[str, Any]]:
    """By op and device, and by dtype too for an op whose backend depends on it."""
    plain = {str(device): str(path_on(device)) for device in devices}
    typed = {str(device): {name: str(path_for(device, getattr(torch, name))) for name in _DTYPES} for device in devices}
    return {
        tools.backend_key: typed if tools.backend_by_dtype else plain for tools in registered() if tools.backend_key
    }


def _print_backends(backends: dict[str, dict[str, Any]]) -> None:
    """The ops whose backend depends only on the device have one table between them."""
    typed = [tools.backend_key for tools in registered() if tools.backend_key and tools.backend_by_dtype]
    for key in typed:
        rows = [[device, *each] for device, by_dtype in backends[key].items() for each in by_dtype.items()]
        print_table([["device", "dtype", f"{key} runs on"], *rows], justify_right=False)
    if rest := [key for key in backends if key not in typed]:
        heading = f"{' and '.join(rest).replace('_', ' ')} run on"
        print_table([["device", heading], *map(list, backends[rest[0]].items())], justify_right=False)


def _problem(workload: str, given: dict[str, Any]) -> NamedProblem:
    tools = _PROBLEMS[workload]
    own = options_of(tools.vary_problem) if tools.vary_problem else []
    if foreign := [flag_of(_OPTIONS[name]) for name in given if _OPTIONS[name] not in own]:
        raise ValueError(f"{foreign[0]} is not for --workload {workload}; leave it out")
    return tools.vary_problem(workload, **given) if tools.vary_problem and given else tools.problems[workload]


def _choices(workload: str, tokens: int | None, given: dict[str, Any], gpus: list[GPU]) -> dict[str, Any]:
    check_names([workload], _PROBLEMS, "--workload")
    problem, ops = _problem(workload, given), _PROBLEMS[workload].tunables
    tokens = tokens or problem.tokens or _USUAL_TOKENS
    choices = [
        {"card": gpu.name, "op": op.name, **choice._asdict(), "config": asdict(choice.config)}
        for gpu in gpus
        for op in ops
        for choice in [op.choose(problem.shape(tokens), gpu)]
    ]
    return {"name": workload, "layer": problem.description, "tokens": tokens, "choices": choices}


def _print_choices(workload: dict[str, Any]) -> None:
    typer.echo(f"{workload['name']}: T={workload['tokens']} {workload['layer']}")
    for choice in workload["choices"]:
        typer.echo(f"\n{choice['op']} on {choice['card']}: {choice['name'] or 'a config of your own'}")
        typer.echo(f"  from: {choice['source']}")
        if row := choice["row"]:
            sizes = ", ".join(f"{name} {size}" for name, size in row["shape"].items())
            times = ", ".join(f"{ms:g} ms {kind}" for kind, ms in row["ms"].items())
            typer.echo(f"  nearest row: {sizes}; {times}, on {row['machine']['card']}")
        for name, value in choice["config"].items():
            fields = " ".join(f"{field}={size}" for field, size in value.items()) if isinstance(value, dict) else value
            typer.echo(f"  {name}: {fields}")


def info(
    workload: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"Show its configs, and where they come from: {', '.join(_PROBLEMS)}."),
    ] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="With --workload. Default: its own, or 8192.")] = None,
    json: JsonOption = False,
    **options: Any,
) -> None:
    """Say which code paths, tuning tables and configs this machine will take.

    Example: sparsemesh info --workload qwen3-30b

    Example: sparsemesh info --workload gpt-oss-20b --format mxfp4 --fp8 --tokens 16
    """
    given = {name: value for name, value in options.items() if value != _OPTIONS[name].default}
    if (tokens or given) and not workload:
        fail(f"{'--tokens' if tokens else flag_of(_OPTIONS[next(iter(given))])} needs a --workload", status=2)
    found = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    own_gpus = list(dict.fromkeys(gpu_of(each) for each in found if path_for(each, torch.bfloat16).kernels))
    gpus = own_gpus or list(TYPICAL_GPUS.values())
    machine = describe(default_device())
    peers = [package for tools in registered() for package in tools.peers]
    optional = {name: version_of(name) for name in ("peft", "trl", "matplotlib", *peers) if name not in machine}
    backends = _backends([*found, torch.device("cpu")])
    _warn_of_misnamed_tables()
    with user_errors():
        tuning: dict[str, Any] = {"folder": str(user_folder()), "tables": (tables := _tables(gpus))}
        forced = {
            op.variable: choice.name or "a config of your own" for op in _OPS if (choice := op.from_environment())
        }
        tuning["variables"] = {op.variable: forced.get(op.variable) for op in _OPS}
        chosen = {} if workload is None else {"workload": _choices(workload, tokens, given, gpus)}
    if json:
        print_json({"machine": machine, "optional": optional, **backends, "tuning": tuning, **chosen})
    elif chosen:
        if not own_gpus:
            typer.echo("No GPU here runs the kernels, so no config is used. This is what these GPUs would choose.")
        _print_choices(chosen["workload"])
    else:
        facts = {name: value or "absent" for name, value in (machine | optional).items() if value or name != "commit"}
        print_table([["this machine", ""], *map(list, facts.items())], justify_right=False)
        _print_backends(backends)
        print_table([["tuning table", "rows"], *([path, str(count)] for path, count in tables.items())])
        settings = ([op.variable, forced.get(op.variable, "not set")] for op in _OPS)
        print_table([["variable", "forces"], *settings], justify_right=False)
        typer.echo(f"Your own tables go in {user_folder()}")


add_options(info, _OPTIONS.values())
