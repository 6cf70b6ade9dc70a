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
from sparsemesh.moe.api import MAX_SLOTS
from sparsemesh.moe.operators import OPTIONS
from sparsemesh.moe.parallel import itinerary
from sparsemesh.moe.parallel.call import Call, Needed
from sparsemesh.moe.parallel.share.operators import new_routing
from sparsemesh.moe.parallel.share.passes import count_waves, new_gradients, pre_width
from sparsemesh.moe.parallel.symmetric import launches, memory, passes
from sparsemesh.moe.parallel.symmetric.faults import Fault
from sparsemesh.moe.parallel.symmetric.optimizers import guard_next_step, guard_optimizers, vouch_for
from sparsemesh.moe.parallel.symmetric.passes import Room, new_manifest
from sparsemesh.moe.parallel.symmetric.pool import TILE, Layout, Pool
from sparsemesh.moe.parallel.symmetric.watch import Watch
from sparsemesh.moe.parallel.terms import REFUSED, agree, terms_of

MOST_CHOICES = 32
_LEAST_ROWS = 4096
"""By default there is room for these many, however few the tokens: a small batch is uneven by chance."""

_transports: "weakref.WeakValueDictionary[int, Symmetric]" = weakref.WeakValueDictionary()
_handles = count()

Note = tuple[Room, Tensor | None]
"""With the first forward's ticket. A checkpoint recomputes the saved one, which would hide crossed backwards."""


