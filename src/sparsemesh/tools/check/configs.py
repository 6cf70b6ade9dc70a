"""What the gates over an op's configs share. They run on one device."""

import os
from collections.abc import Callable
from typing import Annotated, NamedTuple

import torch
import typer

from sparsemesh.core.backends import path_on
from sparsemesh.core.devices import GPU, gpu_of
from sparsemesh.tools.check.gate import Outcome, Plan, Report, run_gate
from sparsemesh.tools.check.interruption import INTERRUPTED
from sparsemesh.tools.check.verdict import CannotRunError, Verdict, judge
from sparsemesh.tools.machine import describe, version_of
from sparsemesh.tools.output import progress

CONFIG_SECONDS = 300
ConfigOption = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable. Default: the whole menu.")]
DeviceOption = Annotated[int | None, typer.Option(min=0, metavar="N", help="Which GPU. Default: the first.")]


def check_device(index: int | None) -> None:
    """Refuse a GPU that is not there."""
    if index is not None and index >= (count := torch.cuda.device_count()):
        raise ValueError(f"--device is {index}, but torch sees {count} GPUs; give a lower number, or leave it out")


def _gate_device(index: int | None) -> torch.device:
    """The GPU, or the CPU for the interpreter."""
    check_device(index)
    if version_of("triton") is None:
        raise CannotRunError("there are no kernels to check without Triton; run `pip install triton`")
    if torch.cuda.device_count() == 0 or os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    device = torch.device("cuda", index or 0)
    if not (path := path_on(device)).kernels:
        raise CannotRunError(f"there are no kernels to check here: the ops run on {path}")
    return device


class Checked(NamedTuple):
    """What a gate saw, and where."""

    report: Report
    device: torch.device

    @property
    def verdict(self) -> Verdict:
        """With the GPU that it holds for."""
        gpu, verdict = gpu_of(self.device).name, judge(self.report)
        return verdict._replace(where=gpu, details={"machine": describe(self.device) | {"card": gpu}} | verdict.details)


def check_configs(plan_for: Callable[[GPU], Plan], index: int | None, timeout: float) -> Checked:
    """Run the plan for the GPU that `--device` names, with a progress bar."""
    device = _gate_device(index)
    plan = plan_for(gpu_of(device))
    try:
        with progress() as note:
            return Checked(run_gate(plan, device, timeout, note), device)
    except KeyboardInterrupt:
        skipped = [Outcome(probe.op.name, name, str(probe), INTERRUPTED) for probe, name in plan.checks]
        return Checked(Report([], [], plan.not_checked, skipped), device)
