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

from sparsemesh.core.autograd_state import has_saved_tensor_hooks, refuse_export
from sparsemesh.core.devices import gpu_of
from sparsemesh.core.graphs import is_capturing
from sparsemesh.core.operators import materialized
from sparsemesh.core.order import Ticket
from sparsemesh.core.replay.calls import replayed
from sparsemesh.moe.backends.interface import COUNTERS
from sparsemesh.moe.parallel.chunks import Backward, Forward, SMBudget, sort_slots
from sparsemesh.moe.parallel.collectives.operators import (
    admit_tokens,
    collect_rows,
    count_tokens,
    dispatch_rows,
    place_tokens,
    return_rows,
)
from sparsemesh.moe.parallel.collectives.plan import Schedule, returned_width, schedule_of, transfer
from sparsemesh.moe.parallel.sizes import padded
from sparsemesh.moe.parallel.terms import REFUSED, digest_of, meet, read_counts, send_counts, terms_of
from sparsemesh.moe.parallel.transport import Transport
from sparsemesh.moe.problem import Call, Kept, Routing
from sparsemesh.moe.quantized.activations import is_packed, new_rows
from sparsemesh.moe.weights import Experts

Note = tuple[Schedule, Ticket]
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _DispatchCombine:
    """Dispatches a rank's `values [T, H]` as it is made: in `dtype`, or with `fp8` packed. Sums return in `dtype`."""

    def __init__(
        self, values: Tensor, dtype: torch.dtype, fp8: bool, places: Tensor, schedule: Schedule,
        group: dist.ProcessGroup,
    ) -> None:  # fmt: skip
        self._places, self._schedule, self._group = places, schedule, group
        (own, *others), self._width, self._dtype = schedule.exchanges, values.shape[1], dtype
        self.inbound = inbound = new_rows(values, schedule.capacity, self._width, dtype, fp8)
        self._outbound = outbound = inbound.new_empty(schedule.whole.outbound.stop, inbound.shape[1])
        values = values.to(dtype) if fp8 else values  # As one device does, before it rounds them.
        self.zeros = places.new_empty(schedule.chunks + 1, COUNTERS)
        dispatch_rows(materialized(values), places, inbound, outbound, own.inbound.stop, self.zeros)
        leaving = [outbound[each.outbound] for each in others]
        self._under_way = [
            (transfer(inbound[each.inbound], rows, each, group), rows)
            for each, rows in zip(others, leaving, strict=True)
        ]
        self._returning: list[tuple[Any, Tensor]] = []
        # How many the backend takes is not known, so none are left for it. Blocks that start late find fewer tiles.
        self.budget = SMBudget(*[gpu_of(values.device).sms] * 2) if others else SMBudget()

    def serve(
        self, run: Callable[[int], None], row_of_slot: Tensor, rows: Tensor | None, weights: Tensor | None,
        by_row: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Run each chunk once it is here. Send back what `return_rows` makes of its tokens' `rows` and `by_row`."""
        width, dtype = self._width, self._dtype
        if by_row is not None:
            width = returned_width(0 if rows is None else width, row_of_slot.shape[1], dtype)
        if by_row is not None or is_packed(self._outbound):  # Otherwise sums come back into the rows that left.
            self._outbound = self.inbound.new_empty(self._outbound.shape[0], width, dtype=dtype)
        returns, own = rows is not None or by_row is not None, self._schedule.exchanges[0]
        for chunk, exchanges in self._schedule.by_chunk():
            for _ in range(len(exchanges) - (chunk == 0)):
                self._under_way[0][0].wait()
                del self._under_way[0]
            run(chunk)
            for exchange in exchanges if returns else ():
                first, end = exchange.inbound.start, exchange.inbound.stop
                sums = self._outbound if exchange is own else self._outbound.new_empty(end - first, width)
                return_rows(row_of_slot, first, end, rows, weights, by_row, sums)
                if exchange is not own:
                    work = transfer(sums, self._outbound[exchange.outbound], exchange, self._group, back=True)
                    self._returning.append((work, sums))

    def collect(self, out: Tensor | None, by_slot: Tensor | None = None, in_two: bool = False) -> None:
        """Fill both with the sums of what each token's ranks have sent back. `in_two` takes most beside the last."""
        done = 0
        for number, (work, _) in enumerate(self._returning, 1):
            if in_two and number == len(self._returning):
                done = self._schedule.exchanges[-2].tokens
                collect_rows(self._places, 0, done, self._outbound, out, by_slot)
            work.wait()
        collect_rows(self._places, done, self._places.shape[0], self._outbound, out, by_slot)


@replayed()
def _admit_and_sort(
    routing: Tensor, table: Tensor, payload: torch.dtype, experts: int, own: int, chunks: int, rows: int
) -> Sequence[Tensor]:
    groups, bits = admit_tokens(routing, table, payload, experts, own, chunks)
    return bits, *sort_slots(groups, experts * chunks, rows)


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
        indices, experts = materialized(indices), experts.to(call.dtype)
        (tokens, top_k), count, group, own = indices.shape, experts.sizes[0], self._group, self._rank
        table = count_tokens(indices, self._ranks, count, digest_of(terms := terms_of(call, experts, top_k)))
        send_counts(group, table)
        bits = materialized(weights).view(payload := _BITS[weights.element_size()])
        places, sent = place_tokens(indices, bits, table, count, own, self._chunks)
        schedule = schedule_of(*read_counts(group, terms, table), tokens, count, own, self._chunks)

        whole, received = schedule.whole, sent.new_empty(schedule.capacity, sent.shape[1])
        # The device has nothing to do meanwhile, and a collective on its own stream costs the host more.
        dist.all_to_all_single(received[whole.inbound], sent[whole.outbound], whole.from_each, whole.to_each, group)
        traffic = _DispatchCombine(x, call.dtype, experts.fp8, places, schedule, group)
        rows = padded(schedule.rows)
        bits, *tables = _admit_and_sort(received, table, payload, count, own, schedule.chunks, rows)
        routing, weights = Routing(*tables), bits.view(weights.dtype)
        local = Forward(traffic.inbound, experts, routing, call, schedule.usual_rows, traffic.budget, traffic.zeros)
        traffic.serve(local.run, routing.row_of_slot, local.results, weights)
        traffic.collect(out := local.results.new_empty(x.shape), in_two=True)
        if call.trains and has_saved_tensor_hooks():  # One that compresses a tensor would scale it by its padding too.
            torch._foreach_zero_([traffic.inbound[whole.inbound.stop :], local.pre[schedule.rows :]])
        # A checkpoint recomputes what is saved, and backward keeps this schedule. The shape tells if they still agree.
        plan = places, places.new_empty(0, schedule.digest)
        kept = Kept(traffic.inbound if call.needed.need_tokens else None, weights, local.pre, routing, plan)
        return out, kept, (schedule, Ticket("ExpertParallel", group, (), call.trains))

    def backward(self, grad_out: Tensor, kept: Kept, note: Note, experts: Experts[Tensor], call: Call) -> list[Tensor]:
        """The gradients that are needed, in the order of `Gradients.flatten`."""
        schedule, ticket = note
        ticket.compare(grad_out.device)
        (places, seal), needed = kept.plan, call.needed
        if seal.shape[1] != schedule.digest:
            raise RuntimeError(
                "ExpertParallel: a checkpoint has recomputed another routing than forward had; make the router "
                "deterministic, and change none of its state between forward and backward"
            )
        traffic = _DispatchCombine(grad_out, call.dtype, experts.fp8, places, schedule, self._group)
        local = Backward(traffic.inbound, kept, experts, call, schedule.usual_rows, traffic.budget, traffic.zeros)
        traffic.serve(local.run, kept.routing.row_of_slot, local.rows.x, None, local.by_row)
        grads = local.finish()
        grad_x = grad_out.new_empty(grad_out.shape, dtype=call.x_dtype) if needed.x else None
        by_slot = kept.weights.new_empty(places.shape) if needed.weights else None
        if needed.x or needed.weights:
            traffic.collect(grad_x, by_slot)
        return [grad for grad in (grad_x, by_slot, *grads) if grad is not None]

    def refuse(self, device: torch.device) -> None:
        """Make the other ranks' forward raise."""
        meet(self._group, device, REFUSED)
