"""Forward and backward as launches on two streams. Nothing here reads a value back from the device.

    main   meet, admit, sort ─ chunk 0 ────────┬ chunk 1 ─┬─ chunk 2 ──── send back 2 ─┬ collect
    side                └ stage ─ fetch 1 ─────┘ fetch 2 ─┴─ send back 1 ──────────────┘

Chunk 0 is the rank's own tokens. Backward sends its last chunk back on the side too, beside a weight gradient.
Outside a graph, it then settles there whether it has succeeded.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.backends import kernels_run
from sparsemesh.core.graphs import is_capturing
from sparsemesh.hopper.launch import view
from sparsemesh.moe.parallel.chunks import Backward, Forward, SMBudget, sort_slots
from sparsemesh.moe.parallel.symmetric import launches
from sparsemesh.moe.parallel.symmetric.faults import Fault
from sparsemesh.moe.parallel.symmetric.launches import Packets, Results
from sparsemesh.moe.parallel.symmetric.pool import Pool
from sparsemesh.moe.parallel.symmetric.watch import Milestones
from sparsemesh.moe.problem import Call, Kept, Routing
from sparsemesh.moe.quantized.activations import new_rows, pack
from sparsemesh.moe.weights import Experts


class Capacity(NamedTuple):
    """The sizes of a call that do not depend on its tokens."""

    rows: int
    """The most slots that this rank's experts may get."""
    usual_rows: int
    dispatched: int
    """The most tokens that may come from other ranks."""
    packets: int
    chunks: int


class DispatchPlan(NamedTuple):
    """What forward finds out about the tokens that come and go. Backward takes the same ways."""

    starts: Tensor
    """int32 `[packets + 1]`: where each packet's tokens lie. The rank's own tokens come first, in their order."""
    token_of_dispatched: Tensor
    """int32 `[C]`: its number on its source."""
    reaches: Tensor
    """int32 `[T, 2]`: peers.cuh's `Reach` of each own token."""
    ticket: Tensor
    """int64 `[1]`: the number of the pass."""


def new_plan(x: Tensor, capacity: Capacity) -> DispatchPlan:
    """For `x [T, H]`."""
    shapes = (capacity.packets + 1,), (x.shape[0] + capacity.dispatched,), (x.shape[0], 2)
    return DispatchPlan._make(
        [*(x.new_empty(each, dtype=torch.int32) for each in shapes), x.new_empty(1, dtype=torch.int64)]
    )


