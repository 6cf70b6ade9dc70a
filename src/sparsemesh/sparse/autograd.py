"""The operators' autograd rules. Attention keeps its inputs, the output and the log-sum-exp."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.autograd_state import refuse_create_graph
from sparsemesh.core.operators import define_derivative
from sparsemesh.sparse.operators import index_scores, pool_keys, sparse_backward, sparse_forward

__all__ = ["index_scores", "pool_keys", "sparse_forward"]

_NAMES = "sparse_attention", "sparsemesh.sparse.reference.sparse_attention"


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, compute: Callable[..., Any], q: Tensor, kv: Tensor, page_table: Tensor | None, indices: Tensor,
        value_dim: int, scale: float,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        out, lse = compute(q, kv, page_table, indices, value_dim, scale)
        ctx.value_dim, ctx.scale, ctx.needed = value_dim, scale, [q.requires_grad, kv.requires_grad]
        ctx.save_for_backward(out, lse, q, kv, page_table, indices)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph(*_NAMES)
        out, lse, q, kv, page_table, indices = ctx.saved_tensors
        attention = q, kv, page_table, indices, ctx.value_dim, ctx.scale
        grads = iter(sparse_backward(out, lse, grad_out, grad_lse, ctx.needed, *attention))
        grad_q, grad_kv = (next(grads) if is_needed else None for is_needed in ctx.needed)
        return None, grad_q, grad_kv, None, None, None, None


define_derivative(sparse_forward, *_NAMES, _SparseAttention.apply)
define_derivative(sparse_backward, *_NAMES, lambda *_: refuse_create_graph(*_NAMES))
define_derivative(pool_keys, "pool_keys", "sparsemesh.sparse.reference.pool_keys")
define_derivative(index_scores, "index_scores", "sparsemesh.sparse.reference.index_scores")
