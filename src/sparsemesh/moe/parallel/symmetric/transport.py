"""The symmetric-memory transport. Each pass is one torch operator, so a compiled model has no graph break at it."""

import math
import weakref
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sparsemesh.core.agreement import Terms
from sparsemesh.core.autograd_state import refuse_export
from sparsemesh.core.backends import launching
from sparsemesh.core.graphs import is_capturing
from sparsemesh.core.groups import meeting_place
from sparsemesh.core.operators import define_operator
from sparsemesh.moe.arguments import MAX_SLOTS
from sparsemesh.moe.parallel.sizes import count_chunks
from sparsemesh.moe.parallel.symmetric import launches, memory, passes
from sparsemesh.moe.parallel.symmetric.faults import Fault
from sparsemesh.moe.parallel.symmetric.optimizers import guard_next_step, guard_optimizers, vouch_for
from sparsemesh.moe.parallel.symmetric.passes import Capacity, DispatchPlan, new_plan
from sparsemesh.moe.parallel.symmetric.pool import TILE, Layout, Pool
from sparsemesh.moe.parallel.symmetric.watch import Watch
from sparsemesh.moe.parallel.terms import REFUSED, agree, meet, terms_of
from sparsemesh.moe.parallel.transport import Transport
from sparsemesh.moe.problem import Call, Kept, gradients_of, kept_of, new_gradients, new_routing
from sparsemesh.moe.quantized import activations
from sparsemesh.moe.weights import SCHEMA, Experts, unflatten

MOST_CHOICES = 32
_LEAST_ROWS = 4096
"""By default there is room for these many, however few the tokens: a small batch is uneven by chance."""

_transports: "weakref.WeakValueDictionary[int, Symmetric]" = weakref.WeakValueDictionary()
_handles = count()

Note = tuple[Capacity, Tensor | None]
"""With the first forward's ticket. A checkpoint recomputes the saved one, which would hide crossed backwards."""


def pool_row_bytes(width: int, dtype: torch.dtype, fp8: bool) -> int:
    """Sums return in `dtype`. A packed row is longer than that only where it has under 192 values."""
    return max(width * dtype.itemsize, activations.row_bytes(width) * fp8)


