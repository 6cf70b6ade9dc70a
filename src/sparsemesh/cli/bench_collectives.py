"""`sparsemesh bench collectives`."""

from functools import partial
from typing import Annotated, Any

import typer

from sparsemesh.cli.bench import OutputOption, chosen, names_option, save
from sparsemesh.cli.output import JsonOption, check_writable, fail, print_table, to_json, user_errors
from sparsemesh.cli.ranks import BackendOption, RanksOption, RankTimeoutOption, describe_job, running, where
from sparsemesh.core.devices import host_memory
from sparsemesh.core.launch import Job, plan_job
from sparsemesh.tools.bench.report import FORMAT_VERSION
from sparsemesh.tools.collectives.bench import OPS, parse_size, plan_sweep, run_sweep, show_size

# The input, the output, what is expected, and the 64-bit positions from which they are made.
_BUFFERS_A_RANK = 6
_SHARED = "Ranks took turns on a GPU, so these times mean nothing. Give each rank a GPU of its own."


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


def _print(result: dict[str, Any]) -> None:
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


def collectives(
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
    if output and job.leads:
        check_writable(output, "--output")
    result: dict[str, Any] = {"format": FORMAT_VERSION, "benchmark": "collectives", **describe_job(job)}
    result |= {"dtype": "float32", "complete": False, "skipped": [op for op in sweep if not sweep[op]], "rows": []}

    def keep(_rank: int, row: dict[str, Any]) -> None:
        result["rows"].append(row)
        save(result, output)

    with running(job, partial(run_sweep, sweep), sum(map(len, sweep.values())), keep) as outcome:
        result |= {"shared_gpus": outcome.shared_gpus, "complete": outcome.fault is None}
        if result["rows"]:  # Only rank 0 has any.
            save(result, output)
            if json:
                typer.echo(to_json(result))
            else:
                _print(result)
            if outcome.shared_gpus:
                typer.echo(_SHARED, err=json)
        if outcome.fault:
            fail(outcome.fault.message)
