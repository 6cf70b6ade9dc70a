"""A block and the merge of results, as torch operators. So the simulator sees them whole, as a GPU runs them."""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.operators import define_operator
from sparsemesh.ring import dispatch
from sparsemesh.ring.problem import Problem

_BLOCK = "Tensor q, Tensor k, Tensor v, int left, int right, int[] bounds, bool recurs, float scale"


def _new_results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, rows, heads, _width = q.shape
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(batch, rows, heads, v.shape[3]), q.new_empty(batch, heads, rows, dtype=wide)


block_forward = define_operator(
    f"ring_block_forward({_BLOCK}) -> (Tensor, Tensor)",
    lambda *call: dispatch.block("forward", Problem(*call)),
    _new_results,
)
block_backward = define_operator(
    f"ring_block_backward(Tensor grad_out, Tensor out, Tensor lse, {_BLOCK}) -> (Tensor, Tensor, Tensor)",
    lambda grad_out, out, lse, *call: dispatch.block("backward", Problem(*call), grad_out, out, lse),
    lambda grad_out, out, lse, *call: tuple(each.new_empty(each.shape) for each in Problem(*call).qkv),
)
merge = define_operator(
    "ring_merge(Tensor[] parts, Tensor[] lses, int[] starts, Tensor(a!) out, Tensor(b!)? lse, int start, int rows)"
    " -> ()",
    dispatch.merge,
)
