"""`sparsemesh check ring`."""

from typing import Annotated, Any

import torch
import typer

from sparsemesh.checks.ring import Row, cases, check_ring, faults, in_order, watched_check
from sparsemesh.cli.output import JsonOption, fail, print_table, progress_bar, to_json, user_errors
from sparsemesh.cli.ranks import RanksOption, RankTimeoutOption, describe_job, running, where
from sparsemesh.launch import Fault, plan_job
from sparsemesh.launch.job import is_under_torchrun
from sparsemesh.machine import describe

_MOST_SIMULATED = 32
_CPU = torch.device("cpu")


def _steps(ranks: int) -> int:
    return len(faults(ranks)) + len(cases(ranks, _CPU))


def _print(rows: list[Row], setting: dict[str, Any]) -> None:
    typer.echo(f"Checked {where(setting)}")
    arms = [[row.name, "yes" if row.passed else "NO", row.finding or "nothing"] for row in rows if row.planted]
    print_table([["planted fault", "caught", "as"], *arms], justify_right=False)
    checked = [[row.name, row.finding or "ok"] for row in rows if not row.planted]
    print_table([["case", "against float64"], *checked], justify_right=False)
    if setting["backend"] != "nccl":
        typer.echo("On the CPU the blocks ran in plain PyTorch, so this says nothing of cuDNN, flash or our kernel.")
    if setting["ranks"] == 1:
        typer.echo("With one rank nothing travels. Use --ranks or torchrun for more.")


def _report(
    rows: list[Row], setting: dict[str, Any], json: bool, fault: Fault | None = None, leads: bool = True
) -> None:
    wrong = [row for row in rows if not row.passed]
    if leads and json:
        result = {"passed": not (wrong or fault), **setting, "rows": [row._asdict() for row in rows]}
        typer.echo(to_json(result | {"fault": fault and fault._asdict()}))
    elif leads:
        _print(rows, setting)
    if fault:
        fail(fault.message)
    if wrong:
        fail(f"{wrong[0].name}: {wrong[0].finding or 'this planted fault was not caught'} ({len(wrong)} rows failed)")
    if leads and not json:
        typer.echo("Passed: every planted fault was caught, and every case is within the accuracy rule.")


def _simulated(ranks: int, json: bool) -> None:
    from sparsemesh import sim

    if is_under_torchrun() or not 1 <= ranks <= _MOST_SIMULATED:
        fail(f"--backend sim holds 1 to {_MOST_SIMULATED} --ranks in one process, without torchrun", status=2)
    try:
        with progress_bar() as bar:
            task = bar.add_task("simulating", total=ranks * _steps(ranks))
            result = sim.simulate(lambda: [*check_ring(_CPU, lambda _: bar.advance(task))], "h100-4x8", ranks=ranks)
    except sim.SimulationError as error:
        fail(str(error))
    setting = {"machine": describe(_CPU), "backend": "sim", "ranks": ranks, "nodes": 1, "shared_gpus": False}
    _report(in_order(result.returns), setting, json)


def ring(
    backend: Annotated[
        str | None, typer.Option(metavar="nccl|gloo|sim", help="Default: nccl on a GPU, or gloo.")
    ] = None,
    ranks: RanksOption = None,
    timeout: RankTimeoutOption = 120,
    json: JsonOption = False,
) -> None:
    """Hold ring attention to one device's answer, on ranks that this starts, or on those of torchrun.

    Planted faults come first. Then come windows, packed documents, odd lengths, the split by head, and decoding.

    Example: sparsemesh check ring --ranks 4
    """
    if backend == "sim":
        return _simulated(8 if ranks is None else ranks, json)
    if backend not in (None, "nccl", "gloo"):
        fail(f"--backend must be nccl, gloo or sim; got {backend!r}", status=2)
    with user_errors():
        job = plan_job(backend, ranks, timeout)
    with running(job, watched_check, _steps(job.size)) as outcome:
        _report(in_order(outcome.told), describe_job(job), json, outcome.fault, job.leads)
