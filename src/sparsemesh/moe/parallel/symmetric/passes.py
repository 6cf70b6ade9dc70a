"""Forward and backward as launches on two streams. Nothing here reads a value back from the device.

    main   meet, admit, sort ─ wave 0 ─────────┬ wave 1 ──┬─ wave 2 ───── send back 2 ─┬ collect
    side                └ stage ─ fetch 1 ─────┘ fetch 2 ─┴─ send back 1 ──────────────┘

Wave 0 is the rank's own tokens. Backward sends its last wave back on the side too, beside a matrix's gradient.
Outside a graph, it then settles there whether it has succeeded.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.graphs import is_capturing
from sparsemesh.hopper.launch import view
from sparsemesh.moe.parallel.call import Call
from sparsemesh.moe.parallel.share.operators import share_sort
from sparsemesh.moe.parallel.share.passes import Backward, Forward, Parameters
from sparsemesh.moe.parallel.share.problem import Seats
from sparsemesh.moe.parallel.symmetric import launches
from sparsemesh.moe.parallel.symmetric.faults import Fault
from sparsemesh.moe.parallel.symmetric.launches import Parcels, Results
from sparsemesh.moe.parallel.symmetric.pool import Pool
from sparsemesh.moe.parallel.symmetric.watch import Milestones


class Room(NamedTuple):
    """The sizes of a call that do not depend on its tokens."""

    rows: int
    """The most slots that this rank's experts may get."""
    usual_rows: int
    visits: int
    """The most tokens that may come from other ranks."""
    parcels: int
    waves: int


class Manifest(NamedTuple):
    """What forward finds out about the tokens that come and go. Backward takes the same ways."""

    starts: Tensor
    """int32 `[parcels + 1]`: where each parcel's visits lie. The rank's own tokens come first, in their order."""
    token_of_visit: Tensor
    """int32 `[C]`: its number on its source."""
    reaches: Tensor
    """int32 `[T, 2]`: peers.cuh's `Reach` of each own token."""
    ticket: Tensor
    """int64 `[1]`: the number of the pass."""


def new_manifest(x: Tensor, room: Room) -> Manifest:
    """For `x [T, H]`."""
    shapes = (room.parcels + 1,), (x.shape[0] + room.visits,), (x.shape[0], 2)
    return Manifest._make(
        [*(x.new_empty(each, dtype=torch.int32) for each in shapes), x.new_empty(1, dtype=torch.int64)]
    )


