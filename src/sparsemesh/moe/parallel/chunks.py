"""The passes over a rank's local experts, which a transport drives one chunk at a time.

Rows are sorted by expert, and within an expert by the chunk in which their token arrives. So a chunk can be computed
while the next is on its way, and a weight gradient is still one GEMM over all of an expert's rows. Each step is a torch
operator, so that the simulator can cost it without running it. A replay passes that by.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.core.backends import kernels_run, launching
from sparsemesh.core.operators import define_operator
from sparsemesh.core.replay.calls import replayed
from sparsemesh.moe import dispatch, passes
from sparsemesh.moe.backends import torch as torch_backend
from sparsemesh.moe.backends.interface import COUNTERS, Backend
from sparsemesh.moe.menu import BACKWARD, FORWARD
from sparsemesh.moe.operators import replayed_backward, replayed_forward
from sparsemesh.moe.passes import RowGradients
from sparsemesh.moe.problem import Call, Chunk, Kept, Routing, gradients_of, in_places, new_gradients, new_routing
from sparsemesh.moe.weights import SCHEMA, TENSORS, Experts, unflatten

_ROUTING = len(Routing._fields)


class SMBudget(NamedTuple):
    """The SMs of a rank's GEMMs. By default all, of a GPU that runs nothing else."""

    beside_transfers: int = 0
    """For the chunks, and for the first weight gradient, which covers backward's last return."""
    afterwards: int = 0


class _Pass:
    def __init__(
        self, experts: Experts[Tensor], routing: Routing, dtype: torch.dtype, config: Sequence[int], usual_rows: int,
        budget: SMBudget, zeros: Tensor | None,
    ) -> None:  # fmt: skip
        """`zeros` are int32 `[chunks + 1, COUNTERS]`, if the caller has had a launch to fill them in."""
        self._routing, self._operands = routing, (config, *experts.to(dtype).flatten())
        self._chunks, self._budget = (routing.offsets.shape[0] - 1) // experts.sizes[0], budget
        self._usual_rows, self._rows = max(usual_rows, 1), routing.slot_of_row.shape[0]
        self._counters = routing.offsets.new_zeros(self._chunks + 1, COUNTERS) if zeros is None else zeros

    def _streamed(self, number: int) -> list[int]:
        sms = self._budget.beside_transfers
        return list(Chunk(number, self._chunks, True, self._usual_rows, sms, sms))


class Forward(_Pass):
    """From the received `tokens [C, H]` to `results [R, H]`. A chunk's tokens need only be there when it runs."""

    def __init__(
        self, tokens: Tensor, experts: Experts[Tensor], routing: Routing, call: Call, usual_rows: int, budget: SMBudget,
        zeros: Tensor | None = None,
    ) -> None:  # fmt: skip
        super().__init__(experts, routing, call.dtype, call.forward_config, usual_rows, budget, zeros)
        self._tokens, self._trains, rows = tokens, call.trains, routing.slot_of_row.shape[0]
        self.pre = tokens.new_empty(rows if self._trains else 0, experts.kept_width, dtype=call.dtype)
        self.results = tokens.new_empty(rows, experts.sizes[1], dtype=call.dtype)

    def run(self, chunk: int) -> None:
        """Fill one chunk's rows of `results` and of `pre`."""
        pre = self.pre if self._trains else None
        buffers = self._tokens, pre, self.results, self._counters[chunk]
        _run_forward(*buffers, self._streamed(chunk), self._rows, *self._routing, *self._operands)


class Backward(_Pass):
    """From the received `upstream [C, H]` to the gradients of the rows, and at the end to those of the parameters."""

    def __init__(
        self, upstream: Tensor, kept: Kept, experts: Experts[Tensor], call: Call, usual_rows: int, budget: SMBudget,
        zeros: Tensor | None = None,
    ) -> None:  # fmt: skip
        super().__init__(experts, kept.routing, call.dtype, call.backward_config, usual_rows, budget, zeros)
        self._upstream, self._kept, self._experts, self._call = upstream, kept, experts, call
        self.rows = passes.new_row_gradients(kept.pre, experts, call.needed, with_x=True)
        self.by_row = None
        """`[R]`: the routing weights' gradient, if it is needed."""
        if call.needed.weights:
            self.by_row = kept.pre.new_empty(self._rows, dtype=torch.promote_types(kept.pre.dtype, torch.float32))

    def run(self, chunk: int) -> None:
        """Fill one chunk's part of `rows` and of `by_row`."""
        buffers = self._upstream, None, self._kept.weights, self._kept.pre, *self.rows, self._counters[chunk]
        grads = None, self.by_row, *[None] * len(TENSORS)
        _run_backward(*buffers, self._streamed(chunk), self._rows, *self._routing, *grads, *self._operands)

    def finish(self) -> list[Tensor]:
        """The gradients of the parameters that learn. No peer waits for these, so they cover the last return."""
        kept, rows, needed = self._kept, self.rows._replace(x=None), self._call.needed._replace(x=False, weights=False)
        if grads := new_gradients(self._experts, needed.experts):
            buffers = self._upstream, kept.tokens, kept.weights, kept.pre, *rows, self._counters[-1]
            whole = list(Chunk(0, 1, False, self._usual_rows, *self._budget))  # All the chunks together are one.
            routing = kept.routing._replace(offsets=kept.routing.offsets[:: self._chunks].contiguous())
            _run_backward(*buffers, whole, self._rows, *routing, *in_places(grads, needed), *self._operands)
            if self._call.divisor != 1:
                torch._foreach_div_(grads, self._call.divisor)
        return grads


