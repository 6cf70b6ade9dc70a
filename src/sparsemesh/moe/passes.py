"""Forward and backward, as the one sequence of steps that every backend, device and chunk runs.

The rows' tokens, and their order, are in the backend's `Routing`. So `forward` and `backward` serve tokens that were
sorted here, that a transport has brought, or that come already sorted, whose `Routing` is the identity.
"""

from typing import NamedTuple

from torch import Tensor

from sparsemesh.moe.backends.interface import Backend
from sparsemesh.moe.problem import Gradients, weights_upstream
from sparsemesh.moe.weights import Experts


def forward(backend: Backend, x: Tensor, pre: Tensor | None, results: Tensor | None = None) -> Tensor:
    """From `x [T, H]`, fill the chunk's rows of `results [R, H]`, and of `pre [R, 2I]` if it is given."""
    rows, (_, model_width, expert_width) = backend.routing.slot_of_row.shape[0], backend.experts.sizes
    hidden = x.new_empty(rows, expert_width)
    backend.up(backend.gather(x), pre, hidden)
    results = x.new_empty(rows, model_width) if results is None else results
    backend.down(hidden, results)
    return results


def sorted_forward(backend: Backend, x: Tensor, indices: Tensor, weights: Tensor, pre: Tensor | None) -> Tensor:
    """The whole layer on one device: `forward`, between the sort and the sum over each token's rows."""
    backend.sort(indices)
    results = forward(backend, x, pre)
    out = x.new_empty(*x.shape)
    backend.combine(results, weights, out)
    return out


class RowGradients(NamedTuple):
    """Backward's temporaries, by row. None stands for one that nobody needs."""

    pre: Tensor | None
    """`[R, 2I]`."""
    hidden: Tensor | None
    """`[R, I]`: the activation, for `down`'s gradient."""
    x: Tensor | None
    """`[R, H]`."""


def new_row_gradients(pre: Tensor, experts: Experts[Tensor], needed: Gradients[bool], with_x: bool) -> RowGradients:
    """Those that lead to the needed gradients."""
    (rows, pre_width), (_, model_width, expert_width) = pre.shape, experts.sizes
    return RowGradients(
        pre.new_empty(rows, pre_width) if needed.need_pre else None,
        pre.new_empty(rows, expert_width) if any(needed.experts.down.parts) else None,
        pre.new_empty(rows, model_width) if needed.x and with_x else None,
    )


def backward(
    backend: Backend, grad_out: Tensor, x: Tensor | None, weights: Tensor, pre: Tensor | None,
    grads: Gradients[Tensor | None], rows: RowGradients | Gradients[bool],
) -> None:  # fmt: skip
    """Fill `grads`. Each temporary goes before the next large one comes.

    One device gives as `rows` what is needed, and the temporaries are made here. Expert parallelism has its own. It
    fills them chunk by chunk, and then calls once without `pre`, for the parameters' gradients over all the rows.
    """
    is_weighted = weights_upstream(backend.experts.down.values.dtype)
    upstream = backend.gather(grad_out, copy=pre is not None or not is_weighted)
    if isinstance(rows, Gradients):
        assert pre is not None
        rows = new_row_gradients(pre, backend.experts, rows, with_x=False)
    (grad_pre, hidden, grad_rows), gate_up, down = rows, grads.experts.gate_up, grads.experts.down
    del rows

    if pre is not None:
        backend.activation_backward(upstream, pre, weights, grad_pre, hidden, grads.weights)
    if down.bias is not None:
        backend.bias_gradient(upstream, weights, down.bias)
    if down.values is not None and hidden is not None:
        if is_weighted:
            del upstream
            upstream = backend.gather(grad_out, weights=weights)
        backend.weight_gradient(upstream, hidden, down.values)
    del upstream, hidden
    if grad_pre is None:
        return

    if gate_up.bias is not None:
        backend.bias_gradient(grad_pre, None, gate_up.bias)
    if x is not None:
        tokens, is_pair = backend.gather(x), backend.experts.gate_up.second is not None
        for half, out in zip(grad_pre.chunk(2, dim=1) if is_pair else [grad_pre], gate_up.parts, strict=False):
            if out is not None:
                backend.weight_gradient(half, tokens, out)
        del tokens

    # The GEMMs after `activation_backward` do not read each other's results, so a backend may overlap them. This one
    # comes last, since its short, even tiles fill the gaps that a busy expert's leave.
    if grads.x is not None:
        grad_rows = grad_pre.new_empty(grad_pre.shape[0], grads.x.shape[1])
    if grad_rows is not None:
        backend.input_gradient(grad_pre, grad_rows)
        if grads.x is not None:
            backend.combine(grad_rows, None, grads.x)
