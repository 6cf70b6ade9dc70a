"""The transport that needs nothing but `all_to_all_single`.

Both passes are one dispatch and one combine. All exchanges start at once, and each chunk is computed as it arrives and
then sent back. So the only transfer with nothing beside it is forward's last return.

From forward's wait until its first GEMM the device is idle, so nothing that can come later is queued before that.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.core.autograd_state import refuse_export
from sparsemesh.core.devices import gpu_of
from sparsemesh.core.graphs import is_capturing
from sparsemesh.core.order import Ticket
from sparsemesh.moe.parallel.chunks import Backward, Forward, SMBudget, sort_slots
from sparsemesh.moe.parallel.collectives.operators import (
    admit_tokens,
    combine_rows,
    count_tokens,
    dispatch_rows,
    pick_slots,
    place_tokens,
)
from sparsemesh.moe.parallel.collectives.plan import Permutation, Schedule, schedule_of, transfer
from sparsemesh.moe.parallel.terms import REFUSED, compare, digest_of, meet, terms_of
from sparsemesh.moe.parallel.transport import Transport
from sparsemesh.moe.problem import Call, Kept, Routing
from sparsemesh.moe.weights import Experts

Note = tuple[Schedule, Ticket]


class _DispatchCombine:
    """One pass's rows, from a rank's `values [T, H]` to the sums that come back for them."""

    def __init__(self, values: Tensor, dtype: torch.dtype, schedule: Schedule, group: dist.ProcessGroup) -> None:
        self._values, self._schedule, self._group = values, schedule, group
        self.inbound = values.new_empty(schedule.capacity, values.shape[1], dtype=dtype)
        # An exchange's sums come back into the rows that it left from.
        self._outbound = self.inbound.new_empty(schedule.whole.outbound.stop, values.shape[1])
        self._under_way: list[Any] = [None]
        self._returning: list[tuple[Any, Tensor]] = []
        # How many the backend takes is not known, so none are left for it. Blocks that start late find fewer tiles.
        self.budget = SMBudget(*[gpu_of(values.device).sms] * 2) if len(schedule.exchanges) > 1 else SMBudget()

    def lay_out(self, places: Tensor, sent_slots: Tensor, weights: Tensor | None = None) -> Any:
        """Put each token in its places. Returns any `weights`, as they are sent."""
        own, whole = self._schedule.exchanges[0].inbound.stop, self._schedule.whole
        sent = None if weights is None else weights.new_empty(whole.outbound.stop, weights.shape[1])
        dispatch_rows(self._values, places, self.inbound[:own], self._outbound[own:], weights, sent_slots, sent)
        return sent

    def dispatch(self) -> None:
        """Start all the exchanges."""
        for each in self._schedule.exchanges[1:]:
            self._under_way.append(
                transfer(self.inbound[each.inbound], self._outbound[each.outbound], each, self._group)
            )

    def serve(self, run: Callable[[int], Tensor | None], rows: Tensor | None, row_of_slot: Tensor) -> None:
        """Run each chunk once it is here. Send back, for each of its tokens, the sum of its `rows`.

        `run` returns the routing weights, if the rows are to be multiplied by them.
        """
        arrivals = iter(self._under_way)
        for chunk, exchanges in self._schedule.by_chunk():
            works = [next(arrivals) for _ in exchanges]
            for work in filter(None, works):
                work.wait()
            weights = run(chunk)
            for exchange, work in zip(exchanges, works, strict=True) if rows is not None else ():
                home, span = self._outbound[exchange.outbound], exchange.inbound
                sums = home.new_empty(span.stop - span.start, home.shape[1]) if work else home
                combine_rows(rows, row_of_slot[span], None if weights is None else weights[span], sums)
                self._returning.append((work and transfer(sums, home, exchange, self._group, back=True), sums))

    def collect(self, places: Tensor, dtype: torch.dtype, in_two: bool) -> Tensor:
        """For each token, the sum of what its ranks have sent back. `in_two` takes most beside the last return."""
        out, exchanges, done = self._values.new_empty(self._values.shape, dtype=dtype), self._schedule.exchanges, 0
        for number, (work, _) in enumerate(self._returning):
            if work:
                work.wait()
            if number >= len(exchanges) - 1 - in_two and (end := exchanges[number].tokens) > done:
                combine_rows(self._outbound, places[done:end], None, out[done:end])
                done = end
        return out


class Collectives(Transport):
    """It holds no buffers between calls, and takes any number of tokens."""

    def __init__(self, group: dist.ProcessGroup, chunks: int | None) -> None:
        self._group, self._chunks, self._rank, self._ranks = group, chunks, group.rank(), group.size()

    def forward(
        self, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts[Tensor], call: Call
    ) -> tuple[Tensor, Kept, Note]:
        """The output, and the tensors and the note that `backward` takes."""
        refuse_export("ExpertParallel")
        if is_capturing(x.device):
            raise RuntimeError(
                "ExpertParallel on collectives reads its counts on the host, which a CUDA graph cannot; leave it out "
                "of the graph, or give it max_tokens and transport='symmetric'"
            )
        x, indices, weights, experts = (
            x.contiguous(),
            indices.contiguous(),
            weights.contiguous(),
            experts.to(call.dtype),
        )
        (tokens, top_k), count, group, own = indices.shape, experts.sizes[0], self._group, self._rank
        table = count_tokens(indices, self._ranks, count, digest_of(terms := terms_of(call, experts, top_k)))
        sent, received = table.unbind()
        schedule = schedule_of(*compare(group, terms, table), tokens, count, own, self._chunks)

        whole, chunks = schedule.whole, schedule.chunks
        places, sent_slots, choices = place_tokens(indices, sent, whole.outbound.stop, count, own, chunks)
        choices_come = transfer(asked := choices.new_empty(whole.inbound.stop, top_k), choices, whole, group)
        traffic = _DispatchCombine(x, call.dtype, schedule, group)
        sent_weights = traffic.lay_out(places, sent_slots, weights)
        weights_come = transfer(offered := weights.new_empty(asked.shape), sent_weights, whole, group)
        traffic.dispatch()

        choices_come.wait()
        groups, ranked = admit_tokens(asked, received, schedule.capacity, own, chunks)
        routing = Routing(*sort_slots(groups, count * chunks, schedule.rows))
        local = Forward(traffic.inbound, experts, routing, call, schedule.usual_rows, traffic.budget)

        def run(chunk: int) -> Tensor:
            nonlocal weights
            local.run(chunk)
            if chunk == 0:
                weights_come.wait()
                weights = offered.index_select(0, ranked)
            return weights

        traffic.serve(run, local.results, routing.row_of_slot)
        tokens_kept = traffic.inbound if call.needed.need_tokens else None
        kept = Kept(tokens_kept, weights, local.pre, routing, Permutation(places, sent_slots, ranked))
        note = schedule, Ticket("ExpertParallel", group, (), call.trains)
        return traffic.collect(places, call.dtype, in_two=True), kept, note

    def backward(self, grad_out: Tensor, kept: Kept, note: Note, experts: Experts[Tensor], call: Call) -> list[Tensor]:
        """The gradients that are needed, in the order of `Gradients.flatten`."""
        schedule, ticket = note
        ticket.compare(grad_out.device)
        (places, sent_slots, ranked), row_of_slot, whole = kept.plan, kept.routing.row_of_slot, schedule.whole
        traffic = _DispatchCombine(grad_out.contiguous(), call.dtype, schedule, self._group)
        traffic.lay_out(places, sent_slots)
        traffic.dispatch()
        local = Backward(traffic.inbound, kept, experts, call, schedule.usual_rows, traffic.budget)
        traffic.serve(local.run, local.rows.x, row_of_slot)
        if local.by_row is not None:
            new, top_k = kept.weights.new_empty, places.shape[1]
            pick_slots(local.by_row, row_of_slot, ranked, answer := new(whole.inbound.stop, top_k))
            work = transfer(answer, returned := new(whole.outbound.stop, top_k), whole, self._group, back=True)
        grads = local.finish()
        if local.by_row is not None:
            work.wait()
            pick_slots(returned, sent_slots, None, by_slot := new(places.shape))
            grads.insert(0, by_slot)
        return [traffic.collect(places, call.x_dtype, in_two=False), *grads] if call.needed.x else grads

    def refuse(self, device: torch.device) -> None:
        """Make the other ranks' forward raise."""
        meet(self._group, device, REFUSED)
