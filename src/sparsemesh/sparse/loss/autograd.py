"""The loss's autograd rule. It keeps the indexer's side and one number a slot, and nothing of the attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsemesh.core.autograd_state import refuse_create_graph
from sparsemesh.core.operators import define_derivative
from sparsemesh.sparse.loss.operators import loss_backward, loss_forward

__all__ = ["loss_forward"]

_NAMES = "indexer_loss", "sparsemesh.sparse.reference.indexer_loss"


class _IndexerLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Callable[..., Any], *arguments: Any) -> tuple[Tensor, Tensor]:
        loss, slopes = compute(*arguments)
        *student, ctx.scale = arguments[:5]
        ctx.save_for_backward(slopes, *student)
        ctx.mark_non_differentiable(slopes)
        ctx.set_materialize_grads(False)
        return loss, slopes

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        refuse_create_graph(*_NAMES)
        grads = [None] * 3 if grad_loss is None else loss_backward(grad_loss, *ctx.saved_tensors, ctx.scale)
        return None, *grads, *[None] * 6


define_derivative(loss_forward, *_NAMES, _IndexerLoss.apply)
define_derivative(loss_backward, *_NAMES, lambda *_: refuse_create_graph(*_NAMES))
