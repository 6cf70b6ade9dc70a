"""Which backend computes a block, and which merges the results of blocks."""

from typing import Any

from torch import Tensor

from sparsemesh.core.backends import launching, path_for, warn_if_slow, without_autocast
from sparsemesh.ring.backends import fused, torch
from sparsemesh.ring.problem import Problem


def block(direction: str, problem: Problem, *given: Tensor) -> Any:
    """Run "forward" or "backward" on torch's fused attention if that takes the block, and else in plain PyTorch."""
    device = problem.q.device
    if unfit := fused.why_unfit(problem):
        warn_if_slow("ring_attention", device, unfit)
    with launching(device), without_autocast(device):
        return getattr(torch if unfit else fused, direction)(*given, problem)


def merge(
    parts: list[Tensor], lses: list[Tensor], starts: list[int], out: Tensor, lse: Tensor | None, start: int, rows: int
) -> None:
    """Merge `rows` rows of each part, from its own start, into `out`, which may be the first of them."""
    narrowest = min(out.dtype, parts[-1].dtype, key=lambda dtype: dtype.itemsize)
    if path_for(out.device, narrowest).kernels:
        from sparsemesh.ring.backends.triton import merging

        with launching(out.device):
            merging.merge(parts, lses, starts, out, lse, start, rows)
    else:
        torch.merge(parts, lses, starts, out, lse, start, rows)
