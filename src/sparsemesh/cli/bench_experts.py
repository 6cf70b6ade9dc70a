"""`sparsemesh bench experts`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from typing import Annotated, Any

import torch
import typer

from sparsemesh.bench.experts import ALONE, PHASES, on_ranks, on_shared_card
from sparsemesh.bench.experts_predicted import predict
from sparsemesh.bench.report import FORMAT_VERSION
from sparsemesh.bench.workloads import TRAINING_SET, Workload
from sparsemesh.checks.shared_card import shared_card_worker
from sparsemesh.checks.worker import WorkError
from sparsemesh.cli.bench import OutputOption, chosen, save
from sparsemesh.cli.output import JsonOption, check_writable, fail, print_table, progress, to_json, user_errors
from sparsemesh.cli.ranks import BackendOption, RanksOption, RankTimeoutOption, describe_job, running
from sparsemesh.launch import Job, plan_job

PARTS = ("ranks", "shared", "predicted")
WORKLOADS = TRAINING_SET | {"tiny": Workload(256, 64, 32, 16, 4)}
_TOPOLOGY, _GROUP, _STEPS = "h100-8", 8, 5
_TAKING_TURNS = "Ranks took turns on a GPU, so their times mean nothing. Give each rank a GPU of its own."


def _measured_table(title: str, records: dict[str, Any], flops: float) -> None:
    """Each figure is followed by its ratio to `fused_moe`'s."""
    alone = records[ALONE]
    phases = [phase for phase in PHASES if phase in alone]
    rows = [["", *(f"{phase.replace('_', '+')} ms" for phase in phases), "TFLOP/s a GPU", "kept MiB", "in a graph"]]
    for name, record in records.items():
        times = (f"{record[each]['ms']:.3f} ({record[each]['ms'] / alone[each]['ms']:.3f}x)" for each in phases)
        kept = f"{record['kept_bytes'] / 2**20:.1f} ({record['kept_bytes'] / alone['kept_bytes']:.2f}x)"
        rate = 3 * flops / record[PHASES[1]]["ms"] / 1e9
        rows.append([name, *times, f"{rate:.0f}", kept, "yes" if record["graph"] else "no"])
    typer.echo(title)
    print_table(rows)


def _print(result: dict[str, Any], workload: Workload) -> None:
    flops = 6 * workload.tokens * workload.top_k * workload.model_width * workload.expert_width
    where = f"Measured on {result['machine']['device']}"
    if records := result.get("on_ranks"):
        _measured_table(f"{where}: a group of {result['ranks']}, against {ALONE} on one rank's tokens", records, flops)
        if result["no_symmetric_memory"]:
            typer.echo(f"Symmetric memory is absent: {result['no_symmetric_memory']}.")
        if result["shared_gpus"]:
            typer.echo(_TAKING_TURNS)
    for records in result.get("on_shared_card", ()):
        _measured_table(
            f"{where}: {_GROUP} ranks as streams, against {ALONE} on all their tokens", records, _GROUP * flops
        )
    if found := result.get("predicted"):
        typer.echo(f"Predicted for {found['topology']}, on collectives")
        rows = [
            [
                name,
                f"{each['ms']:.3f}",
                f"{each['tflops']:.0f}",
                f"{each['hidden']:.0%}",
                f"{each['sent_bytes'] / each['least_bytes']:.4f}x",
            ]
            for name, each in ((name, found[name]) for name in ("forward", "backward"))
        ]
        print_table([["", "ms", "TFLOP/s a GPU", "communication hidden", "bytes sent, of the least"], *rows])
        kept = found["kept_bytes"]
        typer.echo(f"Kept for backward: {kept / 2**20:.1f} MiB, {kept / found['kept_bytes_alone']:.2f}x {ALONE}'s")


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


def _share_a_card(result: dict[str, Any], measure: Callable[..., Any], seconds: float) -> list[str]:
    """Add the records without graphs and with them to `result`. Return what failed."""
    result["on_shared_card"], failures, device = [], [], torch.device("cuda", 0)
    with progress() as note, shared_card_worker(seconds, device) as worker:
        for graph in (False, True):
            note("ranks as streams", graph, 2)
            try:
                result["on_shared_card"].append(worker.call(measure, graph, device))
            except WorkError as error:
                failures.append(f"the ranks as streams, {'in' if graph else 'without'} graphs, {error}")
    return failures


def experts(
    workload: Annotated[str, typer.Option(metavar="NAME", help=f"{', '.join(WORKLOADS)}.")] = "qwen3-30b",
    part: Annotated[list[str] | None, typer.Option(metavar="|".join(PARTS), help="Repeatable.")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="On each rank.")] = None,
    waves: Annotated[int | None, typer.Option(min=1, max=13, metavar="N", help="As for ExpertParallel.")] = None,
    movers: Annotated[
        int | None, typer.Option(min=1, max=8, metavar="N", help="A stream's multiprocessors for transfers.")
    ] = None,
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
        sizes, job = (
            replace(sizes, tokens=tokens or sizes.tokens, real_routing=False),
            plan_job(backend, ranks, timeout),
        )
        parts = _parts(part, job, sizes)
    output = output if job.leads else None
    if output:
        check_writable(output, "--output")
    result: dict[str, Any] = {
        "format": FORMAT_VERSION,
        "benchmark": "experts",
        **describe_job(job),
        "shape": asdict(sizes),
    }
    # Under torchrun the report comes before any process leaves, since one that fails ends the others.
    with ExitStack() as stack:
        failures = []
        if "ranks" in parts:
            outcome = stack.enter_context(running(job, partial(on_ranks, sizes, waves, timeout), _STEPS))
            failures += [outcome.fault.message] if outcome.fault else []
            result |= next(iter(outcome.told[0]), {})
            save(result, output)
        if "shared" in parts:
            failures += _share_a_card(result, partial(on_shared_card, sizes, _GROUP, waves, movers), timeout)
            save(result, output)
        if "predicted" in parts:
            result["predicted"] = predict(sizes, _TOPOLOGY, _GROUP, waves)
            save(result, output)
        if job.leads and json:
            typer.echo(to_json(result))
        elif job.leads:
            _print(result, sizes)
        if failures:
            fail("\n".join(failures))
