"""Expert parallelism around any function of the local experts' rows, on differentiable all-to-alls.

A token travels once for each of its K experts, since the function may do anything to a row before it is weighted.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.core.autograd_state import check_collective_backward, refuse_export, refuse_transforms
from sparsemesh.core.graphs import is_capturing
from sparsemesh.core.order import Ticket
from sparsemesh.moe.parallel.api import ExpertParallel

_OP = "ExpertParallel"

LocalExperts = Callable[[Tensor, Tensor, list[int], Sequence[Tensor]], Tensor]
"""Gives a result for each row. It takes rows that are sorted by expert, the index of each one's expert among all E,
how many each local expert has, and the tensors that it is to read in the place of the parameters."""


class _Route(NamedTuple):
    """How many rows this rank sends to each, and receives from each."""

    group: dist.ProcessGroup
    sent: list[int]
    received: list[int]
    ticket: Ticket

    def carry(self, rows: Tensor, back: bool = False) -> Tensor:
        leaving, arriving = (self.received, self.sent) if back else (self.sent, self.received)
        inbound = rows.new_empty(sum(arriving), rows.shape[1])
        dist.all_to_all_single(inbound, rows.contiguous(), arriving, leaving, group=self.group)
        return inbound


class _Dispatch(torch.autograd.Function):
    """The parameters pass through it, so that one node sends all that follows the function's backward, in one order."""

    @staticmethod
    def forward(ctx: Any, route: _Route, local: int, rows: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.route, ctx.local = route, local
        results = route.carry(rows), *(each.view_as(each) for each in parameters)
        needs = zip(results, (rows, *parameters), strict=True)
        ctx.mark_non_differentiable(*(result for result, given in needs if not given.requires_grad))
        ctx.set_materialize_grads(False)  # Or a frozen matrix would get one of zeros.
        ctx.likes = [(each.shape, each.dtype, each.device) for each in results]
        return results

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        group, grads = ctx.route.group, list[Tensor | None]()
        for place, (grad, (shape, dtype, device)) in enumerate(zip(given, ctx.likes, strict=True)):
            if not ctx.needs_input_grad[2 + place]:
                grads.append(None)
                continue
            grad = torch.zeros(shape, dtype=dtype, device=device) if grad is None else grad
            grad = grad / group.size() if place else ctx.route.carry(grad, back=True)
            if place > ctx.local:
                dist.all_reduce(grad := grad.contiguous(), group=group)
            grads.append(grad)
        return None, None, *grads


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: _Route, rows: Tensor) -> Tensor:
        ctx.route = route
        return route.carry(rows, back=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        check_collective_backward(_OP, grad)
        ctx.route.ticket.compare(grad.device)
        return None, ctx.route.carry(grad)


def check_eager(x: Tensor, *others: Tensor) -> None:
    """Refuse what a call that reads its counts on the host cannot run in. It comes before any message."""
    refuse_export(_OP)
    refuse_transforms(_OP, (x, *others))
    if is_capturing(x.device):
        raise RuntimeError("unfused experts read their counts on the host, which a CUDA graph cannot; leave them out")


def dispatch_and_combine(
    parallel: ExpertParallel, x: Tensor, indices: Tensor, weights: Tensor, function: LocalExperts,
    local: Sequence[Tensor], replicated: Sequence[Tensor],
) -> Tensor:  # fmt: skip
    """For each of `x [T, H]`, the weighted sum of its experts' results. The ranks must have agreed on the call.

    `local` are this rank's parts of the experts' parameters, and `replicated` are whole on every rank. The gradients of
    both are those of the mean of the ranks' losses. An index that is no expert's adds nothing.
    """
    group, count, held = parallel.group, parallel.num_experts, parallel.local_experts
    chosen = indices.flatten().long()
    chosen, slots = chosen.where((chosen >= 0) & (chosen < count), count).sort(stable=True)
    outbound = torch.searchsorted(chosen, torch.arange(count + 1, device=x.device)).diff()
    inbound = torch.empty_like(outbound)
    dist.all_to_all_single(inbound, outbound, group=group)
    sent, received = torch.stack((outbound, inbound)).view(2, parallel.size, len(held)).cpu()
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in (x, weights, *local, *replicated))
    route = _Route(group, sent.sum(1).tolist(), received.sum(1).tolist(), Ticket(_OP, group, (), trains))

    slots = slots[: sum(route.sent)]
    apply: Any = _Dispatch.apply
    rows, *parameters = apply(route, len(local), x[slots // indices.shape[1]], *local, *replicated)
    # They arrive by rank, and within that by expert.
    experts = torch.arange(held.start, held.stop, device=x.device).repeat(parallel.size)
    experts, order = experts.repeat_interleave(inbound, output_size=len(rows)).sort(stable=True)
    counts, rows = received.sum(0).tolist(), rows[order]
    if not len(rows):  # A row whose result is dropped keeps this rank in the backward of any function.
        rows, experts = torch.cat((rows, rows.new_ones(1, rows.shape[1]))), experts.new_full((1,), held.start)
        counts[0] = 1
    results = function(rows, experts, counts, parameters)[order.argsort()].to(x.dtype)

    apply = _Combine.apply
    weighted = apply(route, results) * weights.flatten()[slots, None]
    by_slot = weighted.new_zeros(indices.numel(), weighted.shape[1]).index_copy_(0, slots, weighted)
    out: Tensor = by_slot.view(*indices.shape, weighted.shape[1]).sum(1).to(x.dtype)
    return out
