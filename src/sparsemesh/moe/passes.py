"""Forward and backward, as the one sequence of steps that every backend, device and chunk runs.

The rows' tokens, and their order, are in the backend's `Routing`. So `forward` and `backward` serve tokens that were
sorted here, that a transport has brought, or that come already sorted, whose `Routing` is the identity.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsemesh.moe.backends.interface import Backend
from sparsemesh.moe.problem import Gradients, low_rank_dtype, weights_upstream
from sparsemesh.moe.quantized.activations import new_rows
from sparsemesh.moe.weights import Experts


def _split(experts: Experts[Tensor], rows: Tensor | None, pre_width: int = 0) -> tuple[Any, ...]:
    """The pre-activation that `rows` begin with, and then LoRA's low-rank columns of `gate_up` and of `down`."""
    if rows is None or experts.lora_scales is None:
        return rows, None, None
    widths = pre_width, experts.gate_up.padded_rank, experts.down.padded_rank
    parts = rows.split_with_sizes((*widths, rows.shape[1] - sum(widths)), 1)
    return tuple([part if width else None for part, width in zip(parts, widths, strict=False)])


def _new_low(like: Tensor, rows: int, experts: Experts[Tensor], dtype: torch.dtype) -> Tensor | None:
    if experts.lora_scales is None:
        return None
    return like.new_empty(rows, experts.gate_up.padded_rank + experts.down.padded_rank, dtype=dtype)


