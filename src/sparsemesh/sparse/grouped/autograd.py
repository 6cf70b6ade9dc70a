"""The autograd rule. It keeps the inputs, the sorted lists, the output and the log-sum-exp."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.autograd_state import refuse_create_graph
from sparsemesh.core.operators import define_derivative
from sparsemesh.sparse.grouped.operators import grouped_backward, grouped_forward

__all__ = ["grouped_forward"]

_NAMES = "grouped_sparse_attention", "sparsemesh.sparse.grouped.reference.grouped_sparse_attention"


class _GroupedSparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., tuple[Tensor, Tensor]], *call: Any) -> tuple[Tensor, Tensor]:
        *tensors, ctx.block, ctx.scale = call
        results = compute(*call)
        ctx.save_for_backward(*results, *tensors)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph(*_NAMES)
        out, lse, *tensors = ctx.saved_tensors
        needs_kv = any(ctx.needs_input_grad[2:4])
        grads = grouped_backward(out, lse, *upstream, needs_kv, *tensors, ctx.block, ctx.scale)
        return None, *grads, *[None] * (7 - len(grads))


define_derivative(grouped_forward, *_NAMES, _GroupedSparseAttention.apply)
define_derivative(grouped_backward, *_NAMES, lambda *_: refuse_create_graph(*_NAMES))
