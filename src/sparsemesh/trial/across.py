"""The trial across a mesh. Rank 0 first trains the stock model alone, and then all ranks train it together."""

import gc
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.core.launch import Rank, RankError
from sparsemesh.hf.parallel.sharding import layers_of
from sparsemesh.hf.parallel.spreading import spread
from sparsemesh.trial.adapter import draw_b
from sparsemesh.trial.models import code_path
from sparsemesh.trial.plan import Plan
from sparsemesh.trial.recipe import prepare
from sparsemesh.trial.split import Split
from sparsemesh.trial.step import in_one_dtype
from sparsemesh.trial.train import OUT_OF_MEMORY, Run, is_out_of_memory, record_step, steps


class Report(NamedTuple):
    """What rank 0 has so far."""

    alone: Run
    together: Run
    gradient_gaps: dict[str, float]
    """For each parameter, how far its first gradient is from one device's, as a fraction of that one's norm."""


def count_steps(plan: Plan) -> int:
    """Those that a rank begins."""
    return 2 * plan.steps + 2


def _load(plan: Plan, rank: Rank, is_ours: bool) -> Any:
    """Without dropout or a router's noise, which the ranks would draw otherwise than one device."""
    dtype = getattr(torch, plan.dtype)
    try:
        model = in_one_dtype(prepare(plan.model, plan.recipe, rank.device, dtype, is_ours, on_mesh=True), dtype).eval()
    except ValueError as error:
        raise RankError(str(error)) from None
    draw_b(model)
    for layer in layers_of(model) if plan.recipe.checkpointing else ():
        layer.training = True  # Only then is it checkpointed. The modules inside it stay as they are.
    return model


def _gradients(model: Any) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            yield name, torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def _train_alone(plan: Plan, tokens: Tensor, rank: Rank, run: Run) -> dict[str, Tensor]:
    """Returns the first gradients. The other ranks keep pace, so that the watchdog sees them move."""
    first: dict[str, Tensor] = {}
    rank.begin("loading the stock model")
    if leads := dist.get_rank() == 0:
        model = _load(plan, rank, is_ours=False)
        run.code_path = code_path(model)

        def keep() -> None:
            first.update((name, grad.to("cpu", copy=True)) for name, grad in _gradients(model))

        taken = steps(plan, model, tokens, rank.device, after_first_backward=keep)
    for number in range(plan.steps):
        dist.barrier()
        rank.begin(f"step {number + 1} on one device")
        if leads:
            record_step(run, plan, rank.device, *next(taken))
    dist.barrier()
    return first


def _gaps(model: Any, expected: dict[str, Tensor]) -> dict[str, float]:
    """Only rank 0 has anything to compare. A gradient that is zero but for rounding is measured against the largest."""
    norms = {name: float(grad.float().norm()) for name, grad in expected.items()}
    least, gaps = 1e-3 * max(norms.values(), default=0), {}
    # It would warn that gathering over two dimensions is slow.
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)
    grad: Any
    for name, grad in _gradients(model):
        whole = grad.full_tensor()
        if expected:
            # The factors of spread experts have a dimension more than PEFT's.
            gap = whole.cpu().float().flatten() - expected.pop(name).float().flatten()
            gaps[name] = float(gap.norm()) / max(norms[name], least)
    return gaps


def _train_both(plan: Plan, split: Split, tokens: Tensor, rank: Rank) -> None:
    report = Report(Run(), Run(), {})
    expected = _train_alone(plan, tokens, rank, report.alone)
    rank.begin("spreading the model")
    gc.collect()
    model = _load(plan, rank, is_ours=True)
    spread(model, mesh := split.mesh(rank.device.type))
    report.together.code_path = code_path(model)
    if rank.device.type == "cuda":
        torch.cuda.empty_cache()  # Other ranks may share the GPU.
        torch.cuda.reset_peak_memory_stats(rank.device)
    taken = steps(plan, model, tokens, rank.device, mesh, lambda: report.gradient_gaps.update(_gaps(model, expected)))
    for number in range(plan.steps):
        rank.begin(f"step {number + 1} on the mesh")
        record_step(report.together, plan, rank.device, *next(taken))
        if dist.get_rank() == 0:
            rank.tell(report)


def train_both(plan: Plan, split: Split, tokens: list[int], rank: Rank) -> None:
    """One rank's program. Rank 0 tells its `Report` after each step on the mesh."""
    try:
        _train_both(plan, split, torch.tensor(tokens), rank)
    except Exception as error:
        if is_out_of_memory(error):
            raise RankError(f"it {OUT_OF_MEMORY}") from None
        raise
