"""A batched matmul with one matrix for each head, written straight to where attention wants it.

`einsum` leaves such a result with the heads outermost. Copying it and joining the rotary part would cost a fifth of a
layer's time.
"""

from typing import Any

import torch
from torch import Tensor


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1).transpose(0, 1)


def _product(x: Tensor, matrices: Tensor, spare: int = 0) -> Tensor:
    """`spare` columns at the end are left unwritten."""
    out = x.new_empty(*x.shape[:3], matrices.shape[2] + spare)
    _heads_first(out)[..., : matrices.shape[2]].baddbmm_(_heads_first(x), matrices, beta=0)
    return out


class _ByHead(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, tail: Tensor) -> Tensor:
        ctx.save_for_backward(x, matrices)
        out = _product(x, matrices, tail.shape[3])
        out[..., matrices.shape[2] :] = tail
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
        (x, matrices), (for_x, for_matrices, _) = ctx.saved_tensors, ctx.needs_input_grad
        grad, grad_tail = grad.tensor_split((matrices.shape[2],), 3)
        return (
            _product(grad, matrices.mT) if for_x else None,
            _heads_first(x).mT @ _heads_first(grad) if for_matrices else None,
            grad_tail,
        )


def by_head(x: Tensor, matrices: Tensor, tail: Tensor | None = None) -> Tensor:
    """`x [batch, t, heads, m]` times `matrices [heads, m, n]`, followed by the columns of `tail`, in x's dtype."""
    if torch.compiler.is_compiling():  # The compiler fuses the copies itself.
        projected = torch.einsum("bthm,hmn->bthn", x, matrices.to(x.dtype))
        return (projected if tail is None else torch.cat((projected, tail), 3)).to(x.dtype)
    tail = x.new_empty(*x.shape[:3], 0) if tail is None else tail
    out: Tensor = _ByHead.apply(x, matrices.to(x.dtype), tail)  # type: ignore[no-untyped-call]
    return out
