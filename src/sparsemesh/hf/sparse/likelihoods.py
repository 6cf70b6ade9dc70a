"""Following a language loss that the caller sums itself, as TRL's `SFTTrainer` does from its head's `log_probs`."""

from typing import Any

import torch
from torch import Tensor


class _Following(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, labelled: Tensor, total: Tensor) -> Tensor:
        ctx.labelled, ctx.like = labelled, {"dtype": total.dtype, "device": total.device}
        return log_probs.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        weights = -grad[ctx.labelled]
        weight = weights[:1].sum()
        is_language_loss = not ((weights != weight) | (weights < 0)).any() or not weight.isfinite()
        return grad, None, weight.to(**ctx.like) if is_language_loss else None


def followed_by(log_probs: Tensor, labelled: Tensor, total: Tensor) -> Tensor:
    """The same values. If a loss weighs all the `labelled` ones alike, `total` gets that weight as its gradient.

    Any other loss, such as DPO's, says nothing of what `total` should weigh, and gives it no gradient. To tell the two
    apart, backward waits for the device, as TRL does in each step anyway.
    """
    followed: Tensor = _Following.apply(log_probs, labelled, total)  # type: ignore[no-untyped-call]
    return followed
