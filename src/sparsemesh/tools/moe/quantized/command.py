"""`bench moe --format`."""

from enum import StrEnum
from pathlib import Path

import typer

from sparsemesh.tools.bench.command import bench_device, chosen, new_result, run_all
from sparsemesh.tools.machine import version_of
from sparsemesh.tools.moe.layers import check_tunable
from sparsemesh.tools.moe.quantized.bench import Bench
from sparsemesh.tools.moe.quantized.peers.table import PACKAGES, PEERS
from sparsemesh.tools.moe.quantized.report import quantized_tables
from sparsemesh.tools.moe.quantized.rows import OWN, TOKENS, Part, Row, plan_rows
from sparsemesh.tools.moe.workloads import LORA_SET, LORA_WORKLOADS
from sparsemesh.tools.output import fail, progress, user_errors, warn
from sparsemesh.tools.tune.sweep import parse_counts

NO_PEER = "none"
STEP_SECONDS = 600


class Stage(StrEnum):
    """Other work may run beside the first, but not beside the second."""

    compile = "compile"
    time = "time"


def rows_of(
    format: list[str], workload: list[str] | None, peer: list[str] | None, part: list[Part] | None, tokens: str | None,
    fp8: bool,
) -> list[Row]:  # fmt: skip
    """Those that the options name."""
    formats, names = (
        chosen(format, TOKENS, "--format"),
        chosen(workload or list(LORA_SET), LORA_WORKLOADS, "--workload"),
    )
    peers = [name for name in chosen(peer, [*PEERS, NO_PEER], "--peer") if name != NO_PEER]
    with user_errors():
        counts = None if tokens is None else parse_counts(tokens, "--tokens")
        if not (rows := plan_rows(formats, names, part or list(Part), peers, counts, fp8)):
            raise ValueError(
                "nothing is left to time: --part triton is for mxfp4 without --fp8, forward in nf4 needs --tokens, "
                "and bfloat16 has only forward"
            )
        for row in rows:
            check_tunable(row.layer, (row.tokens,))
    return rows


def bench_formats(
    rows: list[Row], suits_cpu: bool, only: Stage | None, timeout: float, eager: bool, output: Path | None, json: bool
) -> None:
    """Compile all that the rows need side by side, and then time each row."""
    if only == Stage.compile and (output or json):
        fail("--only compile measures nothing; leave --output and --json out", status=2)
    device = bench_device(suits_cpu, "--eager and a --workload")
    result = new_result("quantized", device, output) | {"peers": {name: version_of(name) for name in PACKAGES}}
    named = {str(row): row for row in rows}
    with Bench(device, timeout, graphs=not eager) as bench:
        failures = []
        if only != Stage.time:
            with user_errors(), progress() as note:
                failures = bench.rehearse(rows, note)
        if only == Stage.compile:
            _report_compiled(rows, failures)
            return
        run_all(
            list(named), lambda name, note: bench.run(named[name], note), result, quantized_tables, output, json, OWN
        )


def _report_compiled(rows: list[Row], failures: list[tuple[str, Row, str]]) -> None:
    for name in dict.fromkeys(each.name for row in rows for each in row.entrants if each.load is None):
        warn(f"{name} is not installed")
    for name, row, reason in failures:
        warn(f"{name} failed on {row if name in OWN else f'{row.workload}, {row.format}'}: {reason}")
    if any(name in OWN for name, _, _ in failures):
        fail("sparsemesh itself did not run; run `sparsemesh check moe`")
    typer.echo(f"Compiled for {len(rows)} rows. Time them with the same options and --only time.")