def _for_transfers(sms: int) -> int:
    """While GEMMs run on the rest."""
    return max(sms // 8, 1)


def _budget(pool: Pool, overlaps: bool) -> SMBudget:
    count = pool.for_gemms
    if overlaps:
        return SMBudget(max(count - _for_transfers(count), 1), count)
    return SMBudget() if pool.has_gpu else SMBudget(count, count)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _pack(values: Tensor, out: Tensor) -> None:
    if not values.numel():
        return
    if kernels_run("ExpertParallel", values.device, values.dtype):
        from sparsemesh.moe.backends.triton.packing import pack_tokens

        pack_tokens(values.contiguous(), out)
    else:
        out.copy_(pack(values))


class _DispatchCombine:
    """One pass's transfers. Whatever the side stream uses must stay alive until `collect`, which joins it."""

    def __init__(
        self, pool: Pool, values: Tensor, dtype: torch.dtype, fp8: bool, plan: DispatchPlan, capacity: Capacity
    ) -> None:
        self._pool, self._plan, self._capacity, self._tokens = pool, plan, capacity, values.shape[0]
        self.inbound = self._moved = new_rows(values, self._tokens + capacity.dispatched, values.shape[1], dtype, fp8)
        if fp8:
            _pack(values.to(dtype), self.inbound[: self._tokens])
            self._moved = self.inbound.view(dtype)  # `stage` and `fetch` copy bits, so their binaries serve.
        else:
            self.inbound[: self._tokens] = values
        self._main, self._overlaps = pool.take_stream(), capacity.chunks > 1
        self._uses_side = self._overlaps
        self._remote = capacity.packets - pool.layout.tiles
        self.packets_per_chunk = max(-(-self._remote // max(capacity.chunks - 1, 1)), 1)
        self._arrivals: dict[int, Any] = {}
        self.budget = _budget(pool, self._overlaps)

    def _packets(self, chunk: int) -> Packets | None:
        """Those of other ranks. Chunk 0 has none, unless it is the only chunk."""
        before = (chunk - 1) * self.packets_per_chunk if self._overlaps else 0
        if not 0 <= before < self._remote:
            return None
        first, plan = self._pool.layout.tiles + before, self._plan
        end = min(first + self.packets_per_chunk, self._capacity.packets)
        return Packets(plan.starts.data_ptr(), plan.token_of_dispatched.data_ptr(), first, end)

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

    def dispatch(self) -> None:
        """Offer this rank's tokens, and start to fetch the others'."""
        if not self._remote:
            return
        with self._moving(aside=True) as blocks:
            self._pool.run(launches.stage, view(self._moved), self._tokens, blocks)
            for chunk in range(self._capacity.chunks):
                if packets := self._packets(chunk):
                    self._pool.run(launches.fetch, packets, view(self._moved), blocks)
                    if self._overlaps:
                        self._arrivals[chunk] = self._pool.side.record_event()

    def await_chunk(self, chunk: int) -> None:
        if chunk in self._arrivals:
            self._main.wait_event(self._arrivals[chunk])

    def send_back(self, chunk: int, results: Results, aside: bool) -> None:
        if packets := self._packets(chunk):
            with self._moving(aside) as blocks:
                self._pool.run(launches.send_back, packets, results, self._moved.dtype, blocks)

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
        pool, dtype = self._pool, self._moved.dtype
        if self._uses_side:
            self._main.wait_stream(pool.side)
        dtypes = (dtype, *(dtype if each is None else each.dtype for each in (out, by_slot)))
        pool.run(
            launches.collect, results, view(self._plan.reaches), (_address(out), _address(by_slot)), dtypes,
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
    pool: Pool, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts[Tensor], call: Call, capacity: Capacity,
    terms: int,
) -> tuple[Tensor, Kept]:  # fmt: skip
    """The output, and all that backward could need."""
    starts, token_of_dispatched, reaches, ticket = plan = new_plan(x, capacity)
    traffic = _DispatchCombine(pool, x, call.dtype, experts.fp8, plan, capacity)
    indices, weights, count, top_k = indices.contiguous(), weights.contiguous(), experts.sizes[0], indices.shape[1]
    groups = x.new_empty(traffic.inbound.shape[0], top_k, dtype=torch.int32)
    inbound_weights = torch.empty_like(groups, dtype=torch.float32)
    pool.run(launches.announce, pool.layout.tiles, view(indices), view(weights), reaches.data_ptr(), count)
    pool.run(launches.meet, terms, ticket.data_ptr(), starts.data_ptr(), capacity.rows, pool.count_forward(call.trains))
    tables = (view(starts), token_of_dispatched.data_ptr(), view(groups), inbound_weights.data_ptr())
    pool.run(launches.admit, *tables, count, capacity.chunks, traffic.packets_per_chunk)
    traffic.dispatch()

    routing = Routing(*sort_slots(groups, count * capacity.chunks, capacity.rows))
    local = Forward(traffic.inbound, experts, routing, call, capacity.usual_rows, traffic.budget)
    addresses = map(_address, (local.results, routing.row_of_slot, inbound_weights, None))
    results = Results._make([*addresses, x.shape[1], top_k])
    for chunk in range(capacity.chunks):
        traffic.await_chunk(chunk)
        local.run(chunk)
        traffic.send_back(chunk, results, aside=chunk < capacity.chunks - 1)
    out = x.new_empty(x.shape, dtype=call.dtype)
    traffic.collect(results, out, None, ticket, [])
    return out, Kept(traffic.inbound, inbound_weights, local.pre, routing, plan)


def backward(
    pool: Pool, grad_out: Tensor, kept: Kept, experts: Experts[Tensor], call: Call, capacity: Capacity, terms: int
) -> tuple[list[Tensor], Milestones | None]:
    """The gradients that are needed, in the order of `Gradients.flatten`; outside a graph, the events to wait for."""
    plan, needed, top_k = DispatchPlan(*kept.plan), call.needed, kept.weights.shape[1]
    traffic = _DispatchCombine(pool, grad_out, call.dtype, experts.fp8, plan, capacity)
    pool.run(launches.meet, terms, plan.ticket.data_ptr())
    met = None if is_capturing(pool.device) else traffic.mark()
    traffic.dispatch()

    local = Backward(traffic.inbound, kept, experts, call, capacity.usual_rows, traffic.budget)
    addresses = map(_address, (local.rows.x, kept.routing.row_of_slot, None, local.by_row))
    results = Results._make([*addresses, grad_out.shape[1], top_k])
    for chunk in range(capacity.chunks):
        traffic.await_chunk(chunk)
        local.run(chunk)
        traffic.send_back(chunk, results, aside=True)
    milestones = None if met is None else traffic.settle(met)
    grads = local.finish()
    grad_x = grad_out.new_empty(grad_out.shape, dtype=call.x_dtype) if needed.x else None
    by_slot = grad_out.new_empty(grad_out.shape[0], top_k, dtype=call.weights_dtype) if needed.weights else None
    traffic.collect(results, grad_x, by_slot, None, grads)
    return [grad for grad in (grad_x, by_slot, *grads) if grad is not None], milestones
