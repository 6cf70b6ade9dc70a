"""What the gates on a group of ranks share. The ranks are our own, torchrun's, or the simulator's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Annotated, Any

import torch
import torch.distributed as dist
import typer

from sparsemesh.core import launch
from sparsemesh.core.launch import Fault, Job, Rank, plan_job
from sparsemesh.core.launch.job import is_under_torchrun
from sparsemesh.tools.check.gate import Outcome, Planted, Report
from sparsemesh.tools.check.interruption import INTERRUPTED
from sparsemesh.tools.check.verdict import Verdict, judge
from sparsemesh.tools.output import progress_bar
from sparsemesh.tools.ranks import describe_job, running, where

GroupOption = Annotated[
    int | None, typer.Option("--ranks", metavar="N", help="Default: torchrun's, or one for each of several GPUs, or 4.")
]
AnyBackendOption = Annotated[
    str | None, typer.Option(metavar="nccl|gloo|sim", help="Default: nccl if there is a GPU, and else gloo.")
]
_USUAL_RANKS = 4


def plan_group(backend: str | None, ranks: int | None, timeout: float, most_simulated: int = 0) -> Job:
    """A single GPU is shared by four ranks, since a group of one sends nothing."""
    if most_simulated and backend not in (None, "nccl", "gloo"):
        return _plan_simulation(backend, _USUAL_RANKS if ranks is None else ranks, timeout, most_simulated)
    job = plan_job(backend, ranks, timeout)
    return plan_job(backend, _USUAL_RANKS, timeout) if job.size == 1 and ranks is None and not job.joined_as else job


def _plan_simulation(backend: str | None, ranks: int, timeout: float, most: int) -> Job:
    if backend != "sim":
        raise ValueError(f"--backend must be nccl, gloo or sim; got {backend!r}")
    if is_under_torchrun():
        raise ValueError("--backend sim holds all its ranks in one process; run it without torchrun")
    if not 1 <= ranks <= most:
        raise ValueError(f"--ranks must be from 1 to {most} on the simulator; got {ranks}")
    return Job(backend, ranks, timeout, ranks)


class _SimulatedRank(Rank):
    """It needs no watchdog, since the simulator reports a deadlock at once."""

    def __init__(self, told: list[Any], on_step: Callable[[], object]) -> None:
        self.device, self._told, self._on_step = torch.device("cpu"), told, on_step

    def begin(self, step: str) -> None:
        self._on_step()

    def tell(self, item: object) -> None:
        self._told.append(item)


def _simulate(job: Job, body: Callable[[Rank], object], steps: int, told: list[list[Any]]) -> launch.Outcome:
    from sparsemesh import sim

    with progress_bar("simulating", job.size * steps) as update:
        ranks = [_SimulatedRank(own, lambda: update(advance=1)) for own in told]
        try:
            sim.simulate(lambda: body(ranks[dist.get_rank()]), "h100-4x8", ranks=job.size)
        except sim.SimulationError as error:
            return launch.Outcome(told, Fault([], "simulating", str(error)), shared_gpus=False)
    return launch.Outcome(told, None, shared_gpus=False)


@contextmanager
def run_group(job: Job, body: Callable[[Rank], object], steps: int) -> Iterator[launch.Outcome]:
    """`running`, on any backend. If it is interrupted, the outcome has what the ranks had told by then."""
    told: list[list[Any]] = [[] for _ in range(job.size)]
    with ExitStack() as stack:
        try:
            if job.backend == "sim":
                outcome = _simulate(job, body, steps, told)
            else:
                outcome = stack.enter_context(running(job, body, steps, lambda rank, item: told[rank].append(item)))
        except KeyboardInterrupt:
            outcome = launch.Outcome(told, Fault([], "checking", INTERRUPTED), job.shares_gpus)
        yield outcome


def placed(verdict: Verdict, job: Job, outcome: launch.Outcome) -> Verdict:
    """The verdict, with where the group ran, what such a group cannot show, and what cut it short."""
    setting, fault = describe_job(job) | {"shared_gpus": outcome.shared_gpus}, outcome.fault
    unseen = {
        "anything that travels: there was one rank; use --ranks or torchrun for more": job.size == 1,
        "the links between GPUs, and ranks that run at once: they took turns on a GPU": outcome.shared_gpus,
        f"NCCL, and tensors on a GPU: the ranks ran on {job.backend}, on the CPU": job.backend != "nccl",
    }
    return verdict._replace(
        where=where(setting),
        # A run that was cut short lacks checks because of its fault, which is then the thing to say first.
        failures=[fault.message, *verdict.failures] if fault else verdict.failures,
        not_checked=[*verdict.not_checked, *(what for what, applies in unseen.items() if applies)],
        details=setting | verdict.details | {"fault": fault and fault._asdict()},
        leads=job.leads,
    )


def judge_group(job: Job, outcome: launch.Outcome, earlier: Report) -> Verdict:
    """Add to an `earlier` report what the ranks told in turn: a `Planted`, an `Outcome`, or what was not checked."""
    told = [item for turn in zip_longest(*outcome.told) for item in turn]
    report = earlier._replace(
        red_arms=[*earlier.red_arms, *(item for item in told if isinstance(item, Planted))],
        outcomes=[*earlier.outcomes, *(item for item in told if isinstance(item, Outcome))],
        not_checked=[*earlier.not_checked, *(item for item in told if isinstance(item, str))],
    )
    return placed(judge(report), job, outcome)
