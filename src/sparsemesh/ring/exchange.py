"""A differentiable all-to-all among a plan's ranks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.core.autograd_state import check_collective_backward
from sparsemesh.ring.comm import Resume
from sparsemesh.ring.plan import SequencePlan

Kept = TypeVar("Kept")


class Message(NamedTuple):
    """A flat tensor, and by rank how many of its elements leave, and how many come."""

    values: Tensor
    sent: list[int]
    received: list[int]


def all_to_all(op: str, plan: SequencePlan, sizes: Sequence[int], *messages: Message) -> Sequence[Tensor]:
    """What comes for each message, rank after rank. The ranks must agree on `sizes`, which decide the counts."""
    terms = {
        "the hash of the plan's length and cu_seqlens": plan.local.fingerprint,
        "the hash of the sizes": hash(tuple(sizes)),
        "the dtype": messages[0].values.dtype,
    }
    resume, run = plan.local.comm.begin(op, terms, messages[0].values.device), _AllToAll.apply
    counts = [each[1:] for each in messages]
    arrived: Sequence[Tensor] = run(op, plan.group, resume, counts, *(each.values for each in messages))  # type: ignore[no-untyped-call]
    return arrived


def once_for(plan: SequencePlan, make: Callable[..., Kept], *arguments: Any) -> Kept:
    """`make(plan, *arguments)`, which all layers and steps with this plan share."""
    made = vars(plan.local).setdefault("made", {})
    if (key := (make, *arguments)) not in made:
        with torch.inference_mode(False):
            made[key] = make(plan, *arguments)
    kept: Kept = made[key]
    return kept


def _send(values: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    arrived = values.new_empty(sum(received))
    dist.all_to_all_single(arrived, values.contiguous(), received, sent, group=group)
    return arrived


class _AllToAll(torch.autograd.Function):
    """One node for all the messages, so that no rank's backward can take them in another order."""

    @staticmethod
    def forward(
        ctx: Any, op: str, group: dist.ProcessGroup, resume: Resume, counts: Any, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.op, ctx.group, ctx.resume, ctx.counts = op, group, resume, counts
        return tuple(_send(each, sent, received, group) for each, (sent, received) in zip(tensors, counts, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        check_collective_backward(ctx.op, grads[0])
        ctx.resume()
        parts = zip(grads, ctx.counts, ctx.needs_input_grad[4:], strict=True)
        back = (_send(grad, received, sent, ctx.group) if need else None for grad, (sent, received), need in parts)
        return None, None, None, None, *back
