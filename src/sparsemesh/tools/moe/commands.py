"""What the MoE layer gives to the commands."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from typing import Annotated

import typer

from sparsemesh.core.devices import gpu_of
from sparsemesh.core.launch.job import is_under_torchrun
from sparsemesh.moe.configs import MoEShape
from sparsemesh.moe.lora import MAX_RANK
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.tools.bench.command import (
    EagerOption,
    OutputOption,
    bench_device,
    chosen,
    names_option,
    new_result,
    run_all,
)
from sparsemesh.tools.bench.report import Record
from sparsemesh.tools.check.configs import CONFIG_SECONDS, Checked, ConfigOption, DeviceOption, check_configs
from sparsemesh.tools.check.gate import Report, check_names
from sparsemesh.tools.check.group import GroupOption, judge_group, plan_group, run_group
from sparsemesh.tools.check.verdict import Verdict
from sparsemesh.tools.machine import version_of
from sparsemesh.tools.moe.bench import run_workload
from sparsemesh.tools.moe.check import plan_moe
from sparsemesh.tools.moe.layers import (
    FORMAT_NAMES,
    NAMED,
    check_tunable,
    in_format,
    model_layers,
    parse_shape,
    stored_layers,
)
from sparsemesh.tools.moe.lora.command import bench_lora
from sparsemesh.tools.moe.lora.peers import PEERS as LORA_PEERS
from sparsemesh.tools.moe.model.command import bench_model
from sparsemesh.tools.moe.parallel.transports import check_transports, count_steps
from sparsemesh.tools.moe.peers import PEERS
from sparsemesh.tools.moe.quantized.command import NO_PEER, STEP_SECONDS, Stage, bench_formats, rows_of
from sparsemesh.tools.moe.quantized.peers.table import PEERS as FORMAT_PEERS
from sparsemesh.tools.moe.quantized.rows import TOKENS, Part
from sparsemesh.tools.moe.report import moe_tables
from sparsemesh.tools.moe.tune import MoEJob, moe_jobs
from sparsemesh.tools.moe.workloads import LORA_SET, WORKLOADS
from sparsemesh.tools.op import NamedProblem, OpTools
from sparsemesh.tools.output import JsonOption, TimeoutOption, fail
from sparsemesh.tools.ranks import BackendOption
from sparsemesh.tools.tune.sweep import Sweep

FP8Option = Annotated[bool, typer.Option("--fp8", help="With --format fp8 or mxfp4: FP8 activations.")]


class Half(StrEnum):
    """Of `check moe`."""

    configs = "configs"
    parallel = "parallel"


@contextmanager
def check_moe(
    config: ConfigOption = None,
    only: Annotated[
        Half | None, typer.Option(help="Default: both; parallel under torchrun, configs with --config.")
    ] = None,
    device: DeviceOption = None,
    backend: BackendOption = None,
    ranks: GroupOption = None,
    timeout: TimeoutOption = CONFIG_SECONDS,
) -> Iterator[Verdict]:
    """Hold every config, and ExpertParallel on both transports, to the reference. Planted faults come first.

    Without a GPU it runs in Triton's interpreter and on gloo, and says what that leaves out.

    Example: sparsemesh check moe
    """
    only = only or (Half.configs if config else Half.parallel if is_under_torchrun() else None)
    if only == Half.parallel and (config or device is not None):
        raise ValueError("--config and --device are for the configs; leave them out, or give --only configs")
    job = None if only == Half.configs else plan_group(backend, ranks, timeout)
    report, first = Report([], []), ""
    if only != Half.parallel:
        report, on = check_configs(lambda gpu: plan_moe(gpu, config or ()), device, timeout)
        first = gpu_of(on).name
        if job and not report.passed:
            left_out = "ExpertParallel: it runs the kernels that failed"
            job, report = None, report._replace(not_checked=[*report.not_checked, left_out])
    if job is None:
        yield Checked(report, on).verdict
        return
    with run_group(job, partial(check_transports, timeout), count_steps(job.gpus > 0)) as outcome:
        verdict = judge_group(job, outcome, report)
        yield verdict._replace(where=f"{first}, and on {verdict.where}") if first else verdict


def bench_moe(
    workload: Annotated[
        list[str] | None, names_option(WORKLOADS, f"With --lora or --format: {', '.join(LORA_SET)}.")
    ] = None,
    peer: Annotated[
        list[str] | None,
        names_option(
            PEERS, f"With --lora: {', '.join(LORA_PEERS)}. With --format: {', '.join(FORMAT_PEERS)}; or {NO_PEER}."
        ),
    ] = None,
    lora: Annotated[
        list[int] | None,
        typer.Option(min=1, max=MAX_RANK, metavar="RANK", help="Repeatable. Time LoRA on frozen matrices instead."),
    ] = None,
    format: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Repeatable. Time frozen experts as servers do: {', '.join(TOKENS)}."),
    ] = None,
    fp8: FP8Option = False,
    part: Annotated[list[Part] | None, typer.Option(help="With --format. Repeatable. Default: all.")] = None,
    tokens: Annotated[
        str | None,
        typer.Option(
            metavar="COUNTS",
            help="With --format: forward's, by default 1,16,256 and mostly 4096. Training's if it is the only --part.",
        ),
    ] = None,
    only: Annotated[Stage | None, typer.Option(help="With --format. Default: compile side by side, then time.")] = None,
    timeout: TimeoutOption = STEP_SECONDS,
    narrow_peers: Annotated[
        bool, typer.Option("--narrow-peers", help="Let the peers tune among a few configs, to save minutes.")
    ] = False,
    eager: EagerOption = False,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Time the MoE layer beside its peers and the bmm limit, after checking each against float64.

    Example: sparsemesh bench moe --workload qwen3-30b --peer compiled
    """
    if format:
        if lora or narrow_peers:
            fail("--lora and --narrow-peers are not for --format; leave them out", status=2)
        rows = rows_of(format, workload, peer, part, tokens, fp8)
        bench_formats(rows, bool(workload and eager), only, timeout, eager, output, json)
        return
    if fp8 or part or tokens is not None or only or timeout != STEP_SECONDS:
        fail("--fp8, --part, --tokens, --only and --timeout need a --format; give one, or leave them out", status=2)
    if lora:
        bench_lora(lora, workload, peer, narrow_peers, eager, output, json)
        return
    names, peers = chosen(workload, WORKLOADS, "--workload"), chosen(peer, PEERS, "--peer")
    device = bench_device(bool(workload and eager), "--eager and a --workload")
    result = new_result("moe", device, output)
    result |= {"peers": {name: version_of(PEERS[name].package) for name in peers}, "narrow_peers": narrow_peers}

    def run(name: str, note: Callable[[str], None]) -> Record:
        return run_workload(WORKLOADS[name], device, peers=peers, narrow=narrow_peers, graphs=not eager, note=note)

    run_all(names, run, result, moe_tables, output, json)


