"""`sparsemesh bench select`."""

from pathlib import Path
from typing import Annotated

import typer

from sparsemesh.cli.bench import NEEDS_GPU, OutputOption, chosen, names_option, new_result, run_all
from sparsemesh.cli.output import JsonOption, fail, user_errors
from sparsemesh.selection.menu import SELECT
from sparsemesh.tools.machine import default_device
from sparsemesh.tools.selection.bench import WORKLOADS, load_cub, run_workload
from sparsemesh.tools.selection.report import select_tables


def select(
    workload: Annotated[list[str] | None, names_option(WORKLOADS)] = None,
    cub: Annotated[Path | None, typer.Option(metavar="FILE", help="A shared library with CUB's top-k.")] = None,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Time select_topk beside its peers, and select_pools on each plane, after checking each against a stable sort.

    Example: sparsemesh bench select --workload 1x262144
    """
    names, device = chosen(workload, WORKLOADS, "--workload"), default_device()
    if device.type != "cuda" and not workload:
        fail(f"{NEEDS_GPU}, and so does this with a --workload", status=2)
    with user_errors():
        SELECT.from_environment()
        peer = load_cub(cub) if cub else None
    result = new_result("select", device, output)
    run_all(names, lambda name, note: run_workload(WORKLOADS[name], device, peer), result, select_tables, output, json)
