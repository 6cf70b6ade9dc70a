"""A block and a pass that joins results, as torch operators. So the simulator sees them whole, as a GPU runs them."""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.backends import launching, path_for, warn_if_slow, without_autocast
from sparsemesh.core.operators import define_operator
from sparsemesh.ring.backends import fused
from sparsemesh.ring.backends import torch as plain
from sparsemesh.ring.problem import Problem

_BLOCK = "Tensor q, Tensor k, Tensor v, int left, int right, int[] bounds, bool recurs, float scale"


def _run(direction: str, given: tuple[Tensor, ...], problem: Problem) -> Any:
    device = problem.q.device
    if unfit := fused.why_unfit(problem):
        warn_if_slow("ring_attention", device, unfit)
    with launching(device), without_autocast(device):
        return getattr(plain if unfit else fused, direction)(*given, problem)


def _new_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, rows, heads, _width = q.shape
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(batch, rows, heads, v.shape[3]), q.new_empty(batch, heads, rows, dtype=wide)


def _fold(
    parts: list[Tensor], lses: list[Tensor], starts: list[int], out: Tensor, lse: Tensor | None, start: int, rows: int
) -> None:
    """Join `rows` rows of each part, from its own start, into `out`, which may be the first of them."""
    narrowest = min(out.dtype, parts[-1].dtype, key=lambda dtype: dtype.itemsize)
    if path_for(out.device, narrowest).kernels:
        from sparsemesh.ring.backends.triton import folding

        with launching(out.device):
            folding.fold(parts, lses, starts, out, lse, start, rows)
    else:
        plain.fold(parts, lses, starts, out, lse, start, rows)


block_forward = define_operator(
    f"ring_block_forward({_BLOCK}) -> (Tensor, Tensor)",
    lambda *call: _run("forward", (), Problem(*call)),
    _new_results,
)
block_backward = define_operator(
    f"ring_block_backward(Tensor grad_out, Tensor out, Tensor lse, {_BLOCK}) -> (Tensor, Tensor, Tensor)",
    lambda *call: _run("backward", call[:3], Problem(*call[3:])),
    lambda *call: tuple(each.new_empty(each.shape) for each in call[3:6]),
)
fold = define_operator(
    "ring_fold(Tensor[] parts, Tensor[] lses, int[] starts, Tensor(a!) out, Tensor(b!)? lse, int start, int rows)"
    " -> ()",
    _fold,
)
