"""The transport that needs nothing but `all_to_all_single`.

Both passes are one dispatch and one combine. All exchanges start at once, and each chunk is computed as it arrives and
then sent back. So the only transfer with nothing beside it is forward's last return.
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
from sparsemesh.moe.parallel.chunks import Backward, Forward, SMBudget, combine_rows, sort_slots
from sparsemesh.moe.parallel.plan import Exchange, Permutation, Schedule, meet, plan, transfer
from sparsemesh.moe.parallel.terms import REFUSED, terms_of
from sparsemesh.moe.parallel.transport import Transport
from sparsemesh.moe.problem import Call, Kept, Routing
from sparsemesh.moe.weights import Experts

Note = tuple[Schedule, Ticket]


class _DispatchCombine:
    """Dispatches a rank's `values [T, H]` as it is made."""

    def __init__(self, values: Tensor, schedule: Schedule, permutation: Permutation, group: dist.ProcessGroup) -> None:
        self._schedule, self._permutation, self._group = schedule, permutation, group
        (own, *others), whole = schedule.exchanges, schedule.whole
        self.inbound = values.new_empty(whole.inbound.stop, values.shape[1])
        # An exchange's sums come back into the rows that it left from.
        self._outbound = values.new_empty(whole.outbound.stop, values.shape[1])
        self._under_way: list[Any] = [None]
        for exchange in others:
            rows = self._outbound[exchange.outbound]
            torch.index_select(values, 0, permutation.token_of_dispatched[exchange.outbound], out=rows)
            self._under_way.append(transfer(self.inbound[exchange.inbound], rows, exchange, group))
        torch.index_select(values, 0, permutation.token_of_dispatched[own.outbound], out=self.inbound[own.inbound])
        self._returning: list[tuple[Exchange, Any, Tensor]] = []
        # How many the backend takes is not known, so none are left for it. Blocks that start late find fewer tiles.
        count = gpu_of(values.device).sms
        self.budget = SMBudget(count, count) if others else SMBudget()

    def serve(
        self,
        run: Callable[[int, list[Exchange]], object],
        rows: Tensor | None,
        row_of_slot: Tensor,
        weights: Tensor | None,
    ) -> None:
        """Run each chunk once it is here. Send back, for each of its tokens, the weighted sum of its `rows`."""
        arrivals = iter(self._under_way)
        for chunk, exchanges in self._schedule.by_chunk():
            works = [next(arrivals) for _ in exchanges]
            for work in filter(None, works):
                work.wait()
            run(chunk, exchanges)
            for exchange, work in zip(exchanges, works, strict=True) if rows is not None else ():
                home = self._outbound[exchange.outbound]
                sums = torch.empty_like(self.inbound[exchange.inbound]) if work else home
                combine_rows(
                    rows, row_of_slot[exchange.inbound], None if weights is None else weights[exchange.inbound], sums
                )
                self._returning.append(
                    (exchange, work and transfer(sums, home, exchange, self._group, back=True), sums)
                )

    def collect(self, dtype: torch.dtype) -> Tensor:
        """For each token, the sum of what its ranks have sent back."""
        dispatched = self._permutation.dispatched_of_token
        out = self._outbound.new_empty(dispatched.shape[0], self._outbound.shape[1], dtype=dtype)
        for exchange, work, _ in self._returning:
            if work:
                work.wait()
            if exchange.tokens.stop > exchange.tokens.start:
                combine_rows(self._outbound, dispatched[exchange.tokens], None, out[exchange.tokens])
        return out


class Collectives(Transport):
    """It holds no buffers between calls, and takes any number of tokens."""

    def __init__(self, group: dist.ProcessGroup, chunks: int | None) -> None:
        self._group, self._chunks = group, chunks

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
        count, terms = experts.sizes[0], terms_of(call, experts, indices.shape[1])
        schedule, permutation, groups, weights = plan(indices, weights, count, self._chunks, self._group, terms)
        ticket = Ticket("ExpertParallel", self._group, (), call.trains)
        traffic = _DispatchCombine(x.to(call.dtype), schedule, permutation, self._group)
        routing = Routing(*sort_slots(groups, count * schedule.chunks, schedule.rows))
        local = Forward(traffic.inbound, experts, routing, call, schedule.usual_rows, traffic.budget)
        traffic.serve(lambda chunk, _: local.run(chunk), local.results, routing.row_of_slot, weights)
        kept = Kept(traffic.inbound if call.needed.need_tokens else None, weights, local.pre, routing, permutation)
        return traffic.collect(call.dtype), kept, (schedule, ticket)

    def backward(self, grad_out: Tensor, kept: Kept, note: Note, experts: Experts[Tensor], call: Call) -> list[Tensor]:
        """The gradients that are needed, in the order of `Gradients.flatten`."""
        schedule, ticket = note
        ticket.compare(grad_out.device)
        weights, row_of_slot, permutation = kept.weights, kept.routing.row_of_slot, Permutation(*kept.plan)
        traffic = _DispatchCombine(grad_out, schedule, permutation, self._group)
        local = Backward(traffic.inbound, kept, experts, call, schedule.usual_rows, traffic.budget)
        by_slot = torch.zeros_like(weights)

        def run(chunk: int, exchanges: list[Exchange]) -> None:
            by_row = local.run(chunk)
            if call.needed.weights and schedule.rows:  # Nobody reads what the choices of other ranks' experts get.
                arrivals = slice(exchanges[0].inbound.start, exchanges[-1].inbound.stop)
                by_slot[arrivals] = by_row[row_of_slot[arrivals]]

        traffic.serve(run, local.rows.x, row_of_slot, None)
        if call.needed.weights:
            # The last row stays zero, for the choices of no expert.
            returned = weights.new_zeros(schedule.whole.outbound.stop + 1, weights.shape[1])
            ranked = by_slot.index_select(0, permutation.arrival_of_ranked)
            work = transfer(ranked, returned[:-1], schedule.whole, self._group, back=True)
        grads = local.finish()
        if call.needed.weights:
            work.wait()
            grads.insert(0, returned.gather(0, permutation.ranked_dispatched_of_slot.long() % returned.shape[0]))
        return [traffic.collect(call.x_dtype), *grads] if call.needed.x else grads

    def refuse(self, device: torch.device) -> None:
        """Make the other ranks' forward raise."""
        meet(self._group, device, REFUSED)