class Symmetric(Transport):
    """One rank's settings and pool. Without a `group`, the caller makes the `pool`."""

    def __init__(
        self, group: dist.ProcessGroup | None, ranks: int, device: torch.device, max_tokens: int,
        capacity_factor: float | None, chunks: int | None, seconds: float,
    ) -> None:  # fmt: skip
        self._group: Any = group
        self.ranks, self.device, self.max_tokens, self.capacity_factor = ranks, device, max_tokens, capacity_factor
        self._chunks, self._seconds = chunks, seconds
        self.pool: Pool | None = None
        self.found_inf, self.watch = torch.zeros((), dtype=torch.float32, device=device), Watch()
        self._handle = next(_handles)
        _transports[self._handle] = self

    def why_unfit(self, x: Tensor, top_k: int) -> str | None:
        """Why the kernels cannot take a layer, if they cannot."""
        if x.device != self.device:
            return f"x is on {x.device}, and the pool on {self.device}"
        if x.dtype == torch.float64 or x.shape[-1] % 8 or not 1 <= top_k <= MOST_CHOICES:
            return f"it takes no float64, an H that is a multiple of 8, and a K from 1 to {MOST_CHOICES}"
        if self.ranks * (self.max_tokens + TILE) * top_k > MAX_SLOTS:
            return "max_tokens times K times the ranks is over 2**30"
        return None

    def capacity(self, top_k: int, experts: int) -> Capacity:
        """For a layer with so many experts on each rank."""
        usual, ranks, factor = self.max_tokens * top_k, self.ranks, self.capacity_factor
        # The fewer experts a rank has, the less their popularities even out.
        wanted = max(usual * max(ranks, 8) // 4, _LEAST_ROWS) if factor is None else math.ceil(usual * factor)
        rows, packets = min(wanted, ranks * usual), ranks * -(-self.max_tokens // TILE)
        dispatched = min((ranks - 1) * self.max_tokens, rows)
        return Capacity(rows, usual, dispatched, packets, count_chunks(usual, experts, ranks, self._chunks))

    def reserve(self, row_bytes: int, top_k: int, terms: Terms) -> Pool:
        """Make the pool, once all ranks agree on `terms`, which must settle its size."""
        if is_capturing(self.device):
            raise RuntimeError("ExpertParallel cannot make its pool in a CUDA graph; call it, or .reserve(), before")
        meet(self._group, meeting_place(self._group), terms)
        layout = Layout(self.ranks, self.max_tokens, row_bytes, top_k)
        mapping = memory.allocate(layout.places[-1], self._group, self.device)
        self.pool = Pool(mapping, layout, self._group.rank(), self._seconds, self.found_inf)
        self.clear()
        return self.pool

    def _quieten(self, pool: Pool) -> None:
        """Return once no rank has a kernel running."""
        pool.streams.synchronize(self.device)
        agree(self._group, meeting_place(self._group), {"the step": "clearing"})

    def clear(self) -> None:
        """All ranks call this together."""
        if self.pool is not None:
            self._quieten(self.pool)
            self.pool.clear()
            self._quieten(self.pool)

    def close(self) -> None:
        """Let go of the pool. A peer that is still writing to it has it mapped, and so keeps it in being."""
        if self.pool is not None:
            self.pool.streams.synchronize(self.device)
        self.pool = None

    def refuse(self, device: torch.device, fault: Fault = Fault.refused) -> None:
        """Make the other ranks' call fail, unless they all refuse it too."""
        if self.pool is None:
            meet(self._group, meeting_place(self._group), REFUSED)
            return
        with launching(self.device):
            self.pool.take_stream()
            self.pool.run(launches.meet, int(fault))

    def ready(self, x: Tensor, top_k: int, dtype: torch.dtype, fp8: bool, terms: Terms) -> Pool:
        """The pool, for a forward that fits in it. A new one has room for a later call that turns `fp8` on."""
        row_bytes = pool_row_bytes(x.shape[1], dtype, fp8)
        pool = self.pool or self.reserve(pool_row_bytes(x.shape[1], dtype, fp8=True), top_k, terms)
        pool.raise_if_alarmed()
        if (tokens := x.shape[0]) > self.max_tokens:
            self.refuse(x.device, Fault.too_many_tokens)
            raise ValueError(f"x has {tokens} tokens, and max_tokens is {self.max_tokens}; raise max_tokens")
        if row_bytes > pool.layout.row_bytes or top_k > pool.layout.top_k:
            self.refuse(x.device)
            raise ValueError(
                f"x has {row_bytes} bytes a token and K is {top_k}, but the pool was made for {pool.layout.row_bytes} "
                f"and {pool.layout.top_k}; before the first call, give .reserve() the largest layer's sizes"
            )
        return pool

    def forward(
        self, x: Tensor, indices: Tensor, weights: Tensor, experts: Experts[Tensor], call: Call
    ) -> tuple[Tensor, Kept, Note]:
        """The output, and the tensors and the note that `backward` takes."""
        capacity = self.capacity(indices.shape[1], experts.sizes[0])
        out, tokens, *rest = _forward_op(x, indices, weights, self._handle, list(capacity), *_flatten(experts, call))
        kept = kept_of(tokens if call.needed.need_tokens else None, *rest)
        return out, kept, (capacity, None if torch.compiler.is_compiling() else DispatchPlan(*kept.plan).ticket)

    def backward(self, grad_out: Tensor, kept: Kept, note: Note, experts: Experts[Tensor], call: Call) -> list[Tensor]:
        """The gradients that are needed, in the order of `Gradients.flatten`."""
        capacity, ticket = note
        if ticket is not None:
            kept = kept._replace(plan=DispatchPlan(*kept.plan)._replace(ticket=ticket))
        return list(_backward_op(grad_out, kept.flatten(), self._handle, list(capacity), *_flatten(experts, call)))


def _flatten(experts: Experts[Tensor], call: Call) -> tuple[Any, ...]:
    """The last arguments of both operators."""
    configs, dtypes = (call.forward_config, call.backward_config), (call.dtype, call.x_dtype, call.weights_dtype)
    return *configs, *dtypes, call.needed.flatten(), call.divisor, *experts.flatten()


def _unflatten(
    config: Sequence[int], backward_config: Sequence[int], dtype: torch.dtype, x_dtype: torch.dtype,
    weights_dtype: torch.dtype, needed: Sequence[bool], divisor: int, *flat: Any,
) -> tuple[Experts[Tensor], Call]:  # fmt: skip
    experts = unflatten(*flat)
    return experts, Call(
        config, backward_config, dtype, x_dtype, weights_dtype, gradients_of(experts, *needed), divisor
    )


def _forward(x: Tensor, indices: Tensor, weights: Tensor, handle: int, sizes: list[int], *flat: Any) -> list[Tensor]:
    (experts, call), top_k, transport = _unflatten(*flat), indices.shape[1], _transports[handle]
    terms = terms_of(call, experts, top_k)
    pool = transport.ready(x, top_k, call.dtype, experts.fp8, terms)
    (guard_optimizers if is_capturing(x.device) else guard_next_step)(transport)
    with launching(x.device), passes.failing_together(pool):
        out, kept = passes.forward(pool, x, indices, weights, experts, call, Capacity(*sizes), pool.digest(terms))
    return [out, *kept.flatten()]


def _forward_fake(x: Tensor, indices: Tensor, weights: Tensor, handle: int, sizes: list[int], *flat: Any) -> list[Any]:
    refuse_export("ExpertParallel")
    (experts, call), capacity = _unflatten(*flat), Capacity(*sizes)
    inbound = x.shape[0] + capacity.dispatched
    shapes = x.shape, (capacity.rows if call.trains else 0, experts.kept_width)
    out, pre = (x.new_empty(shape, dtype=call.dtype) for shape in shapes)
    tokens = activations.new_rows(x, inbound, x.shape[1], call.dtype, experts.fp8)
    weights = x.new_empty(inbound, indices.shape[1], dtype=torch.float32)
    routing = new_routing(weights, experts.sizes[0] * capacity.chunks, capacity.rows)
    return [out, *Kept(tokens, weights, pre, routing, new_plan(x, capacity)).flatten()]


def _backward(grad_out: Tensor, saved: list[Any], handle: int, sizes: list[int], *flat: Any) -> list[Tensor]:
    (experts, call), kept, transport = _unflatten(*flat), kept_of(*saved), _transports.get(handle)
    if transport is None or (pool := transport.pool) is None:
        raise RuntimeError("this backward's ExpertParallel has been closed; call .close() only after the last backward")
    pool.raise_if_alarmed()
    terms = pool.digest(terms_of(call, experts, kept.weights.shape[1]))
    with launching(grad_out.device), passes.failing_together(pool):
        grads, milestones = passes.backward(pool, grad_out, kept, experts, call, Capacity(*sizes), terms)
    if milestones is None:
        guard_optimizers(transport)
    else:
        transport.watch.launched(pool, milestones, partial(vouch_for, transport))
    return grads


def _backward_fake(grad_out: Tensor, saved: list[Any], handle: int, sizes: list[int], *flat: Any) -> list[Tensor]:
    experts, call = _unflatten(*flat)
    grad_x = grad_out.new_empty(grad_out.shape, dtype=call.x_dtype)
    by_slot = grad_out.new_empty(grad_out.shape[0], kept_of(*saved).weights.shape[1], dtype=call.weights_dtype)
    return [grad_x] * call.needed.x + [by_slot] * call.needed.weights + new_gradients(experts, call.needed.experts)


_OPERANDS = (
    "int handle, int[] capacity, int[] config, int[] backward_config, ScalarType dtype, ScalarType x_dtype,"
    f" ScalarType weights_dtype, bool[] needed, int divisor, {SCHEMA}) -> Tensor[]"
)
_forward_op = define_operator(
    f"symmetric_forward(Tensor x, Tensor indices, Tensor weights, {_OPERANDS}", _forward, _forward_fake
)
_backward_op = define_operator(
    f"symmetric_backward(Tensor grad_out, Tensor?[] kept, {_OPERANDS}", _backward, _backward_fake
)
