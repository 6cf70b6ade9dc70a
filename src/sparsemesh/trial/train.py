"""One run of a trial, in a process of its own, so that its peak memory is its own too."""

import resource
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from sparsemesh.core.children import cause_of_death
from sparsemesh.core.launch import Job, Rank, run_ranks
from sparsemesh.trial.generation import NEW_TOKENS, generation_speed
from sparsemesh.trial.models import code_path
from sparsemesh.trial.plan import Plan
from sparsemesh.trial.recipe import prepare
from sparsemesh.trial.step import Learner, make_optimizer

OUT_OF_MEMORY = "ran out of memory; lower --batch-size or --seq-len, or give --checkpointing"
# One rank waits for no other, so it gets as long as a large download or a slow CPU may need.
_ALONE = Job("gloo", size=1, timeout=7 * 86400, local_size=1)


@dataclass
class Run:
    """What came of training once."""

    code_path: str | None = None
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    tokens_per_second: float | None = None
    peak_bytes: int | None = None
    """What torch allocated on a GPU; on the CPU, the whole process's resident memory."""
    failure: str | None = None
    generated_per_second: float | None = None
    generate_failure: str | None = None
    """The training counts all the same."""


def steps(
    plan: Plan, model: Any, tokens: torch.Tensor, device: torch.device, mesh: DeviceMesh | None = None,
    after_first_backward: Callable[[], None] = lambda: None,
) -> Iterator[tuple[float, float]]:  # fmt: skip
    """Train, and yield each step's loss and seconds."""
    learner = Learner(model, make_optimizer(model, plan.optimizer, plan.learning_rate), mesh)
    warm_up = torch.optim.lr_scheduler.LambdaLR(learner.optimizer, lambda step: min(1.0, 5 * (step + 1) / plan.steps))
    windows, generator = tokens.unfold(0, plan.seq_len, 1), torch.Generator().manual_seed(0)
    for number in range(plan.steps):
        batch = windows[torch.randint(len(windows), (plan.batch_size,), generator=generator)].to(device)
        began = time.perf_counter()
        loss = learner.backward(batch)
        if number == 0:
            after_first_backward()
        learner.update()
        warm_up.step()
        if mesh:
            dist.all_reduce(loss.div_(mesh.size()))
        yield loss.item(), time.perf_counter() - began  # Reading the loss waits for the whole step.


def record_step(run: Run, plan: Plan, device: torch.device, loss: float, seconds: float) -> None:
    """Bring a run up to date. The first step compiles kernels, so it does not count for speed."""
    run.losses.append(loss)
    run.seconds.append(seconds)
    run.tokens_per_second = plan.batch_size * plan.seq_len / statistics.median(run.seconds[1:] or run.seconds)
    run.peak_bytes = _peak_bytes(device)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def is_out_of_memory(error: Exception) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error)


def _train(plan: Plan, tokens: list[int], is_ours: bool, rank: Rank) -> None:
    """Tell the run so far after every step, so that the parent has it even if this process is killed."""
    rank.begin("training")
    run, device, text = Run(), torch.device(plan.device), torch.tensor(tokens)
    try:
        model = prepare(plan.model, plan.recipe, device, getattr(torch, plan.dtype), is_ours)
        run.code_path = code_path(model)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)  # Stock's dequantizing is our doing.
        for loss, seconds in steps(plan, model, text, device):
            record_step(run, plan, device, loss, seconds)
            rank.tell(run)
        run.generated_per_second = generation_speed(model, text[: max(plan.seq_len - NEW_TOKENS, 1)])
    except Exception as error:
        if len(run.losses) == plan.steps:
            run.generate_failure = f"{type(error).__name__}: {error}"
        else:
            run.failure = OUT_OF_MEMORY if is_out_of_memory(error) else f"failed: {error}"
    rank.tell(run)


def train(plan: Plan, tokens: list[int], is_ours: bool, on_step: Callable[[Run], None]) -> Run:
    """Train on our experts or on transformers' default, and then generate. A failure is recorded, not raised."""
    if plan.stock_misfit and not is_ours:
        return Run(failure=f"was left out: dequantized, it {plan.stock_misfit}")
    with run_ranks(_ALONE, partial(_train, plan, tokens, is_ours), on_told=lambda _, run: on_step(run)) as outcome:
        run: Run = outcome.told[0][-1] if outcome.told[0] else Run()
    if outcome.fault and run.failure is None and len(run.losses) < plan.steps:
        is_killed = cause_of_death(-signal.SIGKILL) in outcome.fault.message
        run.failure = f"was killed; most likely it {OUT_OF_MEMORY}" if is_killed else f"ended: {outcome.fault.message}"
    elif outcome.fault and run.failure is None and run.generated_per_second is None:
        run.generate_failure = run.generate_failure or outcome.fault.message
    return run