@replayed_forward
def _run_forward(
    x: Tensor, pre: Tensor | None, results: Tensor, counters: Tensor, chunk: list[int], rows: int, *rest: Any
) -> Sequence[Tensor]:
    """The operator with its lists of tensors laid flat. `rows` only helps to find the tape."""
    chunk_forward(x, pre, results, counters, chunk, rest[:_ROUTING], *rest[_ROUTING:])
    return ()


@replayed_backward
def _run_backward(
    grad_out: Tensor, x: Tensor | None, weights: Tensor, pre: Tensor, grad_pre: Tensor | None, hidden: Tensor | None,
    grad_rows: Tensor | None, grad_low: Tensor | None, counters: Tensor, chunk: list[int], rows: int, *rest: Any,
) -> Sequence[Tensor]:  # fmt: skip
    """Likewise."""
    lists = rest[:_ROUTING], rest[_ROUTING : (end := _ROUTING + 2 + len(TENSORS))]
    chunk_backward(
        grad_out, x, weights, pre, grad_pre, hidden, grad_rows, grad_low, counters, chunk, *lists, *rest[end:]
    )
    return ()


def _sort(indices: Tensor, groups: int, rows: int) -> list[Tensor]:
    routing = new_routing(indices, groups, rows)
    if rows == 0 or indices.numel() == 0:
        routing.offsets.zero_()
        routing.row_of_slot.fill_(-1)
    elif kernels_run("ExpertParallel", indices.device):
        from sparsemesh.moe.backends.triton.routing import sort_slots

        with launching(indices.device):
            sort_slots(indices, routing)
    else:
        torch_backend.sort_slots(indices, routing)
    return list(routing)


def _counting_in(counters: Tensor, sequence: Callable[[Backend], object]) -> Callable[[Backend], object]:
    """A sequence that starts again, on another config, finds them used."""
    unused = [counters]

    def run(backend: Backend) -> object:
        backend.zeros = unused.pop() if unused else None
        return sequence(backend)

    return run


def _forward(
    x: Tensor, pre: Tensor | None, results: Tensor, counters: Tensor, chunk: Sequence[Any], routing: Sequence[Tensor],
    config: Sequence[int], *flat: Any,
) -> None:  # fmt: skip
    if results.numel() and x.numel():
        problem = unflatten(*flat), Routing(*routing), config, Chunk(*chunk)
        dispatch.run(FORWARD, _counting_in(counters, lambda on: passes.forward(on, x, pre, results)), *problem)


def _backward(
    grad_out: Tensor, x: Tensor | None, weights: Tensor, pre: Tensor,
    grad_pre: Tensor | None, hidden: Tensor | None, grad_rows: Tensor | None, grad_low: Tensor | None, counters: Tensor,
    chunk: Sequence[Any], tensors: Sequence[Tensor], grads: Sequence[Any], config: Sequence[int], *flat: Any,
) -> None:  # fmt: skip
    experts, routing = unflatten(*flat), Routing(*tensors)
    if routing.slot_of_row.numel() == 0 or grad_out.numel() == 0:
        for grad in (each for each in grads if each is not None):
            grad.zero_()
        return
    buffers, rows = gradients_of(experts, *grads), RowGradients(grad_pre, hidden, grad_rows, grad_low)
    sequence = _counting_in(counters, lambda on: passes.backward(on, grad_out, x, weights, pre, buffers, rows))
    dispatch.run(BACKWARD, sequence, experts, routing, config, Chunk(*chunk), buffers.experts)


_CHUNK = "Tensor(z!) counters, int[] chunk, Tensor[] routing"
chunk_forward = define_operator(
    f"chunk_forward(Tensor x, Tensor(a!)? pre, Tensor(b!) results, {_CHUNK}, int[] config, {SCHEMA}) -> ()", _forward
)
chunk_backward = define_operator(
    "chunk_backward(Tensor grad_out, Tensor? x, Tensor weights, Tensor pre, Tensor(a!)? grad_pre, Tensor(b!)? hidden,"
    f" Tensor(c!)? grad_rows, Tensor(d!)? grad_low, {_CHUNK}, Tensor(e!)?[] grads, int[] config, {SCHEMA}) -> ()",
    _backward,
)
sort_slots = replayed()(
    define_operator(
        "sort_slots(Tensor indices, int groups, int rows) -> Tensor[]", _sort, lambda *sizes: list(new_routing(*sizes))
    )
)
