"""What sparse attention gives to the commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from sparsemesh.core.backends import path_on
from sparsemesh.core.extras import require
from sparsemesh.selection.menu import SELECT
from sparsemesh.sparse.grouped.menu import GROUPED_OPS
from sparsemesh.sparse.menu import OPS
from sparsemesh.tools.bench.command import OutputOption, names_option, new_result, run_all, runnable
from sparsemesh.tools.check.configs import CONFIG_SECONDS, ConfigOption, DeviceOption, check_configs
from sparsemesh.tools.check.verdict import Verdict
from sparsemesh.tools.op import OpTools
from sparsemesh.tools.output import JsonOption, TimeoutOption, user_errors
from sparsemesh.tools.selection.commands import SCORED_KEYS, ScoresOption
from sparsemesh.tools.sparse.bench import TINY, WORKLOADS
from sparsemesh.tools.sparse.bench_families import without_too_new
from sparsemesh.tools.sparse.check import GATED, plan_sparse
from sparsemesh.tools.sparse.grouped.cases import GROUPED_MODELS
from sparsemesh.tools.sparse.grouped.tune import GROUPED_SIZES, grouped_jobs
from sparsemesh.tools.sparse.report import sparse_tables
from sparsemesh.tools.sparse.tune import MODELS, SIZES, SparseJob, parse_model, sparse_jobs
from sparsemesh.tools.tune.sweep import Sweep, parse_counts

_NAMES = ", ".join(op.name for op in GATED)


@contextmanager
def check_sparse(
    op: Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"Repeatable. Default: {_NAMES}.")] = None,
    config: ConfigOption = None,
    device: DeviceOption = None,
    timeout: TimeoutOption = CONFIG_SECONDS,
) -> Iterator[Verdict]:
    """Hold every config of sparse attention and its indexer to the reference. Planted faults come first.

    Without a GPU it runs in Triton's interpreter, and says what that leaves out.

    Example: sparsemesh check sparse --op sparse_forward
    """
    yield check_configs(lambda gpu: plan_sparse(gpu, op or (), config or ()), device, timeout).verdict


def bench_sparse(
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
        for op in (*GATED, SELECT):
            op.from_environment()
        if any("layer" in name for name in names):
            require("hf")
        names = without_too_new(list(names), bool(workload))
    result = new_result("sparse", device, output) | {"path": str(path_on(device))}
    run_all(names, lambda name, note: known[name](device), result, sparse_tables, output, json)


def tuning_jobs(
    sweep: Sweep,
    sparse: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME_OR_SIZES", help=f"Sparse attention: {', '.join(MODELS)}, or {SIZES}."),
    ] = None,
    *,
    scores: ScoresOption = None,
    fp8_index: Annotated[bool, typer.Option("--fp8-index", help="Tune the scoring of --sparse in FP8.")] = False,
) -> list[SparseJob]:
    """Pooling, scoring and attending, for each model."""
    keys = parse_counts(SCORED_KEYS if scores is None else scores, "--scores")
    return sparse_jobs([*map(parse_model, sparse or ())], keys, sweep, fp8_index)


def grouped_tuning_jobs(
    sweep: Sweep,
    grouped: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME_OR_SIZES",
            help=f"Grouped-query sparse attention: {', '.join(GROUPED_MODELS)}, or {GROUPED_SIZES}.",
        ),
    ] = None,
) -> list[SparseJob]:
    """Attending, for each model. It has no scoring to tune."""
    return grouped_jobs(grouped or (), sweep)


TOOLS = OpTools(
    checks={"sparse": check_sparse},
    device_gates={"sparse": check_sparse},
    benchmarks={"sparse": bench_sparse},
    tunables=(*OPS, *GROUPED_OPS),
    tuning_jobs=(tuning_jobs, grouped_tuning_jobs),
    backend_key="sparse_attention",
)
