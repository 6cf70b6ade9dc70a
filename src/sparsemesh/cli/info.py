"""`sparsemesh info`."""

import os
import re
from dataclasses import asdict
from typing import Annotated, Any

import torch
import typer

from sparsemesh.cli.output import FORMAT_VERSION, JsonOption, fail, print_table, to_json, user_errors, warn
from sparsemesh.core.backends import path_for, path_on
from sparsemesh.core.devices import GPU, TYPICAL_GPUS, gpu_of
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.selection.menu import SELECT
from sparsemesh.sparse.menu import OPS as SPARSE_OPS
from sparsemesh.tools.machine import default_device, describe, version_of
from sparsemesh.tools.moe.layers import NAMED, check_tunable, named_layer
from sparsemesh.tools.moe.peers import PEERS
from sparsemesh.tools.moe.workloads import WORKLOADS
from sparsemesh.tuning.lookup import Op
from sparsemesh.tuning.table import SHIPPED, user_folder

_PASSES: tuple[Op[Any, Any], ...] = (FORWARD, BACKWARD)
_OPS = (*_PASSES, SELECT, *SPARSE_OPS)
_USUAL_TOKENS = 8192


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


def _choices(workload: str, tokens: int | None, gpus: list[GPU]) -> dict[str, Any]:
    layer = named_layer(workload)
    tokens = tokens or (WORKLOADS[workload].tokens if workload in WORKLOADS else _USUAL_TOKENS)
    check_tunable(layer, (tokens,))
    choices = [
        {"card": gpu.name, "op": op.name, **choice._asdict(), "config": asdict(choice.config)}
        for gpu in gpus
        for op in _PASSES
        for choice in [op.choose(layer.shape(tokens), gpu)]
    ]
    return {"name": workload, "layer": str(layer), "tokens": tokens, "choices": choices}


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
        typer.Option(metavar="NAME", help=f"Show its configs, and where they come from: {', '.join(NAMED)}."),
    ] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="With --workload. Default: its own, or 8192.")] = None,
    json: JsonOption = False,
) -> None:
    """Say which code paths, tuning tables and configs this machine will take.

    Example: sparsemesh info --workload qwen3-30b
    """
    if tokens and not workload:
        fail("--tokens needs a --workload", status=2)
    found = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    own_gpus = list(dict.fromkeys(gpu_of(each) for each in found if path_for(each, torch.bfloat16).kernels))
    gpus = own_gpus or list(TYPICAL_GPUS.values())
    dtypes = ("bfloat16", "float16", "float32", "float64")
    machine = describe(default_device())
    optional = {
        name: version_of(name) for name in ("matplotlib", *(p.package for p in PEERS.values())) if name != "torch"
    }
    devices = (*found, torch.device("cpu"))
    paths = {str(device): {name: str(path_for(device, getattr(torch, name))) for name in dtypes} for device in devices}
    selection = {str(device): str(path_on(device)) for device in devices}
    _warn_of_misnamed_tables()
    with user_errors():
        tuning: dict[str, Any] = {"folder": str(user_folder()), "tables": (tables := _tables(gpus))}
        forced = {
            op.variable: choice.name or "a config of your own" for op in _OPS if (choice := op.from_environment())
        }
        tuning["variables"] = {op.variable: forced.get(op.variable) for op in _OPS}
        chosen = {} if workload is None else {"workload": _choices(workload, tokens, gpus)}
    if json:
        ops = {"fused_moe": paths, "selection": selection, "sparse_attention": selection}
        result = {"format": FORMAT_VERSION, "machine": machine, "optional": optional}
        typer.echo(to_json(result | ops | {"tuning": tuning} | chosen))
    elif chosen:
        if not own_gpus:
            typer.echo("No GPU here runs the kernels, so no config is used. This is what these GPUs would choose.")
        _print_choices(chosen["workload"])
    else:
        found = {name: value or "absent" for name, value in (machine | optional).items() if value or name != "commit"}
        print_table([["this machine", ""], *map(list, found.items())], justify_right=False)
        rows = [[device, dtype, path] for device, by_dtype in paths.items() for dtype, path in by_dtype.items()]
        print_table([["device", "dtype", "fused_moe runs on"], *rows], justify_right=False)
        print_table(
            [["device", "selection and sparse attention run on"], *map(list, selection.items())], justify_right=False
        )
        print_table([["tuning table", "rows"], *([path, str(count)] for path, count in tables.items())])
        settings = ([op.variable, forced.get(op.variable, "not set")] for op in _OPS)
        print_table([["variable", "forces"], *settings], justify_right=False)
        typer.echo(f"Your own tables go in {user_folder()}")
