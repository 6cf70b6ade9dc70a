"""`sparsemesh check`."""

import os
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import partial
from typing import Annotated

import torch
import typer

from sparsemesh.card import Card, card_of
from sparsemesh.checks.gate import Outcome, Plan, Planted, Report, run_gate
from sparsemesh.checks.moe import plan_moe
from sparsemesh.checks.transports import check_transports, count_steps
from sparsemesh.cli.output import JsonOption, TimeoutOption, fail, print_table, progress, to_json, user_errors
from sparsemesh.cli.ranks import BackendOption, running
from sparsemesh.launch import Job, plan_job
from sparsemesh.launch.job import is_under_torchrun
from sparsemesh.machine import describe, version_of
from sparsemesh.paths import path_on

app = typer.Typer(
    help="Prove the kernels, or the collectives, on this machine. Example: sparsemesh check moe", no_args_is_help=True
)

ConfigOption = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable. Default: the whole menu.")]
DeviceOption = Annotated[int | None, typer.Option(min=0, metavar="N", help="Which GPU. Default: the first.")]


def gate_device(index: int | None) -> torch.device:
    """The card, or the CPU for the interpreter."""
    if version_of("triton") is None:
        raise ValueError("there are no kernels to check without Triton; run `pip install triton`")
    count = torch.cuda.device_count()
    if index is not None and index >= count:
        raise ValueError(f"--device is {index}, but torch sees {count} GPUs; give a lower number, or leave it out")
    if count == 0 or os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    device = torch.device("cuda", index or 0)
    if not (path := path_on(device)).kernels:
        raise ValueError(f"there are no kernels to check here: the ops run on {path}")
    return device


def print_gate(plan: Plan, report: Report, device: torch.device, where: str | None = None) -> None:
    """The planted faults, each config on each problem, and what was left out."""
    typer.echo(f"Checked on {where or card_of(device).name}\n")
    arms = [[arm.fault, "yes" if arm.caught else "NO", arm.finding or "nothing"] for arm in report.red_arms]
    print_table([["planted fault", "caught", "as"], *arms], justify_right=False)
    problems = list(dict.fromkeys(outcome.problem for outcome in report.outcomes))
    for number, problem in enumerate(problems, start=1):
        typer.echo(f"Problem {number}: {problem}")
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for op, config, problem, finding in report.outcomes:
        cells.setdefault((op, config), {})[problem] = "ok" if finding is None else "FAILED"
    rows = [[*key, *(row.get(problem, "") for problem in problems)] for key, row in cells.items()]
    print_table([["op", "config", *map(str, range(1, len(problems) + 1))], *rows], justify_right=False)
    for what in plan.not_checked:
        typer.echo(f"Not checked: {what}.")


def conclude(
    plan: Plan, report: Report, device: torch.device, json: bool, objections: Sequence[str] = (), **more: object
) -> None:
    """Print the verdict, or the JSON with `more` in it. Fail unless the gate passed and there are no `objections`."""
    passed = report.passed and not objections
    if json:
        result = {
            "passed": passed,
            "machine": describe(device) | {"card": card_of(device).name},
            "red_arms": [arm._asdict() for arm in report.red_arms],
            "checks": [outcome._asdict() for outcome in report.outcomes],
            "not_checked": plan.not_checked,
        }
        typer.echo(to_json(result | more))
    elif passed:
        configs = len({(outcome.op, outcome.config) for outcome in report.outcomes})
        typer.echo(f"Passed: {len(report.outcomes)} checks of {configs} configs, and every planted fault was caught.")
    failures = [f"{op} {name!r} on {problem}: {finding}" for op, name, problem, finding in report.outcomes if finding]
    if not report.can_fail:
        failures.append("a planted fault was not caught, so no other result here can be trusted")
    if not passed:
        fail("\n".join(["the check failed", *failures, *objections]))


def _report(plan: Plan, report: Report, device: torch.device, json: bool) -> None:
    if not json:
        print_gate(plan, report, device)
    conclude(plan, report, device, json)


def check_configs(plan_for: Callable[[Card], Plan], device: int | None, timeout: float, json: bool) -> None:
    """Run a gate, print what it found, and fail unless it passed."""
    with user_errors():
        chosen = gate_device(device)
        plan = plan_for(card_of(chosen))
        with progress() as note:
            report = run_gate(plan, chosen, timeout, note)
    _report(plan, report, chosen, json)


class Half(StrEnum):
    """Of `check moe`."""

    configs = "configs"
    parallel = "parallel"


def _group(backend: str | None, ranks: int | None, timeout: float) -> Job:
    """A single GPU is shared by four ranks, since a group of one sends nothing."""
    job = plan_job(backend, ranks, timeout)
    return plan_job(backend, 4, timeout) if job.size == 1 and ranks is None and not job.joined_as else job


@app.command()
def moe(
    config: ConfigOption = None,
    only: Annotated[
        Half | None, typer.Option(help="Default: both; parallel under torchrun, configs with --config.")
    ] = None,
    device: DeviceOption = None,
    backend: BackendOption = None,
    ranks: Annotated[
        int | None, typer.Option(metavar="N", help="Default: torchrun's, or one for each GPU, or 4.")
    ] = None,
    timeout: TimeoutOption = 300,
    json: JsonOption = False,
) -> None:
    """Hold every config, and ExpertParallel on both transports, to the reference. Planted faults come first.

    Without a GPU it runs in Triton's interpreter and on gloo, and says what that leaves out.

    Example: sparsemesh check moe
    """
    only = only or (Half.configs if config else Half.parallel if is_under_torchrun() else None)
    if only == Half.configs:
        check_configs(lambda card: plan_moe(card, config or ()), device, timeout, json)
        return
    with user_errors():
        if config or (only and device is not None):
            raise ValueError("--config and --device are for the configs; leave them out, or give --only configs")
        job = _group(backend, ranks, timeout)
        chosen, plan, report = job.device(job.own_ranks[0]), Plan([], [], []), Report([], [])
        if not only:
            chosen = gate_device(device)
            plan = plan_moe(card_of(chosen))
            with progress() as note:
                report = run_gate(plan, chosen, timeout, note)
    if not only and not report.passed:  # ExpertParallel runs those same kernels.
        _report(plan, report, chosen, json)
    with running(job, partial(check_transports, timeout), count_steps(job.gpus > 0)) as outcome:
        told = outcome.told[0]
        report.red_arms.extend(item for item in told if isinstance(item, Planted))
        report.outcomes.extend(item for item in told if isinstance(item, Outcome))
        left_out = [item for item in told if isinstance(item, str)]
        if outcome.shared_gpus:
            left_out.append("transfers between GPUs, or ranks that run at once: they took turns on a card")
        plan = plan._replace(not_checked=[*plan.not_checked, *left_out])
        if job.leads:
            if not json:
                print_gate(plan, report, chosen, f"{job.size} ranks on {job.backend}" if only else None)
            conclude(plan, report, chosen, json, [outcome.fault.message] if outcome.fault else [])
        elif outcome.fault or not report.passed:
            raise typer.Exit(1)
