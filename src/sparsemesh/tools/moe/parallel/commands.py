"""`sparsemesh bench experts`. Expert parallelism's gate is a half of `check moe`."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Annotated

import torch
import typer

from sparsemesh.core.launch import Job, plan_job
from sparsemesh.tools.bench.command import OutputOption, chosen, new_group_result, print_tables, save
from sparsemesh.tools.bench.report import Record
from sparsemesh.tools.check.worker import WorkError
from sparsemesh.tools.moe.parallel.bench import on_ranks, on_shared_gpu
from sparsemesh.tools.moe.parallel.report import experts_tables
from sparsemesh.tools.moe.parallel.shared_gpu import shared_gpu_worker
from sparsemesh.tools.moe.workloads import TRAINING_SET, Workload
from sparsemesh.tools.op import OpTools
from sparsemesh.tools.output import JsonOption, fail, print_result, progress, user_errors
from sparsemesh.tools.ranks import BackendOption, RanksOption, RankTimeoutOption, running

PARTS = ("ranks", "shared", "predicted")
WORKLOADS = TRAINING_SET | {"tiny": Workload(256, 64, 32, 16, 4)}
_TOPOLOGY, _GROUP, _STEPS = "h100-8", 8, 7
_TAKING_TURNS = "Ranks took turns on a GPU, so their times mean nothing. Give each rank a GPU of its own."


def _print(result: Record) -> None:
    if result.get("on_ranks") or result.get("on_shared_card"):
        typer.echo(f"Measured on {result['machine']['device']}\n")
    print_tables(experts_tables(result))
    if absence := result.get("no_symmetric_memory"):
        typer.echo(f"Symmetric memory is absent: {absence}.")
    if result.get("on_ranks") and result["shared_gpus"]:
        typer.echo(_TAKING_TURNS)


def _parts(given: list[str] | None, job: Job, workload: Workload) -> list[str]:
    """By default, all that this machine can do."""
    usual = ["ranks"] if job.joined_as else PARTS if job.gpus else ["predicted"]
    parts = chosen(given or list(usual), PARTS, "--part")
    if job.joined_as and parts != ["ranks"]:
        raise ValueError("under torchrun, --part can only be ranks")
    if "shared" in parts and not job.gpus:
        raise ValueError("--part shared needs an NVIDIA GPU; --part predicted runs on the CPU")
    if "ranks" in parts and workload.experts % job.size:
        raise ValueError(f"--ranks must divide the workload's {workload.experts} experts; got {job.size}")
    return parts


def _share_a_gpu(result: Record, workload: Workload, waves: int | None, seconds: float) -> list[str]:
    """Add a record to `result` for each way of sharing. Return what failed."""
    result["on_shared_card"], failures, device = [], [], torch.device("cuda", 0)
    ways = list(dict.fromkeys([(waves, True), (waves, False), (1, False)]))
    with progress() as note, shared_gpu_worker(seconds, device) as worker:
        for done, way in enumerate(ways):
            note("ranks as streams", done, len(ways))
            try:
                result["on_shared_card"].append(worker.call(on_shared_gpu, workload, _GROUP, *way, device))
            except WorkError as error:
                failures.append(f"the ranks as streams: {error}")
    return failures


def _predict(result: Record, workload: Workload, waves: int | None) -> list[str]:
    """Add the simulator's record to `result`. Return what failed."""
    from sparsemesh.tools.moe.parallel.predicted import predict  # The simulator would slow every command's start.

    with progress() as note:
        note("simulating", 0, 1)
        try:
            result["predicted"] = predict(workload, _TOPOLOGY, _GROUP, waves)
        except torch.OutOfMemoryError:
            return [f"{workload.tokens} tokens do not fit on a GPU of {_TOPOLOGY}; lower --tokens"]
    return []


def bench_experts(
    workload: Annotated[str, typer.Option(metavar="NAME", help=f"{', '.join(WORKLOADS)}.")] = "qwen3-30b",
    part: Annotated[list[str] | None, typer.Option(metavar="|".join(PARTS), help="Repeatable.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="On each rank.")] = None,
    waves: Annotated[int | None, typer.Option(min=1, max=13, metavar="N", help="As for ExpertParallel.")] = None,
    backend: BackendOption = None,
    ranks: RanksOption = None,
    timeout: RankTimeoutOption = 240,
    output: OutputOption = None,
    json: JsonOption = False,
) -> None:
    """Check and time ExpertParallel: on a rank for each GPU, on eight ranks that share one, and in the simulator.

    Example: sparsemesh bench experts --part ranks
    """
    with user_errors():
        sizes = WORKLOADS[chosen([workload], WORKLOADS, "--workload")[0]]
        sizes = replace(sizes, tokens=tokens or sizes.tokens, real_routing=False)
        job = plan_job(backend, ranks, timeout)
        parts = _parts(part, job, sizes)
    output = output if job.leads else None
    result = new_group_result("experts", job, output) | {"shape": asdict(sizes)}
    # Under torchrun the report comes before any process leaves, since one that fails ends the others.
    with ExitStack() as stack:
        failures = []
        if "ranks" in parts:
            outcome = stack.enter_context(running(job, partial(on_ranks, sizes, waves, timeout), _STEPS))
            failures += [outcome.fault.message] if outcome.fault else []
            result |= {"shared_gpus": outcome.shared_gpus, **next(iter(outcome.told[0]), {})}
            save(result, output)
        if "shared" in parts:
            failures += _share_a_gpu(result, sizes, waves, timeout)
            save(result, output)
        if "predicted" in parts:
            failures += _predict(result, sizes, waves)
            save(result, output)
        if job.leads:
            print_result(result, json, _print)
        if failures:
            fail("\n".join(failures))


TOOLS = OpTools(benchmarks={"experts": bench_experts})