class Symmetric:
    """One rank's settings and pool. Without a `group`, the caller makes the `pool`."""

    def __init__(
        self, group: dist.ProcessGroup | None, ranks: int, device: torch.device, max_tokens: int,
        capacity_factor: float | None, waves: int | None, seconds: float,
    ) -> None:  # fmt: skip
        self._group: Any = group
        self.ranks, self.device, self.max_tokens, self.capacity_factor = ranks, device, max_tokens, capacity_factor
        self._waves, self._seconds = waves, seconds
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

    def room(self, top_k: int, experts: int) -> Room:
        """For a layer with so many experts on each rank."""
        usual, ranks, factor = self.max_tokens * top_k, self.ranks, self.capacity_factor
        # The fewer experts a rank has, the less their popularities even out.
        wanted = max(usual * max(ranks, 8) // 4, _LEAST_ROWS) if factor is None else math.ceil(usual * factor)
        rows, parcels = min(wanted, ranks * usual), ranks * -(-self.max_tokens // TILE)
        visits = min((ranks - 1) * self.max_tokens, rows)
        return Room(rows, usual, visits, parcels, count_waves(usual, experts, ranks, self._waves))

    def reserve(self, row_bytes: int, top_k: int, terms: Terms) -> Pool:
        """Make the pool, once all ranks agree on `terms`, which must settle its size."""
        if is_capturing(self.device):
            raise RuntimeError("ExpertParallel cannot make its pool in a CUDA graph; call it, or .reserve(), before")
        itinerary.meet(self._group, meeting_place(self._group), terms)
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
            itinerary.meet(self._group, meeting_place(self._group), REFUSED)
            return
        with launching(self.device):
            self.pool.take_stream()
            self.pool.run(launches.meet, int(fault))

    def ready(self, x: Tensor, top_k: int, call: Call, terms: Terms) -> Pool:
        """The pool, for a forward that fits in it."""
        row_bytes = x.shape[1] * call.dtype.itemsize
        pool = self.pool or self.reserve(row_bytes, top_k, terms)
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
        self, x: Tensor, indices: Tensor, weights: Tensor, parameters: Sequence[Any], call: Call
    ) -> tuple[Tensor, list[Any], Note]:
        """The output, and the tensors and the note that `backward` takes."""
        room = self.room(indices.shape[1], parameters[2].shape[0])
        out, tokens, *kept = _forward_op(x, indices, weights, *self._operands(parameters, call, room, False))
        ticket = None if torch.compiler.is_compiling() else kept[-1]
        return out, [tokens if call.needed.tokens else None, *kept], (room, ticket)

    def backward(
        self, grad_out: Tensor, kept: Sequence[Any], note: Note, parameters: Sequence[Any], call: Call
    ) -> list[Tensor]:
        """The gradients that are needed, in the order of `Needed`."""
        room, ticket = note
        kept = list(kept) if ticket is None else [*kept[:-1], ticket]
        return list(_backward_op(grad_out, kept, *self._operands(parameters, call, room, True)))

    def _operands(self, parameters: Sequence[Any], call: Call, room: Room, backward: bool) -> tuple[Any, ...]:
        config = call.backward_config if backward else call.forward_config
        plain = (*call.function, config, call.dtype, call.x_dtype, call.weights_dtype, list(call.needed), call.divisor)
        return list(parameters), self._handle, list(room), *plain


def _call(*plain: Any) -> Call:
    config, dtype, x_dtype, weights_dtype, needed, divisor = plain[4:]
    return Call(plain[:4], config, config, dtype, x_dtype, weights_dtype, Needed(*needed), divisor)


def _forward(
    x: Tensor, indices: Tensor, weights: Tensor, parameters: list[Any], handle: int, room: list[int], *plain: Any
) -> list[Tensor]:
    call, top_k = _call(*plain), indices.shape[1]
    terms = terms_of(call, parameters[2], top_k)
    transport = _transports[handle]
    pool = transport.ready(x, top_k, call, terms)
    (guard_optimizers if is_capturing(x.device) else guard_next_step)(transport)
    with launching(x.device), passes.failing_together(pool):
        return passes.forward(pool, x, indices, weights, parameters, call, Room(*room), pool.digest(terms))


def _forward_fake(
    x: Tensor, indices: Tensor, weights: Tensor, parameters: list[Any], handle: int, sizes: list[int], *plain: Any
) -> list[Tensor]:
    refuse_export("ExpertParallel")
    call, room = _call(*plain), Room(*sizes)
    inbound, top_k = x.shape[0] + room.visits, indices.shape[1]
    pre = (room.rows, pre_width(parameters)) if any(call.needed) else (0,)
    out, tokens, pre_rows = (x.new_empty(shape, dtype=call.dtype) for shape in (x.shape, (inbound, x.shape[1]), pre))
    weights = x.new_empty(inbound, top_k, dtype=torch.float32)
    routing = new_routing(weights, parameters[2].shape[0] * room.waves, room.rows)
    return [out, tokens, weights, pre_rows, *routing, *new_manifest(x, room)]


def _backward(
    grad_out: Tensor, kept: list[Any], parameters: list[Any], handle: int, room: list[int], *plain: Any
) -> list[Tensor]:
    call, transport = _call(*plain), _transports.get(handle)
    if transport is None or (pool := transport.pool) is None:
        raise RuntimeError("this backward's ExpertParallel has been closed; call .close() only after the last backward")
    pool.raise_if_alarmed()
    terms = pool.digest(terms_of(call, parameters[2], kept[1].shape[1]))
    with launching(grad_out.device), passes.failing_together(pool):
        grads, milestones = passes.backward(pool, grad_out, kept, parameters, call, Room(*room), terms)
    if milestones is None:
        guard_optimizers(transport)
    else:
        transport.watch.launched(pool, milestones, partial(vouch_for, transport))
    return grads


def _backward_fake(
    grad_out: Tensor, kept: list[Any], parameters: list[Any], handle: int, room: list[int], *plain: Any
) -> list[Tensor]:
    call = _call(*plain)
    grad_x = grad_out.new_empty(grad_out.shape, dtype=call.x_dtype)
    by_slot = grad_out.new_empty(grad_out.shape[0], kept[1].shape[1], dtype=call.weights_dtype)
    return [grad_x] * call.needed.x + [by_slot] * call.needed.weights + new_gradients(parameters, call.needed)


_OPERANDS = (
    f"Tensor?[] parameters, int handle, int[] room, {OPTIONS}, ScalarType dtype, ScalarType x_dtype,"
    " ScalarType weights_dtype, bool[] needed, int divisor) -> Tensor[]"
)
_forward_op = define_operator(
    f"symmetric_forward(Tensor x, Tensor indices, Tensor weights, {_OPERANDS}", _forward, _forward_fake
)
_backward_op = define_operator(
    f"symmetric_backward(Tensor grad_out, Tensor?[] kept, {_OPERANDS}", _backward, _backward_fake
)