def tuning_jobs(
    sweep: Sweep,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME_OR_DIR", help="A transformers model. Only its config is read.")
    ] = None,
    shape: Annotated[list[str] | None, typer.Option(metavar="H,I,E,K", help="A SwiGLU layer of these sizes.")] = None,
    workload: Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"{', '.join(NAMED)}, or all.")] = None,
    *,
    group_size: Annotated[
        list[int] | None,
        typer.Option(min=1, metavar="P", help="Repeatable. Tune one rank's experts in an ExpertParallel on P ranks."),
    ] = None,
    lora: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=MAX_RANK, metavar="RANK", help="Repeatable. Tune backward for LoRA on frozen matrices."
        ),
    ] = None,
    format: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help=f"Repeatable. The experts': {', '.join(FORMAT_NAMES)}. Default: a --model's own."
        ),
    ] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help="Tune experts in fp8 or mxfp4 with FP8 activations.")] = False,
) -> list[MoEJob]:
    """Each distinct layer that the options name."""
    check_names([name for name in workload or () if name != "all"], NAMED, "--workload")
    layers = [layer for name in workload or () for layer in (NAMED.values() if name == "all" else [NAMED[name]])]
    layers_of = model_layers if format else stored_layers
    layers += [*map(parse_shape, shape or ()), *(layer for name in model or () for layer in layers_of(name))]
    layers = [in_format(layer, each, fp8) for each in format or (None,) for layer in layers]
    return moe_jobs(layers, group_size or [1], sweep, lora or ())


def _problem(
    name: str,
    format: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"With --workload. The experts': {', '.join(FORMAT_NAMES)}.")
    ] = None,
    fp8: FP8Option = False,
) -> NamedProblem:
    layer = in_format(NAMED[name], format, fp8)

    def shape(tokens: int) -> MoEShape:
        check_tunable(layer, (tokens,))
        return layer.shape(tokens)

    return NamedProblem(str(layer), WORKLOADS[name].tokens if name in WORKLOADS else None, shape)


TOOLS = OpTools(
    checks={"moe": check_moe},
    # The halves stand apart, since one needs Triton and the other does not.
    device_gates={"moe --only configs": partial(check_moe, only=Half.configs)},
    group_gates={"moe --only parallel": partial(check_moe, only=Half.parallel)},
    benchmarks={"moe": bench_moe, "model": bench_model},
    peers=[peer.package for peer in PEERS.values()],
    tunables=[FORWARD, BACKWARD],
    tuning_jobs=(tuning_jobs,),
    problems={name: _problem(name) for name in NAMED},
    vary_problem=_problem,
    backend_key="fused_moe",
    backend_by_dtype=True,
)
