"""`sparsemesh check moe`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from sparsemesh.cli.check_configs import (
    CONFIG_SECONDS,
    ConfigOption,
    DeviceOption,
    gate_device,
    judge_configs,
    run_configs,
)
from sparsemesh.cli.check_group import GroupOption, judge_group, plan_group, run_group
from sparsemesh.cli.check_verdict import Verdict, conclude
from sparsemesh.cli.output import JsonOption, TimeoutOption
from sparsemesh.cli.ranks import BackendOption
from sparsemesh.core.devices import gpu_of
from sparsemesh.core.launch.job import is_under_torchrun
from sparsemesh.tools.check.gate import Report
from sparsemesh.tools.moe.check import plan_moe
from sparsemesh.tools.moe.parallel.transports import check_transports, count_steps


class Half(StrEnum):
    """Of `check moe`."""

    configs = "configs"
    parallel = "parallel"


@contextmanager
def gate(
    only: Half | None,
    configs: Sequence[str] = (),
    device: int | None = None,
    backend: str | None = None,
    ranks: int | None = None,
    timeout: float = CONFIG_SECONDS,
) -> Iterator[Verdict]:
    """The configs on one device, and then `ExpertParallel` on a group."""
    if only == Half.parallel and (configs or device is not None):
        raise ValueError("--config and --device are for the configs; leave them out, or give --only configs")
    job = None if only == Half.configs else plan_group(backend, ranks, timeout)
    report, first = Report([], []), ""
    if only != Half.parallel:
        chosen = gate_device(device)
        report, first = run_configs(plan_moe(gpu_of(chosen), configs), chosen, timeout), gpu_of(chosen).name
        if job and not report.passed:
            left_out = "ExpertParallel: it runs the kernels that failed"
            job, report = None, report._replace(not_checked=[*report.not_checked, left_out])
    if job is None:
        yield judge_configs(report, chosen)
        return
    with run_group(job, partial(check_transports, timeout), count_steps(job.gpus > 0)) as outcome:
        verdict = judge_group(job, outcome, report)
        yield verdict._replace(where=f"{first}, and on {verdict.where}") if first else verdict


def moe(
    config: ConfigOption = None,
    only: Annotated[
        Half | None, typer.Option(help="Default: both; parallel under torchrun, configs with --config.")
    ] = None,
    device: DeviceOption = None,
    backend: BackendOption = None,
    ranks: GroupOption = None,
    timeout: TimeoutOption = CONFIG_SECONDS,
    json: JsonOption = False,
) -> None:
    """Hold every config, and ExpertParallel on both transports, to the reference. Planted faults come first.

    Without a GPU it runs in Triton's interpreter and on gloo, and says what that leaves out.

    Example: sparsemesh check moe
    """
    only = only or (Half.configs if config else Half.parallel if is_under_torchrun() else None)
    conclude(gate(only, config or (), device, backend, ranks, timeout), json)