def _before_down(backend: Backend, x: Tensor, kept: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """All of forward that fills `kept`. Returns `down`'s input, and its low-rank values."""
    dtype = backend.experts.dtype
    if backend.experts.lora_scales:
        backend.lay_out_factors(dtype, backward=False)
    experts, rows = backend.experts, backend.routing.slot_of_row.shape[0]
    buffer, pre_width = (_new_low(x, rows, experts, dtype), 0) if kept is None else (kept, experts.pre_width)
    (pre, up_low, down_low), (up_scale, down_scale) = _split(experts, buffer, pre_width), experts.lora_scales or (0, 0)

    hidden, tokens = new_rows(x, rows, experts.sizes[2], dtype, experts.fp8), backend.gather(x)
    if experts.gate_up.a is not None and up_low is not None:
        backend.shrink(tokens, experts.gate_up.a, up_scale, up_low)
    backend.up(tokens, up_low, pre, hidden)
    del tokens

    if experts.down.a is not None and down_low is not None:
        backend.shrink(hidden, experts.down.a, down_scale, down_low)
    return hidden, down_low


def _down(backend: Backend, hidden: Tensor, low: Tensor | None, results: Tensor | None = None) -> Tensor:
    if results is None:
        results = hidden.new_empty(hidden.shape[0], backend.experts.sizes[1], dtype=backend.experts.dtype)
    backend.down(hidden, low, results)
    return results


def forward(backend: Backend, x: Tensor, kept: Tensor | None, results: Tensor | None = None) -> Tensor:
    """From `x [T, H]`, fill the chunk's rows of `results [R, H]`, and of `kept [R, kept_width]` if it is given."""
    return _down(backend, *_before_down(backend, x, kept), results)


def sorted_forward(backend: Backend, x: Tensor, indices: Tensor, weights: Tensor, kept: Tensor | None) -> Tensor:
    """The whole layer on one device: `forward`, between the sort and the sum over each token's rows."""
    if (out := backend.forward_at_once(x, indices, weights, kept)) is not None:
        return out
    backend.sort(indices)
    results = forward(backend, x, kept)
    out = x.new_empty(*x.shape)
    backend.combine(results, weights, out)
    return out


def first_half(backend: Backend, x: Tensor, indices: Tensor, kept: Tensor) -> Tensor:
    """`sorted_forward`, as far as backward needs it. Returns `down`'s input."""
    backend.sort(indices)
    return _before_down(backend, x, kept)[0]


def second_half(backend: Backend, hidden: Tensor, weights: Tensor, kept: Tensor, out: Tensor) -> None:
    """The rest, which fills `out`."""
    if backend.experts.down.a is not None:
        backend.lay_out_factors(out.dtype, backward=False)
    low = _split(backend.experts, kept, backend.experts.pre_width)[2]
    backend.combine(_down(backend, hidden, low), weights, out)


class RowGradients(NamedTuple):
    """Backward's temporaries, by row. None stands for one that nobody needs."""

    pre: Tensor | None
    """`[R, 2I]`, packed with `fp8`."""
    hidden: Tensor | None
    """`[R, I]`: the activation, for `down`'s gradient."""
    x: Tensor | None
    """`[R, H]`."""
    low: Tensor | None
    """The gradients of LoRA's low-rank values, times its scale."""


def new_row_gradients(kept: Tensor, experts: Experts[Tensor], needed: Gradients[bool], with_x: bool) -> RowGradients:
    """Those that lead to the needed gradients."""
    rows, (_, model_width, expert_width) = kept.shape[0], experts.sizes
    return RowGradients(
        new_rows(kept, rows, experts.pre_width, kept.dtype, experts.fp8) if needed.need_pre else None,
        kept.new_empty(rows, expert_width) if needed.need_hidden else None,
        kept.new_empty(rows, model_width) if needed.x and with_x else None,
        _new_low(kept, rows, experts, low_rank_dtype(kept.dtype)),
    )


def backward(
    backend: Backend, grad_out: Tensor, x: Tensor | None, weights: Tensor, kept: Tensor,
    grads: Gradients[Tensor | None], rows: RowGradients | Gradients[bool],
) -> None:  # fmt: skip
    """Fill `grads`. Each temporary goes before the next large one comes.

    One device gives as `rows` what is needed, and the temporaries are made here. Expert parallelism has its own. It
    fills them chunk by chunk, and then calls once more, for the parameters' gradients over all the rows.
    """
    fills_rows = backend.chunk.is_streamed or not backend.chunk.is_parallel
    if fills_rows and backend.experts.lora_scales:
        backend.lay_out_factors(low_rank_dtype(kept.dtype), backward=True)
    experts, is_weighted = backend.experts, weights_upstream(kept.dtype)
    upstream = backend.gather(grad_out, copy=fills_rows or not is_weighted)
    if isinstance(rows, Gradients):
        rows = new_row_gradients(kept, experts, rows, with_x=False)
    (grad_pre, hidden, grad_rows, grad_low), gate_up, down = rows, grads.experts.gate_up, grads.experts.down
    del rows
    (pre, up_low, down_low), (up_scale, down_scale) = (
        _split(experts, kept, experts.pre_width),
        experts.lora_scales or (0, 0),
    )
    _, grad_up_low, grad_down_low = _split(experts, grad_low)

    if fills_rows:
        if experts.down.b is not None and grad_down_low is not None:
            backend.shrink(upstream, experts.down.b.mT, down_scale, grad_down_low)
        backend.activation_backward(upstream, grad_down_low, pre, weights, grad_pre, hidden, grads.weights)
    if down.bias is not None:
        backend.bias_gradient(upstream, weights, down.bias)
    if down.b is not None and down_low is not None:
        backend.factor_gradient(down_low, upstream, weights, down.b.mT)
    if down.a is not None and grad_down_low is not None and hidden is not None:
        backend.factor_gradient(grad_down_low, hidden, weights if is_weighted else None, down.a)
    if down.values is not None and hidden is not None:
        if is_weighted:
            del upstream
            upstream = backend.gather(grad_out, weights=weights)
        backend.weight_gradient(upstream, hidden, down.values)
    del upstream, hidden
    if grad_pre is None:
        return

    if fills_rows and experts.gate_up.b is not None and grad_up_low is not None:
        backend.shrink(grad_pre, experts.gate_up.b.mT, up_scale, grad_up_low)
    if gate_up.bias is not None:
        backend.bias_gradient(grad_pre, None, gate_up.bias)
    if gate_up.b is not None and up_low is not None:
        backend.factor_gradient(up_low, grad_pre, None, gate_up.b.mT)
    if x is not None:
        tokens = backend.gather(x, copy=gate_up.values is not None or gate_up.second is not None)
        if gate_up.a is not None and grad_up_low is not None:
            backend.factor_gradient(grad_up_low, tokens, None, gate_up.a)
        halves = [grad_pre] if experts.gate_up.second is None else grad_pre.chunk(2, dim=1)
        for half, out in zip(halves, gate_up.parts, strict=False):
            if out is not None:
                backend.weight_gradient(half, tokens, out)
        del tokens

    # The GEMMs after `activation_backward` do not read each other's results, so a backend may overlap them. This one
    # comes last, since its short, even tiles fill the gaps that a busy expert's leave.
    if grads.x is not None:
        grad_rows = kept.new_empty(grad_pre.shape[0], grads.x.shape[1])
    if grad_rows is not None:
        backend.input_gradient(grad_pre, grad_up_low, grad_rows)
        if grads.x is not None:
            backend.combine(grad_rows, None, grads.x)
