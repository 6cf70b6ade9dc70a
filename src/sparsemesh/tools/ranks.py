"""What the commands that run on several ranks share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Annotated, Any

import typer

from sparsemesh.core.launch import Job, Outcome, Rank, run_ranks
from sparsemesh.tools.machine import describe
from sparsemesh.tools.output import progress_bar, user_errors

BackendOption = Annotated[
    str | None, typer.Option(metavar="nccl|gloo", help="Default: nccl if there is a GPU, and else gloo.")
]
RanksOption = Annotated[
    int | None, typer.Option(metavar="N", help="Default: torchrun's, or one for each GPU, or 4 on gloo.")
]
RankTimeoutOption = Annotated[
    float,
    typer.Option(min=1, max=86400, metavar="SECONDS", help="End the run if a rank takes this long over one step."),
]


@contextmanager
def running(
    job: Job, body: Callable[[Rank], object], steps: int, on_told: Callable[[int, Any], object] | None = None
) -> Iterator[Outcome]:
    """`run_ranks`, with a progress bar over the body's steps."""
    with ExitStack() as stack:
        with user_errors(), progress_bar("starting", steps, shown=job.leads) as update:

            def note(step: str, begun: int) -> None:
                # One step is under way, and the first was to join the group.
                update(description=step, completed=max(begun - 2, 0))

            outcome = stack.enter_context(run_ranks(job, body, on_step=note, on_told=on_told))
        yield outcome


def describe_job(job: Job) -> dict[str, Any]:
    """What a result says of where it was made."""
    return {
        "machine": describe(job.device(job.own_ranks[0])),
        "backend": job.backend,
        "ranks": job.size,
        "nodes": job.nodes,
        "shared_gpus": job.shares_gpus,
    }


def where(setting: dict[str, Any]) -> str:
    """The same in words."""
    ranks, nodes = (f"{setting[key]} {key[:-1] if setting[key] == 1 else key}" for key in ("ranks", "nodes"))
    machine = setting["machine"]
    device = machine["device"].partition(",")[0]  # The count of threads is this process's, and not a rank's.
    return f"{setting['backend']}, {ranks} on {nodes} ({device}, torch {machine['torch']})"
