"""A gate over an op's configs: first planted faults, which must be caught, then each config on each problem."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from sparsemesh.card import card_of
from sparsemesh.checks.vetting import Probe, RedArm, compile_all, objection
from sparsemesh.checks.worker import Worker, call_all, usable_cores

Note = Callable[[str, int, int], None]
"""Hears what is going on, how many such steps are done, and how many there are."""


class Plan(NamedTuple):
    """What a gate runs, as probes with the names of configs, and what it leaves out."""

    red_arms: Sequence[tuple[RedArm, Probe, str]]
    checks: Sequence[tuple[Probe, str]]
    not_checked: Sequence[str]


class Planted(NamedTuple):
    """What became of a red arm."""

    fault: str
    caught: bool
    finding: str | None


class Outcome(NamedTuple):
    """One config on one problem. No finding is a pass."""

    op: str
    config: str
    problem: str
    finding: str | None


class Report(NamedTuple):
    """All that a gate saw."""

    red_arms: list[Planted]
    outcomes: list[Outcome]

    @property
    def can_fail(self) -> bool:
        """Whether faults were planted, and each was caught for what it is."""
        return bool(self.red_arms) and all(arm.caught for arm in self.red_arms)

    @property
    def passed(self) -> bool:
        """Green outcomes count only from a gate that can fail."""
        return self.can_fail and bool(self.outcomes) and all(outcome.finding is None for outcome in self.outcomes)


def run_gate(plan: Plan, device: torch.device, seconds: float, note: Note) -> Report:
    """Run a plan on a card, or on the CPU in Triton's interpreter. Each step may take `seconds`."""
    card, on_gpu = card_of(device), device.type == "cuda"
    tasks = [*((probe, name) for _, probe, name in plan.red_arms), *plan.checks]
    findings: dict[int, str | None] = {}
    if on_gpu:
        for done, (number, compiled) in enumerate(compile_all(tasks, card, seconds, usable_cores()), start=1):
            if reason := objection(compiled, card, allow_spills=True):
                findings[number] = reason
            note("compiling", done, len(tasks))

    left = [number for number in range(len(tasks)) if number not in findings]
    workers = [Worker(seconds, device, interpret=not on_gpu) for _ in range(1 if on_gpu else usable_cores())]
    note("checking", len(findings), len(tasks))
    for place, finding in call_all(workers, [partial(tasks[n][0].check, tasks[n][1], device) for n in left]):
        findings[left[place]] = None if finding is None else str(finding)
        note("checking", len(findings), len(tasks))

    return Report(
        [
            Planted(arm.fault, (findings[number] or "").startswith(arm.finding), findings[number])
            for number, (arm, _, _) in enumerate(plan.red_arms)
        ],
        [
            Outcome(probe.op.name, name, str(probe), findings[number])
            for number, (probe, name) in enumerate(plan.checks, start=len(plan.red_arms))
        ],
    )
