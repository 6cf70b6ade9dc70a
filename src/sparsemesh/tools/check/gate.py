"""A gate over an op's configs: first planted faults, which must be caught, then each config on each problem."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from sparsemesh.core.backends import why_missing
from sparsemesh.core.devices import GPU, INTERPRETER, gpu_of
from sparsemesh.tools.check.repeats import RedArm
from sparsemesh.tools.check.vetting import Probe, compile_all, objection
from sparsemesh.tools.check.worker import HungError, UnsuitedError, Worker, WorkError, call_all, usable_cores

Note = Callable[[str, int, int], None]
"""Hears what is going on, how many such steps are done, and how many there are."""
_Findings = dict[int, str | WorkError | None]

MOST_HANGS = 3
"""Each hang costs the whole time limit, so a GPU on which everything hangs would hold a gate for hours."""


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
    not_checked: Sequence[str] = ()
    """In words, with the reasons. It covers `skipped` too."""
    skipped: Sequence[Outcome] = ()
    """Checks that were planned and did not run. The finding says why."""

    @property
    def can_fail(self) -> bool:
        """Whether faults were planted, and each was caught for what it is."""
        return bool(self.red_arms) and all(arm.caught for arm in self.red_arms)

    @property
    def passed(self) -> bool:
        """Green outcomes count only from a gate that can fail."""
        return self.can_fail and bool(self.outcomes) and all(outcome.finding is None for outcome in self.outcomes)


def check_names(given: Collection[str], known: Collection[str], option: str) -> None:
    """Refuse a name that an option does not take."""
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"{option} must be one of {', '.join(known)}; got {unknown[0]!r}")


def blind_spots(gpu: GPU) -> list[str]:
    """What no op's gate can show on this GPU."""
    if gpu == INTERPRETER:
        return [
            "the compiled kernels, and whether they fit a GPU: the interpreter runs their source, on NumPy",
            "the Hopper kernels, which are CUDA C++: where a config names them, Triton's stood in",
            "that results repeat: it runs one program at a time, so it has no races, and each config ran once",
            f"the configs of other architectures than sm_{gpu.arch}",
        ]
    missing = gpu.arch == 90 and why_missing()
    return [f"the Hopper kernels, for which Triton's stood in: {missing}"] if missing else []


def _findings(tasks: Sequence[tuple[Probe, str]], device: torch.device, seconds: float, note: Note) -> _Findings:
    """By the task's number. Some are missing if too many hung."""
    gpu, on_gpu = gpu_of(device), device.type == "cuda"
    findings: _Findings = {}
    if on_gpu:
        for done, (number, compiled) in enumerate(compile_all(tasks, gpu, seconds, usable_cores()), start=1):
            if reason := objection(compiled, gpu, allow_spills=True):
                findings[number] = HungError(reason) if isinstance(compiled, HungError) else reason
            note("compiling", done, len(tasks))
            if _has_hung_too_often(findings):
                return findings

    left = [number for number in range(len(tasks)) if number not in findings]
    workers = [Worker(seconds, device, interpret=not on_gpu) for _ in range(1 if on_gpu else usable_cores())]
    note("checking", len(findings), len(tasks))
    for place, finding in call_all(workers, [partial(tasks[n][0].check, tasks[n][1], device) for n in left]):
        findings[left[place]] = finding
        note("checking", len(findings), len(tasks))
        if _has_hung_too_often(findings):
            break
    return findings


def _has_hung_too_often(findings: _Findings) -> bool:
    return sum(isinstance(finding, HungError) for finding in findings.values()) >= MOST_HANGS


def _in_words(skipped: Sequence[Outcome]) -> Iterator[str]:
    for reason in dict.fromkeys(outcome.finding for outcome in skipped):
        configs = [outcome.config for outcome in skipped if outcome.finding == reason]
        yield f"{len(configs)} of the checks, those of {', '.join(dict.fromkeys(configs))}: {reason}"


def run_gate(plan: Plan, device: torch.device, seconds: float, note: Note) -> Report:
    """Run a plan on a GPU, or on the CPU in Triton's interpreter. Each step may take `seconds`."""
    tasks = [*((probe, name) for _, probe, name in plan.red_arms), *plan.checks]
    findings = _findings(tasks, device, seconds, note)
    red_arms, outcomes, skipped, unplanted = [], list[Outcome](), list[Outcome](), []
    for number, (probe, name) in enumerate(tasks):
        found = findings.get(number, UnsuitedError(f"the gate stopped when {MOST_HANGS} steps had hung"))
        finding, ran = None if found is None else str(found), not isinstance(found, UnsuitedError)
        if number >= len(plan.red_arms):
            (outcomes if ran else skipped).append(Outcome(probe.op.name, name, str(probe), finding))
        elif ran:
            arm = plan.red_arms[number][0]
            red_arms.append(Planted(arm.fault, (finding or "").startswith(arm.finding), finding))
        else:
            unplanted.append(f"a planted fault in {name}: {finding}")
    return Report(red_arms, outcomes, [*_in_words(skipped), *unplanted, *plan.not_checked], skipped)
