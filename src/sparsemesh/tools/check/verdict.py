"""What every gate hands to the `check` commands, and how they say it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, NamedTuple

import typer

from sparsemesh.tools.check.gate import Report
from sparsemesh.tools.check.interruption import INTERRUPTED, interruptible
from sparsemesh.tools.output import FORMAT_VERSION, fail, print_json, print_table, user_errors


class Verdict(NamedTuple):
    """What one gate found."""

    summary: str
    """What held, if it passed."""
    failures: list[str]
    not_checked: list[str]
    details: dict[str, Any]
    """The rest of its JSON."""
    tables: list[Callable[[], None]]
    """Each prints a part of the details."""
    where: str = ""
    leads: bool = True
    """Whether this process speaks for the job."""

    def as_json(self) -> dict[str, Any]:
        """With the keys that all gates have in common first."""
        common = {"passed": not self.failures, "failures": self.failures, "not_checked": self.not_checked}
        return {"format": FORMAT_VERSION} | common | self.details


Gate = AbstractContextManager[Verdict]
"""Entering it runs the checks. Report inside the block: under torchrun, no process leaves it until all can."""


class CannotRunError(ValueError):
    """This machine lacks what a gate needs. `sparsemesh check` skips that gate."""


def _print_report(report: Report) -> None:
    arms = [[arm.fault, "yes" if arm.caught else "NO", arm.finding or "nothing"] for arm in report.red_arms]
    print_table([["planted fault", "caught", "as"], *arms], justify_right=False)
    results = {outcome[:3]: "FAILED" if outcome.finding else "ok" for outcome in report.outcomes}
    results |= {outcome[:3]: "skipped" for outcome in report.skipped}
    problems = list(dict.fromkeys(problem for _, _, problem in results))
    if len(problems) == len(results):
        rows = [["op", "config", "problem", "result"], *([*key, result] for key, result in results.items())]
    else:
        for number, problem in enumerate(problems, start=1):
            typer.echo(f"Problem {number}: {problem}")
        configs = dict.fromkeys((op, config) for op, config, _ in results)
        rows = [["op", "config", *map(str, range(1, len(problems) + 1))]]
        rows += [[op, config, *(results.get((op, config, each), "") for each in problems)] for op, config in configs]
    print_table(rows, justify_right=False)


def judge(report: Report) -> Verdict:
    """The verdict of a gate that planted faults, and then held an op to its reference."""
    failures = [f"{op} {name!r} on {problem}: {finding}" for op, name, problem, finding in report.outcomes if finding]
    if missed := [arm.fault for arm in report.red_arms if not arm.caught]:
        failures.append(f"a planted fault was not caught, so no other result here can be trusted: {'; '.join(missed)}")
    if any(outcome.finding == INTERRUPTED for outcome in report.skipped):
        failures.append(INTERRUPTED)
    if not (failures or report.passed):
        failures.append("no check ran" if report.red_arms else "no fault could be planted, so nothing is proved")
    details = {
        "red_arms": [arm._asdict() for arm in report.red_arms],
        "checks": [outcome._asdict() for outcome in report.outcomes],
        "skipped": [outcome._asdict() for outcome in report.skipped],
    }
    summary = f"{len(report.outcomes)} checks, and every planted fault was caught"
    tables: list[Callable[[], None]] = [partial(_print_report, report)]
    return Verdict(summary, failures, [*report.not_checked], details, tables)


def conclude(gate: Gate, json: bool) -> None:
    """Run a gate, print what it found, and fail unless it passed."""
    with interruptible() as finish, suppress(KeyboardInterrupt), user_errors(), gate as verdict:
        finish()
        if verdict.leads and json:
            print_json(verdict.as_json())
        elif verdict.leads:
            typer.echo(f"Checked on {verdict.where}")
            for show in verdict.tables:
                show()
            for what in verdict.not_checked:
                typer.echo(f"Not checked: {what}.")
            if not verdict.failures:
                typer.echo(f"Passed: {verdict.summary}.")
        if verdict.failures:
            fail("\n".join(verdict.failures))
        return
    fail(INTERRUPTED)
