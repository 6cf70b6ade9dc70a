"""What is kept between attention's two operators: the inputs, the output and the log-sum-exp."""

from typing import Any

import torch
from torch import Tensor

from sparsemesh.arguments import refuse_create_graph
from sparsemesh.sparse.operators import sparse_backward, sparse_forward


class _SparseAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, kv: Tensor, page_table: Tensor | None, indices: Tensor, value_dim: int, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = sparse_forward(q, kv, page_table, indices, value_dim, scale)
        ctx.numbers, ctx.needed = (value_dim, scale), [q.requires_grad, kv.requires_grad]
        ctx.save_for_backward(out, lse, q, kv, page_table, indices)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("sparse_attention", "sparsemesh.sparse.reference.sparse_attention")
        out, lse, *inputs = ctx.saved_tensors
        grads = sparse_backward(out, lse, grad_out, grad_lse, ctx.needed, *inputs, *ctx.numbers)
        return grads[0] if ctx.needed[0] else None, grads[-1] if ctx.needed[1] else None, None, None, None, None


def attend(
    q: Tensor, kv: Tensor, page_table: Tensor | None, indices: Tensor, value_dim: int, scale: float
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, from checked inputs."""
    learns = torch.is_grad_enabled() and (q.requires_grad or kv.requires_grad)
    run: Any = _SparseAttention.apply if learns else sparse_forward
    out, lse = run(q, kv, page_table, indices, value_dim, scale)
    return out, lse
