"""`sparsemesh bench sparse`."""

from typing import Annotated

import typer

from sparsemesh.bench.sparse import TINY, WORKLOADS
from sparsemesh.bench.sparse_report import sparse_tables
from sparsemesh.cli.bench import NEEDS_GPU, OutputOption, chosen, new_result, run_all
from sparsemesh.cli.output import JsonOption, fail, user_errors
from sparsemesh.extras import require
from sparsemesh.machine import default_device
from sparsemesh.paths import path_on
from sparsemesh.selection.menu import SELECT
from sparsemesh.sparse.menu import OPS

_HELP = f"Repeatable. Default: {', '.join(WORKLOADS)}. For a CPU, put tiny- before a name."


def sparse(
    workload: Annotated[list[str] | None, typer.Option(help=_HELP)] = None,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Time sparse attention, its scores, a whole decode step, and a layer against stock, after checking each.

    Example: sparsemesh bench sparse --workload prefill --workload step
    """
    known = WORKLOADS | TINY
    names, device = chosen(workload or list(WORKLOADS), known, "--workload"), default_device()
    if device.type != "cuda" and not TINY.keys() >= set(names):
        fail(f"{NEEDS_GPU}, and so does this with --workload {next(iter(TINY))}", status=2)
    with user_errors():
        for op in (*OPS, SELECT):
            op.from_environment()
        if any(name.endswith("layer") for name in names):
            require("hf")
        result = new_result("sparse", device, output) | {"path": str(path_on(device))}
        run_all(names, lambda name, note: known[name](device), result, sparse_tables, output, json)
