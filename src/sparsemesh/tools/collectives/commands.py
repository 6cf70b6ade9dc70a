"""`sparsemesh check collectives` and `sparsemesh bench collectives`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from sparsemesh.checks.collectives.contracts import CONTRACTS
from sparsemesh.checks.collectives.files import left_over, prepare_folder
from sparsemesh.checks.collectives.summary import summarize
from sparsemesh.core.devices import host_memory
from sparsemesh.core.launch import Job, plan_job
from sparsemesh.tools.bench.command import OutputOption, chosen, names_option, new_group_result, save
from sparsemesh.tools.bench.report import Record
from sparsemesh.tools.check.group import AnyBackendOption, GroupOption, placed, plan_group, run_group
from sparsemesh.tools.check.verdict import Verdict
from sparsemesh.tools.collectives.bench import OPS, parse_size, plan_sweep, run_sweep, show_size
from sparsemesh.tools.collectives.check import judge_contracts, reports_of, watched_check
from sparsemesh.tools.op import OpTools
from sparsemesh.tools.output import JsonOption, fail, print_result, print_table, user_errors
from sparsemesh.tools.ranks import BackendOption, RanksOption, RankTimeoutOption, running, where

# The input, the output, what is expected, and the 64-bit positions from which they are made.
_BUFFERS_A_RANK = 6
_FOLDER = Path("collectives")
_SHARED = "Ranks took turns on a GPU, so these times mean nothing. Give each rank a GPU of its own."


@contextmanager
def check_collectives(
    backend: AnyBackendOption = None,
    ranks: GroupOption = None,
    output_dir: Annotated[Path | None, typer.Option(metavar="DIR", help="For each rank's CSV file.")] = _FOLDER,
    timeout: RankTimeoutOption = 60,
) -> Iterator[Verdict]:
    """Prove that collectives return the right values, on ranks that this starts, or on those of torchrun.

    Hazards, and calls that the backend refuses, are reported but do not fail the check.

    Example: sparsemesh check collectives --backend gloo --ranks 4
    """
    job = plan_group(backend, ranks, timeout, most_simulated=16)
    with nullcontext(str(output_dir)) if output_dir else TemporaryDirectory() as name:
        prepare_folder(Path(name), job.own_ranks)
        if job.leads and (stale := left_over(Path(name), job.size)):
            typer.echo(f"Not from this run, and left as they were: {', '.join(stale)}", err=True)
        with run_group(job, partial(watched_check, Path(name).absolute()), len(CONTRACTS)) as outcome:
            verdict = judge_contracts(summarize(reports_of(outcome)), not outcome.fault, output_dir, job.nodes)
            yield placed(verdict, job, outcome)


def _sweep(job: Job, ops: list[str], min_size: str, max_size: str | None, factor: int) -> dict[str, list[int]]:
    least = parse_size(min_size, "--min-size")
    # The default must not depend on this machine, as every node has to arrive at the same sweep.
    most = parse_size(max_size, "--max-size") if max_size else max(least, 2**28 if job.gpus else 2**24)
    if not job.gpus and most > (fits := host_memory() // (_BUFFERS_A_RANK * job.local_size)):
        raise ValueError(f"--max-size is too large for this machine's memory; give {fits // 2**20}M or less")
    sweep = plan_sweep(ops, least, most, factor, job.size)
    if not any(sweep.values()):
        raise ValueError("there is nothing to time; raise --max-size, or for send_recv give two --ranks or more")
    return sweep


def _print(result: Record) -> None:
    typer.echo(f"Measured on {where(result)}")
    rows = [
        [
            row["op"],
            show_size(row["size_bytes"]),
            f"{row['time_us']:.1f} ({row['spread']:.0%})",
            *(f"{row[key]:.3f}" for key in ("algbw_gb_s", "busbw_gb_s")),
        ]
        for row in result["rows"]
    ]
    print_table([["op", "size", "median µs (spread)", "algorithm GB/s", "bus GB/s"], *rows])
    if result["skipped"]:
        typer.echo(f"Skipped, for too few ranks or bytes: {', '.join(result['skipped'])}")


def bench_collectives(
    backend: BackendOption = None,
    ranks: RanksOption = None,
    op: Annotated[list[str] | None, names_option(OPS)] = None,
    min_size: Annotated[str, typer.Option(metavar="BYTES", help="Such as 4096, 64K or 1G.")] = "1K",
    max_size: Annotated[str | None, typer.Option(metavar="BYTES", help="Default: 256M on nccl, 16M on gloo.")] = None,
    factor: Annotated[int, typer.Option(min=2, metavar="N", help="Each size is this many times the last.")] = 2,
    timeout: RankTimeoutOption = 120,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Time collectives over a sweep of sizes, after checking each result. Bandwidths are as nccl-tests defines them.

    Example: sparsemesh bench collectives --op all_reduce --max-size 64M
    """
    with user_errors():
        job = plan_job(backend, ranks, timeout)
        sweep = _sweep(job, chosen(op, OPS, "--op"), min_size, max_size, factor)
    result = new_group_result("collectives", job, output)
    result |= {"dtype": "float32", "complete": False, "skipped": [op for op in sweep if not sweep[op]], "rows": []}

    def keep(_rank: int, row: Record) -> None:
        result["rows"].append(row)
        save(result, output)

    with running(job, partial(run_sweep, sweep), sum(map(len, sweep.values())), keep) as outcome:
        result |= {"shared_gpus": outcome.shared_gpus, "complete": outcome.fault is None}
        if result["rows"]:  # Only rank 0 has any.
            save(result, output)
            print_result(result, json, _print)
            if outcome.shared_gpus:
                typer.echo(_SHARED, err=json)
        if outcome.fault:
            fail(outcome.fault.message)


TOOLS = OpTools(
    checks={"collectives": check_collectives},
    # Among the other gates, it keeps no files.
    group_gates={"collectives": partial(check_collectives, output_dir=None)},
    benchmarks={"collectives": bench_collectives},
)