def _for_transfers(sms: int) -> int:
    """While products run on the rest."""
    return max(sms // 8, 1)


def _seats(pool: Pool, overlaps: bool) -> Seats:
    count = pool.for_products
    if overlaps:
        return Seats(max(count - _for_transfers(count), 1), count)
    return Seats() if pool.has_gpu else Seats(count, count)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


class _RoundTrip:
    """One pass's transfers. Whatever the side stream uses must stay alive until `collect`, which joins it."""

    def __init__(self, pool: Pool, values: Tensor, dtype: torch.dtype, manifest: Manifest, room: Room) -> None:
        self._pool, self._manifest, self._room, self._tokens = pool, manifest, room, values.shape[0]
        self.inbound = values.new_empty(self._tokens + room.visits, values.shape[1], dtype=dtype)
        self.inbound[: self._tokens] = values
        self._main, self._overlaps = pool.take_stream(), room.waves > 1
        self._uses_side = self._overlaps
        self._remote = room.parcels - pool.layout.tiles
        self.parcels_a_wave = max(-(-self._remote // max(room.waves - 1, 1)), 1)
        self._arrivals: dict[int, Any] = {}
        self.seats = _seats(pool, self._overlaps)

    def _parcels(self, wave: int) -> Parcels | None:
        """Those of other ranks. Wave 0 has none, unless it is the only wave."""
        before = (wave - 1) * self.parcels_a_wave if self._overlaps else 0
        if not 0 <= before < self._remote:
            return None
        first, manifest = self._pool.layout.tiles + before, self._manifest
        end = min(first + self.parcels_a_wave, self._room.parcels)
        return Parcels(manifest.starts.data_ptr(), manifest.token_of_visit.data_ptr(), first, end)

    @contextmanager
    def _moving(self, aside: bool) -> Iterator[int]:
        """For launches that follow all that the main stream has so far. It gives the blocks that they may have."""
        pool = self._pool
        if not (aside and self._uses_side):
            yield pool.sms
            return
        pool.side.wait_stream(self._main)
        pool.streams.set_stream(pool.side)  # torch's context for this takes the host as long as two launches.
        try:
            yield _for_transfers(pool.sms)
        finally:
            pool.streams.set_stream(self._main)

    def set_out(self) -> None:
        """Offer this rank's tokens, and start to fetch the others'."""
        if not self._remote:
            return
        with self._moving(aside=True) as blocks:
            self._pool.run(launches.stage, view(self.inbound), self._tokens, blocks)
            for wave in range(self._room.waves):
                if parcels := self._parcels(wave):
                    self._pool.run(launches.fetch, parcels, view(self.inbound), blocks)
                    if self._overlaps:
                        self._arrivals[wave] = self._pool.side.record_event()

    def await_wave(self, wave: int) -> None:
        if wave in self._arrivals:
            self._main.wait_event(self._arrivals[wave])

    def send_back(self, wave: int, results: Results, aside: bool) -> None:
        if parcels := self._parcels(wave):
            with self._moving(aside) as blocks:
                self._pool.run(launches.send_back, parcels, results, self.inbound.dtype, blocks)

    def mark(self) -> Any:
        """An event after all that the main stream has so far."""
        return self._main.record_event()

    def settle(self, met: Any) -> Milestones:
        """With no peers, nothing can fail once the pass has `met`."""
        if not self._remote:
            return Milestones(met, met)
        self._uses_side = True
        with self._moving(aside=True):
            self._pool.run(launches.settle)
        return Milestones(met, self._pool.side.record_event())

    def collect(
        self, results: Results, out: Tensor | None, by_slot: Tensor | None, ticket: Tensor | None, grads: list[Tensor]
    ) -> None:
        pool, dtype = self._pool, self.inbound.dtype
        if self._uses_side:
            self._main.wait_stream(pool.side)
        dtypes = (dtype, *(dtype if each is None else each.dtype for each in (out, by_slot)))
        pool.run(
            launches.collect, results, view(self._manifest.reaches), (_address(out), _address(by_slot)), dtypes,
            _address(ticket), tuple(map(_address, grads)), pool.sms,
        )  # fmt: skip


@contextmanager
def failing_together(pool: Pool) -> Iterator[None]:
    """Around a pass. If it raises, the peers must not wait for the rest, nor the side stream outlive its tensors."""
    try:
        yield
    except BaseException:
        pool.run(launches.meet, int(Fault.abandoned))
        pool.streams.current_stream(pool.device).wait_stream(pool.side)
        raise


def forward(
    pool: Pool, x: Tensor, indices: Tensor, weights: Tensor, parameters: Sequence[Any], call: Call, room: Room,
    terms: int,
) -> list[Tensor]:  # fmt: skip
    """The output, the tokens and the weights that came, `pre`, the routing, and the manifest."""
    starts, token_of_visit, reaches, ticket = manifest = new_manifest(x, room)
    trip, experts, top_k = _RoundTrip(pool, x, call.dtype, manifest, room), parameters[2].shape[0], indices.shape[1]
    indices, weights = indices.contiguous(), weights.contiguous()
    groups = x.new_empty(trip.inbound.shape[0], top_k, dtype=torch.int32)
    inbound_weights = torch.empty_like(groups, dtype=torch.float32)
    pool.run(launches.announce, pool.layout.tiles, view(indices), view(weights), reaches.data_ptr(), experts)
    pool.run(
        launches.meet, terms, ticket.data_ptr(), starts.data_ptr(), room.rows, pool.count_forward(any(call.needed))
    )
    tables = (view(starts), token_of_visit.data_ptr(), view(groups), inbound_weights.data_ptr())
    pool.run(launches.admit, *tables, experts, room.waves, trip.parcels_a_wave)
    trip.set_out()

    routing = share_sort(groups, experts * room.waves, room.rows)
    share = Forward(trip.inbound, parameters, routing, call, room.usual_rows, trip.seats)
    results = Results(share.results.data_ptr(), routing[2].data_ptr(), inbound_weights.data_ptr(), 0, x.shape[1], top_k)
    for wave in range(room.waves):
        trip.await_wave(wave)
        share.run(wave)
        trip.send_back(wave, results, aside=wave < room.waves - 1)
    out = x.new_empty(x.shape, dtype=call.dtype)
    trip.collect(results, out, None, ticket, [])
    pre = out.new_empty(0) if share.pre is None else share.pre
    return [out, trip.inbound, inbound_weights, pre, *routing, *manifest]


def backward(
    pool: Pool, grad_out: Tensor, kept: Sequence[Any], parameters: Parameters, call: Call, room: Room, terms: int
) -> tuple[list[Tensor], Milestones | None]:
    """The gradients that are needed, in the order of `Needed`, and outside a graph the events to wait for.

    `kept` is what `forward` gave after the output.
    """
    (tokens, weights, pre), routing, manifest = kept[:3], kept[3:6], Manifest(*kept[6:])
    trip, needed, top_k = _RoundTrip(pool, grad_out, call.dtype, manifest, room), call.needed, weights.shape[1]
    pool.run(launches.meet, terms, manifest.ticket.data_ptr())
    met = None if is_capturing(pool.device) else trip.mark()
    trip.set_out()

    share = Backward(trip.inbound, weights, pre, parameters, routing, call, room.usual_rows, trip.seats)
    by_row, results = [], []
    for wave in range(room.waves):
        trip.await_wave(wave)
        by_row.append(share.run(wave))
        addresses = (share.rows.x, routing[2], None, by_row[wave] if needed.weights else None)
        results.append(Results._make([*map(_address, addresses), grad_out.shape[1], top_k]))
        trip.send_back(wave, results[wave], aside=True)
    milestones = None if met is None else trip.settle(met)
    grads = share.finish(tokens)
    grad_x = grad_out.new_empty(grad_out.shape, dtype=call.x_dtype) if needed.x else None
    by_slot = grad_out.new_empty(grad_out.shape[0], top_k, dtype=call.weights_dtype) if needed.weights else None
    trip.collect(results[0], grad_x, by_slot, None, grads)
    return [grad for grad in (grad_x, by_slot, *grads) if grad is not None], milestones
