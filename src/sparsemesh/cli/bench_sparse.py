"""`sparsemesh bench sparse`."""

from typing import Annotated

from sparsemesh.cli.bench import OutputOption, names_option, new_result, run_all, runnable
from sparsemesh.cli.output import JsonOption, user_errors
from sparsemesh.core.backends import path_on
from sparsemesh.core.extras import require
from sparsemesh.selection.menu import SELECT
from sparsemesh.sparse.menu import OPS
from sparsemesh.tools.sparse.bench import TINY, WORKLOADS
from sparsemesh.tools.sparse.report import sparse_tables


def sparse(
    workload: Annotated[list[str] | None, names_option(WORKLOADS, "For a CPU, put tiny- before a name.")] = None,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Time sparse attention, its scores, a whole decode step, and a layer against stock, after checking each.

    Example: sparsemesh bench sparse --workload prefill --workload step
    """
    known = WORKLOADS | TINY
    names, device = runnable(workload, WORKLOADS, TINY)
    with user_errors():
        for op in (*OPS, SELECT):
            op.from_environment()
        if any(name.endswith("layer") for name in names):
            require("hf")
    result = new_result("sparse", device, output) | {"path": str(path_on(device))}
    run_all(names, lambda name, note: known[name](device), result, sparse_tables, output, json)
