"""The transport that needs nothing but `all_to_all_single`.

Both passes are one dispatch and one combine. All exchanges start at once, and each chunk is computed as it arrives and
then sent back. So the only transfer with nothing beside it is forward's last return.

From forward's wait until its first GEMM the device is idle, so all that needs no counts comes before the wait.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.core.autograd_state import refuse_export
from sparsemesh.core.devices import gpu_of
from sparsemesh.core.graphs import is_capturing
from sparsemesh.core.order import Ticket
from sparsemesh.core.replay.calls import replayed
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
from sparsemesh.moe.parallel.terms import REFUSED, digest_of, meet, read_counts, send_counts, terms_of
from sparsemesh.moe.parallel.transport import Transport
from sparsemesh.moe.problem import Call, Kept, Routing
from sparsemesh.moe.weights import Experts

Note = tuple[Schedule, Ticket]
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _DispatchCombine:
    """Dispatches a rank's `values [T, H]` as it is made."""

    def __init__(
        self, values: Tensor, dtype: torch.dtype, places: Tensor, schedule: Schedule, group: dist.ProcessGroup
    ) -> None:
        self._places, self._schedule, self._group = places, schedule, group
        (own, *others), width = schedule.exchanges, values.shape[1]
        self.inbound = inbound = values.new_empty(schedule.capacity, width, dtype=dtype)
        # An exchange's sums come back into the rows that it left from.
        self._outbound = outbound = inbound.new_empty(schedule.whole.outbound.stop, width)
        dispatch_rows(values, places, inbound[own.inbound], outbound[own.outbound.stop :])
        self._under_way = [
            None,
            *[transfer(inbound[each.inbound], outbound[each.outbound], each, group) for each in others],
        ]
        self._returning: list[tuple[Any, Tensor]] = []
        # How many the backend takes is not known, so none are left for it. Blocks that start late find fewer tiles.
        self.budget = SMBudget(*[gpu_of(values.device).sms] * 2) if others else SMBudget()

    def serve(
        self, run: Callable[[int], None], rows: Tensor | None, row_of_slot: Tensor, weights: Tensor | None
    ) -> None:
        """Run each chunk once it is here. Send back, for each of its tokens, the weighted sum of its `rows`."""
        arrivals = iter(self._under_way)
        for chunk, exchanges in self._schedule.by_chunk():
            works = [next(arrivals) for _ in exchanges]
            for work in filter(None, works):
                work.wait()
            run(chunk)
            for exchange, work in zip(exchanges, works, strict=True) if rows is not None else ():
                home, span = self._outbound[exchange.outbound], exchange.inbound
                sums = home.new_empty(span.stop - span.start, home.shape[1]) if work else home
                combine_rows(rows, row_of_slot[span], None if weights is None else weights[span], sums)
                self._returning.append((work and transfer(sums, home, exchange, self._group, back=True), sums))

    def collect(self, dtype: torch.dtype, in_two: bool) -> Tensor:
        """For each token, the sum of what its ranks have sent back. `in_two` takes most beside the last return."""
        places, exchanges, done = self._places, self._schedule.exchanges, 0
        out = self._outbound.new_empty(places.shape[0], self._outbound.shape[1], dtype=dtype)
        for number, (work, _) in enumerate(self._returning):
            if work:
                work.wait()
            if number >= len(exchanges) - 1 - in_two and (end := exchanges[number].tokens) > done:
                combine_rows(self._outbound, places[done:end], None, out[done:end])
                done = end
        return out


@replayed()
def _admit_and_sort(
    routing: Tensor, table: Tensor, payload: torch.dtype, experts: int, own: int, chunks: int, rows: int
) -> Sequence[Tensor]:
    groups, *others = admit_tokens(routing, table, payload, experts, own, chunks)
    return *others, *sort_slots(groups, experts * chunks, rows)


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
        x, indices, experts = x.contiguous(), indices.contiguous(), experts.to(call.dtype)
        (tokens, top_k), count, group, own = indices.shape, experts.sizes[0], self._group, self._rank
        table = count_tokens(indices, self._ranks, count, digest_of(terms := terms_of(call, experts, top_k)))
        send_counts(group, table)
        bits = weights.contiguous().view(payload := _BITS[weights.element_size()])
        places, sent_slots, sent = place_tokens(indices, bits, table, count, own, self._chunks)
        schedule = schedule_of(*read_counts(group, terms, table), tokens, count, own, self._chunks)

        whole, received = schedule.whole, sent.new_empty(schedule.capacity, sent.shape[1])
        work = transfer(received[whole.inbound], sent[whole.outbound], whole, group)
        traffic = _DispatchCombine(x, call.dtype, places, schedule, group)
        work.wait()
        bits, ranked, *tables = _admit_and_sort(received, table, payload, count, own, schedule.chunks, schedule.rows)
        routing, weights = Routing(*tables), bits.view(weights.dtype)
        local = Forward(traffic.inbound, experts, routing, call, schedule.usual_rows, traffic.budget)
        traffic.serve(local.run, local.results, routing.row_of_slot, weights)

        tokens_kept = traffic.inbound if call.needed.need_tokens else None
        kept = Kept(tokens_kept, weights, local.pre, routing, Permutation(places, sent_slots, ranked))
        note = schedule, Ticket("ExpertParallel", group, (), call.trains)
        return traffic.collect(call.dtype, in_two=True), kept, note

    def backward(self, grad_out: Tensor, kept: Kept, note: Note, experts: Experts[Tensor], call: Call) -> list[Tensor]:
        """The gradients that are needed, in the order of `Gradients.flatten`."""
        schedule, ticket = note
        ticket.compare(grad_out.device)
        (places, sent_slots, ranked), row_of_slot, whole = kept.plan, kept.routing.row_of_slot, schedule.whole
        traffic = _DispatchCombine(grad_out.contiguous(), call.dtype, places, schedule, self._group)
        local = Backward(traffic.inbound, kept, experts, call, schedule.usual_rows, traffic.budget)
        traffic.serve(local.run, local.rows.x, row_of_slot, None)
        if local.by_row is not None:
            new, top_k = kept.weights.new_empty, places.shape[1]
            pick_slots(local.by_row, row_of_slot, ranked, answer := new(whole.inbound.stop, top_k))
            work = transfer(answer, returned := new(whole.outbound.stop, top_k), whole, self._group, back=True)
        grads = local.finish()
        if local.by_row is not None:
            work.wait()
            pick_slots(returned, sent_slots, None, by_slot := new(places.shape))
            grads.insert(0, by_slot)
        return [traffic.collect(call.x_dtype, in_two=False), *grads] if call.needed.x else grads

    def refuse(self, device: torch.device) -> None:
        """Make the other ranks' forward raise."""
        meet(self._group, device, REFUSED)
