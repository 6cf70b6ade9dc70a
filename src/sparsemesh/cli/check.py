"""`sparsemesh check`."""

import os
from collections.abc import Callable, Sequence
from typing import Annotated

import torch
import typer

from sparsemesh.card import Card, card_of
from sparsemesh.checks.gate import Plan, Report, run_gate
from sparsemesh.checks.moe import plan_moe
from sparsemesh.cli.output import JsonOption, TimeoutOption, fail, print_table, progress, to_json, user_errors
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


def print_gate(plan: Plan, report: Report, device: torch.device) -> None:
    """The planted faults, each config on each problem, and what was left out."""
    typer.echo(f"Checked on {card_of(device).name}\n")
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


def check_configs(plan_for: Callable[[Card], Plan], device: int | None, timeout: float, json: bool) -> None:
    """Run a gate, print what it found, and fail unless it passed."""
    with user_errors():
        chosen = gate_device(device)
        plan = plan_for(card_of(chosen))
        with progress() as note:
            report = run_gate(plan, chosen, timeout, note)
    if not json:
        print_gate(plan, report, chosen)
    conclude(plan, report, chosen, json)


@app.command()
def moe(
    config: ConfigOption = None,
    device: DeviceOption = None,
    timeout: TimeoutOption = 300,
    json: JsonOption = False,
) -> None:
    """Force every forward and backward config in turn, and hold each to the reference. Planted faults come first.

    Without a GPU it runs in Triton's interpreter, and says what that leaves out.

    Example: sparsemesh check moe
    """
    check_configs(lambda card: plan_moe(card, config or ()), device, timeout, json)
