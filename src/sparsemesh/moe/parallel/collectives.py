"""The transport that needs nothing but `all_to_all_single`.

Both passes are one round trip. All chunks set out at once, and each wave is computed as it arrives and starts back at
once. So the only transfer with nothing beside it is forward's last return.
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
from sparsemesh.moe.parallel import itinerary
from sparsemesh.moe.parallel.call import Call
from sparsemesh.moe.parallel.itinerary import Chunk, Places, Timetable, transfer
from sparsemesh.moe.parallel.share.operators import share_sort, share_sum
from sparsemesh.moe.parallel.share.passes import Backward, Forward
from sparsemesh.moe.parallel.share.problem import Seats
from sparsemesh.moe.parallel.terms import REFUSED, terms_of

Note = tuple[Timetable, Ticket]


class _RoundTrip:
    """Sends a rank's `values [T, H]` on their visits as it is made."""

    def __init__(self, values: Tensor, timetable: Timetable, places: Places, group: dist.ProcessGroup) -> None:
        self._timetable, self._places, self._group = timetable, places, group
        (own, *others), whole = timetable.chunks, timetable.whole
        self.inbound = values.new_empty(whole.inbound.stop, values.shape[1])
        # A chunk's sums come back into the rows that it left from.
        self._outbound = values.new_empty(whole.outbound.stop, values.shape[1])
        self._under_way: list[Any] = [None]
        for chunk in others:
            rows = self._outbound[chunk.outbound]
            torch.index_select(values, 0, places.token_of_visit[chunk.outbound], out=rows)
            self._under_way.append(transfer(self.inbound[chunk.inbound], rows, chunk, group))
        torch.index_select(values, 0, places.token_of_visit[own.outbound], out=self.inbound[own.inbound])
        self._returning: list[tuple[Chunk, Any, Tensor]] = []
        # How many the backend takes is not known, so none are left for it. Blocks that start late find fewer tiles.
        count = gpu_of(values.device).sms
        self.seats = Seats(count, count) if others else Seats()

    def serve(
        self,
        run: Callable[[int, list[Chunk]], object],
        rows: Tensor | None,
        row_of_slot: Tensor,
        weights: Tensor | None,
    ) -> None:
        """Run each wave once it is here. Send back, for each of its visits, the weighted sum of its `rows`."""
        arrivals = iter(self._under_way)
        for wave, chunks in self._timetable.by_wave():
            works = [next(arrivals) for _ in chunks]
            for work in filter(None, works):
                work.wait()
            run(wave, chunks)
            for chunk, work in zip(chunks, works, strict=True) if rows is not None else ():
                home = self._outbound[chunk.outbound]
                sums = torch.empty_like(self.inbound[chunk.inbound]) if work else home
                share_sum(rows, row_of_slot[chunk.inbound], None if weights is None else weights[chunk.inbound], sums)
                self._returning.append((chunk, work and transfer(sums, home, chunk, self._group, back=True), sums))

    def collect(self, dtype: torch.dtype) -> Tensor:
        """For each token, the sum of what its visits bring back."""
        visits = self._places.visits_of_token
        out = self._outbound.new_empty(visits.shape[0], self._outbound.shape[1], dtype=dtype)
        for chunk, work, _ in self._returning:
            if work:
                work.wait()
            if chunk.tokens.stop > chunk.tokens.start:
                share_sum(self._outbound, visits[chunk.tokens], None, out[chunk.tokens])
        return out


class Collectives:
    """It holds no buffers between calls, and takes any number of tokens."""

    def __init__(self, group: dist.ProcessGroup, waves: int | None) -> None:
        self._group, self._waves = group, waves

    def forward(
        self, x: Tensor, indices: Tensor, weights: Tensor, parameters: Sequence[Any], call: Call
    ) -> tuple[Tensor, list[Any], Note]:
        """The output, and the tensors and the note that `backward` takes."""
        refuse_export("ExpertParallel")
        if is_capturing(x.device):
            raise RuntimeError(
                "ExpertParallel on collectives reads its counts on the host, which a CUDA graph cannot; leave it out "
                "of the graph, or give it max_tokens and transport='symmetric'"
            )
        experts, terms = parameters[2].shape[0], terms_of(call, parameters[2], indices.shape[1])
        timetable, places, groups, weights = itinerary.plan(indices, weights, experts, self._waves, self._group, terms)
        ticket = Ticket("ExpertParallel", self._group, (), any(call.needed))
        trip = _RoundTrip(x.to(call.dtype), timetable, places, self._group)
        routing = share_sort(groups, experts * timetable.waves, timetable.rows)
        share = Forward(trip.inbound, parameters, routing, call, timetable.usual_rows, trip.seats)
        trip.serve(lambda wave, _: share.run(wave), share.results, routing[2], weights)
        kept = [trip.inbound if call.needed.tokens else None, weights, share.pre, *routing, *places]
        return trip.collect(call.dtype), kept, (timetable, ticket)

    def backward(
        self, grad_out: Tensor, kept: Sequence[Any], note: Note, parameters: Sequence[Any], call: Call
    ) -> list[Tensor]:
        """The gradients that are needed, in the order of `Needed`."""
        timetable, ticket = note
        ticket.compare(grad_out.device)
        (tokens, weights, pre), routing, places = kept[:3], kept[3:6], Places(*kept[6:])
        trip = _RoundTrip(grad_out, timetable, places, self._group)
        share = Backward(trip.inbound, weights, pre, parameters, routing, call, timetable.usual_rows, trip.seats)
        by_slot = torch.zeros_like(weights)

        def run(wave: int, chunks: list[Chunk]) -> None:
            by_row = share.run(wave)
            if call.needed.weights and timetable.rows:  # Nobody reads what the choices of other ranks' experts get.
                arrivals = slice(chunks[0].inbound.start, chunks[-1].inbound.stop)
                by_slot[arrivals] = by_row[routing[2][arrivals]]

        trip.serve(run, share.rows.x, routing[2], None)
        if call.needed.weights:
            # The last row stays zero, for the choices of no expert.
            by_visit = weights.new_zeros(timetable.whole.outbound.stop + 1, weights.shape[1])
            ranked = by_slot.index_select(0, places.arrival_of_ranked)
            work = transfer(ranked, by_visit[:-1], timetable.whole, self._group, back=True)
        grads = share.finish(tokens)
        if call.needed.weights:
            work.wait()
            grads.insert(0, by_visit.gather(0, places.ranked_visit_of_slot.long() % by_visit.shape[0]))
        return [trip.collect(call.x_dtype), *grads] if call.needed.x else grads

    def refuse(self, device: torch.device) -> None:
        """Make the other ranks' forward raise."""
        itinerary.meet(self._group, device, REFUSED)
