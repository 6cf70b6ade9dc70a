"""What the selector gives to the commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer

from sparsemesh.selection.menu import SELECT
from sparsemesh.tools.bench.command import OutputOption, bench_device, chosen, names_option, new_result, run_all
from sparsemesh.tools.check.configs import CONFIG_SECONDS, DeviceOption, check_configs
from sparsemesh.tools.check.interruption import INTERRUPTED
from sparsemesh.tools.check.verdict import Verdict
from sparsemesh.tools.check.worker import Worker, WorkError
from sparsemesh.tools.op import OpTools
from sparsemesh.tools.output import JsonOption, TimeoutOption, print_table, progress, user_errors
from sparsemesh.tools.selection.bench import OWN, WORKLOADS, load_cub, run_workload
from sparsemesh.tools.selection.check import DECODE, plan_select
from sparsemesh.tools.selection.report import select_tables
from sparsemesh.tools.selection.timing import MOST_OVER_ONE_BLOCK, Duel, duel
from sparsemesh.tools.selection.tune import SelectJob, select_jobs
from sparsemesh.tools.tune.sweep import Sweep, parse_counts

_LENGTHS, SCORED_KEYS = "1024..1048576", "4096,32768,262144"
ScoresOption = Annotated[
    str | None,
    typer.Option(
        metavar="COUNTS", help=f"A row's length. Default: {_LENGTHS} for --select, {SCORED_KEYS} for --sparse."
    ),
]
"""Sparse attention's scorer makes the rows that the selector reads, so one option of `tune` sets both."""


def _duels(device: torch.device, rounds: int, seconds: float) -> tuple[list[Duel], list[str]]:
    """Those that ended, and why the next did not. None runs in the interpreter, whose times mean nothing."""
    duels: list[Duel] = []
    with Worker(seconds, device, interpret=False) as worker, progress() as note:
        for done, probe in enumerate(DECODE if device.type == "cuda" else ()):
            note("timing", done, len(DECODE))
            try:
                duels += filter(None, [worker.call(duel, probe, rounds, device)])
            except WorkError as error:
                return duels, [f"timing {probe} {error}"]
            except KeyboardInterrupt:
                return duels, [INTERRUPTED]
    return duels, []


def _print_duels(duels: list[Duel]) -> None:
    rows = [
        [
            each.problem,
            each.config or "your own",
            f"{each.microseconds:.1f}",
            f"{each.one_block_microseconds:.1f}",
            "FAILED" if each.lost else "ok" if each.tuned else "for information: no table from this GPU",
        ]
        for each in duels
    ]
    if rows:
        print_table([["problem", "config", "microseconds", "one block", ""], *rows], justify_right=False)


@contextmanager
def check_select(
    device: DeviceOption = None,
    rounds: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="Timed turns of each path.")] = 30,
    timeout: TimeoutOption = CONFIG_SECONDS,
) -> Iterator[Verdict]:
    """Hold every config of the selector to the reference, byte for byte, and time the one that this GPU takes.

    A planted fault comes first. Without a GPU it runs in Triton's interpreter, and says what that leaves out.

    Example: sparsemesh check select
    """
    SELECT.from_environment()
    checked = check_configs(plan_select, device, timeout)
    verdict = checked.verdict
    duels, errors = ([], []) if verdict.failures else _duels(checked.device, rounds, timeout)
    slow = [
        f"{each.config!r} on {each.problem} takes over {MOST_OVER_ONE_BLOCK} times as long as one block; "
        "run `sparsemesh tune --select 512 --again`"
        for each in duels
        if each.lost
    ]
    yield verdict._replace(
        failures=[*verdict.failures, *errors, *slow],
        details=verdict.details | {"timing": [each._asdict() for each in duels]},
        tables=[*verdict.tables, partial(_print_duels, duels)],
    )


def bench_select(
    workload: Annotated[list[str] | None, names_option(WORKLOADS)] = None,
    cub: Annotated[Path | None, typer.Option(metavar="FILE", help="A shared library with CUB's top-k.")] = None,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Time select_topk beside its peers, and select_pools on each plane, after checking each against a stable sort.

    Example: sparsemesh bench select --workload 1x262144
    """
    names, device = chosen(workload, WORKLOADS, "--workload"), bench_device(bool(workload), "a --workload")
    with user_errors():
        SELECT.from_environment()
        peer = load_cub(cub) if cub else None
    result = new_result("select", device, output)
    run_all(
        names, lambda name, note: run_workload(WORKLOADS[name], device, peer), result, select_tables, output, json, OWN
    )


def tuning_jobs(
    sweep: Sweep,
    select: Annotated[list[int] | None, typer.Option(metavar="K", help="The selector, choosing this many.")] = None,
    *,
    scores: ScoresOption = None,
) -> list[SelectJob]:
    """Each k, at each length of row."""
    return select_jobs(select or (), parse_counts(_LENGTHS if scores is None else scores, "--scores"), sweep.tokens)


TOOLS = OpTools(
    checks={"select": check_select},
    device_gates={"select": check_select},
    benchmarks={"select": bench_select},
    tunables=[SELECT],
    tuning_jobs=(tuning_jobs,),
    backend_key="selection",
)
